"""Checks proposed tokens in one decoder call.

The search still picks every token itself. A proposal only lets the logits for its next picks be
computed early, so it cannot change the result.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from t5x_lite.base.state import replace
from t5x_lite.network.cache import Cache, Placement
from t5x_lite.search.state import SearchState
from t5x_lite.search.step import Stepper, decode_to_readout

Carry = tuple[SearchState, Cache, Int[Array, ""]]
"""The last is how many proposed tokens were right."""


def speculative_step(
    stepper: Stepper,
    state: SearchState,
    cache: Cache,
    proposed: Int[Array, "batch most"],
    length: Int[Array, " batch"],
) -> Carry:
    """Takes one step, and one more for each right token among the first `length` proposed."""

    def check(state: SearchState, cache: Cache, right: Array) -> Carry:
        # The entries of a wrong token lie past the row's position, where they are overwritten.
        tokens = jnp.concatenate([stepper.inputs(state), proposed], axis=1)
        end = state.position + state.running + length
        placement = Placement.causal(state.position, tokens.shape[1], cache.capacity, end)
        network = stepper.network
        readout, cache = decode_to_readout(network, stepper.params, tokens, cache, placement)
        logits = network.backend.logits(readout)

        def pick(carry: tuple) -> tuple:
            index, state, on_track, right = carry
            row = lax.dynamic_slice_in_dim(logits, index, 1, axis=1)
            stepped = stepper.search.step(replace(state, running=on_track), row, stepper.processors)
            state = replace(stepped, running=jnp.where(on_track, stepped.running, state.running))
            is_right = stepper.inputs(state)[:, 0] == jnp.take(proposed, index, 1, mode="clip")
            on_track = stepped.running & (index < length) & is_right
            return index + 1, state, on_track, right + on_track.sum(dtype=jnp.int32)

        first = jnp.int32(0), state, state.running, right
        _, state, _, right = lax.while_loop(lambda carry: carry[2].any(), pick, first)
        return state, cache, right

    def plain(state: SearchState, cache: Cache, right: Array) -> Carry:
        return *stepper(state, cache), right

    # A proposal's empty places are not free, and at most steps of a translation all are empty.
    return _if(length.any(), check, _if(~length.any(), plain, (state, cache, jnp.int32(0))))


def _if(condition: Array, change: Callable[..., Carry], carry: Carry) -> Carry:
    """A loop of one turn or none. For a `lax.cond`, XLA would copy the cache."""

    def turn(both: tuple[Array, Carry]) -> tuple[Array, Carry]:
        return jnp.bool(False), change(*both[1])

    return lax.while_loop(lambda both: both[0], turn, (condition, carry))[1]
