"""Runs the routes' requests on the predictor, within the server's limits.

A route enters `admit`, passes its options through `build_options`, and awaits `answer` or `stream`.
"""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import flag, named
from t5x_lite.constraints import Terms
from t5x_lite.engine.connections import Deadline, arun
from t5x_lite.engine.request import Request, SearchRequest
from t5x_lite.server.bodies import ConstraintBody, TermsBody
from t5x_lite.server.errors import Refusal, naming_fields
from t5x_lite.server.grammars import KINDS, Grammars
from t5x_lite.server.metrics import Metrics
from t5x_lite.server.options import ServerOptions
from t5x_lite.server.preparation import Preparation
from t5x_lite.speech.audio import Audio
from t5x_lite.text import delivery
from t5x_lite.text.calls import Call, Calls
from t5x_lite.text.predictor import Predictor
from t5x_lite.text.results import Result, Segment

Options = dict[str, Any]
# The server's option that limits each of these.
_LIMITS = {
    "num_beams": "max_beams",
    "num_return_sequences": "max_beams",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "max_tokens",
}


@dataclasses.dataclass
class Job:
    """A request that has a place in the queue."""

    deadline: Deadline
    count: int
    """How many places it holds."""
    began: float = dataclasses.field(default_factory=time.monotonic)
    input_tokens: int = 0
    """How many tokens its inputs and their prompts have."""


class Service:
    def __init__(self, predictor: Predictor, name: str, options: ServerOptions) -> None:
        self.name, self.options, self.predictor = name, options, predictor
        self.metrics, self.grammars = Metrics(predictor), Grammars(options)
        self._under_way = 0

    @contextlib.contextmanager
    def admit(
        self, count: int, timeout: float | None, fields: Mapping[str, str] = {}
    ) -> Iterator[Job]:
        """Holds a place in the queue for each of a request's `count` inputs.

        `fields` has the route's own names for options, which errors then use.
        """
        self.check("The number of inputs, times their samples,", count, "max_inputs")
        self.check("The number of inputs, times their samples,", count, "max_queue")
        if self._under_way + count > self.options.max_queue:
            raise Refusal(429, f"The queue is full ({flag('max_queue')}). Try again shortly.")
        self._under_way += count
        try:
            with naming_fields(fields):
                yield Job(Deadline(min(timeout or math.inf, self.options.max_seconds)), count)
        finally:
            self._under_way -= count

    def check(self, subject: str, value: int, limit: str) -> None:
        """Refuses a value that is over the server's option `limit`."""
        if value > (most := getattr(self.options, limit)):
            raise InputError(
                f"{subject} is {value:,}; the server's limit is {most:,} ({flag(limit)})."
            )

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise Refusal(404, f"This server has only the model {self.name}.", "model")

    async def build_options(self, job: Job, options: Options) -> Options:
        """Checks the options against the limits, and builds their constraints and terms."""
        for name in _LIMITS.keys() & options.keys():
            for value in options[name] if isinstance(options[name], list) else [options[name]]:
                self.check(named(name), value or 0, _LIMITS[name])
        if isinstance(pattern := options.get("placeholders"), str):
            await self.grammars.check_placeholders(pattern)
        built = dict(options)
        for name in {"constraint", "terms"} & options.keys():
            if isinstance(given := options[name], list):
                if len(given) > job.count:
                    raise InputError(f"{name} has more values than there are inputs.")
                built[name] = [await self._built(job, each) for each in given]
            else:
                built[name] = await self._built(job, given)
        return built

    async def answer(self, job: Job, make: Callable[..., Call], *arguments: Any) -> Any:
        """Runs `make`, a method of `Calls`, and returns what `Predictor`'s method would."""
        call = await self._prepared(make, *arguments)
        job.input_tokens = _tokens_in([each[0] for each in call.inputs if each])
        found = await arun(self.predictor.engine, call.requests, job.deadline)
        self.metrics.first_token.observe(time.monotonic() - job.began)
        generated = (outs[0] for r, outs in found.items() if outs and isinstance(r, SearchRequest))
        self._count(job, sum(len(output.tokens) for output in generated))
        answer = await asyncio.to_thread(call.answer, found)
        return await delivery.aanswer(self.predictor.engine, answer, job.deadline)

    async def stream(
        self, job: Job, source: Any, prompt: Any, options: Options
    ) -> AsyncGenerator[str | Result, None]:
        """Yields the pieces of one input's completion, and then its result."""
        document = await self._prepared(Calls.stream, source, prompt, options)
        job.input_tokens = _tokens_in(document.requests)
        async with contextlib.aclosing(self._parts(job, document)) as parts:
            async for part in parts:
                yield part

    def transcribe(
        self, job: Job, audio: Audio, prompt: str | None, options: Options
    ) -> AsyncGenerator[str | Result, None]:
        """Does what `stream` does for a recording, whose requests are made window by window."""
        return self._parts(job, self._calls().stream(audio, prompt, options))

    async def _parts(self, job: Job, document: Any) -> AsyncGenerator[str | Result, None]:
        is_first = True
        parts = delivery.pieces_and_result(self.predictor.engine, document, job.deadline)
        async with contextlib.aclosing(parts):
            async for part in parts:
                if is_first:
                    self.metrics.first_token.observe(time.monotonic() - job.began)
                if isinstance(part, Result):
                    self._count(job, len(part.tokens))
                is_first = False
                if not isinstance(part, Segment):
                    yield part

    async def _prepared(self, make: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of `Calls` on a thread, under the server's limits and prefix."""
        preparation = Preparation(self.options.max_inputs)
        try:
            return await asyncio.to_thread(make, self._calls(on_made=preparation.check), *arguments)
        finally:
            preparation.is_abandoned = True

    def _calls(self, **more: Any) -> Calls:
        calls, prefix = self.predictor.calls, self.options.prefix
        maker = dataclasses.replace(
            calls.maker,
            default_prefix=calls.maker.default_prefix if prefix is None else prefix,
            grammar_seconds=self.options.max_grammar_seconds,
            most_new_tokens=self.options.max_tokens,
            **more,
        )
        return dataclasses.replace(calls, maker=maker)

    def _count(self, job: Job, new_tokens: int) -> None:
        self.metrics.tokens.labels("input").inc(job.input_tokens)
        self.metrics.tokens.labels("generated").inc(new_tokens)

    async def _built(self, job: Job, body: ConstraintBody | TermsBody | None) -> Any:
        job.deadline.seconds_left()
        if body is None:
            return None
        given = {name: value for name, value in body if value is not None}
        for name in given.keys() & {"choices", *TermsBody.model_fields}:
            self.check(f"The length of {name}", len(given[name]), "max_choices")
        if isinstance(body, TermsBody):
            return await asyncio.to_thread(Terms, **given)
        if len(given) != 1:
            raise InputError(f"A constraint has exactly one of {', '.join(KINDS)}.")
        return await self.grammars.build(*given.popitem())


def _tokens_in(requests: Sequence[Request]) -> int:
    return sum(request.input.length + len(request.prompt) for request in requests)
