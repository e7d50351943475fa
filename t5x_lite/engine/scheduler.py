"""Decides what the device does next for one kind of request. It knows nothing of arrays."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol

from t5x_lite.base import buckets
from t5x_lite.base.stats import Stats
from t5x_lite.engine.limits import Limits, Shape
from t5x_lite.engine.prefix_cache import Block, PrefixCache
from t5x_lite.engine.request import Kind, Request

# Between runs, other threads' requests are admitted and Ctrl-C is noticed.
_STEPS_PER_RUN = 32
_STEPS_BETWEEN_CHUNKS = 4


class Device(Protocol):
    """Each method is a fixed number of device calls; `restore` is one for each block."""

    def encode(self, inputs: Sequence[Sequence[int]], rows: int, length: int) -> Any: ...

    def restore(self, sources: Sequence[tuple[Any, int]], rows: int) -> Any: ...

    def prefill(
        self,
        staged: Any,
        chunks: Sequence[Sequence[int]],
        starts: Sequence[int],
        size: int,
        capacity: int,
    ) -> Any: ...

    def size_in_bytes(self, staged: Any) -> int: ...

    def reshape(self, shape: Shape, kept_slots: Sequence[int]) -> None: ...

    def admit(
        self, staged: Any, requests: Sequence[Request], slots: Sequence[int], shape: Shape
    ) -> None: ...

    def run(self, slots: Sequence[Request | None], max_steps: int, until_ended: int) -> int:
        """Steps until the cache is full, at the most. Fills in what ends; returns the steps."""

    def clear(self) -> None: ...


@dataclasses.dataclass
class _Admission:
    """Requests whose inputs are encoded, and whose prompts are being prefilled."""

    requests: list[Request]
    staged: Any
    filled: list[int]
    resumed: bool

    @property
    def remaining(self) -> int:
        return max(len(r.prompt) - done for r, done in zip(self.requests, self.filled, strict=True))


class Scheduler:
    def __init__(
        self, kind: Kind, limits: Limits, device: Device, prefixes: PrefixCache, stats: Stats
    ) -> None:
        self._kind = kind
        self._limits = limits
        self._device = device
        self._prefixes = prefixes
        self._stats = stats
        self._queues: dict[Hashable, collections.deque[Request]] = {}
        self._admission: _Admission | None = None
        self._shape: Shape | None = None
        self._slots: list[Request | None] = []
        self._steps: dict[Request, int] = {}
        self._last_group: list[Request] = []

    @property
    def idle(self) -> bool:
        return not (self._queues or self._admission or self._steps)

    @property
    def in_flight(self) -> list[Request]:
        return [*self._steps, *self._last_group]

    def add(self, caller: Hashable, requests: Iterable[Request]) -> None:
        """Longest first: like lengths share a batch, and the short ones fill the last gaps."""
        ordered = sorted(requests, key=lambda r: (-len(r.input), -len(r.prompt)))
        self._queues.setdefault(caller, collections.deque()).extend(ordered)

    def tick(self) -> None:
        """Does a bounded amount of work: at most one prefill chunk, and a few steps."""
        self._release()
        if self._admission is None:
            self._admission = self._begin_admission()
        if admission := self._admission:
            if admission.remaining:
                self._prefill_chunk(admission)
            if not admission.remaining:
                self._seat(admission)
                if self._admissible() and not any(r.streaming for r in self._steps):
                    return
        if self._steps:
            self._step()
        self._release()

    def _release(self) -> None:
        # Another thread may cancel at any moment, so each request is asked only once.
        self._steps = {r: steps for r, steps in self._steps.items() if not r.over}
        self._slots = [r if r in self._steps else None for r in self._slots]
        if self._admission and all(r.over for r in self._admission.requests):
            self._admission = None
        for caller, queue in list(self._queues.items()):
            while queue and queue[0].over:
                queue.popleft()
            if not queue:
                del self._queues[caller]
        if not self._steps and self._shape is not None:
            self._shape, self._slots = None, []
            self._device.clear()

    def _waiting(self, count: int) -> list[tuple[Hashable, Request]]:
        """The next requests, from each caller in turn, so that a large job starves nobody."""
        queues = [zip(itertools.repeat(caller), queue) for caller, queue in self._queues.items()]
        merged = itertools.chain.from_iterable(itertools.zip_longest(*queues))
        return list(itertools.islice((x for x in merged if x and not x[1].over), count))

    def _num_waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def _max_slots(self, newcomers: Sequence[Request] = ()) -> int:
        lanes = self._kind.lanes
        waiting = (request for _, request in self._waiting(self._limits.max_slots(lanes)))
        present = [*self._steps, *newcomers, *waiting]
        largest = self._limits.shape(
            1,
            lanes,
            max((len(r.input) for r in present), default=1),
            max((r.entries_after(r.max_new_tokens) for r in present), default=1),
        )
        return self._limits.max_slots(lanes, largest.input_length + largest.capacity)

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

    def _begin_admission(self) -> _Admission | None:
        candidates = [(c, r, self._prefixes.find(r)) for c, r in self._waiting(self._admissible())]
        if not candidates:
            return None
        # A group is either all encoded, or all restored from the prefix cache.
        known = candidates[0][2] is not None
        group = [each for each in candidates if (each[2] is not None) == known]
        length = buckets.fit(self._limits.input_lengths, max(len(r.input) for _, r, _ in group))
        longest_prompt = max(len(r.prompt) for _, r, _ in group)
        chunk = self._limits.chunk(longest_prompt, resumed=False)
        max_rows = max(1, self._limits.tuning.admission_tokens // max(length, chunk))
        group = group[:max_rows]
        requests = self._last_group = [request for _, request, _ in group]
        for caller, request, _ in group:
            self._queues[caller].remove(request)
            if queue := self._queues.pop(caller):
                self._queues[caller] = queue
        rows = min(buckets.power_of_two(len(group), smallest=self._refill_size()), max_rows)
        self._stats.admissions += 1
        if not known:
            staged = self._device.encode([r.input for r in requests], rows, length)
            return _Admission(requests, staged, [0] * len(requests), resumed=False)
        hits = [hit for _, _, hit in group if hit is not None]
        for request, hit in zip(requests, hits, strict=True):
            self._prefixes.touch(request, hit)
            self._stats.prefix_cache_tokens += hit.reused
        staged = self._device.restore([(hit.block.data, hit.row) for hit in hits], rows)
        filled = [hit.reused for hit in hits]
        return _Admission(requests, staged, filled, resumed=any(filled))

    def _prefill_chunk(self, admission: _Admission) -> None:
        size = self._limits.chunk(admission.remaining, resumed=admission.resumed)
        starts = admission.filled
        rows = list(zip(admission.requests, starts, strict=True))
        chunks = [request.prefill_tokens[start : start + size] for request, start in rows]
        admission.filled = [min(start + size, len(request.prompt)) for request, start in rows]
        capacity = buckets.fit(self._limits.prefill_lengths, max(admission.filled))
        admission.staged = self._device.prefill(admission.staged, chunks, starts, size, capacity)
        self._stats.prefill_calls += 1

    def _seat(self, admission: _Admission) -> None:
        requests = admission.requests
        size = self._device.size_in_bytes(admission.staged)
        self._prefixes.store(requests, Block(admission.staged, size))
        self._steps.update(dict.fromkeys(requests, 0))
        shape = self._fit_shape()
        free = [slot for slot, request in enumerate(self._slots) if request is None]
        self._device.admit(admission.staged, requests, free[: len(requests)], shape)
        for slot, request in zip(free, requests, strict=False):
            self._slots[slot] = request
        self._admission, self._last_group = None, []

    def _step(self) -> None:
        self._fit_shape()
        max_steps = _STEPS_BETWEEN_CHUNKS if self._admission else _STEPS_PER_RUN
        if any(request.streaming for request in self._steps):
            max_steps = 1
        until_ended = len(self._steps)
        if self._queues:
            free = self._max_slots() - len(self._steps)
            until_ended = max(1, self._refill_size() - free)
        elif self._may_shrink():
            until_ended = max(1, until_ended - len(self._slots) // 4)
        steps = self._device.run(self._slots, max_steps, until_ended)
        self._stats.decode_steps += steps
        self._steps = {request: done + steps for request, done in self._steps.items()}

    def _may_shrink(self) -> bool:
        lanes = len(self._slots) * self._kind.lanes
        return len(self._slots) >= 4 and lanes > 4 * self._limits.tuning.free_lanes

    def _fit_shape(self) -> Shape:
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
        if shape != current:
            kept = [slot for slot, request in enumerate(self._slots) if request is not None]
            if current is not None:
                self._device.reshape(shape, kept)
            self._slots = [self._slots[slot] for slot in kept] + [None] * (slots - len(kept))
            self._shape = shape
        return shape
