"""Greedy search and sampling. Each lane is one sample, with a random stream of its own."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t5x_lite.base.state import replace
from t5x_lite.search import grammar
from t5x_lite.search.base import Logits, Picks, Rules, Search, unfinished_reason
from t5x_lite.search.selection import apply_mask, keep_best
from t5x_lite.search.state import Hypotheses, Options, Reason, SearchState, initial_state, select

GREEDY_TEMPERATURE = 1e-4
"""At or below this, the best token is taken."""


def gumbel_noise(state: SearchState, vocab_size: int) -> Logits:
    """Depends on the row's key, the sample's number and the step: not on the slot or the batch."""
    options = state.options

    def draw(key_data: Array, sample: Array, step: Array) -> Float[Array, " vocab"]:
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, sample), step)
        return jax.random.gumbel(key, (vocab_size,), jnp.float32)

    samples = options.first_sample[:, None] + jnp.arange(state.num_lanes, dtype=jnp.int32)
    for_each_lane = jax.vmap(draw, in_axes=(None, 0, None))
    return jax.vmap(for_each_lane)(options.key, samples, state.position - options.prompt_length)


@dataclasses.dataclass(frozen=True)
class Sampler(Search):
    """The flags leave out of the compiled step what no row needs."""

    random: bool = False
    top_k: bool = False
    top_p: bool = False
    rescale_log_probs: bool = False
    """Scores are those of the distribution sampled from, not the model's."""

    def init(self, options: Options, decoder_inputs: Int[Array, "batch width"]) -> SearchState:
        return initial_state(options, decoder_inputs, self.num_lanes, self.top)

    def step(self, state: SearchState, logits: Logits, rules: Rules) -> SearchState:
        picks = self._pick(state, logits, rules)
        longer, lanes = self.extend(state, picks, logits, rules)
        stuck = replace(state.live, reason=jnp.full_like(state.live.reason, Reason.DEAD_END))
        live = select(state.active, select(picks.score > -jnp.inf, longer, stuck), state.live)
        position = state.position + state.running
        going_on = (live.reason == Reason.RUNNING).any(axis=1)
        running = state.running & going_on & (position < state.options.max_length)
        lanes = select(state.running, lanes, state.lanes)
        return SearchState(state.options, running, position, live, lanes)

    def finish(self, state: SearchState) -> Hypotheses:
        """In the order of the lanes. A running row has the tokens so far."""
        reason = state.live.reason
        reason = jnp.where(reason == Reason.RUNNING, unfinished_reason(state), reason)
        return replace(state.live, reason=reason)

    def _pick(self, state: SearchState, logits: Logits, rules: Rules) -> Picks:
        options = state.options
        vocab_size = logits.shape[-1]
        scores, bans = self.restrict(state, logits, rules), self.bans(state)
        noise: Array | float = 0.0
        hot = (options.temperature > GREEDY_TEMPERATURE)[:, None, None]
        if self.random:
            scores = bans.apply(scores) / jnp.where(hot, options.temperature[:, None, None], 1.0)
            noise = jnp.where(hot, gumbel_noise(state, vocab_size), 0.0)
        closing = state.live.forced_close
        noisy = scores + noise
        if rules.grammar:
            # The second pick has the same noise, so it is the one that masking first would make.
            value, token = self.backend.top_k(noisy, 1, bans)
            mask, closing = grammar.review(
                state, token, value, vocab_size, competing=False, backend=self.backend
            )
            scores, noisy = apply_mask(scores, mask), apply_mask(noisy, mask)
        if self.top_k or self.top_p:
            scores = self._cut(scores, options)
            noisy = scores + noise
        value, token = self.backend.top_k(noisy, 1, bans)
        log_prob = gain = self._log_prob(logits, token)
        if self.rescale_log_probs:
            drawn = self._log_prob(scores, token) if self.random else 0.0
            gain = jnp.where(hot[..., 0], drawn, jnp.zeros_like(gain))
        score = jnp.where(value[..., 0] > -jnp.inf, state.live.score + gain, -jnp.inf)
        picks = Picks(state.lanes.parent, token[..., 0], log_prob, score, closing)
        if not rules.forced_end:
            return picks
        ending = replace(picks, token=self.eos_id, log_prob=0.0, score=state.live.score)
        return jax.tree.map(functools.partial(jnp.where, self.must_end(state)), ending, picks)

    def _cut(self, scores: Logits, options: Options) -> Logits:
        """Top-k, then top-p of what is left."""
        if self.top_k:
            count = jnp.where(options.top_k > 0, options.top_k, jnp.inf)[:, None]
            scores = jnp.where(keep_best(scores, jnp.ones(()), count), scores, -jnp.inf)
        if self.top_p:
            mass = jnp.where((options.top_p > 0) & (options.top_p < 1), options.top_p, jnp.inf)
            kept = keep_best(scores, jax.nn.softmax(scores), mass[:, None])
            scores = jnp.where(kept, scores, -jnp.inf)
        return scores

    def _log_prob(self, logits: Logits, token: Int[Array, "batch lanes 1"]) -> Array:
        normaliser = self.backend.log_normaliser(logits)
        return (jnp.take_along_axis(logits, token, -1) - normaliser)[..., 0]
