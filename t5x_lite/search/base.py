"""What beam search and sampling share: the processors' hooks, and extending a hypothesis."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from t5x_lite.backends.base import Backend, Bans, Readout
from t5x_lite.base.state import replace
from t5x_lite.search.kind import SearchKind
from t5x_lite.search.processors.base import Candidates, Logits, LogitsProcessor, Step
from t5x_lite.search.state import (
    Hypotheses,
    Lanes,
    Reason,
    SearchOptions,
    SearchState,
    initial_state,
    take_lanes,
)

Processors = Sequence[LogitsProcessor]


class Picks(NamedTuple):
    """The candidates that go on. The fields after `parent` are those of `Candidates`."""

    parent: Int[Array, "batch picks"]
    token: Int[Array, "batch picks"]
    score: Float[Array, "batch picks"]
    log_prob: Float[Array, "batch picks"]
    forced_close: Bool[Array, "batch picks"]
    text_id: UInt32[Array, "batch picks"] | None = None


@dataclasses.dataclass(frozen=True)
class Search(abc.ABC):
    """Pure functions over a `SearchState`. It is hashable, to be a static argument of `jit`."""

    kind: SearchKind
    eos_id: int
    backend: Backend

    def init(
        self, options: SearchOptions, inputs: Int[Array, "batch width"], processors: Processors
    ) -> SearchState:
        """The state before the first new token. `inputs` has the start token and the prompt."""
        state = initial_state(options, inputs, self.kind.lanes, self.kind.top_log_probs)
        memory = {type(each).__name__: each.init(state) for each in processors}
        return replace(state, lanes=replace(state.lanes, memory=memory))

    def step(
        self, state: SearchState, logits: Logits | Readout, processors: Processors
    ) -> SearchState:
        """Adds one token to each running row, and leaves the others as they are."""
        ordered = sorted(processors, key=lambda each: (each.order, type(each).__name__))
        step = Step(self, state, logits, ordered)
        candidates, memory = step.find_candidates(step.allowed), {}
        for each in ordered:
            candidates, memory[type(each).__name__] = each.review(
                step, step.memory_of(each), candidates
            )
        return self.advance(step, candidates, replace(state.lanes, memory=memory))

    @property
    @abc.abstractmethod
    def num_candidates(self) -> int:
        """How many tokens are considered for each lane."""

    @abc.abstractmethod
    def candidate_finder(self, step: Step) -> Callable[..., Candidates]:
        """Makes `Step.find_candidates`."""

    @abc.abstractmethod
    def advance(self, step: Step, candidates: Candidates, lanes: Lanes) -> SearchState:
        """Picks among the candidates, and returns the next state."""

    @abc.abstractmethod
    def finish(self, state: SearchState) -> Hypotheses:
        """Each row's results."""

    def extend(self, step: Step, picks: Picks, lanes: Lanes) -> tuple[Hypotheses, Lanes]:
        """Each pick's parent, one token longer. Its reason says whether that token ended it."""
        parents, lanes = take_lanes((step.state.live, lanes), picks.parent)
        here = jnp.arange(parents.tokens.shape[-1]) == step.state.position[:, None, None]
        reason = jnp.where(picks.token == self.eos_id, int(Reason.EOS), jnp.zeros_like(picks.token))
        memory = {}
        for each in step.processors:
            name = type(each).__name__
            memory[name] = each.update(step, lanes.memory[name], picks.token)
            if (own := each.finish_reason(step, memory[name])) is not None:
                reason = jnp.where(own != Reason.RUNNING, own, reason)
        longer = Hypotheses(
            tokens=jnp.where(here, picks.token[..., None], parents.tokens),
            log_probs=jnp.where(here, picks.log_prob[..., None], parents.log_probs),
            length=parents.length + 1,
            score=picks.score,
            reason=reason,
            forced_close=picks.forced_close,
            text_id=parents.text_id if picks.text_id is None else picks.text_id,
        )
        if top := self.kind.top_log_probs:
            assert parents.top_ids is not None and parents.top_log_probs is not None
            ids, log_probs = take_lanes(self._likeliest(step), picks.parent)
            there, times = jnp.repeat(here, top, axis=-1), here.shape[-1]
            longer = replace(
                longer,
                top_ids=jnp.where(there, jnp.tile(ids, times), parents.top_ids),
                top_log_probs=jnp.where(there, jnp.tile(log_probs, times), parents.top_log_probs),
            )
        writers = jnp.where(here, picks.parent[..., None], lanes.writers)
        return longer, Lanes(picks.token, picks.parent, writers, memory)

    def _likeliest(self, step: Step) -> tuple[Array, Array]:
        """The likeliest ids and their log-probabilities, under the model and before any rule."""
        without_text = Bans(jnp.full((1, 1, 1), -1), step.state.options.num_ids[:, None, None])
        values, ids = self.backend.top_k(step.logits, self.kind.top_log_probs, without_text)
        return ids, values - step.normaliser


def unfinished_reason(state: SearchState) -> Int[Array, "batch 1"]:
    """Why a hypothesis that no token ended has stopped; `RUNNING` if it has not."""
    at_limit = state.position >= state.options.max_length
    stopped = jnp.where(at_limit, int(Reason.LENGTH), int(Reason.DEAD_END))
    return jnp.where(state.running, int(Reason.RUNNING), stopped)[:, None]
