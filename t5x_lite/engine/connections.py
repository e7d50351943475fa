"""How a caller hands in requests and reads their events: from a thread, or from an event loop."""

import asyncio
import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from t5x_lite.base.checks import check_float
from t5x_lite.base.errors import DeadlineError
from t5x_lite.engine.request import Event, Failed, Finished, Output, Request
from t5x_lite.engine.thread import EngineThread, Listener

Found = dict[Request, list[Output]]


class Deadline:
    def __init__(self, timeout: float | None = None) -> None:
        if timeout is not None:
            check_float("timeout", timeout, minimum=0, maximum=1e9)
        self._timeout = timeout
        self._end = math.inf if timeout is None else time.monotonic() + timeout

    def seconds_left(self) -> float:
        """Raises once there are none."""
        if (left := self._end - time.monotonic()) <= 0:
            raise DeadlineError(
                f"There was no result within the timeout of {self._timeout:g} s. Raise it, or ask "
                "for less. A first call also waits for compilation, unless warm_up came before."
            )
        return left


class _Connection:
    """Leaving the `with` block frees the slots: by an error, a cancel or a dropped iterator."""

    def __init__(self, engine: EngineThread, listener: Listener, deadline: Deadline | None) -> None:
        self._engine, self._listener, self._deadline = engine, listener, deadline or Deadline()
        self._ended: dict[Request, Finished | Failed] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._engine.cancel(self._listener)

    def submit(self, requests: Sequence[Request]) -> None:
        self._engine.submit(self._listener, requests)

    def _noted(self, event: Event) -> Event:
        if isinstance(event, Finished | Failed):
            self._ended[event.request] = event
        return event

    def take(self, request: Request) -> list[Output]:
        """The outputs of one that has ended; or its error is raised. Ask only once."""
        if isinstance(event := self._ended.pop(request), Failed):
            raise event.error
        return event.outputs


class Connection(_Connection):
    def __init__(self, engine: EngineThread, deadline: Deadline | None = None) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        super().__init__(engine, self._events.put, deadline)

    def next_event(self) -> Event:
        # Not every platform lets Ctrl-C interrupt a long wait. Only the main thread gets it, and
        # thousands of others that woke as often would take the engine's time.
        longest = 0.1 if threading.current_thread() is threading.main_thread() else 3600
        while True:
            with contextlib.suppress(queue.Empty):
                return self._noted(
                    self._events.get(timeout=min(self._deadline.seconds_left(), longest))
                )

    def outputs_of(self, request: Request) -> list[Output]:
        while request not in self._ended:
            self.next_event()
        return self.take(request)


class AsyncConnection(_Connection):
    def __init__(self, engine: EngineThread, deadline: Deadline | None = None) -> None:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def hand_over(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._events = events
        super().__init__(engine, hand_over, deadline)

    async def next_event(self) -> Event:
        while True:
            seconds = min(self._deadline.seconds_left(), 60)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return self._noted(await self._events.get())


def run(
    engine: EngineThread,
    requests: Sequence[Request],
    on_finished: Callable[[Request], object] = id,
    deadline: Deadline | None = None,
) -> Found:
    """Each request's outputs, in order. The first failure is raised."""
    with Connection(engine, deadline) as connection:
        connection.submit(requests)
        for _ in requests:
            if isinstance(event := connection.next_event(), Failed):
                raise event.error
            on_finished(event.request)
        return {request: connection.take(request) for request in requests}


async def arun(engine: EngineThread, requests: Sequence[Request], deadline: Deadline) -> Found:
    """As `run`."""
    with AsyncConnection(engine, deadline) as connection:
        connection.submit(requests)
        for _ in requests:
            if isinstance(event := await connection.next_event(), Failed):
                raise event.error
        return {request: connection.take(request) for request in requests}
