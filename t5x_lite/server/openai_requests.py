"""Translates OpenAI's requests into the arguments of `generate`.

A field that is not declared here is refused, unless it is null.
"""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic

from t5x_lite.base.limits import MAX_TOP_LOG_PROBS
from t5x_lite.server.bodies import Body, ConstraintBody, OptionsBody, Texts, Timeout, options_in
from t5x_lite.server.errors import Refusal
from t5x_lite.text.arguments import items_of

# We cannot do what these fields ask for, so they are accepted only with values that ask nothing.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "suffix": [""],
    "store": [False],
    "modalities": [[], ["text"]],
    "reasoning_effort": ["none", "minimal"],
    "verbosity": ["medium"],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
}
_LEAST_TOP_P = 1e-30
_TokenId = Annotated[str, pydantic.Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, pydantic.Field(ge=-100, le=100)]


@dataclasses.dataclass
class Query:
    """What one request asks of the predictor, and of the reply."""

    inputs: list[Any]
    prompt: str | None
    top: int | None
    """How many alternatives come with each token's log-probability. None asks for neither."""
    options: dict[str, Any]
    num_choices: int = 1
    """The reply's choices for each input. The search may give more sequences, or only one."""
    fields: dict[str, str] = dataclasses.field(default_factory=dict)
    """OpenAI's names for our options, for errors."""
    prediction: str | None = None
    echoes: bool = False

    def set(self, option: str, field: str, value: Any) -> None:
        """Gives an option the value of one of OpenAI's fields, unless that is left out."""
        if value is not None or option not in self.options:
            self.fields[option] = field
        if value is not None and self.options.setdefault(option, value) != value:
            raise Refusal(400, f"{field} sets {option}, which is given too. Leave one out.", field)


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class SchemaFormat(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = pydantic.Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    def constraint(self) -> ConstraintBody | None:
        if self.type != "json_schema":
            return None if self.type == "text" else ConstraintBody(json_schema={"type": "object"})
        if self.json_schema is None:
            raise Refusal(400, "response_format has no json_schema.", "response_format")
        return ConstraintBody(json_schema=self.json_schema.definition)


class OpenAiBody(OptionsBody):
    """The fields that completions and chat completions share."""

    model: str | None = None
    n: int | None = pydantic.Field(None, ge=1)
    max_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    timeout: Timeout = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[_TokenId, _Bias] | None = None
    user: str | None = None

    def _query(self, inputs: list[Any], prompt: str | None, top: int | None) -> Query:
        for name, neutral in _NEUTRAL_VALUES.items():
            if (value := getattr(self, name, None)) not in (None, *neutral):
                message = f"The field {name} is not supported with the value {value!r:.40}."
                raise Refusal(400, f"{message} Leave it out.", name)
        query = Query(inputs, prompt, top, options := options_in(self))
        query.set("num_return_sequences", "n", self.n)
        query.set("top_log_probs", "logprobs", top or None)
        biases = [[[int(token)], bias] for token, bias in (self.logit_bias or {}).items()]
        query.set("sequence_bias", "logit_bias", biases or None)
        constraint = self.response_format and self.response_format.constraint()
        query.set("constraint", "response_format", constraint)
        query.num_choices = options.setdefault("num_return_sequences", 1)
        if isinstance(options.get("seed"), int):
            options["seed"] %= 2**64
        stops = options.pop("stop", [])
        if stops := list(filter(None, [stops] if isinstance(stops, str) else stops)):
            options["stop"] = stops
        return query


def _choose_search(options: dict[str, Any]) -> None:
    """OpenAI samples by default. We run the model's search, unless the options imply sampling."""
    top_p, has_beams = options.get("top_p", 1), options.get("num_beams", 1) != 1
    is_number = isinstance(top_p, int | float)
    if is_number and 0 <= top_p < _LEAST_TOP_P:  # This keeps only the likeliest token.
        options["top_p"] = _LEAST_TOP_P
    cuts = top_p != 1 or options.get("top_k") or options.get("min_p")
    implies_sampling = options["num_return_sequences"] > 1 or cuts
    if implies_sampling and not has_beams:
        options.setdefault("temperature", 1.0)
    if options.get("temperature") == 0:
        # No cut changes the likeliest token. One that is out of range stays, to be refused.
        if is_number and 0 <= top_p <= 1:
            options.pop("top_p", None)
        options.pop("top_k", None)
        options.pop("min_p", None)
        if not has_beams:  # Every choice is the same, so one search serves them all.
            options["num_return_sequences"] = min(options["num_return_sequences"], 1)


class CompletionBody(OpenAiBody):
    prompt: Texts
    prompts: str | None = pydantic.Field(None, description="What the output starts with.")
    logprobs: int | None = pydantic.Field(None, ge=0, le=MAX_TOP_LOG_PROBS)
    best_of: int | None = None
    echo: bool = False
    suffix: str | None = None

    def query(self) -> Query:
        if not (inputs := items_of("prompt", self.prompt)):
            raise Refusal(400, "prompt is an empty list. Give a string.", "prompt")
        if self.echo and self.logprobs is not None:
            message = "echo does not go with logprobs: the encoder's input has no probabilities."
            raise Refusal(400, f"{message} POST /score scores a given output.", "echo")
        query = self._query(inputs, self.prompts, self.logprobs)
        query.set("max_new_tokens", "max_tokens", self.max_tokens)
        query.echoes = self.echo
        # Some clients send a best_of of 1, the default, with any n.
        if self.best_of not in (None, 1):
            if self.best_of < query.num_choices:
                raise Refusal(400, "best_of must be at least n.", "best_of")
            query.options["num_return_sequences"] = self.best_of
            query.fields["num_return_sequences"] = "best_of"
        _choose_search(query.options)
        return query


class Part(Body):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""
    prompt_cache_breakpoint: dict[str, Any] | None = None


def _text_of(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(p.text or p.refusal for p in content)


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part] | None = None
    name: str | None = None
    # A client may send a message back as it got it.
    refusal: str | None = None
    parsed: Any = None
    annotations: list[Any] | None = None
    tool_calls: list[Any] = pydantic.Field([], max_length=0)

    @property
    def text(self) -> str:
        if self.content is None and self.role != "assistant":
            raise Refusal(400, f"A {self.role} message has no content.", "messages")
        return _text_of(self.content or self.refusal or "")


class Prediction(Body):
    type: Literal["content"]
    content: str | list[Part]


class ChatBody(OpenAiBody):
    messages: list[Message] = pydantic.Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = pydantic.Field(0, ge=0, le=MAX_TOP_LOG_PROBS)
    prediction: Prediction | None = None
    store: bool | None = None
    modalities: list[str] | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    functions: list[Any] | None = None
    function_call: Any = None
    # These have no bearing on the answer.
    metadata: dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None

    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        for name, choice in (("tools", self.tool_choice), ("functions", self.function_call)):
            if getattr(self, name) and choice != "none":
                raise Refusal(400, f"The model cannot call {name}. Leave them out.", name)
        texts = [message.text for message in self.messages]
        prompt = texts.pop() if self.messages[-1].role == "assistant" else None
        top = self.top_logprobs if self.logprobs else None
        query = self._query(["\n".join(texts)], prompt, top)
        limits = {f: getattr(self, f) for f in ("max_completion_tokens", "max_tokens")}
        lowest = min(limits, key=lambda field: (limits[field] is None, limits[field] or 0))
        query.set("max_new_tokens", lowest, limits[lowest])
        query.prediction = _text_of(self.prediction.content) if self.prediction else None
        _choose_search(query.options)
        return query
