"""Beam search, which ranks and stops by T5X's rule or by transformers'."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends.base import Bans
from t5x_lite.base.state import replace
from t5x_lite.search import allocation, grammar, merging
from t5x_lite.search.base import Logits, Picks, Rules, Search, unfinished_reason
from t5x_lite.search.selection import apply_mask
from t5x_lite.search.state import (
    Hypotheses,
    Options,
    Reason,
    SearchState,
    best_first,
    initial_state,
    select,
    take_lanes,
)


def brevity_penalty(length: Int[Array, "batch n"], options: Options) -> Float[Array, "batch n"]:
    """What a hypothesis's log-probability is divided by; `length` includes the prompt."""
    plain = jnp.maximum(length - options.uncounted[:, None], 1)
    base = jnp.where(options.plain_penalty[:, None], plain, (5.0 + length) / 6.0)
    return base.astype(jnp.float32) ** options.alpha[:, None]


def _penalised(
    hypotheses: Hypotheses, keep: Bool[Array, "batch #lanes"], options: Options
) -> Hypotheses:
    score = hypotheses.score / brevity_penalty(hypotheses.length, options)
    return replace(hypotheses, score=jnp.where(keep, score, -jnp.inf))


def _concatenate(first: Hypotheses, second: Hypotheses) -> Hypotheses:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), first, second)


def _respelled(hypotheses: Hypotheses) -> Bool[Array, "batch n"]:
    """Which hypotheses have the text of a better one, or of an earlier equal one."""
    merit = jnp.where(hypotheses.reason == Reason.LENGTH, -jnp.inf, hypotheses.score)
    ids = jnp.where(hypotheses.score > -jnp.inf, hypotheses.text_id, 0)
    own, other = merit[:, :, None], merit[:, None, :]
    better = jnp.where(jnp.tri(ids.shape[1], k=-1, dtype=bool), other >= own, other > own)
    return (ids != 0) & (better & (ids[:, :, None] == ids[:, None, :])).any(axis=-1)


@dataclasses.dataclass(frozen=True)
class BeamSearch(Search):
    rank_live: bool = False
    """At the limit, live beams compete with finished ones. In T5X any finished one wins."""
    required_forms: int = 0
    """The width of the table of required terms, if the rows have any."""
    merges: bool = False
    """The rows' automata allow several spellings of a text, of which only the best is kept."""

    def init(self, options: Options, decoder_inputs: Int[Array, "batch width"]) -> SearchState:
        state = initial_state(options, decoder_inputs, self.num_lanes, self.top)
        if self.required_forms:
            node = jnp.broadcast_to(options.first_term_node[:, None], state.live.score.shape)
            met = jnp.zeros((*node.shape, self.required_forms), bool)
            state = replace(state, lanes=replace(state.lanes, term_node=node, terms_met=met))
        if self.merges:
            state = merging.with_nothing_reached(state)
        empty = jnp.full_like(state.live.score, -jnp.inf)
        return replace(
            state,
            # The beams start out equal, so only one may be extended.
            live=replace(state.live, score=empty.at[:, 0].set(0.0)),
            finished=replace(state.live, score=empty),
            num_ended=jnp.zeros_like(state.position),
        )

    def step(self, state: SearchState, logits: Logits, rules: Rules) -> SearchState:
        noted = merging.with_live_texts(state) if self.merges else state
        picks, noted = self._best_extensions(noted, logits, rules)
        candidates, lanes = self.extend(noted, picks, logits, rules)
        ended = candidates.reason != Reason.RUNNING
        finished, num_ended = self._merge_finished(state, candidates, ended, rules)
        unfinished = replace(candidates, score=jnp.where(ended, -jnp.inf, candidates.score))
        _, best = lax.top_k(unfinished.score, self.num_lanes)
        live, lanes = take_lanes((unfinished, lanes), best)
        moving = {"live": live, "lanes": lanes, "finished": finished, "num_ended": num_ended}
        stepped = replace(noted, position=state.position + 1, **moving)
        # At a dead end the last live beams are kept, to be reported.
        moved = state.running & (picks.score[:, 0] > -jnp.inf)
        horizon = state.options.horizon
        running = moved & self._can_win(stepped, horizon)[:, 0] & self._may_go_on(stepped)
        # A beam that is behind at its present length may yet win, so pruning judges at the limit.
        hopeful = self._can_win(stepped, jnp.maximum(horizon, state.options.max_length))
        pruned = stepped if self.merges else _pruned(stepped, hopeful)
        return replace(select(moved, pruned, state), running=running)

    def finish(self, state: SearchState) -> Hypotheses:
        """Best first."""
        finished, options = state.finished, state.options
        assert finished is not None
        reason = jnp.broadcast_to(unfinished_reason(state), state.live.reason.shape)
        live = replace(state.live, reason=reason.astype(finished.reason.dtype))
        any_finished = finished.score[:, 0] > -jnp.inf
        if not self.rank_live:
            return select(any_finished, finished, live)
        live = _penalised(live, (reason == Reason.LENGTH) | ~any_finished[:, None], options)
        both = _concatenate(finished, live)
        worse = _respelled(both)
        both = replace(both, score=jnp.where(worse, -jnp.inf, both.score))
        order = best_first(both.score, both.reason, options.finished_first[:, None])
        return take_lanes(both, order[:, : self.num_lanes])

    def _best_extensions(
        self, state: SearchState, logits: Logits, rules: Rules
    ) -> tuple[Picks, SearchState]:
        """Twice as many as there are beams, so that enough stay live whichever of them end."""
        count = 2 * self.num_lanes
        normaliser = self.backend.log_normaliser(logits)
        allowed = self.restrict(state, logits, rules, zero=normaliser)
        bans, total = self.bans(state), normaliser
        if rules.renormalise:
            # As under a grammar, what a constraint rules out keeps its share.
            free = self.restrict(state, logits, replace(rules, automata=None), zero=normaliser)
            left = self._allowed_total(free, bans, normaliser if free is logits else None)
            total = jnp.where(state.options.renormalise[:, None, None], left, normaliser)

        def propose(allowed: Logits) -> tuple[Array, Array]:
            values, tokens = self.backend.top_k(allowed, count, bans)
            scores = state.live.score[..., None] + (values - total)
            return tokens, jnp.where(scores > -jnp.inf, scores, -jnp.inf)  # NaN too

        tokens, scores = propose(allowed)
        closing, text_ids = state.live.forced_close, None
        if rules.grammar:
            mask, closing = grammar.review(
                state, tokens, scores, logits.shape[-1], competing=True, backend=self.backend
            )
            tokens, scores = propose(apply_mask(allowed, mask))
            scores, text_ids = grammar.best_spellings(state, tokens, scores, backend=self.backend)
        if self.merges:
            assert rules.automata is not None
            text_ids = rules.automata.texts_after(state.lanes.node, state.live.text_id, tokens)
            scores, lanes = merging.best_spellings(state, tokens, scores, text_ids, self.eos_id)
            state = replace(state, lanes=lanes)
        if rules.required is not None:
            assert state.lanes.term_node is not None and state.lanes.terms_met is not None
            planned = rules.required.planned_tokens(state.lanes.term_node, state.lanes.terms_met)
            # A term must be written even if it repeats something.
            if rules.repetition:
                allowed = self.restrict(state, logits, replace(rules, repetition=False))
            values = bans.apply(jnp.take_along_axis(allowed, planned, axis=-1), planned)
            more = state.live.score[..., None] + (values - total)
            tokens, scores = allocation.with_planned(tokens, scores, planned, more)
            allocated = allocation.allocate(state, tokens, scores, rules, self.eos_id)
            scores = jnp.where(allocated > -jnp.inf, allocated, -jnp.inf)
        log_probs = jnp.take_along_axis(logits, tokens, axis=-1) - normaliser
        batch, _, proposals = tokens.shape
        if rules.forced_end:
            ending = self.must_end(state)[..., None]
            only_eos = jnp.where(jnp.arange(proposals) == 0, state.live.score[..., None], -jnp.inf)
            tokens, scores = (
                jnp.where(ending, self.eos_id, tokens),
                jnp.where(ending, only_eos, scores),
            )
            log_probs = jnp.where(ending, 0.0, log_probs)
            if text_ids is not None:
                text_ids = jnp.where(ending, state.live.text_id[..., None], text_ids)
        score, index = lax.top_k(scores.reshape(batch, -1), count)
        flat = jax.tree.map(lambda leaf: leaf.reshape(batch, -1), (tokens, log_probs, text_ids))
        token, log_prob, text_id = take_lanes(flat, index)
        parent = index // proposals
        return Picks(parent, token, log_prob, score, take_lanes(closing, parent), text_id), state

    def _allowed_total(self, allowed: Logits, bans: Bans, whole: Array | None) -> Array:
        """The log-normaliser without the banned ids. They are few, so they are subtracted."""
        whole = self.backend.log_normaliser(allowed) if whole is None else whole
        ids = jnp.broadcast_to(bans.ids, (*allowed.shape[:2], bans.ids.shape[-1]))
        banned = jnp.take_along_axis(allowed, jnp.maximum(ids, 0), axis=-1)
        lost = jnp.where(ids < 0, 0.0, jnp.exp(banned - whole)).sum(axis=-1, keepdims=True)
        return whole + jnp.log(jnp.maximum(1 - lost, 1e-7))

    def _merge_finished(
        self,
        state: SearchState,
        candidates: Hypotheses,
        ended: Bool[Array, "batch picks"],
        rules: Rules,
    ) -> tuple[Hypotheses, Int[Array, " batch"]]:
        assert state.finished is not None and state.num_ended is not None
        options = state.options
        among_best = jnp.arange(ended.shape[1]) < self.num_lanes
        best_only = (options.early_stopping | options.plain_penalty) & (not self.required_forms)
        ended &= (candidates.score > -jnp.inf) & (among_best | ~best_only[:, None])
        both = _concatenate(state.finished, _penalised(candidates, ended, options))
        num_ended = state.num_ended + ended.sum(axis=1, dtype=jnp.int32)
        if rules.grammar or self.merges:
            worse = _respelled(both)
            both = replace(both, score=jnp.where(worse, -jnp.inf, both.score))
            num_ended -= worse.sum(axis=1, dtype=jnp.int32)
        _, best = lax.top_k(both.score, self.num_lanes)
        return take_lanes(both, best), num_ended

    def _can_win(
        self, state: SearchState, horizon: Int[Array, " batch"]
    ) -> Bool[Array, "batch lanes"]:
        """Which live beams would be among the results, if tokens up to `horizon` cost nothing.

        Only the limit gives a sound bound: a beam that repeats itself gets its tokens almost free.
        """
        assert state.finished is not None
        options = state.options
        lengths = jnp.stack([jnp.maximum(horizon, state.position), state.position], axis=1)
        kindest = brevity_penalty(lengths, options).max(axis=1, keepdims=True)
        to_beat = take_lanes(state.finished.score, jnp.maximum(options.num_results - 1, 0)[:, None])
        return state.live.score / kindest >= to_beat

    def _may_go_on(self, state: SearchState) -> Bool[Array, " batch"]:
        assert state.num_ended is not None
        options = state.options
        return (
            (state.position < options.max_length)
            & (state.live.score[:, 0] > options.min_log_prob)
            & ~(options.early_stopping & (state.num_ended >= self.num_lanes))
        )


def _pruned(state: SearchState, hopeful: Bool[Array, "batch lanes"]) -> SearchState:
    """Empties the lanes that cannot win, which then cost nothing on a back end that skips them.

    Their extensions would rank below all that can win, so no result changes. That does not hold
    where ended beams are counted, under transformers' rule, or where a grammar merges spellings.
    """
    options = state.options
    needed = options.early_stopping | options.plain_penalty | (options.grammar != 0)
    score = jnp.where(hopeful | needed[:, None], state.live.score, -jnp.inf)
    return replace(state, live=replace(state.live, score=score))
