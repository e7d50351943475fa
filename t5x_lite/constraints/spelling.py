"""The ways in which a vocabulary's tokens can spell a text."""

import bisect
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.vocabulary import Vocabulary


class Spelling:
    """An index of the tokens that are ordinary text.

    Attributes:
        texts: The bytes of each id; empty for a special one.
        alphabet: The characters that are a token on their own.
        writes_any: Whether there are byte tokens for everything beyond ASCII.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        special = vocabulary.special_ids
        self.vocabulary = vocabulary
        self.texts = [b"" if n in special else t for n, t in enumerate(vocabulary.token_bytes)]
        self._id_of = {text: token for token, text in enumerate(self.texts) if text}
        self.longest = max(map(len, self.texts))
        decoded = (text.decode(errors="replace") for text in self._id_of if len(text) <= 4)
        self.alphabet = frozenset(c for c in decoded if len(c) == 1 and c.encode() in self._id_of)
        self.writes_any = all(bytes([byte]) in self._id_of for byte in range(0x80, 0xF5))

    def missing(self, text: str) -> list[str]:
        """The characters of `text` that cannot be written, in order of appearance."""
        absent = (c for c in dict.fromkeys(text) if c not in self.alphabet)
        return [c for c in absent if c.isascii() or not self.writes_any]

    def require(self, text: str, subject: str) -> None:
        """Refuses a text that cannot be written. `subject` names it in the error."""
        for character in self.missing(text):
            raise missing_character(subject, character)

    def prefixes_of(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Each token that `text` starts with, and its length, longest first."""
        for length in range(min(len(text), self.longest), 0, -1):
            if text[:length] in self._id_of:
                yield self._id_of[text[:length]], length

    def starting_with(self, text: bytes) -> list[int]:
        """The tokens that start with `text`, or are it."""
        texts, tokens = self._sorted
        # UTF-8 never has the byte 0xff, so this bound is past every continuation.
        return tokens[bisect.bisect_left(texts, text) : bisect.bisect_left(texts, text + b"\xff")]

    def spell(self, text: str) -> list[int]:
        """Tokens that join to exactly `text`: the tokeniser's own if they do, else the fewest."""
        target = text.encode()
        unmarked = text.removeprefix(" ") if self.vocabulary.adds_leading_space else text
        tokens = self.vocabulary.encode(unmarked)
        pieces = [self.texts[token] for token in tokens]
        if all(pieces) and b"".join(pieces) == target:
            return tokens
        best: dict[int, list[int]] = {len(target): []}
        for at in reversed(range(len(target))):
            options = self.prefixes_of(target[at : at + self.longest])
            ways = [[token, *best[at + size]] for token, size in options if at + size in best]
            if ways:
                best[at] = min(ways, key=len)
        return best[0]

    @functools.cached_property
    def packed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All tokens' bytes in one array, with each token's offset and length."""
        lengths = np.array([len(text) for text in self.texts])
        return np.frombuffer(b"".join(self.texts), np.uint8), np.cumsum(lengths) - lengths, lengths

    @functools.cached_property
    def _sorted(self) -> tuple[list[bytes], list[int]]:
        tokens = sorted((n for n, t in enumerate(self.texts) if t), key=self.texts.__getitem__)
        return [self.texts[token] for token in tokens], tokens


@functools.lru_cache(maxsize=8)
def spelling_of(vocabulary: Vocabulary) -> Spelling:
    return Spelling(vocabulary)


@dataclasses.dataclass(frozen=True)
class LeadIn:
    """What the new tokens spell before the constrained text: `pending`, then perhaps a space."""

    pending: bytes = b""
    may_skip_space: bool = False

    def __bool__(self) -> bool:
        return bool(self.pending) or self.may_skip_space

    def read(self, text: bytes) -> "tuple[LeadIn, bytes] | None":
        """What is left of the lead-in and of `text`, or None if they disagree."""
        if self.pending.startswith(text):
            return LeadIn(self.pending[len(text) :], self.may_skip_space), b""
        if not text.startswith(self.pending):
            return None
        rest = text[len(self.pending) :]
        return LeadIn(), rest.removeprefix(b" ") if self.may_skip_space else rest


def missing_character(subject: str, character: str) -> ConstraintError:
    return ConstraintError(
        f"{subject} needs the character {character!r} (U+{ord(character):04X}), which the model's "
        "vocabulary cannot write. Leave it out, or use a model whose vocabulary has it."
    )


def require_text(text: object, subject: str, limit: int | None = None) -> None:
    """Refuses anything but valid Unicode text of at most `limit` characters."""
    if not isinstance(text, str):
        raise ConstraintError(f"{subject} must be a string, not {type(text).__name__}.")
    if limit is not None and len(text) > limit:
        raise ConstraintError(
            f"{subject} has {len(text):,} characters; the limit is {limit:,}. Simplify it, or "
            "use Choices for a long list of strings."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ConstraintError(
            f"{subject} has a lone surrogate at position {error.start}. Check its encoding."
        ) from None
