"""The default ban on the unknown id and on sentinels, and the default beam rule."""

import pytest

import t5x_lite
from t5x_lite.cli.parser import build_parsers
from t5x_lite.vocabulary import ByteVocabulary
from t5x_lite.vocabulary.added_tokens import AddedToken
from tests import tiny
from tests.steering.letters import CONFIG, Letters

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


def judged_at_present_length(source, limit):
    """The best tokens and the number of steps, by a plain search that prunes nothing."""
    for steps in range(1, limit + 1):
        finished, live = tiny.beam_search(
            CONFIG, source, [], steps, 3, lambda _: range(Letters().vocab_size)
        )
        if finished and live[0][0] / tiny.penalty(steps) < finished[0][0]:
            return finished[0][1], steps
    return None


def test_by_default_a_live_beam_is_judged_at_its_present_length(tmp_path):
    folder = tiny.write_folder(tmp_path, CONFIG)
    predictor = t5x_lite.Predictor.from_pretrained(folder, vocabulary=Letters())
    options = {"num_beams": 3, "max_new_tokens": 30, "allow_unknown": True}
    cases = {(token, 1): judged_at_present_length([token, 1], 8) for token in range(3, 12)}
    sources = [source for source, expected in cases.items() if expected]
    assert len(sources) >= 3
    for source in sources:
        before = predictor.stats.decode_steps
        result = predictor.generate(source, **options)
        steps = predictor.stats.decode_steps - before
        assert (result.tokens, steps) == cases[source]
    by_default = predictor.stats.decode_steps
    for source in sources:
        predictor.generate(source, early_stopping="never", **options)
    assert predictor.stats.decode_steps > 2 * by_default


@pytest.mark.parametrize(
    ("flags", "rule"),
    [([], None), (["--early-stopping"], True), (["--no-early-stopping"], "never")],
)
def test_the_command_line_can_choose_each_rule(flags, rule):
    _, commands = build_parsers()
    assert commands["predict"].parse_args(["text", *flags]).early_stopping == rule
