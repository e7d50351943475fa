"""Where each request's arrays lie on the device, and how they get into a program's shape."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from t5x_lite.backends.base import Backend
from t5x_lite.engine.limits import Shape
from t5x_lite.network.cache import KeysValues
from t5x_lite.search.state import SearchState

Layers = tuple[KeysValues, ...]


@dataclasses.dataclass(eq=False)
class Arrays:
    """Every leaf has a row for each slot."""

    shape: Shape
    inputs: Layers
    outputs: Layers | None = None
    state: SearchState | None = None

    def rows(self, count: int) -> list["Row"]:
        return [Row(self, slot) for slot in range(count)]


class Row(NamedTuple):
    arrays: Arrays
    slot: int


def copy_in(
    backend: Backend, target: Arrays, moves: Iterable[tuple[Row, int]], parts: Sequence[str]
) -> None:
    """Copies each row to a slot, in those of the parts that it has."""
    by_source: dict[Arrays, list[tuple[int, int]]] = {}
    for row, slot in moves:
        by_source.setdefault(row.arrays, []).append((row.slot, slot))
    for source, slots in by_source.items():
        names = [name for name in parts if getattr(source, name) is not None]
        old, new = ([getattr(each, name) for name in names] for each in (target, source))
        for name, part in zip(names, backend.copy_rows(old, new, slots), strict=True):
            setattr(target, name, part)


def trimmed(backend: Backend, rows: list[Row], needed: Shape) -> list[Row]:
    """Copies the rows of one call out of arrays that are far longer than they need.

    Otherwise each row that the longest program stood in for would keep all that memory.
    """
    source = rows[0].arrays
    if sum(source.shape[1:]) <= 2 * sum(needed[1:]):
        return rows

    def room(layers: Layers | None, entries: int) -> Any:
        return jax.tree.map(
            lambda x: np.zeros((*x.shape[:2], entries, x.shape[3]), x.dtype), layers
        )

    shape = needed._replace(slots=source.shape.slots)
    inputs, outputs = room(source.inputs, shape.input_length), room(source.outputs, shape.capacity)
    target = Arrays(shape, inputs, outputs)
    copy_in(backend, target, ((row, row.slot) for row in rows), ("inputs", "outputs"))
    return [Row(target, row.slot) for row in rows]


def size_in_bytes(rows: Iterable[Row]) -> int:
    parts: Any = [(each.inputs, each.outputs) for each in {row.arrays for row in rows}]
    return sum(leaf.nbytes for leaf in jax.tree.leaves(parts))


def padded_rows(rows: Iterable[Sequence[int]], count: int, width: int, fill: int = 0) -> np.ndarray:
    array = np.full((count, width), fill, np.int32)
    for target, row in zip(array, rows, strict=False):
        target[: len(row)] = row
    return array


def padded(values: Sequence[int], count: int) -> np.ndarray:
    return padded_rows([values], 1, count)[0]
