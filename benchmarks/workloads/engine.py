"""Workloads for the engine: a prompt that grows, a generous limit, and a long stream of inputs."""

import dataclasses
import itertools
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.models import Model
from benchmarks.processes import Worker
from benchmarks.protocol import BenchmarkError, Job
from benchmarks.trials import Trial
from benchmarks.workloads.corpus import read_pairs, with_task
from benchmarks.workloads.forced import TASK

TYPED_TOKENS = 100
TIGHT_LIMIT, GENEROUS_LIMIT = 32, 1024
# Each is a number of beams and whether to stop early.
SEARCHES = {"greedy": (1, False), "beam4-early": (4, True), "beam4": (4, False)}
SCALING_INPUTS = 128
COPIES = {"1x": 1, "10x": 10}


def run_typing(bench: Bench) -> None:
    # Each repeat, and the warm-up, has a text of its own, so none finds another's in the cache.
    sessions = typing_sessions(bench.model, read_pairs(bench))
    warm_up, *jobs = itertools.islice(sessions, bench.repeats + 1)
    if len(jobs) < bench.repeats:
        raise BenchmarkError(f"The data has text for only {len(jobs)} repeats.")
    workers = bench.start_workers(prefix_cache=True)
    trials = [Trial(worker, jobs, warm_up_job=warm_up) for worker in workers]
    # A shorter input, so that these do not find the others' prompts in the cache either.
    first, *others = (
        dataclasses.replace(
            job, inputs=[row[1:] for row in job.inputs], forced=False, alternatives=5
        )
        for job in (warm_up, *jobs)
    )
    ours = [worker for worker in workers if worker.setup.family == "t5x_lite"]
    bench.measure(trials + [Trial(worker, others, "alternatives", first) for worker in ours])


def typing_sessions(model: Model, pairs: list[tuple[str, str]]) -> Iterator[Job]:
    """Joins sentences until their translation has 100 tokens, then reveals it word by word."""
    english = german = ""
    for source, target in pairs:
        english, german = f"{english} {source}".strip(), f"{german} {target}".strip()
        if len(model.encode(german)) < TYPED_TOKENS:
            continue
        words = german.split()
        typed = (model.encode(" ".join(words[: count + 1])) for count in range(len(words)))
        prompts = [prompt for prompt in typed if len(prompt) <= TYPED_TOKENS]
        inputs = model.encode_inputs([f"{TASK} {english}"]) * len(prompts)
        yield Job(inputs, prompts, num_beams=4, max_new_tokens=8, forced=True, one_at_a_time=True)
        english = german = ""


def run_limit(bench: Bench) -> None:
    model = bench.model
    near = [
        pair for pair in read_pairs(bench) if abs(len(model.encode(pair[1])) - TIGHT_LIMIT) <= 2
    ]
    candidates = model.encode_inputs(with_task(near))
    trials = []
    for worker in bench.start_workers():
        for search in filter(bench.wants, SEARCHES):
            num_beams, early_stopping = SEARCHES[search]
            job = Job(candidates, num_beams=num_beams, early_stopping=early_stopping)
            for limited in same_output_under_both_limits(worker, job):
                trials.append(Trial(worker, [limited], f"{search}, limit {limited.limits[0]}"))
    bench.measure(trials)


def same_output_under_both_limits(worker: Worker, candidates: Job) -> tuple[Job, Job]:
    """The first input that ends by itself just inside the tight limit, alike under both."""
    for row in range(len(candidates.inputs)):
        tight = dataclasses.replace(candidates.select([row]), max_new_tokens=TIGHT_LIMIT)
        generous = dataclasses.replace(tight, max_new_tokens=GENEROUS_LIMIT)
        (tokens,) = worker.run(tight).tokens
        ends_in_time = len(tokens) >= TIGHT_LIMIT - 2 and tokens[-1] == worker.setup.end_id
        if ends_in_time and worker.run(generous).tokens == [tokens]:
            return tight, generous
    raise BenchmarkError(f"No output of {worker.label} ends at about {TIGHT_LIMIT} tokens.")


def run_scaling(bench: Bench) -> None:
    inputs = bench.model.encode_inputs(with_task(read_pairs(bench)[:SCALING_INPUTS]))
    trials = [
        Trial(worker, [Job(inputs, max_new_tokens=16, copies=COPIES[case])], case)
        for worker in bench.start_workers()
        for case in filter(bench.wants, COPIES)
    ]
    bench.measure(trials)
