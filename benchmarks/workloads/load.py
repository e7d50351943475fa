"""The workload `load`: ten times the concurrent calls, and ten times the prompts for one input."""

import random

from benchmarks.bench import Bench
from benchmarks.models import Model
from benchmarks.protocol import Job
from benchmarks.trials import Trial

COUNTS = {"calls": (400, 4000), "prompts": (300, 3000)}
CASES = tuple(COUNTS)
INPUT_TOKENS, PROMPT_TOKENS, NEW_TOKENS = 16, 8, 4


def run(bench: Bench) -> None:
    trials = []
    for worker in bench.start_workers(prefix_cache=True):
        for case in filter(bench.wants, CASES):
            for count in COUNTS[case]:
                seeds = range(bench.repeats + 1)
                warm_up, *jobs = (make_job(bench.model, case, count, seed) for seed in seeds)
                trials.append(Trial(worker, jobs, f"{count} {case}", warm_up))
    bench.measure(trials)


def make_job(model: Model, case: str, count: int, seed: int) -> Job:
    """Each job has ids of its own, so that none finds another's work in the prefix cache."""
    rng = random.Random(f"{case} {count} {seed}")
    ordinary = sorted(set(range(1000)) - model.vocabulary.special_ids)
    inputs = [model.framed(rng.choices(ordinary, k=INPUT_TOKENS)) for _ in range(count)]
    if case == "calls":
        return Job(inputs, max_new_tokens=NEW_TOKENS, forced=True, concurrent=True)
    prompts = [rng.choices(ordinary, k=PROMPT_TOKENS) for _ in range(count)]
    return Job(inputs[:1] * count, prompts, max_new_tokens=NEW_TOKENS, forced=True)
