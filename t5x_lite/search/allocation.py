"""Dynamic beam allocation (Post and Vilar 2018; Hu et al. 2019), for required terms.

Candidates are put in banks by how many tokens they still need. The beam is dealt out among the
banks, so those that have paid for a term do not have to compete with those that have not.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.search.base import Rules
from t5x_lite.search.state import SearchState

Tokens = Int[Array, "batch lanes candidates"]
Scores = Float[Array, "batch lanes candidates"]

TOKEN_COST = 3.0
"""A guess at what each token that is still needed will take off a score."""
_LAST = 1e6


def with_planned(
    tokens: Tokens, scores: Scores, planned: Tokens, more: Scores
) -> tuple[Tokens, Scores]:
    """The model's proposals, and the tokens that lead on to a term, each once."""
    scores = jnp.concatenate([scores, jnp.where(planned < 0, -jnp.inf, more)], axis=-1)
    both = jnp.concatenate([tokens, planned], axis=-1)
    earlier = jnp.tri(*(both.shape[-1],) * 2, k=-1, dtype=bool)[tokens.shape[-1] :]
    same = (planned[..., None] == both[..., None, :]) & (scores > -jnp.inf)[..., None, :]
    repeated = jnp.concatenate([jnp.zeros(tokens.shape, bool), (same & earlier).any(-1)], axis=-1)
    return jnp.maximum(both, 0), jnp.where(repeated, -jnp.inf, scores)


def allocate(
    state: SearchState, tokens: Tokens, scores: Scores, rules: Rules, eos_id: int
) -> Scores:
    """The scores of those that get a lane or may end, and minus infinity for the others.

    The first candidate of a lane is the model's favourite.
    """
    table, words, lanes, options = rules.required, rules.words, state.lanes, state.options
    assert table and words and lanes.term_node is not None and lanes.terms_met is not None
    node, met = lanes.term_node[..., None], lanes.terms_met[:, :, None]
    before, _ = table.need(node, met)
    *after, repeats = table.follow(words, node, met, tokens)
    need, afresh = table.need(*after)
    if rules.biases is not None:
        stuck = rules.biases.leave_banned_word(words, lanes.bias_node[..., None], tokens)
        planned = table.planned_tokens(lanes.term_node, lanes.terms_met)
        stuck &= (tokens[..., None] != planned[:, :, None]).all(axis=-1)
        need = jnp.where(stuck & (afresh > 0), afresh + 1, need)
    ends = tokens == eos_id
    room = (options.max_length - options.forced_end - state.position - 1)[:, None, None]
    scores = jnp.where(repeats | (need > 0) & (ends | (room == 0)), -jnp.inf, scores)
    # A hypothesis that would rather end has nothing more to say but its terms.
    idles = ends[..., :1] & (before > 0) & (need >= before)
    # One that would need a shorter spelling than ours gets only a lane that nobody else wants.
    demoted = scores - _LAST * (idles + 2 * (need > room))
    flat = (each.reshape(len(scores), -1) for each in (demoted, need, ends))
    return jnp.where(_dealt(state.num_lanes, *flat).reshape(scores.shape), scores, -jnp.inf)


def _dealt(
    num_lanes: int,
    scores: Float[Array, "batch all"],
    need: Int[Array, "batch all"],
    ends: Bool[Array, "batch all"],
) -> Bool[Array, "batch all"]:
    """Takes each bank's best, then each bank's second, and so on, until the lanes are full."""
    place = jnp.broadcast_to(jnp.arange(scores.shape[1]), scores.shape)
    need = jnp.where(scores > -jnp.inf, need, 2**20)
    need, costs, index, ends = lax.sort((need, -scores, place, ends), num_keys=3)
    opens_bank = need != jnp.roll(need, 1, axis=1).at[:, 0].set(-1)
    rank = place - lax.cummax(jnp.where(opens_bank, place, 0), axis=1)
    prospect = costs + TOKEN_COST * need
    # There may be more banks than lanes. The likeliest and the furthest on always get one.
    extreme = (place == 0) | (place == costs.argmin(axis=1, keepdims=True))
    turn = jnp.where(extreme, -1, rank)
    turn = jnp.where(place == prospect.argmin(axis=1, keepdims=True), -2, turn)
    turn = jnp.where(costs < _LAST / 2, turn, 2**20)
    _, _, index, ends = lax.sort((turn, prospect, index, ends), num_keys=3)
    kept = jnp.where(ends, place, jnp.cumsum(~ends, axis=1) - 1) < num_lanes
    return jnp.zeros_like(kept).at[jnp.arange(len(kept))[:, None], index].set(kept)
