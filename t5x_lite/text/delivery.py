"""Reads the engine's events as results in order, or as the pieces of one."""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import logging
import operator
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from typing import Any

from t5x_lite.base.options import named
from t5x_lite.engine.connections import AsyncConnection, Connection, Deadline
from t5x_lite.engine.request import Event, Failed, NewTokens, Output
from t5x_lite.engine.thread import EngineThread
from t5x_lite.text import rounds, sentences
from t5x_lite.text.results import Result, Segment
from t5x_lite.text.rounds import Done, Job, Many, Pace
from t5x_lite.text.sentences import AnyTask, Document
from t5x_lite.text.tasks import Task
from t5x_lite.text.translation.sentence import Sentence

logger = logging.getLogger(__name__)

# A window at a time is sorted. The first is small, so that results start early.
_FIRST_WINDOW, _LARGEST_WINDOW = 64, 1024

StreamPart = str | Segment | Result


def answer(
    engine: EngineThread,
    value: Any,
    deadline: Deadline | None = None,
    on_done: Callable[[], object] = lambda: None,
) -> Any:
    """Returns `value`, or runs it for its answer if it is a job or `Many` of them.

    `on_done` is called as each of many jobs ends. The first failure is raised at once.
    """
    if (many := _as_many(value)) is None:
        return value
    results = {}
    with contextlib.closing(rounds.run(engine, many.jobs, many.pace, deadline)) as updates:
        for update in updates:
            if isinstance(update, Done):
                results[update.job] = update.result()
                if many is value:
                    on_done()
    return many.answer([results[number] for number in range(len(results))])


async def aanswer(engine: EngineThread, value: Any, deadline: Deadline | None = None) -> Any:
    if (many := _as_many(value)) is None:
        return value
    async with contextlib.aclosing(rounds.arun(engine, many.jobs, many.pace, deadline)) as updates:
        results = {each.job: each.result() async for each in updates if isinstance(each, Done)}
    return many.answer([results[number] for number in range(len(results))])


def _as_many(value: Any) -> Many | None:
    if isinstance(value, Generator):
        return Many([value], Pace(), operator.itemgetter(0))
    return value if isinstance(value, Many) else None


def results_in_order(engine: EngineThread, tasks: Iterator[AnyTask] | Many) -> Iterator[Result]:
    if isinstance(tasks, Many):
        with contextlib.closing(rounds.run(engine, tasks.jobs, tasks.pace)) as updates:
            yield from rounds.in_order(updates)
        return
    ahead: collections.deque[AnyTask] = collections.deque()
    window, exhausted, failure = _FIRST_WINDOW, False, None
    with Connection(engine) as connection:
        while ahead or not exhausted:
            if not exhausted and len(ahead) <= window:
                fresh: list[AnyTask] = []
                try:
                    fresh.extend(itertools.islice(tasks, window))
                except Exception as error:
                    failure = error
                connection.submit([request for task in fresh for request in task.requests])
                ahead += fresh
                exhausted, window = len(fresh) < window, min(2 * window, _LARGEST_WINDOW)
            if ahead and sentences.sentences_in([ahead[0]]):
                # Their later rounds share batches, as their first do.
                some = [ahead.popleft() for _ in range(min(len(ahead), window // 2))]
                found = {r: connection.outputs_of(r) for task in some for r in task.requests}
                answer(engine, sentences.prepare(some))
                jobs = (sentences.finish(task, found) for task in some)
                yield from rounds.in_order(rounds.run(engine, jobs, Pace(in_step=True)))
            elif ahead:
                task: Any = ahead.popleft()
                yield task.result({each: connection.outputs_of(each) for each in task.requests})
    if failure is not None:
        raise failure


class _TaskText:
    """One task's text, event by event. A text that later rounds may change comes whole."""

    def __init__(self, task: Task | Sentence) -> None:
        self._task, self._found = task, dict[Any, list[Output]]()
        is_live = isinstance(task, Task) or not task.rewrites
        search = task if isinstance(task, Task) else task.task
        self.requests = [dataclasses.replace(each, streaming=is_live) for each in task.requests]
        self._write = search.writer() if search and is_live else None
        self._sent = 0

    @property
    def is_searching(self) -> bool:
        return len(self._found) < len(self.requests)

    def finish(self) -> Result | Job[Result]:
        task = self._task
        return task.result(self._found) if isinstance(task, Task) else task.finish(self._found)

    def rest_of(self, result: Result) -> str:
        return "" if self._write else result.completion

    def text_of(self, event: Event) -> str:
        if isinstance(event, Failed):
            raise event.error
        if not isinstance(event, NewTokens):
            self._found[self._task.requests[0]] = event.outputs
        if self._write is None:
            return ""
        new = event if isinstance(event, NewTokens) else event.outputs[0]
        rest = slice(0 if new is event else self._sent, None)
        self._sent += len(new.tokens[rest])
        return "".join(
            self._write(new.tokens[rest], new.log_probs[rest], final=not self.is_searching)
        )


async def pieces_and_result(
    engine: EngineThread, document: Document | Many, deadline: Deadline
) -> AsyncGenerator[StreamPart, None]:
    """Yields the pieces of the completion, none of which is empty, and then the whole `Result`.

    Each piece of a recording comes right after its `Segment`.
    """
    if isinstance(document, Many):
        updates = rounds.arun(engine, document.jobs, document.pace, deadline)
        async with contextlib.aclosing(updates):
            async for update in updates:
                yield update.result() if isinstance(update, Done) else update.value
        return
    results, gap = [], document.gaps[0]
    with AsyncConnection(engine, deadline) as connection:
        for index, task in enumerate(document.tasks):
            connection.submit((stream := _TaskText(task)).requests)
            if gap:
                yield gap
            while stream.is_searching:
                if piece := stream.text_of(await connection.next_event()):
                    yield piece
            results.append(result := await aanswer(engine, stream.finish(), deadline))
            gap = stream.rest_of(result) + document.gap_after(index, result.text)
    if gap:
        yield gap
    yield document.joined(results)


class Stream(Iterator[str]):
    """The pieces of one completion. Closing it, or dropping it, frees its slot.

    Attributes:
        result: The whole `Result`, with its `finish_reason`, once the last piece has been read.
        segments: A recording's so far. The last is that of the piece that was just read.
    """

    def __init__(self, engine: EngineThread, document: Document | Many, deadline: Deadline) -> None:
        self._parts = _parts(engine, document, deadline)
        self.result: Result | None = None
        self.segments: list[Segment] = []

    def __next__(self) -> str:
        for part in self._parts:
            if isinstance(part, Result):
                self.result = _warn_if_cut(part)
            elif isinstance(part, Segment):
                self.segments.append(part)
            elif part:
                return part
        raise StopIteration

    def close(self) -> None:
        self._parts.close()


class AsyncStream(AsyncIterator[str]):
    """A `Stream` for asyncio. `prepare` runs in a thread when the first piece is asked for."""

    def __init__(
        self, engine: EngineThread, prepare: Callable[[], Document | Many], deadline: Deadline
    ) -> None:
        async def parts() -> AsyncGenerator[StreamPart, None]:
            document = await asyncio.to_thread(prepare)
            async with contextlib.aclosing(pieces_and_result(engine, document, deadline)) as found:
                async for part in found:
                    yield part

        self._parts = parts()
        self.result: Result | None = None
        self.segments: list[Segment] = []

    async def __anext__(self) -> str:
        async for part in self._parts:
            if isinstance(part, str):
                return part
            if isinstance(part, Segment):
                self.segments.append(part)
            else:
                self.result = _warn_if_cut(part)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await self._parts.aclose()


def _parts(
    engine: EngineThread, document: Document | Many, deadline: Deadline
) -> Generator[StreamPart, None, None]:
    if isinstance(document, Many):
        updates = rounds.run(engine, document.jobs, document.pace, deadline)
        with contextlib.closing(updates):
            yield from (each.result() if isinstance(each, Done) else each.value for each in updates)
        return
    results = []
    with Connection(engine, deadline) as connection:
        yield document.gaps[0]
        for index, task in enumerate(document.tasks):
            connection.submit((stream := _TaskText(task)).requests)
            while stream.is_searching:
                yield stream.text_of(connection.next_event())
            results.append(result := answer(engine, stream.finish(), deadline))
            yield stream.rest_of(result) + document.gap_after(index, result.text)
    yield document.joined(results)


def _warn_if_cut(result: Result) -> Result:
    """A caller who only prints the pieces would not learn that they are not the whole answer."""
    if result.finish_reason == "length":
        logger.warning(
            "The stream ended at its limit, after %d tokens, so its text is cut off. Raise %s.",
            len(result.tokens),
            named("max_new_tokens"),
        )
    return result
