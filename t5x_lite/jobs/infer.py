"""The infer job: a prediction or a score for every example, written in chunks that outlive it."""

import dataclasses
import functools
import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from t5x_lite.checkpoints import Checkpoint
from t5x_lite.data import SeqioVocabulary, batches, tasks
from t5x_lite.data.config import DatasetConfig, check_count
from t5x_lite.data.survey import survey
from t5x_lite.jobs import bindings, setup
from t5x_lite.jobs.inference import MODES, Inference, Outputs, chosen_precision
from t5x_lite.jobs.options import PjitPartitioner, RestoreCheckpointConfig
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.types import FileError, InputError

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT_LENGTH = 256
Record = dict[str, Any]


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
    _check(mode, checkpoint_period, shard_id, num_shards)
    folder = setup.local_folder("INFER_OUTPUT_DIR", output_dir)
    mesh = setup.checked_mesh(model, partitioner)
    seed = setup.checked_seed(random_seed)
    config = setup.seeded(dataset_cfg, seed)
    provider = setup.load_task(model, config, needs_targets=mode == "score")
    source = restore_checkpoint_cfg.only_source()
    if source is None:
        raise InputError("There is no checkpoint to run. Set CHECKPOINT_PATH.")
    checkpoint = setup.open_for(model, source)
    precision = chosen_precision(precision, restore_checkpoint_cfg)
    inference = Inference(model, mesh, batch_size=config.batch_size, precision=precision, seed=seed)
    shard = batches.Shard(shard_id, num_shards)
    identity = f"{bindings.config_text()}{_fingerprint(checkpoint)}"
    outputs = [
        _plan(task, config, mode, shard, folder, identity)
        for task in tasks.require_split(provider, config)
    ]
    setup.describe(folder, model, mesh)
    run = functools.partial(inference, inference.prepare(checkpoint.params), mode)
    for output in outputs:
        chunks = batches.inference_chunks(
            output.task,
            output.config,
            model.feature_converter_cls,
            shard=shard,
            size=checkpoint_period * config.batch_size,
        )
        of_task = output.task.output_features["targets"].vocabulary
        decode = functools.partial(_decode, of_task, SeqioVocabulary(model.output_vocabulary))
        output.write(chunks, run, functools.partial(_record, mode, decode, output_ids))
    return [output.path for output in outputs]


def _check(mode: str, checkpoint_period: int, shard_id: int, num_shards: int) -> None:
    if mode not in MODES:
        raise InputError(f"infer.mode is {mode!r}; choose from {', '.join(MODES)}.")
    check_count("infer.checkpoint_period", checkpoint_period)
    check_count("infer.num_shards", num_shards)
    if shard_id not in range(num_shards):
        raise InputError(f"infer.shard_id is {shard_id!r}; it must be 0 to {num_shards - 1}.")


def _fingerprint(checkpoint: Checkpoint) -> str:
    """A model that is trained again has the same path and step, so a few weights count too."""
    rows = [
        leaf[:1].tobytes() for leaf in jax.tree.leaves(checkpoint.params["decoder"]["layers_0"])
    ]
    return f"{checkpoint.step} {hashlib.sha256(b''.join(rows)).hexdigest()}"


@dataclasses.dataclass(frozen=True)
class _Output:
    """One task's file. `digest` stands for all that decides its content."""

    task: Any
    config: DatasetConfig
    examples: int
    path: Path
    digest: str

    @property
    def marker(self) -> Path:
        return self.path.with_name(f"{self.path.name}.COMPLETED")

    @property
    def work(self) -> Path:
        return self.path.with_name(f"tmp-{self.path.name}")

    def part(self, index: int) -> Path:
        return self.work / f"{self.digest[:16]}-{index:06}.jsonl"

    def check_nothing_is_overwritten(self) -> None:
        if not self.path.exists():
            return
        if self.marker.exists():
            is_ours = self.marker.read_bytes() == self.digest.encode()
        else:  # A job that is killed just before it writes the marker leaves its parts too.
            is_ours = self.part(0).exists() or not self.path.stat().st_size
        if not is_ours:
            raise FileError(
                f"{self.path} holds the results of another configuration, checkpoint or input. "
                "Remove it, or choose another INFER_OUTPUT_DIR."
            )

    def write(
        self,
        chunks: Iterator[tuple[list[Record], batches.Rows]],
        run: Callable[[batches.Rows, int], Outputs],
        record: Callable[[Record, np.ndarray, Record], Record],
    ) -> None:
        if _agreed(self.path.exists() and self.marker.exists()):
            logger.info("%s is already complete.", self.path)
            return
        parts, done = [], 0
        for index, (examples, rows) in enumerate(chunks):
            parts.append(self.part(index))
            done += len(examples)
            if _agreed(parts[-1].exists()):
                logger.info("Kept the results up to example %d from an earlier run.", done)
                continue
            values, aux = run(rows, index)
            if jax.process_index() == 0:
                setup.made(self.work)
                with setup.written_whole(parts[-1]) as file:
                    for row, example in enumerate(examples):
                        line = record(example, values[row], {k: v[row] for k, v in aux.items()})
                        file.write(json.dumps(line, ensure_ascii=False, default=_plain) + "\n")
            logger.info("%s: %d of %d examples.", self.task.name, done, self.examples)
        if jax.process_index() == 0:
            self._join(parts)
            shutil.rmtree(self.work, ignore_errors=True)

    def _join(self, parts: list[Path]) -> None:
        self.marker.unlink(missing_ok=True)
        with setup.written_whole(self.path) as file:
            for part in parts:
                file.write(part.read_text(encoding="utf-8"))
        with setup.written_whole(self.marker) as file:
            file.write(self.digest)
        logger.info("Wrote %s.", self.path)


def _plan(
    task: Any, config: DatasetConfig, mode: str, shard: Any, folder: Path, identity: str
) -> _Output:
    found = survey([task], config, shard=shard if shard.num_shards > 1 else None)
    lengths = dict(found.lengths)
    if mode != "score" and "targets" not in (config.task_feature_lengths or {}):
        lengths["targets"] = max(DEFAULT_OUTPUT_LENGTH, lengths["targets"])
    output = _Output(
        task,
        dataclasses.replace(config, task_feature_lengths=lengths, shuffle=False),
        found.examples[task.name],
        folder / f"{task.name}-{mode}.jsonl-{shard.index:05}-of-{shard.num_shards:05}",
        hashlib.sha256(f"{identity}{found.digest}".encode()).hexdigest(),
    )
    output.check_nothing_is_overwritten()
    return output


def _agreed(answer: bool) -> bool:
    """The first process's answer: all must run the same batches, whatever their disks hold."""
    return bool(multihost_utils.broadcast_one_to_all(answer)) if jax.process_count() > 1 else answer


def _decode(of_task: Any, of_model: SeqioVocabulary, tokens: list[int]) -> str:
    """seqio's own vocabularies do not know the spare characters that a constraint writes."""
    has_spares = max(tokens) >= of_task.vocab_size
    return (of_model if has_spares else of_task).decode(tokens)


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


def _plain(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value.tolist()
