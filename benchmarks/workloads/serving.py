"""Many clients at once, and a typist beside a large job."""

import dataclasses
import functools
import itertools
import statistics
from typing import Any

from benchmarks.bench import Bench
from benchmarks.protocol import Job, Outcome
from benchmarks.trials import Trial
from benchmarks.workloads.corpus import read_pairs, read_sample, with_task
from benchmarks.workloads.engine import typing_sessions

CLIENTS, JOB_SENTENCES = 16, 500


def run_serve(bench: Bench) -> None:
    job = Job(
        bench.model.encode_inputs(with_task(read_sample(bench))), num_beams=4, max_new_tokens=256
    )
    trials = []
    for worker in bench.start_workers():
        own = (
            job if worker.setup.family == "t5x_lite" else dataclasses.replace(job, clients=CLIENTS)
        )
        trials.append(Trial(worker, [own]))
    for trial in trials:
        trial.describe = functools.partial(_describe, trials[0])
    bench.measure(trials)


def _describe(reference: Trial, outcome: Outcome) -> dict[str, Any]:
    pairs = (
        list(zip(reference.first.tokens, outcome.tokens, strict=True)) if reference.first else []
    )
    return {"equal_texts": sum(a == b for a, b in pairs), "texts": len(pairs)} | _latencies(outcome)


def _latencies(outcome: Outcome) -> dict[str, Any]:
    if not any(outcome.latencies):
        return {}
    cuts = statistics.quantiles(outcome.latencies, n=100, method="inclusive")
    return {f"latency_{percent}": cuts[percent - 1] for percent in (50, 95, 99)}


def run_contention(bench: Bench) -> None:
    pairs = read_pairs(bench)
    warm_up, typed = itertools.islice(typing_sessions(bench.model, pairs), 2)
    cases = {
        "typing": [],
        "typing, beside a job": bench.model.encode_inputs(with_task(pairs[-JOB_SENTENCES:])),
    }

    def describe(outcome: Outcome) -> dict[str, Any]:
        return _latencies(outcome) | {"seconds_to_idle": float(outcome.texts[-1])}

    trials = []
    for worker in bench.start_workers(prefix_cache=True):
        for number, (case, background) in enumerate(cases.items()):
            # Each has an input of its own, so that none finds another's prompts in the cache.
            first, second = (
                dataclasses.replace(
                    job,
                    inputs=[each[number:] for each in job.inputs],
                    one_at_a_time=False,
                    background=background,
                )
                for job in (warm_up, typed)
            )
            trials.append(Trial(worker, [second], case, first, describe))
    bench.measure(trials)
