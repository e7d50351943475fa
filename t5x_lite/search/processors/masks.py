"""Masks over the vocabulary, with a bit for each id: bit `id % 32` of word `id // 32`."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def apply_mask(
    scores: Float[Array, "*rows vocab"], mask: Int[Array, "*rows words"]
) -> Float[Array, "*rows vocab"]:
    bits = mask[..., None] & (jnp.uint32(1) << jnp.arange(32, dtype=jnp.uint32))
    allowed = bits.reshape(*mask.shape[:-1], -1)[..., : scores.shape[-1]] != 0
    return jnp.where(allowed, scores, -jnp.inf)


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)
