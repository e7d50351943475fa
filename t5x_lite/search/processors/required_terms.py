"""Required terms, by dynamic beam allocation (Post and Vilar 2018; Hu et al. 2019).

Candidates are put in banks by how many tokens they still need. The beam is dealt out among the
banks, so those that contain a term do not have to compete with those that do not.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.constraints.runtime.term_tables import WIDTHS, RequiredTable
from t5x_lite.constraints.runtime.term_trie import IN_WORD
from t5x_lite.search.processors.base import Candidates, Order, Step
from t5x_lite.search.processors.forced_eos import tokens_left
from t5x_lite.search.processors.term_biases import TermBiases
from t5x_lite.search.processors.words import MatcherProcessor, Nodes, for_each
from t5x_lite.search.settings import Sizes, leaf
from t5x_lite.search.state import SearchState

TOKEN_COST = 3.0
"""A guess at what each token that is still needed will take off a score."""
_DEMOTION = 1e6


class TermsMet(NamedTuple):
    node: Nodes
    met: Bool[Array, "batch *others forms"]


class RequiredTerms(MatcherProcessor):
    """Its table is a `RequiredTable`, which describes the leaves."""

    cost: Int[Array, "batch forms"] = leaf("int32", WIDTHS)
    done: Bool[Array, "batch forms"] = leaf("bool", WIDTHS, default=True)
    once: Bool[Array, "batch forms"] = leaf("bool", WIDTHS)
    after: Int[Array, "batch forms"] = leaf("int32", WIDTHS, default=-1)
    full_stop: Int[Array, " batch"] = leaf("int32")

    order = Order.CONSTRAINT + 2
    exclusive = varies_by_input = True
    reads_vocabulary = False

    @classmethod
    def of(cls, table: RequiredTable) -> Self:
        names = "first_node", "cost", "done", "once", "after", "full_stop"
        return cls(table=table, **{name: getattr(table, name) for name in names})

    def node_arrays(self, sizes: Sizes) -> dict[str, tuple[str, Sizes]]:
        matches = dict.fromkeys(("on_arrival", "on_break"), ("int8", sizes[:1]))
        plans = dict.fromkeys(("next_token", "saving"), ("int32", sizes[:1]))
        return {"moves": ("int16", (256,)), **matches, **plans}

    def init(self, state: SearchState) -> TermsMet:
        return TermsMet(*map(state.for_each_lane, (self.first_node, jnp.zeros_like(self.done))))

    def review(
        self, step: Step, so_far: TermsMet, candidates: Candidates
    ) -> tuple[Candidates, TermsMet]:
        planned = self._planned_tokens(so_far)
        candidates = _with_planned(step, candidates, planned)
        tokens, lanes = candidates.tokens, TermsMet(so_far.node[..., None], so_far.met[:, :, None])
        before, _ = self._tokens_needed(lanes)
        after, repeats = self._follow(lanes, tokens)
        need, afresh = self._tokens_needed(after)
        if biases := step.find(TermBiases):
            stuck = biases.ends_banned_word(step.memory_of(biases), tokens)
            stuck &= (tokens[..., None] != planned[:, :, None]).all(axis=-1)
            need = jnp.where(stuck & (afresh > 0), afresh + 1, need)
        ends, room = tokens == step.search.eos_id, tokens_left(step)[:, None, None]
        scores = jnp.where(repeats | (need > 0) & (ends | (room == 0)), -jnp.inf, candidates.scores)
        # A hypothesis whose likeliest token is EOS has nothing more to say but its terms.
        idles = ends[..., :1] & (before > 0) & (need >= before)
        # One that has no room for our spelling of its terms gets only a lane that is left over.
        demoted = scores - _DEMOTION * (idles + 2 * (need > room))
        flat = (each.reshape(len(scores), -1) for each in (demoted, need, ends))
        kept = _deal(step.state.num_lanes, *flat).reshape(scores.shape)
        return candidates._replace(
            scores=jnp.where(kept, scores, -jnp.inf), any_may_end=True
        ), so_far

    def update(self, step: Step, so_far: TermsMet, tokens: Nodes) -> TermsMet:
        return self._follow(so_far, tokens)[0]

    def _follow(self, so_far: TermsMet, tokens: Nodes) -> tuple[TermsMet, Array]:
        """Reads each token. Also says which write a marker twice, or too early."""
        node, counts = self.read(so_far.node, tokens)
        counts += so_far.met | for_each(self.done, counts.ndim)
        repeats = (counts > 1) & for_each(self.once, counts.ndim)
        early = (counts > 0) & self._waits(counts > 0)
        return TermsMet(node, counts > 0), (repeats | early).any(axis=-1)

    def _waits(self, met: Bool[Array, "batch *others forms"]) -> Array:
        """Which forms must follow one that has not come yet."""
        after = jnp.broadcast_to(for_each(self.after, met.ndim), met.shape)
        return (after >= 0) & ~jnp.take_along_axis(met, jnp.maximum(after, 0), axis=-1)

    def _tokens_needed(self, so_far: TermsMet) -> tuple[Nodes, Nodes]:
        """How many more tokens would get all the terms in: by going on, and by starting afresh."""
        node, met = so_far
        missing = ~(met | for_each(self.done, met.ndim))
        awaited = missing & (self.at("on_break", node) > 0)
        afresh = jnp.where(missing & ~awaited, for_each(self.cost, met.ndim), 0).sum(axis=-1)
        saved = jnp.where(missing & ~self._waits(~missing), self.at("saving", node), 0).max(axis=-1)
        return afresh - jnp.where(awaited.any(axis=-1), 0, saved), afresh

    def _planned_tokens(self, so_far: TermsMet) -> Int[Array, "batch lanes count"]:
        """For each missing form, its next token and its first. One of these always needs less."""
        node, met = so_far
        met |= self.done[:, None]
        missing = ~met & ~self._waits(met) & (self.at("on_break", node) == 0)
        plans = (self.at("next_token", each) for each in (node, jnp.full_like(node, IN_WORD)))
        full_stop = jnp.broadcast_to(self.full_stop[:, None, None], (*node.shape, 1))
        return jnp.concatenate([*(jnp.where(missing, each, -1) for each in plans), full_stop], -1)


def _with_planned(step: Step, candidates: Candidates, planned: Array) -> Candidates:
    """Adds the tokens that lead on to a term, each once. No penalty keeps a term out."""
    allowed = step.allowed
    if any(each.order == Order.PENALTY for each in step.processors):
        allowed = step.process(step.logits, lambda each: each.order != Order.PENALTY)
    values = step.bans.apply(jnp.take_along_axis(allowed, planned, axis=-1), planned)
    more = jnp.where(planned < 0, -jnp.inf, step.scores_after(values))
    scores = jnp.concatenate([candidates.scores, more], axis=-1)
    both = jnp.concatenate([candidates.tokens, planned], axis=-1)
    earlier = jnp.tri(*(both.shape[-1],) * 2, k=-1, dtype=bool)[candidates.tokens.shape[-1] :]
    same = (planned[..., None] == both[..., None, :]) & (scores > -jnp.inf)[..., None, :]
    repeated = jnp.concatenate(
        [jnp.zeros(candidates.tokens.shape, bool), (same & earlier).any(-1)], -1
    )
    return step.candidates(jnp.maximum(both, 0), jnp.where(repeated, -jnp.inf, scores))


def _deal(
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
    turn = jnp.where(costs < _DEMOTION / 2, turn, 2**20)
    _, _, index, ends = lax.sort((turn, prospect, index, ends), num_keys=3)
    kept = jnp.where(ends, place, jnp.cumsum(~ends, axis=1) - 1) < num_lanes
    return jnp.zeros_like(kept).at[jnp.arange(len(kept))[:, None], index].set(kept)
