"""`python -m tests.cli.killing FOLDER ARGS` kills the command at every point that matters.

For each point, it copies FOLDER to FOLDER-<n>, and runs the command there with the fake predictor
until a SIGKILL. Files change only in a few kinds of call, so it dies before and after each of
those. Forking spares each run Python's start-up.
"""

import itertools
import os
import shutil
import signal
import sys

import t5x_lite
from t5x_lite.cli import main
from t5x_lite.cli.parser import build_parsers
from tests.cli.fake import FakePredictor

CHANGES = {"open", "write", "flush", "truncate", "replace"}


def run_until(point, arguments):
    calls = itertools.count()

    def watch(frame, event, function):
        is_change = event in ("c_call", "c_return") and function.__name__ in CHANGES
        is_on_text = isinstance(getattr(function, "__self__", None), str | bytes)
        if is_change and not is_on_text and next(calls) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    return main(arguments)


if __name__ == "__main__":
    t5x_lite.Predictor = FakePredictor()
    build_parsers()  # This imports the commands, once for all the runs.
    folder, *arguments = sys.argv[1:]
    for point in itertools.count():
        copy = shutil.copytree(folder, f"{folder}-{point}")
        if not (child := os.fork()):
            os.chdir(copy)
            os._exit(run_until(point, arguments))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            sys.exit(status)
