"""A Hugging Face config.json to a `T5Config`, and back."""

from pathlib import Path
from typing import Any

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.folders import read_json
from t5x_lite.network.config import T5Config

Settings = dict[str, Any]

_SIZES = {
    "vocab_size": "vocab_size",
    "emb_dim": "d_model",
    "num_heads": "num_heads",
    "num_encoder_layers": "num_layers",
    "num_decoder_layers": "num_decoder_layers",
    "head_dim": "d_kv",
    "mlp_dim": "d_ff",
    "relative_attention_num_buckets": "relative_attention_num_buckets",
    "relative_attention_max_distance": "relative_attention_max_distance",
}
_RATES = ("dropout_rate", "layer_norm_epsilon")
# What transformers assumes where config.json is silent.
_T5_DEFAULTS = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "dropout_rate": 0.1,
    "layer_norm_epsilon": 1e-6,
    "feed_forward_proj": "relu",
    "tie_word_embeddings": True,
}
_MT5_DEFAULTS = _T5_DEFAULTS | {
    "vocab_size": 250112,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "scale_decoder_outputs": False,
}
_DEFAULTS = {"t5": _T5_DEFAULTS, "mt5": _MT5_DEFAULTS}
# The first name of each is the one exported. T5X's "gelu" is the tanh approximation.
_ACTIVATION_NAMES = {
    "relu": ("relu",),
    "gelu": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "gelu_exact": ("gelu_python", "gelu"),
    "silu": ("silu", "swish"),
    "linear": ("linear",),
}


def read_settings(path: Path) -> Settings:
    """The file's settings, checked, with transformers' defaults filled in."""
    given = {key: value for key, value in read_json(path).items() if value is not None}
    model_type = str(given.get("model_type"))
    if model_type not in _DEFAULTS:
        raise CheckpointError(
            f"{path} has model_type {model_type!r}, which is not supported. "
            "The types that run are 't5' (T5 1.0 and 1.1, Flan-T5, ByT5) and 'mt5'."
        )
    settings: Settings = _DEFAULTS[model_type] | given
    settings.setdefault("num_decoder_layers", settings["num_layers"])
    # transformers 5 saves every model as tied, and records the scaling apart.
    settings.setdefault("scale_decoder_outputs", settings["tie_word_embeddings"])
    for key in _SIZES.values():
        if type(settings[key]) is not int or settings[key] < 1:
            raise CheckpointError(f"{path} has {key}={settings[key]!r}; it must be 1 or more.")
    for key in _RATES:
        if not isinstance(settings[key], int | float):
            raise CheckpointError(f"{path} has {key}={settings[key]!r}; it must be a number.")
    for key in ("pad_token_id", "decoder_start_token_id"):
        if settings.get(key, 0) != 0:
            raise CheckpointError(f"{path} has {key}={settings[key]!r}; only 0 is supported.")
    return settings


def to_config(settings: Settings, *, logits_via_embedding: bool) -> T5Config:
    return T5Config(
        **{field: settings[key] for field, key in _SIZES.items()},
        **{key: settings[key] for key in _RATES},
        mlp_activations=_activations(settings),
        logits_via_embedding=logits_via_embedding,
    )


def _activations(settings: Settings) -> tuple[str, ...]:
    projection = str(settings["feed_forward_proj"])
    implied = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    name = settings.get("dense_act_fn", implied)
    gated = settings.get("is_gated_act", projection.startswith("gated-"))
    for activation, names in _ACTIVATION_NAMES.items():
        if name in names:
            return (activation, "linear") if gated else (activation,)
    raise CheckpointError(
        f"The model's activation {name!r} is not supported; ReLU, GELU and SiLU are."
    )


def to_settings(config: T5Config, *, eos_id: int) -> Settings:
    """A config.json that means the same to transformers 4 and 5."""
    activation, *gate = config.mlp_activations
    if gate not in ([], ["linear"]):
        raise CheckpointError(
            f"transformers has no T5 with mlp_activations={config.mlp_activations}: "
            "it takes one activation, or one and 'linear'."
        )
    projection = "gated-" * len(gate) + _ACTIVATION_NAMES[activation][0]
    return {
        "architectures": ["T5ForConditionalGeneration"],
        "model_type": "t5",
        "is_encoder_decoder": True,
        **{key: getattr(config, field) for field, key in _SIZES.items()},
        **{key: getattr(config, key) for key in _RATES},
        "feed_forward_proj": "gated-gelu" if projection == "gated-gelu_new" else projection,
        "tie_word_embeddings": config.logits_via_embedding,
        "pad_token_id": 0,
        "decoder_start_token_id": 0,
        "eos_token_id": eos_id,
    }
