"""Plans, which are what the scheduler asks the runner to do, and the programs that they need.

A request's `staged` row holds its encoded input and prefilled prompt. Only the runner reads it.
"""

import dataclasses
import enum
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from t5x_lite.base.encoder_input import EncoderInput
from t5x_lite.engine.limits import Shape
from t5x_lite.engine.request import Event, Request, SearchRequest


class CallSize(enum.IntEnum):
    """The scheduling class of a call: a few short inputs, a few long ones, or a bulk job."""

    SHORT = 0
    LONG = 1
    BULK = 2


class BatchKey(NamedTuple):
    """Calls share a batch if they agree in all of this.

    So a short call never waits for a slot behind a bulk job, and no call waits for the
    compilation of a processor that only another one uses.
    """

    kind: Hashable
    size: CallSize
    compile_keys: frozenset[Any]
    """Those of all the call's processors and proposers."""


class Program(NamedTuple):
    """What is compiled for a plan."""

    plan: type
    shape: Shape
    size: int = 0
    """The decoder's tokens for each row, in a `DecoderPass`."""
    kind: Hashable = None
    settings: tuple[tuple[Any, tuple[int, ...]], ...] = ()
    """The `compile_key` and the sizes of each of a search's processors, and of its proposer."""


@dataclasses.dataclass(frozen=True)
class Encode:
    """Runs the share of the encoder's layers from `first` up to `last`, on from `hidden`."""

    shape: Shape
    inputs: Sequence[EncoderInput] = ()
    first: float = 0.0
    last: float = 1.0
    hidden: Any = None

    @property
    def program(self) -> Program:
        return Program(Encode, self.shape)

    @property
    def num_rows(self) -> int:
        return len(self.inputs)

    def part(self, rows: slice) -> Self:
        return dataclasses.replace(self, inputs=self.inputs[rows])

    @property
    def cost(self) -> float:
        """The work, in tokens."""
        return sum(each.length for each in self.inputs) * (self.last - self.first)


@dataclasses.dataclass(frozen=True)
class DecoderPass:
    """One decoder call over given tokens: up to `size` of each request's, from its `starts`.

    `programs.PASSES` has the function for each subclass.
    """

    shape: Shape
    size: int
    requests: Sequence[Any] = ()
    staged: Sequence[Any] = ()
    starts: Sequence[int] = ()
    shared: bool = False
    """Others refer to the staged arrays, so they must not change."""

    @property
    def program(self) -> Program:
        return Program(type(self), self.shape, self.size)

    @property
    def num_rows(self) -> int:
        return len(self.requests)

    def part(self, rows: slice) -> Self:
        requests, staged, starts = self.requests[rows], self.staged[rows], self.starts[rows]
        shared = self.shared or len(requests) < self.num_rows
        return type(self)(self.shape, self.size, requests, staged, starts, shared)

    @functools.cached_property
    def counts(self) -> list[int]:
        """How many tokens each request has in this pass."""
        left = (len(r.prompt) - at for r, at in zip(self.requests, self.starts, strict=True))
        return [min(each, self.size) for each in left]

    @property
    def cost(self) -> float:
        return sum(self.counts)

    def arguments(self, rows: int, size: int) -> tuple[np.ndarray, ...]:
        """Its function's own arguments, padded for a program of `rows` rows and `size` tokens."""
        ends = [at + count for at, count in zip(self.starts, self.counts, strict=True)]
        tokens = padded_rows(self._chunks(r.prefill_tokens for r in self.requests), rows, size)
        return tokens, *padded_rows([self.starts, ends], 2, rows)

    def _chunks(self, sequences: Iterable[Sequence[int]]) -> list[Sequence[int]]:
        return [each[at : at + self.size] for each, at in zip(sequences, self.starts, strict=True)]


class Prefill(DecoderPass):
    """Adds a chunk of each prompt to the cache."""


class Score(DecoderPass):
    """Adds a chunk of each prompt to the cache, and gives its tokens' log-probabilities."""

    def arguments(self, rows: int, size: int) -> tuple[np.ndarray, ...]:
        targets = padded_rows(self._chunks(request.prompt for request in self.requests), rows, size)
        return *super().arguments(rows, size), targets


class Align(Score):
    """Gives the cross-attention weights of each whole prompt, and keeps nothing in the cache."""

    @property
    def program(self) -> Program:
        return Program(Align, self.shape, self.size, kind=self.requests[0].batch_kind)


class Rank(DecoderPass):
    """Gives the log-probabilities of the edges of one tree of each request."""

    @functools.cached_property
    def _trees(self) -> list[Any]:
        rows = zip(self.requests, self.starts, strict=True)
        return [r.trees[at] if at < len(r.trees) else ([],) * 5 for r, at in rows]

    @functools.cached_property
    def counts(self) -> list[int]:
        return [len(tree[-1]) for tree in self._trees]

    def arguments(self, rows: int, size: int) -> tuple[np.ndarray, ...]:
        fields = [[tree[index] for tree in self._trees] for index in range(5)]
        nodes = np.stack([padded_rows(each, rows, size, -1) for each in fields[:3]])
        return nodes, np.stack([padded_rows(each, rows, 2 * size) for each in fields[3:]])


@dataclasses.dataclass(frozen=True)
class Decode:
    """Steps until `max_steps` are done, `until_ended` requests have ended, or the cache is full."""

    shape: Shape
    requests: Sequence[SearchRequest]
    compile_keys: frozenset[Any]
    """The whole batch's, since dropping a processor would compile again."""
    staged: Mapping[Request, Any] = dataclasses.field(default_factory=dict)
    """The rows of those that are new since the last such plan."""
    max_steps: int = 0
    until_ended: int = 0
    batch: BatchKey | None = None

    @functools.cached_property
    def program(self) -> Program:
        settings = tuple(
            (key, key.sizes([r.settings[key] for r in self.requests if key in r.settings]))
            for key in sorted(self.compile_keys, key=lambda key: type(key).__name__)
        )
        return Program(Decode, self.shape, kind=self.requests[0].kind, settings=settings)


class Release(NamedTuple):
    """Frees a batch's slots."""

    batch: BatchKey


Work = Encode | DecoderPass | Decode
"""The plans that need a compiled program."""
Plan = Work | Release


class Outcome(NamedTuple):
    staged: Sequence[Any] = ()
    staged_bytes: int = 0
    log_probs: Sequence[Sequence[float]] = ()
    weights: Sequence[np.ndarray] = ()
    steps: int = 0
    generated: Mapping[Any, int] = {}
    """How many new tokens each request that was stepped now has."""
    events: Sequence[Event] = ()
    hidden: Any = None
    """Where an encoder pass has got to, if it is not done."""


def padded_rows(rows: Iterable[Sequence[int]], count: int, width: int, fill: int = 0) -> np.ndarray:
    array = np.full((count, width), fill, np.int32)
    for target, row in zip(array, rows, strict=False):
        target[: len(row)] = row
    return array
