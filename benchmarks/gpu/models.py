"""Random models with the widths of published ones, and transformers' answers for them on a CPU."""

import dataclasses
import functools
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from benchmarks.random_model import SHAPES
from benchmarks.tools.numbers import NumberVocabulary
from t5x_lite.vocabulary import ByteVocabulary

# A kernel's shapes depend only on the widths, and two layers compile far sooner than twelve.
_LAYERS = 2
_LOGITS_SPREAD = 0.7
_WHISPER_TEXT_IDS, _TIMESTAMPS = 50257, 1501
_WHISPER_CONTROLS = (
    *("startoftranscript", "en", "translate", "transcribe", "startoflm", "startofprev"),
    *("nospeech", "notimestamps"),
)


class BytesAndNumbers(ByteVocabulary):
    """Can spell anything, and has as many ids as a real vocabulary."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.vocab_size = size

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        own = ByteVocabulary().token_bytes
        return (*own, *(b" %d" % number for number in range(len(own), self.vocab_size)))


@dataclasses.dataclass(frozen=True)
class RandomModel:
    folder: Path
    peer: Any

    @property
    def numbers(self) -> NumberVocabulary:
        config = self.peer.config
        roles = config.decoder_start_token_id, config.eos_token_id, config.pad_token_id
        return NumberVocabulary(config.vocab_size, *roles)

    def log_probs(self, source: Any, given: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
        """Returns a row for each of `tokens`, which follow the start token and `given`."""
        decoder = [self.peer.config.decoder_start_token_id, *given, *tokens[:-1]]
        inputs = {self.peer.main_input_name: source, "decoder_input_ids": decoder}
        with torch.no_grad():
            output = self.peer(**{name: torch.tensor(x)[None] for name, x in inputs.items()})
        return output.logits[0, len(given) :].log_softmax(-1).numpy()


def text_model(shape: str, folder: Path) -> RandomModel:
    settings = {key: _LAYERS if key.endswith("layers") else n for key, n in SHAPES[shape].items()}
    config = transformers.AutoConfig.for_model(**settings, dropout_rate=0.0)
    return _saved(transformers.AutoModelForSeq2SeqLM, config, folder)


def whisper(folder: Path) -> RandomModel:
    """Has whisper-base's widths. Its pieces are the bytes, and then made-up words."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    letters = str.maketrans(string.digits, string.ascii_lowercase[:10])
    pieces += [f"Ġ{n}".translate(letters) for n in range(len(pieces), _WHISPER_TEXT_IDS)]
    ids = {piece: index for index, piece in enumerate([*pieces, "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[])
    tokenizer.add_tokens([f"<|{name}|>" for name in _WHISPER_CONTROLS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    sizes = {"layers": _LAYERS, "attention_heads": 8, "ffn_dim": 2048}
    settings: dict[str, Any] = {
        **{f"{stack}_{key}": n for stack in ("encoder", "decoder") for key, n in sizes.items()},
        **{f"{role}_token_id": _WHISPER_TEXT_IDS for role in ("bos", "eos", "pad")},
        "decoder_start_token_id": _WHISPER_TEXT_IDS + 1,
        "begin_suppress_tokens": None,
    }
    vocab_size = len(tokenizer) + _TIMESTAMPS
    config = transformers.WhisperConfig(d_model=512, vocab_size=vocab_size, **settings)
    return _saved(transformers.AutoModelForSpeechSeq2Seq, config, folder)


def whisper_task() -> list[int]:
    """The ids that follow the start token when English is transcribed without timestamps."""
    names = "en", "transcribe", "notimestamps"
    return [_WHISPER_TEXT_IDS + 1 + _WHISPER_CONTROLS.index(name) for name in names]


def _saved(kind: Any, config: Any, folder: Path) -> RandomModel:
    torch.manual_seed(0)
    peer = kind.from_config(config).eval()
    # With T5's own initial size, one token gets all the probability, and any error would pass.
    for table in (peer.get_input_embeddings(), peer.get_output_embeddings()):
        torch.nn.init.normal_(table.weight, std=_LOGITS_SPREAD / config.d_model**0.5)
    peer.save_pretrained(folder)
    return RandomModel(folder, peer)
