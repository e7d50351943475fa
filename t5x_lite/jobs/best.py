"""Keeps the checkpoint with the best validation metric, in `best/` inside the model folder."""

import itertools
import logging
import math
from collections.abc import Collection, Mapping
from pathlib import Path

import jax
from jax.experimental import multihost_utils

from t5x_lite.base.errors import InputError
from t5x_lite.jobs.progress import Progress
from t5x_lite.training import TrainState

logger = logging.getLogger(__name__)

_LOWER_IS_BETTER = ("loss", "cross_entropy", "z_loss")


class BestCheckpoint:
    """`step` is that of the best checkpoint so far, or -1."""

    def __init__(self, progress: Progress, metric: str) -> None:
        self._progress, self._metric = progress, metric
        mode = progress.save_config.best_mode or ("min" if metric in _LOWER_IS_BETTER else "max")
        self._sign = 1 if mode == "max" else -1
        saved = progress.checkpoints.in_subfolder("best", keep=1)
        if not progress.resumes:
            _set_aside(saved.model_dir)
        self.step = max(saved.steps(), default=-1) if progress.resumes else -1
        self._value = -self._sign * math.inf
        if self.step >= 0:
            best = saved.read_description(self.step).extra.get("best", {})
            if metric not in best:
                raise InputError(
                    f"{saved.model_dir} holds the best checkpoint by another metric than "
                    f"{metric!r}. Move it away, or set BEST_METRIC as before."
                )
            self._value = best[metric]

    def check_is_among(self, names: Collection[str]) -> None:
        if self._metric not in names:
            known = f"Choose from {', '.join(names)}."
            advice = known if names else "Set VALIDATION_FILE, and an EVAL_PERIOD above 0."
            raise InputError(
                f"BEST_METRIC is {self._metric!r}, which validation does not give. {advice}"
            )

    def offer(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        """Saves `state` if it beats the best so far. Only the first process has task metrics."""
        value = float(multihost_utils.broadcast_one_to_all(metrics.get(self._metric, math.nan)))
        if math.isnan(value):
            self.check_is_among(metrics)
        step = self._progress.step
        if step > self.step and self._sign * value > self._sign * self._value:
            best = self._progress.checkpoints.in_subfolder("best", keep=1)
            self._progress.write(best, state, {"best": {self._metric: value}})
            self.step, self._value = step, value
            logger.info("Best %s so far: %.4g. Saved in %s.", self._metric, value, best.model_dir)


def _set_aside(folder: Path) -> None:
    """Renames the `best/` of a run that ended before its first save, so that it cannot win."""
    if jax.process_index() == 0 and folder.exists():
        names = (folder.with_name(f"best-earlier-{n}") for n in itertools.count(1))
        earlier = folder.rename(next(name for name in names if not name.exists()))
        logger.info("The best checkpoint of an earlier run is now in %s.", earlier)
