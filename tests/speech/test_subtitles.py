import itertools
import random

import pysubs2
import pytest

import t5x_lite
from t5x_lite import Result, Segment, Word
from t5x_lite.text.speech.cues import cues_of


def transcript(words, *, space=" ", duration=None):
    """Takes `(text, start, end)` for each word."""
    text, end = space.join(word for word, _, _ in words), words[-1][2]
    timed = {
        "words": [Word(word, 1.0, *times) for word, *times in words],
        "segments": [Segment(text, words[0][1], end)],
    }
    return Result(text, text, [], [], 0, 0, "eos", duration=duration or end + 5, **timed)


def evenly(text, pace=0.3):
    words = text.split() if isinstance(text, str) else text
    return [(word, n * pace, (n + 1) * pace) for n, word in enumerate(words)]


def test_cues_and_lines_end_at_punctuation_but_not_after_a_title():
    text = (
        "We asked the committee for a new school, and Dr. Jones said that it would be built. "
        "Nobody in the town believed a word of it."
    )
    assert [cue.text for cue in cues_of(transcript(evenly(text)))] == [
        "We asked the committee for a new school,\nand Dr. Jones said that it would be built.",
        "Nobody in the town believed a word of it.",
    ]


def test_no_cue_stays_up_through_a_silence():
    # The aligner has given the silence to the word after it.
    words = [("Well", 0, 0.4), ("then", 0.4, 0.8), ("go", 0.8, 20.3), ("home", 20.3, 20.6)]
    first, second = cues_of(transcript(words))
    assert (first.text, first.start, first.end) == ("Well then", 0, 1.0)
    assert second.text == "go home" and 19 < second.start < 20.3


@pytest.mark.parametrize("seed", range(5))
def test_cues_keep_every_word_and_stay_within_their_limits(seed):
    rng, words, now = random.Random(seed), [], 0.0
    for _ in range(400):
        start = now + rng.choice([0] * 9 + [0.5, 3])
        now = start + rng.choice([0, 0.2, 0.3, 0.6])
        words.append(("x" * rng.randint(1, 14) + rng.choice(["", "", "", ",", "."]), start, now))
    cues = cues_of(result := transcript(words))
    assert " ".join(cue.text for cue in cues).split() == result.text.split()
    assert all(0 < cue.end - cue.start <= 7.3 for cue in cues)
    assert all(first.end <= second.start for first, second in itertools.pairwise(cues))
    for lines in (cue.text.split("\n") for cue in cues):
        assert len(lines) <= 2 and max(map(len, lines)) <= 42


@pytest.mark.parametrize("is_aligned", [True, False])
def test_wide_letters_count_twice_and_get_no_spaces(is_aligned):
    letters = [*"今日は天気がとても良いので公園へ散歩に行きまし", "た。"] * 3
    result = transcript(evenly(letters, 0.1), space="")
    if not is_aligned:
        result.words.clear()
    lines = [line for cue in cues_of(result) for line in cue.text.split("\n")]
    assert "".join(lines) == result.text and max(map(len, lines)) <= 21
    assert not any(line.startswith("。") for line in lines)


def test_both_formats_are_written_as_players_expect():
    result = transcript([("Fish", 3600.5, 3601), ("&", 3601, 3601.2), ("chips.", 3601.2, 3602)])
    assert t5x_lite.subtitles(result) == "1\n01:00:00,500 --> 01:00:02,000\nFish & chips.\n\n"
    expected = "WEBVTT\n\n1\n01:00:00.500 --> 01:00:02.000\nFish &amp; chips.\n\n"
    assert t5x_lite.subtitles(result, "vtt") == expected


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_text_never_becomes_markup(format):
    result = transcript(evenly(r"<b>a</b> {\an8} C:\new --> b"))
    written = t5x_lite.subtitles(result, format)
    assert written.count("-->") == 1
    (cue,) = pysubs2.SSAFile.from_string(written, format_=format, keep_ssa_tags=True)
    shown = cue.text.replace("\N{WORD JOINER}", "").replace("&lt;", "<").replace("&gt;", ">")
    assert shown == result.text


def test_a_result_that_is_not_a_transcript_is_refused():
    with pytest.raises(t5x_lite.Error, match="transcribe"):
        t5x_lite.subtitles(Result("", "", [], [], 0, 0, "eos"))
