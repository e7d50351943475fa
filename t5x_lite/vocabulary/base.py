"""The base class of all vocabularies."""

import abc
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from t5x_lite.base.errors import InputError
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.vocabulary.detokeniser import Detokeniser
from t5x_lite.vocabulary.languages import Framing, Languages

UNKNOWN_TEXT = "<unk>"
WORD_MARKER = "▁"
# In the order in which they get free ids: what JSON and SQL need comes first.
SPARE_CHARACTERS = "{}<\\^`~\t\n"
# Limits the length of the last word in scripts that have no spaces.
_MAX_WORD_TOKENS = 8
# A private-use character, which is in no word's token. Put before a text, it takes the space that
# the tokeniser adds.
_ANCHOR = "\ue000"


class Vocabulary(abc.ABC):
    """Converts text to ids and back. It is immutable, hashable, and compared by content."""

    special_tokens: SpecialTokens = SpecialTokens()
    adds_leading_space: bool = False
    """Whether a text's first token starts with a space that the text does not have."""
    vocab_size: int
    """The number of ids that the tokeniser has. A model's embedding may have a few more."""

    pad_id = property(lambda self: self.special_tokens.padding)
    eos_id = property(lambda self: self.special_tokens.end)
    unk_id = property(lambda self: self.special_tokens.unknown)

    @property
    @abc.abstractmethod
    def token_bytes(self) -> tuple[bytes, ...]:
        """The UTF-8 that each id adds to a text; empty for start, padding, EOS and languages."""

    @property
    @abc.abstractmethod
    def special_ids(self) -> frozenset[int]:
        """The ids that are not ordinary text: padding, EOS, unknown, sentinels and the like."""

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def _content(self) -> Hashable: ...

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no EOS."""
        if not isinstance(text, str):
            raise InputError(f"Only text can be tokenised, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"Character {error.start} of the text is a lone surrogate "
                f"({text[error.start]!a}), which is not valid Unicode. Check the text's encoding."
            ) from None
        return self._encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text up to the first EOS. An id that has no text reads as the unknown id."""
        table = self.token_bytes
        given = list(map(int, ids))
        # The start token may be the EOS, as in BART, or the unknown id, as in MADLAD.
        first = given[:1] == [self.special_tokens.start]
        before_eos = itertools.takewhile(self.eos_id.__ne__, given[first:])
        tokens = [token if 0 <= token < len(table) else self.unk_id for token in before_eos]
        detokeniser = Detokeniser(table, drops_space=self.adds_leading_space)
        return "".join(detokeniser.add(tokens, final=True))

    def unknown_in(self, text: object, ids: Sequence[int]) -> str:
        """The characters of a text that became the unknown id among its `ids`, each once."""
        if not isinstance(text, str) or self.unk_id not in ids:
            return ""
        return "".join(c for c in dict.fromkeys(text) if self.unk_id in self._encode(c))

    @property
    def source(self) -> "Vocabulary":
        """The vocabulary of inputs. It differs from this one, of outputs, only in OPUS-MT."""
        return self

    @property
    def plain(self) -> "Vocabulary":
        """This vocabulary without the special ids that the model's config overrides."""
        return self

    @property
    def languages(self) -> Languages:
        return Languages()

    def _around_input(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the ids that go before and after every input, without language codes."""
        return (), (self.eos_id,)

    def framing(
        self, source_language: str | None = None, target_language: str | None = None
    ) -> Framing:
        """Returns the ids around inputs and outputs. A language of None is the model's default."""
        special, plain = self.special_tokens, self.plain
        framing = Framing(*plain.source._around_input(), special.start, special.forced_first)
        languages = plain.source.languages
        framing = languages.with_source(framing, source_language)
        return languages.with_target(
            framing, target_language, plain.special_tokens, plain.source.encode
        )

    @functools.cached_property
    def word_gap(self) -> str:
        """The space that a word's first token brings in the middle of a text; none for bytes."""
        joined = (len(text) > 1 and text.startswith(b" ") for text in self.token_bytes)
        return " " if self.adds_leading_space or any(joined) else ""

    def drops_space_after(self, text: str) -> bool:
        """Whether a space at the start of the token after `text` only marks a word."""
        return self.adds_leading_space and (not text or text[-1].isspace())

    def first_bytes(self, token: int) -> bytes:
        """What a token adds when it is a text's first."""
        text = self.token_bytes[token]
        return text.removeprefix(b" ") if self.adds_leading_space else text

    def encodings_inside(self, text: str) -> Iterator[list[int]]:
        """Yields encodings that may end with the ids that `text` has in the middle of a line."""
        if not self.adds_leading_space:
            yield self.encode(text)
            return
        if text.startswith(" "):
            yield self.encode(text[1:])
        yield self.encode(_ANCHOR + text)

    def last_word(self, text: str, ids: Sequence[int]) -> tuple[str, int]:
        """Returns the last word of `text`, and the number of `ids` that spell it.

        More text could change that word's tokens, so prompt healing removes it. The word is empty
        if the tokeniser normalised it, as then no tokens spell what was typed.
        """
        pieces: list[bytes] = []
        for token in reversed(ids[-_MAX_WORD_TOKENS:]):
            if token >= self.vocab_size or token in self.special_ids:
                break
            pieces.insert(0, self.token_bytes[token])
            if pieces[0].startswith(b" "):
                break
        if text.endswith(" ") and not b"".join(pieces).endswith(b" "):
            return (" " if self.adds_leading_space else ""), 0  # The next token brings it.
        while pieces and b"\x80" <= pieces[0] < b"\xc0":  # It starts inside a character.
            del pieces[0]
        word = b"".join(pieces).decode(errors="replace")
        marked = f" {text}" if self.adds_leading_space else text
        return (word, len(pieces)) if marked.endswith(word) else ("", 0)

    def text_before(self, text: str, last_word: str) -> str:
        """Returns `text` without its last word and the space that the word's token carries."""
        if self.adds_leading_space:
            return text.removesuffix(last_word.lstrip()).rstrip(" ")
        return text.removesuffix(last_word)

    def with_special_tokens(self, special_tokens: SpecialTokens) -> "Vocabulary":
        """This vocabulary, with the ids that a model's config gives. Inputs end as before."""
        if special_tokens == self.special_tokens:
            return self
        if special_tokens == self.plain.special_tokens:
            return self.plain
        return _WithSpecialTokens(self.plain, special_tokens)

    def with_spare_characters(self, model_vocab_size: int) -> "Vocabulary":
        """This vocabulary, with the model's free ids given to the ASCII characters it lacks."""
        if model_vocab_size not in self._with_spares:
            self._with_spares[model_vocab_size] = self._add_spares(model_vocab_size)
        return self._with_spares[model_vocab_size]

    @functools.cached_property
    def _with_spares(self) -> dict[int, "Vocabulary"]:
        return {}

    def _add_spares(self, model_vocab_size: int) -> "Vocabulary":
        return self

    def _free_ids(self, model_vocab_size: int) -> dict[str, int]:
        """The id that each missing character would get, as far as there is room."""
        present = {t for n, t in enumerate(self.token_bytes) if n not in self.special_ids}
        missing = [c for c in SPARE_CHARACTERS if c.encode() not in present]
        return dict(zip(missing, range(self.vocab_size, model_vocab_size), strict=False))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(self._content())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(vocab_size={self.vocab_size})"


class _WithSpecialTokens(Vocabulary):
    """A vocabulary whose model gives some roles to other ids than its tokeniser does."""

    def __init__(self, plain: Vocabulary, special_tokens: SpecialTokens) -> None:
        self._plain, self.special_tokens = plain, special_tokens
        self.vocab_size, self.adds_leading_space = plain.vocab_size, plain.adds_leading_space
        self._roles = {special_tokens.start, special_tokens.padding, special_tokens.end}

    @property
    def plain(self) -> Vocabulary:
        return self._plain

    @property
    def source(self) -> Vocabulary:
        return self if self._plain.source is self._plain else self._plain.source

    @property
    def languages(self) -> Languages:
        return self._plain.languages

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        silent = (self._roles - {self._plain.unk_id}) | {self.eos_id}
        return tuple(b"" if n in silent else text for n, text in enumerate(self._plain.token_bytes))

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return self._plain.special_ids | self._roles

    def last_word(self, text: str, ids: Sequence[int]) -> tuple[str, int]:
        return self._plain.last_word(text, ids)

    def _add_spares(self, model_vocab_size: int) -> Vocabulary:
        spare = self._plain.with_spare_characters(model_vocab_size)
        return self if spare is self._plain else spare.with_special_tokens(self.special_tokens)

    def _encode(self, text: str) -> list[int]:
        return self._plain.encode(text)

    def _content(self) -> Hashable:
        return (self._plain._content(), self.special_tokens)

    def __repr__(self) -> str:
        return f"{self._plain!r}.with_special_tokens({self.special_tokens})"
