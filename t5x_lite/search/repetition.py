"""Rules against repeating oneself. As in transformers, the start token and the prompt count."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.search.state import SearchState

Scores = Float[Array, "batch lanes vocab"]


def discourage_repeats(state: SearchState, scores: Scores, zero: Array | float) -> Scores:
    """`zero` is the score that the penalty scales away from."""
    history = state.history
    written = jnp.arange(history.shape[-1]) <= state.position[:, None, None]
    penalty = state.options.repetition_penalty[:, None, None]
    centred = scores - zero
    penalised = zero + jnp.where(centred < 0, centred * penalty, centred / penalty)
    scores = jnp.where(_mark(history, written & (penalty != 1), scores), penalised, scores)
    repeats = written & _would_repeat(history, state.position, state.options.no_repeat_ngram_size)
    return jnp.where(_mark(history, repeats, scores), -jnp.inf, scores)


def _mark(
    ids: Int[Array, "batch lanes width"], chosen: Bool[Array, "batch #lanes width"], like: Scores
) -> Bool[Array, "batch lanes vocab"]:
    rows, lanes, _ = jnp.indices((*ids.shape[:2], 1), sparse=True)
    marked = jnp.where(chosen, ids, like.shape[-1])
    return jnp.zeros(like.shape, bool).at[rows, lanes, marked].set(True, mode="drop")


def _would_repeat(
    history: Int[Array, "batch lanes width"], last: Int[Array, " batch"], size: Int[Array, " batch"]
) -> Bool[Array, "batch lanes width"]:
    """Which tokens of the history came right after the `size - 1` that it now ends with."""
    sizes = size[:, None, None]

    def compare(back: Array, matching: Array) -> Array:
        recent = history[jnp.arange(len(history)), :, last + 1 - back]
        return matching & ((back >= sizes) | (jnp.roll(history, back, -1) == recent[..., None]))

    possible = (sizes > 0) & (jnp.arange(history.shape[-1]) >= sizes - 1)
    longest = jnp.minimum(size.max(), history.shape[-1])
    return lax.fori_loop(1, longest, compare, jnp.broadcast_to(possible, history.shape))
