"""Summaries of news articles, with and without a prompt, and what fewer bits do to their scores."""

import dataclasses
import itertools

from benchmarks.bench import Bench
from benchmarks.protocol import Job
from benchmarks.trials import Trial
from benchmarks.workloads.corpus import read_lines
from benchmarks.workloads.forced import trials_of

FILES = ("ntrex/en.txt", "ntrex/documents.txt")
CASES = ("no-prompt", "prompt64")
ARTICLES = 4
NEW_TOKENS = PROMPT_TOKENS = 64


def articles(lines: list[str], documents: list[str]) -> list[str]:
    runs = itertools.groupby(zip(documents, lines, strict=True), key=lambda pair: pair[0])
    return [" ".join(line for _, line in run) for _, run in runs]


def run(bench: Bench) -> None:
    texts = articles(*(read_lines(bench, name) for name in FILES))[:ARTICLES]
    job = Job(bench.model.encode_inputs(texts), num_beams=4, max_new_tokens=NEW_TOKENS, forced=True)
    openings = [bench.model.encode(text)[:PROMPT_TOKENS] for text in texts]
    workers = bench.start_workers()
    for case in filter(bench.wants, CASES):
        prompted = case == "prompt64"
        trials = trials_of(
            bench, workers, dataclasses.replace(job, prompts=openings if prompted else None), case
        )
        for trial in trials:
            trial.turn = bench.turn
        bench.measure(trials)
        if not prompted:
            score_summaries(bench, [t for t in trials if t.worker.setup.family == "t5x_lite"])


def score_summaries(bench: Bench, trials: list[Trial]) -> None:
    """Records the mean log-probability that each precision gives to a token of float32's."""
    done = [trial for trial in trials if trial.outcomes]
    exact = next((trial for trial in done if trial.worker.setup.precision == "float32"), None)
    if exact is None:
        return
    forced = len(exact.worker.setup.forced_first)
    targets = [tokens[forced:] for tokens in exact.outcomes[0].tokens]
    for trial in done:
        log_probs = trial.worker.run(Job(exact.jobs[0].inputs, targets=targets)).log_probs
        mean = sum(log_probs) / sum(map(len, targets))
        bench.record(trial.worker.fields | {"case": f"{trial.case}, scored", "log_prob": mean})
