"""Opens the port, and closes connections that stall, so that they cannot use up the open files."""

import asyncio
import contextlib
import os
import socket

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


def raise_open_file_limit() -> None:
    """Each connection is an open file, and the usual limit of 1,024 is below the queue's length."""
    with contextlib.suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def protocol_with_timeout(seconds: float) -> type[asyncio.Protocol]:
    """Returns uvicorn's HTTP protocol, with a limit on how long it waits for a client.

    A connection is closed if a request's headers are not complete `seconds` after it opened or was
    last answered, or if the client reads nothing of a waiting response for that long.
    """

    class Protocol(H11Protocol):
        _timer: asyncio.TimerHandle

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_timer()

        def on_response_complete(self) -> None:
            self._timer.cancel()
            self._start_timer()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def _start_timer(self) -> None:
            unsent = self.transport.get_write_buffer_size()
            self._timer = self.loop.call_later(seconds, self._close_if_stalled, unsent)

        def _close_if_stalled(self, unsent_before: int) -> None:
            unsent = self.transport.get_write_buffer_size()
            is_answering = self.cycle is not None and not self.cycle.response_complete
            is_stalled = unsent == unsent_before if unsent or unsent_before else not is_answering
            if is_stalled:
                self.transport.abort()
            else:
                self._start_timer()

    return Protocol
