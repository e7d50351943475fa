"""Computes cross-attention weights, which the back ends' fused attention never stores.

A teacher-forced pass keeps each layer's queries. Only the heads that are asked for are then
multiplied by their cached keys, so the pass costs little more than a prefill.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t5x_lite.backends.base import HIDDEN
from t5x_lite.base.types import Params
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache, Placement
from t5x_lite.network.layers import SOWN, Hidden


class Attended(NamedTuple):
    weights: Float[Array, "batch heads tokens inputs"]
    """Row `t` is the step that reads token `t`, and writes token `t + 1`. Each row sums to 1."""
    hidden: Hidden
    """The decoder's output, for `Network.logits`."""


def cross_attention(
    network: Network,
    params: Params,
    cache: Cache,
    tokens: Int[Array, "batch tokens"],
    lengths: Int[Array, " batch"],
    heads: Sequence[tuple[int, int]],
) -> Attended:
    """Runs the decoder over `tokens`, and returns the weights of each `(layer, head)` in `heads`.

    `tokens` begin with the start token. Only the encoder's part of `cache` is read. If `hidden` is
    not used, XLA drops the layers after the last one in `heads`.
    """
    size = tokens.shape[1]
    placement = Placement.causal(None, size, size, lengths)
    (hidden, _), sown = network.apply(
        {"params": params}, tokens, cache, placement, method="decode", mutable=SOWN
    )
    by_layer = jax.tree.leaves(sown)
    queries = jnp.stack([by_layer[layer][:, :, head] for layer, head in heads], axis=1)
    stored = jnp.stack(
        [cache.cross_attention[layer].keys[:, head] for layer, head in heads], axis=1
    )
    keys = network.backend.read_entries(stored, queries.shape[-1])
    logits = jnp.einsum("bhqd,bhkd->bhqk", queries.astype(jnp.float32), keys, precision="highest")
    weights = jax.nn.softmax(jnp.where(cache.input_mask[:, None, None], logits, HIDDEN))
    return Attended(weights, hidden)
