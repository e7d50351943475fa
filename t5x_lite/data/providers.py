"""Finds a job's seqio task or mixture, and checks it against the model."""

import dataclasses
import difflib
import importlib
from typing import Any, TypeAlias

import seqio

from t5x_lite.base.errors import InputError
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.files import FileTask, file_setting
from t5x_lite.data.vocabularies import (
    SeqioVocabulary,
    decoding_spare_characters,
    fitting_vocabulary,
)
from t5x_lite.vocabulary import Vocabulary

Provider: TypeAlias = seqio.Task | seqio.Mixture


def load_task(
    config: DatasetConfig,
    vocabulary: Vocabulary,
    vocab_size: int,
    *,
    training: bool = False,
    needs_targets: bool = True,
) -> tuple[Provider, Vocabulary]:
    """Returns the task or mixture, and the model's vocabulary with any ids that it adds."""
    source = config.mixture_or_task_name
    if config.module is not None:
        _import(config.module)
    if isinstance(source, FileTask):
        if not source.splits:
            raise _no_file(config.split)
        if training and config.split in source.splits:
            vocabulary = source.vocabulary_to_train(config.split, vocabulary, vocab_size)
        vocabulary = source.vocabulary_for_target(vocabulary)
        task = source.register(vocabulary, needs_targets=needs_targets)
        _check_features(task, config)
        return task, vocabulary
    provider = _registered(source)
    for task in seqio.get_subtasks(provider):
        _check_features(task, config)
        for name, feature in task.output_features.items():
            if isinstance(feature.vocabulary, Vocabulary):
                wrapped = SeqioVocabulary(feature.vocabulary)
                task.output_features[name] = dataclasses.replace(feature, vocabulary=wrapped)
            elif name == "targets" and isinstance(
                feature.vocabulary, seqio.SentencePieceVocabulary
            ):
                wrapped = decoding_spare_characters(feature.vocabulary)
                task.output_features[name] = dataclasses.replace(feature, vocabulary=wrapped)
            described = f"feature {name!r} of task {task.name!r}"
            if name == "inputs" and (inputs := vocabulary.source) is not vocabulary:
                fitting_vocabulary(described, feature.vocabulary, inputs, inputs.vocab_size)
            else:
                vocabulary = fitting_vocabulary(
                    described, feature.vocabulary, vocabulary, vocab_size
                )
    return provider, vocabulary


def tasks_with_split(provider: Provider, config: DatasetConfig) -> list[seqio.Task]:
    return [task for task in seqio.get_subtasks(provider) if config.split in task.splits]


def require_split(provider: Provider, config: DatasetConfig) -> list[seqio.Task]:
    if tasks := tasks_with_split(provider, config):
        return tasks
    if isinstance(config.mixture_or_task_name, FileTask):
        raise _no_file(config.split)
    raise InputError(
        f"{provider.name!r} has no split {config.split!r}. Set utils.DatasetConfig.split to one "
        f"of: {', '.join(sorted(provider.splits))}."
    )


def _no_file(split: str) -> InputError:
    return InputError(
        f"There is no data for the {split} split. Set {file_setting(split)} to a JSON Lines, CSV "
        "or TSV file, or MIXTURE_OR_TASK_NAME to a seqio task."
    )


def _registered(name: Any) -> Provider:
    names = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]
    if name not in names:
        close = difflib.get_close_matches(str(name), names)
        hint = f" Similar names: {', '.join(close)}." if close else ""
        raise InputError(
            f"No seqio task or mixture is named {name!r}. Correct MIXTURE_OR_TASK_NAME, or set "
            f"MIXTURE_OR_TASK_MODULE to the module that registers it.{hint}"
        )
    return seqio.get_mixture_or_task(name)


def _import(module: Any) -> None:
    advice = "Give the name, without .py, of a module in the current folder or beside a gin file."
    if not isinstance(module, str) or not all(module.split(".")):
        raise InputError(f"MIXTURE_OR_TASK_MODULE is {module!r}. {advice}")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"MIXTURE_OR_TASK_MODULE is {module!r}, which cannot be imported: {error}. {advice}"
        ) from None


def _check_features(task: seqio.Task, config: DatasetConfig) -> None:
    for feature in ("inputs", "targets"):
        if feature not in task.output_features:
            raise InputError(
                f"Task {task.name!r} has no {feature!r} feature, which an encoder-decoder needs."
            )
    for feature in config.task_feature_lengths or {}:
        if feature not in task.output_features:
            raise InputError(
                f"TASK_FEATURE_LENGTHS has {feature!r}, but the features of task {task.name!r} "
                f"are {', '.join(task.output_features)}."
            )
    if config.use_cached and task.supports_caching and not task.cache_dir:
        raise InputError(
            f"USE_CACHED_TASKS is set, but task {task.name!r} is in no cache folder. Name the "
            "folder with --seqio_additional_cache_dirs, or set USE_CACHED_TASKS = False."
        )
    if task.requires_caching and not config.use_cached:
        raise InputError(f"Task {task.name!r} must be cached. Set USE_CACHED_TASKS = True.")
