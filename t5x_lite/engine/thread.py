"""Runs the engine on a thread of its own, which any number of other threads may use.

Only queues cross between threads. A caller holds no lock, so Ctrl-C can land at any of its lines.
"""

import atexit
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

from t5x_lite.engine.core import Engine
from t5x_lite.engine.request import Event, Failed, Finished, Output, Request, Tokens

Listener = Callable[[Event], None]
# A caller's new requests, or None to cancel all that it has. A bare None stops the thread.
Inbox = queue.SimpleQueue[tuple[Listener, Sequence[Request] | None] | None]

_running: dict[threading.Thread, Inbox] = {}


class EngineThread:
    """The thread does not refer to this object, and ends when it is dropped."""

    def __init__(self, engine: Engine) -> None:
        self.inbox: Inbox = queue.SimpleQueue()
        thread = threading.Thread(
            None, _serve, "t5x_lite engine", (engine, self.inbox), daemon=True
        )
        weakref.finalize(self, self.inbox.put, None)
        _running[thread] = self.inbox
        thread.start()

    @contextlib.contextmanager
    def connect(self) -> Iterator["Connection"]:
        """Frees the slots however the block ends: by an error, Ctrl-C or a dropped iterator."""
        connection = Connection(self.inbox)
        try:
            yield connection
        finally:
            self.inbox.put((connection.listener, None))

    def run(
        self, requests: Sequence[Request], on_finished: Callable[[Request], object] = id
    ) -> dict[Request, list[Output]]:
        """Each request's outputs, in order. The first failure is raised."""
        with self.connect() as connection:
            connection.submit(requests)
            for _ in requests:
                if isinstance(event := connection.next_event(), Failed):
                    raise event.error
                on_finished(event.request)
            return {request: connection.outputs_of(request) for request in requests}


class Connection:
    """One caller's requests, and the events about them."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._ended: dict[Request, Finished | Failed] = {}
        self.listener: Listener = self._events.put

    def submit(self, requests: Sequence[Request]) -> None:
        self._inbox.put((self.listener, requests))

    def next_event(self) -> Event:
        while True:
            # Not every platform lets Ctrl-C interrupt a wait that has no end.
            with contextlib.suppress(queue.Empty):
                event = self._events.get(timeout=0.1)
                if not isinstance(event, Tokens):
                    self._ended[event.request] = event
                return event

    def outputs_of(self, request: Request) -> list[Output]:
        """Waits for them, and raises the request's error if it failed. Ask only once."""
        while request not in self._ended:
            self.next_event()
        if isinstance(event := self._ended.pop(request), Failed):
            raise event.error
        return event.outputs


def _serve(engine: Engine, inbox: Inbox) -> None:
    listeners: dict[Request, Listener] = {}
    while _read(inbox, engine, listeners):
        _step(engine, listeners)
    del _running[threading.current_thread()]


def _read(inbox: Inbox, engine: Engine, listeners: dict[Request, Listener]) -> bool:
    """Takes in what has come, waiting if there is nothing to do. False means stop."""
    while engine.scheduler.idle or not inbox.empty():
        if (message := inbox.get()) is None:
            return False
        listener, requests = message
        if requests is not None:
            listeners.update(dict.fromkeys(requests, listener))
            engine.scheduler.add(listener, requests)
        elif cancelled := {r for r, owner in listeners.items() if owner is listener}:
            engine.scheduler.cancel(listener, cancelled)
            for request in cancelled:
                del listeners[request]
    return True


def _step(engine: Engine, listeners: dict[Request, Listener]) -> None:
    try:
        events = engine.step()
    except Exception as error:  # A fault in the scheduler must not leave the callers waiting.
        events = [Failed(request, error) for request in listeners]
        engine.scheduler.clear()
    for event in events:
        take = listeners.__getitem__ if isinstance(event, Tokens) else listeners.pop
        take(event.request)(event)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside XLA when the interpreter goes would abort the process."""
    for thread, inbox in list(_running.items()):
        inbox.put(None)
        thread.join()
