"""The tensors of a folder's safetensors files, each read by itself.

The library's reader maps a whole file, and every page read then stays resident beside the
arrays. Reading each tensor at its offset keeps the peak at one tensor.
"""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from t5x_lite.base.errors import CheckpointError
from t5x_lite.base.options import named
from t5x_lite.checkpoints.checkpoint import LazyArray
from t5x_lite.checkpoints.folders import damaged, read_json

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": jnp.bfloat16}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
# JAX takes a host array with no copy only if it is aligned to this many bytes.
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True, repr=False)
class Tensor(LazyArray):
    name: str
    file: Path
    offset: int
    stored_dtype: np.dtype
    shape: tuple[int, ...]
    transposed: bool = False
    scale: float = 1.0

    def transpose(self) -> "Tensor":
        return dataclasses.replace(self, shape=self.shape[::-1], transposed=not self.transposed)

    def read(self, index: Any = ...) -> np.ndarray:
        try:
            array = self._read_all() if index is ... else self._read_part(index)
        except (OSError, ValueError) as error:
            raise damaged(self.file, f"{self.name} cannot be read: {error}") from None
        return array if self.scale == 1.0 else array * np.float32(self.scale)

    @property
    def _order(self) -> Any:
        return "F" if self.transposed else "C"

    def _read_all(self) -> np.ndarray:
        size = math.prod(self.shape) * self.stored_dtype.itemsize
        room = np.empty(size + _ALIGNMENT, np.uint8)
        start = -room.ctypes.data % _ALIGNMENT
        buffer = room[start : start + size]
        with self.file.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(buffer.data) != size:
                raise ValueError("the file is cut off")
        return buffer.view(self.stored_dtype).reshape(self.shape, order=self._order)

    def _read_part(self, index: Any) -> np.ndarray:
        mapped = np.memmap(self.file, self.stored_dtype, "r", self.offset, self.shape, self._order)
        return np.array(mapped[index])


def file_names(folder: Path) -> list[str]:
    """The weight files that the folder should have."""
    if (folder / WEIGHTS_FILE).is_file() or not (folder / INDEX_FILE).is_file():
        return [WEIGHTS_FILE]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise damaged(folder / INDEX_FILE, "it has no weight_map")
    return sorted(set(map(str, weight_map.values())))


def open_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in file_names(folder):
        if not (folder / name).is_file():
            raise _missing_file(folder, name)
        tensors |= _open_file(folder / name)
    return tensors


def _missing_file(folder: Path, name: str) -> CheckpointError:
    if name != WEIGHTS_FILE:
        return CheckpointError(
            f"{folder} is incomplete: it lacks {name}, which {INDEX_FILE} lists. "
            "Download or copy it again."
        )
    pickled = any(folder.glob("pytorch_model*.bin"))
    found = "only pickled weights (pytorch_model.bin)" if pickled else f"no {WEIGHTS_FILE}"
    return CheckpointError(
        f"{folder} has {found}, and only safetensors are read. To convert a model, load it with "
        "transformers and call save_pretrained on it and on its tokeniser."
    )


def _open_file(path: Path) -> dict[str, Tensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(_LENGTH_BYTES)
            if start == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull` there.")
            length = int.from_bytes(start, "little")
            if length > min(size - _LENGTH_BYTES, _MAX_HEADER_BYTES):
                raise damaged(path, "it is cut off, or is not a safetensors file")
            header = json.loads(file.read(length))
        return {
            name: _describe(name, entry, path, _LENGTH_BYTES + length, size)
            for name, entry in header.items()
            if name != "__metadata__"
        }
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error.strerror}).") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise damaged(path, "its safetensors header is malformed") from None


def _describe(name: str, entry: dict[str, Any], path: Path, start: int, size: int) -> Tensor:
    if entry["dtype"] not in _DTYPES:
        raise CheckpointError(
            f"{name} in {path} is stored as {entry['dtype']}, and quantised files are not read. "
            f"Load the floating-point weights, with {named('precision', 'int8')} if need be."
        )
    dtype, shape = np.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
    begin, end = (start + offset for offset in entry["data_offsets"])
    if end > size:
        raise damaged(path, f"it is cut off at byte {size:,}, and {name} ends at {end:,}")
    if end - begin != math.prod(shape) * dtype.itemsize:
        raise damaged(path, f"the bytes of {name} do not match its shape")
    return Tensor(name, path, begin, dtype, shape)
