"""Puts a request to the predictor, within the server's limits."""

import asyncio
import contextlib
import dataclasses
import math
import re
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import flag
from t5x_lite.constraints import Terms
from t5x_lite.engine.connections import Deadline, arun
from t5x_lite.engine.request import Request
from t5x_lite.server.bodies import ConstraintBody, TermsBody
from t5x_lite.server.errors import Refusal
from t5x_lite.server.grammars import KINDS, Grammars
from t5x_lite.server.metrics import Metrics
from t5x_lite.server.options import ServerOptions
from t5x_lite.server.preparation import Preparation
from t5x_lite.text import delivery
from t5x_lite.text.calls import Call, Calls
from t5x_lite.text.predictor import Predictor
from t5x_lite.text.results import Result

Options = dict[str, Any]
MAX_PATTERN_CHARACTERS, MAX_PATTERN_REPEATS = 1000, 100_000


@dataclasses.dataclass
class Job:
    """One request's share of the server."""

    deadline: Deadline
    count: int
    began: float = dataclasses.field(default_factory=time.monotonic)
    input_tokens: int = 0
    """Of the inputs and their prompts."""


class Service:
    def __init__(self, predictor: Predictor, name: str, options: ServerOptions) -> None:
        self.name, self.options, self._predictor = name, options, predictor
        self.metrics, self.grammars = Metrics(predictor), Grammars(options)
        self._under_way = 0

    @contextlib.contextmanager
    def admit(self, count: int, timeout: float | None) -> Iterator[Job]:
        """Holds a place in the queue for each of a request's `count` inputs."""
        self.check("The number of inputs, times their samples,", count, "max_inputs")
        self.check("The number of inputs, times their samples,", count, "max_queue")
        if self._under_way + count > self.options.max_queue:
            raise Refusal(429, f"The queue is full ({flag('max_queue')}). Try again shortly.")
        self._under_way += count
        try:
            yield Job(
                Deadline(min(timeout or self.options.max_seconds, self.options.max_seconds)), count
            )
        finally:
            self._under_way -= count

    def check(self, subject: str, value: int, limit: str) -> None:
        if value > (most := getattr(self.options, limit)):
            raise InputError(f"{subject} is {value:,}; the limit is {most:,} ({flag(limit)}).")

    async def as_python(self, job: Job, options: Options) -> Options:
        """Checks the options against the limits, and builds their constraints and terms."""
        limits = {"num_beams": "max_beams", "num_return_sequences": "max_beams"}
        limits |= {"max_new_tokens": "max_tokens", "min_new_tokens": "max_tokens"}
        for name in limits.keys() & options.keys():
            for value in options[name] if isinstance(options[name], list) else [options[name]]:
                self.check(name, value or 0, limits[name])
        _check_pattern(options.get("placeholders", ""))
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
        """`make` is a method of `Calls`."""
        call = await self._prepared(make, *arguments)
        job.input_tokens = _tokens_in([each[0] for each in call.inputs if each])
        found = await arun(self._predictor.engine, call.requests, job.deadline)
        self.metrics.first_token.observe(time.monotonic() - job.began)
        generated = (out for r, outs in found.items() if r.max_new_tokens for out in outs[:1])
        self._count(job, sum(len(output.tokens) for output in generated))
        return await asyncio.to_thread(call.answer, found)

    async def stream(
        self, job: Job, source: Any, prompt: Any, options: Options
    ) -> AsyncGenerator[str | Result, None]:
        """The pieces, and then the result."""
        document = await self._prepared(Calls.stream, source, prompt, options)
        job.input_tokens, is_first = _tokens_in(document.requests), True
        parts = delivery.pieces_and_result(self._predictor.engine, document, job.deadline)
        async with contextlib.aclosing(parts):
            async for part in parts:
                if is_first:
                    self.metrics.first_token.observe(time.monotonic() - job.began)
                if isinstance(part, Result):
                    self._count(job, len(part.tokens))
                is_first = False
                yield part

    async def _prepared(self, make: Callable[..., Any], *arguments: Any) -> Any:
        calls, preparation = self._predictor.calls, Preparation(self.options.max_inputs)
        maker = dataclasses.replace(
            calls.maker,
            grammar_seconds=self.options.max_grammar_seconds,
            most_new_tokens=self.options.max_tokens,
            on_made=preparation.check,
        )
        try:
            return await asyncio.to_thread(
                make, dataclasses.replace(calls, maker=maker), *arguments
            )
        finally:
            preparation.is_abandoned = True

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
    return sum(len(request.input) + len(request.prompt) for request in requests)


def _check_pattern(pattern: str) -> None:
    """Compiling one unrolls its repeats, which multiply when they are nested."""
    # In verbose mode, a count may have spaces among its digits.
    counts = re.findall(r"\{(\d+)", re.sub(r"\s", "", pattern[:MAX_PATTERN_CHARACTERS]))
    repeats = math.prod(max(int(each), 1) for each in counts)
    if len(pattern) > MAX_PATTERN_CHARACTERS or repeats > MAX_PATTERN_REPEATS:
        raise InputError(
            f"placeholders may have {MAX_PATTERN_CHARACTERS:,} characters, and repeat counts that "
            f"multiply to {MAX_PATTERN_REPEATS:,}. Simplify it."
        )
