"""Recognises text that repeats itself as no speaker does, and cuts the repeats out."""

import zlib
from collections.abc import Sequence

import numpy as np

_MAX_COMPRESSION_RATIO = 2.4
# A run is a loop once it has this many repeats, and this many tokens.
_REPEATS, _TOKENS = 4, 24


def compression_ratio(text: str) -> float:
    data = text.encode()
    return len(data) / len(zlib.compress(data))


def is_looping(text: str, tokens: Sequence[int]) -> bool:
    """`tokens` has no timestamps. They show a short loop in a long text, which zlib would not."""
    return compression_ratio(text) > _MAX_COMPRESSION_RATIO or _first_loop(tokens) is not None


def before_repeats(text: str, tokens: Sequence[int]) -> int:
    """Counts the tokens up to the end of a loop's first turn. With no loop, that is all of them."""
    end = _first_loop(tokens)
    if end is None and compression_ratio(text) > _MAX_COMPRESSION_RATIO:
        end = _first_loop(tokens, repeats=2)
    return len(tokens) if end is None else end


def _first_loop(tokens: Sequence[int], repeats: int = _REPEATS) -> int | None:
    """Finds where the first turn of the earliest loop ends."""
    ids, ends = np.asarray(tokens), []
    for period in range(1, len(ids) // repeats + 1):
        needed = max(period * repeats, _TOKENS) - period
        matches = (ids[period:] == ids[:-period]).tobytes()
        if (start := matches.find(b"\1" * needed)) >= 0:
            ends.append(start + period)
    return min(ends, default=None)
