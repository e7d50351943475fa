"""The back ends for GPUs and TPUs, where kernel launches and copies bound a step's speed."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends.base import Bans, Bias, Entries, Heads, Kernels, Norm, Rows, Scores, Weights
from t5x_lite.backends.xla import XlaBackend
from t5x_lite.base import tuning

# XLA's fast top-k kernel for GPUs needs k <= 16, and rows of at least 1,024 scores.
_GPU_TOP_K, _GPU_TOP_K_ROW = 16, 1024


@dataclasses.dataclass(frozen=True)
class AcceleratorBackend(XlaBackend):
    @property
    def tuning(self) -> tuning.Tuning:
        return tuning.ACCELERATOR

    @property
    def cache_dtype(self) -> str:
        return "float32" if self.precision == "float32" else "bfloat16"

    def _stored(self, dtype: str) -> str:
        """A float16 model has a float16 cache. Keys and values are small enough for it."""
        return "float16" if self.precision == "float16" else dtype

    def empty_entries(self, shape: tuple[int, ...], dtype: str) -> Entries:
        return jnp.zeros(shape, self._stored(dtype))

    def write_entries(
        self, old: Entries | None, new: Heads, offset: Int[Array, " batch"] | None, dtype: str
    ) -> Entries:
        return super().write_entries(old, new, offset, self._stored(dtype))


@dataclasses.dataclass(frozen=True)
class GpuBackend(AcceleratorBackend):
    pallas: str | None = dataclasses.field(default=None, kw_only=True)
    """How the kernels run: "compiled", "interpreted", or not at all."""

    @property
    def kernels(self) -> Kernels | None:
        if not self.pallas:
            return None
        sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("fused_*.py"))))
        device = self.device or jax.local_devices()[0]
        machine = f"{device.device_kind}, {device.client.platform_version}"
        return Kernels("Pallas", f"{self.pallas}-{hashlib.sha256(sources).hexdigest()}", machine)

    def compiler_options(self, *, reads_vocabulary: bool) -> dict[str, Any]:
        return {
            # By default, XLA leaves loops out of its CUDA graphs.
            "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,WHILE",
            # cuBLAS needs fewer launches for a product and its residual. But Triton's products
            # absorb the transposes of attention, which counts for more where XLA computes that.
            "xla_gpu_enable_triton_gemm": not self.pallas,
        }

    def project(
        self,
        x: Rows,
        weights: Weights,
        *,
        active: Bool[Array, "*rows"] | None = None,
        norm: Norm | None = None,
        activations: Sequence[str] = (),
        residual: Rows | None = None,
    ) -> list[Rows]:
        # A plain product, with or without a residual, is already one launch.
        if self.pallas and residual is None and (norm or activations or weights.parts > 1):
            from t5x_lite.backends import fused_projection

            if fused_projection.suits(x, weights, activations):
                interpret = self.pallas == "interpreted"
                return fused_projection.project(x, weights, norm, activations, interpret)
        return super().project(x, weights, norm=norm, activations=activations, residual=residual)

    def attend(
        self,
        queries: Heads,
        keys: Entries,
        values: Entries,
        bias: Bias,
        scale: float,
        dropout: Callable[[Array], Array] | None = None,
    ) -> Heads:
        if self.pallas and dropout is None:
            from t5x_lite.backends import fused_attention

            if fused_attention.suits(queries, keys):
                interpret = self.pallas == "interpreted"
                return fused_attention.attend(queries, keys, values, bias, scale, interpret)
        return super().attend(queries, keys, values, bias, scale, dropout)

    def log_normaliser(self, logits: Scores) -> Float[Array, "*rows 1"]:
        largest = logits.max(axis=-1, keepdims=True)
        return largest + jnp.log(jnp.exp(logits - largest).sum(axis=-1, keepdims=True))

    def top_k(self, scores: Scores, count: int, bans: Bans) -> tuple[Array, Array]:
        if count > _GPU_TOP_K or scores.shape[-1] < _GPU_TOP_K_ROW:
            return super().top_k(scores, count, bans)
        values, ids = lax.top_k(bans.apply(scores).reshape(-1, scores.shape[-1]), count)
        return values.reshape(*scores.shape[:-1], count), ids.reshape(*scores.shape[:-1], count)
