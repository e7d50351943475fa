"""Chooses the back end that runs the network. No other package asks JAX for its devices."""

import contextlib
import dataclasses
import functools
import importlib.util
import logging
import os
import re
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from t5x_lite.backends import self_check
from t5x_lite.backends.accelerator import AcceleratorBackend, GpuBackend
from t5x_lite.backends.base import Backend
from t5x_lite.backends.cpu import CpuBackend, library
from t5x_lite.backends.xla import XlaBackend

GPU_KERNELS_VARIABLE = "T5X_LITE_GPU_KERNELS"
# Pallas refuses to compile for a GPU that it does not know.
_TRITON_GPUS = re.compile(r"NVIDIA (A100|H100|H200|B200|L4)\b")

_logger = logging.getLogger(__name__)


class Choice(NamedTuple):
    """A back end, and why it has kernels or has none."""

    backend: Backend
    reason: str


def plain() -> Backend:
    """Returns the back end for parameters as they are stored, for training and `jax.export`."""
    return for_platform(jax.default_backend())


def for_prediction(precision: str, mesh: Mesh | None = None) -> Backend:
    """Returns the fastest back end for the devices at hand."""
    return choose(precision, mesh).backend


def choose(precision: str, mesh: Mesh | None = None) -> Choice:
    """Chooses the back end for prediction. Kernels are used only if they pass their check."""
    mesh = None if mesh is None or mesh.size == 1 else mesh
    device = jax.config.values["jax_default_device"]
    backend, reason = _unchecked(jax.default_backend(), precision, mesh, device)
    if backend.kernels is None:
        return Choice(backend, reason)
    if (problem := self_check.problem_of(backend)) is None:
        return Choice(backend, f"{reason}, and they passed their check against XLA")
    _logger.warning(
        "The %s kernels failed their check on this machine, so XLA does their work more slowly: "
        "%s. Please report it with the output of `t5x-lite info`. To check again, delete %s.",
        backend.kernels.name,
        problem,
        self_check.verdicts_folder(),
    )
    reason = f"the {backend.kernels.name} kernels failed their check: {problem}"
    if isinstance(backend, GpuBackend):
        return Choice(dataclasses.replace(backend, pallas=None), reason)
    return Choice(XlaBackend(backend.platform, precision, mesh, device), reason)


def for_platform(
    platform: str,
    precision: str | None = None,
    mesh: Mesh | None = None,
    device: jax.Device | None = None,
) -> Backend:
    """Returns a platform's back end without running anything, so the device may be absent."""
    return _unchecked(platform, precision, mesh, device).backend


@functools.cache
def training_options() -> dict[str, str]:
    """Returns the compiler options for a training step.

    On a CPU, XLA drops optimisation barriers before it fuses, and starts each operation as early
    as it can. Either way it would hold the activations that the backward pass should recompute.
    """
    if jax.default_backend() != "cpu":
        return {}
    wanted = {
        "xla_disable_hlo_passes": "cse_barrier_expander",
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
    options = {}
    for name, value in wanted.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Older releases refuse it.
            jax.jit(jax.lax.optimization_barrier).lower(0.0).compile({name: value})
            options[name] = value
    return options


def _unchecked(
    platform: str, precision: str | None, mesh: Mesh | None, device: jax.Device | None
) -> Choice:
    kind = {"tpu": AcceleratorBackend, "gpu": GpuBackend}.get(platform, XlaBackend)
    xla = kind(platform, precision, mesh, device)
    if precision is None or mesh is not None:
        return Choice(xla, "kernels cannot be sharded, differentiated or exported")
    if platform == "gpu":
        if obstacle := _obstacle_to_triton(device):
            return Choice(xla, obstacle)
        fused = GpuBackend(platform, precision, device=device, pallas="compiled")
        return Choice(fused, "Pallas can compile the kernels for this GPU")
    if platform != "cpu":
        return Choice(xla, f"there are no kernels for the platform {platform}")
    if precision == "float16":
        return Choice(xla, "the CPU kernels have no float16")
    instructions, reason = library.choose()
    if instructions is None:
        return Choice(xla, reason)
    return Choice(CpuBackend(platform, precision, device=device, instructions=instructions), reason)


def _obstacle_to_triton(device: jax.Device | None) -> str | None:
    kind = (device or jax.local_devices()[0]).device_kind
    if os.getenv(GPU_KERNELS_VARIABLE) == "off":
        return f"{GPU_KERNELS_VARIABLE} is off"
    if not _TRITON_GPUS.match(kind):
        return f"Pallas cannot compile the kernels for {kind}"
    return None if has_triton() else f"JAX {jax.__version__} has no Triton back end"


def has_triton() -> bool:
    """Says whether Pallas has its back end for Triton, which JAX 0.12.2 removed."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None
