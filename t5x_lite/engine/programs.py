"""The engine's programs, as functions of arrays. Lengths are values, and never compile."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends.meshes import spread
from t5x_lite.base.state import replace
from t5x_lite.base.types import Params
from t5x_lite.engine.rows import Layers
from t5x_lite.models import losses
from t5x_lite.models.prefill import prefill_chunk
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache, Placement
from t5x_lite.network.layers import EncoderPart, Hidden, Pass
from t5x_lite.search.base import Rules, Search
from t5x_lite.search.drafts import step_with_drafts
from t5x_lite.search.state import Hypotheses, Options, SearchState, select
from t5x_lite.search.step import capacity_needed, decode_to_logits, next_logits


class Slots(NamedTuple):
    """What the host knows of each slot."""

    input_length: Int[Array, " slots"]
    """0 if it is empty."""
    is_new: Bool[Array, " slots"]
    options: Options
    decoder_inputs: Int[Array, "slots capacity"]


class Counts(NamedTuple):
    steps: Int[Array, ""]
    guessed: Int[Array, ""]
    accepted: Int[Array, ""]


class Progress(NamedTuple):
    counts: Counts
    running: Bool[Array, " slots"]
    position: Int[Array, " slots"]
    results: Hypotheses
    leading_tokens: Int[Array, "slots width"]
    settled: Int[Array, " slots"]


def _cache(lengths: Int[Array, " rows"], inputs: Layers, outputs: Layers) -> Cache:
    return Cache(jnp.arange(inputs[0].keys.shape[2]) < lengths[:, None], inputs, outputs)


def encode(
    network: Network,
    params: Params,
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"],
    part: EncoderPart | None = None,
) -> tuple[Layers, Hidden | None]:
    """A part also gives its last layer's output. Only the last part gives real keys and values."""
    mask, mesh = jnp.arange(tokens.shape[1]) < lengths[:, None], network.backend.mesh
    hidden = network.bind({"params": params}).read(spread(tokens, mesh), mask, part=part)

    def finish() -> Layers:
        return spread(network.bind({"params": params}).cache_inputs(hidden, Pass(mask)), mesh)

    if part is None:
        return finish(), None
    nothing = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(finish))
    is_last = part.last >= network.config.num_encoder_layers
    return spread(lax.cond(is_last, finish, nothing), mesh), hidden


def score_trees(
    network: Network,
    params: Params,
    inputs: Layers,
    input_lengths: Int[Array, " rows"],
    nodes: Int[Array, "3 rows nodes"],
    edges: Int[Array, "2 rows edges"],
) -> Float[Array, "rows edges"]:
    """The log-probability of each edge. The arrays are a `Tree`'s fields, padded with -1."""
    tokens, depths, last_descendants = jnp.maximum(nodes, 0)
    node, is_real = jnp.arange(tokens.shape[1]), nodes[0] >= 0
    visible = (node <= node[:, None]) & (node[:, None] <= last_descendants[:, None])
    distance = depths[:, None] - depths[..., None]
    placement = Placement(None, depths, distance, visible, active=is_real)
    cache = _cache(input_lengths, inputs, inputs).with_capacity(0)
    logits, _ = decode_to_logits(network, params, tokens, cache, placement)
    normaliser, rows = network.backend.log_normaliser(logits), jnp.arange(len(tokens))[:, None]
    return logits[rows, edges[0], edges[1]] - normaliser[rows, edges[0], 0]


def prefill(
    network: Network,
    params: Params,
    inputs: Layers,
    outputs: Layers,
    input_lengths: Int[Array, " rows"],
    tokens: Int[Array, "rows chunk"],
    starts: Int[Array, " rows"],
    ends: Int[Array, " rows"],
    targets: Int[Array, "rows chunk"] | None,
) -> tuple[Layers, Float[Array, "rows chunk"] | None]:
    """With `targets`, it also gives their log-probabilities."""
    cache = _cache(input_lengths, inputs, outputs)
    logits, cache = prefill_chunk(network, params, cache, tokens, starts, ends)
    log_probs = None
    if targets is not None:
        normaliser = network.backend.log_normaliser(logits)[..., 0]
        log_probs = losses.target_logits(logits, targets) - normaliser
    return spread(cache.self_attention, network.backend.mesh), log_probs


def decode(
    network: Network,
    search: Search,
    params: Params,
    inputs: Layers,
    outputs: Layers,
    state: SearchState,
    slots: Slots,
    rules: Rules,
    max_steps: Int[Array, ""],
    until_ended: Int[Array, ""],
) -> tuple[Layers, SearchState, Progress]:
    """Steps until `max_steps` are done, `until_ended` rows have ended, or the cache is full.

    `state` comes and goes without its options, which the host keeps.
    """
    cache, mesh = _cache(slots.input_length, inputs, outputs), network.backend.mesh
    first = search.init(slots.options, slots.decoder_inputs)
    options = first.options
    state = select(slots.is_new, first, replace(state, options=options))
    state = replace(state, running=state.running & (slots.input_length > 0), options=None)
    enough_left = jnp.maximum(state.running.sum() - until_ended, 0)
    Carry = tuple[Layers, SearchState, Counts]

    def keep_going(carry: Carry) -> Array:
        _, state, counts = carry
        fits = capacity_needed(replace(state, options=options)) <= cache.capacity
        return (counts.steps < max_steps) & (state.running.sum() > enough_left) & fits

    def step(carry: Carry) -> Carry:
        outputs, state, (steps, guessed, accepted) = carry
        state, past = replace(state, options=options), replace(cache, self_attention=outputs)
        if rules.drafts is None:
            logits, past = next_logits(network, params, state, past)
            state = search.step(state, logits, rules)
        else:
            state, past, tried, kept = step_with_drafts(network, params, search, state, past, rules)
            guessed, accepted = guessed + tried, accepted + kept
        arrays = spread((past.self_attention, replace(state, options=None)), mesh)
        return *arrays, Counts(steps + 1, guessed, accepted)

    none = Counts(*[jnp.int32(0)] * 3)
    outputs, state, counts = lax.while_loop(keep_going, step, (outputs, state, none))
    results = search.finish(replace(state, options=options))
    leading = state.live.tokens[:, 0]
    progress = Progress(counts, state.running, state.position, results, leading, _settled(state))
    return *spread((outputs, state), mesh), progress


def _settled(state: SearchState) -> Int[Array, " slots"]:
    """The length of the prefix that every hypothesis that may still win has."""
    leader = state.live.tokens[:, :1]
    disputed = jnp.arange(leader.shape[-1]) >= state.live.length[:, :1]
    for rivals, count in ((state.live, None), (state.finished, 1)):
        if rivals is not None:
            differs = (rivals.tokens != leader) & (rivals.score > -jnp.inf)[..., None]
            disputed |= differs[:, :count].any(axis=1)
    return jnp.where(disputed, jnp.arange(leader.shape[-1]), leader.shape[-1]).min(axis=-1)
