"""Guesses the next tokens by copying from a draft, and checks the guess in one decoder call.

The search still picks every token itself. A guess only lets the logits for its next pick be
computed early, so it cannot change the result.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from t5x_lite.base.state import replace
from t5x_lite.base.types import Params
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache, Placement
from t5x_lite.search.base import Rules, Search
from t5x_lite.search.state import SearchState
from t5x_lite.search.step import decode_to_logits, next_logits

# How many tokens to guess once the output has followed the draft for 0, 1, 2, ... tokens. In an
# output that is mostly its own, such as a translation, a short match is a name or an accident.
_GUESSES_WHILE_COPYING = (0, 5, 11, 15, 15, 15, 15)
_GUESSES_OTHERWISE = (0, 0, 1, 2, 3, 5, 7)
_RECENT, _COPIED_SHARE = 12, 0.75

Carry = tuple[SearchState, Cache, Int[Array, ""]]
"""With how many guessed tokens were right."""


def guess(
    state: SearchState, drafts: Int[Array, "batch width"], capacity: int
) -> tuple[Int[Array, "batch most"], Int[Array, " batch"]]:
    """What follows the draft's longest match with the output's end, and how much of it to try."""
    position, width = state.position[:, None], drafts.shape[1]
    back, place = jnp.arange(_RECENT), jnp.arange(width)
    recent = jnp.take_along_axis(state.live.tokens[:, 0], position - 1 - back, 1, mode="clip")
    in_draft = (drafts[:, :, None] == recent[:, None]).any(axis=1) & (back < position)
    is_copying = in_draft.sum(axis=1) >= _COPIED_SHARE * jnp.minimum(state.position, _RECENT)
    back = back[: len(_GUESSES_OTHERWISE) - 1]
    recent = recent[:, : len(back)]
    before = place[:, None] - back
    same = (drafts[:, before] == recent[:, None]) & (before >= 0) & (back < position)[:, None]
    matched = jnp.where(same, len(back), back).min(axis=-1)
    # Among equal matches, the one as far into the draft as the output is long is likeliest.
    best = jnp.argmax(matched * 2 * (width + capacity) - jnp.abs(place + 1 - position), axis=1)
    ahead = best[:, None] + 1 + jnp.arange(_GUESSES_WHILE_COPYING[-1])
    tokens = jnp.take_along_axis(drafts, ahead, 1, mode="fill", fill_value=-1)
    table = jnp.array([_GUESSES_OTHERWISE, _GUESSES_WHILE_COPYING])
    length = jnp.minimum(table[is_copying * 1, matched.max(axis=1)], (tokens >= 0).sum(axis=1))
    room = jnp.minimum(state.options.max_length, capacity) - state.position - 1
    return jnp.maximum(tokens, 0), (jnp.minimum(length, room) * state.running).astype(jnp.int32)


def step_with_drafts(
    network: Network, params: Params, search: Search, state: SearchState, cache: Cache, rules: Rules
) -> tuple[SearchState, Cache, Int[Array, ""], Int[Array, ""]]:
    """For rows of one lane. Also returns how many tokens were guessed, and how many were right."""
    assert rules.drafts is not None
    guessed, length = guess(state, rules.drafts, cache.capacity)

    def alone(state: SearchState, cache: Cache, right: Array) -> Carry:
        logits, cache = next_logits(network, params, state, cache)
        return search.step(state, logits, rules), cache, right

    def check(state: SearchState, cache: Cache, _: Array) -> Carry:
        return _check(network, params, search, state, cache, rules, guessed, length)

    # The empty places of a guess are not free, and at most steps of a translation all are empty.
    carry = _if(~length.any(), alone, (state, cache, jnp.int32(0)))
    state, cache, right = _if(length.any(), check, carry)
    return state, cache, length.sum(dtype=jnp.int32), right


def _if(condition: Array, change: Callable[..., Carry], carry: Carry) -> Carry:
    """A loop of one turn or none. For a `lax.cond`, XLA would copy the cache."""

    def turn(both: tuple[Array, Carry]) -> tuple[Array, Carry]:
        return jnp.bool(False), change(*both[1])

    return lax.while_loop(lambda both: both[0], turn, (condition, carry))[1]


def _check(
    network: Network,
    params: Params,
    search: Search,
    state: SearchState,
    cache: Cache,
    rules: Rules,
    guessed: Int[Array, "batch most"],
    length: Int[Array, " batch"],
) -> Carry:
    """The entries of a wrong guess lie past the row's position, where they are overwritten."""
    tokens = jnp.concatenate([state.lanes.last_token, guessed], axis=1)
    end = state.position + state.running + length
    placement = Placement.causal(state.position, tokens.shape[1], cache.capacity, end)
    logits, cache = decode_to_logits(network, params, tokens, cache, placement)
    Picking = tuple[Array, SearchState, Array, Array]

    def pick(carry: Picking) -> Picking:
        index, state, on_track, right = carry
        row = lax.dynamic_slice_in_dim(logits, index, 1, axis=1)
        stepped = search.step(replace(state, running=on_track), row, rules)
        state = replace(stepped, running=jnp.where(on_track, stepped.running, state.running))
        expected = jnp.take(guessed, index, axis=1, mode="clip")
        on_track = stepped.running & (index < length) & (state.lanes.last_token[:, 0] == expected)
        return index + 1, state, on_track, right + on_track.sum(dtype=jnp.int32)

    first = jnp.int32(0), state, state.running, jnp.int32(0)
    _, state, _, right = lax.while_loop(lambda carry: carry[2].any(), pick, first)
    return state, cache, right
