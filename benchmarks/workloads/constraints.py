"""The cost of a constraint: beside the same steps without one, and beside transformers' trie."""

import csv
import dataclasses
import functools
import json
import random
from typing import Any

from benchmarks.bench import Bench
from benchmarks.models import Model
from benchmarks.protocol import BenchmarkError, Job, Outcome
from benchmarks.trials import Trial

FILES = ("banking77/categories.json", "banking77/test.csv")
CASES = ("labels", "labels-beam4", "names", "json-sampling", "json-beam4")
BATCH = 8
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string"},
        "product": {"enum": ["card", "transfer", "account", "cash"]},
        "urgent": {"type": "boolean"},
        "amount": {"type": "integer"},
    },
    "required": ["topic", "product", "urgent", "amount"],
}


def generated_names(count: int) -> list[str]:
    """Distinct two-word names of random syllables."""
    generator = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvz" for vowel in "aeiou"]

    def word() -> str:
        return "".join(generator.choices(syllables, k=generator.randint(2, 3))).capitalize()

    names: set[str] = set()
    while len(names) < count:
        names.add(f"{word()} {word()}")
    return sorted(names)


def make_jobs(bench: Bench) -> dict[str, Job]:
    labels = [name.replace("_", " ") for name in json.loads(bench.data(FILES[0]).read_bytes())]
    with bench.data(FILES[1]).open(encoding="utf-8", newline="") as file:
        questions = [row["text"] for row in csv.DictReader(file)]
    questions = questions[:: max(1, len(questions) // BATCH)][:BATCH]

    def ask(instruction: str, **options: Any) -> Job:
        inputs = bench.model.encode_inputs([f"{instruction} {text}" for text in questions])
        return Job(inputs, max_new_tokens=64, early_stopping=False, **options)

    jobs = {
        "labels": ask("What does this customer want?", choices=labels),
        "labels-beam4": ask("What does this customer want?", choices=labels, num_beams=4),
        "names": ask("Who should answer this?", choices=generated_names(100_000)),
        "json-sampling": ask("Describe this request as JSON.", schema=SCHEMA, temperature=1.0),
        "json-beam4": ask("Describe this request as JSON.", schema=SCHEMA, num_beams=4),
    }
    return jobs


def run(bench: Bench) -> None:
    jobs = {case: job for case, job in make_jobs(bench).items() if bench.wants(case)}
    workers = bench.start_workers()
    trials = []
    for case, job in jobs.items():
        describe = functools.partial(check_outputs, bench.model, job)
        for worker in workers:
            if worker.is_ours:
                trial = Trial(worker, [job], case, describe=describe)
                trials += (
                    [trial, *unconstrained(trial)] if worker.setup.family == "t5x_lite" else [trial]
                )
            elif job.choices:
                tokens = [bench.model.encode(choice) for choice in job.choices]
                by_trie = dataclasses.replace(job, choices=None, choice_tokens=tokens)
                trials.append(Trial(worker, [by_trie], case, describe=describe))
    bench.measure(trials)


def unconstrained(constrained: Trial) -> list[Trial]:
    """The same search with no constraint, each row forced to the length that it had."""
    constrained.warm_up()
    if constrained.first is None:
        return []
    worker, job, case = constrained.worker, constrained.jobs[0], constrained.case
    free = dataclasses.replace(
        job, choices=None, schema=None, forced=True, max_new_tokens=constrained.first.longest
    )
    if job.num_beams > 1:
        # A beam search goes on after its last hypothesis ends. Only the batch's count of steps is
        # known, so one row makes it up: the free search does no more work than the other did.
        steps = constrained.first.counts["decode_steps"]
        free = lengthened(free, steps - worker.run(free).counts["decode_steps"])
    return [Trial(worker, [free], f"{case}, unconstrained")]


def lengthened(job: Job, steps: int) -> Job:
    limits = list(job.limits)
    limits[limits.index(max(limits))] += max(0, steps)
    return dataclasses.replace(job, max_new_tokens=limits)


def check_outputs(model: Model, job: Job, outcome: Outcome) -> dict[str, Any]:
    """A search that ignored its choices would be quick for the wrong reason."""
    if job.choices:
        if strays := set(map(model.vocabulary.decode, outcome.tokens)) - set(job.choices):
            raise BenchmarkError(f"These outputs are not among the choices: {sorted(strays)}.")
    elif not outcome.counts["grammar_checks"] + outcome.counts["grammar_masks"]:
        raise BenchmarkError("The grammar was never consulted.")
    return {"ended": sum(tokens[-1:] == [model.vocabulary.eos_id] for tokens in outcome.tokens)}
