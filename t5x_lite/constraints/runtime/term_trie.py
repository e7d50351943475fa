"""An Aho-Corasick automaton over bytes that finds whole words, whichever tokens spell them."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.words import BREAKS, CONTINUATION_BYTES, LETTER, classified

IN_WORD, AT_BREAK = 0, 1
"""The two roots: where no term has begun, after a letter or after anything else."""
MAX_NODES = 2**15 - 1


class TokenBytes(NamedTuple):
    """Each token's bytes, as `classified` gives them: in a list, and padded in an array."""

    texts: list[bytes]
    data: np.ndarray
    length: np.ndarray


@functools.lru_cache(maxsize=4)
def token_bytes_of(vocabulary: Vocabulary, vocab_size: int) -> TokenBytes:
    pieces = vocabulary.with_spare_characters(vocab_size).token_bytes[:vocab_size]
    texts = [*map(classified, pieces), *[b""] * (vocab_size - len(pieces))]
    data = np.array(texts).view(np.uint8).reshape(vocab_size, -1)
    return TokenBytes(texts, data, np.array([*map(len, texts)], np.int32))


class Matcher(NamedTuple):
    """What reading a byte does. Each node has a row of numbers, which add up along a text."""

    moves: np.ndarray
    on_arrival: np.ndarray
    on_break: np.ndarray
    """What counts once the word ends: at a byte that breaks it, or at the end of the text."""

    def read(self, node: int, data: bytes) -> tuple[int, np.ndarray]:
        total = np.zeros_like(self.on_arrival[0])
        for byte in data:
            if BREAKS[byte]:
                total += self.on_break[node]
            node = self.moves[node, byte]
            total += self.on_arrival[node]
        return int(node), total


class Trie:
    """Add the paths first. Then `link` gives the moves, and `inherit` completes a table."""

    def __init__(self) -> None:
        self._children: list[dict[int, int]] = [{}, {}]
        self._fallbacks: dict[int, int] = {}
        self._ends: list[tuple[int, bool, Sequence[int], float]] = []

    def __len__(self) -> int:
        return len(self._children)

    def add(self, data: bytes, *, anywhere: bool = False) -> list[int]:
        """The node after each of its starts, the empty one first."""
        path = [IN_WORD if anywhere or BREAKS[data[0]] else AT_BREAK]
        for byte in data:
            if byte not in self._children[path[-1]]:
                self._children[path[-1]][byte] = len(self)
                self._children.append({})
            path.append(self._children[path[-1]][byte])
        if len(self) > MAX_NODES:
            raise ConstraintError(
                f"The terms of one input have over {MAX_NODES:,} bytes in all. Give fewer."
            )
        return path

    def add_term(
        self,
        term: str,
        columns: Sequence[int],
        value: float,
        *,
        anywhere: bool = False,
        spellings: Iterable[bytes] = (),
    ) -> Iterator[tuple[bytes, list[int]]]:
        """A match adds `value` to the columns. Returns each form of its bytes, with its path."""
        forms = dict.fromkeys([classified(term.encode()), term.encode(), *spellings])
        paths = [self.add(each, anywhere=anywhere) for each in forms]
        needs_break = not anywhere and bool(LETTER.match(term[-1]))
        self._ends += [(path[-1], needs_break, columns, value) for path in paths]
        return zip(forms, paths, strict=True)

    def link(self, width: int, dtype: type) -> Matcher:
        moves = np.empty((len(self), 256), np.int16)
        defaults = np.where(BREAKS, AT_BREAK, IN_WORD)
        self._fallbacks = {AT_BREAK: IN_WORD}
        waiting = collections.deque([IN_WORD, AT_BREAK])
        while waiting:
            node = waiting.popleft()
            moves[node] = defaults if node == IN_WORD else moves[self._fallbacks[node]]
            if node == AT_BREAK:
                moves[node, CONTINUATION_BYTES] = AT_BREAK
            for byte, child in self._children[node].items():
                self._fallbacks[child], moves[node, byte] = int(moves[node, byte]), child
                waiting.append(child)
        found: np.ndarray = np.zeros((2, len(self), width), dtype)
        for node, needs_break, columns, value in self._ends:
            found[int(needs_break), node, columns] += value
        return Matcher(moves, *(self.inherit(each, np.add) for each in found))

    def inherit(self, table: np.ndarray, combine: np.ufunc) -> np.ndarray:
        """Combines each node's row with those of the nodes for the ends of its text, in place."""
        for node, fallback in self._fallbacks.items():
            table[node] = combine(table[node], table[fallback])
        return table
