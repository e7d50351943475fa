"""What goes into the engine, and what comes out. All of it is token ids."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from t5x_lite.constraints.base import Automaton, Cursor


class Kind(NamedTuple):
    """Requests of one kind can share a batch, whatever their other options."""

    beams: bool
    lanes: int


@dataclasses.dataclass(frozen=True)
class Output:
    tokens: list[int]
    log_probs: list[float]
    score: float
    finish_reason: str
    forced_close: bool


@dataclasses.dataclass(eq=False)
class Request:
    input: tuple[int, ...]
    prompt: tuple[int, ...]
    max_new_tokens: int
    kind: Kind
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Its row of the search's `Options`; what is left out is off."""
    guide: Automaton | Cursor | None = None
    streaming: bool = False

    cancelled: bool = False
    settled: list[int] = dataclasses.field(default_factory=list)
    """For a stream: the new tokens that can no longer change."""
    outputs: list[Output] | None = None
    error: Exception | None = None

    @property
    def over(self) -> bool:
        return self.cancelled or self.outputs is not None or self.error is not None

    @property
    def prefill_tokens(self) -> tuple[int, ...]:
        """The start token and the prompt, less the last token, which the first step feeds."""
        return (0, *self.prompt)[:-1]

    def entries_after(self, steps: int) -> int:
        """The cache holds the prompt once, and each step's token for every lane."""
        return len(self.prompt) + steps * self.kind.lanes
