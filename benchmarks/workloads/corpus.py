"""Translates NTREX from English to German, for speed on real lengths and for quality."""

import dataclasses
import functools
import logging
from typing import Any

from benchmarks.bench import Bench
from benchmarks.costs import job_cost
from benchmarks.processes import Worker
from benchmarks.protocol import Job, Outcome
from benchmarks.trials import Trial
from benchmarks.workloads.forced import TASK

logger = logging.getLogger(__name__)

FILES = ("ntrex/en.txt", "ntrex/de.txt")
CASES = ("early-stopping", "default-rule")
BATCH_SIZES = (4, 8, 16, 32, 64, 128)
SUBSET_SIZE = 128


def read_lines(bench: Bench, name: str) -> list[str]:
    return bench.data(name).read_text(encoding="utf-8").removesuffix("\n").split("\n")


def read_pairs(bench: Bench) -> list[tuple[str, str]]:
    return list(zip(*(read_lines(bench, name) for name in FILES), strict=True))


def read_sample(bench: Bench) -> list[tuple[str, str]]:
    """The pairs that `--every` leaves. Their number goes into the records."""
    pairs = read_pairs(bench)[:: bench.options.every]
    bench.variant = f"{len(pairs):,} sentences"
    return pairs


def with_task(pairs: list[tuple[str, str]]) -> list[str]:
    return [f"{TASK} {english}" for english, _ in pairs]


def run(bench: Bench) -> None:
    pairs = read_sample(bench)
    inputs = bench.model.encode_inputs(with_task(pairs))
    job = Job(inputs, num_beams=4, max_new_tokens=256)
    describe = functools.partial(_describe, bench, [german for _, german in pairs])
    trials = []
    for worker in bench.start_workers():
        if worker.is_ours:
            trials += _our_trials(bench, worker, job)
        else:
            size = bench.options.batch_size or best_batch_size(worker, job)
            trials.append(Trial(worker, [dataclasses.replace(job, batch_size=size)], CASES[0]))
    for trial in trials:
        trial.describe = functools.partial(describe, trial.jobs[0])
        trial.turn = bench.turn
    bench.measure(trials)


def _our_trials(bench: Bench, worker: Worker, job: Job) -> list[Trial]:
    trials: list[Trial] = []
    for case in filter(bench.wants, CASES):
        ruled = dataclasses.replace(job, early_stopping=case == "early-stopping")
        # One whole cold pass is enough: both rules meet the same shapes.
        short = bool(trials) or bench.options.short_warm_up
        warm_up_job = ruled.select(spread_of_lengths(job)) if short else None
        trials.append(Trial(worker, [ruled], case, warm_up_job))
    return trials


def _describe(bench: Bench, references: list[str], job: Job, outcome: Outcome) -> dict[str, Any]:
    import sacrebleu

    metric = sacrebleu.BLEU()
    translations = [bench.model.vocabulary.decode(tokens) for tokens in outcome.tokens]
    bleu = metric.corpus_score(translations, [references]).score
    unknown = bench.model.vocabulary.unk_id
    logger.info("  sacreBLEU %.2f:", bleu)
    return {
        "bleu": bleu,
        "bleu_signature": str(metric.get_signature()),
        "texts_with_unknown": sum(unknown in tokens for tokens in outcome.tokens),
        "batch_size": job.batch_size,
        "cost": job_cost(bench.model.config, job, outcome.longest),
    }


def _by_length(job: Job) -> list[int]:
    return sorted(range(len(job.inputs)), key=lambda row: len(job.inputs[row]))


def spread_of_lengths(job: Job) -> list[int]:
    """Rows from the longest to the shortest."""
    return _by_length(job)[:: -max(1, len(job.inputs) // SUBSET_SIZE)]


def middle_lengths(job: Job, count: int) -> list[int]:
    """Rows of about the median length, which batch with as little padding as the whole does."""
    start = max(0, (len(job.inputs) - count) // 2)
    return _by_length(job)[start : start + count]


def best_batch_size(worker: Worker, job: Job) -> int:
    """Walks from the middle of `BATCH_SIZES` to the size that is faster than both neighbours."""
    worker.run(job.select([0]))

    @functools.cache
    def seconds(index: int) -> float:
        """For each token of input, with enough rows for every core to have a batch."""
        size = BATCH_SIZES[index]
        subset = job.select(middle_lengths(job, max(SUBSET_SIZE, size * worker.setup.threads)))
        outcome = worker.run(dataclasses.replace(subset, batch_size=size))
        logger.info("  %s, batch %d: %.2f s", worker.label, size, *outcome.seconds)
        return outcome.seconds[0] / sum(map(len, subset.inputs))

    here = len(BATCH_SIZES) // 2
    while True:
        near = [index for index in (here, here - 1, here + 1) if 0 <= index < len(BATCH_SIZES)]
        best = min(near, key=seconds)
        if best == here:
            return BATCH_SIZES[here]
        here = best
