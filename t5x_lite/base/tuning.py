"""The batch and chunk sizes that suit a kind of device."""

import dataclasses

CACHE_SHARE_OF_MEMORY = 0.2
"""The attention caches get this share of the memory that the weights leave. It is small, since
a cache is briefly held twice while it moves to another shape."""


@dataclasses.dataclass(frozen=True)
class Tuning:
    lanes: int
    """Decoded at once: enough to make the matrix products efficient."""
    free_lanes: int
    """Up to this many, a step is bound by reading the weights, so fewer would not be faster."""
    free_entries: int
    """Attending to this many entries in all is too cheap to compile a smaller shape for."""
    admission_tokens: int
    """The most padded tokens in one encoder or prefill call; it bounds their time and memory."""
    dispatch_tokens: int
    """Lanes times steps that make the cost of a dispatch negligible."""
    prefill_chunk_size: int
    patience: float
    """How many seconds a larger program may stand in, over the square of how much larger it is,
    before one that fits is compiled. On a CPU, compiling takes the cores from the requests."""
    runs_ahead: bool = False
    """The next dispatch is queued before the last is read, so the device never waits for the host.
    On a CPU the host's work would only take a core from it."""


CPU = Tuning(128, 8, 128, 1024, dispatch_tokens=1024, prefill_chunk_size=512, patience=120)
ACCELERATOR = Tuning(
    1024,
    128,
    1024,
    16384,
    dispatch_tokens=32768,
    prefill_chunk_size=2048,
    patience=0,
    runs_ahead=True,
)
