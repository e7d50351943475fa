"""Added tokens: strings that always encode as one id, such as sentinels."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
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
        """Reads an entry of a tokeniser's JSON files."""
        options = ("special", "normalized", "lstrip", "rstrip", "single_word")
        return cls(entry["content"], int(index), *(bool(entry.get(name)) for name in options))


class TokenFinder:
    """Splits a text at its added tokens, preferring the leftmost and then the longest."""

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


def assign_ids(
    ids: Mapping[str, int], implied: Mapping[str, int], tokens: Sequence[AddedToken]
) -> dict[str, int]:
    """Returns every token's id. An id that a file states wins over one that a class implies.

    Args:
        ids: The base vocabulary, whose ids never change.
        implied: The ids that the tokeniser's class gives to tokens such as language codes.
        tokens: The added tokens. One whose id is -1, and is not implied, gets the next free id.
    """
    table = dict(ids)
    owners = {index: text for text, index in table.items()}
    for token in tokens:
        if token.id >= 0 and token.content not in table:
            if token.id in owners:
                raise InputError(
                    f"Its files give the id {token.id:,} to both {owners[token.id]!r} and "
                    f"{token.content!r}. Use the files that were saved with the model."
                )
            table[token.content], owners[token.id] = token.id, token.content
    table |= {text: n for text, n in implied.items() if text not in table and n not in owners}
    free_ids = itertools.count(max(table.values()) + 1)
    return table | {t.content: next(free_ids) for t in tokens if t.content not in table}


def count_ids(base_size: int, added_ids: list[int]) -> int:
    """Returns the vocabulary's size. Added ids that are not in the base must follow it."""
    new_ids = sorted(index for index in added_ids if not 0 <= index < base_size)
    for expected, index in enumerate(new_ids, start=base_size):
        if index != expected:
            raise InputError(
                f"An added token has id {index}, but the next free id is {expected}. "
                "Added tokens must follow the vocabulary, with no gap or repeat."
            )
    return base_size + len(new_ids)
