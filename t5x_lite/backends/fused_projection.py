"""A step's norm, product and activations as one Pallas kernel, for the GPUs that Triton knows.

Each block of columns normalises the rows again for itself, which for few rows is next to nothing.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton  # type: ignore[attr-defined]
from jaxtyping import Array

from t5x_lite.backends.base import Norm, Rows, Weights
from t5x_lite.backends.xla import activate
from t5x_lite.base import buckets

# A larger product takes longer than its launch, and is left to cuBLAS.
_MOST_ROWS, _MOST_WEIGHTS = 64, 2**22
_SMALLEST_BLOCK, _COLUMNS_AT_ONCE, _FEATURES_AT_ONCE = 16, 32, 64


def suits(x: Rows, weights: Weights, activations: Sequence[str]) -> bool:
    outputs, inputs = weights.matrix.shape
    return (
        hasattr(triton, "load")  # JAX 0.7.0 lacks it.
        and "gelu_exact" not in activations  # Pallas has no erf for Triton.
        and weights.matrix.dtype in (jnp.float32, jnp.bfloat16)
        and math.prod(x.shape[:-1]) <= _MOST_ROWS
        and outputs * inputs <= _MOST_WEIGHTS
        and inputs % _SMALLEST_BLOCK == outputs // weights.parts % _SMALLEST_BLOCK == 0
    )


def project(
    x: Rows, weights: Weights, norm: Norm | None, activations: Sequence[str], interpret: bool
) -> list[Rows]:
    rows, parts, inputs = math.prod(x.shape[:-1]), weights.parts, x.shape[-1]
    outputs = len(weights.matrix) // parts
    height = buckets.power_of_two(rows, smallest=_SMALLEST_BLOCK)
    width = math.gcd(outputs, _COLUMNS_AT_ONCE)
    matrix = weights.matrix.reshape(parts, outputs, inputs)
    bias = None if weights.bias is None else weights.bias.reshape(parts, outputs)
    # The next product rounds an activation again, so XLA drops both conversions.
    result = jax.ShapeDtypeStruct((rows, outputs), matrix.dtype if activations else jnp.float32)
    count = 1 if activations else parts
    results = pl.pallas_call(
        functools.partial(_kernel, rows=rows, activations=activations),
        [result] * count,
        grid=(outputs // width,),
        in_specs=[
            pl.BlockSpec((height, inputs), lambda c: (0, 0)),
            pl.BlockSpec((parts, width, inputs), lambda c: (0, c, 0)),
            None if bias is None else pl.BlockSpec((parts, width), lambda c: (0, c)),
            jax.tree.map(lambda _: pl.BlockSpec((inputs,), lambda c: (0,)), norm),
        ],
        out_specs=[pl.BlockSpec((height, width), lambda c: (0, c))] * count,
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="decode_projection",
    )(x.reshape(rows, inputs), matrix, bias, norm)
    return [each.astype(jnp.float32).reshape(*x.shape[:-1], outputs) for each in results]


def _kernel(
    x: Any, matrix: Any, bias: Any, norm: Any, *results: Any, rows: int, activations: Sequence[str]
) -> None:
    (height, inputs), (parts, width, _) = x.shape, matrix.shape
    block, is_real = math.gcd(inputs, _FEATURES_AT_ONCE), jnp.arange(height)[:, None] < rows

    def summed(terms: Callable[[Array, Any], Any], zeros: Any) -> Any:
        def add(index: Array, sums: Any) -> Any:
            features = pl.ds(index * block, block)
            mask = jnp.broadcast_to(is_real, (height, block))
            values = triton.load(x.at[:, features], mask=mask, other=0.0)
            return jax.tree.map(jnp.add, sums, terms(values, features))

        return lax.fori_loop(0, inputs // block, add, zeros)

    def mean_of(function: Callable[[Array], Array]) -> Array:
        zeros = jnp.zeros(height, jnp.float32)
        return summed(lambda values, _: function(values).sum(axis=1), zeros)[:, None] / inputs

    if norm is not None:
        mean = 0.0 if norm.bias is None else mean_of(lambda values: values)
        factor = lax.rsqrt(mean_of(lambda values: (values - mean) ** 2) + norm.epsilon)

    def products(values: Array, features: Any) -> list[Array]:
        if norm is not None:
            values = (values - mean) * factor * norm.scale[features][None]
            values = values if norm.bias is None else values + norm.bias[features][None]
        return [_times_transposed(values, matrix[part, :, features]) for part in range(parts)]

    sums = summed(products, [jnp.zeros((height, width), jnp.float32)] * parts)
    if bias is not None:
        sums = [each + bias[part, :][None] for part, each in enumerate(sums)]
    finished = [activate(sums, activations)] if activations else sums
    for result, each in zip(results, finished, strict=True):
        triton.store(result, each.astype(result.dtype), mask=jnp.broadcast_to(is_real, each.shape))


def _times_transposed(values: Array, matrix: Array) -> Array:
    precision = lax.Precision.HIGHEST if matrix.dtype == jnp.float32 else None
    axes = ((1,), (1,)), ((), ())
    return lax.dot_general(values.astype(matrix.dtype), matrix, axes, precision, jnp.float32)
