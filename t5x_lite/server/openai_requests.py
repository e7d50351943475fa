"""OpenAI's requests, as the arguments of `generate`. A field that is not here is refused."""

from typing import Any, Literal, NamedTuple

import pydantic

from t5x_lite.base.limits import MAX_TOP_LOG_PROBS
from t5x_lite.server.bodies import Body, ConstraintBody, OptionsBody, Texts, Timeout, options_in
from t5x_lite.server.errors import Refusal
from t5x_lite.text.arguments import items_of

# Clients send these at their defaults, which ask for nothing.
_ONLY_AT = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "echo": False,
    "suffix": "",
    "store": False,
    "tools": [],
    "tool_choice": "none",
}


class Query(NamedTuple):
    inputs: list[Any]
    prompt: str | None
    options: dict[str, Any]
    top: int | None
    """How many alternatives each token's log-probability comes with; None for none at all."""


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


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
    model: str | None = None
    n: int | None = pydantic.Field(None, ge=1)
    max_tokens: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None
    timeout: Timeout = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None

    def _options(self, top: int | None, **ours: Any) -> dict[str, Any]:
        """`ours` has, for each of OpenAI's fields, our name for it and its value."""
        for name, default in _ONLY_AT.items():
            if getattr(self, name, None) not in (None, default):
                raise Refusal(400, f"The field {name} is not supported. Leave it out.", name)
        options = options_in(self)
        ours |= {
            "n": ("num_return_sequences", self.n),
            "max_tokens": ("max_new_tokens", self.max_tokens),
            "response_format": (
                "constraint",
                self.response_format and self.response_format.constraint(),
            ),
            "logprobs": ("top_log_probs", top or None),
        }
        for field, (name, value) in ours.items():
            if value is not None and options.setdefault(name, value) != value:
                raise Refusal(
                    400, f"{field} sets {name}, which is given too. Leave one out.", field
                )
        # OpenAI samples by default. We search, unless the request only makes sense as sampling.
        asks = options.get("num_return_sequences", 1) > 1 or options.get("top_p", 1) != 1
        if (asks or options.get("top_k")) and options.get("num_beams", 1) == 1:
            options.setdefault("temperature", 1.0)
        if options.get("temperature") == 0:
            options.pop("top_p", None)
        if isinstance(options.get("seed"), int):
            options["seed"] %= 2**64
        if options.get("stop") == []:
            del options["stop"]
        return {"num_return_sequences": 1} | options


class CompletionBody(OpenAiBody):
    prompt: Texts
    prompts: str | None = pydantic.Field(None, description="What the output starts with.")
    logprobs: int | None = pydantic.Field(None, ge=0, le=MAX_TOP_LOG_PROBS)
    best_of: Literal[1] | None = None
    echo: bool | None = None
    suffix: str | None = None

    def query(self) -> Query:
        if not (inputs := items_of("prompt", self.prompt)):
            raise Refusal(400, "prompt is an empty list. Give a string.", "prompt")
        return Query(inputs, self.prompts, self._options(self.logprobs), self.logprobs)


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    # A client may send back a message as it got it.
    parsed: Any = None
    refusal: None = None
    annotations: list[None] | None = None
    audio: None = None
    function_call: None = None
    tool_calls: None = None

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "\n".join(part.text for part in parts)


class ChatBody(OpenAiBody):
    messages: list[Message] = pydantic.Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = pydantic.Field(None, ge=0, le=MAX_TOP_LOG_PROBS)
    store: bool | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None

    def query(self) -> Query:
        if self.top_logprobs is not None and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        texts = [message.text for message in self.messages]
        prompt = texts.pop() if self.messages[-1].role == "assistant" else None
        top = (self.top_logprobs or 0) if self.logprobs else None
        options = self._options(
            top, max_completion_tokens=("max_new_tokens", self.max_completion_tokens)
        )
        return Query(["\n".join(texts)], prompt, options, top)
