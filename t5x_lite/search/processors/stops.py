"""Stop strings, matched on the device against the last bytes of each hypothesis."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from t5x_lite.base.limits import MAX_STOP_BYTES, MAX_STOPS
from t5x_lite.search.processors.base import LogitsProcessor, Step
from t5x_lite.search.settings import leaf
from t5x_lite.search.state import Reason, SearchState
from t5x_lite.vocabulary import Vocabulary

LEADING_SPACE = -1
"""As `skipped`: the first byte, if it is a space."""


class Tail(NamedTuple):
    data: UInt8[Array, "batch lanes bytes"]
    skipped: Int[Array, "batch lanes"]
    stopped: Bool[Array, "batch lanes"]


class StopStrings(LogitsProcessor):
    stops: Int[Array, "batch stops bytes"] = leaf("int16", (MAX_STOPS,), (MAX_STOP_BYTES,))
    """Each string's bytes plus one, at the right of its row; 0 matches anything."""
    prompt_tail: UInt8[Array, "batch bytes"] = leaf("uint8", (MAX_STOP_BYTES,))
    skipped: Int[Array, " batch"] = leaf("int32")
    """How many new bytes come before the completion begins. No stop string ends in them."""
    min_length: Int[Array, " batch"] = leaf("int32")
    token_bytes: tuple[Array, Array] = None  # type: ignore[assignment]

    reads_vocabulary = False

    @classmethod
    def of(cls, stops: Sequence[str], prompt: str, *, skipped: int, min_length: int) -> Self:
        table = np.zeros((len(stops), MAX_STOP_BYTES), np.int16)
        for row, stop in zip(table, map(str.encode, stops), strict=True):
            row[-len(stop) :] = [byte + 1 for byte in stop]
        tail = np.frombuffer(prompt.encode().rjust(MAX_STOP_BYTES, b"\xff"), np.uint8)
        return cls(table, tail[-MAX_STOP_BYTES:], skipped, min_length)  # type: ignore[arg-type]

    def with_vocabulary(self, vocabulary: Vocabulary, vocab_size: int) -> Self:
        return dataclasses.replace(self, token_bytes=_token_bytes(vocabulary, vocab_size))

    def watched_ids(self) -> tuple[()]:
        return ()

    def init(self, state: SearchState) -> Tail:
        rows = self.prompt_tail, self.skipped, jnp.zeros_like(self.enabled)
        return Tail(*map(state.for_each_lane, rows))

    def update(self, step: Step, tail: Tail, tokens: Int[Array, "batch picks"]) -> Tail:
        """Adds each token to its tail, and notes whether a stop string ends inside it."""
        data, length = (table[tokens] for table in self.token_bytes)
        skipped = jnp.where(tail.skipped == LEADING_SPACE, data[..., 0] == ord(" "), tail.skipped)
        text = jnp.concatenate([tail.data, data], axis=-1)
        ends, window = jnp.arange(1, data.shape[-1] + 1), jnp.arange(MAX_STOP_BYTES)
        tails = text[..., ends[:, None] + window].astype(self.stops.dtype)
        wanted = self.stops[:, None, None]
        matches = ((wanted == 0) | (wanted == tails[..., None, :] + 1)).all(axis=-1)
        seen = (ends > skipped[..., None]) & (ends <= length[..., None])
        stopped = (matches & (wanted[..., -1] != 0) & seen[..., None]).any(axis=(-2, -1))
        last_bytes = jnp.take_along_axis(text, length[..., None] + window, -1)
        return Tail(last_bytes, jnp.maximum(skipped - length, 0), stopped)

    def finish_reason(self, step: Step, tail: Tail) -> Int[Array, "batch picks"]:
        may_stop = (step.state.position + 1 >= self.min_length)[:, None]
        return jnp.where(tail.stopped & may_stop, int(Reason.STOP), 0)


@functools.lru_cache(maxsize=4)
def _token_bytes(vocabulary: Vocabulary, vocab_size: int) -> tuple[Array, Array]:
    """Each token's bytes, padded, and their number."""
    pieces = [*vocabulary.with_spare_characters(vocab_size).token_bytes]
    pieces += [b""] * (vocab_size - len(pieces))
    data = np.array(pieces).view(np.uint8).reshape(len(pieces), -1)
    return jax.device_put((data, np.array([*map(len, pieces)], np.int32)))
