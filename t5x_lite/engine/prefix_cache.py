"""Remembers encoded inputs and prefilled prompts, within a budget of bytes.

Storing copies nothing: an entry points at its row of the block that its admission computed. A
block's bytes count for as long as any entry points at it.
"""

import bisect
import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from t5x_lite.engine.request import Request
from t5x_lite.engine.trees import Ids, shared_length


@dataclasses.dataclass(eq=False)
class Block:
    rows: Sequence[Any]
    size: int
    entries: int = 0


class Hit(NamedTuple):
    block: Block
    row: int
    prefilled: Ids
    reused: int
    """How many of the request's prefill tokens the row already holds."""


class PrefixCache:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        self.size = 0
        # The decoder's state depends on the whole input, so the input is the outer key.
        self._rows: dict[Hashable, dict[Ids, tuple[Block, int]]] = {}
        self._sorted: dict[Hashable, list[Ids]] = {}
        """Each input's prompts, none of which starts with another."""
        self._recency: collections.OrderedDict[tuple[Hashable, Ids], None] = (
            collections.OrderedDict()
        )

    def find(self, request: Request) -> Hit | None:
        """The entry for the same input that shares the most of the prompt."""
        if not (rows := self._rows.get(request.input.key)):
            return None
        # The newest wins a tie, so that a group is copied from few blocks.
        known, wanted = (next(reversed(rows)), *self._neighbours(request)), request.prefill_tokens
        hits = (Hit(*rows[each], each, shared_length(each, wanted)) for each in known)
        return max(hits, key=lambda hit: hit.reused)

    def touch(self, request: Request, hit: Hit) -> None:
        self._recency.move_to_end((request.input.key, hit.prefilled))

    def store(self, requests: Sequence[Request], block: Block) -> None:
        """`block` has a row for each request. One that exceeds the whole budget is not kept."""
        if block.size > self.max_bytes:
            return
        for row, request in enumerate(requests):
            tokens = request.prefill_tokens
            known = self._neighbours(request)
            if any(other[: len(tokens)] == tokens for other in known):
                continue
            for other in known:
                if tokens[: len(other)] == other:
                    self._remove(request.input.key, other)
            self._rows.setdefault(request.input.key, {})[tokens] = (block, row)
            bisect.insort(self._sorted.setdefault(request.input.key, []), tokens)
            self._recency[request.input.key, tokens] = None
            self.size += 0 if block.entries else block.size
            block.entries += 1
        while self.size > self.max_bytes:
            self._remove(*next(iter(self._recency)))

    def _neighbours(self, request: Request) -> list[Ids]:
        """The prompts that sort just before and after the request's. No other shares more of it."""
        prompts = self._sorted.get(request.input.key, [])
        at = bisect.bisect_left(prompts, request.prefill_tokens)
        return prompts[max(at - 1, 0) : at + 1]

    def _remove(self, source: Hashable, prefilled: Ids) -> None:
        block, _ = self._rows[source].pop(prefilled)
        del self._sorted[source][bisect.bisect_left(self._sorted[source], prefilled)]
        if not self._rows[source]:
            del self._rows[source], self._sorted[source]
        del self._recency[source, prefilled]
        block.entries -= 1
        self.size -= 0 if block.entries else block.size
