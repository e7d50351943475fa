"""Limits the work of tokenising a request, which runs on a thread that cannot be cancelled."""

import dataclasses
import time
from collections.abc import Sequence

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import flag
from t5x_lite.engine.request import Request
from t5x_lite.search.processors.words import MatcherProcessor

MAX_SECONDS = 10
MAX_TERM_NODES = 200_000


@dataclasses.dataclass
class Preparation:
    """Counts the work done for one HTTP request, and raises once it is over a limit."""

    max_requests: int
    is_abandoned: bool = False
    _requests: int = 0
    _nodes: int = 0
    _tables: set[object] = dataclasses.field(default_factory=set)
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
        processors = (each for request in requests for each in request.settings.values())
        tables = {each.table for each in processors if isinstance(each, MatcherProcessor)}
        self._nodes += sum(len(table.matcher.moves) for table in tables - self._tables)
        self._tables |= tables
        if self._nodes > MAX_TERM_NODES:
            raise InputError(
                f"takes the terms past {MAX_TERM_NODES:,} bytes in all. Split the request."
            )
