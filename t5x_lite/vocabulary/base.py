"""What every vocabulary offers."""

import abc
import copy
import itertools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.vocabulary.detokeniser import Detokeniser

UNKNOWN_TEXT = "<unk>"


class Framing(NamedTuple):
    """What a model expects around its texts, for one pair of languages."""

    before_input: tuple[int, ...]
    after_input: tuple[int, ...]
    start: int
    """The decoder's first input."""
    forced_first: tuple[int, ...]
    """What every output begins with."""


class Vocabulary(abc.ABC):
    """Immutable, hashable, and equal to another with the same content."""

    special_tokens: SpecialTokens = SpecialTokens()
    adds_leading_space: bool = False
    vocab_size: int
    """Counts the ids that have text. A model may have a few more."""

    pad_id = property(lambda self: self.special_tokens.padding)
    eos_id = property(lambda self: self.special_tokens.end)
    unk_id = property(lambda self: self.special_tokens.unknown)

    @property
    @abc.abstractmethod
    def token_bytes(self) -> tuple[bytes, ...]:
        """The UTF-8 that each id adds to a text; empty for padding and EOS."""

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
        before_eos = itertools.takewhile(self.eos_id.__ne__, map(int, ids))
        tokens = [token if 0 <= token < len(table) else self.unk_id for token in before_eos]
        detokeniser = Detokeniser(table, drops_space=self.adds_leading_space)
        return "".join(detokeniser.add(tokens, final=True))

    @property
    def source(self) -> "Vocabulary":
        """The one for inputs. This one is for outputs and prompts; most models have only one."""
        return self

    def framing(
        self, source_language: str | None = None, target_language: str | None = None
    ) -> Framing:
        """A language that is left out is the model's default, if it needs one and has one."""
        for name, code in (("source", source_language), ("target", target_language)):
            if code is not None:
                raise InputError(
                    f"{named(f'{name}_language')} is {code!r}, but this model has no language "
                    "codes. Leave it out."
                )
        special = self.special_tokens
        return Framing((), (special.end,), special.start, special.forced_first)

    def with_special_tokens(self, special_tokens: SpecialTokens) -> "Vocabulary":
        """This vocabulary, with the ids that a model's config gives. Inputs end as before."""
        if special_tokens == self.special_tokens:
            return self
        changed = copy.copy(self)
        changed.special_tokens = special_tokens
        return changed

    def with_spare_characters(self, model_vocab_size: int) -> "Vocabulary":
        """This vocabulary, with the model's free ids given to the ASCII characters it lacks."""
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(self._content())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(vocab_size={self.vocab_size})"
