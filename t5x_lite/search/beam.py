"""Beam search, which ranks and stops by T5X's rule or by transformers'."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.base.state import replace
from t5x_lite.search.base import Picks, Processors, Search, unfinished_reason
from t5x_lite.search.processors.base import Candidates, Logits, Step
from t5x_lite.search.state import (
    Hypotheses,
    Lanes,
    Reason,
    SearchOptions,
    SearchState,
    best_first,
    select,
    take_lanes,
)


class BeamSearch(Search):
    def init(
        self, options: SearchOptions, inputs: Int[Array, "batch width"], processors: Processors
    ) -> SearchState:
        state = super().init(options, inputs, processors)
        empty = jnp.full_like(state.live.score, -jnp.inf)
        return replace(
            state,
            # The beams start out equal, so only one may be extended.
            live=replace(state.live, score=empty.at[:, 0].set(0.0)),
            finished=replace(state.live, score=empty),
            num_ended=jnp.zeros_like(state.position),
        )

    @property
    def num_candidates(self) -> int:
        """Twice as many as there are beams, so that enough stay live whichever end."""
        return 2 * self.kind.lanes

    def candidate_finder(self, step: Step) -> Callable[..., Candidates]:
        def find(logits: Logits, *, truncate: bool = True) -> Candidates:
            values, tokens = self.backend.top_k(logits, self.num_candidates, step.bans)
            return step.candidates(tokens, step.scores_after(values))

        return find

    def advance(self, step: Step, candidates: Candidates, lanes: Lanes) -> SearchState:
        state, picks = step.state, _best(candidates, self.num_candidates)
        longer, lanes = self.extend(step, picks, lanes)
        ended = longer.reason != Reason.RUNNING
        finished, num_ended = _merge_finished(state, longer, ended, candidates)
        unfinished = replace(longer, score=jnp.where(ended, -jnp.inf, longer.score))
        live, lanes = take_lanes(
            (unfinished, lanes), lax.top_k(unfinished.score, self.kind.lanes)[1]
        )
        stepped = replace(state, position=state.position + 1, live=live, lanes=lanes)
        stepped = replace(stepped, finished=finished, num_ended=num_ended)
        # At a dead end the last live beams are kept, to be reported.
        moved = state.running & (picks.score[:, 0] > -jnp.inf)
        running = moved & _can_win(stepped, state.options.horizon)[:, 0] & _may_go_on(stepped)
        return replace(select(moved, _pruned(stepped, step.processors), state), running=running)

    def finish(self, state: SearchState) -> Hypotheses:
        """Each row's hypotheses, best first."""
        finished, options = state.finished, state.options
        assert finished is not None
        reason = jnp.broadcast_to(unfinished_reason(state), state.live.reason.shape)
        live = replace(state.live, reason=reason.astype(finished.reason.dtype))
        any_finished = finished.score[:, 0] > -jnp.inf
        if not self.kind.rank_live:
            return select(any_finished, finished, live)
        live = _penalised(live, (reason == Reason.LENGTH) | ~any_finished[:, None], options)
        both = _concatenate(finished, live)
        both = replace(both, score=jnp.where(_is_worse_spelling(both), -jnp.inf, both.score))
        order = best_first(both.score, both.reason, options.finished_first[:, None])
        return take_lanes(both, order[:, : self.kind.lanes])


def brevity_penalty(
    length: Int[Array, "batch n"], options: SearchOptions
) -> Float[Array, "batch n"]:
    """What a hypothesis's log-probability is divided by; `length` includes the prompt."""
    plain = jnp.maximum(length - options.penalty_offset[:, None], 1)
    base = jnp.where(options.power_penalty[:, None], plain, (5.0 + length) / 6.0)
    return base.astype(jnp.float32) ** options.alpha[:, None]


def _best(candidates: Candidates, count: int) -> Picks:
    """The best candidates of each row, over all its lanes."""
    batch, _, for_each_lane = candidates.tokens.shape
    score, index = lax.top_k(candidates.scores.reshape(batch, -1), count)
    columns = candidates.tokens, candidates.log_probs, candidates.text_ids
    token, log_prob, text_id = take_lanes(
        jax.tree.map(lambda x: x.reshape(batch, -1), columns), index
    )
    parent = index // for_each_lane
    return Picks(
        parent, token, score, log_prob, take_lanes(candidates.forced_close, parent), text_id
    )


def _merge_finished(
    state: SearchState,
    longer: Hypotheses,
    ended: Bool[Array, "batch picks"],
    candidates: Candidates,
) -> tuple[Hypotheses, Int[Array, " batch"]]:
    """The best finished hypotheses so far, and how many have ended in all."""
    assert state.finished is not None and state.num_ended is not None
    options, among_best = state.options, jnp.arange(ended.shape[1]) < state.num_lanes
    best_only = (options.early_stopping | options.power_penalty) & (not candidates.any_may_end)
    ended &= (longer.score > -jnp.inf) & (among_best | ~best_only[:, None])
    both = _concatenate(state.finished, _penalised(longer, ended, options))
    num_ended = state.num_ended + ended.sum(axis=1, dtype=jnp.int32)
    if candidates.text_ids is not None:
        worse = _is_worse_spelling(both)
        both = replace(both, score=jnp.where(worse, -jnp.inf, both.score))
        num_ended -= worse.sum(axis=1, dtype=jnp.int32)
    return take_lanes(both, lax.top_k(both.score, state.num_lanes)[1]), num_ended


def _can_win(state: SearchState, horizon: Int[Array, " batch"]) -> Bool[Array, "batch lanes"]:
    """Which live beams would be among the results, if their tokens up to `horizon` cost nothing."""
    assert state.finished is not None
    options = state.options
    lengths = jnp.stack([jnp.maximum(horizon, state.position), state.position], axis=1)
    max_penalty = brevity_penalty(lengths, options).max(axis=1, keepdims=True)
    to_beat = take_lanes(state.finished.score, jnp.maximum(options.num_results - 1, 0)[:, None])
    return state.live.score / max_penalty >= to_beat


def _may_go_on(state: SearchState) -> Bool[Array, " batch"]:
    assert state.num_ended is not None
    options = state.options
    return (
        (state.position < options.max_length)
        & (state.live.score[:, 0] > options.min_log_prob)
        & ~(options.early_stopping & (state.num_ended >= state.num_lanes))
    )


def _pruned(state: SearchState, processors: Processors) -> SearchState:
    """Empties the lanes that cannot win, which then cost nothing on a back end that skips them.

    They are judged at the limit, as a beam that repeats itself gets its tokens almost free. So no
    result changes, except where ended beams are counted: there nothing is pruned.
    """
    options = state.options
    keeps_all = options.early_stopping | options.power_penalty
    for each in processors:
        keeps_all |= each.enabled & (not each.allows_pruning)
    kept = keeps_all[:, None] | _can_win(state, jnp.maximum(options.horizon, options.max_length))
    return replace(
        state, live=replace(state.live, score=jnp.where(kept, state.live.score, -jnp.inf))
    )


def _penalised(
    hypotheses: Hypotheses, keep: Bool[Array, "batch #lanes"], options: SearchOptions
) -> Hypotheses:
    score = hypotheses.score / brevity_penalty(hypotheses.length, options)
    return replace(hypotheses, score=jnp.where(keep, score, -jnp.inf))


def _concatenate(first: Hypotheses, second: Hypotheses) -> Hypotheses:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), first, second)


def _is_worse_spelling(hypotheses: Hypotheses) -> Bool[Array, "batch n"]:
    """Which hypotheses have the text of a better one, or of an earlier equal one."""
    merit = jnp.where(hypotheses.reason == Reason.LENGTH, -jnp.inf, hypotheses.score)
    ids = jnp.where(hypotheses.score > -jnp.inf, hypotheses.text_id, 0)
    own, other = merit[:, :, None], merit[:, None, :]
    better = jnp.where(jnp.tri(ids.shape[1], k=-1, dtype=bool), other >= own, other > own)
    return (ids != 0) & (better & (ids[:, :, None] == ids[:, None, :])).any(axis=-1)
