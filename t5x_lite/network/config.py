"""The sizes and switches of a T5 network."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from t5x_lite.base.checks import check_float, check_int
from t5x_lite.base.errors import InputError

ACTIVATIONS = ("relu", "gelu", "gelu_exact", "silu", "linear")


@dataclasses.dataclass(frozen=True)
class T5Config:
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

    def __post_init__(self) -> None:
        # A config is a static argument of jitted functions, so equal ones must hash alike.
        object.__setattr__(self, "mlp_activations", _activation_names(self.mlp_activations))
        object.__setattr__(self, "dtype", _dtype_name(self.dtype))
        for field in dataclasses.fields(self):
            if field.type is int:
                check_int(field.name, getattr(self, field.name), minimum=1)
        check_float("dropout_rate", self.dropout_rate, minimum=0, maximum=1)
        check_float("layer_norm_epsilon", self.layer_norm_epsilon, minimum=1e-30)

    @property
    def mlp_input_names(self) -> tuple[str, ...]:
        count = len(self.mlp_activations)
        return ("wi",) if count == 1 else tuple(f"wi_{index}" for index in range(count))


def _activation_names(activations: Any) -> tuple[str, ...]:
    if isinstance(activations, str) or not isinstance(activations, Sequence) or not activations:
        raise InputError(f"mlp_activations is {activations!r}; give a list, such as ['relu'].")
    for name in activations:
        if name not in ACTIVATIONS:
            raise InputError(f"Unknown MLP activation {name!r}; choose from {ACTIVATIONS}.")
    return tuple(activations)


def _dtype_name(dtype: Any) -> str:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in ("float32", "bfloat16"):
        raise InputError(f"dtype is {name}; use float32 or bfloat16 (T5 overflows float16).")
    return name
