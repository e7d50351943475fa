"""Packs examples into rows with almost no padding."""

import functools
from collections.abc import Mapping

import numpy as np
import seqio
import tensorflow as tf

_FEATURES = ("inputs", "targets")
_POOL_SIZE = 2048


class TightPackingConverter(seqio.EncDecFeatureConverter):
    """seqio's encoder-decoder features, with each row's examples chosen to fill it.

    seqio closes a row at the first example that does not fit. This looks further ahead, among
    2,048 examples at a time.
    """

    def _pack_or_pad(
        self, ds: tf.data.Dataset, packed_lengths: Mapping[str, int]
    ) -> tf.data.Dataset:
        if not self.pack:
            return super()._pack_or_pad(ds, packed_lengths)
        widths = [packed_lengths[name] for name in _FEATURES]
        names = [name + part for name in _FEATURES for part in ("", "_segment_ids", "_positions")]

        def with_lengths(example: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, ...]:
            tokens = [example[name] for name in _FEATURES]
            return *tokens, tf.stack([tf.size(feature) for feature in tokens])

        def pack(*pool: tf.Tensor) -> dict[str, tf.Tensor]:
            arrays = tf.numpy_function(
                functools.partial(_pack, widths), pool, [tf.int32] * len(names), stateful=False
            )
            return {
                name: tf.ensure_shape(array, [None, widths[index // 3]])
                for index, (name, array) in enumerate(zip(names, arrays, strict=True))
            }

        return ds.map(with_lengths).padded_batch(_POOL_SIZE).map(pack).unbatch()


def choose_rows(sizes: np.ndarray, widths: np.ndarray) -> list[list[int]]:
    """Groups examples of `sizes` [examples, features] into rows of `widths` [features].

    A row takes examples in their order until it is half full, so that rows stay random. Then it
    takes those that use most of the room that is left in both features.
    """
    waiting = np.ones(len(sizes), bool)
    rows = []
    while waiting.any():
        row, room = [], widths
        while (fitting := np.flatnonzero(waiting & (sizes <= room).all(axis=1))).size:
            if (2 * room > widths).all():
                chosen = fitting[0]
            else:
                chosen = fitting[((room - sizes[fitting]) / widths).max(axis=1).argmin()]
            waiting[chosen] = False
            room = room - sizes[chosen]
            row.append(int(chosen))
        rows.append(row)
    return rows


def _pack(
    widths: list[int], inputs: np.ndarray, targets: np.ndarray, sizes: np.ndarray
) -> list[np.ndarray]:
    sizes = np.minimum(sizes, widths)
    rows = choose_rows(sizes, np.array(widths))
    packed = []
    for feature, source in enumerate((inputs, targets)):
        tokens, segments, positions = np.zeros((3, len(rows), widths[feature]), np.int32)
        for index, row in enumerate(rows):
            start = 0
            for segment, example in enumerate(row, start=1):
                size = sizes[example, feature]
                place = index, slice(start, start + size)
                tokens[place] = source[example, :size]
                segments[place] = segment
                positions[place] = np.arange(size)
                start += size
        packed += [tokens, segments, positions]
    return packed
