"""Recognises text that repeats itself as no speaker does, and cuts the repeats out."""

import zlib
from collections.abc import Sequence

import numpy as np

_MAX_COMPRESSION_RATIO = 2.4
# A run is a loop once it has this many repeats, and this many tokens.
_REPEATS, _TOKENS = 4, 24


def compression_ratio(text: str) -> float:
    """Gives each character one byte, as UTF-8's lead bytes make some scripts look repetitive."""
    numbers = {character: number % 256 for number, character in enumerate(dict.fromkeys(text))}
    data = bytes(numbers[character] for character in text)
    return len(data) / len(zlib.compress(data))


def is_looping(text: str, tokens: Sequence[int]) -> bool:
    """`tokens` has no timestamps. They show a short loop in a long text, which zlib would not."""
    return compression_ratio(text) > _MAX_COMPRESSION_RATIO or _first_loop(tokens) is not None


def kept(pieces: Sequence[str], tokens: Sequence[int], eos_id: int) -> list[int]:
    """Lists the indices of the tokens that are left when each loop keeps only its first turn.

    The ids from `eos_id` up are not text. Those that lie inside a loop go with it.
    """
    indices = list(range(len(tokens)))
    while True:
        text = [index for index in indices if tokens[index] < eos_id]
        ids, ratio = [tokens[i] for i in text], compression_ratio("".join(pieces[i] for i in text))
        loop = _first_loop(ids, 2 if ratio > _MAX_COMPRESSION_RATIO else _REPEATS)
        if loop is None:
            return indices
        start, period, end = loop
        if end < len(text):  # What follows goes on from a part of a turn.
            end -= (end - start) % period
        last_kept, last_cut = text[start + period - 1], text[end - 1]
        indices = [index for index in indices if not last_kept < index <= last_cut]


def _first_loop(tokens: Sequence[int], repeats: int = _REPEATS) -> tuple[int, int, int] | None:
    """Finds the start, the period and the end of the earliest loop."""
    ids, found = np.asarray(tokens), []
    for period in range(1, len(ids) // repeats + 1):
        needed = max(period * repeats, _TOKENS) - period
        matches = (ids[period:] == ids[:-period]).tobytes() + b"\0"
        if (start := matches.find(b"\1" * needed)) >= 0:
            found.append((start, period, matches.index(b"\0", start) + period))
    return min(found, default=None)
