"""Finds the token sequences that spell a text in a vocabulary."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.vocabulary import Vocabulary


class Spelling:
    """An index of the tokens that are ordinary text.

    Attributes:
        texts: The bytes of each id; empty for a special one.
        id_of: The id of each of those that is not empty.
        alphabet: The characters that are a token on their own.
        characters: Those, and the ones that only longer tokens have, as `<` in an added `" <"`.
        writes_any: Whether there are byte tokens for everything beyond ASCII.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        special = vocabulary.special_ids
        self.vocabulary = vocabulary
        self.texts = [b"" if n in special else t for n, t in enumerate(vocabulary.token_bytes)]
        self.id_of = {text: token for token, text in enumerate(self.texts) if text}
        self.longest = max(map(len, self.texts))
        decoded = (text.decode(errors="replace") for text in self.id_of if len(text) <= 4)
        self.alphabet = frozenset(c for c in decoded if len(c) == 1 and c.encode() in self.id_of)
        self.characters = frozenset(b"\xff".join(self.id_of).decode(errors="ignore"))
        self.writes_any = all(bytes([byte]) in self.id_of for byte in range(0x80, 0xF5))
        self._first_bytes = {text[0] for text in self.id_of}
        self._tokens_with = functools.cache(lambda part: [t for t in self.id_of if part in t])

    def missing(self, text: str) -> list[str]:
        """Returns the characters of `text` that no token can write in their context."""
        return list(
            dict.fromkeys(c for at, c in self._needing_more(text) if not self._fits(text, at))
        )

    def can_spell(self, text: str) -> bool:
        """Whether some tokens join to exactly `text`."""
        return not any(self._needing_more(text)) or self.fewest_tokens(text.encode()) is not None

    def require(self, text: str, subject: str) -> None:
        """Refuses a text that no tokens join to. `subject` names it in the error."""
        if not self.can_spell(text):
            absent = self.missing(text) or [c for _, c in self._needing_more(text)]
            raise missing_character(subject, absent[0])

    def joins(self, first: int, second: int) -> bool:
        """Whether some token has the byte `second` right after the byte `first`."""
        return (first, second) in self._pairs

    def starts_token(self, byte: int) -> bool:
        """Whether some token starts with `byte`."""
        return byte in self._first_bytes

    def prefixes_of(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Yields each token that `text` starts with, and its length, longest first."""
        for length in range(min(len(text), self.longest), 0, -1):
            if text[:length] in self.id_of:
                yield self.id_of[text[:length]], length

    def starting_with(self, text: bytes) -> list[int]:
        """The tokens that start with `text`, or are it."""
        texts, tokens = self._sorted
        # UTF-8 never has the byte 0xff, so this bound is past every continuation.
        return tokens[bisect.bisect_left(texts, text) : bisect.bisect_left(texts, text + b"\xff")]

    def spell(self, text: str) -> list[int] | None:
        """Tokens that join to exactly `text`, or None if there are none.

        They are the tokeniser's own, but for the parts that it would rewrite, such as a double
        space. Those take the fewest tokens.
        """
        target = text.encode()
        if (tokens := self.own_tokens(target)) is not None:
            return tokens
        cuts = (n for n, pair in enumerate(itertools.pairwise(target), 1) if not self.joins(*pair))
        tokens = []
        for start, end in itertools.pairwise([0, *cuts, len(target)]):
            part = self.own_tokens(target[start:end]) or self.fewest_tokens(target[start:end])
            if part is None:
                return None
            tokens += part
        return tokens

    def own_tokens(self, text: bytes, begun: bytes = b"") -> list[int] | None:
        """The tokeniser's tokens for `text`, or None if they do not join to exactly that.

        `begun` is the start of the first character, if an earlier token wrote some of its bytes.
        """
        try:
            whole = (begun + text).decode()
        except UnicodeDecodeError:
            return None
        for tokens in self.vocabulary.encodings_inside(whole):
            at, end = len(tokens), len(text)
            while at and (piece := self.texts[tokens[at - 1]]) and text.endswith(piece, 0, end):
                at, end = at - 1, end - len(piece)
            if end == 0:
                return tokens[at:]
        return None

    def fewest_tokens(self, text: bytes) -> list[int] | None:
        """The shortest list of tokens that join to `text`, or None if there is none."""
        best = {len(text): (0, -1)}  # For each position: how many tokens it takes, and the first.
        for at in reversed(range(len(text))):
            options = self.prefixes_of(text[at : at + self.longest])
            ways = [(best[at + size][0] + 1, token) for token, size in options if at + size in best]
            if ways:
                best[at] = min(ways, key=lambda way: way[0])
        if 0 not in best:
            return None
        tokens, at = [], 0
        while at < len(text):
            tokens.append(best[at][1])
            at += len(self.texts[tokens[-1]])
        return tokens

    @functools.cached_property
    def packed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All tokens' bytes in one array, with each token's offset and length."""
        lengths = np.array([len(text) for text in self.texts])
        return np.frombuffer(b"".join(self.texts), np.uint8), np.cumsum(lengths) - lengths, lengths

    def _needing_more(self, text: str) -> Iterator[tuple[int, str]]:
        """Each character that cannot be written on its own, and its position."""
        absent = {c for c in set(text) - self.alphabet if c.isascii() or not self.writes_any}
        return ((at, c) for at, c in enumerate(text if absent else "") if c in absent)

    def _fits(self, text: str, at: int) -> bool:
        """Whether a token has the character at `at`, and agrees with the text on both sides."""
        if text[at] not in self.characters:
            return False
        before = text[max(at - self.longest, 0) : at].encode()
        character, rest = text[at].encode(), text[at : at + self.longest].encode()
        return any(
            token.startswith(character, n)
            and (before.endswith(token[:n]) or token.endswith(before, 0, n))
            and (rest.startswith(token[n:]) or token.startswith(rest, n))
            for token in self._tokens_with(character)
            for n in range(len(token))
        )

    @functools.cached_property
    def _pairs(self) -> frozenset[tuple[int, int]]:
        return frozenset(pair for text in self.id_of for pair in itertools.pairwise(text))

    @functools.cached_property
    def _sorted(self) -> tuple[list[bytes], list[int]]:
        tokens = sorted((n for n, t in enumerate(self.texts) if t), key=self.texts.__getitem__)
        return [self.texts[token] for token in tokens], tokens


@functools.lru_cache(maxsize=8)
def spelling_of(vocabulary: Vocabulary) -> Spelling:
    return Spelling(vocabulary)


@dataclasses.dataclass(frozen=True)
class LeadIn:
    """What the new tokens must spell before the constrained text begins.

    That is `pending`, the end of the prompt that healing removed, and then perhaps one space.
    """

    pending: bytes = b""
    may_skip_space: bool = False

    def __bool__(self) -> bool:
        return bool(self.pending) or self.may_skip_space

    @property
    def may_end(self) -> bool:
        """Whether EOS may come now. A prompt's trailing space needs no token before it."""
        return self.pending in (b"", b" ")

    def read(self, text: bytes) -> "tuple[LeadIn, bytes] | None":
        """Consumes `text`. Returns the rest of the lead-in and of `text`, or None on a mismatch."""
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
