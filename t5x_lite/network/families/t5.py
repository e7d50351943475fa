"""T5 1.0, T5 1.1, Flan-T5, mT5, UMT5, ByT5, CodeT5 and MADLAD-400, under T5X's parameter names."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from t5x_lite.backends.base import Bias, Weights
from t5x_lite.base.checks import check_choice
from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.network.attention import Attention, View, masked_bias, run_decoder_layers
from t5x_lite.network.base import Network, Tokens
from t5x_lite.network.cache import Cache, KeysValues, Placement
from t5x_lite.network.config import (
    ACTIVATION_NAMES,
    EMBEDDING_NAME,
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
    mlp_input_names,
    run_encoder_layers,
)

# Each field's key in config.json, and its default there.
_SETTINGS = {
    "vocab_size": ("vocab_size", 32128),
    "emb_dim": ("d_model", 512),
    "num_heads": ("num_heads", 8),
    "num_encoder_layers": ("num_layers", 6),
    "head_dim": ("d_kv", 64),
    "mlp_dim": ("d_ff", 2048),
    "relative_attention_num_buckets": ("relative_attention_num_buckets", 32),
    "relative_attention_max_distance": ("relative_attention_max_distance", 128),
    "dropout_rate": ("dropout_rate", 0.1),
    "layer_norm_epsilon": ("layer_norm_epsilon", 1e-6),
}
_T5 = dict(_SETTINGS.values()) | {"feed_forward_proj": "relu", "tie_word_embeddings": True}
_MT5_SIZES = {"vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6}
_UMT5 = _T5 | _MT5_SIZES | {"feed_forward_proj": "gated-gelu"}
_MT5 = _UMT5 | {"tie_word_embeddings": False, "scale_decoder_outputs": False}
# Each attention block of a stack: its name, its norm's, and its name in transformers.
_ATTENTION_BLOCKS = {
    "encoder": [("attention", "pre_attention_layer_norm", "SelfAttention")],
    "decoder": [
        ("self_attention", "pre_self_attention_layer_norm", "SelfAttention"),
        ("encoder_decoder_attention", "pre_cross_attention_layer_norm", "EncDecAttention"),
    ],
}


@dataclasses.dataclass(frozen=True)
class T5Config(ModelConfig):
    """T5X's fields and defaults, then those that Hugging Face's configs can vary, then `remat`.

    `dtype` is that of the matrix products. Norms, softmax, logits and the residual stream are
    always float32, so `float32_attention_logits` is accepted and changes nothing.
    """

    vocab_size: int
    dtype: Any = "float32"
    emb_dim: int = 512
    num_heads: int = 8
    num_encoder_layers: int = 6
    num_decoder_layers: int = 6
    head_dim: int = 64
    mlp_dim: int = 2048
    mlp_activations: Sequence[str] = ("relu",)
    dropout_rate: float = 0.1
    logits_via_embedding: bool = False
    float32_attention_logits: bool = False
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    remat: bool = False
    per_layer_positions: bool = False
    """As in UMT5, each layer has its own table of relative positions."""

    TRANSFORMERS_DEFAULTS: ClassVar = {"t5": _T5, "mt5": _MT5, "umt5": _UMT5}
    UNUSED_TENSORS = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\..*"

    def __post_init__(self) -> None:
        names = self.mlp_activations
        if isinstance(names, str) or not isinstance(names, Sequence) or not names:
            raise InputError(f"mlp_activations is {names!r}; give a list, such as ['relu'].")
        for name in names:
            check_choice("An MLP activation", name, tuple(ACTIVATION_NAMES))
        object.__setattr__(self, "mlp_activations", tuple(names))
        super().__post_init__()

    @property
    def model_type(self) -> str:  # type: ignore[override]
        return "umt5" if self.per_layer_positions else "t5"

    def position_tables(self, depth: int) -> list[str]:
        """The name of each layer's."""
        return [
            f"relpos_bias_{n}" if self.per_layer_positions else "relpos_bias" for n in range(depth)
        ]

    def parameters(self) -> Iterator[Parameter]:
        sizes = {"vocab": self.vocab_size, "embed": self.emb_dim, "mlp": self.mlp_dim}
        sizes |= {"heads": self.num_heads, "joined_kv": self.num_heads * self.head_dim}
        sizes |= {"relpos_buckets": self.relative_attention_num_buckets}
        for path, axes, name, *fused in self._table():
            shape = tuple(sizes[axis] for axis in axes.split())
            transposed = path.endswith(("kernel", "rel_embedding"))
            yield Parameter(
                tuple(path.split("/")), tuple(axes.split()), shape, name, transposed, tuple(fused)
            )

    def _table(self) -> Iterator[tuple[str, ...]]:
        """Each parameter's path, its axes, its name in transformers, and what it is fused with."""
        yield "token_embedder/embedding", "vocab embed", EMBEDDING_NAME
        depths = {"encoder": self.num_encoder_layers, "decoder": self.num_decoder_layers}
        for stack, depth in depths.items():
            for index, name in enumerate(dict.fromkeys(self.position_tables(depth))):
                table = (
                    f"{stack}.block.{index}.layer.0.SelfAttention.relative_attention_bias.weight"
                )
                yield f"{stack}/{name}/rel_embedding", "heads relpos_buckets", table
            yield f"{stack}/{stack}_norm/scale", "embed", f"{stack}.final_layer_norm.weight"
            for index in range(depth):
                for path, axes, name, *fused in self._layer_table(stack):
                    name = f"{stack}.block.{index}.layer.{name}.weight"
                    yield f"{stack}/layers_{index}/{path}", axes, name, *fused
        if not self.logits_via_embedding:
            yield "decoder/logits_dense/kernel", "embed vocab", OUTPUT_NAME

    def _layer_table(self, stack: str) -> Iterator[tuple[str, ...]]:
        for at, (block, norm, theirs) in enumerate(_ATTENTION_BLOCKS[stack]):
            yield f"{norm}/scale", "embed", f"{at}.layer_norm"
            together = ("key", "value") if at else ("query", "key", "value")
            for name in ("query", "key", "value"):
                fused = together if name in together else ()
                yield (
                    f"{block}/{name}/kernel",
                    "embed joined_kv",
                    f"{at}.{theirs}.{name[0]}",
                    *fused,
                )
            yield f"{block}/out/kernel", "joined_kv embed", f"{at}.{theirs}.o"
        at, names = len(_ATTENTION_BLOCKS[stack]), mlp_input_names(self.mlp_activations)
        yield "pre_mlp_layer_norm/scale", "embed", f"{at}.layer_norm"
        for name in names:
            yield f"mlp/{name}/kernel", "embed mlp", f"{at}.DenseReluDense.{name}", *names
        yield "mlp/wo/kernel", "mlp embed", f"{at}.DenseReluDense.wo"

    @classmethod
    def from_transformers(cls, settings: Settings, ties: Ties) -> tuple[Self, float]:
        """T5X scales the decoder's output exactly when it ties the matrix. transformers can do
        either without the other, and then the same product needs a matrix of its own here."""
        if not ties.inputs:
            raise CheckpointError(
                "decoder.embed_tokens.weight differs from the encoder's. T5 has one embedding. "
                "An adapter can train it with modules_to_save=['shared'], ensure_weight_tying=True."
            )
        # transformers 5 saves every model as tied, and records the scaling apart.
        scaled = settings.get("scale_decoder_outputs", settings["tie_word_embeddings"])
        projection = str(settings["feed_forward_proj"])
        implied = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
        activation = activation_named(settings.get("dense_act_fn", implied))
        gated = settings.get("is_gated_act", projection.startswith("gated-"))
        config = cls(
            **{field: settings[key] for field, (key, _) in _SETTINGS.items()},
            num_decoder_layers=settings.get("num_decoder_layers") or settings["num_layers"],
            mlp_activations=(activation, "linear") if gated else (activation,),
            logits_via_embedding=bool(scaled and ties.outputs),
            per_layer_positions=settings["model_type"] == "umt5",
        )
        return config, config.emb_dim**-0.5 if scaled else 1.0

    def to_transformers(self) -> Settings:
        """It means the same to transformers 4 and 5."""
        activation, *gate = self.mlp_activations
        if gate not in ([], ["linear"]):
            raise CheckpointError(
                f"transformers has no T5 with mlp_activations={self.mlp_activations}: "
                "it takes one activation, or one and 'linear'."
            )
        projection = "gated-" * len(gate) + ACTIVATION_NAMES[activation][0]
        return {
            "architectures": [f"{self.model_type.upper()}ForConditionalGeneration"],
            "model_type": self.model_type,
            **{key: getattr(self, field) for field, (key, _) in _SETTINGS.items()},
            "num_decoder_layers": self.num_decoder_layers,
            "feed_forward_proj": "gated-gelu" if projection == "gated-gelu_new" else projection,
            "tie_word_embeddings": self.logits_via_embedding,
        }


def _buckets_by_distance(config: T5Config, bidirectional: bool) -> np.ndarray:
    """The bucket of each distance from -max to max: exact when near, logarithmic when far."""
    limit = config.relative_attention_max_distance
    distance = np.arange(-limit, limit + 1)
    count = config.relative_attention_num_buckets // (2 if bidirectional else 1)
    reach = np.abs(distance) if bidirectional else np.maximum(-distance, 0)
    exact = count // 2
    # Some distances fall right on a bucket's edge; the nudge keeps rounding from lowering them.
    growth = np.log(np.maximum(reach, 1) / exact) / np.log(limit / exact)
    far = np.minimum(exact + (growth * (count - exact) + 1e-9).astype(int), count - 1)
    return np.where(reach < exact, reach, far) + (distance > 0) * count * bidirectional


class RelativePositionBias(Part):
    bidirectional: bool

    @nn.compact
    def __call__(self, placement: Placement) -> Bias:
        config = self.config
        table = self.param(
            "rel_embedding",
            nn.initializers.variance_scaling(1.0, "fan_avg", "uniform"),
            (config.num_heads, config.relative_attention_num_buckets),
        )
        by_distance = jnp.asarray(table)[:, _buckets_by_distance(config, self.bidirectional)]
        limit = config.relative_attention_max_distance
        bias = by_distance[:, jnp.clip(placement.distance, -limit, limit) + limit]
        return bias.swapaxes(0, 1)


def _for_each_layer(
    stack: Part, depth: int, make: Callable[[Bias], Any], placement: Placement, bidirectional: bool
) -> list[Any]:
    """Applies `make` to each layer's position bias; only once, if the layers share it."""
    names = stack.config.position_tables(depth)
    made = {
        name: make(stack.child(RelativePositionBias, bidirectional, name=name)(placement))
        for name in dict.fromkeys(names)
    }
    return [made[name] for name in names]


class EncoderLayer(Part):
    def setup(self) -> None:
        config = self.config
        self.pre_attention_layer_norm = self.child(Normaliser)
        self.attention = self.child(Attention, config.num_heads, config.head_dim)
        self.pre_mlp_layer_norm = self.child(Normaliser)
        self.mlp = self.child(Mlp, config.mlp_dim, config.mlp_activations)

    def __call__(self, x: Hidden, bias: Bias, run: Pass) -> Hidden:
        x, _ = self.attention.attend_to_self(x, self.pre_attention_layer_norm.weights(), bias, run)
        return self.mlp(x, self.pre_mlp_layer_norm.weights(), run)


class DecoderLayer(Part):
    def setup(self) -> None:
        config = self.config
        self.pre_self_attention_layer_norm = self.child(Normaliser)
        self.self_attention = self.child(Attention, config.num_heads, config.head_dim)
        self.pre_cross_attention_layer_norm = self.child(Normaliser)
        self.encoder_decoder_attention = self.child(Attention, config.num_heads, config.head_dim)
        self.pre_mlp_layer_norm = self.child(Normaliser)
        self.mlp = self.child(Mlp, config.mlp_dim, config.mlp_activations)

    def cache(self, encoded: Hidden, run: Pass) -> KeysValues:
        return self.encoder_decoder_attention.cache(encoded, run)

    def __call__(
        self, x: Hidden, past: KeysValues, inputs: KeysValues, view: View, run: Pass
    ) -> tuple[Hidden, KeysValues]:
        norm = self.pre_self_attention_layer_norm.weights()
        x, outputs = self.self_attention.attend_to_self(x, norm, view.bias, run, past, view.offset)
        norm = self.pre_cross_attention_layer_norm.weights()
        x = self.encoder_decoder_attention.attend_to(x, norm, inputs, view.input_bias, run)
        return self.mlp(x, self.pre_mlp_layer_norm.weights(), run), outputs


class Encoder(Part):
    def setup(self) -> None:
        self.layers = [self.child(EncoderLayer) for _ in range(self.config.num_encoder_layers)]
        self.encoder_norm = self.child(Normaliser)

    @nn.compact
    def __call__(
        self, x: Hidden, placement: Placement, run: Pass, part: EncoderPart | None
    ) -> Hidden:
        masked = functools.partial(masked_bias, placement.visible)
        biases = _for_each_layer(self, len(self.layers), masked, placement, True)
        return run_encoder_layers(self.layers, biases, drop(self, x, run), run, part)

    def leave(self, x: Hidden, run: Pass) -> Hidden:
        return drop(self, self.encoder_norm(x), run, shared=())


class Decoder(Part):
    def setup(self) -> None:
        config = self.config
        self.layers = [self.child(DecoderLayer) for _ in range(config.num_decoder_layers)]
        self.decoder_norm = self.child(Normaliser)
        self.logits_dense = self.child(Dense, config.emb_dim, config.vocab_size)

    @nn.compact
    def __call__(
        self, x: Hidden, cache: Cache, placement: Placement, run: Pass
    ) -> tuple[Hidden, tuple[KeysValues, ...]]:
        view = functools.partial(View.of, placement)
        views = _for_each_layer(self, len(self.layers), view, placement, False)
        x, outputs = run_decoder_layers(self.layers, views, drop(self, x, run), cache, run)
        return drop(self, self.decoder_norm(x), run), outputs


class Transformer(Network):
    """T5 1.0, T5 1.1 or Flan-T5, as `config` says."""

    config: T5Config

    def setup(self) -> None:
        self.token_embedder = Embedder(self.config, self.backend, self.config.vocab_size)
        self.encoder = Encoder(self.config, self.backend)
        self.decoder = Decoder(self.config, self.backend)

    def run_encoder(
        self, tokens: Tokens, placement: Placement, run: Pass, part: EncoderPart | None
    ) -> Hidden:
        return self.encoder(self.token_embedder(tokens), placement, run, part)

    def cache_inputs(self, hidden: Hidden, run: Pass) -> tuple[KeysValues, ...]:
        encoded = self.encoder.leave(hidden, run)
        return tuple(call_layer(each, encoded, run, method="cache") for each in self.decoder.layers)

    def run_decoder(
        self, tokens: Tokens, cache: Cache, placement: Placement, run: Pass
    ) -> tuple[Hidden, tuple[KeysValues, ...]]:
        return self.decoder(self.token_embedder(tokens), cache, placement, run)

    def output_layer(self, hidden: Hidden) -> tuple[Hidden, Weights]:
        config = self.config
        if config.logits_via_embedding:
            return hidden / math.sqrt(config.emb_dim), self.token_embedder.weights(config.dtype)
        return hidden, self.decoder.logits_dense.weights()


FAMILY = T5Config, Transformer
