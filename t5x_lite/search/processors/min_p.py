"""Min-p: a sample is drawn from the tokens that have some share of the best one's probability."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from t5x_lite.search.processors.base import Logits, LogitsProcessor, Memory, Order, Step
from t5x_lite.search.settings import leaf


class MinP(LogitsProcessor):
    share: Float[Array, " batch"] = leaf("float32")

    order = Order.TRUNCATION + 2  # After top-k and top-p, as in transformers.

    def __call__(self, step: Step, memory: Memory, logits: Logits) -> Logits:
        floor = logits.max(axis=-1, keepdims=True) + jnp.log(self.share[:, None, None])
        return jnp.where(logits >= floor, logits, -jnp.inf)
