"""`LogitsProcessor`: a rule on which token may come next, and `Step`, which applies such rules."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from t5x_lite.backends.base import Bans, Readout
from t5x_lite.search.settings import Settings
from t5x_lite.search.state import SearchState, select

if TYPE_CHECKING:
    from t5x_lite.search.base import Search

Logits = Float[Array, "batch lanes vocab"]
Memory = Any
"""A processor's own pytree, whose leaves lead with `[batch, lanes]`. It follows its hypothesis."""
P = TypeVar("P", bound="LogitsProcessor")


class Order(enum.IntEnum):
    """When a processor runs. Those of one stage add a small number, if their order matters."""

    BIAS = 0
    PENALTY = 10
    RULE = 20
    USER = 30
    CONSTRAINT = 40
    TEMPERATURE = 50
    TRUNCATION = 60
    """Such as top-k. These come after a grammar's mask, and only when sampling."""
    ENDING = 70


class Candidates(NamedTuple):
    """The tokens that may extend each lane. Its likeliest comes first."""

    tokens: Int[Array, "batch lanes count"]
    scores: Float[Array, "batch lanes count"]
    """Of the whole hypothesis with that token; -inf rules the token out."""
    log_probs: Float[Array, "batch lanes count"]
    """Of the token alone, under the model."""
    forced_close: Bool[Array, "batch lanes"]
    text_ids: UInt32[Array, "batch lanes count"] | None = None
    any_may_end: bool = False
    """A candidate may finish even if it is not among the `lanes` best."""


class LogitsProcessor(Settings):
    """A subclass declares its leaves, and overrides the hooks that it needs.

    In the hooks every leaf has a batch axis. What `__call__` and `bans` give for a row that is not
    `enabled` is ignored. The other hooks must leave such a row alone.
    """

    order: ClassVar[int] = Order.RULE
    reads_vocabulary: ClassVar[bool] = True
    allows_pruning: ClassVar[bool] = True
    """False if a beam that cannot win at its present score may still change the result."""

    @classmethod
    def from_option(cls, value: Any, vocab_size: int) -> Self:
        """Makes one request's processor from the value of the option that names this class."""
        return cls(value)  # type: ignore[call-arg]

    @property
    def truncates(self) -> bool:
        return Order.TRUNCATION <= self.order < Order.ENDING

    def watched_ids(self) -> Sequence[Int[Array, "batch ids"]] | None:
        """Lists the ids whose logits it reads beside the candidates', with `Backend.take`.

        With None, it needs whole rows. If no processor does, they may never be written.
        """
        return None

    def init(self, state: SearchState) -> Memory:
        """Returns its memory before the first new token."""
        return None

    def decoder_input(self, state: SearchState, tokens: Int[Array, "batch lanes"]) -> Array:
        """Returns the tokens that the decoder reads, given each lane's last."""
        return tokens

    def __call__(self, step: Step, memory: Memory, logits: Logits) -> Logits:
        return logits

    def bans(self, state: SearchState) -> Bans | None:
        """Rules out a few ids. They are left out while picking, at no pass over the logits."""
        return None

    def review(
        self, step: Step, memory: Memory, candidates: Candidates
    ) -> tuple[Candidates, Memory]:
        """Changes the candidates, for a rule that is too costly to apply to every id."""
        return candidates, memory

    def update(self, step: Step, memory: Memory, tokens: Int[Array, "batch picks"]) -> Memory:
        """Returns the memory after the picked tokens, given that of each one's parent."""
        return memory

    def finish_reason(self, step: Step, memory: Memory) -> Int[Array, "batch #picks"] | None:
        """After `update`: a `Reason` for each hypothesis that ends here, and 0 for the others."""
        return None


@dataclasses.dataclass
class Step:
    """What the processors can read during one step. Each value is computed only if it is read."""

    search: Search
    state: SearchState
    source: Logits | Readout
    processors: Sequence[LogitsProcessor]
    """In their order."""

    @functools.cached_property
    def logits(self) -> Logits:
        """The model's; or if every processor lists its `watched_ids`, the back end's shortlist."""
        search, watched = self.search, [each.watched_ids() for each in self.processors]
        if not isinstance(self.source, Readout):
            return self.source
        if search.kind.top_log_probs or any(each is None for each in watched):
            return search.backend.logits(self.source)
        banned = self.bans.ids[:, 0]
        lists = [ids for each in watched for ids in each or ()]
        ids = jnp.concatenate([banned if search.kind.renormalise else banned[:, :0], *lists], -1)
        return search.backend.shortlist(self.source, search.num_candidates, self.bans, ids[:, None])

    def find(self, wanted: type[P]) -> P | None:
        return next((each for each in self.processors if isinstance(each, wanted)), None)

    def memory_of(self, processor: LogitsProcessor) -> Memory:
        return self.state.lanes.memory.get(type(processor).__name__)

    def process(self, logits: Logits, wanted: Callable[[LogitsProcessor], bool]) -> Logits:
        for processor in filter(wanted, self.processors):
            processed = processor(self, self.memory_of(processor), logits)
            if processed is not logits:
                logits = select(processor.enabled, processed, logits)
        return logits

    @functools.cached_property
    def allowed(self) -> Logits:
        """The logits after all the processors that come before truncation."""
        return self.process(self.logits, lambda each: each.order < Order.TRUNCATION)

    @functools.cached_property
    def normaliser(self) -> Float[Array, "batch lanes 1"]:
        return self.search.backend.log_normaliser(self.logits)

    @property
    def logit_shift(self) -> Float[Array, "batch lanes 1"] | float:
        """Taken off the logits, it gives what transformers' rules see: log-probs under beams."""
        return self.normaliser if self.search.kind.beams else 0.0

    @functools.cached_property
    def bans(self) -> Bans:
        """EOS before the minimum length, the ids that have no text, and the processors' bans."""
        state, end = self.state, self.state.options.num_ids
        ids = [
            jnp.where(state.position < state.options.min_length, self.search.eos_id, -1)[:, None]
        ]
        for processor in self.processors:
            if (own := processor.bans(state)) is not None:
                ids.append(jnp.where(processor.enabled[:, None], own.ids, -1))
                end = jnp.where(processor.enabled, jnp.minimum(end, own.end[:, 0]), end)
        return Bans(jnp.concatenate(ids, axis=-1)[:, None], end[:, None, None])

    @functools.cached_property
    def find_candidates(self) -> Callable[..., Candidates]:
        """Finds the candidates in some logits. `truncate=False` leaves out top-k and its like."""
        return self.search.candidate_finder(self)

    def scores_after(self, values: Float[Array, "batch lanes count"]) -> Array:
        """The score of each beam with a token whose processed logit is in `values`."""
        return self.state.live.score[..., None] + (values - self._score_normaliser)

    @functools.cached_property
    def _score_normaliser(self) -> Float[Array, "batch lanes 1"]:
        """What is taken off a logit to score a beam. Constraint masks do not renormalise."""
        if not self.search.kind.renormalise:
            return self.normaliser
        free = self.process(self.logits, lambda each: each.order < Order.CONSTRAINT)
        whole = self.normaliser if free is self.logits else self.search.backend.log_normaliser(free)
        # The banned ids are few, so their share is subtracted.
        ids = jnp.broadcast_to(self.bans.ids, (*whole.shape[:2], self.bans.ids.shape[-1]))
        shares = jnp.exp(self.search.backend.take(free, jnp.maximum(ids, 0)) - whole)
        counts = (ids >= 0) & ((ids != ids[..., :1]) | (jnp.arange(ids.shape[-1]) == 0))
        return whole + jnp.log(
            jnp.maximum(1 - shares.sum(axis=-1, keepdims=True, where=counts), 1e-7)
        )

    def candidates(self, tokens: Array, scores: Array) -> Candidates:
        log_probs = self.search.backend.take(self.logits, tokens) - self.normaliser
        scores = jnp.where(scores > -jnp.inf, scores, -jnp.inf)  # This catches NaN too.
        return Candidates(tokens, scores, log_probs, self.state.live.forced_close)
