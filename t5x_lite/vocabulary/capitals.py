"""Finds the small letters whose capitals a vocabulary lacks, as T5's has `ö` and no `Ö`.

A model writes such a capital as a lone space and the unknown id. Where that id is banned, the
search puts a small letter in its place, and the text gets the capital that fits the word.
"""

import collections
import dataclasses
import functools
import unicodedata
from collections.abc import Sequence

from t5x_lite.vocabulary.base import Vocabulary
from t5x_lite.vocabulary.words import WORD

STAND_IN_LOG_PROB = -5.0
"""A small letter that the model finds less likely than this stands for a capital."""


@dataclasses.dataclass(frozen=True)
class MissingCapitals:
    """What one vocabulary lacks.

    Attributes:
        space: The id of the lone space.
        stand_ins: The ids of the small letters that the search may use.
        letters: Every small letter whose capital is missing.
        token_bytes: The vocabulary's, and then the capital of each of `letters`.
        pieces: The vocabulary's pieces that are not ASCII, each followed by a line break.
    """

    space: int
    stand_ins: tuple[int, ...]
    letters: str
    token_bytes: Sequence[bytes]
    pieces: str

    def is_stand_in(self, before: int, token: int, log_prob: float) -> bool:
        return before == self.space and token in self.stand_ins and log_prob < STAND_IN_LOG_PROB

    def capital(self, stand_in: int, after: int) -> int:
        """Chooses the capital before the token `after`, and returns its index in `token_bytes`.

        The model's own guess gives way if the vocabulary knows the word with another letter: it
        has "änder" and no "önder".
        """
        own = self.token_bytes[stand_in].decode()
        text = b"".join(self.token_bytes[after : after + 1]).decode(errors="ignore")
        rest = match[0] if (match := WORD.match(text)) else ""
        script = unicodedata.name(own).split()[0]
        rivals = (each for each in self.letters if unicodedata.name(each).startswith(script))
        best = max(rivals, key=lambda each: self._evidence(each, rest) + 1.5 * (each == own))
        return len(self.token_bytes) - len(self.letters) + self.letters.index(best)

    def _evidence(self, letter: str, rest: str) -> int:
        """How many more of the word's letters some piece has, and a bonus if it is the word.

        For a letter that seldom begins a word, only the start of a word counts.
        """
        is_usual = letter.encode() in map(self.token_bytes.__getitem__, self.stand_ins)
        start = letter if is_usual else f" {letter}"
        known = sum(start + rest[: n + 1] in self.pieces for n in range(len(rest)))
        return known + 2 * (f" {letter}{rest}\n" in self.pieces)


@functools.lru_cache(maxsize=16)
def missing_capitals(vocabulary: Vocabulary) -> MissingCapitals | None:
    pieces = vocabulary.token_bytes
    texts = {n: each.decode(errors="ignore") for n, each in enumerate(pieces) if not each.isascii()}
    letters = {
        token: text
        for token, text in texts.items()
        if len(text.upper()) == len(text) == 1 and text.islower()
        if vocabulary.unk_id in vocabulary.encode(text.upper())
    }
    # A letter that begins hardly any word would be a poor guess.
    words = (text[1:] for text in texts.values() if text.startswith(" ") and len(text) > 2)
    beginnings = collections.Counter(word[0] for word in words if word.isalpha())
    stand_ins = tuple(token for token, letter in letters.items() if beginnings[letter] > 1)
    if not stand_ins or b" " not in pieces:
        return None
    return MissingCapitals(
        space=pieces.index(b" "),
        stand_ins=stand_ins,
        letters="".join(letters.values()),
        token_bytes=[*pieces, *(letter.upper().encode() for letter in letters.values())],
        pieces="".join(f"{text}\n" for text in texts.values()),
    )


class Capitaliser:
    """Turns one output's stand-ins into capitals. Each is held back until the next token."""

    def __init__(self, capitals: MissingCapitals, before: int) -> None:
        self._capitals, self._before, self._is_held = capitals, before, False

    def add(self, tokens: Sequence[int], log_probs: Sequence[float], *, final: bool) -> list[int]:
        """Returns indices of `MissingCapitals.token_bytes`."""
        shown = []
        for token, log_prob in zip(tokens, log_probs, strict=True):
            if self._is_held:
                shown.append(self._capitals.capital(self._before, token))
            self._is_held = self._capitals.is_stand_in(self._before, token, log_prob)
            self._before = token
            shown += [] if self._is_held else [token]
        if final and self._is_held:
            shown.append(self._capitals.capital(self._before, self._capitals.space))
        return shown
