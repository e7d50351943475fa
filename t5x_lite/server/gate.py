"""Checks each request's key and size, and cancels its work if the client disconnects."""

import asyncio
import ipaddress
import secrets
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from t5x_lite.base.options import flag
from t5x_lite.server.errors import Refusal, naming_fields, response_to
from t5x_lite.server.options import ServerOptions

CLIENT_LEFT = 499
BODY_SECONDS = 30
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
            if (body := await self._body(scope, receive)) is not None:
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

    async def _body(self, scope: Scope, receive: Receive) -> bytes | None:
        """Reads the whole body. Returns None if the client has disconnected."""
        body, limit = bytearray(), self._options.max_body_bytes
        declared = int(Headers(scope=scope).get("content-length", 0))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while max(declared, len(body)) <= limit:
                    if (message := await receive())["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= limit:
                        return bytes(body)
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
        raise Refusal(
            413, f"The body is over {limit:,} bytes ({flag('max_body_bytes')}). Split it."
        )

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
