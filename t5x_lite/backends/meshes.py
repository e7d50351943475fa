"""The device mesh, and which of its axes each logical axis is spread over."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.base.state import Tree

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


def named_sharding(
    mesh: Mesh, logical_axes: Sequence[str | None], shape: Sequence[int] = ()
) -> NamedSharding:
    """Maps logical axes to the mesh. An axis of `shape` that does not divide evenly stays whole."""
    axes = [_MESH_AXES.get(axis or "") for axis in logical_axes]
    for at, (axis, size) in enumerate(zip(axes, shape, strict=False)):
        if axis is not None and size % mesh.shape[axis]:
            axes[at] = None
    return NamedSharding(mesh, PartitionSpec(*axes))


def local_mesh(num_partitions: int | None) -> Mesh | None:
    """Makes an engine's mesh from the local devices, as each process schedules its own requests."""
    return None if num_partitions is None else make_mesh(num_partitions, jax.local_devices())


def place(array: np.ndarray, mesh: Mesh | None, logical_axes: Sequence[str]) -> jax.Array:
    if mesh is None:
        return jax.device_put(array).block_until_ready()
    sharding = named_sharding(mesh, logical_axes, array.shape)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def spread(tree: Tree, mesh: Mesh | None) -> Tree:
    """Pins the sharding of rows and caches, so that programs hand them on without recompiling."""
    if mesh is None:
        return tree
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, _by_rows(x, mesh)), tree)


def spread_shapes(tree: Tree, mesh: Mesh | None) -> Tree:
    """Describes the arrays that `spread` gives, for compiling ahead of time."""

    def describe(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        sharding = None if mesh is None else _by_rows(leaf, mesh)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(describe, tree)


def _by_rows(leaf: jax.Array, mesh: Mesh) -> NamedSharding:
    return named_sharding(mesh, ("batch", "heads") if leaf.ndim == 4 else ("batch",), leaf.shape)
