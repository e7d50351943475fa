"""What the scheduler asks the runner to do.

A request's `staged` row holds its encoded input and prefilled prompt. Only the runner reads it.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from t5x_lite.engine.limits import Shape
from t5x_lite.engine.request import Failed, Finished, Ids, Kind, Request, Tokens


class Size(enum.IntEnum):
    """Of one call."""

    SHORT = 0
    LONG = 1
    MANY = 2


class BatchKey(NamedTuple):
    """Calls share a batch if they agree in all of this. So a short call never waits for a slot
    behind a job, and none waits for the compilation of rules that only another call uses."""

    kind: Kind
    size: Size
    features: frozenset[str]


class Encode(NamedTuple):
    """Runs the share of the encoder's layers from `first` up to `last`, on from `hidden`."""

    shape: Shape
    inputs: Sequence[Ids] = ()
    first: float = 0.0
    last: float = 1.0
    hidden: Any = None


class Prefill(NamedTuple):
    """Adds up to `size` of each request's tokens to its row, from its place in `starts`.

    For ranking, `starts` says which of each request's trees is scored.
    """

    shape: Shape
    size: int
    requests: Sequence[Request]
    staged: Sequence[Any] = ()
    starts: Sequence[int] = ()
    shared: bool = False
    """The rows are the prefix cache's, and must not change."""


class Decode(NamedTuple):
    """Steps until `max_steps` are done, `until_ended` requests have ended, or the cache is full."""

    shape: Shape
    requests: Sequence[Request]
    staged: Mapping[Request, Any] = {}
    """The rows of those that are new since the last such plan."""
    max_steps: int = 0
    until_ended: int = 0
    batch: BatchKey | None = None

    @property
    def kind(self) -> Kind:
        return self.requests[0].kind


class Release(NamedTuple):
    batch: BatchKey


Work = Encode | Prefill | Decode
"""What needs a compiled program. The fields without defaults are enough to tell which."""
Plan = Work | Release


class Outcome(NamedTuple):
    staged: Sequence[Any] = ()
    staged_bytes: int = 0
    log_probs: Sequence[Sequence[float]] = ()
    steps: int = 0
    generated: Mapping[Request, int] = {}
    """How many new tokens each request that was stepped now has."""
    events: Sequence[Tokens | Finished | Failed] = ()
    hidden: Any = None
    """Where an encoder pass has got to, if it is not done."""
