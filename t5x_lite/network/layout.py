"""Derives the prediction layout from T5X's parameter tree.

A kernel becomes `{"weight": [out, in]}`, and kernels that read the same input become one. In int8
it is rotated, and has a `"scale"` for each output. It is built leaf by leaf, and is never saved.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from t5x_lite.backends import meshes
from t5x_lite.backends.quantisation import quantise_weights
from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.base.types import Params
from t5x_lite.network.config import T5Config
from t5x_lite.network.layers import fused_name
from t5x_lite.network.shapes import Path, param_axes, param_shapes

PRECISIONS = ("float32", "bfloat16", "int8")
_QUANTISED_AT_ONCE = 512
_ALIGNMENT = 64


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
    allocate = _allocator(config, jnp.dtype(precision), mesh)
    shapes = param_shapes(config)
    for target, sources in _matrices(config, fuse):
        order = -1 if sources[0][-1] == "kernel" else 1
        rows, columns = shapes[sources[0]][::order]
        weight = allocate(len(sources) * rows * columns).reshape(len(sources), rows, columns)
        scales = [
            _convert(_read(leaves, path).transpose((0, 1)[::order]), part)
            for path, part in zip(sources, weight, strict=True)
        ]
        matrix_axes = axes[sources[0]][::order]
        derived[*target, "weight"] = _place(weight.reshape(-1, columns), mesh, matrix_axes)
        if precision == "int8":
            derived[*target, "scale"] = _place(np.concatenate(scales), mesh, matrix_axes[:1])
    for path in axes:
        if path[-1] not in ("kernel", "embedding"):
            derived[path] = _place(_read(leaves, path), mesh, axes[path])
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


def _read(leaves: dict[Path, Any], path: Path) -> np.ndarray:
    array = np.asarray(leaves[path], np.float32)
    if not np.isfinite([array.min(), array.max()]).all():
        raise CheckpointError(
            f"The parameter {'/'.join(path)} has NaN or infinite values. If training diverged, "
            "use an earlier checkpoint."
        )
    return array


def _allocator(config: T5Config, dtype: np.dtype, mesh: Mesh | None) -> Callable[[int], np.ndarray]:
    """On a CPU, all weights lie in one array, which JAX then uses in place.

    NumPy asks for huge pages for an array that large, and a step reads those a quarter faster.
    """
    if mesh is not None or jax.default_backend() != "cpu":
        return lambda size: np.empty(size, dtype)
    sizes = [math.prod(shape) * dtype.itemsize for shape in param_shapes(config).values()]
    free = np.empty(sum(sizes) + _ALIGNMENT * len(sizes), np.uint8)

    def allocate(size: int) -> np.ndarray:
        nonlocal free
        start = -free.ctypes.data % _ALIGNMENT
        _, taken, free = np.split(free, [start, start + size * dtype.itemsize])
        return taken.view(dtype)

    return allocate


def _convert(matrix: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Fills `weight`, and returns the scales of its rows: none, unless it is int8."""
    if weight.dtype != np.int8:
        weight[...] = matrix
        return np.empty(0, np.float32)
    scale = np.empty(len(matrix), np.float32)
    for start in range(0, len(matrix), _QUANTISED_AT_ONCE):
        rows = slice(start, start + _QUANTISED_AT_ONCE)
        weight[rows], scale[rows] = quantise_weights(matrix[rows])
    return scale


def _place(array: np.ndarray, mesh: Mesh | None, axes: tuple[str, ...]) -> jax.Array:
    if mesh is None:
        return jax.device_put(array).block_until_ready()
    placement = meshes.named_sharding(mesh, axes)
    return jax.make_array_from_callback(array.shape, placement, lambda index: array[index])
