"""Lets seqio's converters, which take id 0 for padding and for the start, serve any model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import seqio
import tensorflow as tf

from t5x_lite.base.special_tokens import SpecialTokens


def converter_class(converter_cls: Any, special: SpecialTokens) -> Any:
    if isinstance(converter_cls, _ShiftingClass):
        converter_cls = converter_cls.inner
    if special.start == special.padding == 0 and not special.forced_first:
        return converter_cls
    return _ShiftingClass(converter_cls or seqio.EncDecFeatureConverter, special)


@dataclasses.dataclass(frozen=True)
class _ShiftingClass:
    inner: Any
    special: SpecialTokens

    def __call__(self, *, pack: bool) -> "_ShiftingConverter":
        return _ShiftingConverter(self.inner(pack=pack), self.special)


class _ShiftingConverter:
    """Adds one to every id while seqio pads and packs them."""

    def __init__(self, inner: seqio.FeatureConverter, special: SpecialTokens) -> None:
        self._inner, self.special_tokens = inner, special
        self.TASK_FEATURES = inner.TASK_FEATURES
        self.get_model_feature_lengths = inner.get_model_feature_lengths

    def __call__(self, examples: tf.data.Dataset, lengths: Mapping[str, int]) -> tf.data.Dataset:
        shifted = examples.map(lambda row: {name: row[name] + 1 for name in self.TASK_FEATURES})
        return self._inner(shifted, lengths).map(self._restored)

    def _restored(self, row: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        special = self.special_tokens
        tokens = {
            name: tf.where(values > 0, values - 1, special.padding)
            for name, values in row.items()
            if name.endswith("_tokens")
        }
        starts = (row["decoder_input_tokens"] == 0) & (row["decoder_target_tokens"] > 0)
        inputs = tf.where(starts, special.start, tokens["decoder_input_tokens"])
        # A forced token is never chosen, so it is neither learned nor scored.
        positions = row.get("decoder_positions", tf.range(tf.size(starts)))
        weights = tf.where(positions < len(special.forced_first), 0, row["decoder_loss_weights"])
        return {**row, **tokens, "decoder_input_tokens": inputs, "decoder_loss_weights": weights}
