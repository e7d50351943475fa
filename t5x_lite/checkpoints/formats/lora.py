"""Merges a PEFT LoRA adapter into its base model's tensors, as each is read.

The result computes what PEFT's unmerged model does. There an update belongs to one module, even
if that module's matrix is tied to another's.
"""

import collections
import dataclasses
import logging
import re
from typing import Any

import numpy as np

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.formats import lora_config, weight_files
from t5x_lite.checkpoints.formats.lora_config import Adapter
from t5x_lite.checkpoints.formats.tensors import Tensor, look_equal
from t5x_lite.checkpoints.formats.weight_files import INPUT_TABLE, OUTPUT_TABLE, plain_name
from t5x_lite.network.config import EMBEDDING_NAME, OUTPUT_NAME, Settings

logger = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
_LOGITS_BIAS = "final_logits_bias"  # A base model's file may leave it out.
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_ORIGINAL = re.compile(r"\.(base_layer|original_module)(?=\.)")
_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


def merge(adapter: Adapter, base: Tensors, settings: Settings) -> tuple[Tensors, Settings]:
    """Returns the merged tensors, and the settings, whose vocabulary the adapter may resize.

    `base` has the token tables under the name of each module that uses one.
    """
    tensors = dict(base)
    tables = [EMBEDDING_NAME, INPUT_TABLE, OUTPUT_TABLE]
    tables += [OUTPUT_NAME] * bool(settings["tie_word_embeddings"])
    tied = [n for n in tables if n in base and look_equal(base[n], base[EMBEDDING_NAME])]
    whole, factors = _open(adapter)
    # Replaced base tensors go first and keep their ties. Copies in modules_to_save override them.
    for name in sorted(
        whole, key=lambda name: (_is_copy(adapter, name), not _ORIGINAL.search(name))
    ):
        key = plain_name(_COPY.sub("", _ORIGINAL.sub("", name)))
        if key != _LOGITS_BIAS:
            _check_place(adapter, key, tensors)
        shares = key in tied and not _is_copy(adapter, name)
        tensors |= dict.fromkeys(tied if shares else [key], whole[name])
    for module, parts in factors.items():
        key = plain_name(f"{module}.weight")
        _check_place(adapter, key, tensors)
        tensors[key] = _updated(adapter, module, tensors[key], parts)
    if tied and tensors[EMBEDDING_NAME].adapted and not tensors[OUTPUT_TABLE].adapted:
        logger.warning(
            "%s changes the module 'shared', which has no effect in PEFT's model or here.",
            adapter.folder,
        )
    if (
        INPUT_TABLE in tied
        and (size := tensors[INPUT_TABLE].shape[0]) != base[INPUT_TABLE].shape[0]
    ):
        settings = settings | {"vocab_size": size}
        if _LOGITS_BIAS in tensors:
            tensors[_LOGITS_BIAS] = _Resized(tensors[_LOGITS_BIAS], size, axis=1)
    return tensors, settings


def _open(adapter: Adapter) -> tuple[Tensors, dict[str, Tensors]]:
    """The tensors that replace the base model's, and each module's low-rank factors."""
    whole: Tensors = {}
    factors: dict[str, Tensors] = collections.defaultdict(dict)
    for name, stored in weight_files.open_tensors(adapter.folder, weight_files.ADAPTER).items():
        name = name.removeprefix("base_model.model.")
        tensor = dataclasses.replace(stored, adapted=True)
        if match := _FACTOR.fullmatch(name):
            factors[match[1]][match[2]] = tensor
        else:
            whole[name] = tensor
    if not factors:
        raise CheckpointError(f"{adapter.folder} holds no LoRA matrices. Save the adapter again.")
    return whole, factors


def _is_copy(adapter: Adapter, name: str) -> bool:
    return not _ORIGINAL.search(name) and adapter.has_own_copy(name)


def _check_place(adapter: Adapter, key: str, tensors: Tensors) -> None:
    if key not in tensors:
        raise CheckpointError(
            f"{adapter.folder} has weights for {key}, which {adapter.base_model_name_or_path} "
            "lacks. The adapter is another model's, or is for a task other than generation."
        )


def _updated(adapter: Adapter, module: str, weight: Tensor, parts: Tensors) -> Tensor:
    """Adds a module's low-rank update to its weight.

    A linear layer's weight is [outputs, inputs], and an embedding's is [inputs, outputs].
    """
    is_table = "embedding_A" in parts or "embedding_B" in parts
    weight = weight.transpose() if is_table else weight
    a, b = ("embedding_A", "embedding_B") if is_table else ("A", "B")
    rank, outputs, inputs = adapter.rank(module), weight.shape[:1], weight.shape[1:]
    needed = {a: (rank, *inputs), b: (*outputs, rank)}
    if adapter.use_dora:
        needed["magnitude_vector"] = outputs
    for part in sorted(needed.keys() | parts.keys()):
        found = parts[part].shape if part in parts else None
        if found != needed.get(part):
            raise CheckpointError(
                f"{adapter.folder} has {found or 'nothing'} for the shape of {module}.lora_{part}, "
                f"where {lora_config.CONFIG_FILE} and the base model need "
                f"{needed.get(part, 'nothing')}. The adapter is incomplete, or another model's."
            )
    weight = _LowRankSum(weight, parts[b].scaled(adapter.scale(module)), parts[a])
    if adapter.use_dora:
        weight = _Renormalised(weight, parts["magnitude_vector"], axis=1)
    return weight.transpose() if is_table else weight


class _Resized(Tensor):
    """A tensor cut or zero-padded to a resized vocabulary, whose bias PEFT does not save."""

    def __init__(self, tensor: Tensor, size: int, axis: int) -> None:
        self.name, self._tensor, self._axis = tensor.name, tensor, axis
        self.shape = tuple(size if n == axis else old for n, old in enumerate(tensor.shape))

    def transpose(self) -> Tensor:
        return _Resized(self._tensor.transpose(), self.shape[self._axis], 1 - self._axis)

    def read(self, index: Any = ...) -> np.ndarray:
        kept = tuple(map(slice, map(min, self.shape, self._tensor.shape)))
        array = np.zeros(self.shape, np.float32)
        array[kept] = self._tensor[kept]
        return array[index]


class _LowRankSum(Tensor):
    """`base + left @ right`."""

    adapted = True

    def __init__(self, base: Tensor, left: Tensor, right: Tensor) -> None:
        self.name, self.shape = base.name, base.shape
        self._base, self._left, self._right = base, left, right

    def transpose(self) -> Tensor:
        return _LowRankSum(self._base.transpose(), self._right.transpose(), self._left.transpose())

    def read(self, index: Any = ...) -> np.ndarray:
        parts = () if index is ... else index if isinstance(index, tuple) else (index,)
        if len(parts) > 2 or not all(isinstance(part, slice) for part in parts):
            return self.read()[index]
        rows, columns = (*parts, slice(None), slice(None))[:2]
        total = self._left[...][rows] @ self._right[...][:, columns]
        total += self._base[index]
        return total


class _Renormalised(Tensor):
    """DoRA's matrix: the direction of each output's weights, with a trained length."""

    adapted = True

    def __init__(self, direction: Tensor, lengths: Tensor, axis: int) -> None:
        self.name, self.shape = direction.name, direction.shape
        self._direction, self._lengths, self._axis = direction, lengths, axis
        self._factors: np.ndarray | None = None

    def transpose(self) -> Tensor:
        return _Renormalised(self._direction.transpose(), self._lengths, 1 - self._axis)

    def read(self, index: Any = ...) -> np.ndarray:
        if self._factors is None:
            norms = np.linalg.norm(self._direction[...], axis=self._axis)
            self._factors = np.expand_dims(self._lengths[...] / norms, self._axis)
        return self._direction[index] * np.broadcast_to(self._factors, self.shape)[index]
