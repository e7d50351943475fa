"""The engine's programs, as functions of arrays. Lengths are values, so they compile nothing."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends.base import Readout
from t5x_lite.backends.meshes import spread
from t5x_lite.base.state import replace
from t5x_lite.base.types import Params
from t5x_lite.engine.plans import Align, Prefill, Program, Rank, Score
from t5x_lite.engine.rows import Layers
from t5x_lite.models.prefill import prefill_chunk
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache, Placement
from t5x_lite.network.cross_attention import cross_attention
from t5x_lite.network.layers import EncoderPart, Hidden, Pass
from t5x_lite.search.base import Search
from t5x_lite.search.drafts import DraftProposer
from t5x_lite.search.processors.base import LogitsProcessor
from t5x_lite.search.speculation import speculative_step
from t5x_lite.search.state import Hypotheses, SearchOptions, SearchState, select
from t5x_lite.search.step import Stepper, capacity_needed, decode_to_readout

Lengths = Int[Array, " rows"]
Chunk = Int[Array, "rows chunk"]


class Slots(NamedTuple):
    """What the host knows of each slot."""

    input_length: Lengths
    """0 if the slot is empty."""
    is_new: Bool[Array, " rows"]
    decoder_inputs: Int[Array, "rows capacity"]
    options: SearchOptions
    processors: tuple[LogitsProcessor, ...]
    proposer: DraftProposer | None


class Counts(NamedTuple):
    steps: Int[Array, ""]
    proposed: Int[Array, ""]
    accepted: Int[Array, ""]


class Progress(NamedTuple):
    counts: Counts
    running: Bool[Array, " rows"]
    position: Lengths
    results: Hypotheses
    leading: tuple[Int[Array, "rows width"], Float[Array, "rows width"]]
    """The tokens of the first lane, and their log-probabilities."""
    settled: Lengths
    """How many of those tokens can no longer change."""


def encode(
    network: Network,
    params: Params,
    inputs: Array,
    lengths: Lengths,
    part: EncoderPart | None,
    length: int,
) -> tuple[Layers, Hidden | None]:
    """Returns the cross-attention's keys and values; for a part, also its last layer's output.

    Only the last part's keys and values are real.
    """
    mask, mesh = jnp.arange(length) < lengths[:, None], network.backend.mesh
    hidden = network.bind({"params": params}).read(spread(inputs, mesh), mask, part=part)

    def finish() -> Layers:
        return spread(network.bind({"params": params}).cache_inputs(hidden, Pass(mask)), mesh)

    if part is None:
        return finish(), None
    nothing = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(finish))
    is_last = part.last >= network.config.num_encoder_layers
    return spread(lax.cond(is_last, finish, nothing), mesh), hidden


def prefill(
    network: Network, params: Params, cache: Cache, tokens: Chunk, starts: Lengths, ends: Lengths
) -> tuple[Cache, None]:
    return prefill_chunk(network, params, cache, tokens, starts, ends)[1], None


def score(
    network: Network,
    params: Params,
    cache: Cache,
    tokens: Chunk,
    starts: Lengths,
    ends: Lengths,
    targets: Chunk,
) -> tuple[Cache, Float[Array, "rows chunk"]]:
    readout, cache = prefill_chunk(network, params, cache, tokens, starts, ends)
    return cache, _target_log_probs(network, readout, targets)


def rank(
    network: Network,
    params: Params,
    cache: Cache,
    nodes: Int[Array, "3 rows nodes"],
    edges: Int[Array, "2 rows edges"],
) -> tuple[Cache, Float[Array, "rows edges"]]:
    """Scores each edge. The arrays are a `Tree`'s fields, padded with -1."""
    tokens, depths, last_descendants = jnp.maximum(nodes, 0)
    node, is_real = jnp.arange(tokens.shape[1]), nodes[0] >= 0
    visible = (node <= node[:, None]) & (node[:, None] <= last_descendants[:, None])
    distance = depths[:, None] - depths[..., None]
    placement = Placement(None, depths, distance, visible, active=is_real)
    readout, _ = decode_to_readout(network, params, tokens, cache, placement)
    return cache, network.backend.log_probs(readout, edges[0], edges[1])


def align(
    network: Network,
    params: Params,
    cache: Cache,
    tokens: Chunk,
    starts: Lengths,
    ends: Lengths,
    targets: Chunk,
    *,
    kind: tuple[tuple[tuple[int, int], ...], bool],
) -> tuple[Cache, tuple[Array | None, Float[Array, "rows heads chunk inputs"]]]:
    """Returns the targets' log-probabilities, if they are wanted, and the heads' weights."""
    heads, scores = kind
    weights, hidden = cross_attention(network, params, cache, tokens, ends, heads)
    if not scores:
        return cache, (None, weights)
    active = jnp.arange(tokens.shape[1]) < ends[:, None]
    readout = network.bind({"params": params}).readout(hidden, active)
    return cache, (_target_log_probs(network, readout, targets), weights)


def _target_log_probs(
    network: Network, readout: Readout, targets: Chunk
) -> Float[Array, "rows chunk"]:
    return network.backend.log_probs(readout, jnp.indices(targets.shape)[1], targets)


PASSES: dict[type, Callable[..., tuple[Cache, Any]]] = {
    Prefill: prefill,
    Score: score,
    Rank: rank,
    Align: align,
}


def decoder_pass(
    network: Network, program: Program, params: Params, cross: Layers, state: dict, *arguments: Any
) -> tuple[dict, Any]:
    """Runs one of `PASSES` on the fields of an `Arrays`. `arguments[0]` is the input lengths."""
    cache = _cache(arguments[0], cross, state.get("self_attention"))
    static = {} if program.kind is None else {"kind": program.kind}
    cache, values = PASSES[program.plan](network, params, cache, *arguments[1:], **static)
    return spread(dict.fromkeys(state, cache.self_attention), network.backend.mesh), values


def decode(
    network: Network,
    search: Search,
    params: Params,
    cross: Layers,
    stored: dict,
    slots: Slots,
    max_steps: Int[Array, ""],
    until_ended: Int[Array, ""],
) -> tuple[dict, Progress]:
    """Steps until `max_steps` are done, `until_ended` rows have ended, or the cache is full."""
    cache, mesh = _cache(slots.input_length, cross, stored["self_attention"]), network.backend.mesh
    stepper = Stepper(network, params, search, slots.processors)
    first = search.init(slots.options, slots.decoder_inputs, slots.processors)

    def restored(stored: dict) -> SearchState:
        lanes = replace(stored["search"].lanes, memory={n: stored[n] for n in first.lanes.memory})
        return replace(stored["search"], options=slots.options, lanes=lanes)

    state = select(slots.is_new, first, restored(stored))
    state = replace(state, running=state.running & (slots.input_length > 0))
    enough_left = jnp.maximum(state.running.sum() - until_ended, 0)

    def keep_going(carry: tuple[dict, Counts]) -> Array:
        state = restored(carry[0])
        fits = capacity_needed(state) <= cache.capacity
        return (carry[1].steps < max_steps) & (state.running.sum() > enough_left) & fits

    def step(carry: tuple[dict, Counts]) -> tuple[dict, Counts]:
        stored, (steps, proposed, accepted) = carry
        state, past = restored(stored), replace(cache, self_attention=stored["self_attention"])
        if slots.proposer is None:
            state, past = stepper(state, past)
        else:
            tokens, length = slots.proposer.propose(state, cache.capacity)
            state, past, right = speculative_step(stepper, state, past, tokens, length)
            proposed, accepted = proposed + length.sum(dtype=jnp.int32), accepted + right
        return spread(as_stored(state, past.self_attention), mesh), Counts(
            steps + 1, proposed, accepted
        )

    carry = as_stored(state, cache.self_attention), Counts(*[jnp.int32(0)] * 3)
    stored, counts = lax.while_loop(keep_going, step, carry)
    state = restored(stored)
    results, leading = search.finish(state), (state.live.tokens[:, 0], state.live.log_probs[:, 0])
    progress = Progress(counts, state.running, state.position, results, leading, _settled(state))
    return spread(stored, mesh), progress


def as_stored(state: SearchState, self_attention: Layers) -> dict[str, Any]:
    """The `state` of an `Arrays`. The host keeps the options.

    Each processor's memory has its own key, so a row can move to a program with more processors.
    """
    bare = replace(state, options=None, lanes=replace(state.lanes, memory=None))
    return {"self_attention": self_attention, "search": bare, **state.lanes.memory}


def _cache(lengths: Lengths, cross: Layers, own: Layers | None) -> Cache:
    mask = jnp.arange(cross[0].keys.shape[2]) < lengths[:, None]
    return Cache(mask, cross, own) if own else Cache(mask, cross, cross).with_capacity(0)


def _settled(state: SearchState) -> Lengths:
    """The length of the prefix that all the hypotheses that may still win have in common."""
    leader = state.live.tokens[:, :1]
    disputed = jnp.arange(leader.shape[-1]) >= state.live.length[:, :1]
    for rivals, count in ((state.live, None), (state.finished, 1)):
        if rivals is not None:
            differs = (rivals.tokens != leader) & (rivals.score > -jnp.inf)[..., None]
            disputed |= differs[:, :count].any(axis=1)
    return jnp.where(disputed, jnp.arange(leader.shape[-1]), leader.shape[-1]).min(axis=-1)
