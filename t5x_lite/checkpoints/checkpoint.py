"""The types that checkpoint readers return: a model's description, and its lazy arrays."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.base.types import Params
from t5x_lite.network.config import ModelConfig
from t5x_lite.vocabulary import Vocabulary

TreePath = tuple[str, ...]


class LazyArray(abc.ABC):
    """An array on disk. `np.asarray(leaf)` reads it, and `leaf[index]` a part, as float32."""

    dtype = np.dtype(np.float32)
    name: str
    shape: tuple[int, ...]

    @abc.abstractmethod
    def read(self, index: Any = ...) -> np.ndarray:
        """Reads a part of the array, in the dtype that it was stored in."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.read(index), np.float32)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, shape={self.shape})"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model whose names and shapes have been checked. `params` is a tree of `LazyArray`s."""

    config: ModelConfig
    vocabulary: Vocabulary
    step: int
    params: Params = dataclasses.field(repr=False)
    generation: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The search settings of transformers' generation_config.json."""


@dataclasses.dataclass(frozen=True)
class Contents:
    """A checkpoint as it was read, not yet checked. T5X's have no config or vocabulary."""

    arrays: Mapping[TreePath, LazyArray]
    step: int = 0
    config: ModelConfig | None = None
    vocabulary: Vocabulary | None = None
    special_tokens: SpecialTokens = dataclasses.field(default_factory=SpecialTokens)
    generation: Mapping[str, Any] = dataclasses.field(default_factory=dict)
