"""Turns ids into text, a token at a time."""

import codecs
from collections.abc import Sequence
from typing import Protocol


class PieceMaker(Protocol):
    """A `Detokeniser`, or a wrapper that edits the text of one."""

    def add(self, tokens: Sequence[int], *, final: bool) -> list[str]: ...


class Detokeniser:
    """Holds back a character until all its bytes have come, so no piece is ever taken back.

    Args:
        token_bytes: The vocabulary's. An id past its end adds nothing.
        skip: How many bytes at the start spell text that the caller already has.
        drops_space: Leaves out a space at the start, which only marks a word.
    """

    def __init__(
        self, token_bytes: Sequence[bytes], *, skip: int = 0, drops_space: bool = False
    ) -> None:
        self._token_bytes, self._skip, self._drops_space = token_bytes, skip, drops_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, tokens: Sequence[int], *, final: bool) -> list[str]:
        """What each of the next tokens adds to the text. `final` says that no more will come."""
        pieces = [self._decoder.decode(self._bytes_of(token)) for token in tokens]
        if final and (rest := self._decoder.decode(b"", final=True)):
            pieces[-1:] = ["".join([*pieces[-1:], rest])]
        return pieces

    def _bytes_of(self, token: int) -> bytes:
        data = self._token_bytes[token] if token < len(self._token_bytes) else b""
        data, self._skip = data[self._skip :], max(self._skip - len(data), 0)
        if data and self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        return data
