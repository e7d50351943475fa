"""The basis that int8 works in.

A few of T5's features are far larger than the rest, and would take up the whole range of a byte.
A Hadamard matrix spreads each over a block of features. Applying it to both sides of a product
changes only a constant factor, which the weights' scales take out.
"""

import functools
import math
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

# Also in kernels/quantise.h.
_MAX_BLOCK = 128

Matrix = TypeVar("Matrix", np.ndarray, Array)


def block_size(features: int) -> int:
    return math.gcd(features, _MAX_BLOCK)


def rotate(x: Matrix) -> Matrix:
    """Rotates the last axis. Doing it twice multiplies by `block_size`."""
    size = block_size(x.shape[-1])
    blocks = x.reshape(-1, size)
    if isinstance(blocks, np.ndarray):
        return (blocks @ _hadamard(size)).reshape(x.shape)
    return jnp.matmul(blocks, _hadamard(size), precision="highest").reshape(x.shape)


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    """As `scipy.linalg.hadamard`, whose import would slow every start."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    half = _hadamard(size // 2)
    return np.block([[half, half], [half, -half]])
