import dataclasses
import functools
import os
import sys
import types

import pytest

from benchmarks import bench, results
from benchmarks.__main__ import run_workloads
from benchmarks.options import parse_options
from benchmarks.processes import Worker, unpaused
from benchmarks.protocol import BenchmarkError, Job, Outcome, Setup
from benchmarks.trials import Trial, check_lengths, take_turns
from tests.benchmarks.test_workloads import EOS_ID, RANDOM

FakeWorker = functools.partial(Worker, module="tests.benchmarks.fake_worker")
JOB = Job([[5, EOS_ID], [6, EOS_ID]], max_new_tokens=3, forced=True)


def outcome(tokens, seconds=1.0):
    return Outcome([seconds], tokens, [len(row) for row in tokens], [], [], {}, 0, 0, None)


@pytest.fixture
def start():
    workers = []

    def start(fault=""):
        workers.append(FakeWorker(Setup("t5x_lite", "float32", fault)))
        return workers[-1]

    yield start
    for worker in workers:
        worker.close()


def run_greedy1(monkeypatch, tmp_path, faults, *more):
    def start(setup, python):
        return FakeWorker(dataclasses.replace(setup, model=faults.get(setup.family, "")), python)

    monkeypatch.setattr(bench, "Worker", start)
    output = tmp_path / "results.jsonl"
    arguments = f"greedy1 --tools t5x_lite transformers --repeats 2 --output {output}".split()
    arguments += more
    session = bench.Session(parse_options(arguments), results.describe_run("cpu", 1))
    run_workloads(session, RANDOM, ["greedy1"])
    return results.read(output), session.failures


def test_a_run_records_each_tool_without_its_warm_up(monkeypatch, tmp_path):
    (ours, peer), failures = run_greedy1(monkeypatch, tmp_path, {})
    assert not failures
    assert (ours["tool"], peer["tool"]) == ("t5x_lite float32, JAX 1.0", "transformers float32")
    assert len(ours["seconds"]) == len(peer["seconds"]) == 2
    assert ours["new_tokens"] == peer["new_tokens"] == 32
    assert ours["cold_seconds"] is not None and peer["cold_seconds"] is None
    assert str(tmp_path) not in str(ours)


@pytest.mark.parametrize(("fault", "words"), [("short", "new tokens"), ("crashes", "status 3")])
def test_a_faulty_tool_gets_no_record_and_the_others_go_on(monkeypatch, tmp_path, fault, words):
    records, (failure,) = run_greedy1(monkeypatch, tmp_path, {"transformers": fault})
    assert [record["family"] for record in records] == ["t5x_lite"]
    assert words in failure


def test_greedy_outputs_that_differ_fail_the_run(monkeypatch, tmp_path):
    _, (failure,) = run_greedy1(monkeypatch, tmp_path, {"transformers": "differs"})
    assert "transformers float32 gave [[9" in failure


def test_a_baseline_runs_the_other_checkouts_package_with_this_benchmark(monkeypatch, tmp_path):
    for package, code in {"t5x_lite": "__version__ = 'earlier'", "benchmarks": "1 / 0"}.items():
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(code)
    records, failures = run_greedy1(monkeypatch, tmp_path, {}, "--baseline", str(tmp_path))
    assert not failures
    assert [record["family"] for record in records] == ["t5x_lite", "baseline", "transformers"]
    assert records[1]["versions"]["t5x_lite"] == "earlier"


def test_an_idle_worker_is_suspended(start):
    worker = start("spins")
    assert os.WIFSTOPPED(os.waitpid(worker.pid, os.WUNTRACED)[1])
    assert worker.run(JOB).tokens == [[7, 7, 7]] * 2


def test_one_at_a_time_times_each_call_and_counts_only_its_own(start):
    worker = start()
    worker.run(JOB)
    result = worker.run(dataclasses.replace(JOB, one_at_a_time=True, max_new_tokens=[1, 2]))
    assert (len(result.seconds), result.counts, result.tokens) == (2, {"calls": 2}, [[7], [7, 7]])


@pytest.mark.skipif(sys.platform != "linux", reason="Memory is counted otherwise elsewhere.")
def test_peak_memory_is_the_workers_own_and_outlasts_the_run(start):
    worker = start("hungry")
    hungry, modest = worker.run(JOB), worker.run(JOB)
    assert 100e6 < hungry.run_peak_bytes <= modest.process_peak_bytes < 150e6


@pytest.mark.parametrize("row", [[7, 7], [7, 7, EOS_ID], [7, 7, 7, 7]])
def test_a_forced_count_must_be_met_exactly_and_without_eos(row):
    check_lengths(JOB, outcome([[7, 7, 7]] * 2), EOS_ID)
    with pytest.raises(BenchmarkError, match="Input 1"):
        check_lengths(JOB, outcome([[7, 7, 7], row]), EOS_ID)


def test_tools_take_turns_and_a_slow_one_stops_at_the_budget():
    turns = []

    def trial(name, seconds):
        def run(job, turn):
            turns.append(name)
            yield outcome([[7, 7, 7]] * 2, seconds)

        return Trial(types.SimpleNamespace(run_in_turns=run, setup=Setup("", "", "")), [JOB], name)

    done = take_turns([trial("quick", 1), trial("slow", 20)], repeats=3, budget=30)
    assert [trial.case for trial in done] == ["slow", "quick"]
    assert turns == ["quick", "slow", "quick", "slow", "quick"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("beam9", "unknown workload"),
        ("--tools transformers:int8", "unknown tool"),
        ("corpus", "needs --data"),
        ("startup --random base", "needs a real model"),
        ("beam8 --tools replay", "add one to --tools"),
        ("--baseline no-such-checkout", "not a checkout"),
        ("--tools baseline", "needs --baseline"),
        ("--repeats 0", "1 or more"),
        ("--python no-such-python", "not a program"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, words, capsys):
    with pytest.raises(SystemExit):
        parse_options(arguments.split())
    assert words in capsys.readouterr().err


def test_long_runs_are_cut_into_turns_and_each_gets_its_own_outcome(start):
    shared, other = start("slow"), start("slow")
    jobs = [dataclasses.replace(JOB, max_new_tokens=count) for count in (1, 2, 3)]
    trials = [Trial(w, [j], turn=0.01) for w, j in zip((shared, shared, other), jobs, strict=True)]
    trials[0].take_turn()
    assert trials[0].unfinished and not trials[0].outcomes
    assert set(take_turns(trials, repeats=1, budget=60)) == set(trials)
    assert [trial.outcomes[0].tokens[0] for trial in trials] == [[7], [7, 7], [7, 7, 7]]


def test_only_the_pauses_inside_a_call_are_taken_off_its_time():
    assert unpaused((10, 20), [(0, 5), (8, 11), (13, 15), (19, 30)]) == 6
