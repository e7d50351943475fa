"""Turns cross-attention weights into links between the words of an output and of its input."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from t5x_lite.text.translation.offsets import Spans, overlaps, word_spans

WEAKEST_LINK = 0.04
"""A word whose strongest link is weaker than this answers nothing."""
CLEAR_LINK = 0.15


class Side(NamedTuple):
    """An input or an output, with the characters of each of its tokens and words."""

    text: str
    tokens: Spans
    words: Spans

    @classmethod
    def of(cls, text: str, tokens: Spans) -> "Side":
        return cls(text, tokens, word_spans(text))

    def texts(self) -> list[str]:
        return [self.text[start:end] for start, end in self.words.tolist()]

    def is_punctuation(self) -> Bool[np.ndarray, " words"]:
        return np.array([not self.text[at].isalnum() for at in self.words[:, 0].tolist()], bool)


def attention_by_word(
    weights: Float[np.ndarray, "*heads output_tokens input_tokens"], source: Side, output: Side
) -> Float[np.ndarray, "*heads output_words input_words"]:
    """Averages over the tokens of an output word, and sums over those of an input word."""
    rows = overlaps(output.words, output.tokens).astype(np.float32)
    rows /= np.maximum(rows.sum(axis=1, keepdims=True), 1)
    return rows @ weights @ overlaps(source.tokens, source.words).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Alignment:
    source: Side
    output: Side
    weights: Float[np.ndarray, "output_tokens input_tokens"]
    """The mean of the alignment heads."""

    @functools.cached_property
    def strengths(self) -> Float[np.ndarray, "output_words input_words"]:
        """How strongly each output word answers each input word, from 0 to 1.

        Attention is multiplied by the output word's share of all that the input word gets. That
        discounts the words on which idle heads rest, such as a full stop.
        """
        attention = attention_by_word(self.weights, self.source, self.output)
        strengths = attention**2 / (attention.sum(axis=0) + 1e-6)
        strengths *= self.output.is_punctuation()[:, None] == self.source.is_punctuation()
        # A number or a marker that each side has once needs no guess.
        outputs, sources = self.output.texts(), self.source.texts()
        for row, word in enumerate(outputs):
            if word[-1].isdigit() and sources.count(word) == 1 == outputs.count(word):
                strengths[row] = strengths[:, sources.index(word)] = 0
                strengths[row, sources.index(word)] = 1
        return strengths

    @functools.cached_property
    def links(self) -> list[range]:
        """The input words that each output word answers: none, one, or a compound's several."""
        strengths = self.strengths
        if not strengths.size:
            return [range(0)] * len(strengths)
        owners = np.where(strengths.max(axis=0) >= WEAKEST_LINK, strengths.argmax(axis=0), -1)
        links = []
        for row, best in enumerate(strengths.argmax(axis=1).tolist()):
            first, last, least = best, best, strengths[row, best] / 5
            while first > 0 and owners[first - 1] == row and strengths[row, first - 1] > least:
                first -= 1
            while last + 1 < len(owners) and owners[last + 1] == row:
                if strengths[row, last + 1] <= least:
                    break
                last += 1
            is_linked = strengths[row, best] >= WEAKEST_LINK
            links.append(range(first, last + 1) if is_linked else range(0))
        return links

    def with_words_split(self, rows: Iterable[int]) -> "Alignment":
        """Returns the alignment in which each token of these output words counts as a word."""
        spans: list[tuple[int, int]] = []
        split, cuts = set(rows), np.unique(self.output.tokens)
        for row, (start, end) in enumerate(self.output.words.tolist()):
            inside = cuts[(start < cuts) & (cuts < end)].tolist() if row in split else []
            spans += zip([start, *inside], [*inside, end], strict=True)
        return dataclasses.replace(self, output=self.output._replace(words=np.array(spans)))
