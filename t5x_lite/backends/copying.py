"""Copies rows of arrays that lie in host memory, so that no pair of shapes needs a program."""

import ctypes
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def copy_rows(target: Any, source: Any, moves: Sequence[tuple[int, int]]) -> Any:
    """Copies rows into the target in place, so nothing else may refer to its arrays."""
    runs: list[list[int]] = []
    for origin, slot in moves:
        if runs and (origin, slot) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1][2] += 1
        else:
            runs.append([origin, slot, 1])
    pairs = zip(*(jax.tree.leaves(each) for each in (target, source)), strict=True)
    for old, new in (map(_view, pair) for pair in pairs):
        common = [slice(size) for size in map(min, old.shape[1:], new.shape[1:])]
        for origin, slot, count in runs:
            old[slot : slot + count, *common] = new[origin : origin + count, *common]
    return target


def _view(array: jax.Array | np.ndarray) -> np.ndarray:
    """Returns a writable view. `np.asarray`'s is read-only, and stops JAX donating the array."""
    if isinstance(array, np.ndarray):
        return array
    address = array.block_until_ready().unsafe_buffer_pointer()
    memory = (ctypes.c_char * array.nbytes).from_address(address)
    return np.ndarray(array.shape, array.dtype, memoryview(memory))
