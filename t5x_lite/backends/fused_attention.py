"""A step's attention as one Pallas kernel, for the NVIDIA GPUs that Triton knows.

The bias holds the positions and each beam's ancestry. A row is read only as far as its length.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton  # type: ignore[attr-defined]
from jaxtyping import Array

from t5x_lite.backends.base import HIDDEN, Bias, Entries, Heads

_MOST_TOKENS = 16
_TOKENS_AT_ONCE, _ENTRIES_AT_ONCE, _FEWEST_ENTRIES = 4, 64, 16


def suits(queries: Heads, keys: Entries) -> bool:
    """Says whether the kernel applies. It is for few tokens, and its blocks are powers of two."""
    _, tokens, _, dim = queries.shape
    return tokens <= _MOST_TOKENS and dim.bit_count() == 1 and keys.shape[2] % _FEWEST_ENTRIES == 0


def attend(
    queries: Heads, keys: Entries, values: Entries, bias: Bias, scale: float, interpret: bool
) -> Heads:
    batch, tokens, heads, dim = queries.shape
    entries, together = keys.shape[2], math.gcd(tokens, _TOKENS_AT_ONCE)
    bias = jnp.broadcast_to(bias, (batch, bias.shape[1], tokens, entries))
    is_seen = (bias > HIDDEN / 2).any(axis=(1, 2))
    lengths = jnp.where(is_seen, jnp.arange(1, entries + 1, dtype=jnp.int32), 1).max(axis=1)
    bias_heads = bias.shape[1]
    own_tokens = pl.BlockSpec((None, together, None, dim), lambda b, h, t: (b, t, h, 0))
    own_entries = pl.BlockSpec((None, None, entries, dim), lambda b, h, t: (b, h, 0, 0))
    own_bias = pl.BlockSpec(
        (None, None, together, entries), lambda b, h, t: (b, h % bias_heads, t, 0)
    )
    mixed = pl.pallas_call(
        functools.partial(_kernel, scale=scale, block=math.gcd(entries, _ENTRIES_AT_ONCE)),
        jax.ShapeDtypeStruct(queries.shape, values.dtype),
        grid=(batch, heads, tokens // together),
        in_specs=[
            pl.BlockSpec((None,), lambda b, h, t: (b,)),
            own_tokens,
            own_entries,
            own_entries,
            own_bias,
        ],
        out_specs=own_tokens,
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="decode_attention",
    )(lengths, queries, keys, values, bias)
    # The next product rounds it again, so XLA drops both conversions.
    return mixed.astype(jnp.float32)


def _kernel(
    length: Any,
    queries: Any,
    keys: Any,
    values: Any,
    bias: Any,
    out: Any,
    *,
    scale: float,
    block: int,
) -> None:
    """Computes an online softmax, so that the entries are read once."""
    scaled = queries[...].astype(jnp.float32)[:, None] * scale

    def add_block(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        largest, total, mixed = carry
        part = pl.ds(index * block, block)
        logits = (scaled * keys[part, :].astype(jnp.float32)[None]).sum(axis=-1) + bias[:, part]
        now_largest = jnp.maximum(largest, logits.max(axis=-1))
        weights, kept = jnp.exp(logits - now_largest[:, None]), jnp.exp(largest - now_largest)
        more = (weights[..., None] * values[part, :].astype(jnp.float32)[None]).sum(axis=1)
        return now_largest, total * kept + weights.sum(axis=-1), mixed * kept[:, None] + more

    zeros = jnp.zeros(out.shape[:1], jnp.float32)
    nothing = zeros + 2 * HIDDEN, zeros, jnp.zeros(out.shape, jnp.float32)
    _, total, mixed = lax.fori_loop(0, pl.cdiv(length[...], block), add_block, nothing)
    out[...] = (mixed / total[:, None]).astype(out.dtype)
