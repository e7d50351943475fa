"""Random weights in the shapes of Flan-T5, for a machine that can download nothing."""

import functools
import json
import math
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy

from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.checkpoints.formats.huggingface_config import to_settings
from t5x_lite.network import T5Config
from t5x_lite.vocabulary import Vocabulary

VOCAB_SIZE = 32128
FILE_COUNT = 8
# Tensors are windows on one pool of numbers, each at an offset below this.
OFFSETS = 2**20


def _flan(emb_dim: int, num_heads: int, layers: int, mlp_dim: int) -> T5Config:
    return T5Config(
        vocab_size=VOCAB_SIZE,
        emb_dim=emb_dim,
        num_heads=num_heads,
        num_encoder_layers=layers,
        num_decoder_layers=layers,
        mlp_dim=mlp_dim,
        mlp_activations=("gelu", "linear"),
    )


CONFIGS = {
    "small": _flan(512, 6, 8, 1024),
    "base": _flan(768, 12, 12, 2048),
    "large": _flan(1024, 16, 24, 2816),
    "xl": _flan(2048, 32, 24, 5120),
}


class NumberVocabulary(Vocabulary):
    """Writes each id as its number. `Predictor` bans ids that have no text, and no peer does."""

    adds_leading_space = True
    vocab_size = VOCAB_SIZE

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        return (b"", b"", *(b" %d" % token for token in range(2, self.vocab_size)))

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset([self.pad_id, self.eos_id, self.unk_id])

    def _encode(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def _content(self) -> Hashable:
        return "numbers"


def write_random_model(config: T5Config, folder: Path) -> None:
    """Writes a Hugging Face folder with no tokeniser. Drawing xl's numbers would take a minute."""
    table = {each.path: each for each in config.parameters()}
    shapes = {path: each.shape for path, each in table.items()}
    generator = np.random.default_rng(0)
    pool = generator.standard_normal(max(map(math.prod, shapes.values())) + OFFSETS, np.float32)
    offsets = dict(zip(shapes, generator.integers(OFFSETS, size=len(shapes)), strict=True))

    def tensor(path: tuple[str, ...]) -> np.ndarray:
        shape = shapes[path]
        if path[-1] == "scale":
            return np.ones(shape, np.float32)
        window = pool[offsets[path] :][: math.prod(shape)]
        scaled = window * np.float32(_deviation(config, path, shape))
        return scaled.reshape(shape[::-1] if table[path].transposed else shape)

    def write_file(index: int) -> dict[str, str]:
        name = f"model-{index + 1:05}-of-{FILE_COUNT:05}.safetensors"
        tensors = {table[path].name: tensor(path) for path in list(shapes)[index::FILE_COUNT]}
        safetensors.numpy.save_file(tensors, folder / name, metadata={"format": "pt"})
        return dict.fromkeys(tensors, name)

    with ThreadPoolExecutor() as threads:
        files = list(threads.map(write_file, range(FILE_COUNT)))
    weight_map = {key: name for file in files for key, name in file.items()}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(to_settings(config, SpecialTokens())))


def _deviation(config: T5Config, path: tuple[str, ...], shape: tuple[int, ...]) -> float:
    """T5's initial scales, which keep activations finite at any depth."""
    if path[-1] != "kernel":
        return 1.0
    return (shape[0] * (config.head_dim if path[-2] == "query" else 1)) ** -0.5
