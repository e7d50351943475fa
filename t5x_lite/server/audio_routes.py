"""The routes of OpenAI's API for audio: transcriptions and translations."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response

from t5x_lite.base.errors import AudioError
from t5x_lite.engine.connections import Deadline
from t5x_lite.server import audio_replies
from t5x_lite.server.audio_replies import Json
from t5x_lite.server.audio_requests import FIELDS, AudioBody, form_schema, read_body
from t5x_lite.server.errors import Refusal
from t5x_lite.server.events import EventStream
from t5x_lite.server.gate import AUDIO_ROUTES
from t5x_lite.server.service import Service
from t5x_lite.speech.audio import Audio, Tape, at_most
from t5x_lite.speech.features import WINDOW
from t5x_lite.text.results import Result

# Many programs have OpenAI's own name for Whisper built in.
_OPENAI_MODEL = "whisper-1"


def _check_recording(audio: Audio, deadline: Deadline) -> None:
    """Decodes it all, so that one which is too long or damaged is refused before the model runs."""
    try:
        with Tape(audio) as tape:
            while len(tape.read(start := tape.decoded, start + WINDOW)):
                tape.forget_before(tape.decoded)
                deadline.seconds_left()
    except AudioError as error:
        raise Refusal(400, str(error), "file") from None


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix=AUDIO_ROUTES.rstrip("/"))
    token_bytes = service.predictor.vocabulary.token_bytes

    async def parts(body: AudioBody, task: str) -> AsyncGenerator[str | Result, None]:
        with service.admit(1, body.timeout, FIELDS) as job:
            given = body.options() | ({"target_language": "en"} if task == "translate" else {})
            service.check("The number of hints", len(given.get("hints", ())), "max_choices")
            options = await service.build_options(job, given)
            audio = at_most(Audio(body.file), service.options.max_audio_seconds)
            await asyncio.to_thread(_check_recording, audio, job.deadline)
            found = await asyncio.to_thread(service.transcribe, job, audio, body.prompts, options)
            async with contextlib.aclosing(found):
                async for part in found:
                    yield part

    async def events(body: AudioBody, task: str) -> AsyncGenerator[Json, None]:
        unsent = body.prompts or ""
        async with contextlib.aclosing(parts(body, task)) as found:
            async for part in found:
                if delta := unsent + (part if isinstance(part, str) else ""):
                    unsent = ""
                    yield {"type": "transcript.text.delta", "delta": delta}
                if isinstance(part, Result):
                    more = audio_replies.log_probs(body, part, token_bytes)
                    more |= audio_replies.outcome(part)
                    yield {"type": "transcript.text.done", "text": part.text, **more}

    async def respond(request: Request, task: str) -> Response:
        body = await read_body(request, service.options)
        service.check_model(None if body.model == _OPENAI_MODEL else body.model)
        if body.stream:
            return EventStream(events(body, task))
        (result,) = [part async for part in parts(body, task) if isinstance(part, Result)]
        return await asyncio.to_thread(audio_replies.response, body, result, token_bytes, task=task)

    @router.post("/transcriptions", openapi_extra=form_schema())
    async def transcriptions(request: Request) -> Response:
        """The speech in a file, in its own language."""
        return await respond(request, "transcribe")

    @router.post("/translations", openapi_extra=form_schema())
    async def translations(request: Request) -> Response:
        """The speech in a file, in English."""
        return await respond(request, "translate")

    return router
