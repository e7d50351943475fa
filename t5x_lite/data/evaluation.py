"""Runs seqio's `Evaluator` with a prediction function that takes arrays."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import seqio
import tensorflow as tf

from t5x_lite.base.checks import check_optional_int
from t5x_lite.data.batches import PredictionConverter, Rows
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.providers import Provider

Infer = Callable[[str, Rows, int], Any]
"""`(mode, rows, window) -> outputs`, each with one entry for each row."""

_WINDOW_ROWS = 4096


def has_metrics(task: seqio.Task) -> bool:
    return bool(task.metric_objs)


def metric_names(task: seqio.Task) -> list[str] | None:
    """Finds the names of a task's metrics by scoring one example, or None if that fails."""
    if len(task.predict_metric_fns) < len(task.metric_objs):
        return None
    try:
        return [name for each in task.predict_metric_fns for name in each(["1"], ["1"])]
    except Exception:  # A user's metric may need real examples.
        return None


def check_limits(bound_to: Callable[[type], Mapping[str, Any]]) -> None:
    """Checks the counts that are bound to seqio's classes, which do not check them."""
    examples = bound_to(seqio.Evaluator).get("num_examples")
    check_optional_int("EVALUATOR_NUM_EXAMPLES", examples, minimum=1)
    results = bound_to(seqio.JSONLogger).get("write_n_results")
    check_optional_int("JSON_WRITE_N_RESULTS", results, minimum=0)


class TaskEvaluator:
    """Computes a task's metrics, or those of each task of a mixture, and logs them to a folder."""

    def __init__(
        self,
        provider: Provider,
        config: DatasetConfig,
        folder: Path,
        *,
        converter_cls: Any,
        evaluator_cls: Any,
    ) -> None:
        options: dict[str, Any] = {}
        if jax.process_index() > 0:
            options["logger_cls"] = ()
        elif evaluator_cls is None:
            options["logger_cls"] = (seqio.TensorBoardLogger, seqio.JSONLogger)
        self._evaluator = (evaluator_cls or seqio.Evaluator)(
            mixture_or_task_name=provider.name,
            feature_converter=PredictionConverter(converter_cls),
            eval_split=config.split,
            use_cached=config.use_cached,
            seed=config.seed,
            sequence_length=config.task_feature_lengths,
            log_dir=str(folder),
            **options,
        )

    def evaluate(self, infer: Infer, step: int, json_folder: Path) -> dict[str, dict[str, Any]]:
        """Returns each task's metrics by name, and writes JSON Lines files in `json_folder`."""
        for logger in self._evaluator.loggers:
            if isinstance(logger, seqio.JSONLogger):
                logger.output_dir = str(json_folder)
        metrics, _ = self._evaluator.evaluate(
            compute_metrics=jax.process_index() == 0,
            step=step,
            predict_fn=functools.partial(_indexed, infer, "predict"),
            predict_with_aux_fn=functools.partial(_indexed, infer, "predict_with_aux"),
            score_fn=functools.partial(_indexed, infer, "score"),
        )
        return metrics.result() or {}


def _indexed(infer: Infer, mode: str, dataset: tf.data.Dataset) -> Any:
    pairs: list[tuple[int, Any]] = []
    aux: dict[str, list[Any]] = {}
    for window, (indices, rows) in enumerate(dataset.batch(_WINDOW_ROWS).as_numpy_iterator()):
        outputs, extras = infer(mode, rows, window)
        pairs += zip(indices, outputs, strict=True)
        for name, values in extras.items():
            aux.setdefault(name, []).extend(values)
    return (pairs, aux) if mode == "predict_with_aux" else pairs
