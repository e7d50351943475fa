"""The infer job beside `t5x-lite predict`: the same sentences and the same search."""

import functools
from typing import Any

from benchmarks.bench import Bench
from benchmarks.protocol import Job, Outcome
from benchmarks.trials import Trial
from benchmarks.workloads.corpus import read_sample, with_task

# The job searches as T5X does, so the command is told to do the same.
BEAMS = {"greedy": 1, "beam4": 4}
LIMIT = 128


def run(bench: Bench) -> None:
    texts = with_task(read_sample(bench))
    inputs, workers = bench.model.encode_inputs(texts), bench.start_workers()
    for case in filter(bench.wants, BEAMS):
        job = Job(inputs, texts=texts, num_beams=BEAMS[case], max_new_tokens=LIMIT)
        trials = [Trial(worker, [job], case, turn=bench.turn) for worker in workers]
        for trial in trials:
            trial.describe = functools.partial(agreement, trials[0])
        bench.measure(trials)


def agreement(reference: Trial, outcome: Outcome) -> dict[str, Any]:
    """How many texts equal those of the first tool's warm-up."""
    if reference.first is None:
        return {}
    pairs = list(zip(reference.first.texts, outcome.texts, strict=True))
    return {"equal_texts": sum(one == other for one, other in pairs), "texts": len(pairs)}
