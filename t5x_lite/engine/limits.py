"""The sizes that the engine may compile, and how it chooses among them."""

import dataclasses
import functools
from typing import NamedTuple

from t5x_lite.base import buckets
from t5x_lite.base.buckets import Buckets
from t5x_lite.base.tuning import Tuning

_RESUMED_CHUNK = 8
LONG_INPUT = 256
"""A longer input can be encoded a few layers at a time."""


class Shape(NamedTuple):
    slots: int
    input_length: int
    capacity: int

    @property
    def entries(self) -> int:
        return self.slots * (self.input_length + self.capacity)


@dataclasses.dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_length: int
    tuning: Tuning
    prefill_chunk_size: int | None = None
    prefill_buckets: Buckets | None = None
    decode_buckets: Buckets | None = None
    max_batch_size: int | None = None
    prefix_cache_bytes: int = 0
    max_entries: int = 2**62
    """How many cache entries the device has memory for."""
    max_programs: int | None = None
    has_one_input_length: bool = False
    """Every input has `max_input_tokens` positions, as a window of audio does."""

    def for_sharing(self) -> "Limits":
        """The limits while calls overlap: plans are smaller, so that no caller waits long."""
        tuning = dataclasses.replace(
            self.tuning,
            admission_tokens=max(self.tuning.admission_tokens // 4, LONG_INPUT),
            dispatch_tokens=self.tuning.dispatch_tokens // 8,
        )
        return dataclasses.replace(self, tuning=tuning)

    def within(self, encoder_positions: int | None, decoder_positions: int | None) -> "Limits":
        """Lowers the limits to where a model's tables of positions end."""
        inputs = min(self.max_input_tokens, encoder_positions or self.max_input_tokens)
        outputs = min(self.max_length, decoder_positions or self.max_length)
        return dataclasses.replace(self, max_input_tokens=inputs, max_length=outputs)

    @functools.cached_property
    def input_lengths(self) -> Buckets:
        if self.has_one_input_length:
            return (self.max_input_tokens,)
        return buckets.automatic(self.max_input_tokens)

    @functools.cached_property
    def prefill_lengths(self) -> Buckets:
        return buckets.resolve(self.prefill_buckets, self.max_length)

    @functools.cached_property
    def decode_lengths(self) -> Buckets:
        return buckets.resolve(self.decode_buckets, self.max_length)

    def max_slots(self, lanes: int, affordable: int = 2**31) -> int:
        if self.max_batch_size is not None:
            return self.max_batch_size
        slots = max(1, min(self.tuning.lanes // lanes, affordable))
        return 1 << slots.bit_length() - 1

    def shape(self, slots: int, lanes: int, input_length: int, entries: int) -> Shape:
        """The smallest compiled shape that holds this much."""
        free = self.tuning.free_entries // slots
        input_length = max(input_length, min(free // 2, self.max_input_tokens))
        if self.decode_buckets is None:
            entries = max(entries, min(free, self.max_length * lanes))
        capacity = buckets.fit([length * lanes for length in self.decode_lengths], entries)
        return Shape(slots, buckets.fit(self.input_lengths, input_length), capacity)

    def admission_rows(self, rows: int, input_length: int, decoder_tokens: int) -> int:
        """Lowers `rows` to as many as the encoder and the decoder have working memory for."""
        return max(1, min(rows, self.tuning.admission_tokens // max(input_length, decoder_tokens)))

    def whole_pass(self, tokens: int) -> int:
        """The size of a decoder pass that cannot be cut into chunks."""
        return (
            buckets.fit(buckets.automatic(self.max_length), tokens)
            if tokens <= self.max_length
            else tokens
        )

    def chunk(self, remaining: int, *, resumed: bool) -> int:
        """The size of the next prefill chunk. After a prefix-cache hit, often a word is left."""
        most = self.prefill_chunk_size or self.tuning.prefill_chunk_size
        most = min(most, self.prefill_chunk_size or self.tuning.admission_tokens)
        if resumed and remaining <= _RESUMED_CHUNK:
            return min(most, _RESUMED_CHUNK)
        return min(most, buckets.fit(self.prefill_lengths, remaining))
