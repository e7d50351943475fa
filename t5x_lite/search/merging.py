"""Keeps the best spelling of each text among beams on the device, as `texts` does on the host."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from t5x_lite.base.state import replace
from t5x_lite.search.state import Lanes, Reached, SearchState

Ids = UInt32[Array, "batch lanes proposals"]
Scores = Float[Array, "batch lanes proposals"]


def with_nothing_reached(state: SearchState) -> SearchState:
    texts = jnp.zeros(state.live.tokens.shape, jnp.uint32)
    lanes = replace(state.lanes, passed=texts, outdone=jnp.zeros(texts.shape[:2], bool))
    return replace(state, lanes=lanes, reached=Reached(texts, jnp.full(texts.shape, -jnp.inf)))


def with_live_texts(state: SearchState) -> SearchState:
    """Notes the live beams' texts, for later spellings of them to beat."""
    assert state.reached is not None and state.lanes.passed is not None
    here = jnp.arange(state.live.tokens.shape[-1]) == state.position[:, None, None]
    texts, scores = state.live.text_id[..., None], state.live.score[..., None]
    # Before the least length, only a longer spelling may be able to end.
    counts = here & (state.position >= state.options.min_length)[:, None, None]
    reached = Reached(
        jnp.where(counts, texts, state.reached.text),
        jnp.where(counts, scores, state.reached.score),
    )
    lanes = replace(state.lanes, passed=jnp.where(here, texts, state.lanes.passed))
    return replace(state, lanes=lanes, reached=reached)


def best_spellings(
    state: SearchState,
    tokens: Int[Array, "batch lanes proposals"],
    scores: Scores,
    texts: Ids,
    eos_id: int,
) -> tuple[Scores, Lanes]:
    """The scores less those of worse spellings, and the lanes with the newly outdone marked."""
    reached, passed, outdone = state.reached, state.lanes.passed, state.lanes.outdone
    assert reached is not None and passed is not None and outdone is not None
    batch, lanes, count = tokens.shape
    score, text, ends = (each.reshape(batch, -1) for each in (scores, texts, tokens == eos_id))
    own, other = score[:, :, None], score[:, None, :]
    before = jnp.where(jnp.tri(lanes * count, k=-1, dtype=bool), other >= own, other > own)

    def has_before(these: Array, least: Array | int) -> Array:
        return (before & these[:, None]).sum(axis=-1) >= least

    same = text[:, :, None, None] == reached.text[:, None]
    to_beat = jnp.where(same, reached.score[:, None], -jnp.inf).max(axis=(2, 3))
    repeated = (before & (text[:, :, None] == text[:, None]) & ~ends[:, None]).any(axis=-1)
    goes_on = ~ends & (score > to_beat) & ~repeated
    # A beam that went on from a worse spelling gets only a lane that no other text wants.
    was_outdone = jnp.repeat(outdone, count, axis=1)
    has_passed = (text[:, :, None, None] == passed[:, None]).any(axis=-1)
    may_outdo = (goes_on & (to_beat > -jnp.inf))[..., None] & has_passed
    threats = before & jnp.repeat(may_outdo.mT, count, axis=1)

    def settle(guesses: tuple[Array, Array]) -> tuple[Array, Array]:
        """One that is outdone itself outdoes no other."""
        return was_outdone | (threats & ~guesses[0][:, None]).any(axis=-1), guesses[0]

    first = settle((was_outdone, was_outdone))
    is_outdone, _ = lax.while_loop(lambda both: (both[0] != both[1]).any(), settle, first)
    chosen = (ends & (score > -jnp.inf)) | (goes_on & ~is_outdone)
    in_time = ~has_before(chosen, count)
    chosen &= in_time
    spare = goes_on & is_outdone & in_time
    spare &= ~has_before(spare, lanes - (chosen & ~ends).sum(axis=1, keepdims=True))
    kept = jnp.where((chosen | spare).reshape(scores.shape), scores, -jnp.inf)
    return kept, replace(state.lanes, outdone=outdone | (may_outdo & chosen[..., None]).any(axis=1))
