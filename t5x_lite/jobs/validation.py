"""The evaluation that training stops for: the loss on a few batches, and the task's metrics."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from t5x_lite.data import batches, tasks
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.evaluation import has_metrics
from t5x_lite.data.survey import TRAINING_SAMPLE, survey
from t5x_lite.jobs import setup
from t5x_lite.jobs.eval import InferenceEval
from t5x_lite.jobs.inference import place_batch
from t5x_lite.jobs.monitor import Monitor, per_token
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.training import Trainer
from t5x_lite.types import Params

logger = logging.getLogger(__name__)


class Validation:
    """Reads its data before training starts, so that a bad file is found at once."""

    def __init__(self, model: EncoderDecoderModel, trainer: Trainer, mesh: Mesh, seed: int) -> None:
        self._model, self._trainer, self._mesh, self._seed = model, trainer, mesh, seed
        self._batches: dict[str, list[batches.Rows]] = {}
        self._inference_eval: InferenceEval | None = None

    def add_loss(self, config: DatasetConfig | None, count: int) -> None:
        if config is None or not count:
            return
        config = setup.seeded(config, self._seed)
        for task in tasks.tasks_with_split(setup.load_task(self._model, config), config):
            self._trainer.check_batch_size(config.batch_size)
            lengths = survey([task], config, limit=TRAINING_SAMPLE).lengths
            self._batches[task.name] = batches.first_batches(
                task,
                dataclasses.replace(config, task_feature_lengths=lengths),
                self._model.feature_converter_cls,
                count,
            )

    def add_metrics(
        self, config: DatasetConfig | None, folder: Path, evaluator_cls: Any, precision: str
    ) -> None:
        if config is None:
            return
        provider = setup.load_task(self._model, config)
        if not any(map(has_metrics, tasks.tasks_with_split(provider, config))):
            logger.info("%s has no %s split with metrics.", provider.name, config.split)
            return
        self._inference_eval = InferenceEval(
            *(self._model, self._mesh, provider, config, folder),
            evaluator_cls=evaluator_cls,
            precision=precision,
            seed=self._seed,
        )

    def run(self, params: Params, step: int, monitor: Monitor) -> None:
        for name, rows in self._batches.items():
            each = [self._trainer.eval_step(params, place_batch(row, self._mesh)) for row in rows]
            totals = jax.tree.map(lambda *values: float(sum(values)), *jax.device_get(each))
            monitor.write(f"training_eval/{name}", step, per_token(totals))
        if self._inference_eval is not None:
            self._inference_eval.run(params, step)
