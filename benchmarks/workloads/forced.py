"""Workloads of a fixed shape, in which every tool must make the same number of new tokens."""

import dataclasses
import itertools
import random
from collections.abc import Sequence

from benchmarks.bench import Bench
from benchmarks.costs import job_cost
from benchmarks.models import Model
from benchmarks.processes import Worker
from benchmarks.protocol import Job, Tokens
from benchmarks.trials import Trial

TASK = "translate English to German:"
ENGLISH = """The ferry leaves the harbour at seven in the morning, and in good weather it reaches
the island before the shops open. Most of the passengers work at the hospital or the school, and
they know each other by name. In winter the crossing can take twice as long, because the captain
must wait for the wind to drop. The council has talked about a bridge for thirty years, but nobody
has found the money, and many of the older people are glad of that. They say that the island would
lose its quiet if cars could come and go at any hour of the night."""
GERMAN = """Die Fähre verlässt den Hafen um sieben Uhr morgens, und bei gutem Wetter erreicht sie
die Insel, bevor die Geschäfte öffnen. Die meisten Fahrgäste arbeiten im Krankenhaus oder in der
Schule und kennen einander mit Namen. Im Winter kann die Überfahrt doppelt so lange dauern, weil
der Kapitän warten muss, bis der Wind nachlässt."""


@dataclasses.dataclass(frozen=True)
class Shape:
    input_lengths: Sequence[int]
    num_beams: int
    prompt_length: int = 0
    new_tokens: int = 32


SHAPES = {
    "greedy1": Shape([32], num_beams=1),
    "beam8": Shape(range(22, 65, 6), num_beams=4),
    "prompt8": Shape([256] * 8, num_beams=4, prompt_length=256),
    "long1": Shape([1024], num_beams=4, new_tokens=256),
    "wide8": Shape(range(22, 65, 6), num_beams=16),
    "batch256": Shape([*range(22, 65, 6)] * 32, num_beams=4),
}


def make_job(shape: Shape, model: Model) -> Job:
    if model.is_random:
        ordinary = sorted(set(range(model.config.vocab_size)) - model.vocabulary.special_ids)
        ids = random.Random(0).choices(ordinary, k=2000)
        task, english, german = [], ids[:1000], ids[1000:]
    else:
        task, english, german = (model.encode(" ".join(t.split())) for t in (TASK, ENGLISH, GERMAN))
    taken = len(model.framed(task))
    bodies = excerpts(english, [length - taken for length in shape.input_lengths])
    prompts = excerpts(german, [shape.prompt_length] * len(bodies))
    return Job(
        inputs=[model.framed([*task, *body]) for body in bodies],
        prompts=prompts if shape.prompt_length else None,
        num_beams=shape.num_beams,
        max_new_tokens=shape.new_tokens,
        forced=True,
    )


def excerpts(passage: list[int], lengths: Sequence[int]) -> Tokens:
    """Each starts at another place, so that no two rows have work in common."""
    starts = (row * len(passage) // len(lengths) for row in range(len(lengths)))
    return [
        list(itertools.islice(itertools.cycle(passage), start, start + length))
        for start, length in zip(starts, lengths, strict=True)
    ]


def trials_of(bench: Bench, workers: Sequence[Worker], job: Job, case: str = "") -> list[Trial]:
    cost = job_cost(bench.model.config, job, job.limits)
    return [Trial(worker, [job], case, describe=lambda _: {"cost": cost}) for worker in workers]


def run(bench: Bench) -> None:
    job = make_job(SHAPES[bench.workload], bench.model)
    trials = trials_of(bench, bench.start_workers(), job)
    bench.measure(trials)
    if job.num_beams == 1:
        exact = [trial for trial in trials if trial.worker.setup.precision == "float32"]
        check_greedy_outputs(bench, [trial for trial in exact if trial.outcomes])


def check_greedy_outputs(bench: Bench, trials: Sequence[Trial]) -> None:
    """Beam searches differ in their details, but in float32 there is one greedy output."""
    for trial in trials[1:]:
        tokens, expected = trial.outcomes[0].tokens, trials[0].outcomes[0].tokens
        if tokens != expected:
            bench.fail(f"{trial.name} gave {tokens}, but {trials[0].name} gave {expected}.")
