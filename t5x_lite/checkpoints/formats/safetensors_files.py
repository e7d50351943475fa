"""Lists the tensors of a safetensors file, from its header.

The safetensors library does not give a tensor's offset, which `StoredTensor` needs to read it
into aligned memory of its own. docs/models.md compares the two.
"""

import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.folders import damaged
from t5x_lite.checkpoints.formats.tensors import StoredTensor, quantised

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_DTYPES: dict[str, Any] = {
    **{"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": jnp.bfloat16, "BOOL": "?"},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000


def open_file(path: Path) -> list[StoredTensor]:
    """Returns the file's tensors, and reads only its header."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > min(size - _LENGTH_BYTES, _MAX_HEADER_BYTES):
            raise damaged(path, "it is cut off, or is not a safetensors file")
        header = file.read(length)
    tensors = []
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _DTYPES:
                raise quantised(name, entry["dtype"], path)
            tensors.append(_describe(name, entry, path, _LENGTH_BYTES + length, size))
    except CheckpointError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise damaged(path, "its safetensors header is malformed") from None
    return tensors


def _describe(name: str, entry: dict[str, Any], path: Path, start: int, size: int) -> StoredTensor:
    dtype, shape = np.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
    begin, end = (start + offset for offset in entry["data_offsets"])
    if end > size:
        raise damaged(path, f"it is cut off at byte {size:,}, and {name} ends at {end:,}")
    if end - begin != math.prod(shape) * dtype.itemsize:
        raise damaged(path, f"the bytes of {name} do not match its shape")
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return StoredTensor(name, path, begin, dtype, shape, strides)
