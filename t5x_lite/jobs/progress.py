"""Starts a training run, saves it, and resumes it from its last checkpoint."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from t5x_lite.base.errors import InputError
from t5x_lite.base.types import Params
from t5x_lite.checkpoints.formats.own_adapter import Record
from t5x_lite.checkpoints.manager import TrainingCheckpoints
from t5x_lite.jobs import setup
from t5x_lite.jobs.configs import CheckpointConfig, SaveCheckpointConfig
from t5x_lite.jobs.monitor import DivergenceError
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.network.lora import Lora
from t5x_lite.training import Trainer, TrainState
from t5x_lite.training.trainable import AdapterWeights, AllWeights

logger = logging.getLogger(__name__)


class Progress:
    """The position of a run, and the checkpoints in its model folder.

    Attributes:
        step: The steps done, the initial checkpoint's included.
        first_step: The initial checkpoint's step.
        rows_read: The position in the data.
        trainable: The weights that this run trains.
    """

    def __init__(
        self,
        model: EncoderDecoderModel,
        folder: Path,
        config: CheckpointConfig,
        *,
        lora: Lora | None,
        prefix: str,
    ) -> None:
        self._model, self._folder = model, folder
        self.save_config = config.save or SaveCheckpointConfig()
        self.checkpoints = TrainingCheckpoints(
            folder,
            config=model.module.config,
            vocabulary=model.output_vocabulary,
            keep=self.save_config.keep,
        )
        self.checkpoints.prefix = prefix
        self._saved_step = self.checkpoints.latest_step()
        self._weights: Params = {}
        self.step = self.first_step = self.rows_read = 0
        if self._saved_step is not None:
            self._resume(self._saved_step, lora)
        elif config.restore and (source := config.restore.only_source()):
            initial = setup.open_for(model, source)
            self.step = self.first_step = initial.step
            self._weights, self.checkpoints.generation = initial.params, initial.generation
            self.checkpoints.adapter = Record.of(lora, initial, folder) if lora else None
        elif lora is not None:
            raise InputError("LORA_RANK needs a model to adapt. Set INITIAL_CHECKPOINT_PATH.")
        adapter, shape = self.checkpoints.adapter, model.module.config
        self.trainable = AdapterWeights(shape, adapter.lora) if adapter else AllWeights(shape)

    def _resume(self, step: int, lora: Lora | None) -> None:
        saved = self.checkpoints.read_description(step)
        self.step, self.checkpoints.adapter = step, saved.adapter
        self.first_step, self.rows_read = saved.extra["first_step"], saved.extra["rows_read"]
        before = saved.adapter.lora if saved.adapter else None
        if _settings(before) != _settings(lora):
            raise InputError(
                f"{self._folder} holds a run with {_settings(before)}, but this one has "
                f"{_settings(lora)}. Use the same settings, or another MODEL_DIR."
            )
        if saved.prefix and saved.prefix != self.checkpoints.prefix:
            raise InputError(
                f"{self._folder} holds a run with INPUT_PREFIX={saved.prefix!r}. Use the same "
                "prefix, or another MODEL_DIR."
            )
        if saved.adapter and (adapter := setup.open_for(self._model, str(self._folder)).adapter):
            self._weights = traverse_util.unflatten_dict(adapter.base.arrays)

    @property
    def resumes(self) -> bool:
        return self._saved_step is not None

    def start(self, trainer: Trainer, key: jax.Array, seed: int) -> TrainState:
        weights, self._weights = self._weights, {}
        if self.resumes:
            like = trainer.abstract_state
            params, slots = self.checkpoints.restore(self.step, like.params, like.optimizer_state)
            logger.info("Resuming from step %d in %s.", self.step, self._folder)
            return trainer.resumed_state(params, slots, self.step, frozen=weights)
        if not weights:
            return trainer.random_state(key)
        return trainer.state_from(weights, self.step, seed=seed)

    def last_step(self, total_steps: int | None, relative_steps: int | None) -> int:
        """Returns the sooner of the two ends. `relative_steps` counts from `first_step`."""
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
        return self.step % self.save_config.period == 0

    def save(self, state: TrainState) -> None:
        self.write(self.checkpoints, state, {})
        self._saved_step = self.step
        logger.info("Saved step %d in %s.", self.step, self._folder)

    def write(self, to: TrainingCheckpoints, state: TrainState, extra: Mapping[str, Any]) -> None:
        # A finite loss can have gradients that are not, and they show first in the weights.
        if not _all_finite(state.params):
            raise DivergenceError(f"The weights after step {self.step} are not finite.")
        position = {"first_step": self.first_step, "rows_read": self.rows_read}
        to.save(self.step, state.params, state.optimizer_state, {**position, **extra})

    def after_divergence(self) -> str:
        if self._saved_step is None:
            return "No checkpoint had been saved."
        return f"The last good checkpoint is {self._folder / f'checkpoint_{self._saved_step}'}."

    def close(self) -> None:
        self.checkpoints.close()


def _settings(lora: Lora | None) -> str:
    if lora is None:
        return "no LORA_RANK"
    targets = sorted(lora.targets) or None
    return f"LORA_RANK={lora.rank}, LORA_ALPHA={lora.alpha:g} and LORA_TARGETS={targets}"


@jax.jit
def _all_finite(params: Params) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]).all()
