"""Reads the engine's events as results in order, or as the pieces of one."""

import collections
import dataclasses
import itertools
from collections.abc import AsyncGenerator, Iterator

from t5x_lite.engine.connections import AsyncConnection, Connection, Deadline
from t5x_lite.engine.request import Event, Failed, Output, Tokens
from t5x_lite.engine.thread import EngineThread
from t5x_lite.text.results import Result
from t5x_lite.text.sentences import Document
from t5x_lite.text.tasks import Task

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


class _Stream:
    """One task's text, event by event."""

    def __init__(self, task: Task) -> None:
        self.request = dataclasses.replace(task.requests[0], streaming=True)
        self.outputs: list[Output] | None = None
        self._detokeniser, self._sent = task.detokeniser(), 0

    def text_of(self, event: Event) -> str:
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Tokens):
            self._sent += len(event.tokens)
            return "".join(self._detokeniser.add(event.tokens, final=False))
        self.outputs = event.outputs
        return "".join(self._detokeniser.add(event.outputs[0].tokens[self._sent :], final=True))


def pieces(engine: EngineThread, document: Document, deadline: Deadline) -> Iterator[str]:
    with Connection(engine, deadline) as connection:
        for gap, task in zip(document.gaps, document.tasks, strict=False):
            connection.submit([(stream := _Stream(task)).request])
            yield from filter(None, [gap])
            while stream.outputs is None:
                yield from filter(None, [stream.text_of(connection.next_event())])
    yield from filter(None, document.gaps[-1:])


async def pieces_and_result(
    engine: EngineThread, document: Document, deadline: Deadline
) -> AsyncGenerator[str | Result, None]:
    """As `pieces`, and then the whole `Result`."""
    found = {}
    with AsyncConnection(engine, deadline) as connection:
        for gap, task in zip(document.gaps, document.tasks, strict=False):
            connection.submit([(stream := _Stream(task)).request])
            if gap:
                yield gap
            while stream.outputs is None:
                if piece := stream.text_of(await connection.next_event()):
                    yield piece
            found[task.requests[0]] = stream.outputs
    if document.gaps[-1]:
        yield document.gaps[-1]
    yield document.result(found)
