"""Checks each request's key and size, and cancels its work if the client disconnects."""

import asyncio
import contextlib
import ipaddress
import re
import secrets
from collections.abc import Callable, Iterator

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from t5x_lite.base.options import flag
from t5x_lite.server.errors import Refusal, naming_fields, response_to
from t5x_lite.server.options import ServerOptions

CLIENT_LEFT = 499
AUDIO_ROUTES = "/v1/audio/"
BODY_SECONDS, AUDIO_SECONDS = 30, 300
_NEED_NO_KEY = ("/health", "/docs", "/openapi.json")


def is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Gate:
    """The ASGI middleware in front of every route. It calls `on_end` with each final status."""

    def __init__(
        self, app: ASGIApp, options: ServerOptions, key: str | None, on_end: Callable[[int], None]
    ) -> None:
        self._app, self._options, self._key, self._on_end = app, options, key, on_end
        self._recordings = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        status = None

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_caller(scope)
            has_audio = scope["path"].startswith(AUDIO_ROUTES)
            with self._place_for_recording() if has_audio else contextlib.nullcontext():
                if (body := await self._body(scope, receive, has_audio=has_audio)) is not None:
                    with naming_fields():
                        await self._until_disconnected(scope, body, receive, noting_status)
        except Exception as error:
            response = response_to(error)
            if status is None:
                await response(scope, receive, noting_status)
        finally:
            self._on_end(status or CLIENT_LEFT)

    def _check_caller(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._key is not None and scope["path"] not in _NEED_NO_KEY:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.encode("latin-1"), self._key.encode())
            if not (matches and scheme.lower() == "bearer"):
                raise Refusal(401, "Send the server's key, as Authorization: Bearer KEY.")
        # By DNS rebinding, a web page can reach a local server under the page's own host name.
        is_open = self._key is not None or self._options.no_api_key
        if not (is_open or is_local(Request(scope).url.hostname or "")):
            raise Refusal(403, f"Call it as localhost, or start it with {flag('api_key_file')}.")
        # A browser lets any page send a form to any server, and says which page it was.
        if not is_open and scope["path"].startswith(AUDIO_ROUTES) and "origin" in headers:
            page = re.fullmatch(r"\w+://\[?(.*?)\]?(?::\d+)?", headers["origin"])
            if not (page and is_local(page[1])):
                raise Refusal(403, f"Another site's page may call it with {flag('api_key_file')}.")

    @contextlib.contextmanager
    def _place_for_recording(self) -> Iterator[None]:
        """Counts a recording from the start of its upload, as it is in memory from then on."""
        if self._recordings >= self._options.max_recordings:
            raise Refusal(429, f"The queue is full ({flag('max_recordings')}). Try again shortly.")
        self._recordings += 1
        try:
            yield
        finally:
            self._recordings -= 1

    async def _body(self, scope: Scope, receive: Receive, *, has_audio: bool) -> bytes | None:
        """Reads the whole body. Returns None if the client has disconnected."""
        name = "max_audio_bytes" if has_audio else "max_body_bytes"
        seconds = AUDIO_SECONDS if has_audio else BODY_SECONDS
        body, limit = bytearray(), getattr(self._options, name)
        declared = int(Headers(scope=scope).get("content-length", 0))
        try:
            async with asyncio.timeout(seconds):
                while max(declared, len(body)) <= limit:
                    if (message := await receive())["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= limit:
                        return bytes(body)
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {seconds} s.") from None
        raise Refusal(413, f"The body is over {limit:,} bytes ({flag(name)}). Split it.")

    async def _until_disconnected(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        """Runs the route, and cancels it if the client disconnects, which frees its slots."""
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, unread.get, send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            route.cancel()
            leaving.cancel()
            await asyncio.wait([route])
        if not route.cancelled():
            route.result()
