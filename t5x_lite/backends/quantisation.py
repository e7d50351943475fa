"""Rounds weights and activations to int8, with a scale for each row, in a rotated basis.

A few of T5's features are far larger than the rest, and would take up the whole range of a byte.
A Hadamard matrix spreads each over a block of features. Applying it to both sides of a product
changes only a constant factor, which the weights' scales take out.

The logits' matrix needs more. The decoder's largest features meet columns that vary 30 times less
than the rest, and rounding that product as it is would be four fifths of a small T5's error. So the
columns are first brought nearer to one size, and the features are scaled the other way.
"""

import functools
import math
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8

_INT8_MAX = 127
_SMALLEST_SCALE = 1e-20
_MAX_BLOCK = 128
_SAMPLED_ROWS = 2048
_SMALLEST_SPREAD = 1 / 32

Matrix = TypeVar("Matrix", np.ndarray, Array)


def column_scales(matrix: np.ndarray) -> np.ndarray:
    """Returns what to divide each column by, and to multiply each input feature by.

    They follow each column's spread, not its size, and the power is a compromise: of those tried,
    it gave the least error in the logits of T5, Flan-T5, BART and Whisper together.
    """
    sample = matrix[:: math.ceil(len(matrix) / _SAMPLED_ROWS)]
    # A column that is all but constant must not grow until it takes up the range of a byte.
    spread = np.maximum(sample.std(axis=0), np.abs(sample.mean(axis=0)) * _SMALLEST_SPREAD)
    relative = spread / max(spread.mean(), _SMALLEST_SCALE)
    return np.maximum(relative, _SMALLEST_SPREAD).astype(np.float32) ** np.float32(0.75)


def quantise_weights(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's int8 values, still as floats, and its scale."""
    rotated = rotate(matrix)
    scale = np.maximum(np.abs(rotated).max(axis=1) / _INT8_MAX, _SMALLEST_SCALE)
    return np.rint(rotated / scale[:, None]), scale / _block_size(matrix.shape[1])


def quantise_activations(
    x: Float[Array, "rows features"],
) -> tuple[Int8[Array, "rows features"], Float[Array, "rows 1"]]:
    rotated = rotate(x)
    scale = jnp.maximum(jnp.abs(rotated).max(axis=-1, keepdims=True) / _INT8_MAX, _SMALLEST_SCALE)
    return jnp.round(rotated / scale).astype(jnp.int8), scale


def rotate(x: Matrix) -> Matrix:
    """Rotates the last axis. Doing it twice multiplies by the size of a block."""
    size = _block_size(x.shape[-1])
    blocks = x.reshape(-1, size)
    if isinstance(blocks, np.ndarray):
        return (blocks @ _hadamard(size)).reshape(x.shape)
    return jnp.matmul(blocks, _hadamard(size), precision="highest").reshape(x.shape)


def _block_size(features: int) -> int:
    return math.gcd(features, _MAX_BLOCK)


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    """Builds a Hadamard matrix. Importing SciPy for its own would slow every start."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    half = _hadamard(size // 2)
    return np.block([[half, half], [half, -half]])
