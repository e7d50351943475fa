"""Shares the device's time and memory among the batches. It knows nothing of arrays."""

from collections.abc import Hashable, Iterator, Sequence

from t5x_lite.base.stats import Stats
from t5x_lite.engine.batch import Batch
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.plans import Decode, Encode, Outcome, Plan, Prefill, Work
from t5x_lite.engine.prefix_cache import PrefixCache
from t5x_lite.engine.request import Event, Failed, Kind, Request


class Scheduler:
    def __init__(self, limits: Limits, stats: Stats) -> None:
        self._limits, self._stats = limits, stats
        self.clear()

    def clear(self) -> None:
        self._prefixes = PrefixCache(self._limits.prefix_cache_bytes)
        self._batches: dict[Kind, Batch] = {}
        self._work: dict[Kind, int] = {}
        """The tokens that each batch has had computed. The one with the fewest goes next."""

    @property
    def idle(self) -> bool:
        return all(batch.idle for batch in self._batches.values())

    def add(self, caller: Hashable, requests: Sequence[Request]) -> None:
        for kind in dict.fromkeys(request.kind for request in requests):
            if kind not in self._batches:
                self._batches[kind] = Batch(kind, self._limits, self._prefixes, self._stats)
                self._work[kind] = min(self._work.values(), default=0)
            self._batches[kind].add(caller, (r for r in requests if r.kind == kind))

    def cancel(self, caller: Hashable, requests: set[Request]) -> None:
        """`requests` are all that the caller has."""
        for batch in self._batches.values():
            batch.cancel(caller, requests)
        self._forget_idle()

    def plan(self) -> Plan:
        batch, budget = self._batches[self._turn], self._limits.max_entries
        others = sum(each.entries for each in self._batches.values()) - batch.entries
        return batch.plan(min(budget - others, budget // len(self._batches)))

    def upcoming(self) -> Iterator[Work]:
        return self._batches[self._turn].upcoming()

    def record(self, plan: Plan, outcome: Outcome) -> Sequence[Event]:
        kind = self._turn
        events = self._batches[kind].record(plan, outcome)
        self._work[kind] += self._cost(plan, outcome)
        self._forget_idle()
        return events

    def fail(self, plan: Plan, error: Exception) -> list[Event]:
        # Dispatch is asynchronous, so the fault may lie in a cache that was stored earlier.
        self._prefixes.clear()
        lost = self._batches[self._turn].fail(plan)
        self._forget_idle()
        return [Failed(request, error) for request in lost]

    @property
    def _turn(self) -> Kind:
        return min(self._work, key=self._work.__getitem__)

    def _cost(self, plan: Plan, outcome: Outcome) -> int:
        if isinstance(plan, Decode):
            lanes = plan.shape.slots * plan.kind.lanes
            return outcome.steps * max(lanes, self._limits.tuning.free_lanes)
        if isinstance(plan, Encode):
            return sum(map(len, plan.inputs))
        if isinstance(plan, Prefill):
            left = (len(r.prompt) - at for r, at in zip(plan.requests, plan.starts, strict=True))
            return sum(min(count, plan.size) for count in left)
        return 0

    def _forget_idle(self) -> None:
        self._batches = {kind: batch for kind, batch in self._batches.items() if not batch.idle}
        self._work = {kind: self._work[kind] for kind in self._batches}
