"""`Span`: the answer is copied from a passage."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.base.options import named
from t5x_lite.constraints.base import Constraint, Cursor, Start
from t5x_lite.constraints.runtime.matcher import pack_mask
from t5x_lite.constraints.spelling import LeadIn, Spelling, require_text, spelling_of
from t5x_lite.vocabulary.words import WORD


@dataclasses.dataclass(frozen=True)
class Span(Constraint):
    """The output is a stretch of `text`, from a word's start to a word's end.

    A punctuation mark counts as a word. Time and memory are linear in the text's length.
    """

    text: str

    def __post_init__(self) -> None:
        require_text(self.text, "The text of a Span")
        if not self.text.strip():
            raise ConstraintError("A Span needs a text that has a word.")

    def find(self, stretch: str) -> tuple[int, int] | None:
        """Returns the offsets of the first place where the text has `stretch` as whole words.

        A stretch that was cut off need only start at a word.
        """
        words = [match.span() for match in WORD.finditer(self.text)]
        starts = [start for start, _ in words if stretch and self.text.startswith(stretch, start)]
        ends = {end for _, end in words}
        start = min(starts, key=lambda start: start + len(stretch) not in ends, default=None)
        return None if start is None else (start, start + len(stretch))

    def start(self, start: Start) -> Cursor:
        return _SpanCursor(_passage(self.text, spelling_of(start.vocabulary)), start)


class _Passage:
    """Offsets are in bytes. One is `viable` if tokens lead from it to the end of a word."""

    def __init__(self, text: str, spelling: Spelling) -> None:
        self.data, self._spelling = text.encode(), spelling
        offsets = np.cumsum([0, *(len(character.encode()) for character in text)])
        words = offsets[np.array([match.span() for match in WORD.finditer(text)])]
        self.starts, self.ends = words[:, 0].tolist(), set(words[:, 1].tolist())
        self.viable = set(self.ends)
        for at in reversed(range(len(self.data))):
            if any(True for _ in self.tokens_at(at)):
                self.viable.add(at)

    def tokens_at(self, at: int, before: bytes = b"") -> Iterator[int]:
        """The tokens that spell the start of `before`, or all of it and text from `at` on."""
        text = before + self.data[at : at + self._spelling.longest]
        for token, length in self._spelling.prefixes_of(text):
            if at + max(length - len(before), 0) in self.viable:
                yield token


_passage = functools.lru_cache(maxsize=16)(_Passage)


class _SpanCursor(Cursor):
    """Holds every place in the passage at which the text so far ends."""

    def __init__(self, passage: _Passage, start: Start) -> None:
        self.start, self._passage = start, passage
        spelling = spelling_of(start.vocabulary)
        spelling.require(start.pending, "Healing the prompt")
        self._texts = spelling.texts
        typed = start.prompt.encode() if start.constrain_prompt else b""
        self._places, self._is_empty = passage.starts, not typed
        self._places = self._after(typed)
        if not self._places:
            raise ConstraintError(
                "No span starts with the prompt. Correct it, or turn off "
                f"{named('constrain_prompt')}."
                if typed
                else "The model's vocabulary cannot write any word of the Span's text."
            )
        follows_word = bool(start.prompt[-1:].strip()) and not typed
        self._lead_in = LeadIn(start.pending.encode(), start.drops_space or follows_word)

    def allows(self, token: int) -> bool:
        if token == self.start.vocabulary.eos_id:
            at_end = not self._is_empty and not self._passage.ends.isdisjoint(self._places)
            return at_end and self._lead_in.may_end
        text = self._texts[token] if token < len(self._texts) else b""
        read = self._lead_in.read(text) if text else None
        return read is not None and bool(self._after(read[1]))

    def mask(self) -> np.ndarray:
        pending, eos_id = self._lead_in.pending, self.start.vocabulary.eos_id
        leads = [pending, pending + b" "] if self._lead_in.may_skip_space else [pending]
        tokens = {
            token
            for lead in leads
            for at in self._places
            # A space here would be taken for the one that is skipped.
            if lead == leads[-1] or pending or self._passage.data[at : at + 1] != b" "
            for token in self._passage.tokens_at(at, lead)
        }
        return pack_mask(
            [*tokens, *[eos_id] * self.allows(eos_id)], -(-self.start.vocab_size // 32)
        )

    def advance(self, token: int) -> None:
        if token != self.start.vocabulary.eos_id:
            self._lead_in, text = self._lead_in.read(self._texts[token]) or (LeadIn(), b"\xff")
            self._places, self._is_empty = self._after(text), self._is_empty and not text

    def copy(self) -> _SpanCursor:
        return copy.copy(self)

    def _after(self, text: bytes) -> list[int]:
        data, viable, size = self._passage.data, self._passage.viable, len(text)
        return [
            at + size for at in self._places if data.startswith(text, at) and at + size in viable
        ]
