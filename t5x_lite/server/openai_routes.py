"""The routes of OpenAI's API for text: completions, chat completions and models."""

import statistics
import time
from collections.abc import AsyncGenerator, Sequence

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from t5x_lite.base.options import named
from t5x_lite.server.events import EventStream
from t5x_lite.server.openai_log_probs import TokenTable
from t5x_lite.server.openai_replies import Json, Reply
from t5x_lite.server.openai_requests import ChatBody, CompletionBody, Query
from t5x_lite.server.service import Job, Service
from t5x_lite.text.calls import Calls
from t5x_lite.text.results import Result


class Completion:
    """Answers one request for a completion or a chat completion."""

    def __init__(
        self, service: Service, tokens: TokenTable, body: CompletionBody | ChatBody
    ) -> None:
        service.check_model(body.model)
        self._service, self._body, self._query = service, body, body.query()
        self._count = len(self._query.inputs) * max(
            self._query.num_choices, self._query.options["num_return_sequences"], 1
        )
        self._new_tokens = 0
        self._reply = Reply(
            query=self._query,
            model=service.name,
            tokens=tokens,
            is_chat=isinstance(body, ChatBody),
            is_stream=body.stream,
            obfuscates=body.stream_options.include_obfuscation,
        )

    async def respond(self) -> Response:
        if self._body.stream:
            return EventStream(self._chunks())
        with self._service.admit(self._count, self._body.timeout, self._query.fields) as job:
            results = await self._generate(job)
        choices = [
            self._reply.choice(index, self._echo(index) + self._reply.text_of(result), result)
            for index, result in enumerate(results)
        ]
        return JSONResponse(self._reply.envelope(choices, self._usage(job)))

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        service, query, reply = self._service, self._query, self._reply
        results, stops, sent = [], reply.stop_filter(), 0
        with service.admit(self._count, self._body.timeout, query.fields) as job:
            if self._count > 1:  # Several sequences are sent whole, once all are done.
                results = await self._generate(job)
            else:
                options = await self._options(job)
                async for part in service.stream(job, query.inputs[0], query.prompt, options):
                    if isinstance(part, Result):
                        results, self._new_tokens = [part], len(part.tokens)
                    elif piece := stops.add(part, final=False):
                        text, sent = ("" if sent else self._echo(0)) + piece, sent + len(piece)
                        yield reply.envelope([reply.choice(0, text)])
        for index, result in enumerate(results):
            rest = ("" if sent else self._echo(index)) + reply.text_of(result)[sent:]
            # In two chunks, as some clients count the log-probabilities of a first chunk twice.
            yield reply.envelope([reply.choice(index, rest)])
            yield reply.envelope([reply.choice(index, "", result)])
        if self._body.stream_options.include_usage:
            yield reply.envelope([], self._usage(job))

    async def _options(self, job: Job) -> Json:
        service, query = self._service, self._query
        service.check(named("num_return_sequences"), query.num_choices, "max_beams")
        options = await service.build_options(job, query.options)
        # A prediction only saves time, so it is dropped under beam search, which takes no draft.
        beams = service.predictor.calls.defaults.fill_in(options).get("num_beams", 1)
        return {"draft": query.prediction} | options if query.prediction and beams == 1 else options

    async def _generate(self, job: Job) -> list[Result]:
        """Returns the result for each choice, input by input."""
        query, options = self._query, await self._options(job)
        found = await self._service.answer(job, Calls.generate, query.inputs, query.prompt, options)
        choices = [_choices(result.hypotheses, query) for result in found]
        counted = (max(r.hypotheses, c, key=len) for r, c in zip(found, choices, strict=True))
        self._new_tokens = sum(len(result.tokens) for each in counted for result in each)
        return [result for each in choices for result in each]

    def _echo(self, index: int) -> str:
        if not self._query.echoes:
            return ""
        source = self._query.inputs[index // self._query.num_choices]
        vocabulary = self._service.predictor.vocabulary.source
        return source if isinstance(source, str) else vocabulary.decode(source)

    def _usage(self, job: Job) -> Json:
        return {
            "prompt_tokens": job.input_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": job.input_tokens + self._new_tokens,
        }


def _choices(hypotheses: Sequence[Result], query: Query) -> list[Result]:
    """Returns exactly `n` results, since a client finds each input's choices by their index."""
    if len(hypotheses) > query.num_choices:  # `best_of` ranks by the log-probability per token.
        hypotheses = sorted(hypotheses, key=lambda r: -statistics.fmean(r.token_log_probs or [0]))
    return [hypotheses[index % len(hypotheses)] for index in range(query.num_choices)]


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    tokens = TokenTable(service.predictor.vocabulary.token_bytes)
    model = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "t5x-lite",
    }

    @router.post("/completions")
    async def completions(body: CompletionBody) -> Response:
        """The prompt is the encoder's input."""
        return await Completion(service, tokens, body).respond()

    @router.post("/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        """The messages are the encoder's input. A last one from the assistant starts the output."""
        return await Completion(service, tokens, body).respond()

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @router.get("/models/{name:path}")
    async def one_model(name: str) -> Json:
        service.check_model(name)
        return model

    return router
