"""The parts that families share. They hold the parameters, and the back end does the arithmetic."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends.base import PRODUCT, Backend, Bias, Norm, Rows, Weights
from t5x_lite.backends.xla import activate
from t5x_lite.network.config import ModelConfig
from t5x_lite.network.lora import adapted

Hidden = Float[Array, "batch tokens embed"]
Child = TypeVar("Child", bound="Part")
PACKED = "packed"
"""The name of a layer's `Weights` in the prediction layout."""
SOWN = "intermediates"
"""The Flax collection for values that a caller may ask a pass to keep."""


@struct.dataclass
class Pass:
    """What holds for every layer in one pass over a stack."""

    active: Bool[Array, "batch tokens"] | None
    """The tokens whose results are wanted. A back end may skip the others."""
    dropout: bool = struct.field(pytree_node=False, default=False)


class EncoderPart(NamedTuple):
    """The encoder's layers from `first` up to `last`. The bounds are values, and never compile."""

    first: Int[Array, ""]
    last: Int[Array, ""]
    hidden: Hidden
    """The output of the layer before `first`, if there is one."""


class Part(nn.Module):
    config: Any
    backend: Backend

    @nn.nowrap
    def child(self, kind: type[Child], *args: Any, **options: Any) -> Child:
        return kind(self.config, self.backend, *args, **options)


class Dense(Part):
    inputs: int
    outputs: int
    initial: Callable[..., Array] = nn.initializers.lecun_normal()
    has_bias: bool = False

    @nn.compact
    def weights(self) -> Weights:
        if self.backend.precision is not None:
            return self.get_variable("params", PACKED)
        kernel = self.param("kernel", self.initial, (self.inputs, self.outputs))
        bias = self.param("bias", nn.initializers.zeros, (self.outputs,)) if self.has_bias else None
        return adapted(self, Weights(kernel.astype(self.config.dtype).T, bias=bias))


class Embedder(Part):
    vocab_size: int
    initial: Callable[..., Array] = nn.initializers.normal(1.0)

    @nn.compact
    def weights(self, dtype: str = "float32") -> Weights:
        if self.backend.precision is not None:
            return self.get_variable("params", PACKED)
        table = self.param("embedding", self.initial, (self.vocab_size, self.config.emb_dim))
        return adapted(self, Weights(table.astype(dtype)))

    def __call__(self, tokens: Int[Array, "batch tokens"]) -> Hidden:
        return self.backend.embed(self.weights(), tokens)


class Normaliser(Part):
    """An RMS norm, or with `has_bias` a LayerNorm."""

    has_bias: bool = False

    @nn.compact
    def weights(self) -> Norm:
        shape = (self.config.emb_dim,)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape) if self.has_bias else None
        return Norm(scale, bias, self.config.layer_norm_epsilon)

    def __call__(self, x: Hidden) -> Hidden:
        return self.backend.normalise(x, self.weights())


def fused_name(names: Sequence[str]) -> str:
    """Where the prediction layout keeps several kernels as one."""
    return "+".join(names)


class Block(Part):
    """A residual block: products that read one input, and one that adds to it."""

    def project_in(
        self,
        layers: Sequence[Dense],
        x: Hidden,
        norm: Norm | None,
        run: Pass,
        activations: Sequence[str] = (),
    ) -> list[Rows]:
        project = functools.partial(self.backend.project, active=run.active)
        if len(layers) == 1:
            return project(x, layers[0].weights(), norm=norm, activations=activations)
        if self.backend.fuses:
            fused: Any = self.get_variable(
                "params", fused_name([str(each.name) for each in layers])
            )
            return project(x, fused[PACKED], norm=norm, activations=activations)
        x = x if norm is None else self.backend.normalise(x, norm)
        parts = [project(x, layer.weights())[0] for layer in layers]
        return [activate(parts, activations)] if activations else parts

    def project_out(self, layer: Dense, y: Rows, residual: Hidden, run: Pass) -> Hidden:
        if run.dropout:
            return residual + drop(self, self.backend.project(y, layer.weights())[0], run)
        return self.backend.project(y, layer.weights(), active=run.active, residual=residual)[0]


def drop(
    owner: Part, x: Array, run: Pass, rate: float | None = None, shared: Sequence[int] = (-2,)
) -> Array:
    """Dropout. Like T5X's, it drops a feature at all of a row's positions at once."""
    rate = owner.config.dropout_rate if rate is None else rate
    if not (run.dropout and rate):
        return x
    dropout = nn.Dropout(rate, shared, deterministic=False, parent=None)
    return dropout.apply({}, x, rng=owner.make_rng("dropout"))  # type: ignore[return-value]


class Mlp(Block):
    """With several activations it is gated: each has a kernel, and their results are multiplied."""

    width: int
    activations: Sequence[str]
    has_bias: bool = False
    dropout_rate: float | None = None

    @nn.compact
    def __call__(self, x: Hidden, norm: Norm | None, run: Pass) -> Hidden:
        dense = functools.partial(self.child, Dense, has_bias=self.has_bias)
        embed, names = self.config.emb_dim, mlp_input_names(self.activations)
        layers = [dense(embed, self.width, name=name) for name in names]
        (hidden,) = self.project_in(layers, x, norm, run, self.activations)
        hidden = drop(self, hidden, run, self.dropout_rate)
        return self.project_out(dense(self.width, embed, name="wo"), hidden, x, run)


def mlp_input_names(activations: Sequence[str]) -> tuple[str, ...]:
    count = len(activations)
    return ("wi",) if count == 1 else tuple(f"wi_{index}" for index in range(count))


def call_layer(layer: Part, *args: Any, method: str = "__call__") -> Any:
    """Calls a layer through one jitted function, so that a stack is traced and lowered once."""
    if layer.is_initializing():
        return getattr(layer, method)(*args)
    rngs = {"dropout": layer.make_rng("dropout")} if layer.has_rng("dropout") else {}
    return _apply(type(layer), layer.config, layer.backend, method, layer.variables, rngs, args)


def call_sowing_layer(layer: Part, *args: Any) -> tuple[Any, list[Array]]:
    """Calls a layer as `call_layer` does, and also returns the arrays that its parts sow."""
    parts = type(layer), layer.config, layer.backend
    result, sown = _apply(*parts, "__call__", layer.variables, {}, args, mutable=SOWN)
    return result, jax.tree.leaves(sown)


def run_encoder_layers(
    layers: Sequence[Part], biases: Sequence[Bias], x: Hidden, run: Pass, part: EncoderPart | None
) -> Hidden:
    if part is not None:
        x = lax.select(part.first == 0, x, part.hidden)
    for index, (layer, bias) in enumerate(zip(layers, biases, strict=True)):
        if part is None:
            x = call_layer(layer, x, bias, run)
            continue
        apply = functools.partial(
            _apply, type(layer), layer.config, layer.backend, "__call__", layer.variables, {}
        )
        is_wanted = (part.first <= index) & (index < part.last)
        x = lax.cond(is_wanted, apply, lambda args: args[0], (x, bias, run))
    return x


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), static_argnames="mutable")
def _apply(
    kind: type[Part],
    config: ModelConfig,
    backend: Backend,
    method: str,
    variables: Any,
    rngs: dict[str, Array],
    args: tuple[Any, ...],
    mutable: str | bool = False,
) -> Any:
    layer = kind(config, backend, parent=None)
    apply: Callable[..., Any] = functools.partial(layer.apply, method=method, mutable=mutable)
    if backend.precision is None:
        # The backward pass recomputes all but the products, or with `remat` those too.
        kept = () if config.remat else (PRODUCT,)
        apply = jax.checkpoint(apply, policy=jax.checkpoint_policies.save_only_these_names(*kept))
    return apply(variables, *args, rngs=rngs)
