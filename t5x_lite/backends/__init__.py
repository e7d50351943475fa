"""How each kind of processor runs the network. Nothing else asks JAX which devices it has."""

import functools
import importlib.util
import os
import re

import jax
from jax.sharding import Mesh

from t5x_lite.backends.accelerator import AcceleratorBackend, GpuBackend
from t5x_lite.backends.base import Backend
from t5x_lite.backends.cpu import CpuBackend, library
from t5x_lite.backends.xla import XlaBackend

KERNELS_VARIABLE = library.ENVIRONMENT_VARIABLE
GPU_KERNELS_VARIABLE = "T5X_LITE_GPU_KERNELS"
# Pallas refuses those it does not know.
_TRITON_GPUS = re.compile(r"NVIDIA (A100|H100|H200|B200|L4)\b")


def plain() -> Backend:
    """For parameters as they are stored. JAX can differentiate, map and export all that it does."""
    return for_platform(jax.default_backend())


def for_prediction(precision: str, mesh: Mesh | None = None) -> Backend:
    """The fastest back end for the devices at hand."""
    mesh = None if mesh is None or mesh.size == 1 else mesh
    return for_platform(
        jax.default_backend(), precision, mesh, jax.config.values["jax_default_device"]
    )


def for_platform(
    platform: str,
    precision: str | None = None,
    mesh: Mesh | None = None,
    device: jax.Device | None = None,
) -> Backend:
    # Kernels cannot be sharded, differentiated or exported.
    may_use_kernels = precision is not None and mesh is None
    if platform == "tpu":
        return AcceleratorBackend(platform, precision, mesh, device)
    if platform == "gpu":
        pallas = "compiled" if may_use_kernels and _runs_triton(device) else None
        return GpuBackend(platform, precision, mesh, device, pallas=pallas)
    has_kernels = platform == "cpu" and may_use_kernels and precision != "float16"
    if has_kernels and (instructions := library.chosen()):
        return CpuBackend(platform, precision, device=device, instructions=instructions)
    return XlaBackend(platform, precision, mesh, device)


@functools.cache
def training_options() -> dict[str, str]:
    """Compiler options for a training step.

    On a CPU, XLA starts each operation as early as it can. It would then recompute all of the
    backward pass's activations at once, and hold them all.
    """
    options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # Older releases lack the option.
        return {}
    return options if jax.default_backend() == "cpu" else {}


def _runs_triton(device: jax.Device | None) -> bool:
    is_known = _TRITON_GPUS.match((device or jax.local_devices()[0]).device_kind)
    return bool(is_known) and os.getenv(GPU_KERNELS_VARIABLE) != "off" and has_triton()


def has_triton() -> bool:
    """JAX 0.12.2 removed Pallas's back end for Triton."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None
