"""What beam search and sampling share: the rules before a pick, and the bookkeeping after it."""

import abc
import dataclasses

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from t5x_lite.backends.base import Backend, Bans
from t5x_lite.base.state import replace
from t5x_lite.search.automata import Automata
from t5x_lite.search.repetition import discourage_repeats
from t5x_lite.search.selection import apply_mask
from t5x_lite.search.state import Hypotheses, Lanes, Options, Reason, SearchState, take_lanes
from t5x_lite.search.stops import Spellings
from t5x_lite.search.terms import Biases, Requirements
from t5x_lite.search.words import Words

Logits = Float[Array, "batch lanes vocab"]


@struct.dataclass
class Rules:
    """The costly rules that a step is compiled with. Each row's options say whether they apply."""

    automata: Automata | None = None
    spellings: Spellings | None = None
    drafts: Int[Array, "batch width"] | None = None
    """What each row's output may copy from, padded with -1."""
    biases: Biases | None = None
    required: Requirements | None = None
    words: Words | None = None
    one_word: bool = struct.field(pytree_node=False, default=False)
    repetition: bool = struct.field(pytree_node=False, default=False)
    grammar: bool = struct.field(pytree_node=False, default=False)
    forced_end: bool = struct.field(pytree_node=False, default=False)
    renormalise: bool = struct.field(pytree_node=False, default=False)


@struct.dataclass
class Picks:
    parent: Int[Array, "batch picks"]
    token: Int[Array, "batch picks"]
    log_prob: Float[Array, "batch picks"]
    """The token's, under the model."""
    score: Float[Array, "batch picks"]
    """The whole hypothesis's."""
    forced_close: Bool[Array, "batch picks"]
    text_id: UInt32[Array, "batch picks"] | None = None


@dataclasses.dataclass(frozen=True)
class Search(abc.ABC):
    """Pure functions over a `SearchState`. It is hashable, to be a static argument of `jit`."""

    num_lanes: int
    eos_id: int
    backend: Backend
    banned_ids: tuple[int, ...] = dataclasses.field(default=(), kw_only=True)
    unknown_id: int = dataclasses.field(default=-1, kw_only=True)
    sentinel_ids: tuple[int, ...] = dataclasses.field(default=(), kw_only=True)
    """The sentinels below `sentinel_limit`. Every id from that one up is a sentinel."""
    sentinel_limit: int = dataclasses.field(default=2**31 - 1, kw_only=True)
    top: int = dataclasses.field(default=0, kw_only=True)
    """How many of the likeliest tokens are recorded at each step."""

    @abc.abstractmethod
    def init(self, options: Options, decoder_inputs: Int[Array, "batch width"]) -> SearchState:
        """The state before the first new token."""

    @abc.abstractmethod
    def step(self, state: SearchState, logits: Logits, rules: Rules) -> SearchState:
        """Adds one token to each running row, and leaves the others as they are."""

    @abc.abstractmethod
    def finish(self, state: SearchState) -> Hypotheses:
        """Each row's results."""

    def restrict(
        self, state: SearchState, logits: Logits, rules: Rules, zero: Array | float = 0.0
    ) -> Logits:
        """The logits after the costly rules that run on the device."""
        if rules.repetition:
            logits = discourage_repeats(state, logits, zero)
        if rules.biases is not None and rules.words is not None:
            logits += rules.biases.of_each_token(state, rules.words)
        if rules.one_word and rules.words is not None:
            logits = rules.words.after_one_word(state, logits, self.eos_id)
        if rules.automata is not None:
            mask = rules.automata.mask(state.lanes.node, state.active, logits.shape[-1])
            logits = apply_mask(logits, mask)
        return logits

    def bans(self, state: SearchState) -> Bans:
        """EOS before the minimum length, the banned ids, and the ids that have no text."""
        options = state.options
        eos = jnp.where(state.position < options.min_length, self.eos_id, -1)
        unknown = jnp.where(options.bans_unknown, self.unknown_id, -1)
        ids = jnp.stack(jnp.broadcast_arrays(eos, unknown, *self.banned_ids), axis=-1)
        if self.sentinel_ids:
            sentinels = jnp.array(self.sentinel_ids, ids.dtype)
            ids = jnp.hstack([ids, jnp.where(options.bans_sentinels[:, None], sentinels, -1)])
        end = jnp.where(options.bans_sentinels, self.sentinel_limit, options.num_ids)
        return Bans(ids[:, None], end[:, None, None])

    def must_end(self, state: SearchState) -> Bool[Array, "batch 1"]:
        options = state.options
        return (options.forced_end & (state.position + 1 == options.max_length))[:, None]

    def extend(
        self, state: SearchState, picks: Picks, logits: Logits, rules: Rules
    ) -> tuple[Hypotheses, Lanes]:
        """Each pick's parent, one token longer. Its reason says whether that token ended it."""
        parents, lanes = take_lanes((state.live, state.lanes), picks.parent)
        here = jnp.arange(parents.tokens.shape[-1]) == state.position[:, None, None]
        writers = jnp.where(here, picks.parent[..., None], lanes.writers)
        lanes = replace(lanes, last_token=picks.token, parent=picks.parent, writers=writers)
        reason = jnp.zeros_like(parents.reason)
        if rules.automata is not None:
            lanes = replace(lanes, node=rules.automata.follow(lanes.node, picks.token))
        if rules.words is not None:
            lanes = _after_terms(lanes, rules.words, rules)
        if rules.spellings is not None:
            lanes, stopped = rules.spellings.append(lanes, state.options.stops)
            stopped &= (state.position + 1 >= state.options.min_stop_length)[:, None]
            reason = jnp.where(stopped, int(Reason.STOP), reason)
        reason = jnp.where(picks.token == self.eos_id, int(Reason.EOS), reason)
        if rules.forced_end:
            reason = jnp.where(self.must_end(state), int(Reason.LENGTH), reason)
        longer = Hypotheses(
            tokens=jnp.where(here, picks.token[..., None], parents.tokens),
            log_probs=jnp.where(here, picks.log_prob[..., None], parents.log_probs),
            length=parents.length + 1,
            score=picks.score,
            reason=reason,
            forced_close=picks.forced_close,
            text_id=parents.text_id if picks.text_id is None else picks.text_id,
        )
        if self.top:
            assert parents.top_ids is not None and parents.top_log_probs is not None
            ids, log_probs = take_lanes(self._likeliest(state, logits), picks.parent)
            here, times = jnp.repeat(here, self.top, axis=-1), here.shape[-1]
            longer = replace(
                longer,
                top_ids=jnp.where(here, jnp.tile(ids, times), parents.top_ids),
                top_log_probs=jnp.where(here, jnp.tile(log_probs, times), parents.top_log_probs),
            )
        return longer, lanes

    def _likeliest(self, state: SearchState, logits: Logits) -> tuple[Array, Array]:
        """Under the model, before any rule."""
        without_text = Bans(jnp.full((1, 1, 1), -1), state.options.num_ids[:, None, None])
        values, ids = self.backend.top_k(logits, self.top, without_text)
        return ids, values - self.backend.log_normaliser(logits)


def _after_terms(lanes: Lanes, words: Words, rules: Rules) -> Lanes:
    if rules.biases is not None:
        node, _ = rules.biases.read(words, lanes.bias_node, lanes.last_token)
        lanes = replace(lanes, bias_node=node)
    if rules.required is not None:
        assert lanes.term_node is not None and lanes.terms_met is not None
        node, met, _ = rules.required.follow(
            words, lanes.term_node, lanes.terms_met, lanes.last_token
        )
        lanes = replace(lanes, term_node=node, terms_met=met)
    return lanes


def unfinished_reason(state: SearchState) -> Int[Array, "batch 1"]:
    """Why a hypothesis that no token ended has stopped, or that it has not."""
    at_limit = state.position >= state.options.max_length
    stopped = jnp.where(at_limit, int(Reason.LENGTH), int(Reason.DEAD_END))
    return jnp.where(state.running, int(Reason.RUNNING), stopped)[:, None]
