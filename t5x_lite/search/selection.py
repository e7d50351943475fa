"""Picking from a vocabulary-sized row without sorting it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends import cpu as kernels

_BLOCK = 128


class Bans(NamedTuple):
    """For each row: one id that may not be picked (or -1), and the first of those past the end."""

    single: Int[Array, "*#rows 1"]
    end: Int[Array, "*#rows 1"]

    def apply(
        self, scores: Float[Array, "*rows n"], ids: Int[Array, "*#rows n"] | None = None
    ) -> Array:
        ids = jnp.arange(scores.shape[-1]) if ids is None else ids
        return jnp.where((ids == self.single) | (ids >= self.end), -jnp.inf, scores)


def _blocks(scores: Float[Array, "*rows vocab"]) -> Float[Array, "*rows blocks members"]:
    *rows, vocab = scores.shape
    padding = [(0, 0)] * len(rows) + [(0, -vocab % _BLOCK)]
    return jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*rows, -1, _BLOCK)


def log_normaliser(logits: Float[Array, "*rows vocab"], *, native: bool) -> Float[Array, "*rows 1"]:
    """logsumexp. Its maximum comes from the blocks', a pass that XLA shares with `top_k`."""
    if native and kernels.can_select(logits):
        return kernels.log_normaliser(logits)
    largest = _blocks(logits).max(axis=-1).max(axis=-1, keepdims=True)
    return largest + jnp.log(jnp.exp(logits - largest).sum(axis=-1, keepdims=True))


def top_k(
    scores: Float[Array, "*rows vocab"], count: int, bans: Bans, *, native: bool
) -> tuple[Float[Array, "*rows count"], Int[Array, "*rows count"]]:
    """`lax.top_k` of what is not banned, reading the row only once with a plain maximum.

    The best `count` scores lie in the `count` blocks with the best maxima. Bans can spoil only two
    maxima, so they are applied to two more blocks and not to the whole row.
    """
    *rows, vocab = scores.shape
    count, searched = min(count, vocab), count + 2
    if native and kernels.can_select(scores):
        return kernels.top_k(scores, count, *bans)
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
