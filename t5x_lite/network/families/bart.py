"""BART, mBART, Marian (OPUS-MT), M2M100 (and NLLB) and Pegasus: one network with switches."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t5x_lite.backends.base import Bias, Norm, Weights
from t5x_lite.base.checks import check_choice
from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.base.state import replace
from t5x_lite.network.attention import Attention, View, masked_bias, run_decoder_layers
from t5x_lite.network.base import Network, Tokens
from t5x_lite.network.cache import Cache, KeysValues, Placement
from t5x_lite.network.config import (
    ACTIVATION_NAMES,
    OUTPUT_NAME,
    ModelConfig,
    Parameter,
    Settings,
    Ties,
    activation_named,
)
from t5x_lite.network.layers import (
    Dense,
    Embedder,
    EncoderPart,
    Hidden,
    Mlp,
    Normaliser,
    Part,
    Pass,
    call_layer,
    drop,
    run_encoder_layers,
)


class Variant(NamedTuple):
    """What sets one `model_type` apart from the others that this network runs."""

    architecture: str
    norm_first: bool
    """Norms come before each block and after the last layer. Otherwise, after each block."""
    embedding_norm: bool
    positions: str
    """A "learned" or a "fixed" table, or sinusoids that are "computed" and have no end."""
    defaults: Settings
    """The defaults of config.json that differ from BART's."""
    logits_bias: bool = True


_SMALL = nn.initializers.normal(0.02)
_SINUSOID_BASE = 10_000
# These tables start at row 2, as fairseq counted positions from after its padding id.
_FIRST_ROW = {"learned": 2, "fixed": 0, "computed": 2}
_MARIAN_IDS = {"decoder_start_token_id": 58100, "pad_token_id": 58100, "eos_token_id": 0}
_PEGASUS_IDS = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
_M2M = {"vocab_size": 128112, "activation_function": "relu", "scale_embedding": True}
_VARIANTS = {
    "bart": Variant("BartForConditionalGeneration", False, True, "learned", {}),
    "mbart": Variant("MBartForConditionalGeneration", True, True, "learned", {}),
    "marian": Variant("MarianMTModel", False, False, "fixed", {"vocab_size": 58101} | _MARIAN_IDS),
    "m2m_100": Variant("M2M100ForConditionalGeneration", True, False, "computed", _M2M, False),
    "pegasus": Variant("PegasusForConditionalGeneration", True, False, "fixed", _PEGASUS_IDS),
}
# Each field's key in config.json, and BART's default there.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "emb_dim": ("d_model", 1024),
    "num_encoder_layers": ("encoder_layers", 12),
    "num_decoder_layers": ("decoder_layers", 12),
    "encoder_heads": ("encoder_attention_heads", 16),
    "num_heads": ("decoder_attention_heads", 16),
    "encoder_mlp_dim": ("encoder_ffn_dim", 4096),
    "mlp_dim": ("decoder_ffn_dim", 4096),
    "num_positions": ("max_position_embeddings", 1024),
    "scale_embedding": ("scale_embedding", False),
    "dropout_rate": ("dropout", 0.1),
    "attention_dropout_rate": ("attention_dropout", 0.0),
    "activation_dropout_rate": ("activation_dropout", 0.0),
}
_BART = dict(_SETTINGS.values()) | {
    "vocab_size": 50265,
    "activation_function": "gelu",
    "tie_word_embeddings": True,
    "decoder_start_token_id": 2,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
_ATTENTION_BLOCKS = {
    "encoder": {"self_attention": "self_attn"},
    "decoder": {"self_attention": "self_attn", "encoder_decoder_attention": "encoder_attn"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartConfig(ModelConfig):
    """`vocab_size`, `num_heads` and `mlp_dim` are the decoder's."""

    model_type: str
    vocab_size: int
    encoder_vocab_size: int | None = None
    """Set if the encoder has a token table of its own."""
    logits_via_embedding: bool = True
    emb_dim: int
    num_encoder_layers: int
    num_decoder_layers: int
    encoder_heads: int
    num_heads: int
    encoder_mlp_dim: int
    mlp_dim: int
    activation: str
    num_positions: int
    scale_embedding: bool = False
    dropout_rate: float = 0.1
    attention_dropout_rate: float = 0.0
    activation_dropout_rate: float = 0.0
    layer_norm_epsilon: float = 1e-5
    dtype: Any = "float32"
    remat: bool = False

    TRANSFORMERS_DEFAULTS: ClassVar = {name: _BART | v.defaults for name, v in _VARIANTS.items()}
    UNUSED_TENSORS = r"(en|de)coder\.(version|embed_positions\.(weights|_float_tensor))"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("model_type", self.model_type, tuple(self.TRANSFORMERS_DEFAULTS))
        check_choice("activation", self.activation, tuple(ACTIVATION_NAMES))
        if self.emb_dim % self.num_heads or self.emb_dim % self.encoder_heads:
            raise InputError(f"The number of heads must divide the width, {self.emb_dim}.")

    @property
    def variant(self) -> Variant:
        return _VARIANTS[self.model_type]

    @property
    def head_dim(self) -> int:  # type: ignore[override]
        return self.emb_dim // self.num_heads

    @property
    def input_vocab_size(self) -> int:
        return self.encoder_vocab_size or self.vocab_size

    @property
    def max_encoder_positions(self) -> int | None:
        return None if self.variant.positions == "computed" else self.positions_of("encoder")

    @property
    def max_decoder_positions(self) -> int | None:
        return None if self.variant.positions == "computed" else self.positions_of("decoder")

    @property
    def first_position_row(self) -> int:
        return _FIRST_ROW[self.variant.positions]

    def positions_of(self, stack: str) -> int:
        return self.num_positions

    def parameters(self) -> Iterator[Parameter]:
        shared = "shared" if self.encoder_vocab_size is None else "decoder.embed_tokens"
        tables = [("token_embedder", self.vocab_size, shared)]
        if self.encoder_vocab_size is not None:
            tables.append(("input_embedder", self.encoder_vocab_size, "encoder.embed_tokens"))
        for name, size, theirs in tables:
            shape = size, self.emb_dim
            yield Parameter(
                (name, "embedding"), ("vocab", "embed"), shape, f"model.{theirs}.weight"
            )
        if not self.logits_via_embedding:
            shape = self.emb_dim, self.vocab_size
            yield Parameter(
                ("logits_dense", "kernel"), ("embed", "vocab"), shape, OUTPUT_NAME, True
            )
        if self.variant.logits_bias:
            shape = 1, self.vocab_size
            zeros = functools.partial(np.zeros, shape, np.float32)
            yield Parameter(
                ("logits_bias",), ("one", "vocab"), shape, "final_logits_bias", default=zeros
            )
        for stack, depth in (
            ("encoder", self.num_encoder_layers),
            ("decoder", self.num_decoder_layers),
        ):
            rows = [*self._stack_parameters(stack)]
            for index in range(depth):
                layer = self._layer_parameters(stack)
                rows += [each.inside(f"layers_{index}", f"layers.{index}") for each in layer]
            yield from (each.inside(stack, f"model.{stack}") for each in rows)

    def _stack_parameters(self, stack: str) -> Iterator[Parameter]:
        kind = self.variant.positions
        if kind != "computed":
            shape = self.positions_of(stack) + self.first_position_row, self.emb_dim
            fixed = functools.partial(_fixed_positions, *shape) if kind == "fixed" else None
            axes = "positions", "embed"
            yield Parameter(("positions",), axes, shape, "embed_positions.weight", default=fixed)
        if self.variant.embedding_norm:
            yield from self._norm("embedding_norm", "layernorm_embedding")
        if self.variant.norm_first:
            yield from self._norm("final_norm", "layer_norm")

    def _layer_parameters(self, stack: str) -> Iterator[Parameter]:
        width, mlp = self.emb_dim, self.mlp_dim if stack == "decoder" else self.encoder_mlp_dim
        for block, theirs in _ATTENTION_BLOCKS[stack].items():
            yield from self._norm(f"{block}_norm", f"{theirs}_layer_norm")
            together = ("query", "key", "value") if block == "self_attention" else ("key", "value")
            for name in ("query", "key", "value"):
                sizes, fused = {"embed": width, "joined_kv": width}, together * (name in together)
                yield from _dense((block, name), sizes, f"{theirs}.{name[0]}_proj", fused)
            sizes = {"joined_kv": width, "embed": width}
            yield from _dense((block, "out"), sizes, f"{theirs}.out_proj")
        yield from self._norm("mlp_norm", "final_layer_norm")
        yield from _dense(("mlp", "wi"), {"embed": width, "mlp": mlp}, "fc1")
        yield from _dense(("mlp", "wo"), {"mlp": mlp, "embed": width}, "fc2")

    def _norm(self, name: str, theirs: str) -> Iterator[Parameter]:
        yield Parameter((name, "scale"), ("embed",), (self.emb_dim,), f"{theirs}.weight")
        yield Parameter((name, "bias"), ("embed",), (self.emb_dim,), f"{theirs}.bias")

    @classmethod
    def from_transformers(cls, settings: Settings, ties: Ties) -> tuple[Self, float]:
        if settings["model_type"] == "m2m_100" and settings["pad_token_id"] != 1:
            raise CheckpointError(
                "M2M100's positions count from its pad_token_id, which must be 1."
            )
        apart = not settings.get("share_encoder_decoder_embeddings", True)
        # transformers unties every table at once.
        shared = ties.inputs and ties.outputs and not apart
        config = cls(
            **{field: settings[key] for field, (key, _) in _SETTINGS.items()},
            model_type=settings["model_type"],
            vocab_size=(apart and settings.get("decoder_vocab_size")) or settings["vocab_size"],
            encoder_vocab_size=None if shared else settings["vocab_size"],
            logits_via_embedding=ties.outputs and (shared or apart),
            activation=activation_named(settings["activation_function"]),
        )
        return config, 1.0

    def to_transformers(self) -> Settings:
        settings = {
            "architectures": [self.variant.architecture],
            "model_type": self.model_type,
            **{key: getattr(self, field) for field, (key, _) in _SETTINGS.items()},
            "vocab_size": self.input_vocab_size,
            "activation_function": ACTIVATION_NAMES[self.activation][0],
            "tie_word_embeddings": self.logits_via_embedding,
        }
        if self.model_type == "marian":
            settings["decoder_vocab_size"] = self.vocab_size
            settings["share_encoder_decoder_embeddings"] = self.encoder_vocab_size is None
        return settings


def _dense(
    path: tuple[str, ...], sizes: dict[str, int], theirs: str, fused: tuple[str, ...] = ()
) -> Iterator[Parameter]:
    axes, shape = tuple(sizes), tuple(sizes.values())
    yield Parameter((*path, "kernel"), axes, shape, f"{theirs}.weight", True, fused)
    yield Parameter((*path, "bias"), axes[1:], shape[1:], f"{theirs}.bias")


def _fixed_positions(count: int, width: int) -> np.ndarray:
    """Makes Marian's and Pegasus's table: the sines, then the cosines."""
    angles = np.arange(count)[:, None] / _SINUSOID_BASE ** (np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles[:, : width // 2])], 1).astype(np.float32)


def _computed_positions(rows: Int[Array, "*rows"], width: int) -> Float[Array, "*rows width"]:
    """Computes M2M100's sinusoids, whose slowest wave is exactly at the base."""
    half = width // 2
    step = np.float32(-math.log(_SINUSOID_BASE) / (half - 1))
    angles = rows[..., None].astype(jnp.float32) * np.exp(np.arange(half, dtype=np.float32) * step)
    spare = jnp.zeros((*rows.shape, width % 2), jnp.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), spare], axis=-1)


class _Layer(Part):
    @nn.nowrap
    def attention(self, heads: int) -> Attention:
        head_dim, rate = self.config.emb_dim // heads, self.config.attention_dropout_rate
        return self.child(Attention, heads, head_dim, scaled=True, has_bias=True, dropout_rate=rate)

    @nn.nowrap
    def feed_forward(self, width: int) -> Mlp:
        activations, rate = (self.config.activation,), self.config.activation_dropout_rate
        return self.child(Mlp, width, activations, has_bias=True, dropout_rate=rate)

    def before(self, norm: Normaliser) -> Norm | None:
        return norm.weights() if self.config.variant.norm_first else None

    def after(self, norm: Normaliser, x: Hidden) -> Hidden:
        return x if self.config.variant.norm_first else norm(x)


class EncoderLayer(_Layer):
    def setup(self) -> None:
        self.self_attention = self.attention(self.config.encoder_heads)
        self.self_attention_norm = self.child(Normaliser, has_bias=True)
        self.mlp = self.feed_forward(self.config.encoder_mlp_dim)
        self.mlp_norm = self.child(Normaliser, has_bias=True)

    def __call__(self, x: Hidden, bias: Bias, run: Pass) -> Hidden:
        x, _ = self.self_attention.attend_to_self(
            x, self.before(self.self_attention_norm), bias, run
        )
        x = self.after(self.self_attention_norm, x)
        return self.after(self.mlp_norm, self.mlp(x, self.before(self.mlp_norm), run))


class DecoderLayer(_Layer):
    def setup(self) -> None:
        self.self_attention = self.attention(self.config.num_heads)
        self.self_attention_norm = self.child(Normaliser, has_bias=True)
        self.encoder_decoder_attention = self.attention(self.config.num_heads)
        self.encoder_decoder_attention_norm = self.child(Normaliser, has_bias=True)
        self.mlp = self.feed_forward(self.config.mlp_dim)
        self.mlp_norm = self.child(Normaliser, has_bias=True)

    def cache(self, encoded: Hidden, run: Pass) -> KeysValues:
        return self.encoder_decoder_attention.cache(encoded, run)

    def __call__(
        self, x: Hidden, past: KeysValues, inputs: KeysValues, view: View, run: Pass
    ) -> tuple[Hidden, KeysValues]:
        norm = self.self_attention_norm
        x, outputs = self.self_attention.attend_to_self(
            x, self.before(norm), view.bias, run, past, view.offset
        )
        x, norm = self.after(norm, x), self.encoder_decoder_attention_norm
        x = self.encoder_decoder_attention.attend_to(
            x, self.before(norm), inputs, view.input_bias, run
        )
        x, norm = self.after(norm, x), self.mlp_norm
        return self.after(norm, self.mlp(x, self.before(norm), run)), outputs


class Stack(Part):
    """An encoder's or a decoder's layers, with its positions and its first and last norms."""

    layer: type[Part]
    depth: int

    def setup(self) -> None:
        config, kind = self.config, self.config.variant.positions
        if kind != "computed":
            shape = config.positions_of(self.name) + config.first_position_row, config.emb_dim
            initial: Any = (
                _SMALL if kind == "learned" else lambda _, shape: _fixed_positions(*shape)
            )
            self.positions = self.param("positions", initial, shape)
        self.embedding_norm = self.child(Normaliser, has_bias=True)
        self.layers = [self.child(self.layer) for _ in range(self.depth)]
        self.final_norm = self.child(Normaliser, has_bias=True)

    def enter(self, x: Hidden, placement: Placement, run: Pass) -> Hidden:
        config, kind = self.config, self.config.variant.positions
        x *= math.sqrt(config.emb_dim) if config.scale_embedding else 1.0
        rows = placement.positions + config.first_position_row
        if kind == "computed":
            x += _computed_positions(rows, config.emb_dim)
        else:
            # Padding may stand past the table's end.
            found = jnp.take(self.positions, rows, axis=0, mode="clip")
            x += jax.lax.stop_gradient(found) if kind == "fixed" else found
        return drop(self, self.embedding_norm(x) if config.variant.embedding_norm else x, run)

    def leave(self, x: Hidden) -> Hidden:
        return self.final_norm(x) if self.config.variant.norm_first else x


class Bart(Network):
    config: BartConfig

    def setup(self) -> None:
        config, parts = self.config, (self.config, self.backend)
        self.token_embedder = Embedder(*parts, config.vocab_size, _SMALL)
        self.input_embedder = Embedder(*parts, config.input_vocab_size, _SMALL)
        self.encoder = Stack(*parts, EncoderLayer, config.num_encoder_layers)
        self.decoder = Stack(*parts, DecoderLayer, config.num_decoder_layers)
        self.logits_dense = Dense(*parts, config.emb_dim, config.vocab_size)
        if config.variant.logits_bias:
            self.logits_bias = self.param(
                "logits_bias", nn.initializers.zeros, (1, config.vocab_size)
            )

    @property
    def banned_ids(self) -> tuple[int, ...]:
        """Marian was trained without its padding id, whose logit therefore means nothing."""
        return (self.special_tokens.padding,) if self.config.model_type == "marian" else ()

    def run_encoder(
        self, tokens: Tokens, placement: Placement, run: Pass, part: EncoderPart | None
    ) -> Hidden:
        embedder = self.input_embedder if self.config.encoder_vocab_size else self.token_embedder
        x, layers = self.encoder.enter(embedder(tokens), placement, run), self.encoder.layers
        biases = [masked_bias(placement.visible)] * len(layers)
        return run_encoder_layers(layers, biases, x, run, part)

    def cache_inputs(self, hidden: Hidden, run: Pass) -> tuple[KeysValues, ...]:
        x = self.encoder.leave(hidden)
        return tuple(call_layer(layer, x, run, method="cache") for layer in self.decoder.layers)

    def run_decoder(
        self, tokens: Tokens, cache: Cache, placement: Placement, run: Pass
    ) -> tuple[Hidden, tuple[KeysValues, ...]]:
        x = self.decoder.enter(self.token_embedder(tokens), placement, run)
        views = [View.of(placement)] * len(self.decoder.layers)
        x, outputs = run_decoder_layers(self.decoder.layers, views, x, cache, run)
        return self.decoder.leave(x), outputs

    def output_layer(self, hidden: Hidden) -> tuple[Hidden, Weights]:
        if self.config.logits_via_embedding:
            weights = self.token_embedder.weights(self.config.dtype)
        else:
            weights = self.logits_dense.weights()
        if self.config.variant.logits_bias:
            weights = replace(weights, bias=jax.lax.stop_gradient(self.logits_bias[0]))
        return hidden, weights


FAMILY = BartConfig, Bart
