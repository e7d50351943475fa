"""The eval job: a task's metrics for one checkpoint or several."""

from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.data import providers
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.evaluation import has_metrics
from t5x_lite.jobs import outputs, setup
from t5x_lite.jobs.configs import PjitPartitioner, RestoreCheckpointConfig
from t5x_lite.jobs.inference import Inference
from t5x_lite.jobs.inference_eval import InferenceEval, TaskMetrics
from t5x_lite.models import EncoderDecoderModel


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
    folder = outputs.checked_folder("EVAL_OUTPUT_DIR", output_dir)
    setup.check_model(model)
    mesh, seed = setup.checked_mesh(model, partitioner), setup.checked_seed(random_seed)
    precision = setup.checked_precision(precision, restore_checkpoint_cfg.dtype)
    config = setup.seeded(dataset_cfg, seed)
    provider = setup.load_task(model, config)
    if not any(map(has_metrics, providers.require_split(provider, config))):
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
        Inference(model, mesh, batch_size=config.batch_size, precision=precision, seed=seed),
        provider,
        config,
        folder,
        converter_cls=model.feature_converter_cls,
        evaluator_cls=inference_evaluator_cls,
    )
    setup.describe(folder, model, mesh)
    return {each.step: evaluation.run(each.params, each.step) for each in checkpoints}
