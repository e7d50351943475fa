"""The state of a search. Every leaf leads with the batch axis, so a row can be replaced alone.

A row is one request. It has several lanes: its beams, or its samples. A row of zeros is idle.
"""

import dataclasses
import enum
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt8, UInt32

from t5x_lite.base.limits import MAX_STOP_BYTES, MAX_STOPS
from t5x_lite.base.state import Tree, replace
from t5x_lite.constraints.base import FREE


class Reason(enum.IntEnum):
    RUNNING = 0
    EOS = 1
    LENGTH = 2
    STOP = 3
    DEAD_END = 4


def _option(off: object, shape: tuple[int, ...] = (), dtype: str | None = None) -> Any:
    """A field, with the value that turns it off, its shape in one row, and its dtype."""
    dtype = dtype or {int: "int32", float: "float32", bool: "bool"}[type(off)]
    return struct.field(metadata={"spec": (off, shape, dtype)})


@struct.dataclass
class Options:
    """What each request asked for. Lengths count the prompt, but not the start token."""

    start_token: Int[Array, " batch"] = _option(0)
    prompt_length: Int[Array, " batch"] = _option(0)
    max_length: Int[Array, " batch"] = _option(0)
    min_length: Int[Array, " batch"] = _option(0)
    min_stop_length: Int[Array, " batch"] = _option(0)
    """What `min_length` is for EOS, this is for stop strings."""
    num_ids: Int[Array, " batch"] = _option(2**31 - 1)
    """Ids from here up have no text, and are never chosen."""
    bans_unknown: Bool[Array, " batch"] = _option(False)
    bans_sentinels: Bool[Array, " batch"] = _option(False)
    alpha: Float[Array, " batch"] = _option(0.0)
    horizon: Int[Array, " batch"] = _option(0)
    """The length at which a live beam is judged, to decide when to stop; 0 is its own."""
    plain_penalty: Bool[Array, " batch"] = _option(False)
    """Beams follow transformers' rule, where the penalty is the length to the power `alpha`."""
    uncounted: Int[Array, " batch"] = _option(0)
    """How many tokens at the start that length leaves out."""
    forced_end: Bool[Array, " batch"] = _option(False)
    """The last token that the limit allows is EOS, at no cost."""
    renormalise: Bool[Array, " batch"] = _option(False)
    min_log_prob: Float[Array, " batch"] = _option(-math.inf)
    num_results: Int[Array, " batch"] = _option(1)
    early_stopping: Bool[Array, " batch"] = _option(False)
    finished_first: Bool[Array, " batch"] = _option(False)
    temperature: Float[Array, " batch"] = _option(0.0)
    top_k: Int[Array, " batch"] = _option(0)
    top_p: Float[Array, " batch"] = _option(1.0)
    key: UInt32[Array, "batch 2"] = _option(0, (2,), "uint32")
    first_sample: Int[Array, " batch"] = _option(0)
    repetition_penalty: Float[Array, " batch"] = _option(1.0)
    no_repeat_ngram_size: Int[Array, " batch"] = _option(0)
    first_node: Int[Array, " batch"] = _option(FREE)
    first_bias_node: Int[Array, " batch"] = _option(0)
    first_term_node: Int[Array, " batch"] = _option(0)
    one_word: Bool[Array, " batch"] = _option(False)
    """A hypothesis ends with its first new word."""
    grammar: Int[Array, " batch"] = _option(0)
    """The handle of the row's grammar on the host, or 0."""
    stops: Int[Array, "batch stops bytes"] = _option(0, (MAX_STOPS, MAX_STOP_BYTES), "int16")
    prompt_tail: UInt8[Array, "batch bytes"] = _option(0, (MAX_STOP_BYTES,), "uint8")
    unseen_bytes: Int[Array, " batch"] = _option(0)
    """The first new bytes that are not part of the completion, so no stop string ends in them."""


OPTION_SPECS = {field.name: field.metadata["spec"] for field in dataclasses.fields(Options)}


def broadcast_options(batch: int, **values: object) -> Options:
    """Each value holds for all rows, or has one entry for each."""
    return Options(
        **{
            name: jnp.broadcast_to(jnp.asarray(values.get(name, neutral), dtype), (batch, *shape))
            for name, (neutral, shape, dtype) in OPTION_SPECS.items()
        }
    )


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
    """What it takes to go on with each live hypothesis."""

    last_token: Int[Array, "batch lanes"]
    parent: Int[Array, "batch lanes"]
    writers: Int[Array, "batch lanes width"]
    """For each position, the lane whose cache entry belongs to this hypothesis."""
    node: Int[Array, "batch lanes"]
    tail: UInt8[Array, "batch lanes bytes"]
    unseen_bytes: Int[Array, "batch lanes"]
    bias_node: Int[Array, "batch lanes"]
    term_node: Int[Array, "batch lanes"] | None = None
    terms_met: Bool[Array, "batch lanes forms"] | None = None
    passed: UInt32[Array, "batch lanes width"] | None = None
    """The id of its text at each position, where the device merges spellings."""
    outdone: Bool[Array, "batch lanes"] | None = None
    """Whether one of those texts has since been spelled better."""


@struct.dataclass
class Reached:
    """The text that each lane had at each position, whatever became of it."""

    text: UInt32[Array, "batch lanes width"]
    score: Float[Array, "batch lanes width"]


@struct.dataclass
class SearchState:
    options: Options
    running: Bool[Array, " batch"]
    position: Int[Array, " batch"]
    """How many tokens the live hypotheses have, which is also the last one's decoder position."""
    live: Hypotheses
    lanes: Lanes
    finished: Hypotheses | None = None
    num_ended: Int[Array, " batch"] | None = None
    reached: Reached | None = None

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
        start = jnp.broadcast_to(self.options.start_token[:, None], self.live.score.shape)
        return jnp.concatenate([start[..., None], self.live.tokens], axis=-1)


def initial_state(
    options: Options, decoder_inputs: Int[Array, "batch width"], num_lanes: int, top: int = 0
) -> SearchState:
    """`decoder_inputs` has the start token, then the prompt. Rows with no room left stay idle."""
    batch, width = decoder_inputs.shape
    length = options.prompt_length
    prompts = jnp.where(jnp.arange(width) < length[:, None], jnp.roll(decoder_inputs, -1, 1), 0)

    def for_each_lane(array: Array) -> Array:
        return jnp.repeat(array[:, None], num_lanes, axis=1)

    zeros = jnp.zeros((batch, num_lanes), jnp.int32)
    live = Hypotheses(
        tokens=for_each_lane(prompts),
        log_probs=jnp.zeros((batch, num_lanes, width), jnp.float32),
        length=for_each_lane(length),
        score=zeros.astype(jnp.float32),
        reason=zeros,
        forced_close=zeros.astype(bool),
        text_id=zeros.astype(jnp.uint32),
        top_ids=jnp.zeros((batch, num_lanes, width * top), jnp.int32) if top else None,
        top_log_probs=jnp.zeros((batch, num_lanes, width * top), jnp.float32) if top else None,
    )
    lanes = Lanes(
        last_token=for_each_lane(decoder_inputs[jnp.arange(batch), length]),
        parent=zeros + jnp.arange(num_lanes, dtype=jnp.int32),
        writers=jnp.zeros((batch, num_lanes, width), jnp.int32),
        node=for_each_lane(options.first_node),
        tail=for_each_lane(options.prompt_tail),
        unseen_bytes=for_each_lane(options.unseen_bytes),
        bias_node=for_each_lane(options.first_bias_node),
    )
    options = replace(options, start_token=decoder_inputs[:, 0])
    return SearchState(options, length < options.max_length, length, live, lanes)


def best_first(score: Any, reason: Any, finished_first: Any) -> Any:
    """The order of hypotheses along the last axis, in NumPy or JAX. Empty places come last.

    Under a constraint only those that ended are valid, so `finished_first` puts them first.
    """
    behind = (finished_first & (reason != Reason.EOS)) | (score == -math.inf)
    return score.__array_namespace__().lexsort((-score, behind))


def take_lanes(tree: Tree, index: Int[Array, "batch count"]) -> Tree:
    rows = jnp.arange(len(index))[:, None]
    return jax.tree.map(lambda leaf: leaf.at[rows, index].get(mode="promise_in_bounds"), tree)


def select(condition: Bool[Array, "*leading"], chosen: Tree, otherwise: Tree) -> Tree:
    """`where` over a tree whose leaves all start with the condition's axes."""

    def choose(new: Array, old: Array) -> Array:
        if new is old:
            return new
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, new.ndim)), new, old)

    return jax.tree.map(choose, chosen, otherwise)
