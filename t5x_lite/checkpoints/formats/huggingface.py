"""Reads a Hugging Face folder as a family's parameter tree."""

import logging
import re
from pathlib import Path

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.checkpoint import Contents, LazyArray
from t5x_lite.checkpoints.folders import name_some
from t5x_lite.checkpoints.formats import (
    generation_config,
    huggingface_config,
    lora,
    prefix_file,
    tokenizer_reader,
)
from t5x_lite.checkpoints.formats.lora_config import Adapter
from t5x_lite.checkpoints.formats.stored_arrays import InlineArray
from t5x_lite.checkpoints.formats.tensors import Tensor, look_equal
from t5x_lite.checkpoints.formats.weight_files import (
    INPUT_TABLE,
    OUTPUT_TABLE,
    open_tensors,
    plain_name,
)
from t5x_lite.network.config import EMBEDDING_NAME, OUTPUT_NAME, Ties

logger = logging.getLogger(__name__)

CONFIG_FILE = "config.json"


def read(folder: Path, *, needs_tokenizer: bool, adapter: Adapter | None = None) -> Contents:
    family, settings = huggingface_config.read_settings(folder / CONFIG_FILE)
    stored = open_tensors(folder).items()
    tensors: dict[str, Tensor] = {
        k: v for k, v in stored if not re.fullmatch(family.UNUSED_TENSORS, k)
    }
    declared_tied = bool(settings["tie_word_embeddings"])
    tables = _take_token_tables(tensors, declared_tied=declared_tied)
    if adapter is not None:
        tensors, settings = lora.merge(adapter, tensors | tables, settings)
        tables = _take_token_tables(tensors, declared_tied=declared_tied)
    ties = Ties(*(_are_same(tables, name, OUTPUT_TABLE) for name in (INPUT_TABLE, OUTPUT_NAME)))
    config, output_scale = family.from_transformers(settings, ties)
    if OUTPUT_NAME in tables:
        tables[OUTPUT_NAME] = tables[OUTPUT_NAME].scaled(output_scale)
    table = {plain_name(each.name): each for each in config.parameters()}
    found: dict[str, LazyArray] = tensors | {k: v for k, v in tables.items() if k in table}
    for name, each in table.items():
        if name not in found and each.default is not None:
            found[name] = InlineArray(name, each.default())
    _check_names(list(table), found, folder)
    tensors |= {name: tensors[name].flattened() for name in table if table[name].stored_shape}
    arrays = {
        each.path: (tables | tensors)[name].transpose() if each.transposed else found[name]
        for name, each in table.items()
    }
    vocabulary = None
    if needs_tokenizer:
        own = adapter and tokenizer_reader.read(adapter.folder, config.vocab_size, base=folder)
        vocabulary = own or tokenizer_reader.read(folder, config.vocab_size)
    defaults = family.TRANSFORMERS_DEFAULTS[settings["model_type"]]
    # An adapter that we export keeps its own prefix and target language.
    top = folder if adapter is None else adapter.folder
    has_settings = (top / generation_config.FILE).is_file()
    special, generation = generation_config.read(
        top if has_settings else folder, settings, defaults
    )
    prefix = prefix_file.read(top, default=prefix_file.read(folder))
    return Contents(
        arrays, 0, config, vocabulary, special, generation, prefix, is_merged=adapter is not None
    )


def _take_token_tables(tensors: dict[str, Tensor], *, declared_tied: bool) -> dict[str, Tensor]:
    """Removes the embeddings and the output matrix from `tensors`, and returns each by name.

    A file may store a tied matrix under any one of its names, or under several.
    """
    names = (OUTPUT_TABLE, EMBEDDING_NAME, INPUT_TABLE, OUTPUT_NAME)
    stored = {name: tensors.pop(name) for name in names if name in tensors}
    stand_ins = {
        OUTPUT_TABLE: (OUTPUT_TABLE, EMBEDDING_NAME, *[OUTPUT_NAME] * declared_tied, INPUT_TABLE),
        INPUT_TABLE: (INPUT_TABLE, EMBEDDING_NAME, OUTPUT_TABLE),
        EMBEDDING_NAME: (OUTPUT_TABLE,),
        OUTPUT_NAME: (OUTPUT_NAME, *[OUTPUT_TABLE] * declared_tied),
    }
    tables: dict[str, Tensor] = {}
    for name, options in stand_ins.items():
        known = stored | tables
        if candidates := [known[each] for each in options if each in known]:
            tables[name] = candidates[0]
    return tables


def _are_same(tables: dict[str, Tensor], first: str, second: str) -> bool:
    """Whether two matrices are tied. A missing second one is reported later, by name."""
    return second not in tables or (first in tables and look_equal(tables[first], tables[second]))


def _check_names(needed: list[str], tensors: dict[str, LazyArray], folder: Path) -> None:
    if missing := [name for name in needed if name not in tensors]:
        raise CheckpointError(
            f"{folder} lacks {name_some(missing)}. The weights are incomplete, or {CONFIG_FILE} "
            "is another model's. A whole encoder-decoder model is needed."
        )
    unused = sorted(tensors.keys() - set(needed))
    if inside := [name for name in unused if name.startswith(("encoder.", "decoder."))]:
        raise CheckpointError(
            f"{folder} has {name_some(inside)}, which {CONFIG_FILE} does not call for. "
            "The weights are of another architecture, or the config is another model's."
        )
    if unused:
        logger.warning(
            "Ignoring %s in %s, which the model does not use.", name_some(unused), folder
        )
