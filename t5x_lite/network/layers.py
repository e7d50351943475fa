"""The network's small parts. Each reads T5X's parameters or the prediction layout."""

import functools
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t5x_lite.backends.quantisation import rotate
from t5x_lite.network.config import T5Config
from t5x_lite.network.products import einsum, project

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "linear": lambda x: x,
}


def fused_name(names: Sequence[str]) -> str:
    """Where the prediction layout keeps several kernels as one."""
    return "+".join(names)


class Dense(nn.Module):
    config: T5Config
    features: int
    init_variance: float = 1.0
    init_distribution: str = "truncated_normal"

    @nn.compact
    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows features"]:
        if self.has_variable("params", "weight"):
            return project(x, **self.variables["params"])
        init = nn.initializers.variance_scaling(
            self.init_variance,
            "fan_in",
            self.init_distribution,  # type: ignore[arg-type]
        )
        kernel = self.param("kernel", init, (x.shape[-1], self.features))
        dtype = self.config.dtype
        return einsum("...i,io->...o", x.astype(dtype), kernel.astype(dtype))


def apply_together(owner: nn.Module, x: Array, layers: Sequence[Dense]) -> list[Array]:
    """Applies each of `owner`'s layers to `x`, as one product if their kernels were fused."""
    name = fused_name([str(layer.name) for layer in layers])
    if len(layers) > 1 and owner.has_variable("params", name):
        return jnp.split(project(x, **owner.get_variable("params", name)), len(layers), axis=-1)
    return [layer(x) for layer in layers]


class Embedder(nn.Module):
    config: T5Config

    def setup(self) -> None:
        if self.has_variable("params", "weight"):
            self.table = dict(self.variables["params"])
        else:
            shape = (self.config.vocab_size, self.config.emb_dim)
            self.table = {"weight": self.param("embedding", nn.initializers.normal(1.0), shape)}

    def __call__(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows embed"]:
        vectors = jnp.asarray(self.table["weight"])[tokens].astype(jnp.float32)
        if "scale" in self.table:
            return rotate(vectors) * jnp.asarray(self.table["scale"])[tokens][..., None]
        return vectors

    def attend(self, x: Float[Array, "*rows embed"]) -> Float[Array, "*rows vocab"]:
        x /= math.sqrt(x.shape[-1])
        if self.has_variable("params", "weight"):
            return project(x, **self.table)
        dtype = self.config.dtype
        return einsum("...i,oi->...o", x.astype(dtype), self.table["weight"].astype(dtype))


class RMSNorm(nn.Module):
    config: T5Config

    @nn.compact
    def __call__(self, x: Float[Array, "*rows embed"]) -> Float[Array, "*rows embed"]:
        scale = self.param("scale", nn.initializers.ones, (x.shape[-1],))
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.config.layer_norm_epsilon) * scale


class Dropout(nn.Module):
    """Like T5X's, it drops a feature at all of a row's positions at once."""

    config: T5Config
    broadcast_dims: Sequence[int] = (-2,)

    @nn.compact
    def __call__(self, x: Array, enable: bool) -> Array:
        dropout = nn.Dropout(self.config.dropout_rate, broadcast_dims=self.broadcast_dims)
        return dropout(x, deterministic=not enable)


class Mlp(nn.Module):
    config: T5Config

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens embed"], dropout: bool) -> Array:
        config = self.config
        layers = [Dense(config, config.mlp_dim, name=name) for name in config.mlp_input_names]
        parts = zip(config.mlp_activations, apply_together(self, x, layers), strict=True)
        hidden = functools.reduce(jnp.multiply, [_ACTIVATIONS[name](y) for name, y in parts])
        return Dense(config, config.emb_dim, name="wo")(Dropout(config)(hidden, dropout))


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


class RelativePositionBias(nn.Module):
    config: T5Config
    bidirectional: bool

    @nn.compact
    def __call__(
        self, distance: Int[Array, "batch tokens entries"]
    ) -> Float[Array, "batch heads tokens entries"]:
        config = self.config
        table = self.param(
            "rel_embedding",
            nn.initializers.variance_scaling(1.0, "fan_avg", "uniform"),
            (config.num_heads, config.relative_attention_num_buckets),
        )
        by_distance = jnp.asarray(table)[:, _buckets_by_distance(config, self.bidirectional)]
        limit = config.relative_attention_max_distance
        return by_distance[:, jnp.clip(distance, -limit, limit) + limit].swapaxes(0, 1)
