"""The route `/translate`, which mirrors `Predictor.translate` in JSON."""

import dataclasses

import pydantic_core
from fastapi import APIRouter, Response

from t5x_lite.server.bodies import OptionsBody, Timeout, options_in
from t5x_lite.server.service import Options, Service
from t5x_lite.text.calls import Call, Calls
from t5x_lite.text.results import Result


class TranslateBody(OptionsBody):
    inputs: str | list[str]
    timeout: Timeout = None


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    def make(calls: Calls, inputs: str | list[str], options: Options) -> Call:
        if "target_language" in options:
            # The server's --prefix names a task, which may be another language.
            own_prefix = service.predictor.calls.maker.default_prefix
            maker = dataclasses.replace(calls.maker, default_prefix=own_prefix)
            calls = dataclasses.replace(calls, maker=maker)
        return calls.translate(inputs, options)

    @router.post("/translate", responses={200: {"model": Result | list[Result]}})
    async def translate(body: TranslateBody) -> Response:
        """A result for a text of any length, or a list of them for a list."""
        count = 1 if isinstance(body.inputs, str) else len(body.inputs)
        with service.admit(count, body.timeout) as job:
            options = await service.build_options(job, options_in(body))
            found = await service.answer(job, make, body.inputs, options)
        return Response(
            pydantic_core.to_json(found, inf_nan_mode="null"), media_type="application/json"
        )

    return router
