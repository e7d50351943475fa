"""What goes into the engine: requests. What comes out: events. All of it is token ids."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from t5x_lite.constraints.base import Automaton, Cursor
from t5x_lite.constraints.runtime.term_tables import BiasTable, RequiredTable
from t5x_lite.engine.trees import Tree

Ids = tuple[int, ...]

_REPETITION = {"repetition_penalty", "no_repeat_ngram_size"}
_COSTLY = {"temperature", "top_k", "top_p", "stops", "forced_end", "renormalise", "one_word"}


class Kind(NamedTuple):
    """Requests of one kind can share a batch, whatever their other options."""

    beams: bool
    lanes: int
    t5x_scores: bool = False
    """Beams at the limit never beat finished ones, or samples are scored as they were drawn."""
    required_forms: int = 0
    top: int = 0
    """How many of the likeliest tokens are recorded at each step."""
    merges: bool = False
    """Beams keep the best spelling of each text without the host."""

    @property
    def only_scores(self) -> bool:
        return self.lanes == 0


SCORING = Kind(beams=False, lanes=0)
"""Asks only for the log-probability of each token of the prompt."""
RANKING = Kind(beams=True, lanes=0)
"""Asks only for the log-probability of each edge of the trees."""


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    input: Ids
    start_token: int
    prompt: Ids
    kind: Kind
    max_new_tokens: int = 0
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Its row of the search's `Options`; what is left out is off."""
    guide: Automaton | Cursor | None = None
    streaming: bool = False
    draft: Ids = ()
    """What the output may copy from. Only for a search of one lane."""
    biases: BiasTable | None = None
    required: RequiredTable | None = None
    trees: tuple[Tree, ...] = ()
    grammar_seconds: float = math.inf
    """It fails once its grammar has taken this much of the engine's time."""

    @functools.cached_property
    def features(self) -> frozenset[str]:
        """The rules that it uses, of those that a step is otherwise compiled without."""
        used = {
            "repetition": _REPETITION & self.options.keys(),
            "automata": isinstance(self.guide, Automaton),
            "grammar": isinstance(self.guide, Cursor),
            "drafts": self.draft,
            "biases": self.biases,
        }
        return frozenset(_COSTLY & self.options.keys() | {name for name in used if used[name]})

    @property
    def input_width(self) -> int:
        return max(len(self.input), len(self.draft))

    @property
    def likely_steps(self) -> int:
        """Outputs are often as long as inputs. Room for that saves compiling the shapes between."""
        return min(len(self.input), self.max_new_tokens, 128)

    @property
    def prefill_tokens(self) -> Ids:
        """The start token and the prompt, less the last token, which the first step feeds."""
        return (self.start_token, *self.prompt)[:-1]

    def entries_after(self, steps: int) -> int:
        """The cache holds the prompt once, and each step's token for every lane."""
        return len(self.prompt) + steps * self.kind.lanes


class Output(NamedTuple):
    tokens: list[int]
    log_probs: list[float]
    score: float
    reason: int = 0
    forced_close: bool = False
    top: list[list[tuple[int, float]]] | None = None


class Tokens(NamedTuple):
    """A streaming request's next tokens, which can no longer change."""

    request: Request
    tokens: list[int]


class Finished(NamedTuple):
    request: Request
    outputs: list[Output]


class Failed(NamedTuple):
    request: Request
    error: Exception


Event = Tokens | Finished | Failed
