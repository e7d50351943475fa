"""What a search sees of a constraint: an automaton for the device, or a cursor on the host."""

from __future__ import annotations

import abc
import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from t5x_lite.vocabulary import Vocabulary

FREE = -1
"""The target of an edge after which every token is allowed."""


@dataclasses.dataclass(frozen=True)
class Start:
    """Where a request stands before its first new token.

    Attributes:
        vocabulary: The output vocabulary, with its spare characters.
        vocab_size: The number of the model's logits.
        prompt: The user's whole prompt.
        constrain_prompt: Whether the prompt is part of the text that must match.
        max_new_tokens: The most tokens that will be generated, EOS included.
        pending: The tail of the prompt that the decoder was not given. The new tokens spell it
            before the completion begins.
    """

    vocabulary: Vocabulary
    vocab_size: int
    prompt: str
    constrain_prompt: bool
    max_new_tokens: int
    pending: str = ""

    @property
    def drops_space(self) -> bool:
        """Whether one leading space of the new tokens is left out of the completion."""
        return not self.pending and self.vocabulary.drops_space_after(self.prompt)


@dataclasses.dataclass(frozen=True, eq=False)
class Automaton:
    """A sparse automaton over token ids, in int32 arrays. Node 0 is the start.

    The edges of node `n` are `first_edge[n]:first_edge[n + 1]`, sorted by token. EOS is an
    ordinary edge whose target is ignored. A node with no edges is a dead end.

    If a text has several spellings, `edge_text` has two uint32 for each edge. The id of a text,
    times the first, plus the second, is the id of that text with the edge's token.
    """

    first_edge: np.ndarray
    edge_token: np.ndarray
    edge_target: np.ndarray
    edge_text: np.ndarray | None = None


def has_spellings(guide: Automaton | Cursor | None) -> bool:
    """Whether beams have to merge its spellings on the device."""
    return isinstance(guide, Automaton) and guide.edge_text is not None


class Stretch(NamedTuple):
    """One way for a text to go on: `text`, and then a token's edge or one of the `free` bytes."""

    text: bytes
    free: int  # A bit for each byte.


class Cursor(abc.ABC):
    """One hypothesis's place in a grammar.

    Attributes:
        start: Where its request began.
        forced_close: Whether the text is being closed early, to end within the token limit.
        sees_tokens: Whether two spellings of one text can leave it at different places.
    """

    start: Start
    sees_tokens: bool = False
    forced_close: bool = False

    def stretches(self) -> list[Stretch] | None:
        """The ways in which the text can go on, or None if its spelling is left to the model."""
        return None

    @abc.abstractmethod
    def allows(self, token: int) -> bool:
        """Whether `token` may come next. Computes no mask. EOS needs a complete match."""

    @abc.abstractmethod
    def mask(self) -> np.ndarray:
        """`allows` for every id: bit `t % 32` of uint32 word `t // 32`. Zero at a dead end."""

    @abc.abstractmethod
    def advance(self, token: int) -> None:
        """Moves past an allowed token."""

    @abc.abstractmethod
    def copy(self) -> Cursor:
        """A cursor at the same place that moves independently."""


class Constraint(abc.ABC):
    """A set of texts that an output must belong to. Immutable and hashable."""

    @abc.abstractmethod
    def start(self, start: Start) -> Automaton | Cursor:
        """What guides one request.

        Raises:
            ConstraintError: The vocabulary cannot write any match, or the prompt cannot begin one.
        """

    def guide(self, start: Start, *, num_beams: int) -> Automaton | Cursor:
        """As `start`, but in the form that is quickest for this kind of search."""
        return self.start(start)
