"""Compiles a client's constraint or pattern, first in a trial process that can be killed."""

import asyncio
import collections
import contextlib
import json
import multiprocessing
import signal
from typing import Any

import pebble

from t5x_lite import constraints
from t5x_lite.base.errors import ConstraintError, InputError
from t5x_lite.base.options import flag
from t5x_lite.constraints.base import Start
from t5x_lite.server import patterns
from t5x_lite.server.options import ServerOptions
from t5x_lite.vocabulary import ByteVocabulary

KINDS: dict[str, Any] = {
    "choices": constraints.Choices,
    "regex": constraints.Regex,
    "json_schema": constraints.JsonSchema,
    "gbnf": constraints.Gbnf,
    "lark": constraints.Lark,
    "span": constraints.Span,
}
_LINEAR = ("choices", "span")  # Their time is linear in their size, so they need no trial.
_REMEMBERED = 256


class Grammars:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._pool: pebble.ProcessPool | None = None
        self._passed: collections.deque[tuple[str, str]] = collections.deque(maxlen=_REMEMBERED)

    def open(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = pebble.ProcessPool(2, max_tasks=500, initializer=_prepare, context=context)
        self._pool.schedule(int).result()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.stop()
            self._pool.join()

    async def build(self, kind: str, source: Any) -> constraints.Constraint:
        source = json.dumps(source) if isinstance(source, dict) else source
        size = max(map(len, source), default=0) if kind == "choices" else len(source)
        if size > (most := self._options.max_grammar_characters):
            raise ConstraintError(
                f"The {kind} has {size:,} characters; the limit is {most:,} "
                f"({flag('max_grammar_characters')})."
            )
        if kind not in _LINEAR:
            await self._try(kind, source)
        return await asyncio.to_thread(KINDS[kind], source)

    async def check_placeholders(self, pattern: str) -> None:
        patterns.check_text(pattern)
        await self._try("placeholders", pattern)

    async def _try(self, kind: str, source: str) -> None:
        seconds = self._options.max_grammar_seconds
        if (kind, source) in self._passed:
            return
        assert self._pool is not None
        try:
            problem = await asyncio.wrap_future(
                self._pool.schedule(_trial, [kind, source], timeout=seconds)
            )
        except (TimeoutError, pebble.ProcessExpired):
            problem = (
                f"The {kind} takes over {seconds:g} s to compile ({flag('max_grammar_seconds')}). "
                "Simplify it."
            )
        if problem:
            raise ConstraintError(problem)
        self._passed.append((kind, source))


def _prepare() -> None:
    """Does a trial process's imports, so that no client waits for them. It ignores Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _trial("json_schema", "{}")


def _trial(kind: str, source: str) -> str | None:
    """Compiles the source. Returns what is wrong with it, if anything."""
    try:
        if kind == "placeholders":
            patterns.check_size(source)
            return None
        constraint = KINDS[kind](source)
    except InputError as error:
        return str(error)
    vocabulary = ByteVocabulary()
    with contextlib.suppress(InputError):  # It may suit only the model's own vocabulary.
        constraint.start(Start(vocabulary, vocabulary.vocab_size, "", False, 2**20))
    return None
