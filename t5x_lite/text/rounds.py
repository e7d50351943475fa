"""Runs jobs whose next requests depend on the outputs of their last ones.

A job is a generator. It yields a list of requests, is sent their outputs, and in the end returns
its result. Anything else that it yields is a part of its result, which the caller gets at once.
A job knows nothing of threads, so one job serves blocking and asyncio callers alike.
"""

import asyncio
import dataclasses
import itertools
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from t5x_lite.engine.connections import AsyncConnection, Connection, Deadline, Found
from t5x_lite.engine.request import Event, NewTokens, Request
from t5x_lite.engine.thread import EngineThread

T = TypeVar("T")
Job = Generator[Any, Found, T]


class Part(NamedTuple):
    """Something other than requests that the job with this number yielded."""

    job: int
    value: Any

    def result(self) -> Any:
        return self.value


class Done(NamedTuple):
    """The end of the job with this number."""

    job: int
    value: Any = None
    error: Exception | None = None

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


@dataclasses.dataclass(frozen=True)
class Pace:
    """How jobs share the engine.

    Attributes:
        width: The most jobs under way at once. The others are not started, and cost nothing.
        in_step: Each round waits for those of all the other jobs. Their next requests then come
            together and share a batch, which pays where encoding takes longer than decoding.
    """

    width: int = 2**31
    in_step: bool = False


class Many(NamedTuple):
    """A job for each input of a call, and the function from all their results to its answer."""

    jobs: Iterable[Job[Any]]
    pace: Pace
    answer: Callable[[list[Any]], Any] = list


class Streamed(list[Request]):
    """A round of streaming requests. What `on_tokens` returns for new tokens becomes a `Part`."""

    def __init__(self, requests: Iterable[Request], on_tokens: Callable[[NewTokens], Any]) -> None:
        super().__init__(requests)
        self.on_tokens = on_tokens


class _Driver:
    """Advances the jobs. Its caller waits for the events, and passes them to `note`."""

    def __init__(
        self, connection: Connection | AsyncConnection, jobs: Iterable[Job[Any]], pace: Pace
    ) -> None:
        self._connection, self._unstarted, self._pace = connection, iter(jobs), pace
        self._numbers, self._exhausted = itertools.count(), False
        self._open: dict[int, Job[Any]] = {}
        self._rounds: dict[int, Any] = {}
        self._owners: dict[Request, int] = {}
        self._awaited: dict[int, int] = {}
        self._ready: list[int] = []
        self._parts: list[Part | Done] = []

    @property
    def is_finished(self) -> bool:
        return self._exhausted and not self._open

    @property
    def must_wait(self) -> bool:
        return bool(self._owners) and not self._parts and (self._pace.in_step or not self._ready)

    def note(self, event: Event) -> None:
        number = self._owners[event.request]
        if isinstance(event, NewTokens):
            self._parts.append(Part(number, self._rounds[number].on_tokens(event)))
            return
        del self._owners[event.request]
        self._awaited[number] -= 1
        if not self._awaited[number]:
            self._ready.append(number)

    def advance(self) -> list[Part | Done]:
        """Steps the jobs that are ready, starts new ones, and submits their requests together."""
        updates, self._parts = self._parts, []
        fresh: list[Request] = []
        ready, self._ready = self._ready, []
        for number in ready:
            fresh += self._step(number, updates)
        # Starting many at once lets the engine sort them by length.
        if self._pace.in_step or 2 * len(self._open) <= self._pace.width:
            for _ in range(self._pace.width - len(self._open)):
                if (number := self._start(updates)) < 0:
                    break
                fresh += self._step(number, updates)
        if fresh:
            self._connection.submit(fresh)
        return updates

    def _start(self, updates: list[Part | Done]) -> int:
        """Opens the next job and returns its number, or -1 if there is none."""
        number = next(self._numbers)
        try:
            if not self._exhausted and (job := next(self._unstarted, None)) is not None:
                self._open[number] = job
                return number
        except Exception as error:
            updates.append(Done(number, error=error))
        self._exhausted = True
        return -1

    def _step(self, number: int, updates: list[Part | Done]) -> list[Request]:
        job, last = self._open[number], self._rounds.pop(number, None)
        self._awaited.pop(number, None)
        try:
            found = None if last is None else {each: self._connection.take(each) for each in last}
            yielded = job.send(found)  # type: ignore[arg-type]
            while not isinstance(yielded, list):
                updates.append(Part(number, yielded))
                yielded = job.send({})
        except Exception as error:
            self._open.pop(number).close()
            ended = isinstance(error, StopIteration)
            updates.append(Done(number, error.value) if ended else Done(number, error=error))  # type: ignore[attr-defined]
            return []
        self._rounds[number], self._awaited[number] = yielded, len(yielded)
        self._owners |= dict.fromkeys(yielded, number)
        if not yielded:  # A long job pauses in this way, so that timeouts are seen.
            self._ready.append(number)
        return yielded


def run(
    engine: EngineThread, jobs: Iterable[Job[Any]], pace: Pace, deadline: Deadline | None = None
) -> Generator[Part | Done, None, None]:
    """Yields the jobs' parts and ends as they come. Closing it cancels their requests."""
    deadline = deadline or Deadline()
    with Connection(engine, deadline) as connection:
        driver = _Driver(connection, jobs, pace)
        while not driver.is_finished:
            while driver.must_wait:
                driver.note(connection.next_event())
            deadline.seconds_left()
            yield from driver.advance()


async def arun(
    engine: EngineThread, jobs: Iterable[Job[Any]], pace: Pace, deadline: Deadline | None = None
) -> AsyncGenerator[Part | Done, None]:
    """Does what `run` does, with the jobs' own work on another thread."""
    deadline = deadline or Deadline()
    with AsyncConnection(engine, deadline) as connection:
        driver = _Driver(connection, jobs, pace)
        while not driver.is_finished:
            while driver.must_wait:
                driver.note(await connection.next_event())
            deadline.seconds_left()
            for update in await asyncio.to_thread(driver.advance):
                yield update


def in_order(updates: Iterable[Part | Done]) -> Iterator[Any]:
    """Yields each job's result in turn. An error is raised after the results before it."""
    ended: dict[int, Done] = {}
    wanted = 0
    for update in updates:
        if isinstance(update, Done):
            ended[update.job] = update
        while wanted in ended:
            yield ended.pop(wanted).result()
            wanted += 1


def together(jobs: Sequence[Job[T]]) -> Job[list[T]]:
    """Joins jobs that yield only requests into one, whose every round holds a round of each."""
    results: dict[int, T] = {}
    found: Any = None
    while True:
        requests: list[Request] = []
        for number, job in enumerate(jobs):
            if number not in results:
                try:
                    requests += job.send(found)
                except StopIteration as end:
                    results[number] = end.value
        if len(results) == len(jobs):
            return [results[number] for number in range(len(jobs))]
        found = yield requests


def in_groups(jobs: Iterable[Job[T]], size: int = 1024) -> Job[list[T]]:
    """Runs `size` of the jobs together at a time, which bounds the memory that they hold."""
    results: list[T] = []
    left = iter(jobs)
    while group := list(itertools.islice(left, size)):
        results += yield from together(group)
    return results
