"""Derives the prediction layout from a model's parameters.

Each kernel and token table becomes the back end's `Weights`, and kernels that read the same input
become one. It is built leaf by leaf, and is never saved.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from t5x_lite.backends import meshes
from t5x_lite.backends.base import Backend, Unpacked
from t5x_lite.base.errors import CheckpointError
from t5x_lite.base.types import Params
from t5x_lite.network.base import Network
from t5x_lite.network.config import Parameter, Path
from t5x_lite.network.layers import PACKED, fused_name


def for_prediction(network: Network, params: Params, backend: Backend) -> tuple[Network, Params]:
    """`params` may have a checkpoint's lazy leaves, which are then read one at a time."""
    config = network.config.replace(dtype=backend.cache_dtype, remat=False)
    leaves = traverse_util.flatten_dict(dict(params))
    products: dict[Path, list[Parameter]] = {}
    derived: dict[Path, Any] = {}
    # The vocabulary-sized matrices come first, while there is most room for their copies.
    for each in sorted(config.parameters(), key=lambda each: "vocab" not in each.axes):
        if each.path[-1] in ("kernel", "embedding"):
            *block, layer, _ = each.path
            name = fused_name(each.fused) if len(each.fused) > 1 and backend.fuses else layer
            products.setdefault((*block, name, PACKED), []).append(each)
        elif (*each.path[:-1], "kernel") not in leaves:
            derived[each.path] = meshes.place(_read(leaves, each.path), backend.mesh, each.axes)
    packed = backend.pack([_unpacked(leaves, parts) for parts in products.values()])
    derived.update(zip(products, packed, strict=True))
    return network.clone(config=config, backend=backend), traverse_util.unflatten_dict(derived)


def _unpacked(leaves: Mapping[Path, Any], parts: list[Parameter]) -> Unpacked:
    first = parts[0]
    order = -1 if first.path[-1] == "kernel" else 1
    biases = [path for each in parts if (path := (*each.path[:-1], "bias")) in leaves]
    return Unpacked(
        [functools.partial(_read, leaves, each.path, transposed=order < 0) for each in parts],
        first.shape[::order],
        first.axes[::order],
        np.concatenate([_read(leaves, path) for path in biases]) if biases else None,
    )


def _read(leaves: Mapping[Path, Any], path: Path, *, transposed: bool = False) -> np.ndarray:
    array = np.asarray(leaves[path], np.float32)
    if not np.isfinite([array.min(), array.max()]).all():
        raise CheckpointError(
            f"The parameter {'/'.join(path)} has NaN or infinite values. If training diverged, "
            "use an earlier checkpoint."
        )
    return array.T if transposed else array
