import collections

import numpy as np
import seqio
import tensorflow as tf

from t5x_lite.data import TightPackingConverter

LENGTHS = {"inputs": 96, "targets": 48}


def examples(count):
    rng = np.random.default_rng(0)
    return [
        tuple((*rng.integers(3, 200, rng.integers(limit)).tolist(), 1) for limit in (28, 14))
        for _ in range(count)
    ]


def convert(converter, pairs):
    features = {
        name: tf.ragged.constant([pair[index] for pair in pairs], tf.int32)
        for index, name in enumerate(LENGTHS)
    }
    dataset = tf.data.Dataset.from_tensor_slices(features).map(dict)
    return next(converter(dataset, LENGTHS).batch(len(pairs)).as_numpy_iterator())


def segments(rows):
    """Every feature of each packed example."""
    found = collections.Counter()
    for index, ids in enumerate(rows["encoder_segment_ids"]):
        for segment in range(1, ids.max() + 1):
            features = (
                tuple(values[index][rows[f"{name[:7]}_segment_ids"][index] == segment])
                for name, values in sorted(rows.items())
                if "segment" not in name
            )
            found[tuple(features)] += 1
    return found


def test_tight_rows_hold_seqios_examples_with_less_padding():
    pairs = examples(2500)
    tight = convert(TightPackingConverter(), pairs)
    loose = convert(seqio.EncDecFeatureConverter(), pairs)
    assert segments(tight) == segments(loose)
    assert segments(tight).total() == len(pairs)
    used = [np.mean(rows["decoder_loss_weights"]) for rows in (loose, tight)]
    assert used[0] < 0.9 < 0.95 < used[1]


def test_without_packing_the_rows_are_seqios():
    ours = convert(TightPackingConverter(pack=False), examples(5))
    np.testing.assert_equal(ours, convert(seqio.EncDecFeatureConverter(pack=False), examples(5)))
