"""Cuts and masks over a vocabulary-sized row."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int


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
