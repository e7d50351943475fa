"""The sizes that the engine may compile, and how it chooses among them."""

import dataclasses
import functools
from typing import NamedTuple

from t5x_lite.base import buckets
from t5x_lite.base.buckets import Buckets

_RESUMED_CHUNK = 8


class Shape(NamedTuple):
    slots: int
    input_length: int
    capacity: int


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What suits a kind of device."""

    lanes: int
    """Decoded at once: enough to make the matrix products efficient."""
    free_lanes: int
    """Up to this many, a step is bound by reading the weights, so fewer would not be faster."""
    free_entries: int
    """Attending to this many entries in all is too cheap to compile a smaller shape for."""
    admission_tokens: int
    """The most padded tokens in one encoder or prefill call; it bounds their working memory."""


CPU = Tuning(lanes=128, free_lanes=8, free_entries=128, admission_tokens=4096)
ACCELERATOR = Tuning(lanes=1024, free_lanes=128, free_entries=1024, admission_tokens=16384)


@dataclasses.dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_length: int
    chunk_size: int
    prefill_buckets: Buckets | None = None
    decode_buckets: Buckets | None = None
    max_batch_size: int | None = None
    max_entries: int = 2**62
    """How many cache entries the device has memory for."""
    tuning: Tuning = CPU

    @functools.cached_property
    def input_lengths(self) -> Buckets:
        return buckets.automatic(self.max_input_tokens)

    @functools.cached_property
    def prefill_lengths(self) -> Buckets:
        return buckets.resolve(self.prefill_buckets, self.max_length)

    @functools.cached_property
    def decode_lengths(self) -> Buckets:
        return buckets.resolve(self.decode_buckets, self.max_length)

    def max_slots(self, lanes: int, entries_each: int = 1) -> int:
        if self.max_batch_size is not None:
            return self.max_batch_size
        slots = max(1, min(self.tuning.lanes // lanes, self.max_entries // entries_each))
        return 1 << slots.bit_length() - 1

    def shape(self, slots: int, lanes: int, input_length: int, entries: int) -> Shape:
        """The smallest compiled shape that holds this much."""
        free = self.tuning.free_entries // slots
        input_length = max(input_length, min(free // 2, self.max_input_tokens))
        if self.decode_buckets is None:
            entries = max(entries, min(free, self.max_length * lanes))
        capacity = buckets.fit([length * lanes for length in self.decode_lengths], entries)
        return Shape(slots, buckets.fit(self.input_lengths, input_length), capacity)

    def chunk(self, remaining: int, *, resumed: bool) -> int:
        """A prompt resumed from the prefix cache often has only a word left."""
        if resumed and remaining <= _RESUMED_CHUNK:
            return min(self.chunk_size, _RESUMED_CHUNK)
        return min(self.chunk_size, buckets.fit(self.prefill_lengths, remaining))
