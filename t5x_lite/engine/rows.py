"""Where each request's arrays lie on the device, and how they get into a program's shape."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from t5x_lite.backends.base import Backend
from t5x_lite.engine.limits import Shape
from t5x_lite.network.cache import KeysValues

Layers = tuple[KeysValues, ...]


@dataclasses.dataclass(eq=False)
class Arrays:
    """The cache of a group of requests. Every leaf has a row for each slot."""

    shape: Shape
    cross_attention: Layers
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the decoder changes: "self_attention" once it has run, and a search's own parts."""

    def rows(self, count: int) -> list["Row"]:
        return [Row(self, slot) for slot in range(count)]


class Row(NamedTuple):
    arrays: Arrays
    slot: int


def copy_in(backend: Backend, target: Arrays, moves: Iterable[tuple[Row, int]]) -> None:
    """Copies each row to a slot of `target`, in the parts that both have and do not share."""
    by_source: dict[Arrays, list[tuple[int, int]]] = {}
    for row, slot in moves:
        by_source.setdefault(row.arrays, []).append((row.slot, slot))
    for source, slots in by_source.items():
        names = target.state.keys() & source.state.keys()
        is_shared = source.cross_attention is target.cross_attention
        old, new = (
            (None if is_shared else each.cross_attention, {n: each.state[n] for n in names})
            for each in (target, source)
        )
        cross_attention, state = backend.copy_rows(old, new, slots)
        target.cross_attention = cross_attention or target.cross_attention
        target.state = target.state | state


def trimmed(backend: Backend, rows: list[Row], needed: Shape) -> list[Row]:
    """Copies one call's rows out of arrays that are far longer than they need, to free those."""
    if not rows or sum((source := rows[0].arrays).shape[1:]) <= 2 * sum(needed[1:]):
        return rows

    def room(layers: Any, entries: int) -> Any:
        return jax.tree.map(
            lambda x: np.zeros((*x.shape[:2], entries, x.shape[3]), x.dtype), layers
        )

    shape = needed._replace(slots=source.shape.slots)
    cross_attention = room(source.cross_attention, shape.input_length)
    target = Arrays(shape, cross_attention, room(source.state, shape.capacity))
    copy_in(backend, target, ((row, row.slot) for row in rows))
    return [Row(target, row.slot) for row in rows]


def size_in_bytes(rows: Iterable[Row]) -> int:
    parts: Any = [(each.cross_attention, each.state) for each in {row.arrays for row in rows}]
    return sum(leaf.nbytes for leaf in jax.tree.leaves(parts))
