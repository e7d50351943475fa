"""What every family's config offers, and the table of a model's parameters."""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from t5x_lite.base.checks import check_float, check_int
from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.base.options import named

Path = tuple[str, ...]
Settings = dict[str, Any]
"""The content of transformers' config.json."""

EMBEDDING_NAME, OUTPUT_NAME = "shared.weight", "lm_head.weight"
# transformers' names for each activation; the first is the one exported.
ACTIVATION_NAMES = {
    "relu": ("relu",),
    "gelu": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "gelu_exact": ("gelu_python", "gelu"),
    "silu": ("silu", "swish"),
    "linear": ("linear",),
}


class Parameter(NamedTuple):
    """One array. A product's is called "kernel", and a token table "embedding"."""

    path: Path
    axes: tuple[str, ...]
    """T5X's logical names."""
    shape: tuple[int, ...]
    name: str
    """In transformers."""
    transposed: bool = False
    """In transformers."""
    fused: tuple[str, ...] = ()
    """The layers beside it that read the same input, itself included."""
    default: Callable[[], np.ndarray] | None = None
    """Makes it, if transformers' files may leave it out."""
    stored_shape: tuple[int, ...] | None = None
    """A convolution's shape in transformers. Here, the axes after the first are one."""
    exported: bool = True
    """False if transformers' model has no place for it, and it cannot change a result."""

    def inside(self, ours: str, theirs: str) -> "Parameter":
        return self._replace(path=(ours, *self.path), name=f"{theirs}.{self.name}")


class Ties(NamedTuple):
    """Whether the encoder's token table, and the output matrix, are the decoder's token table."""

    inputs: bool
    outputs: bool


class ModelConfig(abc.ABC):
    """A frozen dataclass, with at least these fields."""

    model_type: str
    vocab_size: int
    dtype: Any
    emb_dim: int
    num_heads: int
    head_dim: int
    mlp_dim: int
    num_encoder_layers: int
    num_decoder_layers: int
    dropout_rate: float
    layer_norm_epsilon: float
    remat: bool

    TRANSFORMERS_DEFAULTS: ClassVar[dict[str, Settings]]
    """For each `model_type` that the family runs, what holds where config.json is silent."""
    UNUSED_TENSORS: ClassVar[str]
    """A pattern for the tensors that files may hold and nothing reads."""

    def __post_init__(self) -> None:
        # A config is a static argument of jitted functions, so equal ones must hash alike.
        object.__setattr__(self, "dtype", _dtype_name(self.dtype))
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if field.type is int:
                check_int(field.name, getattr(self, field.name), minimum=1)
        check_float("dropout_rate", self.dropout_rate, minimum=0, maximum=1)
        check_float("layer_norm_epsilon", self.layer_norm_epsilon, minimum=1e-30)

    @property
    def input_vocab_size(self) -> int:
        return self.vocab_size

    @property
    def max_encoder_positions(self) -> int | None:
        """Where the encoder's table of positions ends, if it has one."""
        return None

    @property
    def max_decoder_positions(self) -> int | None:
        return None

    @property
    def reads_audio(self) -> bool:
        """Whether the encoder takes a spectrogram, and not token ids."""
        return False

    def input_shape(self, length: int) -> jax.ShapeDtypeStruct:
        """The array from which the encoder makes `length` positions: by default, token ids."""
        return jax.ShapeDtypeStruct((length,), np.int32)

    @abc.abstractmethod
    def parameters(self) -> Iterator[Parameter]: ...

    @classmethod
    @abc.abstractmethod
    def from_transformers(cls, settings: Settings, ties: Ties) -> tuple[Self, float]:
        """The config, and a factor for the stored output matrix."""

    @abc.abstractmethod
    def to_transformers(self) -> Settings: ...

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def check_partitions(self, num_partitions: int) -> None:
        for name in ("num_heads", "mlp_dim"):
            if getattr(self, name) % num_partitions:
                raise InputError(
                    f"{named('num_partitions')} is {num_partitions}, which does not divide the "
                    f"model's {name} ({getattr(self, name)}). Choose a number that does."
                )


def activation_named(name: str) -> str:
    """Ours for one of transformers' names."""
    for activation, names in ACTIVATION_NAMES.items():
        if name in names:
            return activation
    raise CheckpointError(
        f"The model's activation {name!r} is not supported; ReLU, GELU and SiLU are."
    )


def _dtype_name(dtype: Any) -> str:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in ("float32", "bfloat16"):
        raise InputError(f"dtype is {name}; use float32 or bfloat16 (T5 overflows float16).")
    return name
