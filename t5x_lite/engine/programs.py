"""The engine's compiled programs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends import cpu as kernels
from t5x_lite.backends import meshes
from t5x_lite.base.types import Params
from t5x_lite.engine.limits import Shape
from t5x_lite.models import losses
from t5x_lite.models.prefill import prefill_chunk
from t5x_lite.network import Transformer
from t5x_lite.network.cache import Cache, KeysValues, Placement, resize
from t5x_lite.search.base import Rules, Search
from t5x_lite.search.state import Hypotheses, Options, SearchState, Tree, replace
from t5x_lite.search.step import capacity_needed, decode_to_logits, next_logits

Outputs = tuple[KeysValues, ...]
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


@dataclasses.dataclass(frozen=True)
class Model:
    module: Transformer
    mesh: Mesh | None = None

    def spread(self, tree: Tree) -> Tree:
        """Pins each leaf's sharding, so that programs hand arrays on without recompiling."""
        mesh = self.mesh
        if mesh is None:
            return tree

        def pin(leaf: Array) -> Array:
            batch = None if len(leaf) % mesh.shape["data"] else "batch"
            axes = (batch, "heads") if leaf.ndim == 4 else (batch,)
            return lax.with_sharding_constraint(leaf, meshes.named_sharding(mesh, axes))

        return jax.tree.map(pin, tree)


class Progress(NamedTuple):
    steps: Int[Array, ""]
    running: Bool[Array, " slots"]
    results: Hypotheses
    leading_tokens: Int[Array, "slots width"]
    settled: Int[Array, " slots"]


@functools.partial(jax.jit, static_argnames="model")
def encode(
    model: Model, params: Params, tokens: Int[Array, "rows length"], lengths: Int[Array, " rows"]
) -> Cache:
    mask = jnp.arange(tokens.shape[1]) < lengths[:, None]
    return model.spread(model.module.bind({"params": params}).encode(model.spread(tokens), mask))


@functools.partial(jax.jit, static_argnames="model", donate_argnames="outputs")
def prefill(
    model: Model,
    params: Params,
    inputs: Cache,
    outputs: Outputs,
    tokens: Int[Array, "rows chunk"],
    starts: Int[Array, " rows"] | None,
    ends: Int[Array, " rows"],
) -> Outputs:
    cache = replace(inputs, outputs=outputs)
    return model.spread(prefill_chunk(model.module, params, cache, tokens, starts, ends).outputs)


@functools.partial(jax.jit, static_argnames="model", donate_argnames="outputs")
def score(
    model: Model,
    params: Params,
    inputs: Cache,
    outputs: Outputs,
    tokens: Int[Array, "rows chunk"],
    targets: Int[Array, "rows chunk"],
    starts: Int[Array, " rows"],
    ends: Int[Array, " rows"],
) -> tuple[Float[Array, "rows chunk"], Outputs]:
    cache = replace(inputs, outputs=outputs)
    placement = Placement.causal(starts, tokens.shape[1], cache.capacity, ends)
    logits, cache = decode_to_logits(model.module, params, tokens, cache, placement)
    return losses.token_log_probs(logits, targets), model.spread(cache.outputs)


def _run(
    model: Model,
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
    capacity = replace(inputs, outputs=outputs).capacity
    state = replace(state, running=state.running & occupied)
    enough_left = jnp.maximum(state.running.sum() - until_ended, 0)

    def keep_going(carry: tuple[Array, Outputs, SearchState]) -> Array:
        steps, _, state = carry
        fits = capacity_needed(state) <= capacity
        return (steps < max_steps) & (state.running.sum() > enough_left) & fits

    def step(carry: tuple[Array, Outputs, SearchState]) -> tuple[Array, Outputs, SearchState]:
        steps, outputs, state = carry
        logits, cache = next_logits(model.module, params, state, replace(inputs, outputs=outputs))
        return steps + 1, *model.spread((cache.outputs, search.step(state, logits, rules)))

    steps, outputs, state = lax.while_loop(keep_going, step, (jnp.int32(0), outputs, state))
    outputs, state = model.spread((outputs, state))
    progress = Progress(
        steps, state.running, search.finish(state), state.live.tokens[:, 0], _settled(state)
    )
    return outputs, state, progress


def run(*arguments: Any, one_thread: bool) -> tuple[Outputs, SearchState, Progress]:
    """`_run`, compiled. `one_thread` is for when the CPU kernels do all the heavy work: waking
    XLA's threads for the rest then costs more than it saves."""
    return _compiled_run(one_thread)(*arguments)


@functools.cache
def _compiled_run(one_thread: bool) -> Callable[..., tuple[Outputs, SearchState, Progress]]:
    return jax.jit(
        _run,
        static_argnames=("model", "search"),
        donate_argnames=("state", "outputs"),
        compiler_options=_ONE_THREAD if one_thread else None,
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


@functools.partial(jax.jit, static_argnames=("model", "capacity"))
def with_capacity(model: Model, outputs: Outputs, capacity: int) -> Outputs:
    return model.spread(tuple(layer.with_entries(capacity) for layer in outputs))


@functools.partial(jax.jit, static_argnames=("model", "shape"), donate_argnames="staged")
def copy_rows(
    model: Model,
    staged: Cache | None,
    block: Cache,
    origins: Int[Array, " rows"],
    targets: Int[Array, " rows"],
    shape: Shape,
) -> Cache:
    if staged is None:
        sized = block.with_input_length(shape.input_length).with_capacity(shape.capacity)
        staged = jax.tree.map(lambda x: jnp.zeros((shape.slots, *x.shape[1:]), x.dtype), sized)
    return model.spread(_write_rows(staged, _rows_of(block, origins), targets))


def _write_rows(old: Tree, new: Tree, slots: Int[Array, " rows"]) -> Tree:
    """A slot out of range is padding. What a row does not reach keeps its old content."""

    def write(old: Array, new: Array) -> Array:
        common = tuple(slice(min(a, b)) for a, b in zip(old.shape[1:], new.shape[1:], strict=True))
        return old.at[slots, *common].set(new[:, *common], mode="drop") if new.size else old

    return jax.tree.map(write, old, new)


def _rows_of(tree: Tree, rows: Int[Array, " rows"]) -> Tree:
    def take(leaf: Array) -> Array:
        if leaf.size == 0:
            return resize(leaf, len(rows), 0)
        return leaf.at[rows].get(mode="promise_in_bounds")

    return jax.tree.map(take, tree)


def _in_shape(
    state: SearchState, cache: Cache, rows: Int[Array, " slots"], shape: Shape
) -> tuple[SearchState, Cache]:
    """The given rows, in a pool of another shape."""

    def move(layers: Outputs, entries: int) -> Outputs:
        if kernels.can_attend(cache.inputs[0].keys):
            return jax.tree.map(lambda leaf: kernels.take_rows(leaf, rows, entries), layers)
        return tuple(_rows_of(layer, rows).with_entries(entries) for layer in layers)

    mask = resize(_rows_of(cache.input_mask, rows), shape.input_length, 1)
    moved = Cache(mask, move(cache.inputs, shape.input_length), move(cache.outputs, shape.capacity))
    return _rows_of(state, rows).with_width(shape.capacity), moved


@functools.partial(jax.jit, static_argnames=("model", "shape"))
def reshape(
    model: Model, state: SearchState, cache: Cache, slots: Int[Array, " slots"], shape: Shape
) -> tuple[SearchState, Cache]:
    return model.spread(_in_shape(state, cache, slots, shape))


@functools.partial(jax.jit, static_argnames=("model", "search", "shape"), donate_argnames="pool")
def admit(
    model: Model,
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
        return model.spread(_in_shape(state, staged, rows, shape))
    # A slot keeps some of its last request's keys and values, so the whole mask must be new.
    staged = replace(staged, input_mask=resize(staged.input_mask, shape.input_length, 1))
    return model.spread(_write_rows(pool, (state, staged), slots))
