"""How each kind of processor runs the network. Nothing else asks JAX which devices it has."""

import jax
from jax.sharding import Mesh

from t5x_lite.backends.base import Backend
from t5x_lite.backends.cpu import CpuBackend, library
from t5x_lite.backends.xla import XlaBackend

KERNELS_VARIABLE = library.ENVIRONMENT_VARIABLE


def plain() -> Backend:
    """For parameters as they are stored. JAX can differentiate, map and export all that it does."""
    return XlaBackend(jax.default_backend())


def for_prediction(precision: str, mesh: Mesh | None = None) -> Backend:
    """The fastest back end for the devices at hand."""
    mesh = None if mesh is None or mesh.size == 1 else mesh
    platform, device = jax.default_backend(), jax.config.values["jax_default_device"]
    # The kernels cannot be sharded.
    if platform == "cpu" and mesh is None and (instructions := library.chosen()):
        return CpuBackend(platform, precision, device=device, instructions=instructions)
    return XlaBackend(platform, precision, mesh, device)
