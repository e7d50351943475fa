"""Limits the work of tokenising a request, which runs on a thread that cannot be cancelled."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import flag
from t5x_lite.engine.request import Request
from t5x_lite.search.processors.required_terms import RequiredTerms
from t5x_lite.search.processors.term_biases import TermBiases

MAX_SECONDS = 10
MAX_TERM_NODES = 200_000


@dataclasses.dataclass
class Preparation:
    """Counts the work done for one HTTP request, and raises once it is over a limit."""

    max_requests: int
    is_abandoned: bool = False
    _requests: int = 0
    _nodes: int = 0
    _tables: dict[int, object] = dataclasses.field(default_factory=dict)
    _began: float | None = None

    def check(self, requests: Sequence[Request]) -> None:
        """Takes the engine's requests for one input or sentence.

        The caller puts "Input 3" before the message of an error.
        """
        self._began = time.thread_time() if self._began is None else self._began
        if self.is_abandoned or time.thread_time() - self._began > MAX_SECONDS:
            raise InputError(
                f"is past the {MAX_SECONDS} s that reading a request may take. Split it."
            )
        self._requests += len(requests)
        if self._requests > self.max_requests:
            raise InputError(
                f"makes over {self.max_requests:,} sentences ({flag('max_inputs')}). Split it."
            )
        for each in (each for request in requests for each in request.settings.values()):
            moves: Any = each.table.matcher.moves if isinstance(each, TermBiases) else None
            moves = each.moves if isinstance(each, RequiredTerms) else moves
            if moves is not None and id(moves) not in self._tables:
                self._tables[id(moves)] = moves
                self._nodes += len(moves)
        if self._nodes > MAX_TERM_NODES:
            raise InputError(
                f"takes the terms past {MAX_TERM_NODES:,} bytes in all. Split the request."
            )
