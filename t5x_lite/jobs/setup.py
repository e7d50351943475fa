"""The set-up that all jobs share: it checks the model and the data, and records both."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.sharding import Mesh

from t5x_lite.backends import meshes
from t5x_lite.base.checks import check_choice, check_int
from t5x_lite.base.errors import InputError
from t5x_lite.base.limits import PRECISIONS
from t5x_lite.checkpoints import Checkpoint, open_checkpoint
from t5x_lite.data import providers
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.special_tokens import converter_class
from t5x_lite.data.vocabularies import own_vocabulary
from t5x_lite.jobs import bindings, outputs
from t5x_lite.jobs.configs import PjitPartitioner
from t5x_lite.models import EncoderDecoderModel


def check_model(model: EncoderDecoderModel) -> None:
    if not isinstance(model, EncoderDecoderModel):
        raise InputError(f"MODEL is {model!r}; give @models.EncoderDecoderModel().")
    if model.module.config.reads_audio:
        raise InputError(
            "The model is Whisper, which reads audio, and the jobs' tasks hold only text. "
            "Use Predictor.transcribe."
        )


def checked_mesh(model: EncoderDecoderModel, partitioner: PjitPartitioner | None) -> Mesh:
    mesh = (partitioner or PjitPartitioner()).mesh
    model.module.config.check_partitions(mesh.shape["model"])
    return mesh


def checked_precision(precision: str | None, default: str | None = None) -> str:
    chosen = (default or "float32") if precision is None else precision
    return check_choice("precision", chosen, PRECISIONS)


def load_task(
    model: EncoderDecoderModel, config: DatasetConfig, **options: bool
) -> providers.Provider:
    """Finds the task, and gives `model` the vocabulary that they share."""
    vocabulary = own_vocabulary(model.output_vocabulary)
    if own_vocabulary(model.input_vocabulary) not in (vocabulary, vocabulary.source):
        raise InputError("The model's input and output vocabularies differ. Give it only one.")
    size = model.module.config.vocab_size
    if vocabulary.vocab_size > size:
        raise InputError(
            f"VOCABULARY has {vocabulary.vocab_size:,} ids, but the model has only {size:,}. "
            "Give the vocabulary that the model was made for."
        )
    provider, vocabulary = providers.load_task(config, vocabulary, size, **options)
    model.input_vocabulary, model.output_vocabulary = vocabulary.source, vocabulary
    special = vocabulary.special_tokens
    model.feature_converter_cls = converter_class(model.feature_converter_cls, special)
    return provider


def checked_seed(seed: int | None) -> int:
    """Returns the seed, or 0. A job is always seeded, so that it can resume exactly."""
    return 0 if seed is None else check_int("RANDOM_SEED", seed, minimum=0)


def seeded(config: DatasetConfig, seed: int) -> DatasetConfig:
    return config if config.seed is not None else dataclasses.replace(config, seed=seed)


def open_for(model: EncoderDecoderModel, source: str) -> Checkpoint:
    return open_checkpoint(source, vocabulary=model.output_vocabulary, config=model.module.config)


def describe(folder: Path, model: EncoderDecoderModel, mesh: Mesh) -> None:
    """Makes the job's folder, and writes config.gin and model-info.txt in it."""
    outputs.made(folder)
    if jax.process_index() > 0:
        return
    outputs.write_keeping_earlier(folder / "config.gin", bindings.config_text().encode())
    info = "".join(f"{line}\n" for line in _model_info(model, mesh))
    outputs.write(folder / "model-info.txt", info.encode())


def _model_info(model: EncoderDecoderModel, mesh: Mesh) -> Iterator[str]:
    config = model.module.config
    table = sorted(config.parameters(), key=lambda each: each.path)
    yield repr(config)
    yield f"Vocabulary: {model.output_vocabulary!r}"
    yield f"Devices: {mesh.shape['data']} (data) by {mesh.shape['model']} (model)"
    for path, axes, sizes, *_ in table:
        shape = ", ".join(f"{axis}={size}" for axis, size in zip(axes, sizes, strict=True))
        shard = meshes.named_sharding(mesh, axes, sizes).shard_shape(sizes)
        yield f"{'/'.join(path):<64} ({shape}), {shard} on each device"
    yield f"Total number of parameters: {sum(math.prod(each.shape) for each in table)}"
