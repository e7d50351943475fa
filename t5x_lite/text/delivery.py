"""Reads the engine's events as results in order, or as the pieces of one."""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator

from t5x_lite.base.options import named
from t5x_lite.engine.connections import AsyncConnection, Connection, Deadline
from t5x_lite.engine.request import Event, Failed, NewTokens, Output
from t5x_lite.engine.thread import EngineThread
from t5x_lite.text.results import Result
from t5x_lite.text.sentences import Document
from t5x_lite.text.tasks import Task

logger = logging.getLogger(__name__)

# A window at a time is sorted. The first is small, so that results start early.
_FIRST_WINDOW, _LARGEST_WINDOW = 64, 1024


def results_in_order(engine: EngineThread, tasks: Iterator[Task | Document]) -> Iterator[Result]:
    ahead: collections.deque[Task | Document] = collections.deque()
    window, exhausted, failure = _FIRST_WINDOW, False, None
    with Connection(engine) as connection:
        while ahead or not exhausted:
            if not exhausted and len(ahead) <= window:
                fresh: list[Task | Document] = []
                try:
                    fresh.extend(itertools.islice(tasks, window))
                except Exception as error:
                    failure = error
                connection.submit([request for task in fresh for request in task.requests])
                ahead += fresh
                exhausted, window = len(fresh) < window, min(2 * window, _LARGEST_WINDOW)
            if ahead:
                task = ahead.popleft()
                yield task.result({each: connection.outputs_of(each) for each in task.requests})
    if failure is not None:
        raise failure


class _TaskText:
    """One task's text, event by event."""

    def __init__(self, task: Task) -> None:
        self.request = dataclasses.replace(task.requests[0], streaming=True)
        self.outputs: list[Output] | None = None
        self._detokeniser, self._sent = task.detokeniser(), 0
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def text_of(self, event: Event) -> str:
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, NewTokens):
            self._sent += len(event.tokens)
            pieces = self._detokeniser.add(event.tokens, final=False)
        else:
            self.outputs = event.outputs
            pieces = self._detokeniser.add(event.outputs[0].tokens[self._sent :], final=True)
        self._pieces += pieces
        return "".join(pieces)


async def pieces_and_result(
    engine: EngineThread, document: Document, deadline: Deadline
) -> AsyncGenerator[str | Result, None]:
    """The pieces of the completion, none of which is empty, and then the whole `Result`."""
    found, gap = {}, document.gaps[0]
    with AsyncConnection(engine, deadline) as connection:
        for index, task in enumerate(document.tasks):
            connection.submit([(stream := _TaskText(task)).request])
            if gap:
                yield gap
            while stream.outputs is None:
                if piece := stream.text_of(await connection.next_event()):
                    yield piece
            found[task.requests[0]] = stream.outputs
            gap = document.gap_after(index, stream.text)
    if gap:
        yield gap
    yield document.result(found)


class Stream(Iterator[str]):
    """The pieces of one completion. Closing it, or dropping it, frees its slot.

    Attributes:
        result: The whole `Result`, with its `finish_reason`, once the last piece has been read.
    """

    def __init__(self, engine: EngineThread, document: Document, deadline: Deadline) -> None:
        self._parts = _parts(engine, document, deadline)
        self.result: Result | None = None

    def __next__(self) -> str:
        for part in self._parts:
            if isinstance(part, Result):
                self.result = _warn_if_cut(part)
            elif part:
                return part
        raise StopIteration

    def close(self) -> None:
        self._parts.close()


class AsyncStream(AsyncIterator[str]):
    """A `Stream` for asyncio. `prepare` runs in a thread when the first piece is asked for."""

    def __init__(
        self, engine: EngineThread, prepare: Callable[[], Document], deadline: Deadline
    ) -> None:
        async def parts() -> AsyncGenerator[str | Result, None]:
            document = await asyncio.to_thread(prepare)
            async with contextlib.aclosing(pieces_and_result(engine, document, deadline)) as found:
                async for part in found:
                    yield part

        self._parts = parts()
        self.result: Result | None = None

    async def __anext__(self) -> str:
        async for part in self._parts:
            if isinstance(part, str):
                return part
            self.result = _warn_if_cut(part)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await self._parts.aclose()


def _parts(
    engine: EngineThread, document: Document, deadline: Deadline
) -> Generator[str | Result, None, None]:
    found = {}
    with Connection(engine, deadline) as connection:
        yield document.gaps[0]
        for index, task in enumerate(document.tasks):
            connection.submit([(stream := _TaskText(task)).request])
            while stream.outputs is None:
                yield stream.text_of(connection.next_event())
            found[task.requests[0]] = stream.outputs
            yield document.gap_after(index, stream.text)
    yield document.result(found)


def _warn_if_cut(result: Result) -> Result:
    """A caller who only prints the pieces would not learn that they are not the whole answer."""
    if result.finish_reason == "length":
        logger.warning(
            "The stream ended at its limit, after %d tokens, so its text is cut off. Raise %s.",
            len(result.tokens),
            named("max_new_tokens"),
        )
    return result
