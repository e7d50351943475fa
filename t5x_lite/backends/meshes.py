"""The device mesh, and which of its axes each logical axis is spread over."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named

_MESH_AXES = {
    "batch": "data",
    "heads": "model",
    "joined_kv": "model",
    "mlp": "model",
    "vocab": "model",
}


def make_mesh(num_partitions: int, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Splits the model `num_partitions` ways, and the batch over the devices that remain."""
    devices = jax.devices() if devices is None else devices
    if type(num_partitions) is not int or num_partitions < 1 or len(devices) % num_partitions:
        raise InputError(
            f"{named('num_partitions')} is {num_partitions!r}; it must divide the number of "
            f"devices, which is {len(devices)}."
        )
    return Mesh(np.array(devices).reshape(-1, num_partitions), ("data", "model"))


def named_sharding(mesh: Mesh, logical_axes: Sequence[str | None]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(_MESH_AXES.get(a or "") for a in logical_axes)))
