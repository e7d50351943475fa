"""Reading a Hugging Face folder as a family's parameter tree."""

import dataclasses
import logging
import re
from pathlib import Path

import numpy as np

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.checkpoint import Contents
from t5x_lite.checkpoints.folders import name_some
from t5x_lite.checkpoints.formats import huggingface_config, tokenizer_reader
from t5x_lite.checkpoints.formats.safetensors_files import Tensor, open_tensors
from t5x_lite.network.config import EMBEDDING_NAME, OUTPUT_NAME

logger = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
_EMBEDDING_COPIES = (EMBEDDING_NAME, "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


def read(folder: Path, *, needs_tokenizer: bool) -> Contents:
    family, settings = huggingface_config.read_settings(folder / CONFIG_FILE)
    tensors = open_tensors(folder)
    tensors = {k: v for k, v in tensors.items() if not re.fullmatch(family.UNUSED_TENSORS, k)}
    tied = _merge_embeddings(tensors, folder, declared_tied=bool(settings["tie_word_embeddings"]))
    config, output_scale = family.from_transformers(settings, tied=tied)
    table = list(config.parameters())
    if (output := tensors.pop(OUTPUT_NAME, None)) and any(p.name == OUTPUT_NAME for p in table):
        tensors[OUTPUT_NAME] = dataclasses.replace(output, scale=output_scale)
    _check_names([each.name for each in table], tensors, folder)
    arrays = {
        each.path: tensors[each.name].transpose() if each.transposed else tensors[each.name]
        for each in table
    }
    vocabulary = tokenizer_reader.read(folder, config.vocab_size) if needs_tokenizer else None
    return Contents(arrays, config=config, vocabulary=vocabulary)


def _merge_embeddings(tensors: dict[str, Tensor], folder: Path, *, declared_tied: bool) -> bool:
    """Gives the embedding and the output matrix one name each, and says whether they are the same.

    A file may hold a shared matrix under any of its names, or under several.
    """
    copies = [tensors.pop(name) for name in _EMBEDDING_COPIES if name in tensors]
    if not copies and declared_tied and OUTPUT_NAME in tensors:
        copies = [tensors[OUTPUT_NAME]]
    for copy in copies[1:]:
        if not _look_equal(copies[0], copy):
            raise CheckpointError(
                f"{copy.name} differs from {copies[0].name} in {folder}. "
                "Only models whose encoder and decoder share one embedding are supported."
            )
    if not copies:
        return declared_tied
    tensors[EMBEDDING_NAME] = copies[0]
    if declared_tied:
        tensors.setdefault(OUTPUT_NAME, copies[0])
    return OUTPUT_NAME in tensors and _look_equal(tensors[OUTPUT_NAME], copies[0])


def _look_equal(first: Tensor, second: Tensor) -> bool:
    """Compares evenly spaced rows, which tell a copy from a matrix that was trained apart."""
    if first.shape != second.shape or not first.shape:
        return False
    rows = slice(None, None, max(first.shape[0] // 64, 1))
    return np.array_equal(first[rows], second[rows], equal_nan=True)


def _check_names(needed: list[str], tensors: dict[str, Tensor], folder: Path) -> None:
    if missing := [name for name in needed if name not in tensors]:
        raise CheckpointError(
            f"{folder} lacks {name_some(missing)}. The weights are incomplete, or {CONFIG_FILE} "
            "is another model's. A whole encoder-decoder model is needed."
        )
    unused = sorted(tensors.keys() - set(needed))
    if tables := [name for name in unused if "relative_attention_bias" in name]:
        raise CheckpointError(
            f"{folder} has a position table in each layer ({tables[0]}), as UMT5 does. "
            "That architecture is not supported."
        )
    if inside := [name for name in unused if name.startswith(("encoder.", "decoder."))]:
        raise CheckpointError(
            f"{folder} has {name_some(inside)}, for which {CONFIG_FILE} has no place. "
            "It is not a plain T5, or the config is another model's."
        )
    if unused:
        logger.warning("Ignoring %s in %s, which T5 does not use.", name_some(unused), folder)
