"""Gives the text that a grammar fixes the tokeniser's own tokens, which the model was trained on.

A `Stretch` is fixed text that comes next, perhaps followed by free text. Where a token ends, a
tokeniser splits the text before it as it would split that prefix alone. So the next token is
either the first token of some prefix of the stretch, or one that runs past the whole stretch into
the free text. Allowing exactly those keeps every text of the grammar reachable.
"""

from __future__ import annotations

import codecs
import copy
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from t5x_lite.constraints.base import Cursor, Start, Stretch
from t5x_lite.constraints.runtime.matcher import pack_mask
from t5x_lite.constraints.spelling import Spelling, spelling_of


class _Natural(NamedTuple):
    """The next tokens that the tokeniser itself could produce, and EOS.

    Attributes:
        own: Those that lie within the fixed text.
        is_closed: Whether those and EOS are all.
    """

    own: tuple[int, ...]
    mask: np.ndarray
    is_closed: bool


class NaturalCursor(Cursor):
    """Narrows a grammar's cursor to the tokeniser's own tokens, unless that would leave none.

    That happens when JSON has just room to close in the fewest tokens.
    """

    def __init__(self, grammar: Cursor, start: Start) -> None:
        self.start, self.sees_tokens, self._grammar = start, grammar.sees_tokens, grammar
        self._spelling = spelling_of(start.vocabulary)
        # The tokeniser starts a word with a space, and this one is not part of the text.
        begins_word = start.drops_space and start.prompt[-1:] in ("", " ")
        self._needs_space = begins_word and " " in self._spelling.alphabet
        self._begun = b""  # The bytes so far of a character that is not yet whole.
        self._natural = self._find_natural()
        self._mask: np.ndarray | None = None

    def allows(self, token: int) -> bool:
        if not self._grammar.allows(token):
            return False
        if (natural := self._natural) is None or _has(natural.mask, token):
            return True
        return not any(map(self._grammar.allows, natural.own)) and _has(self.mask(), token)

    def mask(self) -> np.ndarray:
        if self._mask is None:
            self._mask = self._compute_mask()
        return self._mask

    def advance(self, token: int) -> None:
        self._grammar.advance(token)
        self.forced_close, self._needs_space = self._grammar.forced_close, False
        text = self._begun + self._spelling.texts[token]
        self._begun = b"" if text.isascii() else _unfinished_character(text)
        self._natural, self._mask = self._find_natural(), None

    def copy(self) -> NaturalCursor:
        twin = copy.copy(self)
        twin._grammar = self._grammar.copy()
        return twin

    def _find_natural(self) -> _Natural | None:
        stretches = self._grammar.stretches()
        if stretches and self._needs_space:
            stretches = [each for each in stretches if each.text[:1] in (b"", b" ")]
        if not stretches:
            return None
        return _natural_tokens(self._spelling, self.start.vocab_size, self._begun, *stretches)

    def _compute_mask(self) -> np.ndarray:
        if (natural := self._natural) is None:
            return self._grammar.mask()
        if natural.is_closed:  # These few are quicker asked one by one.
            asked = (*natural.own, self.start.vocabulary.eos_id)
            if tokens := list(filter(self._grammar.allows, asked)):
                return pack_mask(tokens, len(natural.mask))
        allowed = self._grammar.mask()
        narrowed = allowed & natural.mask
        return narrowed if narrowed.any() else allowed


def _has(mask: np.ndarray, token: int) -> bool:
    return bool(mask.item(token // 32) >> token % 32 & 1)


def _unfinished_character(text: bytes) -> bytes:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(text)
    return decoder.getstate()[0]


@functools.lru_cache(maxsize=1024)
def _natural_tokens(
    spelling: Spelling, vocab_size: int, begun: bytes, *stretches: Stretch
) -> _Natural:
    own = {token for stretch in stretches for token in _first_tokens(spelling, begun, stretch)}
    tokens = [spelling.vocabulary.eos_id, *(token for token in own if token < vocab_size)]
    mask = pack_mask(tokens, -(-vocab_size // 32))
    for stretch in stretches:
        if stretch.free:
            mask |= _covering_mask(spelling, vocab_size, stretch)
    return _Natural(tuple(sorted(own)), mask, not any(stretch.free for stretch in stretches))


def _first_tokens(spelling: Spelling, begun: bytes, stretch: Stretch) -> set[int]:
    """Returns the first token of the stretch, and of each prefix that free text may merge into."""
    text, free = stretch
    ends = {n for n in range(1, len(text)) if free and _runs_on(spelling, text[n:], free)}
    found: set[int] = set()
    for end in range(len(text), 0, -1):
        if end < len(text) and end not in ends:
            continue
        start = text[:end]
        if not _unfinished_character(begun + start):
            tokens = spelling.own_tokens(start, begun) or spelling.fewest_tokens(start) or []
            found.update(tokens[:1])
            continue
        # The tokeniser takes only whole characters, so any token that fits may be the last.
        ends.update(n for n in range(1, end) if start[n:] in spelling.id_of)
        if start in spelling.id_of:
            found.add(spelling.id_of[start])
    return found


def _runs_on(spelling: Spelling, tail: bytes, free: int) -> bool:
    """Whether a token may start where `tail` does, when one of the `free` bytes comes after it."""
    if len(tail) == 1 and tail.isspace():  # BPE splits off the last of a run of white space.
        return True
    return next(_covering(spelling, tail, free), None) is not None


def _covering(spelling: Spelling, text: bytes, free: int) -> Iterator[int]:
    """The tokens that start with `text` and one of the `free` bytes."""
    for token in spelling.starting_with(text):
        piece = spelling.texts[token]
        if len(piece) > len(text) and free >> piece[len(text)] & 1:
            yield token


@functools.lru_cache(maxsize=256)
def _covering_mask(spelling: Spelling, vocab_size: int, stretch: Stretch) -> np.ndarray:
    tokens = [token for token in _covering(spelling, *stretch) if token < vocab_size]
    return pack_mask(tokens, -(-vocab_size // 32))
