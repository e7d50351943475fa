"""Whisper on short clips: utterances with and without hints, digits, and parity."""

import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks import word_errors
from benchmarks.bench import Bench
from benchmarks.processes import Worker
from benchmarks.protocol import BenchmarkError, Job, Outcome
from benchmarks.trials import Trial

logger = logging.getLogger(__name__)

FILES = ("speech/transcripts.jsonl",)
CASES = ("plain", "hints")
BEAMS = 5
SEARCHES = {"greedy": 1, "beam5": BEAMS}
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_NO_LIMIT = 10**9  # Whisper has its own, for each window.
_START_TOKENS = 4
_WARM_UP_CLIPS = 12

Row = dict[str, Any]


def read_set(bench: Bench, name: str) -> list[Row]:
    if not bench.model.config.reads_audio:
        raise BenchmarkError("It needs a Whisper model.")
    lines = bench.data(FILES[0]).read_text(encoding="utf-8").splitlines()
    rows = [row for row in map(json.loads, lines) if row["set"] == name]
    return [row | {"path": str(bench.data("speech") / row["file"])} for row in rows]


def read_sample(bench: Bench, name: str, noun: str) -> list[Row]:
    rows = read_set(bench, name)[:: bench.options.every]
    bench.variant = f"{len(rows)} {noun}"
    return rows


def job_for(paths: Sequence[str], **more: Any) -> Job:
    return Job([[] for _ in paths], recordings=list(paths), max_new_tokens=_NO_LIMIT, **more)


@functools.cache
def normaliser(source: str) -> Callable[[str], list[str]]:
    """Whisper's normaliser for English, with the model's own list of spellings."""
    import transformers

    tokenizer = transformers.WhisperTokenizer.from_pretrained(source)
    return lambda text: tokenizer.normalize(text).split()


def steered(workers: Sequence[Worker]) -> list[Worker]:
    """The cases that are about quality run in one mode of ours and one of the peer's: the last."""
    last = {worker.setup.family: worker for worker in workers}
    return [last[family] for family in ("t5x_lite", "faster-whisper") if family in last]


def trial_of(bench: Bench, worker: Worker, job: Job, case: str, **more: Any) -> Trial:
    # Suspending a worker would not stop the program that it has started.
    turn = None if worker.setup.family == "whisper.cpp" else bench.turn
    job = dataclasses.replace(job, batch_size=bench.options.batch_size)
    return Trial(worker, [job], case, turn=turn, **more)


def run_utterances(bench: Bench) -> None:
    rows = read_sample(bench, "librispeech", "utterances")
    plain = job_for([row["path"] for row in rows], num_beams=BEAMS)
    hinted = dataclasses.replace(plain, hints=[row["biasing_words"] for row in rows])
    words = normaliser(bench.model.source)
    # The normaliser splits "anon's" in two, and the longer part is the rare one.
    lists = [
        {max(words(each), key=len, default="") for each in row["biasing_words"]} for row in rows
    ]

    def describe(outcome: Outcome) -> dict[str, Any]:
        texts = (words(row["text"]) for row in rows), map(words, outcome.texts)
        rates = word_errors.error_rates(list(zip(*texts, lists, strict=True)))
        logger.info("  %s:", ", ".join(f"{name} {rate:.2f}%" for name, rate in rates.items()))
        return rates | {"transcripts": outcome.texts}

    def trial(worker: Worker, job: Job, case: str) -> Trial:
        sample = job.select(_spread(rows)) if bench.options.short_warm_up else None
        return trial_of(bench, worker, job, case, warm_up_job=sample, describe=describe)

    workers = bench.start_workers()
    with_hints = steered(workers) if bench.wants("hints") else []
    trials = [
        trial(each, plain, "beam5") for each in (workers if bench.wants("plain") else with_hints)
    ]
    bench.measure([*trials, *(trial(each, hinted, "beam5, hints") for each in with_hints)])


def _spread(rows: Sequence[Row]) -> list[int]:
    """Some rows, from the longest to the shortest."""
    order = sorted(range(len(rows)), key=lambda row: -rows[row]["seconds"])
    return order[:: -(-len(rows) // _WARM_UP_CLIPS)]


def run_digits(bench: Bench) -> None:
    rows = read_sample(bench, "digits", "digits")
    paths, words = [row["path"] for row in rows], normaliser(bench.model.source)
    for worker in bench.start_workers():
        answers = {"free": worker.run(job_for(paths, num_beams=BEAMS)).texts}
        if worker.is_ours:
            rankings = worker.run(job_for(paths, choices=list(DIGITS), ranks=True)).texts
            answers["rank"] = [json.loads(each)[0] for each in rankings]
        for case, texts in answers.items():
            right = sum(words(a) == words(row["text"]) for a, row in zip(texts, rows, strict=True))
            found = {"accuracy": 100 * right / len(rows), "transcripts": texts}
            bench.record(worker.fields | {"case": f"digits, {case}", **found})


def run_parity(bench: Bench) -> None:
    """Both tools get transformers' greedy tokens for their logits, and their own features."""
    rows = read_sample(bench, "librispeech", "utterances")
    workers = bench.start_workers()
    if [each.is_ours for each in workers].count(True) != 1 or len(workers) != 2:
        raise BenchmarkError("It needs one mode of t5x_lite, and transformers.")
    peer, ours = sorted(workers, key=lambda worker: worker.is_ours)
    paths = [row["path"] for row in rows]
    searches = {name: beams for name, beams in SEARCHES.items() if bench.wants(name)}
    found = {
        name: ours.run(job_for(paths, num_beams=beams, is_plain_search=True)).tokens
        for name, beams in searches.items()
    }
    differing: dict[str, list[str]] = {name: [] for name in searches}
    errors = {"features": 0.0, "logits": 0.0}
    for index, path in enumerate(paths):
        for name, beams in searches.items():
            (tokens,) = peer.run(job_for([path], num_beams=beams)).tokens
            if found[name][index] != tokens[_START_TOKENS:]:
                differing[name].append(rows[index]["file"])
            if name == "greedy":
                forced = job_for([path], targets=[tokens[:-1]])
                first, second = (np.load(each.run(forced).texts[0]) for each in workers)
                with first, second:
                    for key in errors:  # Unlike max, this keeps a NaN.
                        gap = np.abs(first[key] - second[key]).max()
                        errors[key] = float(np.maximum(errors[key], gap))
    for name, files in differing.items():
        counts = {"texts": len(rows), "equal_texts": len(rows) - len(files), "differing": files}
        more = {f"{key}_error": value for key, value in errors.items() if name == "greedy"}
        versions = {"versions": ours.versions | peer.versions}
        bench.record(ours.fields | versions | {"case": name} | counts | more)
