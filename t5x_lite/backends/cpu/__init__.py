"""The back end for a CPU: C++ kernels for what XLA does slowly there while decoding.

XLA repacks an operand at every matrix product, which with few rows costs as much as the product.
Its attention is several passes over the whole bucket, and its top-k several over the vocabulary.
A shape that the kernels do not take is left to XLA.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float, Int

from t5x_lite.backends.base import Bans, Bias, Entries, Heads, Rows, Scores, Weights
from t5x_lite.backends.cpu import library
from t5x_lite.backends.xla import XlaBackend

# Up to this many rows, a product is bound by memory, and wider vectors would not help.
_MEMORY_BOUND_ROWS = 8


def _call(name: str, shape: tuple[int, ...], dtype: Any, *arguments: Array) -> Array:
    return jax.ffi.ffi_call(f"t5x_lite_{name}", jax.ShapeDtypeStruct(shape, dtype))(*arguments)


@dataclasses.dataclass(frozen=True)
class CpuBackend(XlaBackend):
    @property
    def cache_dtype(self) -> str:
        return "float32" if self.precision == "float32" else "bfloat16"

    def compiler_options(self, *, reads_vocabulary: bool) -> dict[str, Any]:
        """With the heavy work in the kernels, waking XLA's threads costs more than it saves."""
        return {} if reads_vocabulary else {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

    def _multiply(self, x: Rows, weights: Weights, active: Array | None) -> Rows:
        (outputs, inputs), count = weights.matrix.shape, x.size // x.shape[-1]
        # XLA uses wider vectors and int8 dot products where there are any.
        wider = {"avx512f", "avx_vnni"} if self.precision == "int8" else {"avx512f"}
        outrun = count > _MEMORY_BOUND_ROWS and wider & library.processor_flags()
        if outputs % 16 or inputs % 32 or outrun:
            return super()._multiply(x, weights, active)
        rows = (x if active is None else x * active[..., None]).reshape(count, inputs)
        scale = jnp.zeros(0, jnp.float32) if weights.scale is None else weights.scale
        y = _call("project", (count, outputs), jnp.float32, rows, weights.matrix, scale)
        return y.reshape(*x.shape[:-1], outputs)

    def _as_stored(self, entries: Entries) -> Entries:
        """Hides bfloat16 from XLA, which may widen a whole array just to write one entry of it."""
        return entries.view(jnp.uint16) if entries.dtype == jnp.bfloat16 else entries

    def attend(
        self,
        queries: Heads,
        keys: Entries,
        values: Entries,
        bias: Bias,
        scale: float,
        dropout: Callable[[Array], Array] | None = None,
    ) -> Heads:
        if keys.shape[2] % 8 or keys.shape[3] % 32:
            keys, values = (x.view(self.cache_dtype) for x in (keys, values))
            return super().attend(queries, keys, values, bias, scale)
        bias = bias.astype(jnp.float32)
        return _call("attend", queries.shape, jnp.float32, queries * scale, keys, values, bias)

    def take_rows(self, array: Entries, rows: Int[Array, " rows"], entries: int) -> Entries:
        batch, heads, _, dim = array.shape
        rows = rows.clip(0, batch - 1).astype(jnp.int32)
        return _call("take_rows", (len(rows), heads, entries, dim), array.dtype, array, rows)

    def log_normaliser(self, logits: Scores) -> Float[Array, "*rows 1"]:
        if logits.shape[-1] % 16:
            return super().log_normaliser(logits)
        return _call("log_normaliser", (*logits.shape[:-1], 1), jnp.float32, logits)

    def top_k(self, scores: Scores, count: int, bans: Bans) -> tuple[Array, Array]:
        *rows, vocab = scores.shape
        if vocab % 16 or bans.ids.shape[-1] != 1:
            return super().top_k(scores, count, bans)
        results = [
            jax.ShapeDtypeStruct((*rows, min(count, vocab)), t) for t in ("float32", "int32")
        ]
        bounds = (jnp.broadcast_to(ids, (*rows, 1)).astype(jnp.int32) for ids in bans)
        values, ids = jax.ffi.ffi_call("t5x_lite_top_k", results)(scores, *bounds)
        return values, ids

    def call_host(
        self, function: Callable[[Any], np.ndarray], result: jax.ShapeDtypeStruct, argument: Array
    ) -> Array:
        """The buffers are already on the host, and wrapping them as arrays is slow."""

        def fill(_: object, out: Any, argument: Any) -> None:
            np.asarray(out)[...] = function(argument)

        return buffer_callback(fill, result, has_side_effect=True)(argument)
