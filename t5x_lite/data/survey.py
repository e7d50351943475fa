"""A first pass over the data: it finds bad rows early, and counts the examples that are cut."""

import collections
import dataclasses
import hashlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import seqio

from t5x_lite.base.errors import InputError
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.files import FileTask

logger = logging.getLogger(__name__)

TRAINING_SAMPLE = 50_000
"""How many examples of a seqio task training looks at first, as its data may have no end."""


@dataclasses.dataclass(frozen=True)
class Survey:
    """The lengths and counts that a survey found in a split.

    Attributes:
        lengths: The feature lengths that were asked for, and the longest example's for the rest.
        examples: The count for each task.
        digest: Changes when any example's tokens do.
    """

    lengths: dict[str, int]
    examples: dict[str, int]
    digest: str

    def with_room(self, wanted: int, config: DatasetConfig, limit: int | None) -> dict[str, int]:
        """The lengths, with room for an output of `wanted` tokens, unless `config` sets that."""
        if "targets" in (config.task_feature_lengths or {}):
            return self.lengths
        room = min(wanted, limit or wanted)
        return self.lengths | {"targets": max(self.lengths["targets"], room)}


def survey(
    tasks: Sequence[seqio.Task],
    config: DatasetConfig,
    *,
    limit: int | None = None,
    shard: seqio.ShardInfo | None = None,
) -> Survey:
    """Reads up to `limit` examples of each task, or all of a file, and logs what they lose."""
    limit = None if isinstance(config.mixture_or_task_name, FileTask) else limit
    asked = dict(config.task_feature_lengths or {})
    longest: dict[str, int] = collections.defaultdict(lambda: 1)
    digest = hashlib.sha256()
    examples = {}
    for task in tasks:
        cut: collections.Counter[str] = collections.Counter()
        count = unknown = 0
        for count, example in enumerate(_examples(task, config, limit, shard), start=1):
            for name in (*task.output_features, "prompts"):
                if name in example:
                    longest[name] = max(longest[name], len(example[name]))
                    digest.update(example[name].tobytes() + b"|")
            cut.update(name for name in asked if _is_cut(task, example, name, asked[name]))
            unknown += _has_unknown_id(task, example)
            _check_prompt(task, example, count, asked.get("targets"))
        if not count and shard is None:
            raise InputError(f"The {config.split} split of task {task.name!r} has no examples.")
        examples[task.name] = count
        _report(f"{task.name}/{config.split}", count, count == limit, cut, asked)
        if unknown:
            logger.warning(
                "%s/%s: %d example(s) have characters that the vocabulary lacks, which become the "
                "unknown id.",
                *(task.name, config.split, unknown),
            )
    measured = {name: longest[name] for name in tasks[0].output_features}
    measured["targets"] = max(measured["targets"], longest["prompts"] + 1)
    return Survey(measured | asked, examples, digest.hexdigest())


def _examples(
    task: seqio.Task, config: DatasetConfig, limit: int | None, shard: seqio.ShardInfo | None
) -> Any:
    dataset = task.get_dataset(
        config.task_feature_lengths,
        split=config.split,
        use_cached=config.use_cached,
        shuffle=False,
        seed=config.seed,
        shard_info=shard,
        trim_output_features=False,
    )
    return dataset.take(limit or -1).as_numpy_iterator()


def _is_cut(task: seqio.Task, example: Mapping[str, Any], name: str, length: int) -> bool:
    size = len(example.get(name, ()))
    text = example.get(f"{name}_pretokenized")
    if size != length or not isinstance(text, bytes):
        return size > length
    # A preprocessor may have cut it already, to make room for EOS.
    feature = task.output_features[name]
    return len(feature.vocabulary.encode(text.decode(errors="replace"))) + feature.add_eos > length


def _has_unknown_id(task: seqio.Task, example: Mapping[str, Any]) -> bool:
    features = task.output_features.items()
    return any(each.vocabulary.unk_id in example.get(name, ()) for name, each in features)


def _check_prompt(
    task: seqio.Task, example: Mapping[str, Any], number: int, length: int | None
) -> None:
    if length is not None and len(example.get("prompts", ())) >= length:
        raise InputError(
            f"The prompt of example {number} of task {task.name!r} has "
            f"{len(example['prompts'])} tokens, which leaves no room in an output of {length}. "
            "Raise 'targets' in TASK_FEATURE_LENGTHS."
        )


def _report(
    split: str, count: int, partial: bool, cut: Mapping[str, int], lengths: Mapping[str, int]
) -> None:
    examples = f"{'the first ' if partial else ''}{count:,} examples"
    if not cut:
        logger.info("%s: none of %s is cut.", split, examples)
    for name, number in cut.items():
        logger.warning(
            "%s: the %s of %s of %s are cut to %d tokens. Raise TASK_FEATURE_LENGTHS to keep them.",
            *(split, name, f"{number:,}", examples, lengths[name]),
        )
