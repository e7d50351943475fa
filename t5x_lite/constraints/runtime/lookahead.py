"""Finds the text that a grammar fixes next, by trying bytes on a matcher and taking them back."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from t5x_lite.constraints.base import Stretch
from t5x_lite.constraints.spelling import LeadIn, Spelling

if TYPE_CHECKING:
    from llguidance import LLMatcher

# The symbols are the 256 bytes and these two. A set of them is an integer, with a bit for each.
END = 256
REFERENCE = 257

_SPACE = ord(" ")
_LONGEST_STRETCH = 48


def _set_of(symbols: Iterable[int]) -> int:
    return sum(1 << symbol for symbol in symbols)


_BYTES = _set_of(range(256))
_SYMBOLS = _set_of(range(REFERENCE + 1))

# Kinds of byte, each with the most that count as alternatives. More are a character class.
_KINDS = (
    (_set_of(string.digits.encode()), 5),
    (_set_of(string.ascii_lowercase.encode()), 13),
    (_set_of(string.ascii_uppercase.encode()), 13),
    (_set_of(string.punctuation.encode()), 13),
    (_set_of([_SPACE]), 1),
    (_set_of(range(_SPACE)), 2),
    (_set_of(range(0x7F, 0x100)), 13),
)


class Lookahead:
    """A second matcher for a grammar, over single bytes, so that its masks are cheap.

    It follows the bytes that the grammar forces, and each of a few alternatives, as in
    `name|city`. It stops at a character class, at a second choice, and between two bytes that no
    token joins, since what lies beyond those cannot change the next token.
    """

    def __init__(
        self, matcher: LLMatcher, tokenise: Callable[[bytes], list[int]], spelling: Spelling
    ) -> None:
        self._matcher, self._tokenise, self._spelling = matcher, tokenise, spelling

    def advance(self, text: bytes) -> None:
        if text:
            self._matcher.consume_tokens(self._tokenise(text))

    def copy(self) -> Lookahead:
        return Lookahead(self._matcher.deep_copy(), self._tokenise, self._spelling)

    def stretches(self, lead_in: LeadIn) -> list[Stretch] | None:
        """Lists the ways the text can go on. Returns None if a token reference may come next."""
        following = self._following(lead_in)
        if following >> REFERENCE:
            return None
        found: list[Stretch] = []
        self._explore(b"", lead_in, following, found, may_fork=True)
        return None if self._matcher.is_error() else found

    def _following(self, lead_in: LeadIn) -> int:
        if lead_in.pending:
            return 1 << lead_in.pending[0]
        symbols = int.from_bytes(self._matcher.compute_bitmask(), "little") & _SYMBOLS
        return symbols | lead_in.may_skip_space << _SPACE

    def _explore(
        self, text: bytes, lead_in: LeadIn, following: int, found: list[Stretch], *, may_fork: bool
    ) -> None:
        forks = following.bit_count() > 1
        if (forks and not may_fork) or len(text) == _LONGEST_STRETCH:
            found.append(Stretch(text, following & _BYTES))
            return
        alternatives, free = _sorted_out(following & _BYTES)
        may_stop = following > _BYTES
        for byte in alternatives:
            if self._is_edge(text, byte):
                may_stop |= self._spelling.starts_token(byte)
                continue
            rest, read = lead_in, bytes([byte])
            longer = text + read
            if lead_in:
                rest, read = lead_in.read(read) or (lead_in, b"")
            if read:
                self._matcher.consume_token(byte)
            # An optional space does not count as the choice: the word after it has the same token.
            fork_left = may_fork and (not forks or (not text and byte == _SPACE))
            self._explore(longer, rest, self._following(rest), found, may_fork=fork_left)
            if read:
                self._matcher.rollback(1)
        if free or (text and may_stop):
            found.append(Stretch(text, free))

    def _is_edge(self, text: bytes, byte: int) -> bool:
        """Whether the tokens of `text` are the same with `byte` after it as alone.

        A tokeniser reads whole characters, and may split white space by what comes after it.
        """
        if not text or 0x80 <= byte < 0xC0 or (text[-1:].isspace() and text != b" "):
            return False
        return not self._spelling.joins(text[-1], byte)


@functools.lru_cache(maxsize=1024)
def _sorted_out(following: int) -> tuple[tuple[int, ...], int]:
    """Splits the next bytes into a few alternatives, and a set of character-class bytes."""
    free = sum(following & kind for kind, most in _KINDS if (following & kind).bit_count() > most)
    return tuple(byte for byte in range(256) if (following ^ free) >> byte & 1), free
