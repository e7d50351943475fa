"""The engine's compiled programs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends.base import Backend
from t5x_lite.backends.meshes import spread
from t5x_lite.backends.xla import resize, rows_of
from t5x_lite.base.state import Tree, replace
from t5x_lite.base.types import Params
from t5x_lite.engine.limits import Shape
from t5x_lite.models import losses
from t5x_lite.models.prefill import prefill_chunk
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache, KeysValues
from t5x_lite.search.base import Rules, Search
from t5x_lite.search.state import Hypotheses, Options, SearchState
from t5x_lite.search.step import capacity_needed, next_logits

Outputs = tuple[KeysValues, ...]


class Progress(NamedTuple):
    steps: Int[Array, ""]
    running: Bool[Array, " slots"]
    results: Hypotheses
    leading_tokens: Int[Array, "slots width"]
    settled: Int[Array, " slots"]


@functools.partial(jax.jit, static_argnames="network")
def encode(
    network: Network,
    params: Params,
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"],
) -> Cache:
    mask, mesh = jnp.arange(tokens.shape[1]) < lengths[:, None], network.backend.mesh
    return spread(network.bind({"params": params}).encode(spread(tokens, mesh), mask), mesh)


@functools.partial(jax.jit, static_argnames="network", donate_argnames="outputs")
def prefill(
    network: Network,
    params: Params,
    inputs: Cache,
    outputs: Outputs,
    tokens: Int[Array, "rows chunk"],
    starts: Int[Array, " rows"] | None,
    ends: Int[Array, " rows"],
    targets: Int[Array, "rows chunk"] | None,
) -> tuple[Outputs, Float[Array, "rows chunk"] | None]:
    """With `targets`, it also gives their log-probabilities."""
    cache = replace(inputs, outputs=outputs)
    logits, cache = prefill_chunk(network, params, cache, tokens, starts, ends)
    log_probs = None
    if targets is not None:
        log_probs = (
            losses.target_logits(logits, targets) - network.backend.log_normaliser(logits)[..., 0]
        )
    return spread(cache.outputs, network.backend.mesh), log_probs


def _decode(
    network: Network,
    search: Search,
    params: Params,
    inputs: Cache,
    outputs: Outputs,
    state: SearchState,
    rules: Rules,
    occupied: Bool[Array, " slots"],
    max_steps: Int[Array, ""],
    until_ended: Int[Array, ""],
) -> tuple[Outputs, SearchState, Progress]:
    """Steps until `max_steps` are done, `until_ended` rows have ended, or the cache is full."""
    capacity, mesh = replace(inputs, outputs=outputs).capacity, network.backend.mesh
    state = replace(state, running=state.running & occupied)
    enough_left = jnp.maximum(state.running.sum() - until_ended, 0)

    def keep_going(carry: tuple[Array, Outputs, SearchState]) -> Array:
        steps, _, state = carry
        fits = capacity_needed(state) <= capacity
        return (steps < max_steps) & (state.running.sum() > enough_left) & fits

    def step(carry: tuple[Array, Outputs, SearchState]) -> tuple[Array, Outputs, SearchState]:
        steps, outputs, state = carry
        logits, cache = next_logits(network, params, state, replace(inputs, outputs=outputs))
        return steps + 1, *spread((cache.outputs, search.step(state, logits, rules)), mesh)

    steps, outputs, state = lax.while_loop(keep_going, step, (jnp.int32(0), outputs, state))
    outputs, state = spread((outputs, state), mesh)
    progress = Progress(
        steps, state.running, search.finish(state), state.live.tokens[:, 0], _settled(state)
    )
    return outputs, state, progress


@functools.cache
def decode_for(
    backend: Backend, reads_vocabulary: bool
) -> Callable[..., tuple[Outputs, SearchState, Progress]]:
    return jax.jit(
        _decode,
        static_argnames=("network", "search"),
        donate_argnames=("state", "outputs"),
        compiler_options=backend.compiler_options(reads_vocabulary=reads_vocabulary),
    )


def _settled(state: SearchState) -> Int[Array, " slots"]:
    """The length of the prefix that every hypothesis that may still win has."""
    leader = state.live.tokens[:, :1]
    disputed = jnp.arange(leader.shape[-1]) >= state.live.length[:, :1]
    for rivals, count in ((state.live, None), (state.finished, 1)):
        if rivals is not None:
            differs = (rivals.tokens != leader) & (rivals.score > -jnp.inf)[..., None]
            disputed |= differs[:, :count].any(axis=1)
    return jnp.where(disputed, jnp.arange(leader.shape[-1]), leader.shape[-1]).min(axis=-1)


@functools.partial(jax.jit, static_argnames=("backend", "capacity"))
def with_capacity(backend: Backend, outputs: Outputs, capacity: int) -> Outputs:
    return spread(tuple(layer.with_entries(capacity) for layer in outputs), backend.mesh)


@functools.partial(jax.jit, static_argnames=("backend", "shape"), donate_argnames="staged")
def copy_rows(
    backend: Backend,
    staged: Cache | None,
    block: Cache,
    origins: Int[Array, " rows"],
    targets: Int[Array, " rows"],
    shape: Shape,
) -> Cache:
    if staged is None:
        sized = block.with_input_length(shape.input_length).with_capacity(shape.capacity)
        staged = jax.tree.map(lambda x: jnp.zeros((shape.slots, *x.shape[1:]), x.dtype), sized)
    return spread(_write_rows(staged, _rows_of(block, origins), targets), backend.mesh)


def _write_rows(old: Tree, new: Tree, slots: Int[Array, " rows"]) -> Tree:
    """A slot out of range is padding. What a row does not reach keeps its old content."""

    def write(old: Array, new: Array) -> Array:
        common = tuple(slice(min(a, b)) for a, b in zip(old.shape[1:], new.shape[1:], strict=True))
        return old.at[slots, *common].set(new[:, *common], mode="drop") if new.size else old

    return jax.tree.map(write, old, new)


def _rows_of(tree: Tree, rows: Int[Array, " rows"]) -> Tree:
    return jax.tree.map(lambda leaf: rows_of(leaf, rows), tree)


def _in_shape(
    backend: Backend, state: SearchState, cache: Cache, rows: Int[Array, " slots"], shape: Shape
) -> tuple[SearchState, Cache]:
    """The given rows, in a pool of another shape."""

    def move(layers: Outputs, entries: int) -> Outputs:
        return jax.tree.map(lambda leaf: backend.take_rows(leaf, rows, entries), layers)

    mask = resize(_rows_of(cache.input_mask, rows), shape.input_length, 1)
    moved = Cache(mask, move(cache.inputs, shape.input_length), move(cache.outputs, shape.capacity))
    return spread((_rows_of(state, rows).with_width(shape.capacity), moved), backend.mesh)


@functools.partial(jax.jit, static_argnames=("backend", "shape"))
def reshape(
    backend: Backend, state: SearchState, cache: Cache, slots: Int[Array, " slots"], shape: Shape
) -> tuple[SearchState, Cache]:
    return _in_shape(backend, state, cache, slots, shape)


@functools.partial(jax.jit, static_argnames=("search", "shape"), donate_argnames="pool")
def insert(
    search: Search,
    pool: tuple[SearchState, Cache] | None,
    staged: Cache,
    options: Options,
    decoder_inputs: Int[Array, "rows capacity"],
    slots: Int[Array, " rows"],
    shape: Shape,
) -> tuple[SearchState, Cache]:
    """Writes each row into its slot. A new pool fills from slot 0; spare slots get copies."""
    state = search.init(options, decoder_inputs)
    if pool is None:
        rows = jnp.minimum(jnp.arange(shape.slots), len(slots) - 1)
        return _in_shape(search.backend, state, staged, rows, shape)
    # A slot keeps some of its last request's keys and values, so the whole mask must be new.
    staged = replace(staged, input_mask=resize(staged.input_mask, shape.input_length, 1))
    return spread(_write_rows(pool, (state, staged), slots), search.backend.mesh)
