"""Strings that are one id wherever they stand, such as sentinels."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from t5x_lite.base.errors import InputError


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """A string that is always one id. The options are those of transformers' `AddedToken`."""

    content: str
    id: int
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    @classmethod
    def from_json(cls, index: int | str, entry: Mapping[str, Any]) -> "AddedToken":
        """From an entry of a tokeniser's JSON files."""
        options = ("special", "normalized", "lstrip", "rstrip", "single_word")
        return cls(entry["content"], int(index), *(bool(entry.get(name)) for name in options))


class TokenFinder:
    """Cuts a text at added tokens: the leftmost first, and there the longest."""

    def __init__(self, tokens: Mapping[str, AddedToken]) -> None:
        self._tokens = {text: token for text, token in tokens.items() if text}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, text: str, encode_rest: Callable[[str], list[int]]) -> list[int]:
        ids: list[int] = []
        position = 0
        for token, start, end in self._matches(text):
            before = text[position:start]
            ids += encode_rest(before.rstrip() if token.lstrip else before)
            ids.append(token.id)
            position = len(text) - len(text[end:].lstrip()) if token.rstrip else end
        return ids + encode_rest(text[position:])

    def _matches(self, text: str) -> Iterator[tuple[AddedToken, int, int]]:
        for match in self._pattern.finditer(text):
            token, (start, end) = self._tokens[match[0]], match.span()
            neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
            if not (token.single_word and re.search(r"\w", neighbours)):
                yield token, start, end


def count_ids(base_size: int, added_ids: list[int]) -> int:
    """An added token may stand for an id of the base vocabulary; the others follow it."""
    new_ids = sorted(index for index in added_ids if not 0 <= index < base_size)
    for expected, index in enumerate(new_ids, start=base_size):
        if index != expected:
            raise InputError(
                f"An added token has id {index}, but the next free id is {expected}. "
                "Added tokens must follow the vocabulary, with no gap or repeat."
            )
    return base_size + len(new_ids)
