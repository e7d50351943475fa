"""Keeps track of character offsets through tokenising and through edits."""

import bisect
import dataclasses
import difflib
import itertools
from collections.abc import Sequence

import anyascii
import numpy as np
from jaxtyping import Bool, Int

from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.detokeniser import Detokeniser
from t5x_lite.vocabulary.stand_ins import Edit, edited
from t5x_lite.vocabulary.words import WORD

Spans = Int[np.ndarray, "count 2"]
"""The start and the end of each stretch of a text."""


def word_spans(text: str) -> Spans:
    return np.array([match.span() for match in WORD.finditer(text)], int).reshape(-1, 2)


def overlaps(first: Spans, second: Spans) -> Bool[np.ndarray, "first second"]:
    return (first[:, :1] < second[:, 1]) & (second[:, 0] < first[:, 1:])


def token_spans(text: str, ids: Sequence[int], vocabulary: Vocabulary) -> Spans:
    """Finds the characters of `text` that each id stands for. An id with no text gets (0, 0).

    The ids need not spell the text exactly: tokenisers normalise it, and lack some characters.
    A token that is only a space, or part of a character, belongs to the next character.
    """
    table = vocabulary.token_bytes
    pieces = Detokeniser(table).add(ids, final=True)
    places = _character_places("".join(pieces), text)
    spans = np.zeros((len(ids), 2), int)
    if len(places):
        sizes = np.array([len("".join(piece.split())) for piece in pieces])
        first = np.minimum(np.cumsum(sizes) - sizes, len(places) - 1)
        last = np.minimum(first + np.maximum(sizes, 1), len(places)) - 1
        spans[:, 0], spans[:, 1] = places[first, 0], places[last, 1]
    spans[[token >= len(table) or not table[token] for token in ids]] = 0
    return spans


def _character_places(spelled: str, text: str) -> Spans:
    """For each character of `spelled` other than white space, its stretch of `text`."""
    positions = np.array([at for at, each in enumerate(text) if not each.isspace()], int)
    if "".join(spelled.split()) == "".join(text.split()):
        return np.stack([positions, positions + 1], axis=1)
    words, others = WORD.findall(spelled), WORD.findall(text)
    places: list[tuple[int, int]] = []
    used = 0
    matcher = difflib.SequenceMatcher(None, _folded(words), _folded(others), autojunk=False)
    for _, start, end, other_start, other_end in matcher.get_opcodes():
        blocks = list(zip(words[start:end], others[other_start:other_end], strict=False))
        if end - start != other_end - other_start:
            blocks = [("".join(words[start:end]), "".join(others[other_start:other_end]))]
        for block, other in blocks:
            # The characters share what stands in their place evenly.
            for at in range(len(block)):
                first, last = at * len(other) // len(block), -(-(at + 1) * len(other) // len(block))
                found = positions[used + first : used + last]
                places.append((found[0], found[-1] + 1) if other else (0, 0))
            used += len(other)
    return np.array(places, int).reshape(-1, 2)


def _folded(words: Sequence[str]) -> list[str]:
    """Removes what tokenisers and stand-ins change: letter case, accents and ligatures."""
    return [word.lower() if word.isascii() else anyascii.anyascii(word).lower() for word in words]


@dataclasses.dataclass(frozen=True)
class TracedText:
    """An edited text that knows where in the original each of its characters came from."""

    text: str
    origins: Spans

    @classmethod
    def of(cls, text: str) -> "TracedText":
        return cls(text, np.arange(len(text))[:, None] + np.arange(2))

    def edited(self, edits: Sequence[Edit]) -> "TracedText":
        """Each edit replaces at least one character, and its text comes from all of those."""
        parts, position = [], 0
        for start, end, new in edits:
            whole = self.origins[start, 0], self.origins[end - 1, 1]
            parts += [self.origins[position:start], np.tile(whole, (len(new), 1))]
            position = end
        origins = np.concatenate([*parts, self.origins[position:]])
        return TracedText(edited(self.text, edits), origins)

    def origins_of(self, spans: Spans) -> Spans:
        return np.stack([self.origins[spans[:, 0], 0], self.origins[spans[:, 1] - 1, 1]], axis=1)


def edited_pieces(pieces: Sequence[str], edits: Sequence[Edit]) -> list[str]:
    """Edits the text that the pieces join to. New text goes to the piece in which it starts."""
    text, result = "".join(pieces), [""] * len(pieces)
    ends = list(itertools.accumulate(map(len, pieces)))
    last = bisect.bisect_left(ends, len(text))
    position = 0
    for start, end, new in [*edits, Edit(len(text), len(text), "")]:
        while position < start:
            index = bisect.bisect_right(ends, position)
            result[index] += text[position : min(start, ends[index])]
            position = min(start, ends[index])
        result[min(bisect.bisect_right(ends, start), last)] += new
        position = end
    return result
