"""Reading a Hugging Face folder as a family's parameter tree."""

import dataclasses
import logging
import re
from pathlib import Path

import numpy as np

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.checkpoint import Contents, LazyArray
from t5x_lite.checkpoints.folders import name_some
from t5x_lite.checkpoints.formats import generation_config, huggingface_config, tokenizer_reader
from t5x_lite.checkpoints.formats.safetensors_files import Tensor, open_tensors
from t5x_lite.checkpoints.formats.stored_arrays import InlineArray
from t5x_lite.network.config import EMBEDDING_NAME, OUTPUT_NAME, Ties

logger = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
_INPUTS, _OUTPUTS = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"


def read(folder: Path, *, needs_tokenizer: bool) -> Contents:
    family, settings = huggingface_config.read_settings(folder / CONFIG_FILE)
    tensors = {_plain(name): tensor for name, tensor in open_tensors(folder).items()}
    tensors = {k: v for k, v in tensors.items() if not re.fullmatch(family.UNUSED_TENSORS, k)}
    tables = _take_token_tables(tensors, declared_tied=bool(settings["tie_word_embeddings"]))
    ties = Ties(*(_are_same(tables, name, _OUTPUTS) for name in (_INPUTS, OUTPUT_NAME)))
    config, output_scale = family.from_transformers(settings, ties)
    if OUTPUT_NAME in tables:
        tables[OUTPUT_NAME] = dataclasses.replace(tables[OUTPUT_NAME], scale=output_scale)
    table = {_plain(each.name): each for each in config.parameters()}
    found: dict[str, LazyArray] = tensors | {k: v for k, v in tables.items() if k in table}
    for name, each in table.items():
        if name not in found and each.default is not None:
            found[name] = InlineArray(name, each.default())
    _check_names(list(table), found, folder)
    arrays = {
        each.path: (tables | tensors)[name].transpose() if each.transposed else found[name]
        for name, each in table.items()
    }
    vocabulary = tokenizer_reader.read(folder, config.vocab_size) if needs_tokenizer else None
    defaults = family.TRANSFORMERS_DEFAULTS[settings["model_type"]]
    return Contents(
        arrays, 0, config, vocabulary, *generation_config.read(folder, settings, defaults)
    )


def _plain(name: str) -> str:
    """A model that was saved without its output layer has no prefix."""
    return name.removeprefix("model.")


def _take_token_tables(tensors: dict[str, Tensor], *, declared_tied: bool) -> dict[str, Tensor]:
    """Each of them under its own name. A file may hold a shared one under any, or under several."""
    names = (_OUTPUTS, EMBEDDING_NAME, _INPUTS, OUTPUT_NAME)
    stored = {name: tensors.pop(name) for name in names if name in tensors}
    stand_ins = {
        _OUTPUTS: (_OUTPUTS, EMBEDDING_NAME, *[OUTPUT_NAME] * declared_tied, _INPUTS),
        _INPUTS: (_INPUTS, EMBEDDING_NAME, _OUTPUTS),
        EMBEDDING_NAME: (_OUTPUTS,),
        OUTPUT_NAME: (OUTPUT_NAME, *[_OUTPUTS] * declared_tied),
    }
    tables: dict[str, Tensor] = {}
    for name, options in stand_ins.items():
        known = stored | tables
        if candidates := [known[each] for each in options if each in known]:
            tables[name] = candidates[0]
    return tables


def _are_same(tables: dict[str, Tensor], first: str, second: str) -> bool:
    """Without the second, the model is incomplete, which is reported later."""
    return second not in tables or (first in tables and _look_equal(tables[first], tables[second]))


def _look_equal(first: Tensor, second: Tensor) -> bool:
    """Compares evenly spaced rows, which tell a copy from a matrix that was trained apart."""
    if first.shape != second.shape or not first.shape:
        return False
    rows = slice(None, None, max(first.shape[0] // 64, 1))
    return np.array_equal(first[rows], second[rows], equal_nan=True)


def _check_names(needed: list[str], tensors: dict[str, LazyArray], folder: Path) -> None:
    if missing := [name for name in needed if name not in tensors]:
        raise CheckpointError(
            f"{folder} lacks {name_some(missing)}. The weights are incomplete, or {CONFIG_FILE} "
            "is another model's. A whole encoder-decoder model is needed."
        )
    unused = sorted(tensors.keys() - set(needed))
    if inside := [name for name in unused if name.startswith(("encoder.", "decoder."))]:
        raise CheckpointError(
            f"{folder} has {name_some(inside)}, for which {CONFIG_FILE} has no place. "
            "The architecture is another, or the config is another model's."
        )
    if unused:
        logger.warning(
            "Ignoring %s in %s, which the model does not use.", name_some(unused), folder
        )
