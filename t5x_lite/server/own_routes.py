"""The routes `/generate`, `/score` and `/rank`, which mirror `Predictor`'s methods in JSON."""

import functools
from collections.abc import AsyncGenerator
from typing import Any

import pydantic_core
from fastapi import APIRouter, Response

from t5x_lite.base.errors import InputError
from t5x_lite.server.bodies import (
    Body,
    OptionsBody,
    TextForEach,
    TextOrIds,
    Texts,
    Timeout,
    options_in,
)
from t5x_lite.server.events import EventStream
from t5x_lite.server.service import Service
from t5x_lite.text.arguments import items_of
from t5x_lite.text.calls import Calls
from t5x_lite.text.results import Ranked, Result

MAX_PAIRS = 100_000


class GenerateBody(OptionsBody):
    inputs: Texts
    prompts: TextOrIds | list[TextOrIds | None] | None = None
    stream: bool = False
    timeout: Timeout = None


class _ScoringBody(Body):
    inputs: Texts
    prefix: TextForEach = None
    truncate: bool = False
    source_language: TextForEach = None
    target_language: TextForEach = None
    timeout: Timeout = None


class ScoreBody(_ScoringBody):
    targets: Texts
    per_token: bool = False


class RankBody(_ScoringBody):
    choices: list[str]
    top_k: int | None = None


def _plain(value: Any) -> Any:
    """Converts a result to JSON's types. A dead end's score, minus infinity, becomes null."""
    return pydantic_core.from_json(pydantic_core.to_json(value, inf_nan_mode="null"))


def _named(ranking: Any) -> Any:
    return ranking._asdict() if isinstance(ranking, Ranked) else [_named(each) for each in ranking]


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def pieces(body: GenerateBody) -> AsyncGenerator[dict[str, Any], None]:
        with service.admit(1, body.timeout) as job:
            options = await service.build_options(job, options_in(body))
            async for part in service.stream(job, body.inputs, body.prompts, options):
                yield {"piece": part} if isinstance(part, str) else {"result": _plain(part)}

    @router.post("/generate", responses={200: {"model": Result | list[Result]}})
    async def generate(body: GenerateBody) -> Response:
        """A result, or a list of them. A stream has events with a `piece`, then the `result`."""
        if body.stream:
            return EventStream(pieces(body))
        given = options_in(body)
        samples = given.get("num_return_sequences", 1) if given.get("temperature") else 1
        count = len(items_of("inputs", body.inputs)) * max(samples, 1)
        with service.admit(count, body.timeout) as job:
            options = await service.build_options(job, given)
            found = await service.answer(job, Calls.generate, body.inputs, body.prompts, options)
        return Response(
            pydantic_core.to_json(found, inf_nan_mode="null"), media_type="application/json"
        )

    @router.post("/score")
    async def score(body: ScoreBody) -> Any:
        """The log-probability of each target."""
        count = max(len(items_of("inputs", body.inputs)), len(items_of("targets", body.targets)))
        make = functools.partial(Calls.score, per_token=body.per_token)
        with service.admit(count, body.timeout) as job:
            return await service.answer(job, make, body.inputs, body.targets, options_in(body))

    @router.post("/rank")
    async def rank(body: RankBody) -> Any:
        """The choices with their probabilities, best first."""
        service.check("The length of choices", len(body.choices), "max_choices")
        count = len(items_of("inputs", body.inputs))
        if count * len(body.choices) > MAX_PAIRS:
            raise InputError(
                f"The inputs times the choices are over {MAX_PAIRS:,}. Split the request."
            )
        options = options_in(body)
        arguments = body.inputs, body.choices, options.pop("top_k", None), options
        with service.admit(count, body.timeout) as job:
            return _named(await service.answer(job, Calls.rank, *arguments))

    return router
