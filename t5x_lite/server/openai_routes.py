"""OpenAI's completions and chat completions."""

import dataclasses
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from t5x_lite.server.errors import Refusal
from t5x_lite.server.events import EventStream
from t5x_lite.server.openai_requests import ChatBody, CompletionBody, Query
from t5x_lite.server.service import Job, Service
from t5x_lite.text.calls import Calls
from t5x_lite.text.results import Result

Json = dict[str, Any]
_LEAST_LOG_PROB = -9999.0  # OpenAI's stand-in for minus infinity.


@dataclasses.dataclass
class Reply:
    """Writes the answer to one request, whole or in chunks."""

    query: Query
    is_chat: bool
    model: str
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))
    _begun: set[int] = dataclasses.field(default_factory=set)

    def envelope(self, choices: list[Json], *, is_chunk: bool, usage: Json | None = None) -> Json:
        kind = "chat.completion" + ".chunk" * is_chunk if self.is_chat else "text_completion"
        name = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self.id}"
        head = {"id": name, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices, "usage": usage}

    def choice(self, index: int, text: str, result: Result | None, *, is_chunk: bool) -> Json:
        """`result` comes with a choice's last text."""
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if result is not None:
            has_ended = result.finish_reason in ("eos", "stop")
            choice["finish_reason"] = "stop" if has_ended else "length"
            choice["logprobs"] = None if self.query.top is None else self._log_probs(result)
        if not self.is_chat:
            return choice | {"text": text}
        message = {"role": "assistant", "content": text, "refusal": None}
        if index in self._begun:  # A client joins the chunks' strings, the role too.
            del message["role"]
        self._begun.add(index)
        return choice | {"delta" if is_chunk else "message": message}

    def before_stop(self, text: str, *, final: bool) -> str:
        """OpenAI leaves the stop string out, so what may be the start of one is held back."""
        stops = self.query.options.get("stop", [])
        stops = [stops] if isinstance(stops, str) else stops
        ends = [text.index(stop) for stop in stops if stop in text]
        if not final:
            starts = (stop[:size] for stop in stops for size in range(1, len(stop)))
            ends += [len(text) - len(start) for start in starts if text.endswith(start)]
        return text[: min(ends, default=len(text))]

    def _log_probs(self, result: Result) -> Json:
        count = len(result.tokens) - (result.finish_reason == "eos")
        pieces = result.pieces[:count]
        values = [max(each, _LEAST_LOG_PROB) for each in result.token_log_probs[:count]]
        tops = (result.top_log_probs or [[]] * count)[:count]
        if self.is_chat:
            rows = zip(pieces, values, tops, strict=True)
            content = [
                _token(piece, value) | {"top_logprobs": [_token(*each) for each in top]}
                for piece, value, top in rows
            ]
            return {"content": content, "refusal": None}
        return {
            "tokens": pieces,
            "token_logprobs": values,
            "top_logprobs": [dict(reversed(top)) for top in tops],
            "text_offset": list(itertools.accumulate(map(len, pieces), initial=0))[:-1],
        }


def _token(piece: str, log_prob: float) -> Json:
    return {"token": piece, "logprob": log_prob, "bytes": list(piece.encode())}


def _usage(job: Job, results: Sequence[Result]) -> Json:
    new = sum(len(result.tokens) for result in results)
    return {
        "prompt_tokens": job.input_tokens,
        "completion_tokens": new,
        "total_tokens": job.input_tokens + new,
    }


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    model = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "t5x-lite",
    }

    def check_model(name: str | None) -> None:
        if name not in (None, service.name):
            raise Refusal(404, f"This server has only the model {service.name}.", "model")

    async def every_result(job: Job, query: Query, options: Json) -> list[Result]:
        found = await service.answer(job, Calls.generate, query.inputs, query.prompt, options)
        return [each for result in found for each in result.hypotheses]

    async def chunks(
        body: CompletionBody | ChatBody, reply: Reply, count: int
    ) -> AsyncGenerator[Json, None]:
        query, sent = reply.query, ""
        with service.admit(count, body.timeout) as job:
            options, text, results = await service.as_python(job, query.options), "", []
            if count > 1:  # Several sequences come whole, a chunk each.
                results = await every_result(job, query, options)
            else:
                async for part in service.stream(job, query.inputs[0], query.prompt, options):
                    if isinstance(part, Result):
                        results.append(part)
                    elif piece := reply.before_stop(text := text + part, final=False)[len(sent) :]:
                        sent += piece
                        choice = reply.choice(0, piece, None, is_chunk=True)
                        yield reply.envelope([choice], is_chunk=True)
        for index, result in enumerate(results):
            rest = reply.before_stop(result.completion, final=True)[len(sent) :]
            # Some clients count the log-probabilities of a choice's first chunk twice.
            for piece, ending in ((rest, None), ("", result)):
                choice = reply.choice(index, piece, ending, is_chunk=True)
                yield reply.envelope([choice], is_chunk=True)
        if body.stream_options and body.stream_options.include_usage:
            yield reply.envelope([], is_chunk=True, usage=_usage(job, results))

    async def respond(body: CompletionBody | ChatBody) -> Response:
        check_model(body.model)
        query = body.query()
        reply = Reply(query, isinstance(body, ChatBody), service.name)
        count = len(query.inputs) * max(query.options["num_return_sequences"], 1)
        if body.stream:
            return EventStream(chunks(body, reply, count))
        with service.admit(count, body.timeout) as job:
            results = await every_result(job, query, await service.as_python(job, query.options))
        choices = [
            reply.choice(
                index, reply.before_stop(each.completion, final=True), each, is_chunk=False
            )
            for index, each in enumerate(results)
        ]
        return JSONResponse(reply.envelope(choices, is_chunk=False, usage=_usage(job, results)))

    @router.post("/completions")
    async def completions(body: CompletionBody) -> Response:
        """The prompt is the encoder's input."""
        return await respond(body)

    @router.post("/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        """The messages are the encoder's input. A last one from the assistant starts the output."""
        return await respond(body)

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @router.get("/models/{name:path}")
    async def one_model(name: str) -> Json:
        check_model(name)
        return model

    return router
