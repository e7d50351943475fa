"""Finds when each word is spoken, from the decoder's cross-attention."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex
from jaxtyping import Float, Int

from t5x_lite.vocabulary.words import UNSPACED

_MEDIAN_WIDTH = 7
_HAS_LETTER = regex.compile(r"[\p{L}\p{N}]")
_OPENING = regex.compile(r"\s*[\p{Ps}\p{Pi}¿¡\"'\p{Sc}]+")
_STARTS_WITH_MARK = regex.compile(r"\p{M}")


class TimedWord(NamedTuple):
    """A word with its punctuation. Its times are positions of the encoder's output."""

    text: str
    probability: float
    start: int
    end: int


def timed_words(
    pieces: Sequence[str],
    log_probs: Sequence[float],
    weights: Float[np.ndarray, "heads steps positions"],
) -> list[TimedWord]:
    """Times the words that `pieces` spell.

    `weights` has the step that wrote each piece, and one more on each side, which take up the
    silence before and after the words. Its positions are only those that have sound.
    """
    starts = token_starts(weights)[1:]
    words = []
    for span in _words(pieces):
        # Punctuation takes up the pause beside a word, so it counts for nothing.
        spoken = [index for index in span if _is_spoken(pieces[index])] or span
        probability = math.exp(math.fsum(log_probs[index] for index in spoken))
        text = "".join(pieces[index] for index in span).strip()
        start, end = int(starts[spoken[0]]), int(starts[spoken[-1] + 1])
        words.append(TimedWord(text, probability, start, end))
    return words


def _is_spoken(piece: str) -> bool:
    """An empty piece holds the first bytes of a character."""
    return not piece or bool(_HAS_LETTER.search(piece))


def _words(pieces: Sequence[str]) -> list[list[int]]:
    """Groups the pieces. In scripts that have no spaces, each whole piece is a word."""
    groups: list[list[int]] = []
    pending: list[int] = []
    text = ""
    for index, piece in enumerate(pieces):
        pending.append(index)
        if not piece.strip() and index + 1 < len(pieces):
            continue
        piece = "".join(pieces[each] for each in pending)
        is_apart = piece[:1].isspace() or UNSPACED.match(piece) or UNSPACED.match(text[-1:])
        is_closing = not _HAS_LETTER.search(piece) and not _OPENING.fullmatch(piece)
        begins = is_apart and not is_closing and not _STARTS_WITH_MARK.match(piece)
        if not groups or (begins and not _OPENING.fullmatch(text)):
            groups.append([])
            text = ""
        groups[-1] += pending
        text, pending = text + piece, []
    return groups


def token_starts(weights: Float[np.ndarray, "heads steps positions"]) -> Int[np.ndarray, " steps"]:
    """Finds the position at which each step's attention takes over from the last one's."""
    tiny = np.finfo(np.float32).tiny
    weights = weights / (weights.sum(axis=-1, keepdims=True) + tiny)
    scores = (weights - weights.mean(axis=1, keepdims=True)) / (weights.std(axis=1)[:, None] + tiny)
    return warp(-_running_median(scores).mean(axis=0))


def _running_median(scores: np.ndarray) -> np.ndarray:
    """Sorts shifted copies halfway, element by element, many times faster than `np.median`."""
    half, length = _MEDIAN_WIDTH // 2, scores.shape[-1]
    padded = np.pad(scores, ((0, 0), (0, 0), (half, half)), mode="reflect")
    copies = [padded[..., shift : shift + length] for shift in range(_MEDIAN_WIDTH)]
    for unsorted in range(_MEDIAN_WIDTH - 1, half - 1, -1):
        for at in range(unsorted):
            pair = copies[at : at + 2]
            copies[at : at + 2] = np.minimum(*pair), np.maximum(*pair)
    return copies[half]


def warp(costs: Float[np.ndarray, "rows columns"]) -> Int[np.ndarray, " rows"]:
    """Returns the column at which the cheapest path from corner to corner enters each row.

    This is dynamic time warping: a path moves right, down or both. A path that enters a row at
    column k pays for columns k to j, so a running minimum gives the whole row at once.
    """
    rows, columns = costs.shape
    sums = np.cumsum(costs, axis=1, dtype=np.float64)
    totals, entering = np.empty((rows, columns)), np.empty((rows, columns))
    totals[0] = sums[0]
    for row in range(1, rows):
        above = totals[row - 1]
        entering[row] = np.minimum(above, np.r_[np.inf, above[:-1]]) - sums[row] + costs[row]
        totals[row] = sums[row] + np.minimum.accumulate(entering[row])
    entries, last = np.zeros(rows, np.int64), columns - 1
    for row in range(rows - 1, 0, -1):
        entries[row] = last = int(entering[row, : last + 1].argmin())
        last -= last > 0 and bool(totals[row - 1, last - 1] < totals[row - 1, last])
    return entries
