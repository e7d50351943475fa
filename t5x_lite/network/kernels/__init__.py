"""AVX2 kernels for the two things that XLA does slowly on a CPU while decoding.

XLA repacks an operand at every matrix product, which with few rows costs as much as the product.
Its attention is several passes over the whole bucket. Where these kernels cannot run, XLA does the
same arithmetic.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from t5x_lite.network.kernels.library import available, processor_flags

# Up to this many rows, a product is bound by memory, and wider vectors would not help.
_MEMORY_BOUND_ROWS = 8
_MAX_FLOAT32_ROWS = 512


def can_project(rows: int, weight: Shaped[Array, "outputs inputs"]) -> bool:
    outputs, inputs = weight.shape
    if outputs % 4 or inputs % 32 or not available():
        return False
    # XLA uses wider vectors and int8 dot products where there are any, and these kernels do not.
    wider = {"avx512f", "avx_vnni"} if weight.dtype == jnp.int8 else {"avx512f"}
    if wider & processor_flags():
        return rows <= _MEMORY_BOUND_ROWS
    return weight.dtype != jnp.float32 or rows <= _MAX_FLOAT32_ROWS


def project(
    x: Float[Array, "rows inputs"],
    weight: Shaped[Array, "outputs inputs"],
    scale: Float[Array, " outputs"] | None,
) -> Float[Array, "rows outputs"]:
    result = jax.ShapeDtypeStruct((len(x), len(weight)), jnp.float32)
    if scale is None:
        return jax.ffi.ffi_call("t5x_lite_project", result)(x, weight)
    rounded = jax.ShapeDtypeStruct(x.shape, jnp.int8)
    return jax.ffi.ffi_call("t5x_lite_project_int8", (result, rounded))(x, weight, scale)[0]


def can_attend(keys: Float[Array, "batch heads entries dim"]) -> bool:
    _, _, entries, dim = keys.shape
    return keys.dtype == jnp.float32 and entries % 8 == 0 and dim % 32 == 0 and available()


def attend(
    queries: Float[Array, "batch tokens heads dim"],
    keys: Float[Array, "batch heads entries dim"],
    values: Float[Array, "batch heads entries dim"],
    bias: Float[Array, "#batch #heads #tokens entries"],
) -> Float[Array, "batch tokens heads dim"]:
    result = jax.ShapeDtypeStruct(queries.shape, jnp.float32)
    call = jax.ffi.ffi_call("t5x_lite_attend", result)
    return call(queries, keys, values, bias.astype(jnp.float32))
