"""Guards the process against a lost Ctrl-C, closed standard streams and use after a fork."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from t5x_lite.base.errors import ClosedError

INTERRUPTED = 130

_process_with_threads: int | None = None


def refuse_forked_child(*, has_lost_threads: bool = False) -> None:
    """Raises in a fork of a process that has called this. Call it before relying on JAX.

    A fork copies no threads, so the child would wait for JAX's and the engine's for good.
    """
    global _process_with_threads
    _process_with_threads = _process_with_threads or os.getpid()
    if has_lost_threads or _process_with_threads != os.getpid():
        raise ClosedError(
            "This process is a fork of one that had already used JAX, which cannot run in a fork. "
            "Start workers with 'spawn', as in multiprocessing.get_context('spawn'), and load a "
            "predictor in each. Or use one process: a predictor batches a list of inputs, and "
            "threads can share it."
        )


@contextlib.contextmanager
def interruptible(message: str) -> Iterator[None]:
    """Ctrl-C leaves the block as `KeyboardInterrupt`, or else ends the process with `message`.

    Code that is being imported may swallow the exception, or crash on it, and Python drops one
    that is raised in a finaliser or in JAX's garbage collection callback. So there the process
    ends at once, which our files survive as they do a kill.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupted = False
    usual_hook = sys.unraisablehook

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        interrupted = True
        if _is_importing(frame):
            _exit_now(message)
        raise KeyboardInterrupt

    def on_dropped(dropped: Any) -> None:
        if issubclass(dropped.exc_type, KeyboardInterrupt):
            _exit_now(message)
        usual_hook(dropped)

    signal.signal(signal.SIGINT, on_signal)
    sys.unraisablehook = on_dropped
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = usual_hook
        if interrupted:  # A library may have made another error of it.
            raise KeyboardInterrupt


def fill_closed_streams() -> None:
    """Otherwise the next file to be opened takes a closed stream's number, and gets its text."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    sys.stderr = sys.stderr or Path(os.devnull).open("w")  # noqa: SIM115


def _is_importing(frame: FrameType | None) -> bool:
    callers = traceback.walk_stack(frame)
    return any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in callers)


def _exit_now(message: str) -> NoReturn:
    with contextlib.suppress(OSError):
        os.write(2, f"{message}\n".encode())
    os._exit(INTERRUPTED)
