"""The scheduler, the prefix cache and the engine's thread, on a device made of lists."""

import collections
import dataclasses
import random
import subprocess
import sys
import threading

import pytest

from t5x_lite.base import buckets, tuning
from t5x_lite.base.encoder_input import EncoderInput
from t5x_lite.base.stats import Stats
from t5x_lite.engine.connections import Connection, run
from t5x_lite.engine.core import Engine
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.plans import Outcome
from t5x_lite.engine.prefix_cache import Block, PrefixCache
from t5x_lite.engine.request import Failed, Finished, Output, ScoreRequest, SearchRequest
from t5x_lite.engine.scheduler import Scheduler
from t5x_lite.engine.thread import EngineThread
from t5x_lite.search.kind import SearchKind
from t5x_lite.search.processors.temperature import Temperature
from t5x_lite.search.state import SearchOptions

GREEDY, BEAMS, SCORING = SearchKind(False, 1), SearchKind(True, 4), None


class ListRunner:
    """A staged row is (input, prefilled tokens). A request's output is what its row held."""

    def __init__(self):
        self.log, self.shapes, self.rows, self.most_entries = [], {}, {}, 0

    def run(self, plan):
        name = type(plan).__name__.lower().replace("score", "prefill")
        fields = (
            plan if name == "release" else (getattr(plan, f.name) for f in dataclasses.fields(plan))
        )
        outcome = getattr(self, name)(*fields)
        self.log.append((name, plan))
        self.most_entries = max(self.most_entries, sum(s.entries for s in self.shapes.values()))
        return outcome

    def staged(self, rows, **more):
        return Outcome(rows, sum(len(source) + len(held) for source, held in rows), **more)

    def encode(self, shape, inputs, first, last, hidden):
        inputs = [each.key for each in inputs]
        assert len(inputs) <= shape.slots and max(map(len, inputs)) <= shape.input_length
        assert hidden == (first or None)
        if last < 1:
            return Outcome(hidden=last)
        return self.staged([(tuple(source), ()) for source in inputs])

    def prefill(self, shape, size, requests, staged, starts, shared):
        filled, log_probs = [], []
        for (source, held), request, start in zip(staged, requests, starts, strict=True):
            chunk = request.prefill_tokens[start : start + size]
            assert start <= len(held) and start + len(chunk) <= shape.capacity
            filled.append((source, (*held[:start], *chunk)))
            log_probs.append([-token for token in request.prompt[start : start + size]])
        return self.staged(filled, log_probs=log_probs)

    def decode(self, shape, requests, compile_keys, staged, max_steps, until_ended, batch):
        self.shapes[batch] = shape
        for request, (source, held) in staged.items():
            self.rows[request] = [request, [*source, *held[: len(request.prompt)]], 0]
        rows = [self.rows[request] for request in requests]
        assert len(rows) <= shape.slots
        assert all(request.input.length <= shape.input_length for request in requests)
        steps, running, events = 0, rows, []
        while running and steps < max_steps and len(events) < until_ended:
            if any(r.entries_after(done + 1) > shape.capacity for r, _, done in running):
                break
            steps += 1
            for row in running:
                row[2] += 1
                if row[2] == row[0].max_new_tokens:
                    events.append(Finished(row[0], [Output(row[1], [], 0.0)]))
            running = [row for row in running if row[2] < row[0].max_new_tokens]
        assert steps
        return Outcome(steps=steps, generated={r: done for r, _, done in rows}, events=events)

    def release(self, batch):
        self.shapes.pop(batch, None)
        return Outcome()


class Rig:
    def __init__(self, cache_bytes=0, chunk_size=64, runner=ListRunner, **limits):
        self.runner, self.stats, self.ended = runner(), Stats(), {}
        limits = Limits(
            2048, 1024, tuning.CPU, chunk_size, prefix_cache_bytes=cache_bytes, **limits
        )
        self.scheduler = Scheduler(limits, self.stats)
        self.engine = Engine(self.scheduler, self.runner.run)

    def steps(self, count=10**6, until=()):
        for _ in range(count):
            if self.scheduler.idle or (until and all(each in self.ended for each in until)):
                return
            for event in self.engine.step():
                assert self.ended.setdefault(event.request, event) is event

    def run(self, *requests):
        self.runner.log.clear()
        self.scheduler.add(object(), requests)
        self.steps(until=requests)
        assert all(map(self.is_whole, requests))
        return collections.Counter(name for name, _ in self.runner.log if name != "release")

    def is_whole(self, request):
        (output,) = self.ended[request].outputs
        if isinstance(request, ScoreRequest):
            return output.log_probs == [-token for token in request.prompt]
        return output.tokens == [*request.input.key, *request.prefill_tokens]

    def logged(self, wanted):
        return [plan for name, plan in self.runner.log if name == wanted]


def request(source=(5,), prompt=(), steps=3, kind=GREEDY, **fields):
    common = {"input": EncoderInput.of_ids(source), "start_token": 0, "prompt": tuple(prompt)}
    if kind is SCORING:
        return ScoreRequest(**common)
    options = SearchOptions(max_length=len(prompt) + steps)
    return SearchRequest(**common, kind=kind, options=options, **fields)


def test_the_scheduler_imports_no_jax():
    code = "import sys, t5x_lite.engine.thread; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_reaches_its_slot_whole(seed):
    rng = random.Random(seed)

    def some_buckets():
        return rng.choice([None, buckets.checked("", rng.sample(range(1, 200), rng.randrange(4)))])

    batch_size = rng.choice([None, 1, 3, 8, 20])
    setup = Rig(
        rng.choice([0, 300, 10**6]),
        rng.choice([1, 7, 64]),
        prefill_buckets=some_buckets(),
        decode_buckets=some_buckets(),
        max_batch_size=batch_size,
        max_entries=rng.choice([500, 4000, 10**9]),
    )
    callers, cancelled = [], set()
    for caller in range(6):
        arrivals = [
            request(
                [rng.randrange(3)] * rng.choice([1, 2, 40, 200, 700]),
                [rng.choice([7] * 30 + [8]) for _ in range(rng.choice([0, 1, 7, 8, 9, 70]))],
                rng.choice([1, 5, 50, 300]),
                rng.choice([GREEDY, BEAMS, SCORING]),
            )
            for _ in range(rng.choice([1, 4, 60]))
        ]
        setup.scheduler.add(caller, arrivals)
        callers.append(set(arrivals))
        setup.steps(rng.randrange(24))
        if rng.random() < 0.3:
            dropped = rng.randrange(len(callers))
            setup.scheduler.cancel(dropped)
            cancelled |= callers[dropped] - setup.ended.keys()
    setup.steps()
    assert setup.ended.keys() == set().union(*callers) - cancelled
    assert all(map(setup.is_whole, setup.ended)) and not setup.runner.shapes
    assert all(plan.shape.slots <= (batch_size or 128) for plan in setup.logged("decode"))


def test_all_kinds_of_search_share_one_memory_budget():
    setup = Rig(max_entries=20_000)
    kinds = [SearchKind(True, lanes) for lanes in (2, 3, 4, 5)]
    setup.run(*(request(steps=100, kind=kind) for kind in kinds for _ in range(100)))
    assert 10_000 < setup.runner.most_entries <= 20_000


def test_a_stream_adds_no_dispatch_to_its_batch():
    def dispatches(streaming):
        return Rig().run(request(steps=99, streaming=streaming), request([6], steps=99))["decode"]

    assert dispatches(True) == dispatches(False) < 10
    assert Rig().run(request(steps=99, streaming=True))["decode"] == 99


def test_a_stream_is_not_held_to_the_pace_of_a_large_batch_of_another_kind():
    setup, job = Rig(), [request([n], steps=500, kind=BEAMS) for n in range(32)]
    setup.scheduler.add("job", job)
    setup.steps(3)
    setup.run(request(steps=100, streaming=True))
    assert sum(plan.program.kind == BEAMS for plan in setup.logged("decode")) <= 2


def test_admitting_sixteen_takes_as_many_calls_as_two():
    def calls(count):
        return Rig().run(*(request([n] * (n + 1), [9] * (n + 1)) for n in range(count)))

    assert calls(16) == calls(2) == {"encode": 1, "prefill": 1, "decode": 1}


def test_a_long_job_is_encoded_in_groups_of_one_size():
    setup = Rig()
    setup.run(*(request([7] * 99, steps=1 + n % 9, kind=BEAMS) for n in range(100)))
    assert {plan.shape.slots for plan in setup.logged("encode")[:-1]} == {4}


@pytest.mark.parametrize("kind", [SCORING, GREEDY])
def test_an_empty_batch_is_filled_by_one_call_if_that_can_hold_it(kind):
    requests = [request([7] * 20, [5] * 6, 2 * (kind == GREEDY), kind) for _ in range(40)]
    assert Rig(max_batch_size=8).run(*requests)["encode"] == 5


def test_a_finished_slot_is_refilled_while_the_others_go_on():
    setup = Rig(max_batch_size=2)
    setup.run(request([1, 1], steps=40), *(request([n], steps=4) for n in range(10)))
    assert setup.stats.decode_steps == 40


def test_a_long_prompt_does_not_stall_a_running_request():
    setup = Rig(chunk_size=16)
    setup.scheduler.add("first", [request(steps=200)])
    setup.steps(3)
    assert setup.run(request([6], [9] * 100))["prefill"] == 7
    order = "".join(name[0] for name, _ in setup.runner.log if name in ("prefill", "decode"))
    assert "pp" not in order
    assert [p.shape.capacity for p in setup.logged("prefill")] == [32, 32, 64, 64, 128, 128, 128]


def test_a_large_job_does_not_starve_a_later_caller():
    setup, job = Rig(max_batch_size=4), [request([n % 50] * 9) for n in range(400)]
    setup.scheduler.add("job", job)
    setup.steps(6)
    setup.run(request())
    assert sum(each in setup.ended for each in job) < 30


@pytest.mark.parametrize(
    "job",
    [
        [request([n] * 40, steps=40, kind=BEAMS) for n in range(500)],
        [request([7] * 2000, [9] * 900, kind=BEAMS)],
    ],
    ids=["many", "long"],
)
def test_a_keystroke_waits_for_only_a_little_of_another_callers_work(job):
    setup = Rig(chunk_size=None)
    setup.scheduler.add("job", job)
    setup.steps(1)
    for typed in range(1, 12):
        setup.run(request([6] * 30, [9] * typed, steps=8, kind=BEAMS))
        theirs = [plan for _, plan in setup.runner.log if not _is_for(plan, (6,) * 30)]
        assert sum(map(_tokens, theirs)) <= 256
        setup.steps(1)
    setup.steps()
    assert all(map(setup.is_whole, job))


def _is_for(plan, source):
    return source in [
        *getattr(plan, "inputs", ()),
        *(r.input for r in getattr(plan, "requests", ())),
    ]


def _tokens(plan):
    if hasattr(plan, "inputs"):
        return sum(each.length for each in plan.inputs) * (plan.last - plan.first)
    if hasattr(plan, "max_steps"):
        return (
            len(plan.requests)
            * plan.program.kind.lanes
            * min(plan.max_steps, plan.requests[0].max_new_tokens)
        )
    return getattr(plan, "size", 0)


def test_a_call_does_not_wait_for_the_compilation_of_anothers_rules():
    setup, compiled = Rig(), []

    def is_ready(program):
        return bool(compiled) or not program.settings

    setup.engine = Engine(setup.scheduler, setup.runner.run, is_ready=is_ready)
    sampled = request(processors=(Temperature(1.0),))
    setup.scheduler.add("other", [sampled])
    setup.steps(1)
    assert setup.engine.step() is None
    setup.run(request([6]))
    compiled.append(True)
    setup.steps()
    assert setup.is_whole(sampled) and setup.scheduler.load == (0, 0, 0)


def test_attention_reads_the_smallest_bucket_that_holds_the_context():
    setup = Rig(decode_buckets=(8, 20, 600))
    setup.run(request(prompt=[9] * 5, steps=30))
    assert list(dict.fromkeys(p.shape.capacity for p in setup.logged("decode"))) == [8, 20, 600]


def test_a_batchs_programs_are_announced_ahead_of_need():
    setup, announced, surprises = Rig(), set(), []

    def carry_out(plan):
        if hasattr(plan, "shape") and (type(plan), plan.shape) not in announced:
            surprises.append(type(plan).__name__)
        return setup.runner.run(plan)

    setup.engine = Engine(setup.scheduler, carry_out, lambda program: announced.add(program[:2]))
    setup.run(request(prompt=[9] * 5, steps=600))
    assert surprises == ["Encode"] and len(announced) > 3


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
    setup = Rig(cache_bytes=100)
    setup.run(request(prompt=[1, 2, 3, 4]))
    assert setup.run(request(prompt=prompt))["encode"] == 0
    assert sum(len(prompt) - plan.starts[0] for plan in setup.logged("prefill")) == prefilled
    assert setup.stats.prefix_cache_tokens == len(prompt) - prefilled
    assert setup.run(request([6], prompt))["encode"] == 1


def test_requests_cached_by_different_calls_are_prefilled_together():
    setup = Rig(cache_bytes=100)
    for source in range(8):
        setup.run(request([source], [1]))
    calls = setup.run(*(request([source], [1, 2, 3]) for source in range(8)))
    assert calls == {"prefill": 1, "decode": 1}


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


@pytest.mark.parametrize("method", ["encode", "prefill", "decode"])
def test_a_fault_at_any_call_fails_only_its_own_requests(method):
    faults = [MemoryError()]

    def once(self, *args):
        result = getattr(ListRunner, method)(self, *args)
        if faults:
            self.rows = {}
            raise faults.pop()
        return result

    setup = Rig(100, runner=type("Faulty", (ListRunner,), {method: once}), max_batch_size=1)
    victim, bystander = request([1, 1], [2], steps=50), request([3], [2])
    setup.scheduler.add("other", [victim, bystander])
    setup.steps()
    assert isinstance(setup.ended[victim], Failed) and setup.is_whole(bystander)


def test_a_fault_in_the_scheduler_leaves_nobody_waiting():
    thread = EngineThread(Rig().engine)
    with pytest.raises(TypeError):
        run(thread, [request(steps=None)])
    assert run(thread, [request()])


EXIT_WHILE_FREEING = """
import threading, time, types
from t5x_lite.engine import compiler, thread

class Held:
    scheduler = types.SimpleNamespace(load=None, idle=True)

    def __call__(self):
        time.sleep(0.2)

    def __del__(self):
        freeing.set()
        time.sleep(0.3)
        print("freed")

freeing = threading.Event()
%s
freeing.wait()
"""


@pytest.mark.parametrize(
    "start", ["thread.EngineThread(Held())", "compiler.Compilation().start(Held(), urgent=True)"]
)
def test_a_process_outlasts_a_thread_that_is_freeing_its_arrays(start):
    code = EXIT_WHILE_FREEING % f"held = {start}; time.sleep(0.1); del held"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60) == b"freed\n"


def test_threads_share_batches():
    submitted = threading.Event()

    class Waiting(ListRunner):
        def encode(self, *plan):
            submitted.wait()
            return super().encode(*plan)

    setup, requests = Rig(runner=Waiting), [request([n], steps=100) for n in range(8)]
    thread, barrier, found = EngineThread(setup.engine), threading.Barrier(8, submitted.set), []

    def call(own):
        with Connection(thread) as connection:
            connection.submit([own])
            barrier.wait()
            found.extend(connection.outputs_of(own))

    callers = [threading.Thread(target=call, args=(each,)) for each in requests]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert len(found) == 8 and setup.stats.decode_steps == 100


def test_ctrl_c_at_any_line_of_a_caller_hangs_nobody():
    thread = EngineThread(Rig().engine)

    def interrupted_at(line):
        def trace(frame, event, argument):
            nonlocal line
            if event == "line" and (line := line - 1) == 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            run(thread, [request(), request()])
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)

    lines = 1
    while interrupted_at(lines):
        lines += 1
        other = threading.Thread(target=run, args=(thread, [request()]), daemon=True)
        other.start()
        other.join(30)
        assert not other.is_alive()
    assert lines > 30
