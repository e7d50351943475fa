import numpy as np
import pytest

from benchmarks import word_errors
from benchmarks.workloads import reading, speech

CLIPS = [text.split() for text in ("a b c d e", "f g h i j", "k l m n o", "p q r s t")]
WHOLE = [word for clip in CLIPS for word in clip]


def test_each_error_counts_against_the_list_or_against_the_other_words():
    listed = {"anon", "harshly", "baboons"}
    rows = [
        ("he speaks harshly of it anon", "he speaks hardly of it anon"),
        ("we went home at last", "we baboons went home at"),
        ("yes", ""),
    ]
    rates = word_errors.error_rates([(said.split(), heard.split(), listed) for said, heard in rows])
    expected = {"word_errors": 400 / 12, "listed_errors": 100, "unlisted_errors": 20}
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize(
    ("output", "count"),
    [
        (WHOLE, 0),
        (["x" if word in "fghi" else word for word in WHOLE[1:]], 0),
        (WHOLE[:5] + WHOLE[10:], 1),
        (WHOLE[:10] + WHOLE[5:], 1),
        ([], 4),
    ],
    ids=["right", "misheard", "lost", "repeated", "empty"],
)
def test_lost_and_repeated_clips_are_counted(output, count):
    assert word_errors.lost_or_repeated(CLIPS, output) == count


def test_only_words_that_are_inserted_at_a_gap_count_as_added():
    output = ["you", *CLIPS[0], "um", *CLIPS[1], "thank", "you", *CLIPS[2], *CLIPS[3], "bye"]
    assert word_errors.added_at([0, 2, 4], CLIPS, output) == 4


def test_a_word_is_in_place_only_within_its_own_clips_times():
    timed = [("a", 0, 0.5), ("x", 0.5, 1.15), ("c", 0.7, 1.5), ("d", 1.5, 2.3)]
    clips, bounds = [["a", "b"], ["c", "d"]], [(0, 1), (1, 2)]
    assert word_errors.percent_in_their_clips(clips, bounds, timed) == 50


def test_gaps_go_before_between_and_after_the_clips():
    rate = reading.RATE
    clips = reading.Reading(np.ones(3 * rate), ["a", "b"], [(0, 1), (1, 3)])
    samples, gaps = reading.with_gaps(clips, 0.0)
    assert gaps == [0, 1, 2] and len(samples) == 93 * rate
    assert np.flatnonzero(samples[::rate]).tolist() == [30, 61, 62]


def test_a_part_of_a_job_keeps_each_recordings_own_hints():
    part = speech.job_for(["a.flac", "b.flac"], hints=[["x"], ["y"]]).select([1])
    assert (part.inputs, part.recordings, part.hints) == ([[]], ["b.flac"], [["y"]])


def test_a_clause_in_parentheses_is_part_of_the_reading():
    words = speech.normaliser("openai/whisper-tiny")
    assert words(reading.as_spoken("a book (from Mainz)")) == ["a", "book", "from", "mainz"]
