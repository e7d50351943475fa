"""Hugging Face tensors, each read by itself when it is asked for.

The libraries' readers map or load a whole file, which then stays resident beside the arrays.
Reading each tensor at its offset keeps the peak at one tensor.
"""

import abc
import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np

from t5x_lite.base.errors import CheckpointError
from t5x_lite.base.options import named
from t5x_lite.checkpoints.checkpoint import LazyArray
from t5x_lite.checkpoints.folders import damaged

# JAX takes a host array with no copy only if it is aligned to this many bytes.
_ALIGNMENT = 64


class Tensor(LazyArray):
    """A lazy array under transformers' name for it."""

    adapted: bool = False
    """Whether an adapter brought or changed it."""

    @abc.abstractmethod
    def transpose(self) -> "Tensor": ...

    def scaled(self, factor: float) -> "Tensor":
        return self if factor == 1 else _Scaled(self, factor)

    def flattened(self) -> "Tensor":
        """Joins the axes after the first, which makes a convolution's weights a matrix."""
        return self if self.ndim <= 2 else _Flattened(self, transposed=False)


@dataclasses.dataclass(frozen=True, repr=False)
class StoredTensor(Tensor):
    """A strided view of a file. `offset` counts bytes, and `strides` elements."""

    name: str = dataclasses.field(compare=False)
    file: Path
    offset: int
    stored_dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    adapted: bool = False

    @property
    def span(self) -> int:
        """The number of bytes from its first element to the end of its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.stored_dtype.itemsize if all(self.shape) else 0

    def transpose(self) -> "StoredTensor":
        return dataclasses.replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def read(self, index: Any = ...) -> np.ndarray:
        is_dense = self.span == math.prod(self.shape) * self.stored_dtype.itemsize
        try:
            if index is ... and is_dense:
                return self._view(self._read_span())
            mapped = np.memmap(self.file, np.uint8, "r", self.offset, self.span)
            return np.array(self._view(mapped)[index])
        except (OSError, ValueError) as error:
            raise damaged(self.file, f"{self.name} cannot be read: {error}") from None

    def _read_span(self) -> np.ndarray:
        room = np.empty(self.span + _ALIGNMENT, np.uint8)
        start = -room.ctypes.data % _ALIGNMENT
        buffer = room[start : start + self.span]
        with self.file.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(buffer.data) != self.span:
                raise ValueError("the file is cut off")
        return buffer

    def _view(self, buffer: np.ndarray) -> np.ndarray:
        strides = [step * self.stored_dtype.itemsize for step in self.strides]
        return np.ndarray(self.shape, self.stored_dtype, buffer, strides=strides)


class _Scaled(Tensor):
    def __init__(self, tensor: Tensor, factor: float) -> None:
        self.name, self.shape, self.adapted = tensor.name, tensor.shape, tensor.adapted
        self._tensor, self._factor = tensor, factor

    def transpose(self) -> Tensor:
        return _Scaled(self._tensor.transpose(), self._factor)

    def read(self, index: Any = ...) -> np.ndarray:
        return self._tensor[index] * np.float32(self._factor)


class _Flattened(Tensor):
    def __init__(self, tensor: Tensor, *, transposed: bool) -> None:
        self.name, self._tensor, self._transposed = tensor.name, tensor, transposed
        self.shape = (tensor.shape[0], math.prod(tensor.shape[1:]))[:: -1 if transposed else 1]

    def transpose(self) -> Tensor:
        return _Flattened(self._tensor, transposed=not self._transposed)

    def read(self, index: Any = ...) -> np.ndarray:
        matrix = self._tensor.read().reshape(self._tensor.shape[0], -1)
        return (matrix.T if self._transposed else matrix)[index]


def look_equal(first: Tensor, second: Tensor) -> bool:
    """Compares evenly spaced rows, which tell a copy from a matrix that was trained apart.

    An adapter may have trained a few tokens only, so all of its rows are compared.
    """
    if first == second:
        return True
    if first.shape != second.shape or not first.shape:
        return False
    step = max(first.shape[0] // 64, 1)
    starts = range(step if first.adapted or second.adapted else 1)
    return all(np.array_equal(first[n::step], second[n::step], equal_nan=True) for n in starts)


def quantised(name: str, dtype: str, file: Path) -> CheckpointError:
    return CheckpointError(
        f"{name} in {file} is stored as {dtype}, and quantised files are not read. "
        f"Load the floating-point weights, with {named('precision', 'int8')} if need be."
    )
