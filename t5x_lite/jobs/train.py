"""The train job. Run again on the same model folder, it goes on from the last checkpoint."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from t5x_lite.base.checks import check_flag, check_int, check_optional_int
from t5x_lite.base.errors import InputError
from t5x_lite.base.types import Batch
from t5x_lite.data import batches, providers
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.survey import TRAINING_SAMPLE, survey
from t5x_lite.jobs import outputs, setup
from t5x_lite.jobs.best import BestCheckpoint
from t5x_lite.jobs.configs import CheckpointConfig, LoraConfig, PjitPartitioner
from t5x_lite.jobs.monitor import DivergenceError, Monitor
from t5x_lite.jobs.progress import Progress
from t5x_lite.jobs.train_eval import Validation
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.training import Trainer, TrainState, placement

logger = logging.getLogger(__name__)


def train(
    *,
    model: EncoderDecoderModel,
    train_dataset_cfg: DatasetConfig,
    checkpoint_cfg: CheckpointConfig,
    trainer_cls: Callable[..., Trainer],
    model_dir: str,
    total_steps: int | None = None,
    relative_steps: int | None = None,
    train_eval_dataset_cfg: DatasetConfig | None = None,
    infer_eval_dataset_cfg: DatasetConfig | None = None,
    partitioner: PjitPartitioner | None = None,
    lora_cfg: LoraConfig | None = None,
    eval_steps: int = 20,
    eval_period: int = 1000,
    stats_period: int = 50,
    run_eval_before_training: bool = False,
    inference_evaluator_cls: Any = None,
    precision: str | None = None,
    random_seed: int | None = None,
    use_hardware_rng: bool = False,
    summarize_config_fn: Any = None,
) -> TrainState:
    """Trains up to the last step, and returns the state. `precision` is that of the metrics.

    An `eval_period` of 0 turns validation off. T5X's run files bind the last two parameters,
    which change nothing: the random streams are always JAX's own, and `config.gin` is written.
    """
    check_flag("train.use_hardware_rng", use_hardware_rng)
    _check_steps(total_steps, relative_steps, eval_steps, eval_period, stats_period)
    check_flag("train.run_eval_before_training", run_eval_before_training)
    folder = outputs.checked_folder("MODEL_DIR", model_dir)
    setup.check_model(model)
    mesh, seed = setup.checked_mesh(model, partitioner), setup.checked_seed(random_seed)
    precision = setup.checked_precision(precision)
    known_ids = model.output_vocabulary.vocab_size
    data = _TrainingData(model, setup.seeded(train_dataset_cfg, seed), mesh)
    validation = Validation(
        model,
        mesh,
        for_loss=train_eval_dataset_cfg if eval_steps and eval_period else None,
        for_metrics=infer_eval_dataset_cfg if eval_period else None,
        seed=seed,
    )
    # Loading the data may have added ids to the vocabulary, such as the spare characters'.
    lora = (lora_cfg or LoraConfig()).to_lora(range(known_ids, model.output_vocabulary.vocab_size))
    progress = Progress(model, folder, checkpoint_cfg, lora=lora, prefix=data.config.input_prefix)
    with contextlib.closing(progress):
        trainer = trainer_cls(model=model, mesh=mesh, trainable=progress.trainable)
        trainer.check_batch_size(train_dataset_cfg.batch_size)
        last_step = progress.last_step(total_steps, relative_steps)
        trainer.check_first_step(progress.first_step)
        metric = progress.save_config.best_metric
        best = None if metric is None else BestCheckpoint(progress, metric)
        if best is not None and (names := validation.metric_names()) is not None:
            best.check_is_among(names)
        validation.prepare(
            trainer,
            folder,
            steps=eval_steps,
            evaluator_cls=inference_evaluator_cls,
            precision=precision,
        )
        data.survey()
        initial_key, dropout_key = jax.random.split(jax.random.key(seed))
        state = progress.start(trainer, initial_key, seed)
        with contextlib.closing(Monitor(folder, progress.step, last_step)) as monitor:
            loop = _Loop(trainer, progress, monitor, validation, best, eval_period, stats_period)
            if progress.resumes:
                loop.repeat_lost_validation(state, last_step)
            if progress.step >= last_step:
                logger.info("%s is already at step %d. Raise TRAIN_STEPS.", folder, progress.step)
                return state
            setup.describe(folder, model, mesh)
            if run_eval_before_training and not progress.resumes:
                loop.validate(state)
            return loop.run(state, data, dropout_key, last_step)


def _check_steps(
    total: int | None, relative: int | None, eval_steps: int, eval_period: int, stats_period: int
) -> None:
    if total is None and relative is None:
        raise InputError("No value is set for TRAIN_STEPS. Set it, or TRAIN_STEPS_RELATIVE.")
    check_optional_int("TRAIN_STEPS", total, minimum=1)
    check_optional_int("TRAIN_STEPS_RELATIVE", relative, minimum=1)
    check_optional_int("EVAL_STEPS", eval_steps, minimum=0)
    check_int("EVAL_PERIOD", eval_period, minimum=0)
    check_int("train.stats_period", stats_period, minimum=1)


class _TrainingData:
    """The training split, of which this process reads its shard."""

    def __init__(self, model: EncoderDecoderModel, config: DatasetConfig, mesh: Mesh) -> None:
        self._provider = setup.load_task(model, config, training=True)
        self._tasks = providers.require_split(self._provider, config)
        self.config, self._converter_cls, self._mesh = config, model.feature_converter_cls, mesh

    def survey(self) -> None:
        """Checks the examples, and settles the lengths that were left to them."""
        lengths = survey(self._tasks, self.config, limit=TRAINING_SAMPLE).lengths
        self.config = dataclasses.replace(self.config, task_feature_lengths=lengths)
        logger.info("A batch is %d rows of %s.", self.config.batch_size, lengths)

    def after(self, rows_read: int) -> Iterator[Batch]:
        shard = batches.Shard(*placement.data_shard(self._mesh))
        if shard.num_shards > 1:
            logger.info("Reading shard %d of %d of the data.", shard.index, shard.num_shards)
        for rows in batches.training_batches(
            self._provider, self.config, self._converter_cls, shard=shard, rows_read=rows_read
        ):
            yield placement.global_batch(rows, self._mesh)


@dataclasses.dataclass(frozen=True)
class _Loop:
    trainer: Trainer
    progress: Progress
    monitor: Monitor
    validation: Validation
    best: BestCheckpoint | None
    eval_period: int
    stats_period: int

    def run(
        self, state: TrainState, data: _TrainingData, key: jax.Array, last_step: int
    ) -> TrainState:
        stream = data.after(self.progress.rows_read)
        trained, frozen = (
            sum(leaf.size for leaf in jax.tree.leaves(tree))
            for tree in (state.params, state.frozen)
        )
        counts = f"{trained:,} parameters" + (f", beside {frozen:,} frozen ones" if frozen else "")
        logger.info("Training %s. The first step is compiled, which takes a while.", counts)
        try:
            while self.progress.step < last_step:
                state, metrics = self.trainer.train_step(state, next(stream), key)
                self.progress.advance(data.config.batch_size)
                self.monitor.add(self.progress.step, metrics)
                self._do_what_is_due(state, is_last=self.progress.step == last_step)
        except DivergenceError as error:
            advice = f"{self.progress.after_divergence()} Try a lower learning rate."
            raise DivergenceError(f"{error} {advice}") from None
        return state

    def _do_what_is_due(self, state: TrainState, *, is_last: bool) -> None:
        step = self.progress.step
        if is_last or step % self.stats_period == 0:
            self.monitor.report(step)
        if is_last or self.progress.save_is_due:
            self.monitor.catch_up()
            self.progress.save(state)
        if self._validation_is_due(is_last=is_last):
            self.validate(state)

    def _validation_is_due(self, *, is_last: bool) -> bool:
        return self.eval_period > 0 and (is_last or self.progress.step % self.eval_period == 0)

    def validate(self, state: TrainState) -> None:
        self.monitor.catch_up()
        metrics = self.validation.run(state, self.progress.step, self.monitor)
        if self.best is not None:
            self.best.offer(state, metrics)

    def repeat_lost_validation(self, state: TrainState, last_step: int) -> None:
        """A job that was killed between a save and its validation may have lost its best step."""
        step = self.progress.step
        if (
            self.best
            and self.best.step < step
            and self._validation_is_due(is_last=step == last_step)
        ):
            self.validate(state)
