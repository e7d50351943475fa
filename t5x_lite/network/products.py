"""Matrix products in each precision, arranged as each backend runs them fastest."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from t5x_lite.backends import cpu as kernels
from t5x_lite.backends.quantisation import quantise_activations

# XLA's CPU kernels repack their right operand at every call. Up to this many rows, that costs
# more than the product, so the weights go on the left and the few rows get repacked instead.
_FEW_ROWS = 64
_FEW_QUERIES = 16


def einsum(spec: str, left: Array, right: Array) -> Array:
    """Accumulates in 32 bits, and keeps accelerators from rounding float32 operands."""
    return jnp.einsum(
        spec,
        left,
        right,
        precision=_precision(left),
        preferred_element_type=jnp.int32 if left.dtype == jnp.int8 else jnp.float32,
    )


def attention_logits(
    queries: Float[Array, "batch heads tokens dim"], keys: Float[Array, "batch heads entries dim"]
) -> Float[Array, "batch heads tokens entries"]:
    if jax.default_backend() != "cpu" or not 1 < queries.shape[2] <= _FEW_QUERIES:
        return einsum("bhqd,bhkd->bhqk", queries, keys)
    return _untransposed(
        lax.dot_general(
            keys, queries, (((3,), (3,)), ((0, 1), (0, 1))), _precision(keys), jnp.float32
        )
    )


def _untransposed(product: Array) -> Array:
    """The barrier keeps XLA from folding the transpose back into the product."""
    return lax.optimization_barrier(product).mT


def _precision(operand: Array) -> lax.Precision | None:
    return lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def project(
    x: Float[Array, "*rows inputs"],
    weight: Shaped[Array, "outputs inputs"],
    scale: Float[Array, " outputs"] | None = None,
) -> Float[Array, "*rows outputs"]:
    """Multiplies by a weight in the prediction layout; `scale` comes with int8 weights."""
    rows = x.reshape(-1, x.shape[-1])
    if kernels.can_project(len(rows), weight):
        y = kernels.project(rows, weight, scale)
    elif scale is None:
        y = _times_transposed(rows.astype(weight.dtype), weight)
    else:
        quantised, row_scale = quantise_activations(rows)
        y = _times_transposed(quantised, weight) * row_scale * scale
    return y.reshape(*x.shape[:-1], -1)


def _times_transposed(rows: Array, weight: Array) -> Array:
    count = rows.shape[0]
    if jax.default_backend() != "cpu" or count > _FEW_ROWS:
        return einsum("ri,oi->ro", rows, weight)
    if rows.dtype == jnp.float32:
        return _untransposed(einsum("oi,ri->or", weight, rows))
    if count == 1:
        # For a single row, XLA would widen the whole weight to float32 first.
        doubled = lax.optimization_barrier(jnp.concatenate([rows, rows]))
        return lax.optimization_barrier(einsum("ri,oi->ro", doubled, weight))[:1]
    return einsum("ri,oi->ro", rows, weight)
