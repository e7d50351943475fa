"""Greedy search and sampling. Each lane is one sample, with a random stream of its own."""

from collections.abc import Callable

import jax.numpy as jnp

from t5x_lite.base.state import replace
from t5x_lite.search.base import Picks, Search, unfinished_reason
from t5x_lite.search.processors.base import Candidates, Logits, Step
from t5x_lite.search.processors.temperature import Temperature
from t5x_lite.search.state import Hypotheses, Lanes, Reason, SearchState, select


class Sampler(Search):
    """It is greedy search, unless there is a `Temperature` among the processors."""

    @property
    def num_candidates(self) -> int:
        return 1

    def candidate_finder(self, step: Step) -> Callable[..., Candidates]:
        temperature, backend = step.find(Temperature), self.backend
        noise = temperature.noise(step) if temperature else None

        def find(logits: Logits, *, truncate: bool = True) -> Candidates:
            logits = step.process(logits, lambda each: truncate and each.truncates)
            value, token = backend.top_k(logits if noise is None else logits + noise, 1, step.bans)
            gain = backend.take(step.logits, token) - step.normaliser
            if self.kind.rescale_log_probs:
                drawn = backend.take(logits, token) - backend.log_normaliser(logits)
                gain = (
                    jnp.where(temperature.samples, drawn, 0)
                    if temperature
                    else jnp.zeros_like(gain)
                )
            score = step.state.live.score[..., None] + gain
            return step.candidates(token, jnp.where(value > -jnp.inf, score, -jnp.inf))

        return find

    def advance(self, step: Step, candidates: Candidates, lanes: Lanes) -> SearchState:
        state = step.state
        token, score, log_prob = (each[..., 0] for each in candidates[:3])  # type: ignore[index]
        picks = Picks(lanes.parent, token, score, log_prob, candidates.forced_close)
        longer, lanes = self.extend(step, picks, lanes)
        stuck = replace(state.live, reason=jnp.full_like(state.live.reason, Reason.DEAD_END))
        live = select(state.active, select(score > -jnp.inf, longer, stuck), state.live)
        position = state.position + state.running
        going_on = (live.reason == Reason.RUNNING).any(axis=1)
        running = state.running & going_on & (position < state.options.max_length)
        lanes = select(state.running, lanes, state.lanes)
        return replace(state, running=running, position=position, live=live, lanes=lanes)

    def finish(self, state: SearchState) -> Hypotheses:
        """Each row's samples, in the order of the lanes. A running row has its tokens so far."""
        reason = state.live.reason
        reason = jnp.where(reason == Reason.RUNNING, unfinished_reason(state), reason)
        return replace(state.live, reason=reason)
