"""Top-k and logsumexp over the vocabulary in XLA, without sorting it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from t5x_lite.backends.base import Bans

_BLOCK = 128


def _blocks(scores: Float[Array, "*rows vocab"]) -> Float[Array, "*rows blocks members"]:
    *rows, vocab = scores.shape
    padding = [(0, 0)] * len(rows) + [(0, -vocab % _BLOCK)]
    return jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*rows, -1, _BLOCK)


def log_normaliser(logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows 1"]:
    """Computes logsumexp. It starts from the blocks' maxima, which XLA shares with `top_k`."""
    largest = _blocks(logits).max(axis=-1).max(axis=-1, keepdims=True)
    return largest + jnp.log(jnp.exp(logits - largest).sum(axis=-1, keepdims=True))


def top_k(
    scores: Float[Array, "*rows vocab"], count: int, bans: Bans
) -> tuple[Float[Array, "*rows count"], Int[Array, "*rows count"]]:
    """Returns `lax.top_k` of what is not banned. The only pass over the row takes maxima.

    The best `count` scores lie in the `count` blocks with the best maxima. Each ban can spoil only
    one maximum, so they are applied to a few more blocks and not to the whole row. Long
    lists of bans are written into the row first.
    """
    if bans.are_many:
        scores, bans = bans.apply(scores), Bans(bans.ids[..., :0], bans.end)
    *rows, vocab = scores.shape
    count, searched = min(count, vocab), count + bans.ids.shape[-1] + 1
    if vocab <= 2 * searched * _BLOCK:
        values, ids = lax.top_k(bans.apply(scores), count)
        return values, ids
    blocks = _blocks(scores)
    maxima = jnp.where(jnp.arange(0, vocab, _BLOCK) < bans.end, blocks.max(axis=-1), -jnp.inf)
    _, best = lax.top_k(maxima, searched)
    members = jnp.take_along_axis(blocks, best[..., None], axis=-2, mode="promise_in_bounds")
    members = members.reshape(*rows, -1)
    ids = (best[..., None] * _BLOCK + jnp.arange(_BLOCK, dtype=jnp.int32)).reshape(*rows, -1)
    values, index = lax.top_k(bans.apply(members, ids), count)
    ids = jnp.take_along_axis(ids, index, axis=-1, mode="promise_in_bounds")
    return values, jnp.minimum(ids, vocab - 1)
