"""Multi-head attention, as a residual block."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from t5x_lite.backends.base import HIDDEN, Bias, Heads, Norm
from t5x_lite.network.cache import Cache, KeysValues, Placement
from t5x_lite.network.layers import (
    SOWN,
    Block,
    Dense,
    Hidden,
    Part,
    Pass,
    call_layer,
    call_sowing_layer,
    drop,
)

Offset = Int[Array, " batch"] | None


def masked_bias(visible: Bool[Array, "#batch #tokens entries"], bias: Bias | float = 0.0) -> Bias:
    return jnp.where(visible[:, None], bias, HIDDEN)


class View(NamedTuple):
    """One decoder layer's write offset, and its biases for self- and cross-attention."""

    offset: Offset
    bias: Bias
    input_bias: Bias

    @classmethod
    def of(cls, placement: Placement, position_bias: Bias | float = 0.0) -> "View":
        assert placement.visible_inputs is not None
        bias = masked_bias(placement.visible, position_bias)
        return cls(placement.offset, bias, masked_bias(placement.visible_inputs))


def run_decoder_layers(
    layers: Sequence[Part], views: Sequence[View], x: Hidden, cache: Cache, run: Pass
) -> tuple[Hidden, tuple[KeysValues, ...]]:
    """Runs the layers. A caller that collects `SOWN` gets their cross-attention queries."""
    written = []
    cached = zip(cache.self_attention, cache.cross_attention, strict=True)
    for layer, view, (past, inputs) in zip(layers, views, cached, strict=True):
        if layer.is_mutable_collection(SOWN):
            (x, outputs), (queries,) = call_sowing_layer(layer, x, past, inputs, view, run)
            # One tuple keeps them in order, where names would sort layer 10 before layer 2.
            layers[0].parent.sow(SOWN, "queries", queries)  # type: ignore[union-attr]
        else:
            x, outputs = call_layer(layer, x, past, inputs, view, run)
        written.append(outputs)
    return x, tuple(written)


class Attention(Block):
    num_heads: int
    head_dim: int
    scaled: bool = False
    """Divides the logits by sqrt(head_dim). T5 has that in its queries' initial values instead."""
    has_bias: bool = False
    dropout_rate: float | None = None

    def setup(self) -> None:
        def dense(inputs: int, outputs: int, variance: float = 1.0) -> Dense:
            init = nn.initializers.variance_scaling(variance, "fan_in", "normal")
            return self.child(Dense, inputs, outputs, init, self.has_bias)

        embed, width = self.config.emb_dim, self.num_heads * self.head_dim
        self.query = dense(embed, width, 1.0 if self.scaled else 1 / self.head_dim)
        self.key = dense(embed, width)
        self.value = dense(embed, width)
        self.out = dense(width, embed)

    def attend_to_self(
        self,
        x: Hidden,
        norm: Norm | None,
        bias: Bias,
        run: Pass,
        past: KeysValues | None = None,
        offset: Offset = None,
    ) -> tuple[Hidden, KeysValues]:
        queries, keys, values = self._heads([self.query, self.key, self.value], x, norm, run)
        memory = self._written(keys, values, past, offset)
        return self._attend(x, queries, memory, bias, run), memory

    def cache(self, encoded: Hidden, run: Pass) -> KeysValues:
        """Computes the keys and values that `attend_to` reads."""
        keys, values = self._heads([self.key, self.value], encoded, None, run)
        return self._written(keys, values, None, None)

    def attend_to(
        self, x: Hidden, norm: Norm | None, memory: KeysValues, bias: Bias, run: Pass
    ) -> Hidden:
        (queries,) = self._heads([self.query], x, norm, run)
        if self.is_mutable_collection(SOWN):
            self.sow(SOWN, "queries", queries * self._scale)
        return self._attend(x, queries, memory, bias, run)

    @property
    def _scale(self) -> float:
        return self.head_dim**-0.5 if self.scaled else 1.0

    def _heads(self, layers: list[Dense], x: Hidden, norm: Norm | None, run: Pass) -> list[Heads]:
        shape = (*x.shape[:2], self.num_heads, self.head_dim)
        return [y.reshape(shape) for y in self.project_in(layers, x, norm, run)]

    def _written(
        self, keys: Heads, values: Heads, past: KeysValues | None, offset: Offset
    ) -> KeysValues:
        write, dtype = self.backend.write_entries, self.config.dtype
        old_keys, old_values = (None, None) if past is None else (past.keys, past.values)
        return KeysValues(
            write(old_keys, keys, offset, self.backend.key_dtype(dtype)),
            write(old_values, values, offset, dtype),
        )

    def _attend(
        self, x: Hidden, queries: Heads, memory: KeysValues, bias: Bias, run: Pass
    ) -> Hidden:
        dropout = (
            functools.partial(drop, self, run=run, rate=self.dropout_rate) if run.dropout else None
        )
        mixed = self.backend.attend(queries, memory.keys, memory.values, bias, self._scale, dropout)
        return self.project_out(self.out, mixed.reshape(*x.shape[:2], -1), x, run)
