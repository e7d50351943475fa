"""The evaluation that training stops for: the loss on a few batches, and the task's metrics."""

import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from t5x_lite.data import batches, providers
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.evaluation import has_metrics
from t5x_lite.data.survey import TRAINING_SAMPLE, survey
from t5x_lite.jobs import setup
from t5x_lite.jobs.inference import Inference
from t5x_lite.jobs.inference_eval import InferenceEval
from t5x_lite.jobs.monitor import Monitor, per_token
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.training import Trainer, TrainState
from t5x_lite.training.placement import place_batch

logger = logging.getLogger(__name__)


class _Split(NamedTuple):
    provider: providers.Provider
    subtasks: list[Any]
    config: DatasetConfig


class Validation:
    """Finds its tasks at once, and reads their data in `prepare`, before training starts."""

    def __init__(
        self,
        model: EncoderDecoderModel,
        trainer: Trainer,
        mesh: Mesh,
        *,
        for_loss: DatasetConfig | None,
        for_metrics: DatasetConfig | None,
        seed: int,
    ) -> None:
        self._model, self._trainer, self._mesh, self._seed = model, trainer, mesh, seed
        self._for_loss, self._for_metrics = self._load(for_loss), self._load(for_metrics)
        if self._for_loss is not None:
            trainer.check_batch_size(self._for_loss.config.batch_size)
        self._batches: dict[str, list[batches.Rows]] = {}
        self._inference_eval: InferenceEval | None = None

    def _load(self, config: DatasetConfig | None) -> _Split | None:
        if config is None:
            return None
        provider = setup.load_task(self._model, config)
        found = providers.tasks_with_split(provider, config)
        return _Split(provider, found, setup.seeded(config, self._seed)) if found else None

    def prepare(self, folder: Path, *, steps: int, evaluator_cls: Any, precision: str) -> None:
        model, converter_cls = self._model, self._model.feature_converter_cls
        if self._for_metrics is not None and any(map(has_metrics, self._for_metrics.subtasks)):
            provider, _, config = self._for_metrics
            size, seed = config.batch_size, self._seed
            self._inference_eval = InferenceEval(
                Inference(model, self._mesh, batch_size=size, precision=precision, seed=seed),
                provider,
                config,
                folder,
                converter_cls=converter_cls,
                evaluator_cls=evaluator_cls,
            )
        else:
            logger.info("There is no validation split with metrics.")
        if self._for_loss is not None:
            _, found, config = self._for_loss
            for task in found:
                lengths = survey([task], config, limit=TRAINING_SAMPLE).lengths
                sized = dataclasses.replace(config, task_feature_lengths=lengths)
                self._batches[task.name] = batches.first_batches(task, sized, converter_cls, steps)

    def run(self, state: TrainState, step: int, monitor: Monitor) -> None:
        for name, rows in self._batches.items():
            each = [self._trainer.eval_step(state, place_batch(row, self._mesh)) for row in rows]
            totals = jax.tree.map(lambda *values: float(sum(values)), *jax.device_get(each))
            monitor.write(f"training_eval/{name}", step, per_token(totals))
        if self._inference_eval is not None:
            self._inference_eval.run(
                self._trainer.trainable.merged(state.params, state.frozen), step
            )
