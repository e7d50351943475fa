"""The eval job: a task's metrics for one checkpoint or several."""

import dataclasses
import functools
import logging
from numbers import Real
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from t5x_lite.data import tasks
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.evaluation import TaskEvaluator, has_metrics
from t5x_lite.data.survey import survey
from t5x_lite.jobs import setup
from t5x_lite.jobs.inference import Inference, chosen_precision
from t5x_lite.jobs.options import PjitPartitioner, RestoreCheckpointConfig
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.types import InputError, Params

logger = logging.getLogger(__name__)

TaskMetrics = dict[str, dict[str, Any]]


def evaluate(
    *,
    model: EncoderDecoderModel,
    dataset_cfg: DatasetConfig,
    restore_checkpoint_cfg: RestoreCheckpointConfig,
    output_dir: str,
    partitioner: PjitPartitioner | None = None,
    inference_evaluator_cls: Any = None,
    precision: str | None = None,
    random_seed: int | None = None,
) -> dict[int, TaskMetrics]:
    """Writes each task's metrics and predictions, and returns the metrics by step."""
    folder = setup.local_folder("EVAL_OUTPUT_DIR", output_dir)
    mesh = setup.checked_mesh(model, partitioner)
    provider = setup.load_task(model, dataset_cfg)
    if not any(map(has_metrics, tasks.require_split(provider, dataset_cfg))):
        raise InputError(
            f"{provider.name!r} has no metrics. Give it metric_fns, or run t5x_lite.infer."
        )
    sources = restore_checkpoint_cfg.sources()
    if not sources:
        raise InputError("There is no checkpoint to evaluate. Set CHECKPOINT_PATH.")
    checkpoints = [setup.open_for(model, source) for source in sources]
    if len({each.step for each in checkpoints}) < len(checkpoints):
        raise InputError(
            "Two of the checkpoints are at the same step, so one's results would replace the "
            "other's. Evaluate each in an EVAL_OUTPUT_DIR of its own."
        )
    evaluation = InferenceEval(
        model,
        mesh,
        provider,
        dataset_cfg,
        folder,
        evaluator_cls=inference_evaluator_cls,
        precision=chosen_precision(precision, restore_checkpoint_cfg),
        seed=setup.checked_seed(random_seed),
    )
    setup.describe(folder, model, mesh)
    return {each.step: evaluation.run(each.params, each.step) for each in checkpoints}


class InferenceEval:
    """Predicts a split and computes its metrics, in the eval job and during training."""

    def __init__(
        self,
        model: EncoderDecoderModel,
        mesh: Mesh,
        provider: tasks.Provider,
        config: DatasetConfig,
        folder: Path,
        *,
        evaluator_cls: Any,
        precision: str,
        seed: int,
    ) -> None:
        self._inference = Inference(
            model, mesh, batch_size=config.batch_size, precision=precision, seed=seed
        )
        config = setup.seeded(config, seed)
        measured = list(filter(has_metrics, tasks.tasks_with_split(provider, config)))
        self._evaluator = TaskEvaluator(
            provider,
            dataclasses.replace(config, task_feature_lengths=survey(measured, config).lengths),
            setup.made(folder / "inference_eval"),
            converter_cls=model.feature_converter_cls,
            evaluator_cls=evaluator_cls,
        )

    def run(self, params: Params, step: int) -> TaskMetrics:
        infer = functools.partial(self._inference, self._inference.prepare(params))
        metrics = self._evaluator.evaluate(infer, step)
        for task, values in metrics.items():
            numbers = (f"{name} {v:.2f}" for name, v in values.items() if isinstance(v, Real))
            logger.info("%s at step %d: %s", task, step, ", ".join(numbers))
        return metrics
