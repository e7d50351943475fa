"""Windows, segments, loops and word times, with no model."""

import itertools

import numpy as np
import pytest
import scipy.ndimage

from t5x_lite import Audio
from t5x_lite.speech import loops, segments, windows, word_times
from t5x_lite.speech.audio import Tape
from tests.speech.voices import RATE, noise, silence, spoken, tone

SENTENCE = "The small house stands near a river, and the weather there is good."
T = 1000


def at(seconds):
    return T + round(seconds * 50)


def windows_of(samples):
    found, seek = [], 0
    with Tape(Audio(samples, RATE)) as tape:
        while (window := windows.next_window(tape, seek, detects_voice=True)) is not None:
            seek = window if isinstance(window, int) else window.stop
            found += [] if isinstance(window, int) else [window]
    return found


@pytest.mark.parametrize("gap", [silence(40), noise(40), tone(40)], ids=["none", "noise", "tone"])
def test_windows_hold_all_the_speech_and_little_else(gap):
    speech = spoken(SENTENCE)
    found = [w for w in windows_of(np.r_[gap, speech, gap, speech, gap]) if not w.is_doubtful]
    starts = len(gap), 2 * len(gap) + len(speech)
    for window, start in zip(found, starts, strict=True):
        assert start - 3 * RATE < window.start <= start
        assert 0 <= window.stop - (start + len(speech)) < 2 * RATE
        assert not window.is_cut


def test_a_window_without_timestamps_ends_between_words():
    samples = noise(30)
    samples[27 * RATE : 27 * RATE + RATE // 4] *= 0.1
    window = windows.ending_quietly(windows.Window(0, samples, is_cut=True))
    assert window.stop / RATE == pytest.approx(27.125, abs=0.05)


@pytest.mark.parametrize(
    "tokens, is_cut, kept, seek",
    [
        ([at(0), 1, at(9), at(9), 2, at(20), at(21), 3], True, [(0, 9), (9, 20)], 20),
        ([at(0), 1, at(9), at(9), 2, at(30)], True, [(0, 9)], 9),
        ([at(0), 1, at(9)], False, [(0, 9)], 9),
        ([at(0), 1, at(9), at(9), 2, at(29.6)], False, [(0, 9), (9, 29.6)], 30),
        ([at(0), 1, at(9), at(9), 2], False, [(0, 9), (9, 30)], 30),
        ([at(0), 1, at(0.2)], True, [(0, 0.2)], 1),
        ([1, 2], True, [(0, 30)], 30),
        ([at(0)], True, [], 5),
    ],
)
def test_the_next_window_starts_where_speech_is_still_unwritten(tokens, is_cut, kept, seek):
    window = windows.Window(0, np.resize(spoken(SENTENCE), 30 * RATE), is_cut)
    spans = segments.split(tokens, T, 30 * RATE)
    spans, used = segments.settle(spans, window, is_complete=True)
    assert [(each.start / RATE, each.stop / RATE) for each in spans] == kept
    assert used / RATE == seek


@pytest.mark.parametrize(
    "text, kept",
    [
        ("No, no, no, no, no. Never.", None),
        ("It was the best of times, it was the worst of times, it was the age of wisdom.", None),
        ("Well then, " + "I am sorry. " * 12, "Well then, I am sorry."),
        (SENTENCE + " ha" * 30, SENTENCE + " ha"),
        ("So " + "it is " * 20 + "it seems.", "So it is it seems."),
        (f"{SENTENCE} " * 4, SENTENCE),
    ],
)
def test_a_loop_is_cut_after_its_first_turn_and_plain_repetition_is_kept(text, kept):
    words = text.split()
    tokens = [words.index(word) for word in words]
    assert loops.is_looping(text, tokens) == (kept is not None)
    left = loops.kept([f" {word}" for word in words], tokens, T)
    assert " ".join(words[index] for index in left) == (kept or text)


def test_a_script_of_three_bytes_a_letter_does_not_look_like_a_loop():
    letters = np.random.default_rng(0).choice([*map(chr, range(0x10D0, 0x10F0)), " "], 500)
    assert loops.compression_ratio("".join(letters)) < 1.8


@pytest.mark.parametrize("seed", range(5))
def test_warping_finds_the_cheapest_of_all_paths(seed):
    costs = np.random.default_rng(seed).normal(size=(4, 6))

    def cost(entries):
        """A path leaves each row from the next row's entry, or from the column before it."""
        total = costs[-1, entries[-1] :].sum()
        for row, (first, last) in enumerate(itertools.pairwise(entries)):
            ends = {max(last, first + 1), last + 1}
            total += min(costs[row, first:end].sum() for end in ends)
        return total

    paths = [(0, *rest) for rest in itertools.combinations_with_replacement(range(6), 3)]
    assert tuple(word_times.warp(costs)) == min(paths, key=cost)


def test_the_running_median_is_scipys():
    scores = np.random.default_rng(0).normal(size=(2, 3, 40))
    expected = scipy.ndimage.median_filter(scores, (1, 1, 7), mode="mirror")
    np.testing.assert_array_equal(word_times._running_median(scores), expected)


@pytest.mark.parametrize(
    "pieces, expected",
    [
        (
            ["Well", ",", ' "', "Sio", "bhan", "'s", '"', " -", " here"],
            [("Well,", 0, 10), ('"Siobhan\'s" -', 30, 60), ("here", 80, 90)],
        ),
        (["你好", "，", "", "世", "AI"], [("你好，", 0, 10), ("世", 20, 40), ("AI", 40, 50)]),
    ],
)
def test_a_word_takes_the_time_of_its_letters_and_keeps_its_punctuation(pieces, expected):
    weights = np.repeat(np.eye(len(pieces) + 2, dtype="float32"), 10, axis=1)[None] + 0.01
    words = word_times.timed_words(pieces, [-0.5] * len(pieces), weights)
    assert [(word.text, word.start - 10, word.end - 10) for word in words] == expected
    assert words[0].probability == pytest.approx(np.exp(-0.5))
