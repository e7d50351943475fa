"""The scheduler, the prefix cache and the driver, on a device made of lists."""

import collections
import dataclasses
import random
import subprocess
import sys
import threading

import pytest

from t5x_lite.base import buckets
from t5x_lite.base.stats import Stats
from t5x_lite.engine.driver import Engine
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.prefix_cache import Block, PrefixCache
from t5x_lite.engine.request import Kind, Output, Request
from t5x_lite.engine.scheduler import Scheduler

GREEDY, BEAMS = Kind(False, 1), Kind(True, 4)


class ListDevice:
    """A staged row is (input, prefilled tokens). A request's output is what its row held."""

    def __init__(self, log):
        self.log, self.shape, self.rows = log, None, []

    def encode(self, inputs, rows, length):
        assert len(inputs) <= rows and max(map(len, inputs)) <= length
        self.log.append(("encode", rows, length))
        return [(tuple(source), ()) for source in inputs]

    def restore(self, sources, rows):
        self.log.append(("restore", rows))
        return [block[row] for block, row in sources]

    def prefill(self, staged, chunks, starts, size, capacity):
        self.log.append(("prefill", sum(map(len, chunks)), capacity))
        filled = []
        for (source, held), chunk, start in zip(staged, chunks, starts, strict=True):
            assert start <= len(held) and len(chunk) <= size and start + len(chunk) <= capacity
            filled.append((source, (*held[:start], *chunk)))
        return filled

    def size_in_bytes(self, staged):
        return sum(len(source) + len(held) for source, held in staged)

    def reshape(self, shape, kept_slots):
        self.log.append(("reshape",))
        kept = [self.rows[slot] for slot in kept_slots]
        self.shape, self.rows = shape, kept + [None] * (shape.slots - len(kept))

    def admit(self, staged, requests, slots, shape):
        self.log.append(("admit",))
        if self.shape is None:
            assert list(slots) == list(range(len(requests)))
            self.shape, self.rows = shape, [None] * shape.slots
        assert shape == self.shape
        for slot, request, (source, held) in zip(slots, requests, staged, strict=True):
            self.rows[slot] = [request, [*source, *held[: len(request.prompt)]], 0]

    def run(self, slots, max_steps, until_ended):
        rows = [row for row, request in zip(self.rows, slots, strict=True) if request]
        assert [row[0] for row in rows] == [request for request in slots if request]
        assert all(len(row[0].input) <= self.shape.input_length for row in rows)
        self.log.append(("run", self.shape, len(rows)))
        steps, running = 0, rows
        while running and steps < max_steps and len(rows) - len(running) < until_ended:
            if any(r.entries_after(done + 1) > self.shape.capacity for r, _, done in running):
                break
            steps += 1
            for row in running:
                row[2] += 1
                if row[2] == row[0].max_new_tokens:
                    row[0].outputs = [Output(row[1], [], 0.0, "length", False)]
            running = [row for row in running if row[0].outputs is None]
        assert steps
        return steps

    def clear(self):
        self.shape, self.rows = None, []


@dataclasses.dataclass
class Rig:
    engine: Engine
    log: list
    stats: Stats

    def run(self, *requests):
        self.log.clear()
        self.engine.submit(object(), requests)
        self.engine.work_until(lambda: all(request.over for request in requests))
        for request in requests:
            assert request.outputs[0].tokens == [*request.input, *request.prefill_tokens]
        return collections.Counter(entry[0] for entry in self.log)

    def ticks(self, count):
        remaining = iter([False] * 2 * count)
        self.engine.work_until(lambda: next(remaining, True))

    def logged(self, name):
        return [entry[1:] for entry in self.log if entry[0] == name]


def rig(cache_bytes=0, chunk_size=64, device=ListDevice, **limits):
    log, stats = [], Stats()
    limits = Limits(256, 1024, chunk_size, **limits)
    return Rig(Engine(limits, lambda kind: device(log), cache_bytes, stats), log, stats)


def request(source=(5,), prompt=(), steps=3, kind=GREEDY):
    return Request(tuple(source), tuple(prompt), steps, kind)


def test_the_scheduler_imports_no_jax():
    code = "import sys, t5x_lite.engine.driver; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_reaches_its_slot_whole(seed):
    rng = random.Random(seed)

    def some_buckets():
        return rng.choice([None, buckets.checked("", rng.sample(range(1, 200), rng.randrange(4)))])

    batch_size = rng.choice([None, 1, 3, 8, 20])
    setup = rig(
        rng.choice([0, 300, 10**6]),
        rng.choice([1, 7, 64]),
        prefill_buckets=some_buckets(),
        decode_buckets=some_buckets(),
        max_batch_size=batch_size,
        max_entries=rng.choice([500, 4000, 10**9]),
    )
    everything = []
    for _ in range(6):
        arrivals = [
            request(
                [rng.randrange(3)] * rng.choice([1, 2, 40, 200]),
                [rng.choice([7] * 30 + [8]) for _ in range(rng.choice([0, 1, 7, 8, 9, 70]))],
                rng.choice([1, 5, 50, 300]),
                rng.choice([GREEDY, BEAMS]),
            )
            for _ in range(rng.choice([1, 4, 60]))
        ]
        setup.engine.submit(rng.randrange(3), arrivals)
        everything += arrivals
        setup.ticks(rng.randrange(12))
        rng.choice(everything).cancelled = True
    setup.engine.work_until(lambda: all(each.over for each in everything))
    for each in everything:
        assert each.error is None
        assert each.cancelled or each.outputs[0].tokens == [*each.input, *each.prefill_tokens]
    assert max(shape.slots for shape, _ in setup.logged("run")) <= (batch_size or 128)


def test_admitting_sixteen_takes_as_many_calls_as_two():
    def calls(count):
        return rig().run(*(request([n] * (n + 1), [9] * (n + 1)) for n in range(count)))

    assert calls(16) == calls(2) == {"encode": 1, "prefill": 1, "admit": 1, "run": 1}


def test_a_finished_slot_is_refilled_while_the_others_go_on():
    setup = rig(max_batch_size=2)
    setup.run(request([1, 1], steps=40), *(request([n], steps=4) for n in range(10)))
    assert setup.stats.decode_steps == 40


def test_a_long_prompt_does_not_stall_a_running_request():
    setup = rig(chunk_size=16)
    setup.engine.submit("first", [request(steps=200)])
    setup.ticks(1)
    assert setup.run(request([6], [9] * 100))["prefill"] == 7
    order = "".join(entry[0][0] for entry in setup.log if entry[0] in ("prefill", "run"))
    assert "pp" not in order
    assert [capacity for _, capacity in setup.logged("prefill")] == [32, 32, 64, 64, 128, 128, 128]


def test_a_large_job_does_not_starve_a_later_caller():
    setup, job = rig(max_batch_size=4), [request([n % 50] * 9) for n in range(400)]
    setup.engine.submit("job", job)
    setup.ticks(3)
    setup.run(request())
    assert sum(each.over for each in job) < 30


def test_attention_reads_the_smallest_bucket_that_holds_the_context():
    setup = rig(decode_buckets=(8, 20, 600))
    setup.run(request(prompt=[9] * 5, steps=30))
    assert list(dict.fromkeys(shape.capacity for shape, _ in setup.logged("run"))) == [8, 20, 600]


def test_bucket_lists_are_sorted_clamped_and_completed():
    assert buckets.resolve(buckets.checked("", [64, 8, 5000, 8]), 100) == (8, 64, 100)
    assert buckets.resolve(None, 300) == (32, 64, 128, 300)
    assert buckets.resolve(None, 20) == (20,)
    with pytest.raises(ValueError, match="decode_buckets"):
        buckets.checked("decode_buckets", [8, 0])


@pytest.mark.parametrize(
    ("prompt", "prefilled"),
    [([1, 2], 0), ([1, 2, 3, 4], 0), ([1, 2, 3, 4, 5], 1), ([1, 9, 3, 4], 2), ([], 0)],
)
def test_only_what_is_not_cached_is_prefilled(prompt, prefilled):
    setup = rig(cache_bytes=100)
    setup.run(request(prompt=[1, 2, 3, 4]))
    assert setup.run(request(prompt=prompt))["encode"] == 0
    assert sum(count for count, _ in setup.logged("prefill")) == prefilled
    assert setup.stats.prefix_cache_tokens == len(prompt) - prefilled
    assert setup.run(request([6], prompt))["encode"] == 1


def test_requests_cached_by_different_calls_are_prefilled_together():
    setup = rig(cache_bytes=100)
    for source in range(8):
        setup.run(request([source], [1]))
    calls = setup.run(*(request([source], [1, 2, 3]) for source in range(8)))
    assert calls == {"restore": 1, "prefill": 1, "admit": 1, "run": 1}


def test_a_cancellation_in_the_middle_of_a_tick_harms_nobody(monkeypatch):
    setup, dropped, release = rig(), request(kind=BEAMS), Scheduler._release

    def release_then_cancel(self):
        release(self)
        dropped.cancelled = True

    monkeypatch.setattr(Scheduler, "_release", release_then_cancel)
    setup.engine.submit("other", [dropped])
    assert setup.run(request())["run"] == 1


def test_a_cancellation_between_any_two_looks_at_a_request_harms_nobody(monkeypatch):
    over, looks = Request.over.fget, collections.Counter()

    def cancel_after_some_looks(self):
        looks[self] -= 1
        self.cancelled |= looks[self] == 0
        return over(self)

    monkeypatch.setattr(Request, "over", property(cancel_after_some_looks))
    for count in range(1, 40):
        setup, dropped, waiting = rig(max_batch_size=1), request([5, 5], steps=300), request()
        looks[dropped] = count
        setup.engine.submit("other", [dropped, waiting])
        setup.ticks(30)
        assert waiting.outputs and waiting.error is None


def test_the_prefix_cache_drops_the_least_recently_used():
    cache, (first, second, third) = PrefixCache(25), (request([n]) for n in range(3))
    cache.store([first], Block(None, 10))
    cache.store([second], Block(None, 10))
    cache.touch(first, cache.find(first))
    cache.store([third], Block(None, 10))
    cache.store([request([9])], Block(None, 26))
    assert [cache.find(each) is not None for each in (first, second, third)] == [True, False, True]
    cache.store([request([0], [4, 4])], Block(None, 12))
    assert cache.size == 22


@pytest.mark.parametrize("method", ["encode", "prefill", "admit", "run"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
def test_a_fault_at_any_call_leaves_the_engine_usable(method, fault):
    faults = [fault()]

    def once(self, *args):
        result = getattr(ListDevice, method)(self, *args)
        if faults:
            self.rows = None
            raise faults.pop()
        return result

    setup = rig(100, device=type("Faulty", (ListDevice,), {method: once}), max_batch_size=1)
    victim, bystander = request([1, 1], [2], steps=50), request([3], [2])
    setup.engine.submit("other", [victim, bystander])
    if fault is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            setup.engine.work_until(lambda: bystander.over)
    setup.engine.work_until(lambda: victim.over and bystander.over)
    assert bystander.outputs and isinstance(victim.error, MemoryError) == (fault is MemoryError)
    setup.run(request([4], [2]))


def test_threads_share_batches():
    setup, requests = rig(), [request([n], steps=100) for n in range(8)]
    submitted = threading.Barrier(8)

    def call(own):
        setup.engine.submit(own, [own])
        submitted.wait()
        setup.engine.work_until(lambda: own.over)

    threads = [threading.Thread(target=call, args=(each,)) for each in requests]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(each.outputs for each in requests) and setup.stats.decode_steps == 100
