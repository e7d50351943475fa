"""Picking from a vocabulary-sized row without sorting it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

_BLOCK = 128


def top_k(
    scores: Float[Array, "*rows vocab"], count: int
) -> tuple[Float[Array, "*rows count"], Int[Array, "*rows count"]]:
    """`lax.top_k`, reading the row only once with a plain maximum.

    The best `count` scores lie in the `count` blocks with the best maxima.
    """
    *rows, vocab = scores.shape
    if vocab <= 2 * count * _BLOCK:
        values, ids = lax.top_k(scores, min(count, vocab))
        return values, ids
    padding = [(0, 0)] * len(rows) + [(0, -vocab % _BLOCK)]
    blocks = jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*rows, -1, _BLOCK)
    _, best = lax.top_k(blocks.max(axis=-1), count)
    members = jnp.take_along_axis(blocks, best[..., None], axis=-2, mode="promise_in_bounds")
    values, index = lax.top_k(members.reshape(*rows, -1), count)
    block = jnp.take_along_axis(best, index // _BLOCK, axis=-1, mode="promise_in_bounds")
    return values, jnp.minimum(block * _BLOCK + index % _BLOCK, vocab - 1)


def keep_best(
    scores: Float[Array, "*rows vocab"],
    weights: Float[Array, "*rows vocab"],
    total: Float[Array, "*rows"],
) -> Bool[Array, "*rows vocab"]:
    """The fewest best scores whose weights reach `total`, and their ties; all, if none do.

    Finds the threshold one bit at a time, on integers that are ordered as the floats are.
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


def apply_mask(
    scores: Float[Array, "*rows vocab"], mask: Int[Array, "*rows words"]
) -> Float[Array, "*rows vocab"]:
    """Keeps the ids whose bit is set: bit `id % 32` of word `id // 32`."""
    bits = mask[..., None] & (jnp.uint32(1) << jnp.arange(32, dtype=jnp.uint32))
    allowed = bits.reshape(*mask.shape[:-1], -1)[..., : scores.shape[-1]] != 0
    return jnp.where(allowed, scores, -jnp.inf)


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)
