"""Predicts a split and computes its metrics, in the eval job and during training."""

import dataclasses
import functools
import logging
import tempfile
from numbers import Real
from pathlib import Path
from typing import Any

from t5x_lite.base.types import Params
from t5x_lite.data import providers
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.evaluation import TaskEvaluator, check_limits, has_metrics
from t5x_lite.data.survey import survey
from t5x_lite.jobs import bindings, outputs
from t5x_lite.jobs.inference import Inference

logger = logging.getLogger(__name__)

TaskMetrics = dict[str, dict[str, Any]]


class InferenceEval:
    """Evaluates checkpoints on one split, and writes their metrics and predictions."""

    def __init__(
        self,
        inference: Inference,
        provider: providers.Provider,
        config: DatasetConfig,
        folder: Path,
        *,
        converter_cls: Any,
        evaluator_cls: Any,
    ) -> None:
        check_limits(bindings.bound_to)
        inference.check_search(config)
        measured = list(filter(has_metrics, providers.tasks_with_split(provider, config)))
        found = survey(measured, config)
        # A prediction may be longer than every reference, and cutting it would change its score.
        lengths = found.with_room(2 * found.lengths["targets"], config, inference.max_positions)
        self._inference, self._folder = inference, folder / "inference_eval"
        self._evaluator = TaskEvaluator(
            provider,
            dataclasses.replace(config, task_feature_lengths=lengths),
            self._folder,
            converter_cls=converter_cls,
            evaluator_cls=evaluator_cls,
        )

    def run(self, params: Params, step: int) -> TaskMetrics:
        infer = functools.partial(self._inference, self._inference.prepare(params))
        # seqio writes predictions straight over a file of the same name, so it gets its own folder.
        with tempfile.TemporaryDirectory(".tmp", ".", outputs.made(self._folder)) as scratch:
            metrics = self._evaluator.evaluate(infer, step, Path(scratch))
            for file in sorted(Path(scratch).iterdir()):
                _publish(file.read_bytes(), self._folder / file.name)
        for task, values in metrics.items():
            numbers = (f"{name} {v:.2f}" for name, v in values.items() if isinstance(v, Real))
            logger.info("%s at step %d: %s", task, step, ", ".join(numbers))
        return metrics


def _publish(content: bytes, path: Path) -> None:
    if path.name.endswith("-metrics.jsonl"):
        outputs.write(path, outputs.content_of(path) + content)
    else:
        outputs.write_keeping_earlier(path, content)
