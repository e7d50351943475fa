"""Watches training: a progress bar, TensorBoard, and a stop when the loss is not finite."""

import collections
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from t5x_lite.base.errors import Error
from t5x_lite.data.runtime import ScalarWriter
from t5x_lite.jobs.console import progress_bar

logger = logging.getLogger(__name__)


class DivergenceError(Error, ArithmeticError):
    """The loss or the weights are no longer finite."""


def per_token(totals: Mapping[str, float]) -> dict[str, float]:
    tokens = max(totals["weight_sum"], 1.0)
    names = {"loss": "loss", "cross_entropy": "cross_entropy", "z_loss": "z_loss"}
    return {new: totals[old] / tokens for old, new in (names | {"correct": "accuracy"}).items()}


class Monitor:
    """Reads each step's metrics one step late, so that the devices never wait for the host."""

    def __init__(self, folder: Path, first_step: int, last_step: int) -> None:
        self._writer = ScalarWriter(folder) if jax.process_index() == 0 else None
        self._progress = progress_bar(last_step, "step", initial=first_step)
        self._last_step = last_step
        self._unread: tuple[int, Mapping[str, Any]] | None = None
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._learning_rate = 0.0
        self._reported_step, self._reported_time = first_step, time.monotonic()

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.catch_up()
        self._unread = step, metrics

    def catch_up(self) -> None:
        if self._unread is None:
            return
        (step, metrics), self._unread = self._unread, None
        values = {name: float(value) for name, value in jax.device_get(metrics).items()}
        if not math.isfinite(values["loss"]):
            raise DivergenceError(f"The loss of step {step} is {values['loss']}.")
        self._learning_rate = values.pop("learning_rate")
        for name, value in values.items():
            self._totals[name] += value
        self._progress.set_postfix(loss=f"{per_token(values)['loss']:.3f}", refresh=False)
        self._progress.update()

    def report(self, step: int) -> None:
        """Writes the means since the last report."""
        self.catch_up()
        steps, seconds = step - self._reported_step, time.monotonic() - self._reported_time
        scalars = per_token(self._totals) | {
            "learning_rate": self._learning_rate,
            "steps_per_second": steps / seconds,
            "target_tokens_per_step": self._totals["weight_sum"] / steps,
        }
        self.write("train", step, scalars)
        self._totals.clear()
        self._reported_step, self._reported_time = step, time.monotonic()

    def write(self, subfolder: str, step: int, scalars: Mapping[str, float]) -> None:
        if self._writer is not None:
            self._writer.write(subfolder, step, scalars)
            text = ", ".join(f"{name} {value:.4g}" for name, value in scalars.items())
            logger.info("%s, step %d of %d: %s", subfolder, step, self._last_step, text)

    def close(self) -> None:
        self._progress.close()
