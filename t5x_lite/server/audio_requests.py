"""Reads the multipart form of OpenAI's audio routes into a recording and `transcribe`'s options."""

import json
import re
from collections.abc import Iterable
from typing import Any, Literal

import pydantic
from fastapi import Request
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import UploadFile

from t5x_lite.base.options import flag
from t5x_lite.server.bodies import Body, ConstraintBody, TermsBody, Timeout
from t5x_lite.server.errors import Refusal
from t5x_lite.server.options import ServerOptions

# OpenAI's names for our options, which errors then use.
FIELDS = {"context": "prompt", "source_language": "language"}

# OpenAI's clients spell a list as name[], a dict as name[key], and a dict of lists as name[key][].
_FIELD = re.compile(r"(?P<name>\w+)(?:\[(?P<key>[^\[\]]+)\])?(?P<is_list>\[\])?")
_LISTS = ("hints", "keywords", "languages", "include", "timestamp_granularities")
_JSON_TEXTS = ("constraint", "terms")
_SPARE_FIELDS = 100


class _OwnOptions(Body):
    """The options of `transcribe` that OpenAI lacks, under their own names."""

    hints: list[str] | dict[str, float] | None = None
    heal_prompt: bool | None = None
    constraint: ConstraintBody | None = None
    constrain_prompt: bool | None = None
    terms: TermsBody | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    max_new_tokens: int | None = None
    seed: int | None = None
    timestamps: bool | None = None
    vad_filter: bool | None = None
    truncate: bool | None = None


class AudioBody(_OwnOptions):
    file: bytes = pydantic.Field(json_schema_extra={"format": "binary"})
    model: str | None = None
    language: str | None = None
    languages: list[str] = pydantic.Field([])
    prompt: str | None = pydantic.Field(None, description="What was said before the recording.")
    prompts: str | None = pydantic.Field(None, description="What the transcript starts with.")
    keywords: list[str] = pydantic.Field([])
    temperature: float = 0.0
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = pydantic.Field([])
    include: list[Literal["logprobs"]] = pydantic.Field([])
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False
    timeout: Timeout = None

    @property
    def has_segments(self) -> bool:
        granularities = self.timestamp_granularities or ["segment"]
        return self.response_format == "verbose_json" and "segment" in granularities

    def options(self) -> dict[str, Any]:
        format = self.response_format
        if self.timestamp_granularities and format != "verbose_json":
            raise _needs("timestamp_granularities", "verbose_json")
        if self.stream and format not in ("json", "text"):
            raise _needs("stream", "json or text")
        if self.include and format != "json":
            raise _needs("include", "json")
        options = {name: getattr(self, name) for name in _OwnOptions.model_fields}
        # Without timestamps, a clip of up to 30 s would be a single segment.
        if self.has_segments and self.timestamps is None and not (self.constraint or self.terms):
            options["timestamps"] = True
        hints = self.hints or []
        bonuses = hints if isinstance(hints, dict) else dict.fromkeys(hints)
        if len(languages := {self.language, *self.languages} - {None}) > 1:
            raise Refusal(400, "Give one language, or none to have it detected.", "languages")
        options |= {
            "hints": dict.fromkeys(self.keywords) | bonuses or None,
            "context": self.prompt,
            "source_language": next(iter(languages), None),
            # To OpenAI, 0 means what leaving it out means to us: sample only where a search fails.
            "temperature": self.temperature or None,
            "align": format in ("srt", "vtt") or "word" in self.timestamp_granularities,
        }
        return {name: value for name, value in options.items() if value is not None}


def form_schema() -> dict[str, Any]:
    """Describes the form for the OpenAPI page. Its nested objects are those of `/generate`."""
    schema = AudioBody.model_json_schema(ref_template="#/components/schemas/{model}")
    del schema["$defs"]
    return {"requestBody": {"content": {"multipart/form-data": {"schema": schema}}}}


async def read_body(request: Request, options: ServerOptions) -> AudioBody:
    """FastAPI's own reading of forms takes only 1,000 fields, and no brackets."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Refusal(400, "The body must be multipart/form-data, as with curl -F file=@talk.mp3.")
    most_fields = options.max_choices + _SPARE_FIELDS
    async with request.form(max_files=1, max_fields=most_fields) as form:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise Refusal(400, "The field file must be an upload, not a name or a URL.", "file")
        texts = [(name, value) for name, value in form.multi_items() if isinstance(value, str)]
        if sum(len(value.encode()) for _, value in texts) > options.max_body_bytes:
            limit = f"{options.max_body_bytes:,} bytes ({flag('max_body_bytes')})"
            raise Refusal(413, f"The fields other than file are over {limit}.")
        fields = _nested(texts) | {"file": await upload.read()}
    try:
        return AudioBody.model_validate(fields, strict=False)  # Every value came as text.
    except pydantic.ValidationError as error:
        problems = [{**each, "loc": ("body", *each["loc"])} for each in error.errors()]
        raise RequestValidationError(problems, body=fields) from None


def _nested(texts: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """An empty field counts as left out."""
    fields: dict[str, Any] = {}
    for spelling, value in texts:
        if not value:
            continue
        if not (match := _FIELD.fullmatch(spelling)):
            message = f"The field {spelling:.60} is not supported. Send a nested one as JSON text."
            raise Refusal(400, message, spelling.partition("[")[0][:60])
        name, key, is_list = match.groups()
        holder = fields.setdefault(name, {}) if key else fields
        is_list = is_list or (name in _LISTS and not key)
        earlier = holder.get(key or name) if isinstance(holder, dict) else ""
        if earlier is not None and not (is_list and isinstance(earlier, list)):
            raise Refusal(400, f"The field {name:.60} is given twice.", name[:60])
        if is_list:
            holder.setdefault(key or name, []).append(value)
        else:
            holder[key or name] = _parsed(name, value) if spelling in _JSON_TEXTS else value
    return fields


def _parsed(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Refusal(400, f"The field {name} must be a JSON object.", name) from None


def _needs(field: str, formats: str) -> Refusal:
    return Refusal(400, f"{field} needs the response_format {formats}.", field)
