"""Reports each answer that is not complete, by its input's line."""

import collections
import contextlib
import logging

from t5x_lite.cli.inputs import Input
from t5x_lite.cli.layouts import Answer
from t5x_lite.readers import Row

_PROBLEMS = {
    "length": "cut off at the token limit. Raise --max-new-tokens",
    "forced_close": "closed early to fit the token limit. Raise --max-new-tokens",
    "dead_end": "left unfinished, as the constraint allowed no next token",
    "truncated": "made from only the start of the input. Raise --max-input-tokens",
}
_NAMED_ROWS = 10

logger = logging.getLogger(__name__)


class IncompleteAnswers(contextlib.AbstractContextManager["IncompleteAnswers"]):
    """Names the first few rows with each problem at once, and gives the totals at the end.

    Plain text output has no field for these problems, so `--quiet` hides only those that the user's
    own flags asked for.
    """

    def __init__(self, source: Input, *, limit_is_given: bool) -> None:
        self._source = source
        self._expected = {"truncated", *(("length", "forced_close") if limit_is_given else ())}
        self._counts: collections.Counter[str] = collections.Counter()

    def add(self, row: Row, answer: Answer) -> None:
        for problem in _PROBLEMS:
            if answer.get("finish_reason") == problem or answer.get(problem):
                self._counts[problem] += 1
                if self._counts[problem] <= _NAMED_ROWS:
                    self._log(problem, f"{self._source.place(row)}: the answer is")

    def __exit__(self, *exception: object) -> None:
        for problem, count in self._counts.items():
            if count > _NAMED_ROWS:
                self._log(problem, f"In all, {count:,} answers are")

    def _log(self, problem: str, subject: str) -> None:
        level = logging.WARNING if problem in self._expected else logging.ERROR
        logger.log(level, "%s %s.", subject, _PROBLEMS[problem])
