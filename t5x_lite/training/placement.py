"""Shards the weights, the optimiser's state and the batches over the devices."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from t5x_lite.backends.meshes import named_sharding
from t5x_lite.base.types import Batch, Params, PyTree
from t5x_lite.network.config import ModelConfig, Parameter


def abstract_params(config: ModelConfig, mesh: Mesh) -> dict[str, Any]:
    """The model's parameter tree, as shapes with shardings."""
    return abstract_tree(config.parameters(), mesh)


def abstract_tree(
    table: Iterable[Parameter], mesh: Mesh, matrix_dtype: str = "float32"
) -> dict[str, Any]:
    """A table of parameters as a tree of shapes with shardings. Only matrices may be narrow."""
    leaves = {
        each.path: jax.ShapeDtypeStruct(
            each.shape,
            jnp.dtype(matrix_dtype if each.path[-1] in ("kernel", "embedding") else "float32"),
            sharding=named_sharding(mesh, each.axes, each.shape),
        )
        for each in table
    }
    return traverse_util.unflatten_dict(leaves)


def place_optimizer_state(state: PyTree, params: Params, mesh: Mesh) -> PyTree:
    """Shards a slot like its parameter. Factored slots and counts are small, and replicated."""
    by_path = traverse_util.flatten_dict(dict(params))

    def place(path: tuple[Any, ...], slot: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        param = by_path.get(tuple(key.key for key in path if hasattr(key, "key")))
        mirrors = param is not None and param.shape == slot.shape
        sharding = param.sharding if mirrors else named_sharding(mesh, ())
        return jax.ShapeDtypeStruct(slot.shape, slot.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, state)


def read_into_shards(leaf: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Reads only the slices of `leaf` that this process's devices hold."""
    # The copy matters: a step overwrites its buffers, which must not be the caller's.
    array = jax.make_array_from_callback(
        like.shape, like.sharding, lambda index: np.array(leaf[index], like.dtype, order="C")
    )
    return array.block_until_ready()  # Otherwise the copies of many leaves wait at once.


def data_shard(mesh: Mesh) -> tuple[int, int]:
    """Returns the index of this process's shard of the data, and the number of shards.

    Processes that hold parts of one copy of the model read the same shard.
    """
    groups = list(dict.fromkeys(frozenset(d.process_index for d in row) for row in mesh.devices))
    mine = next(index for index, group in enumerate(groups) if jax.process_index() in group)
    return mine, len(groups)


def global_batch(rows: Mapping[str, np.ndarray], mesh: Mesh) -> Batch:
    """Joins the rows that each process read from its shard."""
    placement = named_sharding(mesh, ("batch",))
    return {
        name: jax.make_array_from_process_local_data(placement, values)
        for name, values in rows.items()
    }


def place_batch(rows: Mapping[str, np.ndarray], mesh: Mesh) -> Batch:
    """Spreads rows that every process has over the devices."""
    placement = named_sharding(mesh, ("batch",))
    return {
        name: jax.make_array_from_callback(values.shape, placement, values.__getitem__)
        for name, values in rows.items()
    }
