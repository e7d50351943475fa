"""Ties a constraint to a batch of arrays, whose prompts may not be known until it runs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Int

from t5x_lite.base.errors import ConstraintError
from t5x_lite.base.state import replace
from t5x_lite.base.stats import Stats
from t5x_lite.constraints.base import Automaton, Constraint, Cursor, Start, has_spellings
from t5x_lite.search import automata, grammar
from t5x_lite.search.base import Rules, Search
from t5x_lite.search.beam import BeamSearch
from t5x_lite.search.state import Hypotheses, Options
from t5x_lite.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class BatchConstraint:
    """The completion of every row must match `constraint`."""

    constraint: Constraint
    vocabulary: Vocabulary
    vocab_size: int
    num_beams: int

    def open(self, options: Options, width: int, *, mask_first: bool) -> tuple[Options, Rules]:
        prompted = options.prompt_length > 0
        bare = self.start(False, width)
        if isinstance(bare, Automaton) and isinstance(
            after_prompt := self.start(True, width), Automaton
        ):
            table = automata.for_rows([bare, after_prompt])
            table = replace(table, base=jnp.where(prompted, table.base[1], table.base[0]))
            return replace(options, first_node=jnp.zeros_like(options.first_node)), Rules(table)
        if jax.process_count() > 1:
            raise ConstraintError(
                f"{type(self.constraint).__name__} runs on the host, so it cannot be used with "
                "several processes. Use one process, Choices or a small Regex."
            )
        handles = io_callback(
            functools.partial(self._open_runs, mask_first=mask_first),
            jax.ShapeDtypeStruct(prompted.shape, jnp.int32),
            prompted,
            options.max_length - options.prompt_length,
        )
        return replace(options, grammar=handles), Rules(grammar=True)

    def fitted(self, search: Search, width: int) -> Search:
        """The search with what the rules from `open` need of it."""
        if not isinstance(search, BeamSearch):
            return search
        merges = all(has_spellings(self.start(prompted, width)) for prompted in (False, True))
        return dataclasses.replace(search, merges=merges)

    @staticmethod
    def close(options: Options, rules: Rules, results: Hypotheses) -> None:
        if rules.grammar:
            # Passing a result makes the callback wait for the search.
            io_callback(_close_runs, None, options.grammar, results.length)

    def start(self, prompted: bool, max_new_tokens: int) -> Automaton | Cursor:
        return self.constraint.guide(self.place(prompted, max_new_tokens), num_beams=self.num_beams)

    def place(self, prompted: bool, max_new_tokens: int) -> Start:
        # Only the completion is constrained, so any word can stand for the prompt.
        return Start(
            self.vocabulary.with_spare_characters(self.vocab_size),
            self.vocab_size,
            prompt="a" if prompted else "",
            constrain_prompt=False,
            max_new_tokens=max_new_tokens,
        )

    def _open_runs(
        self, prompted: Array, budgets: Array, *, mask_first: bool
    ) -> Int[np.ndarray, " batch"]:
        handles = []
        rows = zip(np.asarray(prompted).tolist(), np.asarray(budgets).tolist(), strict=True)
        for has_prompt, budget in rows:
            cursor = self.constraint.start(self.place(has_prompt, max(budget, 1)))
            assert isinstance(cursor, Cursor)
            handles.append(grammar.open_run(cursor, Stats(), mask_first=mask_first))
        return np.array(handles, np.int32)


def _close_runs(handles: Array, _: Array) -> None:
    for handle in np.asarray(handles).tolist():
        grammar.close_run(handle)
