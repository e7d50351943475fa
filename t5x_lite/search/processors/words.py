"""The tables by which the device reads words: each token's bytes, and automata over bytes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt8

from t5x_lite.base import buckets
from t5x_lite.constraints.runtime.term_trie import MAX_NODES, Matcher, token_bytes_of
from t5x_lite.search.processors.base import LogitsProcessor
from t5x_lite.search.settings import Sizes, leaf, on_host
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.words import BREAKS

Nodes = Int[Array, "batch *others"]

_FEWEST_NODES = 4096
_JOINERS = tuple(each.encode() for each in "-'’")
_OPENERS = _JOINERS + tuple(each.encode() for each in '([{/"„“‘«»¿¡')


class WordTable(NamedTuple):
    """How each token stands to words. EOS breaks a word, and is not silent."""

    data: UInt8[Array, "vocab longest"]
    length: Int[Array, " vocab"]
    breaks: Bool[Array, " vocab"]
    """It starts with something other than a letter."""
    joins: Bool[Array, " vocab"]
    """It starts with a hyphen or an apostrophe."""
    is_silent: Bool[Array, " vocab"]
    is_blank: Bool[Array, " vocab"]
    opens: Bool[Array, " vocab"]
    """It ends with an opening quote or bracket, a hyphen or an apostrophe: a word may follow."""


@functools.lru_cache(maxsize=4)
def _word_table(vocabulary: Vocabulary, vocab_size: int) -> WordTable:
    texts, data, length = token_bytes_of(vocabulary, vocab_size)
    is_eos = np.arange(vocab_size) == vocabulary.eos_id
    breaks, is_silent = np.where(length > 0, BREAKS[data[:, 0]], is_eos), (length == 0) & ~is_eos
    flags = [(t.startswith(_JOINERS), not t.strip(), t.endswith(_OPENERS)) for t in texts]
    joins, is_blank, opens = np.array(flags).T
    return jax.device_put(WordTable(data, length, breaks, joins, is_silent, is_blank, opens))  # type: ignore[arg-type]


class WordProcessor(LogitsProcessor):
    """A processor that reads the text of tokens."""

    words: WordTable = dataclasses.field(default=None, kw_only=True)  # type: ignore[assignment]

    def with_vocabulary(self, vocabulary: Vocabulary, vocab_size: int) -> Self:
        return dataclasses.replace(self, words=_word_table(vocabulary, vocab_size))


class MatcherProcessor(WordProcessor):
    """A processor that runs a `Matcher` over that text. Rows with one table share its arrays."""

    table: Any = on_host()
    first_node: Int[Array, " batch"] = leaf("int32")
    base: Int[Array, " batch"] = leaf("int32")
    joined: dict[str, Array] = None  # type: ignore[assignment]
    """The arrays of all rows' tables. A lane's node counts from its row's `base`."""

    def node_arrays(self, sizes: Sizes) -> dict[str, tuple[str, Sizes]]:
        """The dtype and the row's shape of each of the table's arrays that has a row for a node."""
        raise NotImplementedError

    def sizes(self, rows: Sequence[Self]) -> Sizes:
        nodes = 1 + sum(len(table.matcher.moves) for table in {row.table for row in rows} - {None})
        return *super().sizes(rows), buckets.coarse(nodes, _FEWEST_NODES)

    def largest_sizes(self) -> Sizes:
        return *super().largest_sizes(), MAX_NODES + 1

    def stack(self, rows: Sequence[Self | None], sizes: Sizes) -> Self:
        tables = tuple(sorted({row.table for row in rows if row}, key=id))
        joined, bases = _upload(tables, sizes[-1], tuple(self.node_arrays(sizes).items()))
        base = np.array([bases[row.table] if row else 0 for row in rows], np.int32)
        return dataclasses.replace(super().stack(rows, sizes), base=base, joined=joined)  # type: ignore[arg-type]

    def at(self, name: str, node: Nodes, *more: Array) -> Array:
        return self.joined[name][for_each(self.base, node.ndim) + node, *more]

    def read(self, node: Nodes, tokens: Nodes) -> tuple[Nodes, Array]:
        """Runs the matcher over each token. Returns the node after it, and its matches' sum."""
        length, at = self.words.length[tokens], self.at

        def read_byte(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            node, total = carry
            byte, inside = self.words.data[tokens, index], index < length
            breaks = inside & jnp.asarray(BREAKS)[byte]
            total += jnp.where(breaks[..., None], at("on_break", node), 0)
            node = jnp.where(inside, at("moves", node, byte), node)
            return node, total + jnp.where(inside[..., None], at("on_arrival", node), 0)

        node = jnp.broadcast_to(node, jnp.broadcast_shapes(node.shape, tokens.shape))
        nothing = jnp.zeros_like(at("on_break", node))
        return lax.fori_loop(0, length.max(), read_byte, (node, nothing))


@functools.lru_cache(maxsize=4)
def _upload(tables: tuple[Any, ...], nodes: int, arrays: tuple[Any, ...]) -> tuple[dict, dict]:
    """Joins the tables on the device, after an unused node. Also returns where each one starts."""
    joined = {name: np.zeros((nodes, *shape), dtype) for name, (dtype, shape) in arrays}
    bases, end = {}, 1
    for table in tables:
        bases[table], end = end, end + len(table.matcher.moves)
        for name, array in joined.items():
            own = getattr(table.matcher if name in Matcher._fields else table, name)
            array[bases[table] : end, *map(slice, own.shape[1:])] = own
    return jax.device_put(joined), bases


def for_each(rows: Array, ndim: int) -> Array:
    """Lets an array with a row for each request broadcast against one that has `ndim` axes."""
    return jnp.expand_dims(rows, range(1, ndim - rows.ndim + 1))
