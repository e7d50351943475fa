"""The texts of a constrained search's beams, so that each text keeps only its best spelling."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from t5x_lite.constraints.base import Cursor

Candidate = tuple[int, int, float]
"""A lane, its next token, and the score of the two together."""

Text = tuple[int, int]
"""A beam's text, by its length in bytes and its checksum."""


class _Beam(NamedTuple):
    text: Text
    parent: _Beam | None

    def passed(self, text: Text) -> bool:
        """Whether one of its tokens ended where `text` does, with that text."""
        beam = self
        while beam.parent and beam.text[0] > text[0]:
            beam = beam.parent
        return beam.text == text


class Texts:
    """What one request's beams spell, and the best score with which each text was reached.

    Spellings differ in their number of tokens, so a text can come again at a later step.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._pieces = cursor.start.vocabulary.token_bytes
        self._eos_id, self._merges = cursor.start.vocabulary.eos_id, not cursor.sees_tokens
        # A length of -1 says that a leading space is still to be dropped.
        self._first = _Beam((-cursor.start.drops_space, 1), None)
        self._beams: dict[int, _Beam] = {}
        self._scores: dict[Text, float] = {}
        self._dominated: set[int] = set()  # Their texts begin with one that is spelled better.

    def follow(self, step: int, parents: dict[int, int], tokens: list[int]) -> None:
        """Gives each live lane its parent's text, and its last token's."""
        if step == 0:
            self._beams, self._scores = dict.fromkeys(parents, self._first), {}
            self._dominated = set()
            return
        self._dominated = {lane for lane, parent in parents.items() if parent in self._dominated}
        self._beams = {
            lane: _Beam(self.after(parent, tokens[lane]), self._beams[parent])
            for lane, parent in parents.items()
        }

    def record(self, scores: list[float]) -> None:
        """Notes the lanes' scores, for later spellings of their texts to beat."""
        self._scores.update((beam.text, scores[lane]) for lane, beam in self._beams.items())

    def after(self, lane: int, token: int) -> Text:
        (length, checksum), piece = self._beams[lane].text, self._pieces[token]
        if length < 0:
            length, piece = 0, piece.removeprefix(b" ")
        return length + len(piece), zlib.crc32(piece, checksum)

    def choose(
        self, candidates: Iterable[Candidate], count: int, *, final: bool
    ) -> list[Candidate]:
        """Takes candidates, which come best first, until `count` are the best of their texts.

        A beam that went on from a worse spelling gets only a lane that no other text wants.
        Unless `final`, nothing is remembered.
        """
        chosen, spare, taken = [], [], set()
        dominated = self._dominated if final else set(self._dominated)
        for candidate in candidates:
            lane, token, score = candidate
            if token != self._eos_id and self._merges:
                text = self.after(lane, token)
                if text in taken or score <= self._scores.get(text, -math.inf):
                    continue
                taken.add(text)
                if lane in dominated:
                    spare.append(candidate)
                    continue
                if text in self._scores:
                    dominated.update(n for n, beam in self._beams.items() if beam.passed(text))
            chosen.append(candidate)
            if len(chosen) == count:
                break
        going_on = sum(token != self._eos_id for _, token, _ in chosen)
        return chosen + spare[: max(count // 2 - going_on, 0)]
