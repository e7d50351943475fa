"""Reads `torch.save`'s pickles as descriptions of tensors, with no torch.

A pickle can call whatever it can name. Here it can name only `OrderedDict` and stand-ins for the
functions that rebuild tensors, which record their arguments.
"""

import collections
import functools
import pickle
import pickletools
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from t5x_lite.base.errors import CheckpointError

_STORAGE_TYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
}
_TENSOR_TYPES = ("torch.Tensor", "torch.nn.parameter.Parameter")


class Storage(NamedTuple):
    """A run of numbers that the file keeps outside the pickle, under `key`."""

    key: str
    dtype: np.dtype


class PickledTensor(NamedTuple):
    """A tensor's place in its storage, in elements."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _tensor(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = None,
    hooks: Any = None,
    flags: Any = None,
) -> PickledTensor:
    numbers = (offset, *shape, *strides)
    if not isinstance(storage, Storage) or any(type(n) is not int or n < 0 for n in numbers):
        raise ValueError("a tensor is malformed")
    if len(shape) != len(strides) or flags:  # A flag negates or conjugates the stored numbers.
        raise ValueError("a tensor is not a plain view of its storage")
    return PickledTensor(storage, offset, tuple(shape), tuple(strides))


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, state: rebuild(*args),
}


class PickleReader:
    """Reads the pickles of an open file, and notes the storages that they refer to."""

    def __init__(self, file: BinaryIO) -> None:
        self.storages: dict[str, Storage] = {}
        self._file = file

    def load(self) -> Any:
        """Loads the pickle at the file's position, and leaves the file at that pickle's end."""
        start = self._file.tell()
        for count, (opcode, argument, _) in enumerate(pickletools.genops(self._file)):
            # The unpickler would make a table as long as a damaged index, which may be gigabytes.
            if opcode.name.endswith("PUT") and int(argument or 0) > count:
                raise ValueError("its pickle is malformed")
        self._file.seek(start)
        return _Unpickler(self._file, self.storages).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, storages: dict[str, Storage]) -> None:
        super().__init__(file, encoding="utf-8")
        self._file_name, self._storages = file.name, storages

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name in _REBUILDERS:
            # A pickle may set attributes on what it is given, so each gets an object of its own.
            return functools.partial(_REBUILDERS[full_name])
        if full_name in _STORAGE_TYPES or full_name in _TENSOR_TYPES:
            return full_name
        raise CheckpointError(
            f"{self._file_name} asks for {full_name!r}, which is not part of a plain tensor, and "
            "code from a file is never run. If you trust the file, load it with torch and save "
            "its state dict as safetensors."
        )

    def persistent_load(self, pid: Any) -> Storage:
        kind, storage_type, key, _device, _size, *view = pid
        if kind != "storage" or any(view):
            raise ValueError("it refers to something other than a whole storage")
        storage = Storage(key, jnp.dtype(_STORAGE_TYPES[storage_type]))
        self._storages[key] = storage
        return storage
