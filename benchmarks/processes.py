"""The driver's side of a worker process."""

import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.protocol import OURS, BenchmarkError, Job, Outcome, Setup

CHECKOUT = Path(__file__).resolve().parent.parent
Span = tuple[float, float]  # On the monotonic clock, which all processes share.


def unpaused(span: Span, pauses: list[Span]) -> float:
    start, end = span
    return end - start - sum(max(0, min(end, last) - max(start, first)) for first, last in pauses)


def child_environment(device: str, threads: int, checkout: Path = CHECKOUT) -> dict[str, str]:
    paths = [str(checkout), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        # Otherwise the current folder would come before `checkout`.
        "PYTHONSAFEPATH": "1",
        "OMP_NUM_THREADS": str(threads),
        "JAX_PLATFORMS": "cpu" if device == "cpu" else f"{device},cpu",
        # Several workers share one accelerator.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def tool_label(family: str, precision: str, versions: dict[str, str]) -> str:
    if family in OURS:
        name = family if family == "t5x_lite" else f"t5x_lite {family}"
        return f"{name} {precision}, JAX {versions['jax']}"
    return f"{family.replace('ctranslate2', 'CTranslate2')} {precision}"


class Worker:
    """One tool in its own process, which is suspended between jobs so that no thread spins."""

    def __init__(
        self, setup: Setup, python: str = sys.executable, module: str = "benchmarks.worker"
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self.setup = setup = dataclasses.replace(setup, scratch=self._scratch.name)
        self.jobs_run = 0
        # In a group of its own, a suspended worker is hung up on if the driver is killed.
        self._process = subprocess.Popen(
            [python, "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=child_environment(setup.device, setup.threads),
            process_group=0,
        )
        try:
            (loaded,) = filter(None, self._ask(setup, None, []))
        except BaseException:
            self.close()
            raise
        self.load_seconds: float = loaded["load_seconds"]
        self.versions: dict[str, str] = loaded["versions"]
        self.device: str = loaded["device"]
        self.label = tool_label(setup.family, setup.precision, self.versions)

    @property
    def fields(self) -> dict[str, Any]:
        """What every record of this tool says of it."""
        tool = {"tool": self.label, "family": self.setup.family, "precision": self.setup.precision}
        return tool | {"versions": self.versions, "device": self.device}

    @property
    def is_ours(self) -> bool:
        return self.setup.family in OURS

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def pid(self) -> int:
        return self._process.pid

    def run(self, job: Job) -> Outcome:
        (outcome,) = filter(None, self.run_in_turns(job, None))
        return outcome

    def run_in_turns(self, job: Job, turn: float | None) -> Iterator[Outcome | None]:
        """Yields None, suspended, after each `turn` seconds of work; then the outcome."""
        self.jobs_run += 1
        pauses: list[Span] = []
        for reply in self._ask(job, turn, pauses):
            if reply is None:
                yield None
            else:
                yield Outcome([unpaused(span, pauses) for span in reply.pop("spans")], **reply)

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.communicate()
        self._scratch.cleanup()

    def _ask(
        self, message: Setup | Job, turn: float | None, pauses: list[Span]
    ) -> Iterator[dict[str, Any] | None]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        self._process.send_signal(signal.SIGCONT)
        try:
            print(json.dumps(dataclasses.asdict(message)), file=requests, flush=True)
            while not select.select([replies], [], [], turn)[0]:
                self._process.send_signal(signal.SIGSTOP)
                paused = time.monotonic()
                yield None
                pauses.append((paused, time.monotonic()))
                self._process.send_signal(signal.SIGCONT)
            line = replies.readline()
        except BrokenPipeError:
            line = ""
        if not line:
            raise BenchmarkError(
                f"The worker of {self.setup.family}:{self.setup.precision} ended with status "
                f"{self._process.wait()}; any message of its own is above."
            )
        self._process.send_signal(signal.SIGSTOP)
        yield json.loads(line)
