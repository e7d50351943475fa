"""Whisper: mBART's pre-norm layers, with two convolutions over a spectrogram as the input."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from t5x_lite.network.attention import masked_bias
from t5x_lite.network.cache import Placement
from t5x_lite.network.config import (
    ACTIVATION_NAMES,
    Parameter,
    Settings,
    Ties,
    activation_named,
)
from t5x_lite.network.families import bart
from t5x_lite.network.layers import Dense, EncoderPart, Hidden, Pass, run_encoder_layers

Features = Float[Array, "batch mels frames"]

_TAPS, _STRIDE = 3, 2
_VARIANT = bart.Variant(
    "WhisperForConditionalGeneration",
    norm_first=True,
    embedding_norm=False,
    positions="learned",
    defaults={},
    logits_bias=False,
)
# Each field's key in config.json, and transformers' default there.
_SETTINGS = {
    "vocab_size": ("vocab_size", 51865),
    "num_mels": ("num_mel_bins", 80),
    "emb_dim": ("d_model", 384),
    "num_encoder_layers": ("encoder_layers", 4),
    "num_decoder_layers": ("decoder_layers", 4),
    "encoder_heads": ("encoder_attention_heads", 6),
    "num_heads": ("decoder_attention_heads", 6),
    "encoder_mlp_dim": ("encoder_ffn_dim", 1536),
    "mlp_dim": ("decoder_ffn_dim", 1536),
    "encoder_positions": ("max_source_positions", 1500),
    "num_positions": ("max_target_positions", 448),
    "dropout_rate": ("dropout", 0.0),
    "attention_dropout_rate": ("attention_dropout", 0.0),
    "activation_dropout_rate": ("activation_dropout", 0.0),
}
_DEFAULTS = dict(_SETTINGS.values()) | {
    "activation_function": "gelu",
    "tie_word_embeddings": True,
    "decoder_start_token_id": 50257,
    "pad_token_id": 50256,
    "eos_token_id": 50256,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhisperConfig(bart.BartConfig):
    """Whisper's sizes. `num_positions` is the decoder's, and the encoder fills all of its own."""

    model_type: str = "whisper"
    num_mels: int
    encoder_positions: int

    TRANSFORMERS_DEFAULTS: ClassVar = {"whisper": _DEFAULTS}

    @property
    def variant(self) -> bart.Variant:
        return _VARIANT

    @property
    def first_position_row(self) -> int:
        return 0

    @property
    def reads_audio(self) -> bool:
        return True

    def positions_of(self, stack: str) -> int:
        return self.encoder_positions if stack == "encoder" else self.num_positions

    def input_shape(self, length: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.num_mels, _STRIDE * length), np.float32)

    def parameters(self) -> Iterator[Parameter]:
        renamed = {
            "token_embedder": "model.decoder.embed_tokens.weight",
            "logits_dense": "proj_out.weight",
        }
        for each in super().parameters():
            if each.path[-2:] == ("key", "bias"):
                # Whisper's keys have no bias. Zeros let them fuse with the queries and values.
                zeros = functools.partial(np.zeros, each.shape, np.float32)
                each = each._replace(default=zeros, exported=False)
            yield each._replace(name=renamed.get(each.path[0], each.name))
        for name, channels in (("conv1", self.num_mels), ("conv2", self.emb_dim)):
            theirs, width = f"model.encoder.{name}", self.emb_dim
            yield Parameter(
                (name, "kernel"),
                ("patch", "embed"),
                (channels * _TAPS, width),
                f"{theirs}.weight",
                transposed=True,
                stored_shape=(width, channels, _TAPS),
            )
            yield Parameter((name, "bias"), ("embed",), (width,), f"{theirs}.bias")

    @classmethod
    def from_transformers(cls, settings: Settings, ties: Ties) -> tuple[Self, float]:
        config = cls(
            **{field: settings[key] for field, (key, _) in _SETTINGS.items()},
            logits_via_embedding=ties.outputs,
            activation=activation_named(settings["activation_function"]),
        )
        return config, 1.0

    def to_transformers(self) -> Settings:
        return {
            "architectures": [self.variant.architecture],
            "model_type": self.model_type,
            **{key: getattr(self, field) for field, (key, _) in _SETTINGS.items()},
            "activation_function": ACTIVATION_NAMES[self.activation][0],
            "tie_word_embeddings": self.logits_via_embedding,
        }


def _patches(
    x: Float[Array, "batch frames channels"], stride: int
) -> Float[Array, "batch strided patch"]:
    """Puts each frame beside its neighbours, so that a convolution is one matrix product."""
    frames, padded = x.shape[1], jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
    taps = [lax.slice_in_dim(padded, tap, tap + frames, stride, axis=1) for tap in range(_TAPS)]
    return jnp.stack(taps, axis=-1).reshape(len(x), frames // stride, -1)


class Whisper(bart.Bart):
    config: WhisperConfig

    def setup(self) -> None:
        super().setup()
        config, parts = self.config, (self.config, self.backend)
        self.conv1 = Dense(*parts, config.num_mels * _TAPS, config.emb_dim, has_bias=True)
        self.conv2 = Dense(*parts, config.emb_dim * _TAPS, config.emb_dim, has_bias=True)

    def input_mask(self, features: Features) -> Bool[Array, "batch positions"]:
        return jnp.ones((len(features), features.shape[-1] // _STRIDE), bool)

    def run_encoder(
        self, features: Features, placement: Placement, run: Pass, part: EncoderPart | None
    ) -> Hidden:
        convolutions = (self.conv1.weights(), 1), (self.conv2.weights(), _STRIDE)

        def convolve() -> Hidden:
            x = features.swapaxes(1, 2).astype(jnp.float32)
            for weights, stride in convolutions:
                (x,) = self.backend.project(
                    _patches(x, stride), weights, activations=["gelu_exact"]
                )
            return x

        x = convolve() if part is None else lax.cond(part.first == 0, convolve, lambda: part.hidden)
        x, layers = self.encoder.enter(x, placement, run), self.encoder.layers
        # Every position sees all the others, so one row of the mask stands for the square.
        biases = [masked_bias(placement.visible[:, :1])] * len(layers)
        return run_encoder_layers(layers, biases, x, run, part)


FAMILY = WhisperConfig, Whisper
