"""Finds the small letters whose capitals a vocabulary lacks, as T5's has `ö` and no `Ö`.

A model writes such a capital as a lone space and the unknown id. Where that id is banned, the
search offers the small letter in its place, and the text shows it as the capital.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from t5x_lite.vocabulary.base import Vocabulary

STAND_IN_LOG_PROB = -5.0
"""A small letter that the model finds less likely than this stands for its capital."""


class MissingCapitals(NamedTuple):
    space: int
    """The id of the lone space."""
    letters: tuple[int, ...]
    """The ids of the small letters."""
    token_bytes: Sequence[bytes]
    """The vocabulary's, and then the capital of each of `letters`."""

    def shown(self, before: int, tokens: Sequence[int], log_probs: Sequence[float]) -> list[int]:
        """Returns the tokens after `before` as indices of `token_bytes`, with their capitals."""
        first, shown = len(self.token_bytes) - len(self.letters), list(tokens)
        for at, (last, token) in enumerate(itertools.pairwise([before, *tokens])):
            if last == self.space and token in self.letters and log_probs[at] < STAND_IN_LOG_PROB:
                shown[at] = first + self.letters.index(token)
        return shown


@functools.lru_cache(maxsize=16)
def missing_capitals(vocabulary: Vocabulary) -> MissingCapitals | None:
    pieces = vocabulary.token_bytes
    texts = {n: each.decode(errors="ignore") for n, each in enumerate(pieces) if not each.isascii()}
    words = (text[1:] for text in texts.values() if text.startswith(" ") and len(text) > 2)
    # A letter that begins hardly any word would only lead the model astray.
    beginnings = collections.Counter(word[0] for word in words if word.isalpha())
    letters = {
        token: text.upper().encode()
        for token, text in texts.items()
        if beginnings[text] > 1 and text.islower() and len(text.upper()) == 1
        if vocabulary.unk_id in vocabulary.encode(text.upper())
    }
    if not letters or b" " not in pieces:
        return None
    return MissingCapitals(pieces.index(b" "), tuple(letters), [*pieces, *letters.values()])
