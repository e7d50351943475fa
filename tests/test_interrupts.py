"""Ctrl-C ends a command with status 130, whatever the code that it lands in makes of it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A stand-in for JAX, which gets the signal while it is imported and hides it.
SWALLOWS = """
import signal
try:
    signal.raise_signal(signal.SIGINT)
except BaseException:
    pass
"""
IN_A_FINALISER = """
class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
Garbage()
"""
AS_ANOTHER_ERROR = """
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    raise RuntimeError("failed") from None
"""
COMMAND = "import sys; from t5x_lite.cli import main; sys.exit(main())"
WHILE_LOADING = """
import signal, sys, t5x_lite
from tests.cli.fake import FakePredictor, main
t5x_lite.Predictor = predictor = FakePredictor()
predictor.from_pretrained = lambda *_, **__: exec(sys.argv[1], {"signal": signal}) or predictor
sys.exit(main(sys.argv[2:]))
"""
PREDICT = ["predict", "a", "-o", "out.txt", "--overwrite"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", COMMAND, *PREDICT],
        ["-c", COMMAND, "export", "model", "exported"],
        ["-m", "t5x_lite.train"],
        ["-c", WHILE_LOADING, IN_A_FINALISER, *PREDICT],
        ["-c", WHILE_LOADING, AS_ANOTHER_ERROR, *PREDICT],
    ],
    ids=["predict", "export", "job", "finaliser", "another error"],
)
def test_ctrl_c_is_never_lost(tmp_path, arguments):
    (tmp_path / "jax.py").write_text(SWALLOWS)
    (tmp_path / "out.txt").write_text("precious\n")
    # A shell starts its background jobs with SIGINT ignored, which children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "interrupted" in line.lower()) == (130, True)
    assert (tmp_path / "out.txt").read_text() == "precious\n"
