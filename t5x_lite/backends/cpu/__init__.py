"""AVX2 kernels for what XLA does slowly on a CPU while decoding.

XLA repacks an operand at every matrix product, which with few rows costs as much as the product.
Its attention is several passes over the whole bucket, and its top-k several over the vocabulary.
Where these kernels cannot run, XLA does the work.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from t5x_lite.backends.cpu.library import available, processor_flags

# Up to this many rows, a product is bound by memory, and wider vectors would not help.
_MEMORY_BOUND_ROWS = 8


def can_project(rows: int, weight: Shaped[Array, "outputs inputs"]) -> bool:
    outputs, inputs = weight.shape
    if outputs % 16 or inputs % 32 or not available():
        return False
    # XLA uses wider vectors and int8 dot products where there are any, and these kernels do not.
    wider = {"avx512f", "avx_vnni"} if weight.dtype == jnp.int8 else {"avx512f"}
    return rows <= _MEMORY_BOUND_ROWS or not wider & processor_flags()


def project(
    x: Float[Array, "rows inputs"],
    weight: Shaped[Array, "outputs inputs"],
    scale: Float[Array, " outputs"] | None,
) -> Float[Array, "rows outputs"]:
    result = jax.ShapeDtypeStruct((len(x), len(weight)), jnp.float32)
    scales = jnp.zeros(0, jnp.float32) if scale is None else scale
    return jax.ffi.ffi_call("t5x_lite_project", result)(x, weight, scales)


def take_attention(head_dim: int) -> bool:
    return head_dim % 32 == 0 and available()


def can_attend(keys: Shaped[Array, "batch heads entries dim"]) -> bool:
    """The keys and values are float32, or `as_bits`."""
    _, _, entries, dim = keys.shape
    return keys.dtype != jnp.bfloat16 and entries % 8 == 0 and take_attention(dim)


def as_bits(array: Array) -> Array:
    """Hides bfloat16 from XLA, which may widen a whole array just to write one entry of it."""
    return array.view(jnp.uint16) if array.dtype == jnp.bfloat16 else array


def from_bits(array: Array) -> Array:
    return array.view(jnp.bfloat16) if array.dtype == jnp.uint16 else array


def attend(
    queries: Float[Array, "batch tokens heads dim"],
    keys: Shaped[Array, "batch heads entries dim"],
    values: Shaped[Array, "batch heads entries dim"],
    bias: Float[Array, "#batch #heads #tokens entries"],
) -> Float[Array, "batch tokens heads dim"]:
    result = jax.ShapeDtypeStruct(queries.shape, jnp.float32)
    call = jax.ffi.ffi_call("t5x_lite_attend", result)
    return call(queries, keys, values, bias.astype(jnp.float32))


def take_rows(
    array: Shaped[Array, "batch heads entries dim"], rows: Int[Array, " rows"], entries: int
) -> Shaped[Array, "rows heads new_entries dim"]:
    batch, heads, _, dim = array.shape
    result = jax.ShapeDtypeStruct((len(rows), heads, entries, dim), array.dtype)
    rows = rows.clip(0, batch - 1).astype(jnp.int32)
    return jax.ffi.ffi_call("t5x_lite_take_rows", result)(array, rows)


def can_select(scores: Float[Array, "*rows vocab"]) -> bool:
    return scores.dtype == jnp.float32 and scores.shape[-1] % 16 == 0 and available()


def log_normaliser(logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows 1"]:
    result = jax.ShapeDtypeStruct((*logits.shape[:-1], 1), jnp.float32)
    return jax.ffi.ffi_call("t5x_lite_log_normaliser", result)(logits)


def top_k(
    scores: Float[Array, "*rows vocab"],
    count: int,
    banned: Int[Array, "*#rows 1"],
    end: Int[Array, "*#rows 1"],
) -> tuple[Float[Array, "*rows count"], Int[Array, "*rows count"]]:
    """The best below id `end`, other than id `banned`."""
    rows = scores.shape[:-1]
    results = [jax.ShapeDtypeStruct((*rows, count), dtype) for dtype in (jnp.float32, jnp.int32)]
    bounds = (jnp.broadcast_to(ids, (*rows, 1)).astype(jnp.int32) for ids in (banned, end))
    values, ids = jax.ffi.ffi_call("t5x_lite_top_k", results)(scores, *bounds)
    return values, ids
