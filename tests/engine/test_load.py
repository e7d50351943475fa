"""Many callers, many prompts, a container's memory limit, and a fork."""

import queue
import random
import subprocess
import sys
import threading
import types

import psutil
import pytest

from t5x_lite.base import memory
from t5x_lite.engine.connections import Connection
from t5x_lite.engine.prefix_cache import Block, PrefixCache
from t5x_lite.engine.request import Finished
from t5x_lite.engine.thread import EngineThread
from t5x_lite.engine.trees import shared_length
from tests.engine.test_scheduler import Rig, request


class Caller:
    """Compares in Python, so that a search through all callers shows as lines run."""

    def __init__(self, events):
        self.events = events

    def __call__(self, event):
        self.events.put(event)

    def __eq__(self, other):
        return self is other

    def __hash__(self):
        return id(self)


def lines_run(calls, *, cancelled=()):
    """How many lines the engine's thread runs for calls that all arrive before it starts."""
    lines, submitted, events = 0, threading.Event(), queue.SimpleQueue()

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    threading.settrace(lambda *arguments: submitted.wait() and trace)
    try:
        thread = EngineThread(Rig(cache_bytes=10**9, max_batch_size=8).engine)
    finally:
        threading.settrace(None)
    for requests in calls:
        thread.submit(Caller(events), requests)
    for requests in cancelled:
        thread.submit(caller := Caller(events), requests)
        thread.cancel(caller)
    submitted.set()
    assert all(isinstance(events.get(timeout=60), Finished) for each in calls for _ in each)
    thread.close()
    return lines


LOADS = {
    "calls": lambda count: lines_run([[request([n])] for n in range(count)]),
    "streams": lambda count: lines_run([[request([n], streaming=True)] for n in range(count)]),
    "jobs": lambda count: lines_run([[request([n]) for _ in range(5)] for n in range(count)]),
    "cancelled calls": lambda count: lines_run(
        [[request([n])] for n in range(count)], cancelled=[[request()] for _ in range(count)]
    ),
    "prompts": lambda count: lines_run([[request(prompt=[7, n, 8]) for n in range(count)]]),
}


@pytest.mark.parametrize("load", LOADS)
def test_ten_times_the_load_is_about_ten_times_the_work(load):
    assert LOADS[load](1000) < 15 * LOADS[load](100)


def test_a_waiting_thread_does_not_poll():
    waits, connection = [], Connection(None)
    connection._events = types.SimpleNamespace(get=lambda timeout: waits.append(timeout))
    thread = threading.Thread(target=connection.next_event)
    thread.start()
    thread.join()
    connection.next_event()
    assert waits[0] > 60 and waits[1] < 1


def test_the_prefix_cache_finds_what_a_search_of_all_entries_does():
    rng, cache = random.Random(0), PrefixCache(30)
    for _ in range(1000):
        wanted = request([rng.randrange(2)], rng.choices([1, 2, 3], k=rng.randrange(7)))
        held = cache._rows.get(wanted.input.key, ())
        best = max((shared_length(each, wanted.prefill_tokens) for each in held), default=None)
        assert getattr(cache.find(wanted), "reused", None) == best
        assert not any(a != b and a == b[: len(a)] for a in held for b in held)
        cache.store([wanted], Block(None, 1))


V1, NO_LIMIT = "memory.limit_in_bytes", 2**63 - 4096


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": 2000}, 2000),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/", {"memory.max": "max", "memory.high": 1500}, 1500),
        ("0::/pod/job", {"pod/memory.max": 1000, "pod/job/memory.max": 3000}, 1000),
        ("0::/pod/job", {"pod/memory.max": "max", "pod/job/memory.max": 3000}, 3000),
        ("4:memory:/docker/a\n0::/", {f"memory/{V1}": 2000}, 2000),
        ("4:memory:/a/b", {f"memory/a/{V1}": 2000, f"memory/a/b/{V1}": NO_LIMIT}, 2000),
        ("4:memory:/\n3:cpu:/a", {f"memory/{V1}": NO_LIMIT, f"memory/a/{V1}": 5}, None),
    ],
)
def test_usable_memory_is_the_lowest_limit(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.usable_bytes(tmp_path) == (limit or psutil.virtual_memory().total)


@pytest.mark.parametrize("kernels", [True, False])
def test_the_batch_is_sized_by_the_container(byte_predictor, monkeypatch, kernels):
    if not kernels:
        monkeypatch.setenv("T5X_LITE_CPU_KERNELS", "off")
    roomy = byte_predictor()._runner.limits.max_entries
    tenth = memory.usable_bytes() // 10
    monkeypatch.setattr(memory.cgroups, "read_limits", lambda *_, **__: [[tenth]])
    assert byte_predictor()._runner.limits.max_entries == pytest.approx(roomy / 10, rel=0.1)


@pytest.mark.parametrize(
    ("usable", "given", "expected"),
    [(2**30, None, 2**26), (2**36, None, 2**28), (2**30, 2**29, 2**29)],
)
def test_the_prefix_cache_shrinks_in_a_small_container(
    byte_predictor, monkeypatch, usable, given, expected
):
    monkeypatch.setattr(memory, "usable_bytes", lambda: usable)
    assert byte_predictor(prefix_cache_bytes=given)._runner.limits.prefix_cache_bytes == expected


FORKS = """
import asyncio, multiprocessing, sys
import jax.numpy as jnp
import t5x_lite
from t5x_lite.vocabulary import ByteVocabulary

def load(function=t5x_lite.Predictor.from_pretrained):
    return function(sys.argv[1], vocabulary=ByteVocabulary())

def outcome(action):
    try:
        eval(action)
    except t5x_lite.Error as error:
        return "refused" if "spawn" in str(error) else str(error)
    return "done"

def in_fork(*actions):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(*pool.map_async(outcome, actions).get(100))

in_fork("load().score('a', 'b')")
jnp.ones(2).sum().item()
in_fork("load()", "load(t5x_lite.load)")
predictor = load()
in_fork(
    "load()", "predictor.generate('a')", "next(predictor.stream('a'))", "predictor.warm_up()",
    "asyncio.run(predictor.agenerate('a'))", "predictor.close()",
)
print(outcome("predictor.score('a', 'b')"))
"""


def test_a_fork_is_refused_once_the_parent_has_used_jax(byte_folder):
    printed = subprocess.check_output([sys.executable, "-c", FORKS, byte_folder], text=True)
    assert printed.splitlines() == ["done", "refused refused", "refused " * 5 + "done", "done"]
