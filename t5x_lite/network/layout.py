"""Derives the prediction layout from T5X's parameter tree.

A kernel becomes `{"weight": [out, in]}`, with a `"scale"` for each output in int8, and kernels
that read the same input become one. It is built leaf by leaf, and is never saved.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from t5x_lite import sharding
from t5x_lite.network.config import T5Config
from t5x_lite.network.layers import fused_name
from t5x_lite.network.products import INT8_MAX
from t5x_lite.network.shapes import Path, param_axes
from t5x_lite.types import InputError, Params

PRECISIONS = ("float32", "bfloat16", "int8")
_QUANTISED_AT_ONCE = 512


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"precision is {precision!r}; choose from {', '.join(PRECISIONS)}.")


def prediction_params(
    config: T5Config, params: Params, *, precision: str = "float32", mesh: Mesh | None = None
) -> dict[str, Any]:
    """`params` may have a checkpoint's lazy leaves, which are then read one at a time."""
    check_precision(precision)
    leaves = traverse_util.flatten_dict(dict(params))
    axes = param_axes(config)
    # A fused kernel's shards would not line up with the heads.
    fuse = mesh is None or mesh.shape["model"] == 1
    derived = {}
    for target, sources in _matrices(config, fuse):
        transposed = sources[0][-1] == "kernel"
        parts = [np.asarray(leaves[path], np.float32) for path in sources]
        parts = [part.T for part in parts] if transposed else parts
        matrix_axes = axes[sources[0]][:: -1 if transposed else 1]
        matrix = parts[0] if len(parts) == 1 else np.concatenate(parts)
        for name, array in _reduce(matrix, precision).items():
            derived[*target, name] = _place(array, mesh, matrix_axes[: array.ndim])
    for path in axes:
        if path[-1] not in ("kernel", "embedding"):
            derived[path] = _place(np.asarray(leaves[path], np.float32), mesh, axes[path])
    return traverse_util.unflatten_dict(derived)


def _matrices(config: T5Config, fuse: bool) -> Iterator[tuple[Path, list[Path]]]:
    """Each matrix's place in the layout, and the parameters that make it."""
    groups = {
        "attention": ("query", "key", "value"),
        "self_attention": ("query", "key", "value"),
        "encoder_decoder_attention": ("key", "value"),
        "mlp": config.mlp_input_names,
    }
    # The two vocabulary-sized matrices come first, while there is most room for their copies.
    for path, axes in sorted(param_axes(config).items(), key=lambda item: "vocab" not in item[1]):
        if path[-1] != "kernel" and axes[0] != "vocab":
            continue
        block, name = path[:-2], path[-2]
        group = groups.get(block[-1], ()) if fuse and block else ()
        if name not in group:
            yield path[:-1], [path]
        elif name == group[0]:
            yield (*block, fused_name(group)), [(*block, member, "kernel") for member in group]


def _reduce(matrix: np.ndarray, precision: str) -> dict[str, np.ndarray]:
    if precision != "int8":
        return {"weight": np.ascontiguousarray(matrix, jnp.dtype(precision))}
    scale = np.maximum(np.maximum(matrix.max(axis=1), -matrix.min(axis=1)), 1e-20) / INT8_MAX
    weight = np.empty(matrix.shape, np.int8)
    for start in range(0, len(matrix), _QUANTISED_AT_ONCE):
        rows = slice(start, start + _QUANTISED_AT_ONCE)
        weight[rows] = np.rint(matrix[rows] / scale[rows, None])
    return {"weight": weight, "scale": scale}


def _place(array: np.ndarray, mesh: Mesh | None, axes: tuple[str, ...]) -> jax.Array:
    if mesh is None:
        return jax.device_put(array).block_until_ready()
    placement = sharding.named_sharding(mesh, axes)
    return jax.make_array_from_callback(array.shape, placement, lambda index: array[index])
