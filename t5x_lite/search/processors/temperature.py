"""The temperature, and the noise that turns picking the best token into drawing a sample."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from t5x_lite.search.processors.base import Logits, LogitsProcessor, Memory, Order, Step
from t5x_lite.search.settings import leaf

GREEDY_TEMPERATURE = 1e-4
"""At or below this, the best token is taken."""


class Temperature(LogitsProcessor):
    temperature: Float[Array, " batch"] = leaf("float32")
    key: UInt32[Array, "batch 2"] = leaf("uint32", (2,))
    first_sample: Int[Array, " batch"] = leaf("int32")
    """The number of the row's first sample, where one input's samples take several rows."""

    order = Order.TEMPERATURE

    @property
    def samples(self) -> Bool[Array, "batch 1 1"]:
        return (self.temperature > GREEDY_TEMPERATURE)[:, None, None]

    def __call__(self, step: Step, memory: Memory, logits: Logits) -> Logits:
        # Banned ids must take no place in top-k, and no share in top-p.
        return step.bans.apply(logits) / jnp.where(self.samples, self.temperature[:, None, None], 1)

    def noise(self, step: Step) -> Logits:
        """Gumbel noise. It depends on the key, the sample and the step, but not on the batch."""
        state = step.state

        def draw(key_data: Array, sample: Array, count: Array) -> Float[Array, " vocab"]:
            key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
            key = jax.random.fold_in(jax.random.fold_in(key, sample), count)
            return jax.random.gumbel(key, step.logits.shape[-1:], jnp.float32)

        samples = self.first_sample[:, None] + jnp.arange(state.num_lanes, dtype=jnp.int32)
        counts = state.position - state.options.prompt_length
        noise = jax.vmap(jax.vmap(draw, in_axes=(None, 0, None)))(self.key, samples, counts)
        return jnp.where(self.samples, noise, 0.0)
