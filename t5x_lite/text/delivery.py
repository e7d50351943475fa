"""Reads the engine's events as results in order, or as the pieces of one."""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import logging
import operator
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable, Iterator
from typing import Any

from t5x_lite.base.options import named
from t5x_lite.engine.connections import Connection, Deadline
from t5x_lite.engine.request import NewTokens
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


def _streamed(task: Task | Sentence) -> Job[Result]:
    """Yields one task's text as it comes. A text that later rounds may change comes whole."""
    search = task if isinstance(task, Task) else task.task
    if search is None or (isinstance(task, Sentence) and task.rewrites):
        result = yield from sentences.finish(task, (yield [*task.requests]))
        yield result.completion
        return result
    write, sent = search.writer(), 0

    def text_of(new: NewTokens) -> str:
        nonlocal sent
        sent += len(new.tokens)
        return "".join(write(new.tokens, new.log_probs, final=False))

    request = dataclasses.replace(task.requests[0], streaming=True)
    outputs = (yield rounds.Streamed([request], text_of))[request]
    yield "".join(write(outputs[0].tokens[sent:], outputs[0].log_probs[sent:], final=True))
    return (yield from sentences.finish(task, {task.requests[0]: outputs}))


def _stream_jobs(document: Document | Many) -> tuple[Iterable[Job[Result]], Pace]:
    if isinstance(document, Many):
        return document.jobs, document.pace

    def sentence_by_sentence() -> Job[Result]:
        results = []
        yield document.gaps[0]
        for index, task in enumerate(document.tasks):
            results.append((yield from _streamed(task)))
            yield document.gap_after(index, results[-1].text)
        return document.joined(results)

    return [sentence_by_sentence()], Pace()


async def pieces_and_result(
    engine: EngineThread, document: Document | Many, deadline: Deadline
) -> AsyncGenerator[StreamPart, None]:
    """Yields the pieces of the completion, none of which is empty, and then the whole `Result`.

    Each piece of a recording comes right after its `Segment`.
    """
    async with contextlib.aclosing(
        rounds.arun(engine, *_stream_jobs(document), deadline)
    ) as updates:
        async for update in updates:
            if part := update.result():
                yield part


class Stream(Iterator[str]):
    """The pieces of one completion. Closing it, or dropping it, frees its slot.

    Attributes:
        result: The whole `Result`, with its `finish_reason`, once the last piece has been read.
        segments: A recording's so far. The last is that of the piece that was just read.
    """

    def __init__(self, engine: EngineThread, document: Document | Many, deadline: Deadline) -> None:
        self._updates = rounds.run(engine, *_stream_jobs(document), deadline)
        self.result: Result | None = None
        self.segments: list[Segment] = []

    def __next__(self) -> str:
        for update in self._updates:
            if isinstance(part := update.result(), Result):
                self.result = _warn_if_cut(part)
            elif isinstance(part, Segment):
                self.segments.append(part)
            elif part:
                return part
        raise StopIteration

    def close(self) -> None:
        self._updates.close()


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


def _warn_if_cut(result: Result) -> Result:
    """A caller who only prints the pieces would not learn that they are not the whole answer."""
    if result.finish_reason == "length":
        logger.warning(
            "The stream ended at its limit, after %d tokens, so its text is cut off. Raise %s.",
            len(result.tokens),
            named("max_new_tokens"),
        )
    return result
