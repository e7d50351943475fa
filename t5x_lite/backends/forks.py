"""Refuses to start JAX in a forked process, where it would hang."""

import sys

import jax
import psutil

from t5x_lite.base.process import refuse_forked_child


def check_not_forked() -> None:
    """Raises if the parent used JAX before the fork, through this package or by itself."""
    refuse_forked_child()
    # This starts XLA's threads, unless JAX believes that they are running already.
    jax.devices()
    python_threads = len(sys._current_frames())
    refuse_forked_child(has_lost_threads=psutil.Process().num_threads() <= python_threads)
