"""The vocabulary of a model with random weights."""

import dataclasses
import functools
from collections.abc import Hashable

from t5x_lite.vocabulary import Vocabulary


class NumberVocabulary(Vocabulary):
    """Writes each id as its number. `Predictor` bans ids that have no text, and no peer does."""

    adds_leading_space = True

    def __init__(self, size: int, start: int, end: int, padding: int) -> None:
        self.vocab_size = size
        # T5's ids are the default, also in a baseline that knows no others.
        if (start, end, padding) != (self.pad_id, self.eos_id, self.pad_id):
            self.special_tokens = dataclasses.replace(
                self.special_tokens, start=start, end=end, padding=padding, unknown=3
            )

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        empty = (self.pad_id, self.eos_id)
        return tuple(b"" if n in empty else b" %d" % n for n in range(self.vocab_size))

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset([self.pad_id, self.eos_id, self.unk_id])

    def _encode(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def _content(self) -> Hashable:
        return self.vocab_size, self.eos_id, self.pad_id
