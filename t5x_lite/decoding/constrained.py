"""Ties a constraint to a batch of arrays, whose prompts may not be known until it runs."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Int

from t5x_lite.base.errors import ConstraintError, InputError
from t5x_lite.base.stats import Stats
from t5x_lite.constraints.base import Automaton, Constraint, Cursor, Start, has_spellings
from t5x_lite.search.base import Processors
from t5x_lite.search.kind import SearchKind
from t5x_lite.search.processors import grammar_runs
from t5x_lite.search.processors.automaton import TokenAutomaton
from t5x_lite.search.processors.grammar import Grammar
from t5x_lite.search.processors.merging import MergeSpellings
from t5x_lite.search.state import Hypotheses, SearchOptions
from t5x_lite.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class BatchConstraint:
    """The completion of every row must match `constraint`."""

    constraint: Constraint
    vocabulary: Vocabulary
    vocab_size: int

    def __post_init__(self) -> None:
        if not isinstance(self.vocabulary, Vocabulary):
            raise InputError("A constraint needs a t5x_lite vocabulary here. Pass vocabulary=.")

    def open(self, kind: SearchKind, options: SearchOptions, width: int) -> Processors:
        prompted, beams = options.prompt_length > 0, kind.lanes if kind.beams else 1
        guides = [
            self.constraint.guide(self.start(p, width), num_beams=beams) for p in (False, True)
        ]
        rows = [TokenAutomaton(each) for each in guides if isinstance(each, Automaton)]
        if len(rows) == len(guides):
            both = rows[0].compile_key.stack(rows, rows[0].sizes(rows))
            base, enabled = jnp.where(prompted, both.base[1], both.base[0]), jnp.ones_like(prompted)
            merging = [MergeSpellings(enabled=enabled)] * (kind.beams and has_spellings(guides[0]))
            return [dataclasses.replace(both, base=base, enabled=enabled), *merging]
        if jax.process_count() > 1:
            raise ConstraintError(
                f"{type(self.constraint).__name__} runs on the host, so it cannot be used with "
                "several processes. Use one process, Choices or a small Regex."
            )
        shape = jax.ShapeDtypeStruct(prompted.shape, jnp.int32)
        budgets = options.max_length - options.prompt_length
        handles = io_callback(self._open_runs, shape, prompted, budgets)
        return [Grammar(handle=handles).broadcast(len(prompted))]

    def start(self, prompted: bool, max_new_tokens: int) -> Start:
        # Only the completion is constrained, so any word can stand for the prompt.
        return Start(
            self.vocabulary.with_spare_characters(self.vocab_size),
            self.vocab_size,
            prompt="a" if prompted else "",
            constrain_prompt=False,
            max_new_tokens=max(max_new_tokens, 1),
        )

    def _open_runs(self, prompted: Array, budgets: Array) -> Int[np.ndarray, " batch"]:
        handles = []
        for row in zip(np.asarray(prompted).tolist(), np.asarray(budgets).tolist(), strict=True):
            cursor = self.constraint.start(self.start(*row))
            assert isinstance(cursor, Cursor)
            handles.append(grammar_runs.open_run(cursor, Stats(), math.inf))
        return np.array(handles, np.int32)


def close_grammars(processors: Processors, results: Hypotheses) -> None:
    def close(handles: Array, _: Array) -> None:
        for handle in np.asarray(handles).tolist():
            grammar_runs.close_run(handle)

    for each in processors:
        if isinstance(each, Grammar):
            # Passing a result makes the callback wait for the search.
            io_callback(close, None, each.handle, results.length)
