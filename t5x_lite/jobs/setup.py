"""What every job does before it computes: checks the model and the data, and records both."""

import contextlib
import dataclasses
import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import jax
from jax.sharding import Mesh

from t5x_lite import sharding
from t5x_lite.checkpoints import Checkpoint, open_checkpoint
from t5x_lite.data import tasks
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.vocabularies import own_vocabulary
from t5x_lite.jobs import bindings
from t5x_lite.jobs.options import PjitPartitioner
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.network.shapes import check_partitions, param_axes, param_shapes
from t5x_lite.types import FileError, InputError
from t5x_lite.validation import check_int


def checked_mesh(model: EncoderDecoderModel, partitioner: PjitPartitioner | None) -> Mesh:
    mesh = (partitioner or PjitPartitioner()).mesh
    check_partitions(model.module.config, mesh.shape["model"])
    return mesh


def load_task(model: EncoderDecoderModel, config: DatasetConfig, **options: bool) -> tasks.Provider:
    """Finds the task, and gives `model` the vocabulary that they share."""
    vocabulary = own_vocabulary(model.output_vocabulary)
    if own_vocabulary(model.input_vocabulary) != vocabulary:
        raise InputError("The model's input and output vocabularies differ; T5 shares one.")
    size = model.module.config.vocab_size
    if vocabulary.vocab_size > size:
        raise InputError(
            f"VOCABULARY has {vocabulary.vocab_size:,} ids, but the model has only {size:,}. "
            "Give the vocabulary that the model was made for."
        )
    provider, vocabulary = tasks.load_task(config, vocabulary, size, **options)
    model.input_vocabulary = model.output_vocabulary = vocabulary
    return provider


def checked_seed(seed: int | None) -> int:
    """A job is always seeded, so that it can resume."""
    return 0 if seed is None else check_int("RANDOM_SEED", seed, minimum=0)


def seeded(config: DatasetConfig, seed: int) -> DatasetConfig:
    return config if config.seed is not None else dataclasses.replace(config, seed=seed)


def open_for(model: EncoderDecoderModel, source: str) -> Checkpoint:
    return open_checkpoint(source, vocabulary=model.output_vocabulary, config=model.module.config)


def local_folder(macro: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "://" in str(path) or not str(path):
        raise InputError(f"{macro} is {path!r}; give a folder on a local or mounted disk.")
    return Path(path).expanduser().resolve()


def made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"The folder {folder} cannot be made ({error.strerror}).") from None
    return folder


def describe(folder: Path, model: EncoderDecoderModel, mesh: Mesh) -> None:
    """Makes the job's folder, and writes config.gin and model-info.txt in it."""
    made(folder)
    if jax.process_index() > 0:
        return
    _write_config(folder / "config.gin", bindings.config_text())
    with written_whole(folder / "model-info.txt") as file:
        file.writelines(f"{line}\n" for line in _model_info(model, mesh))


def _write_config(path: Path, text: str) -> None:
    """Another job's config may be the only record of how a model was trained, so it is kept."""
    earlier = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else text
    if earlier != text:
        digest = hashlib.sha256(earlier.encode()).hexdigest()[:8]
        with written_whole(path.with_name(f"config-earlier-{digest}.gin")) as file:
            file.write(earlier)
    with written_whole(path) as file:
        file.write(text)


def _model_info(model: EncoderDecoderModel, mesh: Mesh) -> Iterator[str]:
    config = model.module.config
    shapes = param_shapes(config)
    yield repr(config)
    yield f"Vocabulary: {model.output_vocabulary!r}"
    yield f"Devices: {mesh.shape['data']} (data) by {mesh.shape['model']} (model)"
    for path, axes in sorted(param_axes(config).items()):
        shape = ", ".join(f"{axis}={size}" for axis, size in zip(axes, shapes[path], strict=True))
        shard = sharding.named_sharding(mesh, axes).shard_shape(shapes[path])
        yield f"{'/'.join(path):<64} ({shape}), {shard} on each device"
    yield f"Total number of parameters: {sum(map(math.prod, shapes.values()))}"


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[TextIO]:
    """A file that appears complete or not at all."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with partial.open("w", encoding="utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise FileError(f"{path} cannot be written ({error.strerror}).") from None
    finally:
        partial.unlink(missing_ok=True)
