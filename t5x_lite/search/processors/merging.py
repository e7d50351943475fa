"""Keeps the best spelling of each text among a few beams that follow a `TokenAutomaton`.

It compares all candidates in pairs, and needs no host. `texts.py` does this for any number of
beams under a grammar, where the host is asked at each step anyway.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, UInt32

from t5x_lite.search.processors.automaton import TokenAutomaton
from t5x_lite.search.processors.base import Candidates, LogitsProcessor, Order, Step
from t5x_lite.search.state import PerRow, SearchState, select


class Spellings(NamedTuple):
    passed: UInt32[Array, "batch lanes width"]
    """The id of the hypothesis's text at each position."""
    dominated: Bool[Array, "batch lanes"]
    """One of those texts has since been spelled with a better score."""
    reached: PerRow
    """The text and the score that each lane had at each position, whatever became of it."""


class MergeSpellings(LogitsProcessor):
    order = Order.CONSTRAINT + 1
    exclusive = True
    allows_pruning = False

    def init(self, state: SearchState) -> Spellings:
        texts = jnp.zeros(state.live.tokens.shape, jnp.uint32)
        reached = PerRow((texts, jnp.full(texts.shape, -jnp.inf, jnp.float32)))
        return Spellings(texts, jnp.zeros(texts.shape[:2], bool), reached)

    def review(
        self, step: Step, memory: Spellings, candidates: Candidates
    ) -> tuple[Candidates, Spellings]:
        automaton = step.find(TokenAutomaton)
        assert automaton is not None
        change = automaton.edges.text[
            automaton.edge_of(step.memory_of(automaton), candidates.tokens)
        ]
        texts = step.state.live.text_id[..., None] * change[..., 0] + change[..., 1]
        memory = _with_live_texts(step.state, memory)
        return _best_spellings(candidates._replace(text_ids=texts), memory, step.search.eos_id)


def _with_live_texts(state: SearchState, memory: Spellings) -> Spellings:
    """Records the live beams' texts, for later spellings of them to beat."""
    here = jnp.arange(state.live.tokens.shape[-1]) == state.position[:, None, None]
    live = state.live.text_id[..., None], state.live.score[..., None]
    # Before the minimum length, only a longer spelling may be able to end.
    counts = here & (state.position >= state.options.min_length)[:, None, None]
    reached = PerRow(select(counts, live, memory.reached.value))
    return memory._replace(passed=jnp.where(here, live[0], memory.passed), reached=reached)


def _best_spellings(
    candidates: Candidates, memory: Spellings, eos_id: int
) -> tuple[Candidates, Spellings]:
    """Drops the worse spellings, and marks the lanes that a new spelling dominates."""
    (reached_text, reached_score), (batch, lanes, count) = (
        memory.reached.value,
        candidates.tokens.shape,
    )
    columns = candidates.scores, candidates.text_ids, candidates.tokens == eos_id
    score, text, ends = (jnp.reshape(each, (batch, -1)) for each in columns)  # type: ignore[arg-type]
    own, other = score[:, :, None], score[:, None, :]
    before = jnp.where(jnp.tri(lanes * count, k=-1, dtype=bool), other >= own, other > own)

    def has_before(these: Array, least: Array | int) -> Array:
        return (before & these[:, None]).sum(axis=-1) >= least

    same = text[:, :, None, None] == reached_text[:, None]
    to_beat = jnp.where(same, reached_score[:, None], -jnp.inf).max(axis=(2, 3))
    repeated = (before & (text[:, :, None] == text[:, None]) & ~ends[:, None]).any(axis=-1)
    goes_on = ~ends & (score > to_beat) & ~repeated
    was_dominated = jnp.repeat(memory.dominated, count, axis=1)
    has_passed = (text[:, :, None, None] == memory.passed[:, None]).any(axis=-1)
    dominates = (goes_on & (to_beat > -jnp.inf))[..., None] & has_passed
    threats = before & jnp.repeat(dominates.mT, count, axis=1)

    def settle(guesses: tuple[Array, Array]) -> tuple[Array, Array]:
        """A dominated beam cannot eliminate another, so this is repeated until nothing changes."""
        return was_dominated | (threats & ~guesses[0][:, None]).any(axis=-1), guesses[0]

    first = settle((was_dominated, was_dominated))
    is_dominated, _ = lax.while_loop(lambda both: (both[0] != both[1]).any(), settle, first)
    chosen = (ends & (score > -jnp.inf)) | (goes_on & ~is_dominated)
    in_time = ~has_before(chosen, count)
    chosen &= in_time
    # A dominated beam gets only a lane that no other text wants.
    spare = goes_on & is_dominated & in_time
    spare &= ~has_before(spare, lanes - (chosen & ~ends).sum(axis=1, keepdims=True))
    kept = jnp.where((chosen | spare).reshape(candidates.scores.shape), candidates.scores, -jnp.inf)
    dominated = memory.dominated | (dominates & chosen[..., None]).any(axis=1)
    return candidates._replace(scores=kept), memory._replace(dominated=dominated)
