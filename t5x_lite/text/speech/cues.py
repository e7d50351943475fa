"""Divides a transcript into cues: one or two short lines, shown while they are spoken."""

import itertools
import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import regex

from t5x_lite.text.results import Result, Segment, Word
from t5x_lite.vocabulary.words import UNSPACED

LINE_WIDTH, LONGEST_SECONDS = 42, 7.0
_SHORTEST_SECONDS, _COLUMNS_READ_PER_SECOND = 1.0, 17
# No cue spans a longer pause. A shorter gap between two cues is closed, or the screen would blink.
_LONG_PAUSE, _SHORT_PAUSE = 1.5, 0.3
# The aligner gives a silence to the word after it. No word is spoken more slowly than this.
_SLOWEST_WORD, _SLOWEST_COLUMN = 0.6, 0.15

_WORD = regex.compile(rf"\s*(?:(?:{UNSPACED.pattern})[\p{{M}}\p{{P}}]*|\S+)")
# What it costs to end a cue or a line after a word, by the first of these that the word matches.
_BREAK_COSTS = [
    (regex.compile(r"\b(?:Mrs?|Ms|Dr|St|\p{Lu})\.$"), 8.0),
    (regex.compile(r"[\p{Sentence_Terminal}…][\p{Pe}\p{Pf}\"']*$"), 0.0),
    (regex.compile(r"[\p{Terminal_Punctuation}\p{Pd}][\p{Pe}\p{Pf}\"']*$"), 1.0),
    (regex.compile(r"^ \p{Ll}{1,3}$"), 6.0),  # Most such words belong to the next one.
    (regex.compile(""), 4.0),
]
# Whisper ends its segments between phrases, even where it writes no punctuation.
_COST_OF_SEGMENT_END = 2.0
_COST_OF_CUE, _COST_OF_INNER_SENTENCE_END, _COST_OF_FLASH = 1.0, 2.0, 3.0


class _Word(NamedTuple):
    """A word with the space before it, if it has one."""

    text: str
    start: float
    end: float
    width: int
    break_cost: float


def cues_of(result: Result) -> list[Segment]:
    """Returns cues that never overlap. A line break in a cue's text is a newline."""
    words = list(_aligned_words(result) if result.words else _spread_words(result.segments or []))
    groups = _grouped(words)
    cues, earliest = [], 0.0
    for group, following in itertools.zip_longest(groups, groups[1:]):
        start = max(group[0].start, earliest)
        latest = following[0].start if following else result.duration or math.inf
        reading = max(_SHORTEST_SECONDS, _width(group) / _COLUMNS_READ_PER_SECOND)
        end = max(group[-1].end, start + reading)
        end = latest if end > latest - _SHORT_PAUSE else end
        earliest = max(end, start + _SHORT_PAUSE)
        lines = ("".join(word.text for word in line).strip() for line in _lines(group) or [group])
        cues.append(Segment("\n".join(lines), round(start, 3), round(earliest, 3)))
    return cues


def _word(text: str, start: float, end: float, *, ends_segment: bool) -> _Word:
    text = regex.sub(r"\s+", " ", text)
    width = sum(
        2 if unicodedata.east_asian_width(each) in "WF" else unicodedata.category(each) != "Mn"
        for each in text
    )
    cost = next(cost for pattern, cost in _BREAK_COSTS if pattern.search(text))
    cost = min(cost, _COST_OF_SEGMENT_END) if ends_segment else cost
    start = max(start, end - _SLOWEST_WORD - _SLOWEST_COLUMN * width)
    return _Word(text, start, end, max(width, 1), cost)


def _aligned_words(result: Result) -> Iterator[_Word]:
    """Takes the spaces from the text, as a `Word` does not say whether one comes before it."""
    words: Any = result.words
    segment_ends = set(ends_in(result.text, result.segments or ()))
    spans = itertools.pairwise([0, *ends_in(result.text, words)])
    for word, (first, stop) in zip(words, spans, strict=True):
        if text := result.text[first:stop]:
            yield _word(text, word.start, word.end, ends_segment=stop in segment_ends)


def ends_in(text: str, parts: Iterable[Segment | Word]) -> Iterator[int]:
    """Yields the offset at which each of a transcript's segments, or words, ends."""
    position = 0
    for part in parts:
        if (found := text.find(part.text, position)) >= 0:
            position = found + len(part.text)
        yield position


def _spread_words(segments: Sequence[Segment]) -> Iterator[_Word]:
    """Shares each segment's time among its words, by their lengths."""
    for segment in segments:
        text = f" {segment.text}"
        pace = (segment.end - segment.start) / len(text)
        for match in _WORD.finditer(text):
            start, end = (segment.start + pace * offset for offset in match.span())
            yield _word(match[0], start, end, ends_segment=match.end() == len(text))


def _width(words: Sequence[_Word]) -> int:
    return sum(word.width for word in words) - words[0].text.startswith(" ")


def _lines(words: Sequence[_Word]) -> list[Sequence[_Word]] | None:
    """Returns one line, or the best two, or None if the words do not fit in two."""
    if (total := _width(words)) <= LINE_WIDTH:
        return [words]
    first, costs = -words[0].text.startswith(" "), {}
    for count, (word, following) in enumerate(itertools.pairwise(words), 1):
        first += word.width
        second = total - first - following.text.startswith(" ")
        if max(first, second) <= LINE_WIDTH:
            costs[count] = word.break_cost + abs(first - second) / 8
    best = min(costs, key=costs.__getitem__, default=0)
    return [words[:best], words[best:]] if best else None


def _grouped(words: Sequence[_Word]) -> list[Sequence[_Word]]:
    """Finds the cheapest division into cues, by dynamic programming."""
    best = [(0.0, 0)]  # For each count of words: their least cost, and their last cue's start.
    for stop in range(1, len(words) + 1):
        best.append(min((best[start][0] + cost, start) for start, cost in _endings(words, stop)))
    groups, stop = [], len(words)
    while stop:
        groups.append(words[best[stop][1] : stop])
        stop = best[stop][1]
    return groups[::-1]


def _endings(words: Sequence[_Word], stop: int) -> Iterator[tuple[int, float]]:
    """Yields the first word and the cost of each cue that may end before word `stop`."""
    last = words[stop - 1]
    next_start = words[stop].start if stop < len(words) else math.inf
    is_paused = next_start - last.end > _SHORT_PAUSE
    cost = _COST_OF_CUE + last.break_cost / (2 if is_paused else 1)
    for start in range(stop - 1, -1, -1):
        group = words[start:stop]
        if len(group) > 1:
            is_apart = group[1].start - group[0].end > _LONG_PAUSE
            if is_apart or last.end - group[0].start > LONGEST_SECONDS or not _lines(group):
                return
            cost += _COST_OF_INNER_SENTENCE_END * (group[0].break_cost == 0)
        is_flash = next_start - group[0].start < _SHORTEST_SECONDS
        # The square favours cues of about one size.
        yield start, cost + _COST_OF_FLASH * is_flash + (_width(group) / LINE_WIDTH) ** 2 / 4
