"""The queues and slots of one kind of request, and what the device should do next for them."""

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from t5x_lite.base import buckets
from t5x_lite.base.stats import Stats
from t5x_lite.engine.admission import ADMISSIONS, Admission
from t5x_lite.engine.limits import Limits, Shape
from t5x_lite.engine.plans import BatchKey, Decode, DecoderPass, Outcome, Plan, Release, Work
from t5x_lite.engine.prefix_cache import Block, Hit, PrefixCache
from t5x_lite.engine.request import Event, NewTokens, Request

# Between dispatches, new requests are admitted and cancelled ones leave.
_MAX_STEPS = 32
_STEPS_BETWEEN_CHUNKS = 4
_LOOKAHEAD = 256


def _group_size(slots: int) -> int:
    """A running batch is refilled in groups of one size, so that one program serves."""
    return buckets.power_of_two(slots // 8)


class Batch:
    def __init__(
        self, key: BatchKey, example: Request, limits: Limits, prefixes: PrefixCache, stats: Stats
    ) -> None:
        self._key, self._prefixes, self._stats = key, prefixes, stats
        self._lanes, self._admission_type = example.lanes, ADMISSIONS[type(example)]
        self._limits = limits
        self._limits_if_shared = {False: limits, True: limits.for_sharing()}
        self._callers: dict[Request, Hashable] = {}
        self._requests_of: dict[Hashable, set[Request]] = {}
        # A plain dict is slow to find its first item once many have been taken from the front.
        self._queues = collections.OrderedDict[Hashable, collections.deque[Request]]()
        self._admission: Admission | None = None
        self._shape: Shape | None = None
        self._running: dict[Any, int] = {}
        """How many new tokens each request in a slot has."""
        self._staged: dict[Request, Any] = {}
        self._decodes_next = False
        self._max_entries = limits.max_entries

    @property
    def idle(self) -> bool:
        return not (self._queues or self._admission or self._shape)

    @property
    def entries(self) -> int:
        """How much of the device's memory its cache holds."""
        return self._shape.entries if self._shape else 0

    @property
    def load(self) -> tuple[int, int, int]:
        """How many requests are waiting, how many have started, and how many slots it holds."""
        waiting = self._num_waiting()
        return waiting, len(self._callers) - waiting, self._shape.slots if self._shape else 0

    def has(self, caller: Hashable) -> bool:
        return caller in self._requests_of

    def has_others_than(self, caller: Hashable) -> bool:
        return len(self._requests_of) > self.has(caller)

    def add(self, caller: Hashable, requests: Iterable[Request]) -> None:
        """Queues the longest first: like lengths share a batch, and short ones fill the gaps."""
        lengths = self._limits.input_lengths

        def size(request: Request) -> tuple[int, ...]:
            length = request.input.length
            return buckets.fit(lengths, length), len(request.prompt), length

        ordered = sorted(requests, key=size, reverse=True)
        self._queues.setdefault(caller, collections.deque()).extend(ordered)
        self._callers |= dict.fromkeys(ordered, caller)
        self._requests_of.setdefault(caller, set()).update(ordered)

    def cancel(self, caller: Hashable) -> set[Request]:
        """Drops the caller's requests, and returns them."""
        self._queues.pop(caller, None)
        if requests := set(self._requests_of.get(caller, ())):
            self._remove(requests)
        return requests

    def plan(self, max_entries: int, *, is_shared: bool) -> Plan:
        """The next piece of work, which need not be run. `max_entries` is the share of memory."""
        self._max_entries, self._limits = max_entries, self._limits_if_shared[is_shared]
        if self._shape and not self._running:
            self._shape = None
            return Release(self._key)
        while not self._running or (
            not self._decodes_next and (self._admission or self._admissible())
        ):
            admission = self._admission = self._admission or self._admit()
            admission.limits = self._limits
            if not admission.staged:
                return admission.encode()
            if admission.remaining:
                return admission.next_pass()
            self._insert(admission)
        return self._decode()

    def upcoming(self) -> Iterator[Work]:
        """The plans that are likely to follow the present one, with other shapes."""
        admission, shape, lanes = self._admission, self._shape, self._lanes
        if admission and not admission.staged:
            if admission.remaining:
                yield admission.next_pass()
            if admission.takes_slots:
                present = self._running | dict.fromkeys(admission.requests, 0)
                yield Decode(self._fitting_shape(present), list(present), self._key.compile_keys)
        elif shape and any(
            request.entries_after(min(count + _MAX_STEPS + 1, request.max_new_tokens))
            > shape.capacity
            and count >= _MAX_STEPS
            for request, count in self._running.items()
        ):
            larger = self._limits.shape(shape.slots, lanes, shape.input_length, shape.capacity + 1)
            yield Decode(larger, list(self._running), self._key.compile_keys)

    def cost(self, plan: Plan, outcome: Outcome) -> float:
        """The work that a plan did, in tokens."""
        if isinstance(plan, Decode):
            lanes = plan.shape.slots * self._lanes
            return outcome.steps * max(lanes, self._limits.tuning.free_lanes)
        return 0 if isinstance(plan, Release) else plan.cost

    def record(self, plan: Plan, outcome: Outcome) -> Sequence[Event]:
        admission = self._admission
        if isinstance(plan, Decode):
            self._decodes_next, self._staged = False, {}
            self._stats.decode_steps += outcome.steps
            self._running |= outcome.generated
            self._remove(
                {each.request for each in outcome.events if not isinstance(each, NewTokens)}
            )
        elif admission and not isinstance(plan, Release):
            admission.record(plan, outcome)
            # A long input or prompt must not stall the requests that are running.
            is_pass = isinstance(plan, DecoderPass)
            if not is_pass:
                self._hold_encodings(admission)
            self._decodes_next = admission.remaining > 0 if is_pass else not admission.staged
            if admission.takes_slots:
                self._stats.prefill_calls += is_pass
            elif not admission.remaining:
                results = admission.results()
                self._remove(set(admission.requests))
                return results
        return outcome.events

    def fail(self, plan: Plan) -> set[Request]:
        """Drops the requests whose arrays a failed plan may have consumed, and returns them."""
        lost = set(self._running) if isinstance(plan, Decode) else set()
        if self._admission and not isinstance(plan, Decode):
            lost = set(self._admission.uncancelled)
        self._remove(lost)
        return lost

    def _remove(self, requests: set[Request]) -> None:
        for request in filter(self._callers.__contains__, requests):
            caller = self._callers.pop(request)
            self._requests_of[caller].remove(request)
            if not self._requests_of[caller]:
                del self._requests_of[caller]
        self._running = {r: count for r, count in self._running.items() if r not in requests}
        self._staged = {r: row for r, row in self._staged.items() if r not in requests}
        if self._admission:
            self._admission.uncancelled -= requests
            if not self._admission.uncancelled:
                self._admission = None

    def _waiting(self, count: int) -> list[tuple[Hashable, Request]]:
        """The next requests, from each caller in turn, so that a large job starves nobody."""
        first = itertools.islice(self._queues.items(), count)
        queues = [zip(itertools.repeat(caller), queue) for caller, queue in first]
        merged = itertools.chain.from_iterable(itertools.zip_longest(*queues))
        return list(itertools.islice(filter(None, merged), count))

    def _num_waiting(self) -> int:
        admitted = self._admission.uncancelled if self._admission else ()
        return len(self._callers) - len(self._running) - len(admitted)

    def _max_slots(self, newcomers: Sequence[Request] = ()) -> int:
        limits, lanes = self._limits, self._lanes
        waiting = (request for _, request in self._waiting(limits.max_slots(lanes)))
        present = [*self._running, *newcomers, *waiting]
        largest = limits.shape(
            1,
            lanes,
            max((r.input.length for r in present), default=1),
            max((r.max_entries for r in present), default=1),
        )
        return limits.max_slots(lanes, self._max_entries // largest.entries)

    def _refill_size(self) -> int:
        return _group_size(self._shape.slots) if self._shape else 1

    def _admissible(self) -> int:
        """How many requests to admit now."""
        waiting = self._num_waiting()
        if not waiting:
            return 0
        free = self._max_slots() - len(self._running)
        if waiting <= free or not self._running:
            return min(waiting, free)
        return self._refill_size() if free >= self._refill_size() else 0

    def _admit(self) -> Admission:
        admission_type, limits = self._admission_type, self._limits
        waiting = self._waiting(self._admissible())
        hits = {r: self._known(r) for _, r in waiting}
        # A group is either all encoded, or all restored from the prefix cache.
        known = hits[waiting[0][1]] is not None
        group = [(c, r) for c, r in waiting if (hits[r] is not None) == known]
        length = buckets.fit(limits.input_lengths, max(r.input.length for _, r in group))
        decoder_tokens = max(admission_type.decoder_tokens(r, limits) for _, r in group)
        rows = buckets.power_of_two(len(group), smallest=self._refill_size())
        rows = limits.admission_rows(rows, length, decoder_tokens)
        if (
            admission_type.takes_slots
            and not self._shape
            and rows < len(group) < self._num_waiting()
        ):
            # It takes several groups anyway, and the later ones would be padded to the first.
            rows = min(rows, _group_size(len(group)))
        for caller, request in group[:rows]:
            self._queues[caller].remove(request)
            if queue := self._queues.pop(caller):
                self._queues[caller] = queue
        requests = [request for _, request in group[:rows]]
        self._stats.admissions += admission_type.takes_slots
        found = {request: hit for request in requests if (hit := hits[request])}
        for request, hit in found.items():
            encoding = request.input.encoding
            if encoding and encoding.row is None:
                encoding.row = hit.block.rows[hit.row]
            if not hit.block.entries:  # The request's own `Encoding` has it.
                continue
            self._prefixes.touch(request, hit)
            self._stats.prefix_cache_tokens += hit.reused
            self._stats.prefix_cache_hits += 1
        return admission_type(requests, list(found.values()), rows, limits)

    def _known(self, request: Request) -> Hit | None:
        """Finds a row that has the request's input encoded. Only a search can reuse a prompt."""
        searches, encoding = self._admission_type.takes_slots, request.input.encoding
        if (searches or encoding) and (hit := self._prefixes.find(request)):
            return hit if searches else hit._replace(reused=0)
        return Hit(Block([encoding.row], 0), 0, (), 0) if encoding and encoding.row else None

    def _hold_encodings(self, admission: Admission) -> None:
        """Gives the rows that were just encoded to the inputs that ask for theirs."""
        remembered: list[Request] = []
        for request, row in zip(admission.requests, admission.staged, strict=False):
            if encoding := request.input.encoding:
                encoding.row = row
                bare = Request(input=request.input, start_token=request.start_token)
                remembered += [bare] * encoding.is_remembered
        # A job that is larger than the batch would only flush the cache.
        if len(remembered) == len(admission.requests) and not self._queues:
            self._prefixes.store(remembered, Block(admission.staged, admission.staged_bytes))

    def _insert(self, admission: Admission) -> None:
        """Starts the group's searches. The next `Decode` copies their rows into slots."""
        # A job that is larger than the batch would only flush the cache, unless its inputs repeat.
        coming = {request.input for _, request in self._waiting(_LOOKAHEAD)}
        useful = not coming or any(request.input in coming for request in admission.requests)
        encodings = (request.input.encoding for request in admission.requests)
        useful &= all(each.is_remembered for each in encodings if each)
        if admission.staged_bytes and useful:
            block = Block(admission.staged, admission.staged_bytes)
            self._prefixes.store(admission.requests, block)
        for request, row in zip(admission.requests, admission.staged, strict=True):
            if request in admission.uncancelled:
                self._running[request], self._staged[request] = 0, row
        self._admission = None
        self._shape = self._fitting_shape(self._running)
        self._decodes_next = any(request.streaming for request in self._running)

    def _decode(self) -> Decode:
        shape = self._shape = self._fitting_shape(self._running)
        lanes = shape.slots * self._lanes
        max_steps = min(_MAX_STEPS, max(1, self._limits.tuning.dispatch_tokens // lanes))
        if self._admission:
            max_steps = min(max_steps, _STEPS_BETWEEN_CHUNKS)
        # Beside other requests, a stream gets its tokens a dispatch at a time, and costs nothing.
        if all(request.streaming for request in self._running):
            max_steps = 1
        until_ended = len(self._running)
        if self._queues:
            free = self._max_slots() - len(self._running)
            until_ended = max(1, self._refill_size() - free)
        elif self._may_shrink(shape):
            until_ended = max(1, until_ended - shape.slots // 4)
        requests, staged = list(self._running), dict(self._staged)
        return Decode(
            shape, requests, self._key.compile_keys, staged, max_steps, until_ended, self._key
        )

    def _may_shrink(self, shape: Shape) -> bool:
        lanes = shape.slots * self._lanes
        return shape.slots >= 4 and lanes > 4 * self._limits.tuning.free_lanes

    def _fitting_shape(self, running: dict[Any, int]) -> Shape:
        """Grows the shape when it must, and shrinks it only when that is worth a copy."""
        current, limits = self._shape, self._limits
        staging = self._admission.requests if self._admission else []
        present = len({*running, *staging})
        most = max(self._max_slots(staging), present)
        slots = min(buckets.power_of_two(present + self._num_waiting()), most)
        if current and slots < current.slots <= most:
            shrinks = self._may_shrink(current) and slots <= current.slots // 4
            slots = current.slots // 4 if shrinks else current.slots
        shape = limits.shape(
            slots,
            self._lanes,
            max(request.input.length for request in running),
            max(r.entries_after(max(count + 1, r.likely_steps)) for r, count in running.items()),
        )
        if current and slots == current.slots:
            # The next long request would soon need the last bucket back.
            one_bucket = shape[:2] == current[:2] and current.capacity <= 2 * shape.capacity
            if one_bucket or not self._queues:
                return Shape(*map(max, shape, current))
        return shape
