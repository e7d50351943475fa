"""The model under test: where each tool finds it, its sizes and its vocabulary."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from benchmarks import cache
from benchmarks.protocol import Tokens
from benchmarks.random_model import SHAPES
from benchmarks.tools.numbers import NumberVocabulary
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.network.config import ModelConfig
from t5x_lite.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    source: str
    config: ModelConfig
    vocabulary: Vocabulary

    @property
    def is_random(self) -> bool:
        return isinstance(self.vocabulary, NumberVocabulary)

    def encode(self, text: str) -> list[int]:
        return list(self.vocabulary.encode(text))

    def encode_inputs(self, texts: Sequence[str]) -> Tokens:
        return [self.framed(self.vocabulary.source.encode(text)) for text in texts]

    def framed(self, tokens: Sequence[int]) -> list[int]:
        """An input, between the special tokens that the model expects."""
        framing = self.vocabulary.framing()
        return [*framing.before_input, *tokens, *framing.after_input]


def open_model(source: str) -> Model:
    checkpoint = open_checkpoint(source)
    # Results are published, so they name a local folder without the way to it.
    name = Path(source).resolve().name if Path(source).exists() else source
    return Model(name, source, checkpoint.config, checkpoint.vocabulary)


def random_model(shape: str) -> Model:
    folder, settings = cache.random_weights(shape), SHAPES[shape]
    roles = (settings[f"{role}_token_id"] for role in ("decoder_start", "eos", "pad"))
    numbers = NumberVocabulary(settings["vocab_size"], *roles)
    config = open_checkpoint(folder, vocabulary=numbers).config
    return Model(f"random {shape}", str(folder), config, numbers)
