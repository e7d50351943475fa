"""Reads a job's architecture, vocabulary and prefix from its checkpoint, for gin."""

from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.base.source_options import SourceOptions
from t5x_lite.checkpoints.opening import open_checkpoint, read_contents
from t5x_lite.data.vocabularies import own_vocabulary
from t5x_lite.jobs import bindings
from t5x_lite.jobs.configs import RestoreCheckpointConfig, saved_checkpoints
from t5x_lite.network.config import ModelConfig
from t5x_lite.network.families import FAMILIES
from t5x_lite.vocabulary import Vocabulary

_ANY_FAMILY = {"dropout_rate", "dtype", "remat"}


def checkpoint_vocabulary(
    restore: RestoreCheckpointConfig, model_dir: str | None = None
) -> Vocabulary:
    """Returns the vocabulary of the checkpoint that the job resumes or starts from."""
    advice = "Set VOCABULARY, such as --gin.VOCABULARY='@vocabulary.ByteVocabulary()'."
    return open_checkpoint(_source(restore, model_dir, "vocabulary", advice)).vocabulary


def checkpoint_config(
    restore: RestoreCheckpointConfig, vocabulary: Any, model_dir: str | None = None
) -> ModelConfig:
    """Returns the checkpoint's architecture, with gin's bindings of it applied."""
    advice = "Add a model file, such as --gin_file=t5x_lite/configs/t5_1_1/small.gin."
    source = _source(restore, model_dir, "architecture", advice)
    config = open_checkpoint(source, vocabulary=own_vocabulary(vocabulary)).config
    bindable = FAMILIES["t5"].config
    bound = bindings.bound_to(bindable)
    if type(config) is not bindable and (others := bound.keys() - _ANY_FAMILY):
        raise InputError(
            f"network.{bindable.__name__}.{min(others)} is bound, but {source} is a "
            f"{config.model_type} model, which takes only {', '.join(sorted(_ANY_FAMILY))} there."
        )
    return config.replace(**bound)


def checkpoint_prefix(restore: RestoreCheckpointConfig, model_dir: str | None = None) -> str:
    """Returns the prefix that the job's checkpoint was trained with, if there is one."""
    sources = saved_checkpoints(model_dir) or restore.sources()
    if not sources:
        return ""
    return read_contents(sources[-1], SourceOptions(), needs_tokenizer=False).prefix


def _source(restore: RestoreCheckpointConfig, model_dir: str | None, what: str, advice: str) -> str:
    sources = saved_checkpoints(model_dir) or restore.sources()
    if not sources:
        raise InputError(f"There is no checkpoint to take the {what} from. {advice}")
    return sources[-1]
