"""Opens a hub name or a path as a checked `Checkpoint`, whatever its format."""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

from flax import traverse_util

from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.base.options import named
from t5x_lite.base.source_options import SourceOptions
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.checkpoints import hub
from t5x_lite.checkpoints.checkpoint import Checkpoint, Contents, LazyArray, TreePath
from t5x_lite.checkpoints.folders import list_checkpoints, name_some
from t5x_lite.checkpoints.formats import (
    huggingface,
    lora_config,
    own_adapter,
    own_format,
    t5x,
    tokenizer_reader,
    weight_files,
)
from t5x_lite.checkpoints.formats.t5_tokenizer import with_default_sentinels
from t5x_lite.network.config import ModelConfig
from t5x_lite.vocabulary import SentencePieceVocabulary, Vocabulary

logger = logging.getLogger(__name__)

PathOrName = str | os.PathLike[str]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# These change a model's output and leave its shapes alone.
_UNSHAPED_FIELDS = ("mlp_activations", "relative_attention_max_distance", "layer_norm_epsilon")


def open_checkpoint(
    source: PathOrName,
    *,
    vocabulary: Vocabulary | PathOrName | None = None,
    config: ModelConfig | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Checkpoint:
    """Opens a model and checks its names, shapes and vocabulary. Weights are read on demand.

    Args:
        source: A hub name, a Hugging Face folder, a PEFT LoRA folder, a T5X or t5x_lite
            checkpoint, or a model directory, which stands for its latest checkpoint.
        vocabulary: A vocabulary or a SentencePiece file, in place of the checkpoint's own.
        config: The architecture, in place of the one that is recorded or inferred.
        revision: A branch, tag or commit of a hub model.
        subfolder: The folder inside `source` that holds the model.
    """
    if not isinstance(vocabulary, Vocabulary | str | os.PathLike | None):
        raise InputError(
            f"vocabulary is a {type(vocabulary).__name__}; give the path of a SentencePiece file, "
            "or a vocabulary from t5x_lite.vocabulary."
        )
    where = SourceOptions(revision=revision, subfolder=subfolder)
    contents = read_contents(source, where, needs_tokenizer=vocabulary is None)
    path = contents.path
    if config is None:
        config = contents.config or t5x.infer_config(contents.arrays, path)
    elif contents.config is not None:
        _warn_of_changes(contents.config, config)
    _check_arrays(contents.arrays, config, path)
    chosen = _choose_vocabulary(vocabulary, contents.vocabulary, config.vocab_size, path)
    chosen = _with_special_tokens(chosen, contents.special_tokens, config.vocab_size, path)
    return Checkpoint(
        config,
        chosen,
        contents.step,
        traverse_util.unflatten_dict(contents.arrays),
        contents.generation,
        prefix=contents.prefix,
        path=path,
        hub_name=contents.hub_name,
        adapter=contents.adapter,
    )


def read_contents(
    source: PathOrName, where: SourceOptions, *, needs_tokenizer: bool, latest: bool = True
) -> Contents:
    """Finds and reads a model, unchecked. With `latest`, a folder means its last checkpoint."""
    path = _locate(source, where, needs_tokenizer=needs_tokenizer)
    is_local = os.path.exists(Path(source).expanduser())  # noqa: PTH110
    if latest and (steps := list_checkpoints(path)):
        # Training may write into a Hugging Face folder, whose own weights are then the old ones.
        has_own = lora_config.is_adapter(path) or (path / huggingface.CONFIG_FILE).is_file()
        if own_format.is_checkpoint(steps[-1]) or not (has_own or own_format.is_checkpoint(path)):
            path = steps[-1]
    contents = _read(path, needs_tokenizer=needs_tokenizer, is_local=is_local)
    return dataclasses.replace(contents, path=path, hub_name=None if is_local else str(source))


def _locate(source: PathOrName, where: SourceOptions, *, needs_tokenizer: bool) -> Path:
    revision, subfolder = where.revision, where.subfolder or ""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(f"The model is {source!r}; give a hub name or a path.")
    if "://" in str(source):
        raise CheckpointError(f"{source} is a URL. Copy it to a local folder, and give that.")
    path = Path(source).expanduser()
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if revision is not None:
            logger.warning("%s is a local path, so the revision %r has no effect.", path, revision)
        if subfolder and not os.path.isdir(path / subfolder):  # noqa: PTH112
            raise CheckpointError(
                f"{path} has no folder {subfolder!r}. Check {named('subfolder')}."
            )
        return (path / subfolder).absolute()
    if isinstance(source, str) and _HUB_NAME.fullmatch(source):
        return hub.fetch(
            source, needs_tokenizer=needs_tokenizer, revision=revision, subfolder=subfolder
        )
    raise CheckpointError(f"There is no model at {path.absolute()}: the path does not exist.")


def _read(path: Path, *, needs_tokenizer: bool, is_local: bool) -> Contents:
    has_config = (path / huggingface.CONFIG_FILE).is_file()
    if lora_config.is_adapter(path):
        # As in transformers, a local folder's own weights are its adapter's base. A repository's
        # are not: there they usually have the adapter merged in already.
        is_whole = is_local and has_config and bool(weight_files.file_names(path))
        if not is_whole or weight_files.file_names(path, weight_files.ADAPTER):
            adapter = lora_config.read(path, base=path if is_whole else None)
            return _read_adapted(adapter, needs_tokenizer=needs_tokenizer)
    if has_config:
        return huggingface.read(path, needs_tokenizer=needs_tokenizer)
    if own_format.is_checkpoint(path):
        return own_format.read(path, _read_base)
    if path.is_file() and path.suffix in (".safetensors", ".bin", ".json"):
        raise CheckpointError(f"{path} is only one file of a model. Give its folder.")
    if t5x.is_checkpoint(path):
        return t5x.read(path)
    raise CheckpointError(
        f"{path} holds no model: it has no config.json, no finished checkpoint_<step> folder, "
        "and no T5X or Orbax checkpoint."
    )


def _read_adapted(adapter: lora_config.Adapter, *, needs_tokenizer: bool) -> Contents:
    """Reads the adapter's base model, and merges the adapter into it."""
    from_base = needs_tokenizer and not tokenizer_reader.has_tokenizer(adapter.folder)
    name, where = adapter.base_model_name_or_path, SourceOptions(revision=adapter.revision or None)
    advice = f"It is the base_model_name_or_path of {adapter.folder / lora_config.CONFIG_FILE}."
    try:
        base = _locate(name, where, needs_tokenizer=from_base)
    except CheckpointError as error:
        raise CheckpointError(f"{error} {advice}") from error
    if not (base / huggingface.CONFIG_FILE).is_file():
        raise CheckpointError(f"{name} is not a whole Hugging Face model. {advice}")
    return huggingface.read(base, needs_tokenizer=needs_tokenizer, adapter=adapter)


def _read_base(record: own_adapter.Record, checkpoint: Path) -> Contents:
    """Reads the model that one of our adapters was trained on, and refuses any other."""
    problems = []
    for source, revision in record.places(checkpoint):
        if Path(source).resolve() == checkpoint.resolve():
            problems.append(f"{source} is the adapter itself.")
            continue
        try:
            where = SourceOptions(revision=revision)
            base = read_contents(source, where, needs_tokenizer=False, latest=False)
        except CheckpointError as error:
            problems.append(str(error))
            continue
        if own_adapter.fingerprint(base.arrays, base.path) == record.base_fingerprint:
            return base
        problems.append(f"{source} now has other weights than those that it was trained on.")
    raise CheckpointError(
        f"{checkpoint} is a LoRA adapter, and needs its base model. {problems[0]} If the base has "
        f'moved, set "base" in {checkpoint / own_format.DESCRIPTION_ITEM / "metadata"} to its path.'
    )


def _warn_of_changes(recorded: ModelConfig, given: ModelConfig) -> None:
    for field in _UNSHAPED_FIELDS:
        old, new = getattr(recorded, field, None), getattr(given, field, None)
        if old != new:
            logger.warning("The checkpoint has %s=%s; using the config's %s.", field, old, new)


def _check_arrays(arrays: Mapping[TreePath, LazyArray], config: ModelConfig, path: Path) -> None:
    expected = {each.path: each.shape for each in config.parameters()}
    advice = "The checkpoint is incomplete or damaged, or the config is not this model's."
    if missing := ["/".join(key) for key in expected if key not in arrays]:
        raise CheckpointError(f"{path} lacks {name_some(missing)}. {advice}")
    if unused := [array.name for key, array in arrays.items() if key not in expected]:
        raise CheckpointError(
            f"{path} has {name_some(unused)}, which the config does not call for. "
            "The weights are of another architecture, or the config is not this model's."
        )
    for key, shape in expected.items():
        if arrays[key].shape != shape:
            raise CheckpointError(
                f"{arrays[key].name} in {path} gives {'/'.join(key)} the shape "
                f"{arrays[key].shape}, but the config needs {shape}. {advice}"
            )


def _with_special_tokens(
    vocabulary: Vocabulary, special: SpecialTokens, model_size: int, path: Path
) -> Vocabulary:
    """Applies the config's special ids. T5's are the defaults, so they override nothing."""
    if special == SpecialTokens():
        return vocabulary
    for token in (special.start, special.end, special.padding, *special.forced_first):
        if token >= model_size:
            raise CheckpointError(
                f"{path} names {token:,} as a special token's id, but has only {model_size:,} ids."
            )
    if special.end >= vocabulary.vocab_size:  # An id with no text is never generated.
        raise CheckpointError(
            f"{path} ends texts with the id {special.end:,}, but its vocabulary has only "
            f"{vocabulary.vocab_size:,} ids. Correct its eos_token_id, or give its own tokeniser."
        )
    return vocabulary.with_special_tokens(dataclasses.replace(special, unknown=vocabulary.unk_id))


def _choose_vocabulary(
    given: Vocabulary | PathOrName | None, own: Vocabulary | None, model_size: int, path: Path
) -> Vocabulary:
    if given is None:
        if own is None:
            raise CheckpointError(
                f"{path} holds no vocabulary. Set {named('vocabulary')} to the SentencePiece file "
                "that the model was trained with, or to a ByteVocabulary."
            )
        vocabulary = own
    elif isinstance(given, Vocabulary):
        vocabulary = given
    else:
        vocabulary = with_default_sentinels(SentencePieceVocabulary(given), model_size)
    # An embedding has a few padding rows. If half are unused, this is another model's vocabulary.
    too_small = given is not None and 2 * vocabulary.vocab_size < model_size
    if vocabulary.vocab_size > model_size or too_small:
        raise CheckpointError(
            f"The vocabulary does not fit {path}: it has {vocabulary.vocab_size:,} ids, and the "
            f"model has {model_size:,}. Give the vocabulary that the model was trained with."
        )
    return vocabulary
