"""Banned and boosted terms, followed on the device by reading the tokens' bytes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from t5x_lite.base import buckets
from t5x_lite.constraints.runtime.term_tables import BiasTable
from t5x_lite.search.processors.base import Logits, Step
from t5x_lite.search.processors.forced_eos import tokens_left
from t5x_lite.search.processors.words import Nodes, WordProcessor, for_each
from t5x_lite.search.settings import Sizes, any_length, leaf, on_host
from t5x_lite.search.state import SearchState

_FEWEST_NODES = 4096


class TermBiases(WordProcessor):
    """Its memory is each lane's node. The tables can be large, so rows share them."""

    table: BiasTable = on_host()
    first_node: Int[Array, " batch"] = leaf("int32")
    tokens: Int[Array, "batch count"] = leaf("int32", any_length(64), default=-1)
    """The table's: only these can do more than end a word."""
    base: Int[Array, " batch"] = leaf("int32")
    joined: dict[str, Array] = None  # type: ignore[assignment]
    """The arrays of all rows' tables. A lane's node counts from its row's `base`."""

    def sizes(self, rows: Sequence[Self]) -> Sizes:
        nodes = 1 + sum(len(table.credit) for table in {row.table for row in rows})
        return *super().sizes(rows), buckets.coarse(nodes, _FEWEST_NODES)

    def stack(self, rows: Sequence[Self | None], sizes: Sizes) -> Self:
        joined, bases = _upload(
            tuple(sorted({row.table for row in rows if row}, key=id)), sizes[-1]
        )
        base = np.array([bases[row.table] if row else 0 for row in rows], np.int32)
        return dataclasses.replace(super().stack(rows, sizes), base=base, joined=joined)  # type: ignore[arg-type]

    def init(self, state: SearchState) -> Nodes:
        return state.for_each_lane(self.first_node)

    def __call__(self, step: Step, node: Nodes, logits: Logits) -> Logits:
        node, is_last = node[..., None], (tokens_left(step) == 0)[:, None, None]
        awaited, credit = self.at("on_break", node)[..., 0], self.at("credit", node)
        bias = jnp.where(self.words.breaks, awaited, 0.0) - credit
        # A token with no text changes nothing, unless the text ends with it.
        bias = jnp.where(self.words.is_silent, jnp.where(is_last, awaited - credit, 0.0), bias)
        tokens = self.tokens[:, None]
        after, matched = self.read(node, jnp.maximum(tokens, 0))
        owed = jnp.where(is_last, self.at("on_break", after)[..., 0], self.at("credit", after))
        rows, lanes, _ = jnp.indices(node.shape, sparse=True)
        ids = jnp.where(tokens < 0, bias.shape[-1], tokens)
        return logits + bias.at[rows, lanes, ids].set(matched[..., 0] + owed - credit, mode="drop")

    def update(self, step: Step, node: Nodes, tokens: Nodes) -> Nodes:
        return self.read(node, tokens)[0]

    def ends_banned_word(self, node: Nodes, tokens: Nodes) -> Bool[Array, "batch lanes count"]:
        """Whether each token completes a banned word, which then has to grow into a longer one."""
        awaited = self.at("on_break", self.read(node[..., None], tokens)[0])[..., 0]
        return self.enabled[:, None, None] & (awaited == -jnp.inf)

    def at(self, name: str, node: Nodes, *more: Array) -> Array:
        return self.joined[name][for_each(self.base, node.ndim) + node, *more]


@functools.lru_cache(maxsize=2)
def _upload(tables: tuple[BiasTable, ...], nodes: int) -> tuple[dict, dict[BiasTable, int]]:
    """Joins the tables on the device, after a blank node. Also returns where each one starts."""
    joined: dict = {name: np.zeros((nodes, 1), np.float32) for name in ("on_arrival", "on_break")}
    joined |= {"moves": np.zeros((nodes, 256), np.int16), "credit": np.zeros(nodes, np.float32)}
    bases, end = {}, 1
    for table in tables:
        bases[table], end = end, end + len(table.credit)
        for name, array in (table.matcher._asdict() | {"credit": table.credit}).items():
            joined[name][bases[table] : end] = array
    return jax.device_put(joined), bases
