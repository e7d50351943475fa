"""Lists the tensors of a file that `torch.save` wrote, as a zip archive or in the older format."""

import struct
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.folders import damaged
from t5x_lite.checkpoints.formats import torch_pickle
from t5x_lite.checkpoints.formats.tensors import StoredTensor

_ZIP_SIGNATURE = b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of two fields after it.
_OLDER_SIGNATURE = 0x1950A86A20F9469CFC6C
_OLDER_HEADER = struct.Struct("<Q")  # A storage's number of elements.

Places = dict[str, range]
"""The bytes of the file that hold each storage."""


def open_file(path: Path) -> list[StoredTensor]:
    """Returns the tensors of the file's state dict."""
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        file.seek(0)
        try:
            state, places = _read_zip(file) if is_zip else _read_older(file)
            return _describe(state, places, path)
        except CheckpointError:
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            raise damaged(path, f"it is cut off, or torch did not save it: {error!r}") from None


def _read_zip(file: BinaryIO) -> tuple[Any, Places]:
    records = {}
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise _unusual(file, "was compressed after it was saved")
            file.seek(entry.header_offset)
            signature, *lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
            if signature != _ZIP_SIGNATURE:
                raise ValueError(f"{entry.filename} is not where the archive lists it")
            start = file.tell() + sum(lengths)
            # All records are in one folder, which may have any name.
            records[entry.filename.partition("/")[2]] = range(start, start + entry.file_size)
    if "byteorder" in records:
        file.seek(records["byteorder"].start)
        if file.read(3) == b"big":
            raise _unusual(file, "is big-endian")
    file.seek(records["data.pkl"].start)
    reader = torch_pickle.PickleReader(file)
    state = reader.load()
    return state, {key: records[f"data/{key}"] for key in reader.storages}


def _read_older(file: BinaryIO) -> tuple[Any, Places]:
    """Reads the format before torch 1.6: five pickles, then the storages that the last lists."""
    reader = torch_pickle.PickleReader(file)
    if reader.load() != _OLDER_SIGNATURE:
        raise ValueError("it lacks torch's signature")
    _version, _system, state, keys = (reader.load() for _ in range(4))
    places = {}
    for key in keys:
        (count,) = _OLDER_HEADER.unpack(file.read(_OLDER_HEADER.size))
        places[key] = range(file.tell(), file.tell() + count * reader.storages[key].dtype.itemsize)
        file.seek(places[key].stop)
    return state, places


def _describe(state: Any, places: Places, path: Path) -> list[StoredTensor]:
    size = path.stat().st_size
    if any(place.stop > size for place in places.values()):
        raise damaged(path, f"it is cut off at byte {size:,}")
    entries = state.items() if isinstance(state, dict) else ()
    views = {
        str(name): view for name, view in entries if isinstance(view, torch_pickle.PickledTensor)
    }
    if not views:
        raise CheckpointError(
            f"{path} is not a state dict: it has no tensors by name at its top level. "
            "Save the model's state_dict() alone."
        )
    tensors = []
    for name, (storage, offset, shape, strides) in views.items():
        place = places[storage.key]
        start = place.start + offset * storage.dtype.itemsize
        tensor = StoredTensor(name, path, start, storage.dtype, shape, strides)
        if start + tensor.span > place.stop:
            raise damaged(path, f"{name} reaches past its storage")
        tensors.append(tensor)
    return tensors


def _unusual(file: BinaryIO, how: str) -> CheckpointError:
    return CheckpointError(
        f"{file.name} {how}, and such files are not read. Load it with torch, and save it again."
    )
