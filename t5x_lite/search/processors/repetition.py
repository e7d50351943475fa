"""Rules against repeating oneself. As in transformers, the start token and the prompt count."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.search.processors.base import Logits, LogitsProcessor, Memory, Order, Step
from t5x_lite.search.settings import leaf


class RepetitionPenalty(LogitsProcessor):
    penalty: Float[Array, " batch"] = leaf("float32", default=1.0)

    order = Order.PENALTY

    def __call__(self, step: Step, memory: Memory, logits: Logits) -> Logits:
        penalty, centred = self.penalty[:, None, None], logits - step.logit_shift
        penalised = step.logit_shift + jnp.where(centred < 0, centred * penalty, centred / penalty)
        return jnp.where(_mark(step, True), penalised, logits)


class NoRepeatNgram(LogitsProcessor):
    size: Int[Array, " batch"] = leaf("int32")

    order = Order.PENALTY

    def __call__(self, step: Step, memory: Memory, logits: Logits) -> Logits:
        """Bans each token that once came after the `size - 1` that the history now ends with."""
        history, last, sizes = step.state.history, step.state.position, self.size[:, None, None]

        def compare(back: Array, matching: Array) -> Array:
            recent = history[jnp.arange(len(history)), :, last + 1 - back]
            return matching & ((back >= sizes) | (jnp.roll(history, back, -1) == recent[..., None]))

        possible = jnp.broadcast_to(jnp.arange(history.shape[-1]) >= sizes - 1, history.shape)
        repeats = lax.fori_loop(
            1, jnp.minimum(self.size.max(), history.shape[-1]), compare, possible
        )
        return jnp.where(_mark(step, repeats), -jnp.inf, logits)


def _mark(step: Step, chosen: Bool[Array, "batch lanes width"] | bool) -> Bool[Array, "..."]:
    """Marks, in rows as long as the vocabulary, the ids at the chosen places of the history."""
    history = step.state.history
    rows, lanes, places = jnp.indices(history.shape, sparse=True)
    chosen &= places <= step.state.position[:, None, None]
    ids = jnp.where(chosen, history, step.logits.shape[-1])
    return jnp.zeros(step.logits.shape, bool).at[rows, lanes, ids].set(True, mode="drop")
