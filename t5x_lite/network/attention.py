"""Multi-head attention as T5 has it: no scaling of the logits, and no biases."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends import cpu as kernels
from t5x_lite.network.cache import KeysValues
from t5x_lite.network.config import T5Config
from t5x_lite.network.layers import Dense, Dropout, apply_together
from t5x_lite.network.products import attention_logits, einsum

Bias = Float[Array, "#batch #heads #tokens entries"]

# Finite, so that a row with nothing visible (padding) gives no NaN.
_HIDDEN = -1e10


def masked_bias(visible: Bool[Array, "#batch #tokens entries"], bias: Bias | float = 0.0) -> Bias:
    return jnp.where(visible[:, None], bias, _HIDDEN)


class Attention(nn.Module):
    config: T5Config

    def setup(self) -> None:
        config = self.config
        width = config.num_heads * config.head_dim
        # The usual 1/sqrt(head_dim) lives in the query's initial values.
        self.query = Dense(config, width, 1 / config.head_dim, "normal")
        self.key = Dense(config, width, 1.0, "normal")
        self.value = Dense(config, width, 1.0, "normal")
        self.out = Dense(config, config.emb_dim, 1.0, "normal")
        self.dropout = Dropout(config)

    def attend_to_self(
        self,
        x: Float[Array, "batch tokens embed"],
        bias: Bias,
        dropout: bool,
        past: KeysValues | None = None,
        offset: Int[Array, " batch"] | None = None,
    ) -> tuple[Float[Array, "batch tokens embed"], KeysValues]:
        queries, keys, values = self._heads(x, self.query, self.key, self.value)
        memory = self._stored(keys, values)
        if past is not None and offset is not None:
            memory = past.write(memory, offset)
        return self._attend(queries, memory, bias, dropout), memory

    def memorise(self, encoded: Float[Array, "batch inputs embed"]) -> KeysValues:
        return self._stored(*self._heads(encoded, self.key, self.value))

    def attend_to(
        self, x: Float[Array, "batch tokens embed"], memory: KeysValues, bias: Bias, dropout: bool
    ) -> Float[Array, "batch tokens embed"]:
        (queries,) = self._heads(x, self.query)
        return self._attend(queries, memory, bias, dropout)

    def _heads(self, x: Array, *layers: Dense) -> list[Float[Array, "batch heads tokens dim"]]:
        config = self.config
        shape = (*x.shape[:2], config.num_heads, config.head_dim)
        outputs = apply_together(self, x, layers)
        return [y.reshape(shape).swapaxes(1, 2) for y in outputs]

    def _uses_kernels(self) -> bool:
        # The kernel has no gradient, and only the prediction layout is sure to need none.
        predicting = self.out.has_variable("params", "weight")
        return predicting and kernels.take_attention(self.config.head_dim)

    def _stored(self, keys: Array, values: Array) -> KeysValues:
        memory = KeysValues(keys.astype(self.config.dtype), values.astype(self.config.dtype))
        return jax.tree.map(kernels.as_bits, memory) if self._uses_kernels() else memory

    def _attend(self, queries: Array, memory: KeysValues, bias: Bias, dropout: bool) -> Array:
        if self._uses_kernels() and kernels.can_attend(memory.keys):
            mixed = kernels.attend(queries.swapaxes(1, 2), memory.keys, memory.values, bias)
        else:
            memory = jax.tree.map(kernels.from_bits, memory)
            queries = queries.astype(self.config.dtype)
            mixed = self._mix(queries, memory, bias, dropout).swapaxes(1, 2)
        return self.out(mixed.reshape(*mixed.shape[:2], -1))

    def _mix(self, queries: Array, memory: KeysValues, bias: Bias, dropout: bool) -> Array:
        logits = attention_logits(queries, memory.keys) + bias
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
        kept = self.dropout(weights, dropout).astype(memory.values.dtype)
        # Normalising the output, not the weights, saves a pass over the larger array.
        return einsum("bhqk,bhkd->bhqd", kept, memory.values) / weights.sum(-1, keepdims=True)
