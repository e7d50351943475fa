"""Reads the arrays of T5X's native and Orbax checkpoints, through TensorStore.

Orbax's own reader wants the devices that wrote a checkpoint or a whole tree to restore into, and
is slow to import. TensorStore, on which it is built, reads any part of any array.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.checkpoint import LazyArray, TreePath
from t5x_lite.checkpoints.folders import damaged, read_json, read_optional_json

TREE_FILE = "_METADATA"
_PLACEHOLDER = "PLACEHOLDER://"


class InlineArray(LazyArray):
    def __init__(self, name: str, value: Any) -> None:
        self._value = np.asarray(value)
        self.name, self.shape = name, self._value.shape

    def read(self, index: Any = ...) -> np.ndarray:
        return np.array(self._value[index])


class ZarrArray(LazyArray):
    def __init__(self, name: str, folder: Path, store: Any) -> None:
        self.name, self.shape = name, tuple(store.shape)
        self._folder, self._store = folder, store

    def read(self, index: Any = ...) -> np.ndarray:
        try:
            return self._store[index].read().result()
        except ValueError as error:
            raise _unreadable(self._folder, self.name, error) from None


class ArrayFolder:
    """A folder of zarr arrays: each in a folder of its own, or all in one OCDBT store."""

    def __init__(self, folder: Path) -> None:
        import tensorstore

        self._folder = folder
        self._context = tensorstore.Context()
        layout = read_optional_json(folder / TREE_FILE)
        self._driver = "zarr3" if layout.get("use_zarr3") else "zarr"
        self._is_ocdbt = layout.get("use_ocdbt", (folder / "manifest.ocdbt").exists())

    def open(self, name: str) -> ZarrArray:
        import tensorstore

        if self._is_ocdbt:
            base = {"driver": "file", "path": f"{self._folder}/"}
            kvstore = {"driver": "ocdbt", "base": base, "path": f"{name}/"}
        else:
            kvstore = {"driver": "file", "path": f"{self._folder / name}/"}
        # By default a lost chunk would read as zeros.
        spec = {"driver": self._driver, "kvstore": kvstore, "fill_missing_data_reads": False}
        try:
            store = tensorstore.open(spec, read=True, context=self._context).result()
        except ValueError as error:
            raise _unreadable(self._folder, name, error) from None
        if store.dtype.name == "uint16":
            raise CheckpointError(
                f"{name} in {self._folder} is bfloat16 stored as uint16, as in version 2 of "
                "T5X's format, which is not supported. Use a float32 copy of the checkpoint."
            )
        return ZarrArray(name, self._folder, store)

    def open_leaf(self, path: TreePath, leaf: Any) -> LazyArray:
        """Opens a leaf of a checkpoint's tree: an array, a TensorStore spec or a placeholder."""
        if isinstance(leaf, str):
            return self.open(leaf.removeprefix(_PLACEHOLDER))
        if isinstance(leaf, Mapping):
            # The driver and bucket say where it was written. Only the relative path is used.
            return self.open(Path(leaf.get("path") or leaf["kvstore"]["path"]).name)
        return InlineArray(".".join(path), leaf)


def orbax_leaves(folder: Path) -> dict[TreePath, str]:
    """A placeholder for each array that an Orbax folder lists."""
    try:
        entries = read_json(folder / TREE_FILE)["tree_metadata"].values()
        paths = [tuple(str(key["key"]) for key in entry["key_metadata"]) for entry in entries]
    except (AttributeError, KeyError, TypeError):
        raise damaged(folder / TREE_FILE, "it does not list the arrays") from None
    return {path: _PLACEHOLDER + ".".join(path) for path in paths}


def flatten(tree: Any, prefix: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    if isinstance(tree, Mapping) and not {"driver", "kvstore"} <= tree.keys():
        for key, subtree in tree.items():
            yield from flatten(subtree, (*prefix, str(key)))
    else:
        yield prefix, tree


def open_params(folder: Path, leaves: Mapping[TreePath, Any]) -> dict[TreePath, LazyArray]:
    store = ArrayFolder(folder)
    targets = {path: leaf for path, leaf in leaves.items() if path[0] == "target"}
    return {path[1:]: store.open_leaf(path, leaf) for path, leaf in targets.items()}


def _unreadable(folder: Path, name: str, error: ValueError) -> CheckpointError:
    reason = str(error).partition(" [")[0]  # The rest is TensorStore's spec and source lines.
    return damaged(folder, f"{name} cannot be read: {reason}")
