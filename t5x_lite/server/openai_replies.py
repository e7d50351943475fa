"""Writes OpenAI's replies, whole or as the chunks of a stream."""

import dataclasses
import json
import secrets
import time
import uuid
from collections.abc import Sequence
from typing import Any

from t5x_lite.server import openai_log_probs
from t5x_lite.server.openai_log_probs import TokenTable
from t5x_lite.server.openai_requests import Query
from t5x_lite.text.results import Result

Json = dict[str, Any]
# These tell of a loss that OpenAI's reply has no field for. A choice has those that are set.
_OWN_FIELDS = ("truncated", "forced_close", "unknown")
_PADDED_LENGTH = 32


class StopFilter:
    """Cuts a text before its first stop string, which OpenAI leaves out of the reply."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self._has_stopped = stops, "", False

    def add(self, piece: str, *, final: bool) -> str:
        """Returns the text that can be sent. What may be the start of a stop is held back."""
        if self._has_stopped:
            return ""
        text = self._held + piece
        ends = [text.index(stop) for stop in self._stops if stop in text]
        self._has_stopped = bool(ends)
        if not (final or ends):
            starts = (stop[:size] for stop in self._stops for size in range(1, len(stop)))
            ends = [len(text) - len(start) for start in starts if text.endswith(start)]
        end = min(ends, default=len(text))
        self._held = text[end:]
        return text[:end]


@dataclasses.dataclass(kw_only=True)
class Reply:
    """The reply to one request."""

    query: Query
    model: str
    tokens: TokenTable
    is_chat: bool
    is_stream: bool
    obfuscates: bool
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))
    _started_choices: set[int] = dataclasses.field(default_factory=set)

    def envelope(self, choices: list[Json], usage: Json | None = None) -> Json:
        """Returns the whole reply, or one chunk."""
        kind = "chat.completion" + ".chunk" * self.is_stream if self.is_chat else "text_completion"
        name = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self.id}"
        body = {"id": name, "object": kind, "created": self.created, "model": self.model}
        if self.obfuscates and self.is_stream:  # So that a chunk's size does not give it away.
            padding = -len(json.dumps(choices)) % _PADDED_LENGTH
            body["obfuscation"] = secrets.token_hex(_PADDED_LENGTH)[:padding]
        return body | {"choices": choices, "usage": usage}

    def choice(self, index: int, text: str, result: Result | None = None) -> Json:
        """Returns a choice, or its part of a chunk. `result` comes only with its last text."""
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if result is not None:
            has_ended = result.finish_reason in ("eos", "stop")
            choice["finish_reason"] = "stop" if has_ended else "length"
            choice["logprobs"] = None if self.query.top is None else self._log_probs(result)
            choice |= {name: value for name in _OWN_FIELDS if (value := getattr(result, name))}
        if not self.is_chat:
            return choice | {"text": text}
        message = {"role": "assistant", "content": text, "refusal": None}
        if index in self._started_choices:  # A client joins the chunks' strings, the role too.
            del message["role"]
        self._started_choices.add(index)
        return choice | {"delta" if self.is_stream else "message": message}

    def stop_filter(self) -> StopFilter:
        return StopFilter(self.query.options.get("stop", ()))

    def text_of(self, result: Result) -> str:
        return self.stop_filter().add(result.completion, final=True)

    def _log_probs(self, result: Result) -> Json:
        steps = self.tokens.steps(result, len(self.text_of(result)))
        write = openai_log_probs.for_chat if self.is_chat else openai_log_probs.for_completions
        return write(steps)
