"""The default ban on the unknown id and on sentinels, and the default beam rule."""

import pytest

import t5x_lite
from t5x_lite.vocabulary import ByteVocabulary
from t5x_lite.vocabulary.added_tokens import AddedToken
from tests import tiny

HOT = {"temperature": 100.0, "seed": 0, "num_return_sequences": 256, "max_new_tokens": 20}


def drawn(result):
    return {token for each in result.hypotheses for token in each.tokens}


@pytest.mark.parametrize(
    ("added", "sentinels"),
    [
        (["{}", "<extra_id_1>", "<extra_id_0>"], {260, 261}),
        (["<extra_id_1>", "<extra_id_0>", "{}"], {259, 260}),
    ],
)
def test_no_unknown_id_is_drawn_and_no_sentinel_unless_the_input_has_one(
    byte_folder, added, sentinels
):
    tokens = [AddedToken(text, 259 + place) for place, text in enumerate(added)]
    vocabulary = ByteVocabulary(added_tokens=tokens)
    predictor = t5x_lite.Predictor.from_pretrained(byte_folder, vocabulary=vocabulary)
    every = set(range(262))
    plain, gapped = predictor.generate(["a", "a <extra_id_0>"], **HOT)
    assert every - drawn(plain) == {tiny.UNKNOWN, *sentinels}
    assert every - drawn(gapped) == {tiny.UNKNOWN}
    assert drawn(predictor.generate("a", allow_unknown=True, **HOT)) == every
