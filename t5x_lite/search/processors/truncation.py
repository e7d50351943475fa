"""Top-k and top-p, which narrow what a sample is drawn from."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.search.processors.base import Logits, LogitsProcessor, Memory, Order, Step
from t5x_lite.search.settings import leaf


class TopK(LogitsProcessor):
    count: Int[Array, " batch"] = leaf("int32")

    order = Order.TRUNCATION

    def __call__(self, step: Step, memory: Memory, logits: Logits) -> Logits:
        return jnp.where(keep_best(logits, jnp.ones(()), self.count[:, None]), logits, -jnp.inf)


class TopP(LogitsProcessor):
    mass: Float[Array, " batch"] = leaf("float32")

    order = Order.TRUNCATION + 1

    def __call__(self, step: Step, memory: Memory, logits: Logits) -> Logits:
        kept = keep_best(logits, jax.nn.softmax(logits), self.mass[:, None])
        return jnp.where(kept, logits, -jnp.inf)


def keep_best(
    scores: Float[Array, "*rows vocab"],
    weights: Float[Array, "*rows vocab"],
    total: Float[Array, "*rows"],
) -> Bool[Array, "*rows vocab"]:
    """Marks the fewest best scores whose weights reach `total`, and their ties; all, if none do.

    It needs no sort: the threshold is found a bit at a time, on integers in the floats' order.
    """
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    sign = jnp.uint32(1 << 31)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)

    def refine(step: Array, threshold: Array) -> Array:
        trial = threshold | (sign >> step.astype(jnp.uint32))
        enough = jnp.where(ranks >= trial[..., None], weights, 0).sum(axis=-1) >= total
        return jnp.where(enough, trial, threshold)

    threshold = lax.fori_loop(0, 32, refine, jnp.zeros(scores.shape[:-1], jnp.uint32))
    return ranks >= threshold[..., None]
