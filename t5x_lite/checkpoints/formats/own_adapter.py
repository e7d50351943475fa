"""A t5x_lite checkpoint that holds a LoRA adapter: how it names its base, and is merged with it."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from t5x_lite.checkpoints.checkpoint import Checkpoint, LazyArray, TreePath
from t5x_lite.checkpoints.formats.stored_arrays import flatten
from t5x_lite.network.config import Parameter
from t5x_lite.network.lora import Factors, Lora

Arrays = Mapping[TreePath, LazyArray]
_known_fingerprints: dict[tuple[Any, ...], str] = {}


@dataclasses.dataclass(frozen=True)
class Record:
    """What a checkpoint's metadata says of its adapter.

    Attributes:
        base: A hub name, or an absolute path.
        base_revision: The commit of a hub model.
        base_relative_path: The way from the checkpoint to a local base, in case both are moved.
    """

    lora: Lora
    base: str
    base_fingerprint: str
    base_revision: str | None = None
    base_relative_path: str | None = None

    @classmethod
    def of(cls, lora: Lora, base: Checkpoint, model_dir: Path) -> "Record":
        digest = fingerprint(dict(flatten(base.params)), base.path)
        if base.hub_name is not None:
            return cls(lora, base.hub_name, digest, base_revision=base.path.name)
        path = base.path.resolve()
        relative = os.path.relpath(path, model_dir / "checkpoint")
        return cls(lora, str(path), digest, base_relative_path=relative)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Record":
        return cls(**{**content, "lora": Lora(**content["lora"])})

    def places(self, checkpoint: Path) -> Iterator[tuple[str | Path, str | None]]:
        """Where the base may be, with a revision. A hub model's latest is most likely cached."""
        yield self.base, None
        if self.base_revision is not None:
            yield self.base, self.base_revision
        if self.base_relative_path is not None:
            yield Path(os.path.normpath(checkpoint.resolve() / self.base_relative_path)), None


def fingerprint(arrays: Arrays, path: Path) -> str:
    """A digest of all the weights of the model at `path`, whatever file format holds them.

    A job opens its checkpoint several times, so the digest is kept while the files stay the same.
    """
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stats = (file.stat() for file in files if file.exists())
    key = path, *((each.st_ino, each.st_size, each.st_ctime_ns) for each in stats)
    if key not in _known_fingerprints:
        digest = hashlib.sha256()
        for name in sorted(arrays):
            for stored in _stored_parts(arrays[name]):
                if isinstance(stored, float):
                    digest.update(repr(stored).encode())
                    continue
                # Sums along each axis are far quicker than a hash, and need no transposed copy.
                bits = np.atleast_2d(stored[...]).view(np.uint32)
                for axis in (0, 1):
                    digest.update(bits.sum(axis, np.uint32).astype("<u4").tobytes())
        _known_fingerprints[key] = digest.hexdigest()
    return _known_fingerprints[key]


def _stored_parts(array: LazyArray | float) -> list[LazyArray | float]:
    """The arrays and scales that `array` is computed from. Products differ between machines."""
    held = vars(array).values() if isinstance(array, LazyArray) else ()
    operands = [each for each in held if isinstance(each, LazyArray | float)]
    return [part for each in operands for part in _stored_parts(each)] or [array]


def merge(base: Arrays, stored: Arrays, factors: Mapping[Parameter, Factors]) -> Arrays:
    """The base's arrays, with each update added as its matrix is read."""
    merged = dict(base)
    for matrix, each in factors.items():
        layer = *matrix.path[:-1], "lora"
        sources = stored[*layer, "a"], stored.get((*layer, "b"))
        merged[matrix.path] = _Updated(base[matrix.path], matrix, each, *sources)
    return merged


class _Updated(LazyArray):
    def __init__(
        self,
        base: LazyArray,
        matrix: Parameter,
        factors: Factors,
        stored_a: LazyArray,
        stored_b: LazyArray | None,
    ) -> None:
        self.name, self.shape = base.name, base.shape
        self._base, self._matrix, self._factors = base, matrix, factors
        self._stored_a, self._stored_b = stored_a, stored_b  # For the fingerprint.

    def read(self, index: Any = ...) -> np.ndarray:
        return self._base[index] + self._factors.update(self._matrix)[index]
