"""Banned, boosted and required terms, followed on the device by reading the tokens' bytes."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.base import buckets
from t5x_lite.constraints.runtime.term_tables import BiasTable, RequiredTable
from t5x_lite.constraints.runtime.term_trie import IN_WORD
from t5x_lite.search.state import SearchState
from t5x_lite.search.words import Words
from t5x_lite.vocabulary.words import BREAKS

Nodes = Int[Array, "batch *others"]
Met = Bool[Array, "batch *others forms"]

_FEWEST_NODES, _FEWEST_TOKENS = 4096, 64


@struct.dataclass
class Matchers:
    """Several `Matcher`s in one table. A lane's node counts from its row's `base`."""

    moves: Int[Array, "nodes 256"]
    on_arrival: Array
    on_break: Array
    base: Int[Array, " batch"]

    def at(self, table: Array, node: Nodes) -> Array:
        return table[_for_each(self.base, node.ndim) + node]

    def read(self, words: Words, node: Nodes, tokens: Nodes) -> tuple[Nodes, Array]:
        """The node after each token, and the sum of what was matched on the way."""
        length = words.length[tokens]

        def read_byte(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            node, total = carry
            byte, inside = words.data[tokens, index], index < length
            breaks = inside & jnp.asarray(BREAKS)[byte]
            total += jnp.where(breaks[..., None], self.at(self.on_break, node), 0)
            after = self.moves[_for_each(self.base, node.ndim) + node, byte]
            node = jnp.where(inside, after, node)
            return node, total + jnp.where(inside[..., None], self.at(self.on_arrival, node), 0)

        node = jnp.broadcast_to(node, jnp.broadcast_shapes(node.shape, tokens.shape))
        nothing = jnp.zeros((*node.shape, self.on_break.shape[-1]), self.on_break.dtype)
        return lax.fori_loop(0, length.max(), read_byte, (node, nothing))


@struct.dataclass
class Biases(Matchers):
    """The fields of a `BiasTable`, for each row. Its list of tokens is padded with -1."""

    credit: Float[Array, " nodes"]
    tokens: Int[Array, "batch count"]

    def of_each_token(self, state: SearchState, words: Words) -> Float[Array, "batch lanes vocab"]:
        node, options = state.lanes.bias_node[..., None], state.options
        awaited, credit = self.at(self.on_break, node)[..., 0], self.at(self.credit, node)
        bias = jnp.where(words.breaks, awaited, 0.0) - credit
        is_last = (state.position + 1 + options.forced_end == options.max_length)[:, None, None]
        # A token with no text changes nothing, unless the text ends with it.
        bias = jnp.where(words.is_silent, jnp.where(is_last, awaited - credit, 0.0), bias)
        tokens = self.tokens[:, None]
        after, matched = self.read(words, node, jnp.maximum(tokens, 0))
        owed = jnp.where(
            is_last,
            self.at(self.on_break, after)[..., 0],
            self.at(self.credit, after),
        )
        rows, lanes, _ = jnp.indices(node.shape, sparse=True)
        ids = jnp.where(tokens < 0, bias.shape[-1], tokens)
        return bias.at[rows, lanes, ids].set(matched[..., 0] + owed - credit, mode="drop")

    def leave_banned_word(self, words: Words, node: Nodes, tokens: Nodes) -> Bool[Array, "..."]:
        """Whether only a longer word can follow each token."""
        return self.at(self.on_break, self.read(words, node, tokens)[0])[..., 0] == -jnp.inf


@struct.dataclass
class Requirements(Matchers):
    """The fields of a `RequiredTable`, for each row."""

    next_token: Int[Array, "nodes forms"]
    saving: Int[Array, "nodes forms"]
    cost: Int[Array, "batch forms"]
    done: Bool[Array, "batch forms"]
    once: Bool[Array, "batch forms"]
    full_stop: Int[Array, " batch"]

    def follow(
        self, words: Words, node: Nodes, met: Met, tokens: Nodes
    ) -> tuple[Nodes, Met, Bool[Array, "batch *others"]]:
        """Also says which tokens repeat a term that may come only once."""
        node, counts = self.read(words, node, tokens)
        counts += met | _for_each(self.done, counts.ndim)
        return node, counts > 0, ((counts > 1) & _for_each(self.once, counts.ndim)).any(axis=-1)

    def need(self, node: Nodes, met: Met) -> tuple[Nodes, Nodes]:
        """How many more tokens would get all the terms in: by going on, and by starting afresh."""
        missing = ~(met | _for_each(self.done, met.ndim))
        awaited = missing & (self.at(self.on_break, node) > 0)
        afresh = jnp.where(missing & ~awaited, _for_each(self.cost, met.ndim), 0).sum(axis=-1)
        saved = jnp.where(missing, self.at(self.saving, node), 0).max(axis=-1)
        return afresh - jnp.where(awaited.any(axis=-1), 0, saved), afresh

    def planned_tokens(self, node: Nodes, met: Met) -> Int[Array, "batch lanes count"]:
        """For each missing form, its next token and its first. One of these always needs less."""
        missing = ~(met | self.done[:, None]) & (self.at(self.on_break, node) == 0)
        plans = (self.at(self.next_token, each) for each in (node, jnp.full_like(node, IN_WORD)))
        full_stop = jnp.broadcast_to(self.full_stop[:, None, None], (*node.shape, 1))
        needed = [jnp.where(missing, each, -1) for each in plans]
        return jnp.concatenate([*needed, full_stop], axis=-1)


def _for_each(rows: Array, ndim: int) -> Array:
    """Lets an array with a row for each request broadcast against one that has more axes."""
    return jnp.expand_dims(rows, range(1, ndim - rows.ndim + 1))


def num_nodes(tables: Iterable[BiasTable | RequiredTable | None]) -> int:
    distinct = set(filter(None, tables))
    return buckets.coarse(1 + sum(len(each.matcher.moves) for each in distinct), _FEWEST_NODES)


def num_tokens(tables: Iterable[BiasTable | None]) -> int:
    return buckets.coarse(max((len(t.tokens) for t in tables if t), default=0), _FEWEST_TOKENS)


@functools.lru_cache(maxsize=2)
def biases_for(tables: tuple[BiasTable | None, ...], nodes: int, count: int) -> Biases:
    tokens = np.full((len(tables), count), -1, np.int32)
    for row, table in zip(tokens, tables, strict=True):
        if table is not None:
            row[: len(table.tokens)] = table.tokens
    shared = _joined(tables, nodes, np.zeros(1, np.float32), credit=np.float32(0))
    return jax.device_put(Biases(**shared, tokens=tokens))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=2)
def requirements_for(
    tables: tuple[RequiredTable | None, ...], nodes: int, width: int
) -> Requirements:
    zeros, flags = np.zeros(width, np.int32), np.zeros(width, bool)
    blanks = {"cost": zeros, "done": flags, "once": flags, "full_stop": zeros[0]}
    rows: Any = {
        name: np.array([getattr(each, name, blank) for each in tables], blank.dtype)
        for name, blank in blanks.items()
    }
    shared = _joined(tables, nodes, zeros.astype(np.int8), next_token=zeros, saving=zeros)
    return jax.device_put(Requirements(**shared, **rows))


def _joined(tables: Sequence[Any], nodes: int, match: np.ndarray, **more: Any) -> dict[str, Any]:
    """The arrays that have a row for each node, given a blank row of each. Node 0 is blank."""
    blanks = {"moves": np.zeros(256, np.int16), "on_arrival": match, "on_break": match, **more}
    arrays = {name: np.zeros((nodes, *row.shape), row.dtype) for name, row in blanks.items()}
    bases, end = {None: 0}, 1
    for table in dict.fromkeys(filter(None, tables)):
        bases[table], end = end, end + len(table.matcher.moves)
        for name, array in arrays.items():
            array[bases[table] : end] = getattr(table if name in more else table.matcher, name)
    return arrays | {"base": np.array([bases[table] for table in tables], np.int32)}
