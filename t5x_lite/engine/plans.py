"""What the scheduler asks the runner to do. `staged` is a cache that only the runner reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from t5x_lite.engine.limits import Shape
from t5x_lite.engine.request import Finished, Ids, Kind, Request, Tokens


class Encode(NamedTuple):
    inputs: Sequence[Ids]
    rows: int
    length: int


class Restore(NamedTuple):
    """Copies rows of earlier staged caches into a new one."""

    sources: Sequence[tuple[Any, int]]
    rows: int


class Prefill(NamedTuple):
    staged: Any
    chunks: Sequence[Ids]
    starts: Sequence[int]
    size: int
    capacity: int
    targets: Sequence[Ids] | None
    """The token after each of a chunk's, if their log-probabilities are wanted."""


class Layout(NamedTuple):
    """The shape that a batch needs. If it had another, these slots move to the front."""

    kind: Kind
    shape: Shape
    kept_slots: Sequence[int] | None
    """None if the batch is new."""


class Insert(NamedTuple):
    layout: Layout
    staged: Any
    requests: Sequence[Request]
    slots: Sequence[int]


class Decode(NamedTuple):
    """Steps until `max_steps` are done, `until_ended` requests have ended, or the cache is full."""

    layout: Layout
    slots: Sequence[Request | None]
    max_steps: int
    until_ended: int


class Release(NamedTuple):
    kind: Kind


Plan = Encode | Restore | Prefill | Insert | Decode | Release


class Outcome(NamedTuple):
    staged: Any = None
    staged_bytes: int = 0
    log_probs: Sequence[Sequence[float]] = ()
    steps: int = 0
    events: Sequence[Tokens | Finished] = ()
