"""The queues and slots of one kind of request, and what the device should do next for them."""

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence

from t5x_lite.base import buckets
from t5x_lite.base.stats import Stats
from t5x_lite.engine.admission import Admission
from t5x_lite.engine.limits import Limits, Shape
from t5x_lite.engine.plans import Decode, Encode, Insert, Layout, Outcome, Plan, Release, Restore
from t5x_lite.engine.prefix_cache import Block, PrefixCache
from t5x_lite.engine.request import SCORING, Event, Finished, Kind, Request

# Between dispatches, new requests are admitted and cancelled ones leave.
_MAX_STEPS = 32
_STEPS_BETWEEN_CHUNKS = 4


class Batch:
    def __init__(self, kind: Kind, limits: Limits, prefixes: PrefixCache, stats: Stats) -> None:
        self._kind, self._limits, self._prefixes, self._stats = kind, limits, prefixes, stats
        self._queues: dict[Hashable, collections.deque[Request]] = {}
        self._admission: Admission | None = None
        self._shape: Shape | None = None
        self._slots: list[Request | None] = []
        self._steps: dict[Request, int] = {}
        self._decodes_next = False
        self._max_entries = limits.max_entries

    @property
    def idle(self) -> bool:
        return not (self._queues or self._admission or self._shape)

    @property
    def entries(self) -> int:
        """How much of the device's memory its cache holds."""
        return self._shape.entries if self._shape else 0

    def add(self, caller: Hashable, requests: Iterable[Request]) -> None:
        """Longest first: like lengths share a batch, and the short ones fill the last gaps."""
        lengths = self._limits.input_lengths

        def size(request: Request) -> tuple[int, ...]:
            return buckets.fit(lengths, len(request.input)), len(request.prompt), len(request.input)

        ordered = sorted(requests, key=size, reverse=True)
        self._queues.setdefault(caller, collections.deque()).extend(ordered)

    def cancel(self, caller: Hashable, requests: set[Request]) -> None:
        self._queues.pop(caller, None)
        self._remove(requests)

    def plan(self, max_entries: int) -> Plan:
        """A bounded piece of work. `max_entries` is this batch's share of the memory."""
        self._max_entries = max_entries
        if self._shape and not self._steps:
            self._shape, self._slots = None, []
            return Release(self._kind)
        if self._steps and (self._decodes_next or not (self._admission or self._admissible())):
            return self._decode()
        if self._admission is None:
            return self._admit()
        if self._admission.remaining:
            self._stats.prefill_calls += self._kind != SCORING
            return self._admission.next_chunk(self._limits)
        return self._insert(self._admission)

    def record(self, plan: Plan, outcome: Outcome) -> Sequence[Event]:
        admission = self._admission
        if isinstance(plan, Decode):
            self._decodes_next = False
            self._stats.decode_steps += outcome.steps
            self._steps = {request: done + outcome.steps for request, done in self._steps.items()}
            self._remove({each.request for each in outcome.events if isinstance(each, Finished)})
        elif admission and isinstance(plan, Insert):
            self._admission = None
            self._remove(set(admission.requests) - admission.wanted)
            self._decodes_next = any(request.streaming for request in self._steps)
        elif admission and not isinstance(plan, Release):
            admission.record(outcome)
            # A long prompt must not stall the requests that are running.
            self._decodes_next = admission.remaining > 0 and not isinstance(plan, Encode | Restore)
            if self._kind == SCORING and not admission.remaining:
                self._admission = None
                return admission.scores()
        return outcome.events

    def fail(self, plan: Plan) -> set[Request]:
        """Drops the requests whose arrays a failed plan may have consumed, and returns them."""
        lost = set(self._steps) if isinstance(plan, Insert | Decode) else set()
        if self._admission and not isinstance(plan, Decode):
            lost |= self._admission.wanted
        self._remove(lost)
        return lost

    def _remove(self, requests: set[Request]) -> None:
        self._steps = {r: steps for r, steps in self._steps.items() if r not in requests}
        self._slots = [r if r in self._steps else None for r in self._slots]
        if self._admission:
            self._admission.wanted -= requests
            if not self._admission.wanted:
                self._admission = None

    def _waiting(self, count: int) -> list[tuple[Hashable, Request]]:
        """The next requests, from each caller in turn, so that a large job starves nobody."""
        queues = [zip(itertools.repeat(caller), queue) for caller, queue in self._queues.items()]
        merged = itertools.chain.from_iterable(itertools.zip_longest(*queues))
        return list(itertools.islice(filter(None, merged), count))

    def _num_waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def _max_slots(self, newcomers: Sequence[Request] = ()) -> int:
        limits, lanes = self._limits, max(self._kind.lanes, 1)
        waiting = (request for _, request in self._waiting(limits.max_slots(lanes)))
        present = [*self._steps, *newcomers, *waiting]
        largest = limits.shape(
            1,
            lanes,
            max((len(r.input) for r in present), default=1),
            max((r.entries_after(r.max_new_tokens) for r in present), default=1),
        )
        return limits.max_slots(lanes, self._max_entries // largest.entries)

    def _refill_size(self) -> int:
        """A running batch is refilled in groups of one size, so that one program serves."""
        return buckets.power_of_two(len(self._slots) // 8)

    def _admissible(self) -> int:
        """How many requests to admit now."""
        waiting = self._num_waiting()
        if not waiting:
            return 0
        free = self._max_slots() - len(self._steps)
        if waiting <= free or not self._steps:
            return min(waiting, free)
        return self._refill_size() if free >= self._refill_size() else 0

    def _admit(self) -> Encode | Restore:
        scoring, limits = self._kind == SCORING, self._limits
        waiting = self._waiting(self._admissible())
        hits = {r: None if scoring else self._prefixes.find(r) for _, r in waiting}
        # A group is either all encoded, or all restored from the prefix cache.
        known = hits[waiting[0][1]] is not None
        group = [(c, r) for c, r in waiting if (hits[r] is not None) == known]
        length = buckets.fit(limits.input_lengths, max(len(r.input) for _, r in group))
        chunk = limits.chunk(max(len(r.prompt) for _, r in group), resumed=False)
        # A scored token has logits too, which take far more memory than its activations.
        max_rows = max(1, limits.tuning.admission_tokens // max(length, chunk * (1 + 3 * scoring)))
        for caller, request in group[:max_rows]:
            self._queues[caller].remove(request)
            if queue := self._queues.pop(caller):
                self._queues[caller] = queue
        requests = [request for _, request in group[:max_rows]]
        rows = min(buckets.power_of_two(len(requests), smallest=self._refill_size()), max_rows)
        self._stats.admissions += not scoring
        found = {request: hit for request in requests if (hit := hits[request])}
        for request, hit in found.items():
            self._prefixes.touch(request, hit)
        filled = [hit.reused for hit in found.values()] or [0] * len(requests)
        self._stats.prefix_cache_tokens += sum(filled)
        self._admission = Admission(requests, filled)
        if found:
            return Restore([(hit.block.data, hit.row) for hit in found.values()], rows)
        return Encode([request.input for request in requests], rows, length)

    def _insert(self, admission: Admission) -> Insert:
        requests = admission.requests
        self._prefixes.store(requests, Block(admission.staged, admission.staged_bytes))
        self._steps.update(dict.fromkeys(requests, 0))
        layout = self._fit_shape()
        free = [slot for slot, request in enumerate(self._slots) if request is None]
        for slot, request in zip(free, requests, strict=False):
            self._slots[slot] = request
        return Insert(layout, admission.staged, requests, free[: len(requests)])

    def _decode(self) -> Decode:
        layout = self._fit_shape()
        lanes = len(self._slots) * self._kind.lanes
        max_steps = min(_MAX_STEPS, max(1, self._limits.tuning.dispatch_tokens // lanes))
        if self._admission:
            max_steps = min(max_steps, _STEPS_BETWEEN_CHUNKS)
        # Beside other requests, a stream gets its tokens a dispatch at a time, and costs nothing.
        if all(request.streaming for request in self._steps):
            max_steps = 1
        until_ended = len(self._steps)
        if self._queues:
            free = self._max_slots() - len(self._steps)
            until_ended = max(1, self._refill_size() - free)
        elif self._may_shrink():
            until_ended = max(1, until_ended - len(self._slots) // 4)
        return Decode(layout, tuple(self._slots), max_steps, until_ended)

    def _may_shrink(self) -> bool:
        lanes = len(self._slots) * self._kind.lanes
        return len(self._slots) >= 4 and lanes > 4 * self._limits.tuning.free_lanes

    def _fit_shape(self) -> Layout:
        """Moves to a larger shape when it must, and to a smaller one when that is worth a copy."""
        current, limits = self._shape, self._limits
        staging = self._admission.requests if self._admission else []
        present = len({*self._steps, *staging})
        most = max(self._max_slots(staging), present)
        slots = min(buckets.power_of_two(present + self._num_waiting()), most)
        if current and slots < current.slots <= most:
            shrinks = self._may_shrink() and slots <= current.slots // 4
            slots = current.slots // 4 if shrinks else current.slots
        shape = limits.shape(
            slots,
            self._kind.lanes,
            max(len(request.input) for request in self._steps),
            max(request.entries_after(steps + 1) for request, steps in self._steps.items()),
        )
        if current and slots == current.slots:
            # The next long request would soon need the last bucket back.
            one_bucket = shape[:2] == current[:2] and current.capacity <= 2 * shape.capacity
            if one_bucket or not self._queues:
                shape = Shape(*map(max, shape, current))
        kept = [slot for slot, request in enumerate(self._slots) if request is not None]
        if shape != current:
            self._slots = [self._slots[slot] for slot in kept] + [None] * (slots - len(kept))
            self._shape = shape
        return Layout(self._kind, shape, kept if current else None)
