"""Finds a Hugging Face folder's weight files, and lists their tensors."""

import re
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.folders import damaged, read_json
from t5x_lite.checkpoints.formats import safetensors_files, torch_files
from t5x_lite.checkpoints.formats.tensors import StoredTensor, quantised
from t5x_lite.network.config import OUTPUT_NAME

# The kinds of file, the preferred one first. Each may instead be an index and its shards.
MODEL = (safetensors_files.WEIGHTS_FILE, "pytorch_model.bin")
ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
INPUT_TABLE, OUTPUT_TABLE = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
# What torch.compile and DataParallel add to the names under a module that they wrap.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module)\.")
_LFS_POINTER = b"version https://git-lfs"


def index_name(kind: str) -> str:
    return f"{kind}.index.json"


def file_names(folder: Path, kinds: Sequence[str] = MODEL) -> list[str]:
    """Returns the folder's weight file, or the shards that its index lists, or nothing."""
    for kind in kinds:
        if (folder / kind).is_file():
            return [kind]
        if (index := folder / index_name(kind)).is_file():
            weight_map = read_json(index).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise damaged(index, "it has no weight_map")
            return sorted(set(map(str, weight_map.values())))
    return []


def plain_name(name: str) -> str:
    """Strips "model." and the wrappers' prefixes from a tensor's name."""
    plain = _WRAPPERS.sub("", name).removeprefix("model.")
    return OUTPUT_NAME if plain == "proj_out.weight" else plain  # As Whisper calls it.


def open_tensors(folder: Path, kinds: Sequence[str] = MODEL) -> dict[str, StoredTensor]:
    """The folder's tensors, by their plain names."""
    if not (files := file_names(folder, kinds)):
        raise CheckpointError(
            f"{folder} has no weights: it lacks both {' and '.join(kinds)}. "
            "Flax, TensorFlow, ONNX and GGUF files are not read."
        )
    tensors = (each for file in files for each in _open_file(folder / file))
    return {plain_name(each.name): each for each in tensors if _is_parameter(each)}


def _is_parameter(tensor: StoredTensor) -> bool:
    """Keeps floats and integer biases, skips buffers, and refuses quantised weights."""
    if jnp.issubdtype(tensor.stored_dtype, jnp.floating):
        return True
    if tensor.name.endswith("weight"):
        raise quantised(tensor.name, tensor.stored_dtype.name, tensor.file)
    return not tensor.name.endswith(("_ids", "mask"))


def _open_file(path: Path) -> list[StoredTensor]:
    if not path.is_file():
        raise CheckpointError(
            f"{path.parent} is incomplete: it lacks {path.name}, which its index lists. "
            "Download or copy it again."
        )
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error.strerror}).") from None
    if start == _LFS_POINTER:
        raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull` there.")
    return (safetensors_files if path.suffix == ".safetensors" else torch_files).open_file(path)
