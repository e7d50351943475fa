"""The state of a search. Every leaf leads with the batch axis, so a row can be replaced alone.

A row is one request. It has several lanes: its beams, or its samples. A row of zeros is idle.
"""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from t5x_lite.base.state import Tree
from t5x_lite.search.settings import Settings, leaf


class Reason(enum.IntEnum):
    RUNNING = 0
    EOS = 1
    LENGTH = 2
    STOP = 3
    DEAD_END = 4


class SearchOptions(Settings):
    """Where a search starts and stops, and how it ranks. Lengths count the prompt."""

    prompt_length: Int[Array, " batch"] = leaf("int32")
    max_length: Int[Array, " batch"] = leaf("int32")
    min_length: Int[Array, " batch"] = leaf("int32")
    num_ids: Int[Array, " batch"] = leaf("int32", default=2**31 - 1)
    """Ids from here up have no text, and are never chosen."""
    alpha: Float[Array, " batch"] = leaf("float32")
    horizon: Int[Array, " batch"] = leaf("int32")
    """The length at which a live beam is judged, to decide when to stop; 0 is its own."""
    power_penalty: Bool[Array, " batch"] = leaf("bool", default=False)
    """Beams follow transformers' rule, where the penalty is the length to the power `alpha`."""
    penalty_offset: Int[Array, " batch"] = leaf("int32")
    """How many tokens at the start that length leaves out."""
    min_log_prob: Float[Array, " batch"] = leaf("float32", default=-math.inf)
    num_results: Int[Array, " batch"] = leaf("int32", default=1)
    early_stopping: Bool[Array, " batch"] = leaf("bool", default=False)
    finished_first: Bool[Array, " batch"] = leaf("bool", default=False)


@struct.dataclass
class Hypotheses:
    """Outputs, prompt included. An empty place has a score of -inf."""

    tokens: Int[Array, "batch lanes width"]
    log_probs: Float[Array, "batch lanes width"]
    length: Int[Array, "batch lanes"]
    score: Float[Array, "batch lanes"]
    reason: Int[Array, "batch lanes"]
    forced_close: Bool[Array, "batch lanes"]
    text_id: UInt32[Array, "batch lanes"]
    """The same for the spellings of one text, among beams under a grammar. Otherwise 0."""
    top_ids: Int[Array, "batch lanes width*top"] | None = None
    """The likeliest tokens at each position, one position after another."""
    top_log_probs: Float[Array, "batch lanes width*top"] | None = None


@struct.dataclass
class Lanes:
    """What the next step needs of each live hypothesis."""

    last_token: Int[Array, "batch lanes"]
    parent: Int[Array, "batch lanes"]
    writers: Int[Array, "batch lanes width"]
    """For each position, the lane whose cache entry belongs to this hypothesis."""
    memory: dict[str, Any]
    """What each logits processor remembers, by the name of its type."""


class PerRow(NamedTuple):
    """Marks a part of a processor's memory that stays in place when the beams are reordered."""

    value: Any


@struct.dataclass
class SearchState:
    options: SearchOptions
    start_token: Int[Array, " batch"]
    running: Bool[Array, " batch"]
    position: Int[Array, " batch"]
    """How many tokens the live hypotheses have, which is also the last one's decoder position."""
    live: Hypotheses
    lanes: Lanes
    finished: Hypotheses | None = None
    num_ended: Int[Array, " batch"] | None = None

    @property
    def num_lanes(self) -> int:
        return self.live.score.shape[1]

    @property
    def active(self) -> Bool[Array, "batch lanes"]:
        """The lanes that the next step can extend."""
        live = self.live
        return self.running[:, None] & (live.score > -jnp.inf) & (live.reason == Reason.RUNNING)

    @property
    def history(self) -> Int[Array, "batch lanes width+1"]:
        """The start token, then each live hypothesis."""
        start = self.for_each_lane(self.start_token)
        return jnp.concatenate([start[..., None], self.live.tokens], axis=-1)

    def for_each_lane(self, rows: Array) -> Array:
        return jnp.repeat(rows[:, None], self.num_lanes, axis=1)


def initial_state(
    options: SearchOptions, decoder_inputs: Int[Array, "batch width"], num_lanes: int, top: int
) -> SearchState:
    """`decoder_inputs` has the start token, then the prompt. Rows with no room left stay idle."""
    batch, width = decoder_inputs.shape
    length = options.prompt_length
    prompts = jnp.where(jnp.arange(width) < length[:, None], jnp.roll(decoder_inputs, -1, 1), 0)
    zeros = jnp.zeros((batch, num_lanes), jnp.int32)
    live = Hypotheses(
        tokens=prompts[:, None] + zeros[..., None],
        log_probs=jnp.zeros((batch, num_lanes, width), jnp.float32),
        length=length[:, None] + zeros,
        score=zeros.astype(jnp.float32),
        reason=zeros,
        forced_close=zeros.astype(bool),
        text_id=zeros.astype(jnp.uint32),
        top_ids=jnp.zeros((batch, num_lanes, width * top), jnp.int32) if top else None,
        top_log_probs=jnp.zeros((batch, num_lanes, width * top), jnp.float32) if top else None,
    )
    lanes = Lanes(
        last_token=decoder_inputs[jnp.arange(batch), length, None] + zeros,
        parent=zeros + jnp.arange(num_lanes, dtype=jnp.int32),
        writers=jnp.zeros((batch, num_lanes, width), jnp.int32),
        memory={},
    )
    return SearchState(
        options, decoder_inputs[:, 0], length < options.max_length, length, live, lanes
    )


def best_first(score: Any, reason: Any, finished_first: Any) -> Any:
    """The order of hypotheses along the last axis, in NumPy or JAX. Empty places come last.

    Under a constraint only those that ended are valid, so `finished_first` puts them first.
    """
    behind = (finished_first & (reason != Reason.EOS)) | (score == -math.inf)
    return score.__array_namespace__().lexsort((-score, behind))


def take_lanes(tree: Tree, index: Int[Array, "batch count"]) -> Tree:
    rows = jnp.arange(len(index))[:, None]

    def take(part: Any) -> Any:
        return (
            part if isinstance(part, PerRow) else part.at[rows, index].get(mode="promise_in_bounds")
        )

    return jax.tree.map(take, tree, is_leaf=lambda part: isinstance(part, PerRow))


def select(condition: Bool[Array, "*leading"], chosen: Tree, otherwise: Tree) -> Tree:
    """`where` over a tree whose leaves all start with the condition's axes."""

    def choose(new: Array, old: Array) -> Array:
        if new is old:
            return new
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, new.ndim)), new, old)

    return jax.tree.map(choose, chosen, otherwise)
