"""Reading a Hugging Face folder as T5X's parameter tree."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.checkpoint import Contents, TreePath
from t5x_lite.checkpoints.folders import name_some
from t5x_lite.checkpoints.formats import huggingface_config, tokenizer_reader
from t5x_lite.checkpoints.formats.safetensors_files import Tensor, open_tensors
from t5x_lite.network.shapes import param_shapes

logger = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
_EMBEDDING = "shared.weight"
_EMBEDDING_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_OUTPUT = "lm_head.weight"
# The original T5 files have this table, and no implementation reads it.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
_SUBLAYERS = {
    "attention": "0.SelfAttention",
    "self_attention": "0.SelfAttention",
    "encoder_decoder_attention": "1.EncDecAttention",
    "pre_attention_layer_norm": "0.layer_norm",
    "pre_self_attention_layer_norm": "0.layer_norm",
    "pre_cross_attention_layer_norm": "1.layer_norm",
    "mlp": "{last}.DenseReluDense",
    "pre_mlp_layer_norm": "{last}.layer_norm",
}
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "out": "o"}


def tensor_name(path: TreePath) -> str:
    """Hugging Face's name for the parameter at `path` in T5X's tree."""
    stack, module, *inner = path
    if stack == "token_embedder":
        return _EMBEDDING
    if module == "logits_dense":
        return _OUTPUT
    if module == "relpos_bias":
        return f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    if module == f"{stack}_norm":
        return f"{stack}.final_layer_norm.weight"
    sublayer = _SUBLAYERS[inner[0]].format(last=1 if stack == "encoder" else 2)
    projection = [_PROJECTIONS.get(name, name) for name in inner[1:-1]]
    block = f"{stack}.block.{module.removeprefix('layers_')}.layer"
    return ".".join([block, sublayer, *projection, "weight"])


def is_transposed(path: TreePath) -> bool:
    return path[-1] in ("kernel", "rel_embedding")


def read(folder: Path, *, needs_tokenizer: bool) -> Contents:
    settings = huggingface_config.read_settings(folder / CONFIG_FILE)
    tensors = open_tensors(folder)
    tensors.pop(_UNUSED, None)
    _merge_embeddings(tensors, settings, folder)
    via_embedding = _settle_output(tensors, settings)
    config = huggingface_config.to_config(settings, logits_via_embedding=via_embedding)
    names = {path: tensor_name(path) for path in param_shapes(config)}
    _check_names(list(names.values()), tensors, folder)
    arrays = {
        path: tensors[name].transpose() if is_transposed(path) else tensors[name]
        for path, name in names.items()
    }
    vocabulary = tokenizer_reader.read(folder, config.vocab_size) if needs_tokenizer else None
    return Contents(arrays, config=config, vocabulary=vocabulary)


def _merge_embeddings(
    tensors: dict[str, Tensor], settings: huggingface_config.Settings, folder: Path
) -> None:
    """A file may hold the one embedding under any of its names, or under several."""
    copies = [tensors.pop(name) for name in (_EMBEDDING, *_EMBEDDING_COPIES) if name in tensors]
    if not copies and settings["scale_decoder_outputs"] and _OUTPUT in tensors:
        copies = [tensors.pop(_OUTPUT)] if settings["tie_word_embeddings"] else []
    for copy in copies[1:]:
        if not _look_equal(copies[0], copy):
            raise CheckpointError(
                f"{copy.name} differs from {copies[0].name} in {folder}. "
                "Only models whose encoder and decoder share one embedding are supported."
            )
    if copies:
        tensors[_EMBEDDING] = copies[0]


def _settle_output(tensors: dict[str, Tensor], settings: huggingface_config.Settings) -> bool:
    """Whether logits come from the embedding, as in T5 1.0; if not, `tensors` gets their matrix.

    T5X scales the decoder's output exactly when it ties the matrix. transformers can do either
    without the other, and then the same product needs a matrix of its own here.
    """
    embedding, output = tensors.get(_EMBEDDING), tensors.get(_OUTPUT)
    tied = settings["tie_word_embeddings"]
    if not settings["scale_decoder_outputs"]:
        if tied and output is None and embedding is not None:
            tensors[_OUTPUT] = embedding
        return False
    if output is None or embedding is None:
        return bool(tied)
    if _look_equal(output, embedding):
        del tensors[_OUTPUT]
        return True
    tensors[_OUTPUT] = dataclasses.replace(output, scale=settings["d_model"] ** -0.5)
    return False


def _look_equal(first: Tensor, second: Tensor) -> bool:
    """Compares evenly spaced rows, which tell a copy from a matrix that was trained apart."""
    if first.shape != second.shape or not first.shape:
        return False
    rows = slice(None, None, max(first.shape[0] // 64, 1))
    return np.array_equal(first[rows], second[rows], equal_nan=True)


def _check_names(needed: list[str], tensors: dict[str, Tensor], folder: Path) -> None:
    if missing := [name for name in needed if name not in tensors]:
        raise CheckpointError(
            f"{folder} lacks {name_some(missing)}. The weights are incomplete, or {CONFIG_FILE} "
            "is another model's. A whole encoder-decoder model is needed."
        )
    unused = sorted(tensors.keys() - set(needed))
    if tables := [name for name in unused if "relative_attention_bias" in name]:
        raise CheckpointError(
            f"{folder} has a position table in each layer ({tables[0]}), as UMT5 does. "
            "That architecture is not supported."
        )
    if inside := [name for name in unused if name.startswith(("encoder.", "decoder."))]:
        raise CheckpointError(
            f"{folder} has {name_some(inside)}, for which {CONFIG_FILE} has no place. "
            "It is not a plain T5, or the config is another model's."
        )
    if unused:
        logger.warning("Ignoring %s in %s, which T5 does not use.", name_some(unused), folder)
