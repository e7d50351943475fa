"""Fills the decoder's cache with the prompts: in one call, or in chunks when they are long.

A prompt of N tokens fills N entries, from the start token to its last token but one. The search's
first step feeds the last. No logits are computed.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from t5x_lite.backends.base import Readout
from t5x_lite.base import buckets
from t5x_lite.base.types import Params
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache, Placement
from t5x_lite.search.step import decode_to_readout


def prefill_chunk(
    module: Network,
    params: Params,
    cache: Cache,
    tokens: Int[Array, "batch chunk"],
    start: Int[Array, " batch"] | None,
    end: Int[Array, " batch"],
) -> tuple[Readout, Cache]:
    """Writes from each row's `start`; with None, the chunk becomes the whole cache.

    Padding, from `end` on, is written too. Later tokens overwrite it before they read it.
    """
    size = tokens.shape[1]
    placement = Placement.causal(start, size, size if start is None else cache.capacity, end)
    return decode_to_readout(module, params, tokens, cache, placement)


@functools.partial(jax.jit, static_argnames=("module", "chunk_size", "context_buckets"))
def prefill(
    module: Network,
    params: Params,
    cache: Cache,
    decoder_inputs: Int[Array, "batch width"],
    prompt_lengths: Int[Array, " batch"],
    chunk_size: int,
    context_buckets: buckets.Buckets | None,
) -> Cache:
    """Takes as many decoder calls as the longest prompt has chunks, whatever the width is."""
    batch, width = decoder_inputs.shape
    longest = prompt_lengths.max()
    padded = jnp.pad(decoder_inputs, ((0, 0), (0, min(chunk_size, width))))

    def fits(capacity: int, carry: tuple[Array, Cache]) -> Array:
        start, _ = carry
        return (start < longest) & (jnp.minimum(start + chunk_size, longest) <= capacity)

    def add_chunk(size: int, carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
        start, cache = carry
        tokens = lax.dynamic_slice_in_dim(padded, start, size, axis=1)
        starts = jnp.full(batch, start)
        return start + size, prefill_chunk(module, params, cache, tokens, starts, prompt_lengths)[1]

    start = jnp.int32(0)
    for capacity in buckets.resolve(context_buckets, width, growth=4):
        start, cache = lax.while_loop(
            functools.partial(fits, capacity),
            functools.partial(add_chunk, min(chunk_size, capacity)),
            (start, cache.with_capacity(capacity)),
        )
    return cache
