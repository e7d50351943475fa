"""What goes into the engine, which is requests, and what comes out, which is events."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from t5x_lite.base.encoder_input import EncoderInput
from t5x_lite.engine.trees import Ids, Tree
from t5x_lite.search.kind import SearchKind

if TYPE_CHECKING:
    import numpy as np

    from t5x_lite.search.drafts import DraftProposer
    from t5x_lite.search.processors.base import LogitsProcessor
    from t5x_lite.search.settings import Settings
    from t5x_lite.search.state import SearchOptions


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """Each subclass is one kind of work."""

    input: EncoderInput
    start_token: int
    prompt: Ids = ()

    lanes: ClassVar[int] = 1

    @property
    def batch_kind(self) -> Hashable:
        """Only requests that agree in this can share a batch."""
        return type(self).__name__

    @property
    def settings(self) -> dict[Settings, Settings]:
        """Its logits processors and draft proposer, by their `compile_key`."""
        return {}

    @property
    def prefill_tokens(self) -> Ids:
        """The start token and the prompt, less the last token, which the first step feeds."""
        return (self.start_token, *self.prompt)[:-1]

    @property
    def max_entries(self) -> int:
        """The most entries that it can take in the self-attention cache."""
        return len(self.prompt)


class ScoreRequest(Request):
    """Asks for the log-probability of each token of the prompt."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RankRequest(Request):
    """Asks for the log-probability of each edge of the trees."""

    trees: tuple[Tree, ...]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AlignRequest(Request):
    """Asks for the cross-attention weights of the step that writes each token of the prompt."""

    heads: tuple[tuple[int, int], ...]
    """Each is a layer and a head."""
    scores: bool = False
    """Also asks for the tokens' log-probabilities, which takes the logits."""

    @property
    def batch_kind(self) -> Hashable:
        return self.heads, self.scores


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SearchRequest(Request):
    """Asks for beams or samples that go on from the prompt."""

    kind: SearchKind
    options: SearchOptions
    processors: tuple[LogitsProcessor, ...] = ()
    proposer: DraftProposer | None = None
    streaming: bool = False

    @property
    def lanes(self) -> int:  # type: ignore[override]
        return self.kind.lanes

    @property
    def batch_kind(self) -> Hashable:
        return self.kind, frozenset(each for each in self.settings if each.exclusive)

    @functools.cached_property
    def settings(self) -> dict[Settings, Settings]:  # type: ignore[override]
        return {each.compile_key: each for each in (*self.processors, self.proposer) if each}

    @functools.cached_property
    def max_new_tokens(self) -> int:
        return max(int(self.options.max_length) - len(self.prompt), 0)

    @property
    def max_entries(self) -> int:
        return self.entries_after(self.max_new_tokens)

    @property
    def likely_steps(self) -> int:
        """Room for this many from the start saves compiling the smaller shapes."""
        return min(self.input.likely_output_length, self.max_new_tokens, 128)

    def entries_after(self, steps: int) -> int:
        """The cache holds the prompt once, and each step's token for every lane."""
        return len(self.prompt) + steps * self.lanes

    def with_processors(self, *added: LogitsProcessor) -> SearchRequest:
        """Each one takes the place of any that it has of the same type."""
        by_type = {type(each): each for each in (*self.processors, *added)}
        return dataclasses.replace(self, processors=tuple(by_type.values()))

    def with_options(self, **changes: Any) -> SearchRequest:
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))


class Output(NamedTuple):
    tokens: list[int]
    log_probs: list[float]
    score: float
    reason: int = 0
    forced_close: bool = False
    top: list[list[tuple[int, float]]] | None = None
    weights: np.ndarray | None = None
    """An `AlignRequest`'s, with the axes heads, tokens and inputs."""


class NewTokens(NamedTuple):
    """A streaming request's next tokens, which can no longer change."""

    request: Request
    tokens: list[int]
    log_probs: list[float]


class Finished(NamedTuple):
    request: Request
    outputs: list[Output]


class Failed(NamedTuple):
    request: Request
    error: Exception


Event = NewTokens | Finished | Failed
