"""Watches training: a progress bar, TensorBoard, and a stop when the loss is not finite."""

import collections
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from t5x_lite.base.errors import Error
from t5x_lite.data.runtime import ScalarWriter
from t5x_lite.jobs.console import progress_bar

logger = logging.getLogger(__name__)

PER_TOKEN = {name: name for name in ("loss", "cross_entropy", "z_loss")} | {"correct": "accuracy"}
"""The sums that a step returns, and the names of their means over the target tokens."""
SILENT_SECONDS = 30


class DivergenceError(Error, ArithmeticError):
    """The loss or the weights are no longer finite."""


def per_token(totals: Mapping[str, float]) -> dict[str, float]:
    tokens = max(totals["weight_sum"], 1.0)
    return {name: totals[total] / tokens for total, name in PER_TOKEN.items()}


class Monitor:
    """Reads each step's metrics one step late, so that the devices never wait for the host."""

    def __init__(self, folder: Path, first_step: int, last_step: int) -> None:
        self._writer = ScalarWriter(folder) if jax.process_index() == 0 else None
        self._bar: tqdm | None = None
        self._first_step, self._last_step = first_step, last_step
        self._unread: tuple[int, Mapping[str, Any]] | None = None
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._learning_rate = 0.0
        self._reported_step = first_step
        self._reported_time = self._logged_time = self._first_step_time = time.monotonic()

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.catch_up()
        self._unread = step, metrics
        if step == self._first_step + 1:
            self.catch_up()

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
        self._show(step, f"loss {per_token(self._totals)['loss']:.3f}")

    def _show(self, step: int, loss: str) -> None:
        """Moves the bar. Where no bar is shown, as in a log file, it writes a line now and then."""
        if self._bar is None:
            # The clock starts here, so that compiling does not count towards the time left.
            self._first_step_time = time.monotonic()
            self._log("train", step, loss)
            self._bar = progress_bar(self._last_step, "step", initial=step, postfix=loss)
            return
        self._bar.set_postfix_str(loss, refresh=False)
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._logged_time > SILENT_SECONDS:
            self._log("train", step, loss)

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
        self._log(subfolder, step, ", ".join(f"{name} {x:.4g}" for name, x in scalars.items()))

    def _log(self, subject: str, step: int, text: str) -> None:
        self._logged_time = time.monotonic()
        if self._first_step + 1 < step < self._last_step:
            pace = (self._logged_time - self._first_step_time) / (step - self._first_step - 1)
            text += f"; {tqdm.format_interval(pace * (self._last_step - step))} left"
        if self._writer is not None:
            logger.info("%s, step %d of %d: %s", subject, step, self._last_step, text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
