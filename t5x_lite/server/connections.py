"""Opens the port, and closes connections that stall, so that they cannot use up the open files."""

import asyncio
import collections
import contextlib
import os
import socket
import sys

from uvicorn.protocols.http.h11_impl import H11Protocol

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import flag

BACKLOG = 2048
_OPEN_FILES = 65536


def listen(host: str, port: int) -> socket.socket:
    """Binds and listens in one go, as a second server could bind a port that is only bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    # This allows a restart at once. On Windows, it would let another process take the port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind((host, port))
        listener.listen(BACKLOG)
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another "
            f"{flag('port')} or {flag('host')}."
        ) from error
    return listener


def raise_open_file_limit() -> int:
    """Raises the limit as far as it may, and returns it. The usual 1,024 is less than the queue."""
    if sys.platform == "win32":
        return _OPEN_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError):  # macOS has a further limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return _OPEN_FILES if soft == resource.RLIM_INFINITY else soft


def http_protocol(*, idle_seconds: float, open_files: int) -> type[asyncio.Protocol]:
    """Returns uvicorn's HTTP protocol, with limits on how long it waits for a client.

    A connection is closed if a request's headers are not complete `idle_seconds` after it opened or
    was last answered, or if the client reads nothing of a response for that long. When files run
    short, each new connection takes the place of the one that has been idle longest.
    """
    longest_idle_first: collections.OrderedDict[Protocol, None] = collections.OrderedDict()

    class Protocol(H11Protocol):
        _timer: asyncio.TimerHandle

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            while longest_idle_first and len(self.connections) > open_files * 3 // 4:
                other, _ = longest_idle_first.popitem(last=False)
                if not (other._is_answering() or other.transport.get_write_buffer_size()):
                    other.transport.abort()
                    break
            self._await_request()

        def on_response_complete(self) -> None:
            self._timer.cancel()
            self._await_request()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            longest_idle_first.pop(self, None)
            super().connection_lost(exc)

        def _is_answering(self) -> bool:
            return self.cycle is not None and not self.cycle.response_complete

        def _await_request(self) -> None:
            longest_idle_first[self] = None
            longest_idle_first.move_to_end(self)
            self._start_timer()

        def _start_timer(self) -> None:
            unsent = self.transport.get_write_buffer_size()
            self._timer = self.loop.call_later(idle_seconds, self._close_if_stalled, unsent)

        def _close_if_stalled(self, unsent_before: int) -> None:
            unsent = self.transport.get_write_buffer_size()
            is_writing = unsent or unsent_before
            is_stalled = unsent == unsent_before if is_writing else not self._is_answering()
            if is_stalled:
                self.transport.abort()
            else:
                self._start_timer()

    return Protocol
