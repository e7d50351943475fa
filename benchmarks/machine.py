"""Measures the machine's memory bandwidth and matrix-product rates, and prints them as JSON."""

import json
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from t5x_lite import backends
from t5x_lite.backends.base import Unpacked

ACCUMULATORS = {"float32": jnp.float32, "bfloat16": jnp.float32, "int8": jnp.int32}
# The rows of the matrix that is read (far larger than any cache), and the side of those multiplied.
CPU_SIZES = (2**16, 2048)
ACCELERATOR_SIZES = (2**19, 8192)
COLUMNS = 4096


def best_seconds(function: Callable[..., Any], *arguments: Any, repeats: int = 6) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def bandwidth(rows: int, on_cpu: bool) -> float:
    """The fastest of several ways to read a large matrix once."""
    matrix, vector = jnp.ones((rows, COLUMNS)), jnp.ones(COLUMNS)
    seconds = [
        best_seconds(jax.jit(jnp.matmul), matrix, vector),
        best_seconds(jax.jit(lambda matrix: matrix.sum(axis=1)), matrix),
    ]
    if on_cpu:
        seconds.append(best_seconds(np.matmul, np.asarray(matrix), np.asarray(vector)))
    return matrix.nbytes / min(seconds)


def product_rate(side: int, precision: str, on_cpu: bool) -> float:
    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        # Without "highest", an accelerator rounds float32 factors to fewer bits.
        return jnp.einsum(
            "ik,jk->ij",
            left,
            right,
            precision="highest" if precision == "float32" else None,
            preferred_element_type=ACCUMULATORS[precision],
        )

    values = np.random.default_rng(0).integers(-100, 100, (2, side, side), dtype=np.int8)
    left, right = (jnp.asarray(matrix).astype(precision) for matrix in values)
    seconds = [best_seconds(jax.jit(product), left, right)]
    if on_cpu and precision == "float32":
        seconds.append(best_seconds(np.matmul, np.asarray(left), np.asarray(right)))
    backend, matrix = backends.for_prediction(precision), values[1].astype("float32")
    (weights,) = backend.pack([Unpacked([lambda: matrix], matrix.shape, ("mlp", "embed"), None)])
    seconds.append(best_seconds(jax.jit(backend.project), left.astype("float32"), weights))
    return 2 * side**3 / min(seconds)


def main() -> None:
    on_cpu = jax.default_backend() == "cpu"
    rows, side = CPU_SIZES if on_cpu else ACCELERATOR_SIZES
    ceilings = {
        "versions": {"jax": jax.__version__},
        "flops_per_second": {name: product_rate(side, name, on_cpu) for name in ACCUMULATORS},
        "bytes_per_second": bandwidth(rows, on_cpu),
    }
    print(json.dumps(ceilings))


if __name__ == "__main__":
    main()
