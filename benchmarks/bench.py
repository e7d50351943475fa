"""What a workload is given: its model, its workers, and the means to time and record them."""

import argparse
import dataclasses
import logging
import statistics
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import results
from benchmarks.cache import converted
from benchmarks.models import Model
from benchmarks.processes import Worker
from benchmarks.protocol import OURS, BenchmarkError, Setup
from benchmarks.trials import Trial, take_turns
from t5x_lite.network.families import family_name

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
# In a run of many seconds, a shared machine's speed changes many times.
TURN_SECONDS = 3.0


@dataclasses.dataclass
class Session:
    """One invocation: its options, the workers that are up, and what has gone wrong."""

    options: argparse.Namespace
    shared_fields: results.Record
    workers: dict[tuple[Setup, str], Worker] = dataclasses.field(default_factory=dict)
    records: list[results.Record] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)

    def fail(self, message: str) -> None:
        """Machine time is dear, so the other measurements go on."""
        logger.error("FAILED: %s", message)
        self.failures.append(message)

    def close_workers(self) -> None:
        while self.workers:
            self.workers.popitem()[1].close()


@dataclasses.dataclass
class Bench:
    """One workload on one model."""

    session: Session
    workload: str
    model: Model
    tools: Sequence[tuple[str, str]]  # (family, precision)
    repeats: int
    variant: str = ""  # Set when the workload was cut down, so that it is not compared with whole.

    @property
    def options(self) -> argparse.Namespace:
        return self.session.options

    @property
    def turn(self) -> float | None:
        """For long runs. Suspending a process does not stop its queue on an accelerator."""
        return TURN_SECONDS if self.options.device == "cpu" else None

    def data(self, name: str) -> Path:
        return self.options.data / name

    def wants(self, case: str) -> bool:
        return not self.options.cases or case in self.options.cases

    def pythons(self, family: str) -> list[str]:
        return self.options.python if family in OURS else [sys.executable]

    def start_workers(self, *, prefix_cache: bool = False) -> list[Worker]:
        running = self.session.workers
        keys = [
            (self._setup(family, precision, prefix_cache), python)
            for family, precision in self.tools
            for python in self.pythons(family)
        ]

        def start(key: tuple[Setup, str]) -> None:
            try:
                worker = running[key] = Worker(*key)
                logger.info("  %s: loaded in %.1f s", worker.label, worker.load_seconds)
            except BenchmarkError as error:
                self.fail(str(error))

        self._each(start, [key for key in keys if not (key in running and running[key].is_alive)])
        return [running[key] for key in keys if key in running and running[key].is_alive]

    def warm_up(self, trials: Sequence[Trial]) -> None:
        def warm_up_worker(worker: Worker) -> None:
            for trial in trials:
                if trial.worker is worker:
                    trial.warm_up()

        self._each(warm_up_worker, dict.fromkeys(trial.worker for trial in trials))

    def measure(self, trials: Sequence[Trial]) -> None:
        self.warm_up(trials)
        for trial in take_turns(trials, self.repeats, self.options.budget):
            try:
                if trial.error:
                    raise BenchmarkError(trial.error)
                self.record(self._fields(trial) | trial.describe(trial.outcomes[-1]))
            except BenchmarkError as error:
                self.fail(f"{trial.name}: {error}")

    def record(self, fields: dict[str, Any]) -> None:
        where = {"model": self.model.name, "workload": self.workload, "variant": self.variant}
        self.session.records.append(self.session.shared_fields | where | fields)
        results.append(self.options.output, self.session.records[-1])
        if seconds := fields.get("seconds"):
            name = f"{fields['tool']} {fields['case']}"
            low, middle = min(seconds), statistics.median(seconds)
            logger.info(
                "  %-55s min %8.3f s  median %8.3f s  (%d)", name, low, middle, len(seconds)
            )

    def fail(self, message: str) -> None:
        self.session.fail(f"{self.workload} on {self.model.name}: {message}")

    def _setup(self, family: str, precision: str, prefix_cache: bool) -> Setup:
        vocabulary = self.model.vocabulary
        # Whisper's tools make their own start, which depends on the language.
        framing = None if self.model.config.reads_audio else vocabulary.framing()
        return Setup(
            family=family,
            precision=precision,
            model=converted(self.model.source, family, precision),
            threads=self.options.threads,
            device=self.options.device,
            prefix_cache=prefix_cache and family in OURS,
            start_id=framing.start if framing else 0,
            end_id=vocabulary.eos_id,
            padding_id=vocabulary.pad_id,
            forced_first=framing.forced_first if framing else (),
            random_vocabulary_size=vocabulary.vocab_size if self.model.is_random else None,
            is_t5=family_name(self.model.config) == "t5",
            reads_audio=self.model.config.reads_audio,
            checkout=str(self.options.baseline) if family == "baseline" else None,
        )

    def _each(self, function: Callable[[Item], None], items: Iterable[Item]) -> None:
        if self.options.concurrent:
            with ThreadPoolExecutor(max_workers=32) as pool:
                list(pool.map(function, items))
        else:
            for item in items:
                function(item)

    def _fields(self, trial: Trial) -> dict[str, Any]:
        worker, first, last = trial.worker, trial.first, trial.outcomes[-1]
        assert first is not None
        # A figure that other workers or earlier workloads have had a hand in is left out.
        alone, fresh = not self.options.concurrent, not self.options.reuse_workers
        return worker.fields | {
            "case": trial.case,
            "seconds": [round(seconds, 6) for seconds in trial.seconds],
            "new_tokens": sum(map(len, last.tokens)),
            "outputs": [zlib.crc32(repr(row).encode()) for row in trial.outcomes[0].tokens],
            "counts": trial.outcomes[0].counts,
            "load_seconds": worker.load_seconds if alone else None,
            "cold_seconds": sum(first.seconds) if alone and trial.first_was_cold else None,
            "cold_compilations": first.counts.get("compilations") if trial.first_was_cold else None,
            "peak_bytes": last.process_peak_bytes if fresh else None,
            "run_peak_bytes": trial.outcomes[0].run_peak_bytes,
            "device_peak_bytes": last.device_peak_bytes if fresh else None,
        }
