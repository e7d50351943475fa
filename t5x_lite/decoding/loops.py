"""Runs a search to its end inside one compiled loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from t5x_lite.base import buckets
from t5x_lite.base.state import replace
from t5x_lite.base.types import Params, PyTree
from t5x_lite.decoding.callbacks import DecodingState, ModelDecoder
from t5x_lite.network.cache import Cache
from t5x_lite.search.base import Processors, Search
from t5x_lite.search.state import Hypotheses, SearchOptions, SearchState, select
from t5x_lite.search.step import Stepper, capacity_needed

Carry = tuple[SearchState, PyTree]
TokensToLogits = Callable[[DecodingState], tuple[Array, PyTree]]
LogitCallback = Callable[[Array, DecodingState], Array]
StateCallback = Callable[[DecodingState], DecodingState]


def _as_rows(state: SearchState, cache: PyTree) -> DecodingState:
    history = state.history
    return DecodingState(
        cur_index=jnp.repeat(state.position, state.num_lanes),
        sequences=history.reshape(-1, history.shape[-1]),
        cur_token=state.lanes.last_token.reshape(-1, 1),
        cache=cache,
    )


@functools.partial(jax.jit, static_argnames=("search", "logit_callback"))
def run_on_shared_cache(
    search: Search,
    options: SearchOptions,
    processors: Processors,
    inputs: Int[Array, "batch width"],
    prefilled: Cache,
    decoder: ModelDecoder,
    logit_callback: LogitCallback | None = None,
) -> Hypotheses:
    """Runs one loop for each bucket. A larger cache is made only if some row gets that far."""
    params = _with_kernels_in(decoder.module.config.dtype, decoder.params)

    def step(carry: Carry) -> Carry:
        state, cache = carry
        stepper = Stepper(decoder.module, params, search, processors)
        if logit_callback is None:
            return stepper(state, cache)
        readout, cache = stepper.next_readout(state, cache)
        logits = decoder.module.backend.logits(readout)
        rows = logits.reshape(-1, logits.shape[-1])
        logits = logit_callback(rows, _as_rows(state, cache)).reshape(logits.shape)
        return search.step(state, logits, processors), cache

    def run_from(capacities: list[int], state: SearchState, written: PyTree) -> SearchState:
        capacity, *larger = capacities
        # A prompt may not have fitted the smaller caches, so it is taken from its source again.
        outputs = prefilled.with_capacity(capacity).self_attention
        if written is not None:
            outputs = jax.tree.map(lambda a, b: a.at[:, :, : b.shape[2]].set(b), outputs, written)

        def fits(carry: Carry) -> Array:
            return carry[0].running.any() & (capacity_needed(carry[0]) <= capacity)

        state, cache = lax.while_loop(
            fits, step, (state, replace(prefilled, self_attention=outputs))
        )
        if not larger:
            return state
        go_on = functools.partial(run_from, larger)
        return lax.cond(
            state.running.any(), go_on, lambda done, _: done, state, cache.self_attention
        )

    lengths = buckets.resolve(decoder.buckets, inputs.shape[1], growth=4)
    capacities = [length * search.kind.lanes for length in lengths]
    return search.finish(run_from(capacities, search.init(options, inputs, processors), None))


def _with_kernels_in(dtype: str, params: Params) -> Params:
    """Casts the kernels once. XLA would repeat a layer's own cast at every step."""

    def narrowed(path: Any, leaf: Array) -> Array:
        return leaf.astype(dtype) if getattr(path[-1], "key", None) == "kernel" else leaf

    return jax.tree.map_with_path(narrowed, params)


@dataclasses.dataclass(frozen=True)
class CallbackLoop:
    """Drives a caller's own `tokens_to_logits`, whose cache gets a copy for each lane."""

    tokens_to_logits: TokensToLogits
    cache_offset: int
    prefilled: bool
    """Whether the cache has the prompts. If not, they are fed one token at a time."""
    logit_callback: LogitCallback | None = None
    state_callback: StateCallback | None = None

    def vocab_size(self, inputs: Int[Array, "batch width"], cache: PyTree) -> int:
        if isinstance(self.tokens_to_logits, ModelDecoder):
            return self.tokens_to_logits.module.config.vocab_size
        rows = DecodingState(inputs[:, 0], jnp.pad(inputs, ((0, 0), (0, 1))), inputs[:, :1], cache)
        return jax.eval_shape(self.tokens_to_logits, rows)[0].shape[-1]

    def run(
        self,
        search: Search,
        options: SearchOptions,
        processors: Processors,
        inputs: Int[Array, "batch width"],
        cache: PyTree,
    ) -> Hypotheses:
        batch, lanes = len(inputs), search.kind.lanes
        first_row = jnp.arange(batch)[:, None] * lanes

        def step(carry: Carry) -> Carry:
            state, cache = carry
            rows = _as_rows(state, cache)
            rows = replace(rows, cur_index=jnp.minimum(rows.cur_index, inputs.shape[1] - 1))
            if self.state_callback is not None:
                rows = self.state_callback(rows)
            logits, cache = self.tokens_to_logits(rows)
            if self.logit_callback is not None:
                logits = self.logit_callback(logits, rows)
            logits = logits.astype(jnp.float32).reshape(batch, lanes, -1)
            replaying = state.running & (state.position < options.prompt_length)
            searching = replace(state, running=state.running & ~replaying)
            state = select(
                replaying,
                _feed(state, inputs, state.position + 1),
                search.step(searching, logits, processors),
            )
            return state, self._take_rows(cache, (first_row + state.lanes.parent).reshape(-1))

        state = search.init(options, inputs, processors)
        if not self.prefilled:
            state = _feed(state, inputs, jnp.zeros_like(state.position))
        cache = self._take_rows(cache, jnp.repeat(jnp.arange(batch), lanes))
        state, _ = lax.while_loop(lambda carry: carry[0].running.any(), step, (state, cache))
        return search.finish(state)

    def _take_rows(self, cache: PyTree, rows: Int[Array, " rows"]) -> PyTree:
        """Reorders the rows. A leaf with no batch axis, such as a counter, is left alone."""
        axis = self.cache_offset
        return jax.tree.map(
            lambda leaf: jnp.take(leaf, rows, axis) if jnp.ndim(leaf) > axis else leaf, cache
        )


def _feed(
    state: SearchState, inputs: Int[Array, "batch width"], position: Int[Array, " batch"]
) -> SearchState:
    """Makes the decoder's next input the given token of the prompt."""
    token = jnp.take_along_axis(inputs, position[:, None], axis=1, mode="clip")
    last_token = jnp.broadcast_to(token, state.lanes.last_token.shape)
    return replace(state, position=position, lanes=replace(state.lanes, last_token=last_token))
