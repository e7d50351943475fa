"""Streams a response as server-sent events."""

import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from t5x_lite.server.errors import as_refusal, body_of


class EventStream(Response):
    """A response that sends each dict as an event, and then `[DONE]`.

    The headers wait for the first event, so that a refused request still gets its error status.
    """

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[dict[str, Any], None]) -> None:
        self._events, self.background = events, None
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: str, *, more: bool = True) -> None:
            body = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async with contextlib.aclosing(self._events):
            first = await anext(self._events)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await write(json.dumps(first))
            try:
                async for event in self._events:
                    await write(json.dumps(event))
            except Exception as error:
                await write(json.dumps(body_of(as_refusal(error))))
        await write("[DONE]", more=False)
