"""What the scheduler asks the runner to do.

A request's `staged` row holds its encoded input and prefilled prompt. Only the runner reads it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from t5x_lite.engine.limits import Shape
from t5x_lite.engine.request import Finished, Ids, Kind, Request, Tokens


class Encode(NamedTuple):
    shape: Shape
    inputs: Sequence[Ids] = ()


class Prefill(NamedTuple):
    """Adds up to `size` of each request's tokens to its row, from its place in `starts`."""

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

    @property
    def kind(self) -> Kind:
        return self.requests[0].kind


class Release(NamedTuple):
    kind: Kind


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
    events: Sequence[Tokens | Finished] = ()
