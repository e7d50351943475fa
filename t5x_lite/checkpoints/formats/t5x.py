"""Reads T5X's own checkpoints, native and Orbax."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import serialization

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.checkpoint import Contents, LazyArray, TreePath
from t5x_lite.checkpoints.folders import step_in_name
from t5x_lite.checkpoints.formats import stored_arrays
from t5x_lite.network.families.t5 import T5Config

_MSGPACK_FILE = "checkpoint"
_NEWEST_VERSION = 3
_STEP = ("state", "step")
# T5X writes this into the model directory, with every binding on a line of its own.
_GIN_FILE = "config.gin"


def is_checkpoint(path: Path) -> bool:
    return _tree_file(path) is not None


def _tree_file(path: Path) -> Path | None:
    """The file that lists the arrays. A msgpack one comes first, as it may hold some inline."""
    names = (_MSGPACK_FILE, stored_arrays.TREE_FILE)
    candidates = [path, *(folder / name for folder in (path, path / "state") for name in names)]
    return next((file for file in candidates if file.is_file()), None)


def read(path: Path) -> Contents:
    file = _tree_file(path) or path
    if file.name == stored_arrays.TREE_FILE:
        leaves: Mapping[TreePath, Any] = stored_arrays.orbax_leaves(file.parent)
    else:
        leaves = _msgpack_leaves(file)
    arrays = stored_arrays.open_params(file.parent, leaves)
    if not arrays:
        raise CheckpointError(f"{path} is not a T5X checkpoint: its tree has no 'target'.")
    if _STEP not in leaves:
        return Contents(arrays, step_in_name(path) or 0)
    step = stored_arrays.ArrayFolder(file.parent).open_leaf(_STEP, leaves[_STEP])
    return Contents(arrays, int(step.read().item()))


def _msgpack_leaves(file: Path) -> dict[TreePath, Any]:
    try:
        tree = serialization.msgpack_restore(file.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read ({error.strerror}).") from None
    except (TypeError, ValueError):
        tree = None
    if not isinstance(tree, dict):
        raise CheckpointError(
            f"{file} is cut off, or is not a T5X checkpoint. If it is TensorFlow's, convert it "
            "with T5X or transformers first."
        )
    if tree.get("version", 0) > _NEWEST_VERSION:
        raise CheckpointError(
            f"{file} has version {tree['version']} of T5X's format; "
            f"the newest supported is {_NEWEST_VERSION}."
        )
    return dict(stored_arrays.flatten(tree.get("optimizer", tree)))


def infer_config(arrays: Mapping[TreePath, LazyArray], path: Path) -> T5Config:
    """Infers the sizes from the shapes.

    The activations are those of the run's config.gin, or else those of T5 1.0 or 1.1.
    """

    def matrix(*key: str) -> tuple[int, ...]:
        if key not in arrays or arrays[key].ndim != 2:
            raise CheckpointError(
                f"{path} has no matrix {'/'.join(key)}. It is incomplete, or is not from T5X's "
                "plain T5 network (UMT5, scanned and decoder-only models are not supported)."
            )
        return arrays[key].shape

    def depth(stack: str) -> int:
        layers = (key[1] for key in arrays if len(key) > 1 and key[0] == stack)
        return len({layer for layer in layers if layer.startswith("layers_")})

    vocab_size, emb_dim = matrix("token_embedder", "embedding")
    num_heads, num_buckets = matrix("encoder", "relpos_bias", "rel_embedding")
    gated = any("wi_0" in key for key in arrays)
    has_output = ("decoder", "logits_dense", "kernel") in arrays
    if gated and not has_output:
        raise CheckpointError(
            f"{path} has the gated MLP of T5 1.1 but lacks decoder/logits_dense/kernel. If the "
            "model really ties its output to the embedding, give a config that says so."
        )
    return T5Config(
        vocab_size=vocab_size,
        emb_dim=emb_dim,
        num_heads=num_heads,
        num_encoder_layers=depth("encoder"),
        num_decoder_layers=depth("decoder"),
        head_dim=matrix("encoder", "layers_0", "attention", "query", "kernel")[1] // num_heads,
        mlp_dim=matrix("encoder", "layers_0", "mlp", "wo", "kernel")[0],
        mlp_activations=_gin_activations(path) or (("gelu", "linear") if gated else ("relu",)),
        logits_via_embedding=not has_output,
        relative_attention_num_buckets=num_buckets,
    )


def _gin_activations(path: Path) -> tuple[str, ...]:
    """Reads `mlp_activations` from a config.gin in the checkpoint or in its model directory."""
    for folder in (path, path.parent) if step_in_name(path) is not None else (path,):
        if (file := folder / _GIN_FILE).is_file():
            text = file.read_text("utf-8-sig", errors="replace")
            value = _gin_value(text, r"(?:[\w.]*T5Config\.)?mlp_activations")
            if value.startswith("%"):
                value = _gin_value(text, value[1:])
            return tuple(re.findall(r"\w+", value))
    return ()


def _gin_value(text: str, name: str) -> str:
    """Returns the last list or macro that is bound to `name`. Prediction does not install gin."""
    binding = rf"(?m)^[ \t]*{name}\s*=[\s\\]*([(\[][^)\]]*|%\w+)"
    return ["", *re.findall(binding, text)][-1]
