"""Token automata (choices, healed prompts), walked on the device with no host trip."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from t5x_lite.base import buckets
from t5x_lite.constraints.base import FREE, Automaton
from t5x_lite.search.selection import mask_words

_EDGES_AT_ONCE = 128
# Holds T5's first pieces of words, which a prompt that ends in a space needs.
_SMALLEST_TABLE = 1 << 15


@struct.dataclass
class Automata:
    """Several automata in one table. A lane's node counts from its row's `base`."""

    first_edge: Int[Array, " nodes"]
    edge_token: Int[Array, " edges"]
    edge_target: Int[Array, " edges"]
    edge_text: UInt32[Array, "edges 2"]
    base: Int[Array, " batch"]

    def _edges(self, node: Int[Array, "batch lanes"]) -> tuple[Array, Array]:
        index = self.base[:, None] + jnp.maximum(node, 0)
        return self.first_edge[index], self.first_edge[index + 1]

    def mask(
        self, node: Int[Array, "batch lanes"], wanted: Bool[Array, "batch lanes"], vocab_size: int
    ) -> UInt32[Array, "batch lanes words"]:
        """Costs what the widest wanted node has edges: thousands at a root, and few after it."""
        first, end = self._edges(node)
        end = jnp.where(wanted & (node != FREE), end, first)
        rows, lanes, _ = jnp.indices((*node.shape, 1), sparse=True)

        def add_edges(block: Array, mask: Array) -> Array:
            edge = first[..., None] + block * _EDGES_AT_ONCE + jnp.arange(_EDGES_AT_ONCE)
            token = self.edge_token.at[edge].get(mode="clip")
            bit = jnp.where(edge < end[..., None], 1 << (token % 32).astype(jnp.uint32), 0)
            return mask.at[rows, lanes, token // 32].add(bit.astype(jnp.uint32))

        empty = jnp.zeros((*node.shape, mask_words(vocab_size)), jnp.uint32)
        mask = lax.fori_loop(0, -(-(end - first).max() // _EDGES_AT_ONCE), add_edges, empty)
        return jnp.where((node == FREE)[..., None], ~empty, mask)

    def follow(
        self, node: Int[Array, "batch lanes"], token: Int[Array, "batch lanes"]
    ) -> Int[Array, "batch lanes"]:
        """The node after an allowed token."""
        edge = self._edge(node, token[..., None])[..., 0]
        return jnp.where(node == FREE, FREE, self.edge_target[edge])

    def texts_after(
        self,
        node: Int[Array, "batch lanes"],
        text: UInt32[Array, "batch lanes"],
        tokens: Int[Array, "batch lanes count"],
    ) -> UInt32[Array, "batch lanes count"]:
        change = self.edge_text[self._edge(node, tokens)]
        return text[..., None] * change[..., 0] + change[..., 1]

    def _edge(
        self, node: Int[Array, "batch lanes"], token: Int[Array, "batch lanes count"]
    ) -> Int[Array, "batch lanes count"]:
        """By bisecting the sorted edges."""

        def halve(bounds: tuple[Array, ...]) -> tuple[Array, ...]:
            low, high = bounds
            middle = (low + high) // 2
            past = self.edge_token[middle] > token
            return jnp.where(past, low, middle), jnp.where(past, middle, high)

        bounds = tuple(jnp.broadcast_to(each[..., None], token.shape) for each in self._edges(node))
        return lax.while_loop(lambda b: jnp.any(b[1] - b[0] > 1), halve, bounds)[0]


def table_size(automata: Iterable[Automaton | None]) -> int:
    distinct = set(filter(None, automata))
    nodes = sum(len(each.first_edge) for each in distinct)
    edges = sum(len(each.edge_token) for each in distinct)
    return buckets.coarse(max(nodes, edges) + 1, _SMALLEST_TABLE)


def for_rows(automata: Sequence[Automaton | None], size: int | None = None) -> Automata:
    """A table in which row `i` walks `automata[i]`."""
    distinct = tuple(sorted({each for each in automata if each is not None}, key=id))
    *table, bases = _upload(distinct, size or table_size(distinct))
    base = np.array([0 if each is None else bases[each] for each in automata], np.int32)
    return Automata(*table, base=base)  # type: ignore[arg-type, misc]


@functools.lru_cache(maxsize=4)
def _upload(
    automata: tuple[Automaton, ...], size: int
) -> tuple[Array, Array, Array, Array, dict[Automaton, int]]:
    node_starts = np.cumsum([0] + [len(each.first_edge) for each in automata])
    edge_starts = np.cumsum([0] + [len(each.edge_token) for each in automata])

    def padded(parts: list[np.ndarray], *row: int, dtype: type = np.int32) -> Array:
        filler: np.ndarray = np.zeros((size - sum(map(len, parts)), *row), dtype)
        with jax.ensure_compile_time_eval():  # The result is cached, so it must not be a tracer.
            return jax.device_put(np.concatenate([*parts, filler], dtype=dtype))

    def texts(automaton: Automaton) -> np.ndarray:
        if automaton.edge_text is None:
            return np.zeros((len(automaton.edge_token), 2), np.uint32)
        return automaton.edge_text

    return (
        padded([each.first_edge + at for each, at in zip(automata, edge_starts, strict=False)]),
        padded([each.edge_token for each in automata]),
        padded([each.edge_target for each in automata]),
        padded([texts(each) for each in automata], 2, dtype=np.uint32),
        dict(zip(automata, node_starts.tolist(), strict=False)),
    )
