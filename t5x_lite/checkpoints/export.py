"""Writing any checkpoint as a Hugging Face folder."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from t5x_lite.base.errors import Error, FileError
from t5x_lite.checkpoints.checkpoint import Checkpoint, LazyArray
from t5x_lite.checkpoints.folders import write_json
from t5x_lite.checkpoints.formats import (
    generation_config,
    huggingface,
    huggingface_config,
    lora_config,
    lora_writer,
    prefix_file,
    tokenizer_writer,
)
from t5x_lite.checkpoints.formats.safetensors_files import INDEX_FILE, WEIGHTS_FILE
from t5x_lite.checkpoints.formats.stored_arrays import flatten
from t5x_lite.checkpoints.opening import PathOrName, open_checkpoint
from t5x_lite.checkpoints.staging import check_unused, filled_whole
from t5x_lite.network.config import ModelConfig, Parameter
from t5x_lite.vocabulary import Vocabulary

__all__ = ["export"]

# One file's tensors are in memory at a time.
_MAX_FILE_BYTES = 2 * 1024**3

Arrays = Mapping[Parameter, LazyArray]


def export(
    source: PathOrName,
    folder: str | os.PathLike[str],
    *,
    adapter: bool = False,
    vocabulary: Vocabulary | PathOrName | None = None,
    config: ModelConfig | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> None:
    """Writes the model at `source` in float32, with its tokeniser, for transformers.

    `folder` must be new or empty. It gets the whole model or nothing. A LoRA checkpoint is merged
    into its base, or with `adapter` is written as a PEFT folder. The other arguments are those of
    `open_checkpoint`.
    """
    target = Path(folder).expanduser().resolve()
    check_unused(target)
    checkpoint = open_checkpoint(
        source, vocabulary=vocabulary, config=config, revision=revision, subfolder=subfolder
    )
    config_file = lora_config.CONFIG_FILE if adapter else huggingface.CONFIG_FILE
    try:
        with filled_whole(target, last=config_file) as staged:
            _write_text_settings(checkpoint, staged)
            (_write_adapter if adapter else _write_model)(checkpoint, staged)
    except Error:
        raise
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"{target} could not be written ({error}).") from error


def _write_text_settings(checkpoint: Checkpoint, folder: Path) -> None:
    special = checkpoint.vocabulary.special_tokens
    generation = generation_config.to_settings(special, dict(checkpoint.generation))
    write_json(folder / generation_config.FILE, generation)
    tokenizer_writer.write(checkpoint.vocabulary, folder)
    if (
        checkpoint.prefix or checkpoint.adapter
    ):  # An adapter's may be empty where its base's is not.
        prefix_file.write(checkpoint.prefix, folder)


def _write_adapter(checkpoint: Checkpoint, folder: Path) -> None:
    settings, tensors = lora_writer.to_peft(checkpoint)
    write_json(folder / lora_config.CONFIG_FILE, settings)
    _save(tensors, folder / lora_writer.WEIGHTS_FILE)


def _write_model(checkpoint: Checkpoint, folder: Path) -> None:
    special = checkpoint.vocabulary.special_tokens
    settings = huggingface_config.to_settings(checkpoint.config, special)
    write_json(folder / huggingface.CONFIG_FILE, settings)
    if checkpoint.config.reads_audio:
        # All of the feature extractor's other settings are transformers' defaults.
        mels = checkpoint.config.input_shape(1).shape[0]
        extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": mels}
        write_json(folder / "preprocessor_config.json", extractor)
    leaves = dict(flatten(checkpoint.params))
    arrays = {each: leaves[each.path] for each in checkpoint.config.parameters() if each.exported}
    groups = _group_by_file(arrays)
    if len(groups) == 1:
        _write_tensors(arrays, folder / WEIGHTS_FILE)
        return
    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, start=1):
        name = f"model-{number:05}-of-{len(groups):05}.safetensors"
        _write_tensors(group, folder / name)
        weight_map |= {each.name: name for each in group}
    metadata = {"total_size": sum(map(_num_bytes, arrays.values()))}
    write_json(folder / INDEX_FILE, {"metadata": metadata, "weight_map": weight_map})


def _num_bytes(array: LazyArray) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _group_by_file(arrays: Arrays) -> list[Arrays]:
    groups: list[dict[Parameter, LazyArray]] = []
    room = 0
    for parameter, array in arrays.items():
        if _num_bytes(array) > room:
            groups.append({})
            room = _MAX_FILE_BYTES
        groups[-1][parameter] = array
        room -= _num_bytes(array)
    return list(groups)


def _write_tensors(arrays: Arrays, file: Path) -> None:
    tensors = {}
    for parameter, array in arrays.items():
        value = array[...].T if parameter.transposed else array[...]
        tensors[parameter.name] = np.ascontiguousarray(value).reshape(
            parameter.stored_shape or value.shape
        )
    _save(tensors, file)


def _save(tensors: dict[str, np.ndarray], file: Path) -> None:
    safetensors.numpy.save_file(tensors, file, metadata={"format": "pt"})
    # safetensors writes a file that only its owner can read.
    file.chmod((file.parent / generation_config.FILE).stat().st_mode)
