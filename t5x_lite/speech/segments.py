"""Splits a window's tokens at their timestamps, and says where the next window starts."""

from collections.abc import Sequence
from typing import NamedTuple

from t5x_lite.speech.features import RATE, SAMPLES_PER_POSITION
from t5x_lite.speech.voice import CERTAIN, first_voice
from t5x_lite.speech.windows import Window

# Timestamps can be this far off, so a voice that soon after the last one is not new speech.
_SLACK = RATE
# A window that gave no text is tried again this much later, if it still has a voice there.
_BLIND_STEP = 5 * RATE
# A segment that ends this near a cut may have lost half of its last word.
_NEAR_THE_CUT = RATE // 5


class Span(NamedTuple):
    """One segment: a slice of the tokens with its timestamps, and its samples in the window."""

    tokens: slice
    start: int
    stop: int
    is_closed: bool
    """Whether a timestamp ended it."""


def split(
    tokens: Sequence[int], first_timestamp: int, length: int, *, has_text: bool = False
) -> list[Span]:
    """Finds the segments that have text. `tokens` has no end token; `length` is the window's.

    `has_text` says that a prompt has begun the first segment.
    """
    spans: list[Span] = []
    first, start = 0, 0
    for index, token in enumerate(tokens):
        if token < first_timestamp:
            has_text = True
            continue
        time = min((token - first_timestamp) * SAMPLES_PER_POSITION, length)
        if has_text:
            spans.append(Span(slice(first, index + 1), start, time, is_closed=True))
        first, start, has_text = index + has_text, time, False
    if has_text:
        spans.append(Span(slice(first, len(tokens)), start, length, is_closed=False))
    # Nothing was said after the sound ended.
    return spans[:1] + [span for span in spans[1:] if span.start < length]


def settle(spans: list[Span], window: Window, *, is_complete: bool) -> tuple[list[Span], int]:
    """Returns the segments to keep, and how many of the window's samples they account for.

    `is_complete` says that the model ended its output, and did not just reach a limit.
    """
    length, kept = len(window.samples), spans
    if len(spans) > 1 and (window.is_cut or not is_complete):
        last = spans[-1]
        if not last.is_closed or (window.is_cut and last.stop > length - _NEAR_THE_CUT):
            kept = spans[:-1]
    # The next window always starts later, so that the loop ends.
    stop = min(max(kept[-1].stop, _SLACK) if kept else _BLIND_STEP, length)
    # Whisper leaves out a sentence that the window cuts off, and at times it just stops early.
    rest = window.samples[stop + (0 if window.is_cut else _SLACK) :]
    if kept is not spans or first_voice(rest, CERTAIN) is not None:
        return kept, stop
    return kept, max(stop, length - _SLACK) if window.is_cut else length
