"""The infer job: a prediction or a score for every example."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from t5x_lite.base.checks import check_flag, check_int
from t5x_lite.base.errors import InputError
from t5x_lite.checkpoints import Checkpoint
from t5x_lite.data import batches, providers
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.survey import survey
from t5x_lite.jobs import bindings, outputs, setup
from t5x_lite.jobs.configs import PjitPartitioner, RestoreCheckpointConfig
from t5x_lite.jobs.infer_file import InferFile, Record
from t5x_lite.jobs.inference import MODES, Inference
from t5x_lite.models import EncoderDecoderModel

DEFAULT_OUTPUT_LENGTH = 256


def infer(
    *,
    model: EncoderDecoderModel,
    dataset_cfg: DatasetConfig,
    restore_checkpoint_cfg: RestoreCheckpointConfig,
    output_dir: str,
    mode: str = "predict",
    partitioner: PjitPartitioner | None = None,
    checkpoint_period: int = 100,
    shard_id: int = 0,
    num_shards: int = 1,
    output_ids: bool = False,
    precision: str | None = None,
    random_seed: int | None = None,
) -> list[Path]:
    """Writes one file for each task, saving every `checkpoint_period` batches; returns them."""
    _check(mode, checkpoint_period, shard_id, num_shards, output_ids)
    folder = outputs.checked_folder("INFER_OUTPUT_DIR", output_dir)
    setup.check_model(model)
    mesh, seed = setup.checked_mesh(model, partitioner), setup.checked_seed(random_seed)
    config = setup.seeded(dataset_cfg, seed)
    provider = setup.load_task(model, config, needs_targets=mode == "score")
    source = restore_checkpoint_cfg.only_source()
    if source is None:
        raise InputError("There is no checkpoint to run. Set CHECKPOINT_PATH.")
    checkpoint = setup.open_for(model, source)
    precision = setup.checked_precision(precision, restore_checkpoint_cfg.dtype)
    inference = Inference(model, mesh, batch_size=config.batch_size, precision=precision, seed=seed)
    if mode != "score":
        inference.check_search(config)
    shard = batches.Shard(shard_id, num_shards)
    identity = f"{bindings.config_text()}{_fingerprint(checkpoint)}"
    files = [
        _plan(task, config, mode, shard, folder, identity, inference.max_positions)
        for task in providers.require_split(provider, config)
    ]
    setup.describe(folder, model, mesh)
    run = functools.partial(inference, inference.prepare(checkpoint.params), mode)
    for output in files:
        chunks = batches.inference_chunks(
            output.task,
            output.config,
            model.feature_converter_cls,
            shard=shard,
            size=checkpoint_period * config.batch_size,
        )
        decode = output.task.output_features["targets"].vocabulary.decode
        output.write(chunks, run, functools.partial(_record, mode, decode, output_ids))
    return [output.path for output in files]


def _check(
    mode: str, checkpoint_period: int, shard_id: int, num_shards: int, output_ids: bool
) -> None:
    if mode not in MODES:
        raise InputError(f"infer.mode is {mode!r}; choose from {', '.join(MODES)}.")
    check_int("infer.checkpoint_period", checkpoint_period, minimum=1)
    check_int("infer.num_shards", num_shards, minimum=1)
    check_int("infer.shard_id", shard_id, minimum=0, maximum=num_shards - 1)
    check_flag("infer.output_ids", output_ids)


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Identifies a model by its step and a few weights, as a retrained one has the same path."""
    rows = [
        leaf[:1].tobytes() for leaf in jax.tree.leaves(checkpoint.params["decoder"]["layers_0"])
    ]
    if checkpoint.adapter is not None:
        rows += [
            leaf[:1].tobytes() for each in checkpoint.adapter.factors.values() for leaf in each
        ]
    return f"{checkpoint.step} {hashlib.sha256(b''.join(rows)).hexdigest()}"


def _plan(
    task: Any,
    config: DatasetConfig,
    mode: str,
    shard: batches.Shard,
    folder: Path,
    identity: str,
    positions: int | None,
) -> InferFile:
    found = survey([task], config, shard=shard if shard.num_shards > 1 else None)
    wanted = 0 if mode == "score" else max(DEFAULT_OUTPUT_LENGTH, 3 * found.lengths["inputs"])
    lengths = found.with_room(wanted, config, positions)
    output = InferFile(
        task,
        dataclasses.replace(config, task_feature_lengths=lengths, shuffle=False),
        found.examples[task.name],
        folder / f"{task.name}-{mode}.jsonl-{shard.index:05}-of-{shard.num_shards:05}",
        hashlib.sha256(f"{identity}{found.digest}".encode()).hexdigest(),
    )
    output.check_nothing_is_overwritten()
    return output


def _record(
    mode: str,
    decode: Callable[[list[int]], str],
    output_ids: bool,
    example: Mapping[str, Any],
    value: np.ndarray,
    aux: Record,
) -> Record:
    texts = {name: text for name, text in example.items() if name.endswith("_pretokenized")}
    record: Record = {"inputs": texts}
    if mode == "score":
        return record | {"score": value}
    tokens = value.tolist()
    record["prediction"] = decode(tokens) if value.ndim == 1 else list(map(decode, tokens))
    if output_ids:
        record["prediction_tokens"] = tokens
    return record | ({"aux": aux} if mode == "predict_with_aux" else {})
