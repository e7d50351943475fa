"""Shares the device's time and memory among the batches. It knows nothing of arrays."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from t5x_lite.base.stats import Stats
from t5x_lite.engine.batch import Batch
from t5x_lite.engine.limits import LONG_INPUT, Limits
from t5x_lite.engine.plans import BatchKey, CallSize, Outcome, Plan, Work
from t5x_lite.engine.prefix_cache import PrefixCache
from t5x_lite.engine.request import Event, Failed, Request

_FEW_REQUESTS = 4
_SHORT_CALLS_SHARE = 4  # They get this many times as much of the device as another batch.
_HEAD_START = 64  # The token credit that lets a short call run first.


class Load(NamedTuple):
    waiting: int = 0
    running: int = 0
    slots: int = 0


class Scheduler:
    def __init__(self, limits: Limits, stats: Stats) -> None:
        self._limits, self._stats = limits, stats
        self.clear()

    def clear(self) -> None:
        self._prefixes = PrefixCache(self._limits.prefix_cache_bytes)
        self._batches: dict[BatchKey, Batch] = {}
        self._work: dict[BatchKey, float] = {}
        """The tokens that each batch has had computed. The one with the fewest goes next."""
        self._short_work = -math.inf
        """The work of the short batch that ran last, so that head starts cannot starve a job."""
        self._turn: BatchKey
        self._is_shared = False
        """Whether calls have overlapped since the device was last idle."""

    @property
    def idle(self) -> bool:
        return all(batch.idle for batch in self._batches.values())

    @property
    def load(self) -> Load:
        return Load(*map(sum, zip(*(each.load for each in self._batches.values()), strict=True)))

    def add(self, caller: Hashable, requests: Sequence[Request]) -> None:
        others = (each.has_others_than(caller) for each in self._batches.values())
        self._is_shared = any(others) or (self._is_shared and not self.idle)
        size = self._size_of(caller, requests)
        by_kind: dict[Hashable, list[Request]] = {}
        for request in requests:
            by_kind.setdefault(request.batch_kind, []).append(request)
        for kind, own in by_kind.items():
            key = BatchKey(kind, size, frozenset().union(*(request.settings for request in own)))
            if key not in self._batches:
                self._batches[key] = Batch(key, own[0], self._limits, self._prefixes, self._stats)
                self._work[key] = self._starting_work(size)
            self._batches[key].add(caller, own)

    def cancel(self, caller: Hashable) -> list[Request]:
        """Drops the caller's requests, and returns them."""
        dropped = [request for batch in self._batches.values() for request in batch.cancel(caller)]
        self._forget_idle()
        return dropped

    def plans(self) -> Iterator[Plan]:
        """Yields each batch's next plan. `upcoming`, `record` and `fail` mean the last yielded."""
        budget = self._limits.max_entries
        for key in sorted(self._work, key=lambda key: (self._work[key], key.size)):
            self._turn, batch = key, self._batches[key]
            others = sum(each.entries for each in self._batches.values()) - batch.entries
            share = min(budget - others, budget // len(self._batches))
            yield batch.plan(share, is_shared=self._is_shared)

    def upcoming(self) -> Iterator[Work]:
        return self._batches[self._turn].upcoming()

    def record(self, plan: Plan, outcome: Outcome) -> Sequence[Event]:
        key, batch = self._turn, self._batches[self._turn]
        share = _SHORT_CALLS_SHARE if key.size == CallSize.SHORT else 1
        self._work[key] += batch.cost(plan, outcome) / share
        if key.size == CallSize.SHORT:
            self._short_work = self._work[key]
        events = batch.record(plan, outcome)
        self._forget_idle()
        return events

    def fail(self, plan: Plan, error: Exception) -> list[Event]:
        # Dispatch is asynchronous, so the fault may lie in a cache that was stored earlier.
        self._prefixes.clear()
        lost = self._batches[self._turn].fail(plan)
        self._forget_idle()
        return [Failed(request, error) for request in lost]

    def _starting_work(self, size: CallSize) -> float:
        if not self._work:
            self._short_work = -math.inf
        least = min(self._work.values(), default=0)
        return max(least - _HEAD_START, self._short_work) if size == CallSize.SHORT else least

    def _size_of(self, caller: Hashable, requests: Sequence[Request]) -> CallSize:
        jobs = (batch for key, batch in self._batches.items() if key.size == CallSize.BULK)
        if len(requests) > _FEW_REQUESTS or any(batch.has(caller) for batch in jobs):
            return CallSize.BULK
        longest = max((max(r.input.length, len(r.prompt)) for r in requests), default=0)
        return CallSize.LONG if longest > LONG_INPUT else CallSize.SHORT

    def _forget_idle(self) -> None:
        self._batches = {key: batch for key, batch in self._batches.items() if not batch.idle}
        self._work = {key: self._work[key] for key in self._batches}
