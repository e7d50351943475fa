"""Token automata (choices, small regexes, healed prompts), walked on the device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt32

from t5x_lite.base import buckets
from t5x_lite.constraints.base import FREE, Automaton
from t5x_lite.search.processors.base import Logits, LogitsProcessor, Order, Step
from t5x_lite.search.processors.masks import apply_mask, mask_words
from t5x_lite.search.settings import Sizes, leaf, on_host
from t5x_lite.search.state import SearchState

Nodes = Int[Array, "batch lanes"]

_EDGES_AT_ONCE = 128
# Holds T5's first pieces of words, which a prompt that ends in a space needs.
_SMALLEST_TABLE = 1 << 15


class Edges(NamedTuple):
    """The arrays of several `Automaton`s, one after the other."""

    first: Int[Array, " nodes"]
    token: Int[Array, " edges"]
    target: Int[Array, " edges"]
    text: UInt32[Array, "edges 2"]


class TokenAutomaton(LogitsProcessor):
    """Its memory is each lane's node, which counts from its row's `base` in `edges`."""

    automaton: Automaton = on_host()
    base: Int[Array, " batch"] = leaf("int32")
    edges: Edges = None  # type: ignore[assignment]

    order = Order.CONSTRAINT

    def sizes(self, rows: Sequence[Self]) -> Sizes:
        distinct = {row.automaton for row in rows}
        nodes = sum(len(each.first_edge) for each in distinct)
        edges = sum(len(each.edge_token) for each in distinct)
        return (buckets.coarse(max(nodes, edges) + 1, _SMALLEST_TABLE),)

    def stack(self, rows: Sequence[Self | None], sizes: Sizes) -> Self:
        edges, bases = _upload(
            tuple(sorted({row.automaton for row in rows if row}, key=id)), *sizes
        )
        base = np.array([bases[row.automaton] if row else 0 for row in rows], np.int32)
        return dataclasses.replace(super().stack(rows, sizes), base=base, edges=edges)  # type: ignore[arg-type]

    def init(self, state: SearchState) -> Nodes:
        return jnp.zeros_like(state.lanes.parent)

    def is_free(self, node: Nodes) -> Array:
        return (node == FREE) | ~self.enabled[:, None]

    def __call__(self, step: Step, node: Nodes, logits: Logits) -> Logits:
        """Costs what the widest active node has edges: thousands at a root, and few after it."""
        first, end = self._edges_of(node)
        end = jnp.where(step.state.active & ~self.is_free(node), end, first)
        rows, lanes, _ = jnp.indices((*node.shape, 1), sparse=True)

        def add_edges(block: Array, mask: Array) -> Array:
            edge = first[..., None] + block * _EDGES_AT_ONCE + jnp.arange(_EDGES_AT_ONCE)
            token = self.edges.token.at[edge].get(mode="clip")
            bit = jnp.where(edge < end[..., None], 1 << (token % 32).astype(jnp.uint32), 0)
            return mask.at[rows, lanes, token // 32].add(bit.astype(jnp.uint32))

        empty = jnp.zeros((*node.shape, mask_words(logits.shape[-1])), jnp.uint32)
        mask = lax.fori_loop(0, -(-(end - first).max() // _EDGES_AT_ONCE), add_edges, empty)
        return apply_mask(logits, jnp.where((node == FREE)[..., None], ~empty, mask))

    def update(self, step: Step, node: Nodes, tokens: Nodes) -> Nodes:
        edge = self.edge_of(node, tokens[..., None])[..., 0]
        return jnp.where(self.is_free(node), FREE, self.edges.target[edge])

    def edge_of(self, node: Nodes, token: Int[Array, "batch lanes count"]) -> Array:
        """Finds each allowed token's edge, by bisection."""

        def halve(bounds: tuple[Array, ...]) -> tuple[Array, ...]:
            low, high = bounds
            middle = (low + high) // 2
            past = self.edges.token[middle] > token
            return jnp.where(past, low, middle), jnp.where(past, middle, high)

        bounds = tuple(jnp.broadcast_to(at[..., None], token.shape) for at in self._edges_of(node))
        return lax.while_loop(lambda b: jnp.any(b[1] - b[0] > 1), halve, bounds)[0]

    def _edges_of(self, node: Nodes) -> tuple[Array, Array]:
        index = self.base[:, None] + jnp.maximum(node, 0)
        return self.edges.first[index], self.edges.first[index + 1]


@functools.lru_cache(maxsize=4)
def _upload(automata: tuple[Automaton, ...], size: int) -> tuple[Edges, dict[Automaton, int]]:
    """Joins the automata on the device. Also returns where each one's nodes start."""
    first, token, target = np.zeros((3, size), np.int32)
    text, bases, node, edge = np.zeros((size, 2), np.uint32), {}, 0, 0
    for each in automata:
        own, bases[each] = slice(edge, edge + len(each.edge_token)), node
        first[node : node + len(each.first_edge)] = each.first_edge + edge
        token[own], target[own] = each.edge_token, each.edge_target
        text[own] = 0 if each.edge_text is None else each.edge_text
        node, edge = node + len(each.first_edge), own.stop
    with jax.ensure_compile_time_eval():  # The result is cached, so it must not be a tracer.
        return jax.device_put(Edges(first, token, target, text)), bases  # type: ignore[arg-type]
