"""Warms up and times a set of trials, taking turns, and checks what each run produced."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.processes import Worker
from benchmarks.protocol import BenchmarkError, Job, Outcome

logger = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Trial:
    """One tool on one case: what to run, and then what it gave."""

    worker: Worker
    jobs: Sequence[Job]  # Repeat i runs job i, and starts again when they run out.
    case: str = ""
    warm_up_job: Job | None = None  # None means the first job.
    # Checks an outcome, raising BenchmarkError, and returns further fields for the record.
    describe: Callable[[Outcome], dict[str, Any]] = lambda outcome: {}
    turn: float | None = None  # A long run is suspended after this many seconds, for the others.
    unfinished: Iterator[Outcome | None] | None = None
    first: Outcome | None = None
    first_was_cold: bool = False
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    error: str | None = None

    @property
    def name(self) -> str:
        return f"{self.worker.label} {self.case}".strip()

    @property
    def seconds(self) -> list[float]:
        return [seconds for outcome in self.outcomes for seconds in outcome.seconds]

    def warm_up(self) -> None:
        """Ours must compile every shape. A peer has only to touch its weights and threads."""
        if self.first or self.error:
            return
        job = self.warm_up_job or self.jobs[0]
        if self.worker.is_ours:
            self.first_was_cold = self.worker.jobs_run == 0 and self.warm_up_job is None
        elif self.worker.setup.device == "cpu":
            job = dataclasses.replace(job.select([0]), prompts=None, max_new_tokens=2)
        self.first = next(self._run(job, None))
        if self.first:
            logger.info("  %s: warm-up %.2f s", self.name, sum(self.first.seconds))

    def take_turn(self) -> None:
        """One run, or the next `turn` seconds of one."""
        job = self.jobs[len(self.outcomes) % len(self.jobs)]
        self.unfinished = self.unfinished or self._run(job, self.turn)
        if outcome := next(self.unfinished):
            self.outcomes.append(outcome)
        if outcome or self.error:
            self.unfinished = None

    def _run(self, job: Job, turn: float | None) -> Iterator[Outcome | None]:
        try:
            for outcome in self.worker.run_in_turns(job, turn):
                if outcome:
                    check_lengths(job, outcome, self.worker.setup.end_id)
                yield outcome
        except BenchmarkError as error:
            self.error = str(error)
            yield None


def check_lengths(job: Job, outcome: Outcome, end_id: int) -> None:
    """A tool that made fewer or more tokens than the others did other work."""
    if len(outcome.tokens) != len(job.inputs):
        raise BenchmarkError(f"{len(job.inputs)} inputs gave {len(outcome.tokens)} outputs.")
    for row, (tokens, limit) in enumerate(zip(outcome.tokens, job.limits, strict=True)):
        made = len(tokens) - tokens.count(end_id) if job.forced else len(tokens)
        if made > limit or (job.forced and made != limit):
            raise BenchmarkError(f"Input {row} got {made} new tokens, not {limit}.")


def take_turns(trials: Sequence[Trial], repeats: int, budget: float) -> Iterator[Trial]:
    """Runs the trials in rounds, so that a slow spell falls on all; yields each when it is done.

    A trial is done after `repeats` runs, or once its runs have taken `budget` seconds.
    """
    waiting = list(trials)
    while waiting:
        for trial in list(waiting):
            if any(t.unfinished and t.worker is trial.worker for t in waiting if t is not trial):
                continue
            if not trial.error:
                trial.take_turn()
            if trial.error or len(trial.outcomes) >= repeats or sum(trial.seconds) >= budget:
                waiting.remove(trial)
                yield trial
