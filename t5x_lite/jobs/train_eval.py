"""Validates a model during training: the loss on a few batches, and the task's metrics."""

import collections
import dataclasses
import logging
import statistics
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from t5x_lite.data import batches, providers
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.evaluation import has_metrics, metric_names
from t5x_lite.data.survey import TRAINING_SAMPLE, survey
from t5x_lite.jobs import setup
from t5x_lite.jobs.inference import Inference
from t5x_lite.jobs.inference_eval import InferenceEval
from t5x_lite.jobs.monitor import PER_TOKEN, Monitor, per_token
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.training import Trainer, TrainState
from t5x_lite.training.placement import place_batch

logger = logging.getLogger(__name__)


class _Split(NamedTuple):
    provider: providers.Provider
    subtasks: list[Any]
    config: DatasetConfig


class Validation:
    """The validation splits. Tasks are looked up at once, and `prepare` reads their data."""

    def __init__(
        self,
        model: EncoderDecoderModel,
        mesh: Mesh,
        *,
        for_loss: DatasetConfig | None,
        for_metrics: DatasetConfig | None,
        seed: int,
    ) -> None:
        self._model, self._mesh, self._seed = model, mesh, seed
        self._for_loss, self._for_metrics = self._load(for_loss), self._load(for_metrics)
        self._batches: dict[str, list[batches.Rows]] = {}
        self._inference_eval: InferenceEval | None = None

    def _load(self, config: DatasetConfig | None) -> _Split | None:
        if config is None:
            return None
        provider = setup.load_task(self._model, config)
        found = providers.tasks_with_split(provider, config)
        return _Split(provider, found, setup.seeded(config, self._seed)) if found else None

    def prepare(
        self, trainer: Trainer, folder: Path, *, steps: int, evaluator_cls: Any, precision: str
    ) -> None:
        self._trainer = trainer
        if self._for_loss is not None:
            trainer.check_batch_size(self._for_loss.config.batch_size)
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

    def metric_names(self) -> list[str] | None:
        """The names that `run` will give, or None if only running can tell."""
        tasks = [] if self._for_metrics is None else self._for_metrics.subtasks
        found = [metric_names(task) for task in tasks]
        if None in found:
            return None
        of_loss = [] if self._for_loss is None else PER_TOKEN.values()
        return [*of_loss, *(name for names in found for name in names or ())]

    def run(self, state: TrainState, step: int, monitor: Monitor) -> dict[str, float]:
        """Returns each metric's mean over the tasks. If names clash, the task's metric wins."""
        losses = []
        for name, rows in self._batches.items():
            each = [self._trainer.eval_step(state, place_batch(row, self._mesh)) for row in rows]
            totals = jax.tree.map(lambda *values: float(sum(values)), *jax.device_get(each))
            losses.append(per_token(totals))
            monitor.write(f"training_eval/{name}", step, losses[-1])
        if self._inference_eval is None:
            return _means(losses)
        params = self._trainer.trainable.merged(state.params, state.frozen)
        return _means(losses) | _means(self._inference_eval.run(params, step).values())


def _means(tasks: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    values = collections.defaultdict(list)
    for metrics in tasks:
        for name, value in metrics.items():
            if isinstance(number := getattr(value, "value", value), Real):  # Or seqio's Scalar.
                values[name].append(float(number))
    return {name: statistics.fmean(each) for name, each in values.items()}
