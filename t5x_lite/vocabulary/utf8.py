"""The vocabulary whose tokens are bytes."""

import functools
from collections.abc import Hashable, Iterable, Sequence

from t5x_lite.vocabulary.added_tokens import AddedToken, TokenFinder, count_ids
from t5x_lite.vocabulary.base import UNKNOWN_TEXT, Vocabulary


class ByteVocabulary(Vocabulary):
    """Each byte of UTF-8 is the id `byte + 3`, as in ByT5."""

    _FIRST_BYTE_ID = 3

    def __init__(self, *, added_tokens: Iterable[AddedToken] = ()) -> None:
        self.added_tokens = tuple(sorted(added_tokens, key=lambda token: token.id))
        self.vocab_size = count_ids(self._FIRST_BYTE_ID + 256, [t.id for t in self.added_tokens])
        self._finder = TokenFinder({token.content: token for token in self.added_tokens})

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        table = [b"", b"", UNKNOWN_TEXT.encode(), *(bytes([byte]) for byte in range(256))]
        added = {token.id: token.content for token in self.added_tokens}
        table += [added[index].encode() for index in range(len(table), self.vocab_size)]
        return tuple(table)

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        added = (token.id for token in self.added_tokens if token.special)
        return frozenset([self.pad_id, self.eos_id, self.unk_id, *added])

    def last_word(self, text: str, ids: Sequence[int]) -> tuple[str, int]:
        return "", 0  # A text has only one spelling.

    def _encode(self, text: str) -> list[int]:
        return self._finder.encode(text, self._encode_bytes)

    def _encode_bytes(self, text: str) -> list[int]:
        return [byte + self._FIRST_BYTE_ID for byte in text.encode()]

    def _content(self) -> Hashable:
        return ("bytes", self.added_tokens)
