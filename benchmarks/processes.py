"""The driver's side of a worker process."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.protocol import OURS, BenchmarkError, Job, Outcome, Setup

CHECKOUT = Path(__file__).resolve().parent.parent


def child_environment(device: str, threads: int) -> dict[str, str]:
    paths = [str(CHECKOUT), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "OMP_NUM_THREADS": str(threads),
        "JAX_PLATFORMS": "cpu" if device == "cpu" else f"{device},cpu",
        # Several workers share one accelerator.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def tool_label(family: str, precision: str, versions: dict[str, str]) -> str:
    if family in OURS:
        name = "t5x_lite replay" if family == "replay" else "t5x_lite"
        return f"{name} {precision}, JAX {versions['jax']}"
    return f"{family.replace('ctranslate2', 'CTranslate2')} {precision}"


class Worker:
    """One tool in its own process, which is suspended between jobs so that no thread spins."""

    def __init__(
        self, setup: Setup, python: str = sys.executable, module: str = "benchmarks.worker"
    ) -> None:
        self.setup = setup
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
            loaded = self._ask(setup)
        except BaseException:
            self.close()
            raise
        self.load_seconds: float = loaded["load_seconds"]
        self.versions: dict[str, str] = loaded["versions"]
        self.device: str = loaded["device"]
        self.label = tool_label(setup.family, setup.precision, self.versions)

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
        self.jobs_run += 1
        return Outcome(**self._ask(job))

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.communicate()

    def _ask(self, message: Setup | Job) -> dict[str, Any]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        self._process.send_signal(signal.SIGCONT)
        try:
            print(json.dumps(dataclasses.asdict(message)), file=requests, flush=True)
            line = replies.readline()
        except BrokenPipeError:
            line = ""
        if not line:
            raise BenchmarkError(
                f"The worker of {self.setup.family}:{self.setup.precision} ended with status "
                f"{self._process.wait()}; any message of its own is above."
            )
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)
