"""Fills the host arrays that become a back end's weights."""

from collections.abc import Iterator, Sequence

import numpy as np

from t5x_lite.backends.base import Unpacked
from t5x_lite.backends.quantisation import column_scales, quantise_weights
from t5x_lite.base.errors import CheckpointError

_QUANTISED_AT_ONCE = 512
_ALIGNMENT = 64


def side_by_side(sizes: Sequence[int], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yields arrays of these sizes from one allocation, aligned so that JAX uses them in place.

    NumPy asks for huge pages for an array that large, and a step reads those a quarter faster.
    """
    free = np.empty(sum(sizes) * dtype.itemsize + _ALIGNMENT * len(sizes), np.uint8)
    for size in sizes:
        start = -free.ctypes.data % _ALIGNMENT
        _, taken, free = np.split(free, [start, start + size * dtype.itemsize])
        yield taken.view(dtype)


def input_scale(of: Unpacked, matrix: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Returns the `Weights.input_scale` of a matrix that has been read, if it is to have one."""
    is_vocabulary = of.axes[0] == "vocab" and len(of.read_parts) == 1
    return column_scales(matrix) if is_vocabulary and dtype == np.int8 else None


def convert(matrix: np.ndarray, out: np.ndarray, input_scale: np.ndarray | None) -> np.ndarray:
    """Fills `out`, and returns the scales of its rows: none, unless it is int8."""
    if out.dtype == np.float16 and max(matrix.max(), -matrix.min()) > np.finfo(np.float16).max:
        raise CheckpointError("A weight is too large for float16. Choose bfloat16 or float32.")
    if out.dtype != np.int8:
        out[...] = matrix
        return np.empty(0, np.float32)
    scale = np.empty(len(matrix), np.float32)
    for start in range(0, len(matrix), _QUANTISED_AT_ONCE):
        rows = slice(start, start + _QUANTISED_AT_ONCE)
        block = matrix[rows] if input_scale is None else matrix[rows] / input_scale
        out[rows], scale[rows] = quantise_weights(block)
    return scale
