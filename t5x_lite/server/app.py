"""Builds the application from its routes, and serves it until a signal comes."""

import contextlib
import logging
import math
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import prometheus_client
import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from t5x_lite import __version__
from t5x_lite.base.errors import Error, InputError
from t5x_lite.base.extras import require
from t5x_lite.base.options import flag
from t5x_lite.readers import read_text
from t5x_lite.server import audio_routes, connections, openai_routes, own_routes, translate_route
from t5x_lite.server.errors import Refusal, response_to
from t5x_lite.server.gate import AUDIO_ROUTES, Gate, is_local
from t5x_lite.server.options import ServerOptions
from t5x_lite.server.service import Service
from t5x_lite.text.predictor import Predictor
from t5x_lite.text.speech.calls import SpeechCalls

logger = logging.getLogger(__name__)

_ONLY_AUDIO = f"reads audio, not text. Send a file to {AUDIO_ROUTES}transcriptions."
_ONLY_TEXT = "reads text, not audio. To transcribe, serve a Whisper, such as openai/whisper-base."


def make_app(service: Service, key: str | None) -> FastAPI:
    async def check_route(request: Request) -> None:
        """Refuses a route that is for the other kind of model."""
        reads_audio = _reads_audio(service.predictor)
        if request.method == "POST" and request.url.path.startswith(AUDIO_ROUTES) != reads_audio:
            raise Refusal(400, f"{service.name} {_ONLY_AUDIO if reads_audio else _ONLY_TEXT}")

    app = FastAPI(
        title="t5x-lite", version=__version__, redoc_url=None, dependencies=[Depends(check_route)]
    )
    app.include_router(own_routes.routes(service))
    app.include_router(translate_route.routes(service))
    app.include_router(openai_routes.routes(service))
    app.include_router(audio_routes.routes(service))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ready"}

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        return response_to(error)

    for kind in (HTTPException, RequestValidationError, Error):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Gate, options=service.options, key=key, on_end=service.metrics.count_request)
    return app


def serve(load: Callable[[], Predictor], model: str, options: ServerOptions) -> None:
    """Serves until SIGTERM or Ctrl-C. The port is taken first, so that a clash shows at once."""
    key = _key(options)
    protocol = connections.http_protocol(
        idle_seconds=options.max_idle_seconds, open_files=connections.raise_open_file_limit()
    )
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(connections.listen(options.host, options.port))
        predictor = stack.enter_context(load())
        # Clients see the model's name, so a folder's path is left out of it.
        name = Path(model).resolve().name if Path(model).is_dir() else model
        service = Service(predictor, name, options)
        stack.callback(service.grammars.close)
        service.grammars.open()
        _warm_up(predictor, options)
        config = uvicorn.Config(
            make_app(service, key),
            http=protocol,
            backlog=connections.BACKLOG,
            log_level="warning",
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=math.ceil(options.max_seconds),  # A client may never read.
        )
        server = uvicorn.Server(config)
        # uvicorn finishes its requests, then raises the signal again. That must not kill us.
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        host = f"[{options.host}]" if ":" in options.host else options.host
        logger.info("Ready at http://%s:%d", host, listener.getsockname()[1])
        server.run([listener])


def _key(options: ServerOptions) -> str | None:
    """Returns the API key. There may be none only on loopback, or if the flags say so."""
    if options.api_key_file is None:
        if not (is_local(options.host) or options.no_api_key):
            raise InputError(
                f"Other machines could reach {options.host}. Pass {flag('api_key_file')}, or "
                f"{flag('no_api_key')} if anyone who can reach it may use it."
            )
        return None
    if options.no_api_key:
        raise InputError(f"Pass {flag('api_key_file')} or {flag('no_api_key')}, not both.")
    key = read_text(options.api_key_file).strip()
    if len(key.split()) != 1 or not key.isascii():
        raise InputError(f"{options.api_key_file} must hold only the key, as one ASCII word.")
    return key


def _reads_audio(predictor: Predictor) -> bool:
    return isinstance(predictor.calls, SpeechCalls)


def _warm_up(predictor: Predictor, options: ServerOptions) -> None:
    logger.info("Compiling.")
    if _reads_audio(predictor):
        if options.prefix:
            raise InputError(f"{flag('prefix')} is only for a model that reads text. Leave it out.")
        for package in ("av", "pysubs2"):  # Otherwise each request would find one missing.
            require(package)
        predictor.warm_up(prompt_tokens=0, align=True)
        return
    # Where a model needs a language, any of them compiles the same programs.
    codes = predictor.vocabulary.source.languages
    wanted = {"source_language": codes.source_place, "target_language": codes.codes}
    languages: dict[str, Any] = {name: next(iter(codes.codes)) for name in wanted if wanted[name]}
    for search in ({}, {"num_beams": 1}, {"num_beams": options.warm_up_beams}):
        predictor.warm_up(input_tokens=32, max_new_tokens=16, **search, **languages)
