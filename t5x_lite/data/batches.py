"""Converts a task's examples to batches of the model's features, as NumPy arrays."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import seqio
import tensorflow as tf

from t5x_lite.base.errors import InputError
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.providers import Provider

Rows = dict[str, np.ndarray]
Shard: TypeAlias = seqio.ShardInfo
PROMPT_FEATURE = "decoder_prompt_tokens"


def feature_converter(converter_cls: Any, *, pack: bool) -> seqio.FeatureConverter:
    return (converter_cls or seqio.EncDecFeatureConverter)(pack=pack)


def feature_widths(converter_cls: Any, config: DatasetConfig, default: int) -> dict[str, int]:
    """Returns the width of each feature of an unpacked row. An unset length is `default`."""
    converter = feature_converter(converter_cls, pack=False)
    asked = config.task_feature_lengths or {}
    lengths = {name: asked.get(name, default) for name in converter.TASK_FEATURES}
    return dict(converter.get_model_feature_lengths(lengths))


def examples_of(
    provider: Provider,
    config: DatasetConfig,
    *,
    shard: Shard | None = None,
    num_epochs: int | None = 1,
) -> tf.data.Dataset:
    return provider.get_dataset(
        config.task_feature_lengths,
        split=config.split,
        use_cached=config.use_cached,
        shuffle=config.shuffle,
        seed=config.seed,
        shard_info=shard,
        num_epochs=num_epochs,
    )


def training_batches(
    provider: Provider,
    config: DatasetConfig,
    converter_cls: Any,
    *,
    shard: Shard,
    rows_read: int,
) -> Iterator[Rows]:
    """Yields this shard's part of each batch, for ever, after skipping `rows_read` rows.

    `rows_read` counts all shards. The pipeline is seeded, so skipping restores its position.
    """
    examples = examples_of(provider, config, shard=shard, num_epochs=None)
    rows = feature_converter(converter_cls, pack=config.pack)(examples, config.task_feature_lengths)
    batches = rows.skip(rows_read // shard.num_shards).batch(
        config.batch_size // shard.num_shards, drop_remainder=True
    )
    yield from batches.prefetch(2).as_numpy_iterator()
    raise InputError(
        f"The {config.split} split of {provider.name!r} has no examples for shard {shard.index} "
        f"of {shard.num_shards}. Give more data, or use fewer processes."
    )


def first_batches(
    task: seqio.Task, config: DatasetConfig, converter_cls: Any, count: int
) -> list[Rows]:
    """Returns up to `count` batches. The last is padded with rows that have no weight."""
    converter = feature_converter(converter_cls, pack=config.pack)
    rows = converter(examples_of(task, config), config.task_feature_lengths)

    def filled(values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, config.batch_size - len(values)), (0, 0)])

    batches = rows.batch(config.batch_size).take(count).as_numpy_iterator()
    return [{name: filled(values) for name, values in batch.items()} for batch in batches]


def inference_chunks(
    task: seqio.Task, config: DatasetConfig, converter_cls: Any, *, shard: Shard, size: int
) -> Iterator[tuple[list[dict[str, Any]], Rows]]:
    """Yields up to `size` examples at a time, with their model features."""
    examples = examples_of(task, config, shard=shard)
    rows = PredictionConverter(converter_cls)(examples, config.task_feature_lengths or {})
    originals = examples.as_numpy_iterator()
    for chunk in rows.batch(size).as_numpy_iterator():
        yield list(itertools.islice(originals, len(chunk["encoder_input_tokens"]))), chunk


class PredictionConverter:
    """An unpacked converter that also carries a task's `prompts`, as decoder inputs."""

    pack = False

    def __init__(self, converter_cls: Any) -> None:
        self._converter = feature_converter(converter_cls, pack=False)
        self.TASK_FEATURES = self._converter.TASK_FEATURES

    def __call__(self, examples: tf.data.Dataset, lengths: Mapping[str, int]) -> tf.data.Dataset:
        rows = self._converter(examples, {name: lengths[name] for name in self.TASK_FEATURES})
        if "prompts" not in examples.element_spec:
            return rows

        def with_prompt(row: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
            width, prompt = lengths["targets"], example["prompts"]
            special = getattr(self._converter, "special_tokens", SpecialTokens())
            padding = tf.fill([width - 1 - tf.size(prompt)], special.padding)
            shifted = tf.concat([[special.start], prompt, padding], axis=0)
            return {**row, PROMPT_FEATURE: tf.ensure_shape(shifted, [width])}

        return tf.data.Dataset.zip(rows, examples).map(with_prompt)
