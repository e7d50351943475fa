"""The types that checkpoint readers return: a model's description, and its lazy arrays."""

import abc
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.base.types import Params
from t5x_lite.network.config import ModelConfig, Parameter
from t5x_lite.network.lora import Factors, Lora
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
    """A model whose names and shapes have been checked.

    Attributes:
        params: A tree of `LazyArray`s, with any adapter merged in.
        generation: The search settings of transformers' generation_config.json.
        prefix: The text that training put before each input.
        path: The folder that was read. For a model directory, it is the latest checkpoint's.
        hub_name: The name of the repository that `path` is a snapshot of.
        adapter: Set if this is a checkpoint of a LoRA run.
    """

    config: ModelConfig
    vocabulary: Vocabulary
    step: int
    params: Params = dataclasses.field(repr=False)
    generation: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    prefix: str = ""
    path: Path = Path()
    hub_name: str | None = None
    adapter: "TrainedAdapter | None" = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class Contents:
    """A checkpoint as it was read, not yet checked. T5X's have no config or vocabulary."""

    arrays: Mapping[TreePath, LazyArray]
    step: int = 0
    config: ModelConfig | None = None
    vocabulary: Vocabulary | None = None
    special_tokens: SpecialTokens = dataclasses.field(default_factory=SpecialTokens)
    generation: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    prefix: str = ""
    path: Path = Path()
    hub_name: str | None = None
    adapter: "TrainedAdapter | None" = None
    is_merged: bool = False
    """Whether `arrays` have an adapter merged in, ours or PEFT's."""


@dataclasses.dataclass(frozen=True)
class TrainedAdapter:
    """The adapter of a t5x_lite checkpoint, with the base model that it was trained on."""

    lora: Lora
    factors: Mapping[Parameter, Factors]
    base: Contents
