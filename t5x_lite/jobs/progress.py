"""Where a run stands: its start, its checkpoints, and the way back from one."""

import logging
from pathlib import Path

import jax
import jax.numpy as jnp

from t5x_lite.base.errors import InputError
from t5x_lite.base.types import Params
from t5x_lite.checkpoints.manager import TrainingCheckpoints
from t5x_lite.jobs import setup
from t5x_lite.jobs.configs import CheckpointConfig, SaveCheckpointConfig
from t5x_lite.jobs.monitor import DivergenceError
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.training import Trainer, TrainState

logger = logging.getLogger(__name__)


class Progress:
    """The checkpoints of one model folder, and what they hold beside the arrays.

    Attributes:
        step: The steps done, the initial checkpoint's included.
        first_step: The initial checkpoint's step.
        rows_read: The position in the data.
    """

    def __init__(self, model: EncoderDecoderModel, folder: Path, config: CheckpointConfig) -> None:
        self._folder = folder
        self._save = config.save or SaveCheckpointConfig()
        self._checkpoints = TrainingCheckpoints(
            folder,
            config=model.module.config,
            vocabulary=model.output_vocabulary,
            keep=self._save.keep,
        )
        self._saved_step = self._checkpoints.latest_step()
        self._initial = None
        self.step = self.first_step = self.rows_read = 0
        if self._saved_step is not None:
            self.step, extra = self._saved_step, self._checkpoints.read_extra(self._saved_step)
            self.first_step, self.rows_read = extra["first_step"], extra["rows_read"]
        elif config.restore and (source := config.restore.only_source()):
            self._initial = setup.open_for(model, source)
            self.step = self.first_step = self._initial.step
            self._checkpoints.generation = self._initial.generation

    @property
    def resumes(self) -> bool:
        return self._saved_step is not None

    def start(self, trainer: Trainer, key: jax.Array) -> TrainState:
        if self.resumes:
            like = trainer.abstract_state
            params, slots = self._checkpoints.restore(self.step, like.params, like.optimizer_state)
            logger.info("Resuming from step %d in %s.", self.step, self._folder)
            return trainer.resumed_state(params, slots, self.step, {})
        if self._initial is None:
            return trainer.random_state(key)
        initial, self._initial = self._initial, None
        return trainer.state_from(initial.params, self.step)

    def last_step(self, total_steps: int | None, relative_steps: int | None) -> int:
        """The sooner of the two. `relative_steps` counts from the run's start, not a resume."""
        ends = [total_steps, None if relative_steps is None else self.first_step + relative_steps]
        last = min(end for end in ends if end is not None)
        if last <= self.first_step:
            raise InputError(
                f"TRAIN_STEPS is {last:,}, but it counts the initial checkpoint's "
                f"{self.first_step:,} steps too. Raise it, or set TRAIN_STEPS_RELATIVE instead."
            )
        return last

    def advance(self, rows: int) -> None:
        self.step += 1
        self.rows_read += rows

    @property
    def save_is_due(self) -> bool:
        return self.step % self._save.period == 0

    def save(self, state: TrainState) -> None:
        # A finite loss can have gradients that are not, and they show first in the weights.
        if not _all_finite(state.params):
            raise DivergenceError(f"The weights after step {self.step} are not finite.")
        extra = {"first_step": self.first_step, "rows_read": self.rows_read}
        self._checkpoints.save(self.step, state.params, state.optimizer_state, extra)
        self._saved_step = self.step
        logger.info("Saved step %d in %s.", self.step, self._folder)

    def after_divergence(self) -> str:
        if self._saved_step is None:
            return "No checkpoint had been saved."
        return f"The last good checkpoint is {self._folder / f'checkpoint_{self._saved_step}'}."

    def close(self) -> None:
        self._checkpoints.close()


@jax.jit
def _all_finite(params: Params) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]).all()
