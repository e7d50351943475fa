import dataclasses
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import t5x_lite
from t5x_lite.cli import main
from tests.cli.fake import FakePredictor

ROOT = Path(__file__).parents[2]


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The message of a run that failed, which must be a single line."""
        assert self.status != 0
        (line,) = self.err.splitlines()
        return line


@pytest.fixture
def fake(monkeypatch):
    predictor = FakePredictor()
    monkeypatch.setitem(vars(t5x_lite), "Predictor", predictor)
    return predictor


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        status = main(shlex.split(line))
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def start(tmp_path):
    """Starts a command line as a process, with the fake predictor unless `real`."""
    processes = []
    # A shell starts its background jobs with SIGINT ignored, which children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(line, *, real=False, env=(), **streams):
        command = "import sys; from t5x_lite.cli import main; sys.exit(main())"
        program = ["-c", command] if real else ["-m", "tests.cli.fake"]
        process = subprocess.Popen(
            [sys.executable, *program, *shlex.split(line)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT), **dict(env)},
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process:
            process.kill()
