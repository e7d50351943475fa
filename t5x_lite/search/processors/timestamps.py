"""Whisper's rules for timestamps, which open and close each segment of its output."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from t5x_lite.backends.base import Bans
from t5x_lite.search.processors.base import Logits, LogitsProcessor, Order, Step
from t5x_lite.search.settings import leaf, static
from t5x_lite.search.state import SearchState


class Phase(enum.IntEnum):
    """What a hypothesis ends with."""

    NOTHING = 0
    OPENING = 1
    TEXT = 2
    CLOSING = 3


class Place(NamedTuple):
    phase: Int[Array, "batch lanes"]
    time: Int[Array, "batch lanes"]
    """The last timestamp, counted from the first."""


class Timestamps(LogitsProcessor):
    """Makes timestamps come in pairs around text, and never go back."""

    first_id: int = static(0)
    """The id of 0.00 s. Those between EOS and it are control tokens, which may never come."""
    first_phase: Int[Array, " batch"] = leaf("int32")
    latest_first: Int[Array, " batch"] = leaf("int32")
    """The highest timestamp that an output may start with."""

    # A healed prompt forbids timestamps at first, and must do so before one can be forced.
    order = Order.CONSTRAINT + 5
    reads_vocabulary = False

    def init(self, state: SearchState) -> Place:
        phase = state.for_each_lane(self.first_phase)
        return Place(phase, jnp.zeros_like(phase))

    def __call__(self, step: Step, place: Place, logits: Logits) -> Logits:
        phase, time = (each[..., None] for each in place)
        eos, ids = step.search.eos_id, jnp.arange(logits.shape[-1])
        # A segment may open where the last one closed, but must close later than it opened.
        earliest = self.first_id + time + (phase == Phase.TEXT)
        latest = jnp.where(phase == Phase.OPENING, 0, len(ids))
        opening = self.first_id + self.latest_first[:, None, None]
        latest = jnp.where(phase == Phase.NOTHING, opening, latest)
        is_timely = (earliest <= ids) & (ids <= latest)
        times = jnp.where(is_timely, logits, -jnp.inf)[..., self.first_id :]

        # The probability of a pause is spread over many timestamps, so their sum is compared.
        text_only = Bans(step.bans.ids, jnp.full_like(step.bans.end, eos + 1))
        best_text, _ = step.search.backend.top_k(logits, 1, text_only)
        only_eos = phase == Phase.CLOSING
        rival = jnp.where(only_eos, logits[..., eos, None], best_text)
        must_time = (phase == Phase.NOTHING) | (jax.nn.logsumexp(times, -1, keepdims=True) > rival)
        is_text = jnp.where(only_eos, ids == eos, ids <= eos)
        return jnp.where(is_timely | (is_text & ~must_time), logits, -jnp.inf)

    def update(self, step: Step, place: Place, tokens: Int[Array, "batch picks"]) -> Place:
        is_time = tokens >= self.first_id
        timed = jnp.where(place.phase == Phase.TEXT, int(Phase.CLOSING), int(Phase.OPENING))
        phase = jnp.where(is_time, timed, int(Phase.TEXT)).astype(place.phase.dtype)
        return Place(phase, jnp.where(is_time, tokens - self.first_id, place.time))
