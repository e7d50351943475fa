"""Runs the engine on a thread of its own, which any number of threads and event loops may use.

Only queues cross between threads. A caller holds no lock, so Ctrl-C can land at any of its lines.
"""

import atexit
import dataclasses
import queue
import threading
import weakref
from collections.abc import Callable, Sequence

from t5x_lite.base.errors import ClosedError
from t5x_lite.base.process import refuse_forked_child
from t5x_lite.engine.core import Engine
from t5x_lite.engine.request import Event, Failed, NewTokens, Request
from t5x_lite.engine.scheduler import Load

Listener = Callable[[Event], None]
# A caller's new requests, or None to cancel all that it has. A bare None stops the thread.
Message = tuple[Listener, Sequence[Request] | None] | None

_COMPILATION_POLL_SECONDS = 0.02
CLOSED = "The predictor has been closed. Load another."


@dataclasses.dataclass
class _Shared:
    inbox: queue.SimpleQueue[Message] = dataclasses.field(default_factory=queue.SimpleQueue)
    load: Load = dataclasses.field(default_factory=Load)
    is_closed: bool = False

    def close(self) -> None:
        self.is_closed = True
        self.inbox.put(None)


# A thread stays here to its very end, as it frees the engine's arrays after `_serve` returns.
_running: weakref.WeakKeyDictionary[threading.Thread, _Shared] = weakref.WeakKeyDictionary()


class EngineThread:
    """The thread does not refer to this object, and ends when it is dropped."""

    def __init__(self, engine: Engine) -> None:
        self._shared = shared = _Shared()
        self._thread = threading.Thread(
            None, _serve, "t5x_lite engine", (engine, shared), daemon=True
        )
        weakref.finalize(self, shared.close)
        _running[self._thread] = shared
        self._thread.start()

    @property
    def load(self) -> Load:
        return self._shared.load

    def submit(self, listener: Listener, requests: Sequence[Request]) -> None:
        """`listener` is called with their events, on the engine's thread."""
        refuse_forked_child()
        self._shared.inbox.put((listener, requests))
        if self._shared.is_closed:  # Asked afterwards, so that no message is left unread.
            raise ClosedError(CLOSED)

    def cancel(self, listener: Listener) -> None:
        self._shared.inbox.put((listener, None))

    def close(self) -> None:
        """The requests that are under way fail."""
        self._shared.close()
        self._thread.join()


def _serve(engine: Engine, shared: _Shared) -> None:
    listeners: dict[Request, Listener] = {}
    patience = 0.0
    while _read(shared, engine, listeners, patience):
        patience = 0.0 if _step(engine, listeners) else _COMPILATION_POLL_SECONDS
    for request, listener in listeners.items():
        listener(Failed(request, ClosedError(CLOSED)))
    shared.load = Load()


def _read(
    shared: _Shared, engine: Engine, listeners: dict[Request, Listener], patience: float
) -> bool:
    """Takes in what has come, waiting if there is nothing to do. False means stop."""
    while True:
        shared.load = engine.scheduler.load
        try:
            message = shared.inbox.get(timeout=None if engine.scheduler.idle else patience)
        except queue.Empty:
            return True
        if message is None:
            return False
        (listener, requests), patience = message, 0
        if requests is not None:
            listeners.update(dict.fromkeys(requests, listener))
            engine.scheduler.add(listener, requests)
        else:
            for request in engine.scheduler.cancel(listener):
                del listeners[request]


def _step(engine: Engine, listeners: dict[Request, Listener]) -> bool:
    """False if nothing could be done yet."""
    try:
        events = engine.step()
    except Exception as error:  # A fault in the scheduler must not leave the callers waiting.
        events = [Failed(request, error) for request in listeners]
        engine.scheduler.clear()
    for event in events or ():
        take = listeners.__getitem__ if isinstance(event, NewTokens) else listeners.pop
        take(event.request)(event)
    return events is not None


@atexit.register
def _stop_all() -> None:
    """A thread that is inside XLA when the interpreter goes would abort the process."""
    for thread, shared in list(_running.items()):
        shared.close()
        thread.join()
