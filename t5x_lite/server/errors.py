"""Turns every failure into a response in OpenAI's shape, in the words of the request."""

import contextlib
import dataclasses
import json
import logging
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from t5x_lite.base.errors import ClosedError, DeadlineError, DeviceMemoryError, InputError
from t5x_lite.base.options import named_by
from t5x_lite.text.options import EngineOptions, GenerateOptions

_STATUSES = {InputError: 400, DeviceMemoryError: 503, ClosedError: 503}
_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_SERVER_SETTINGS = {field.name for field in dataclasses.fields(EngineOptions)}
_REQUEST_OPTIONS = {field.name for field in dataclasses.fields(GenerateOptions)}

logger = logging.getLogger(__name__)


class Refusal(HTTPException):
    """An error response. `param` is the request's field that caused it."""

    def __init__(
        self, status: int, message: str, param: str | None = None, *, may_retry: bool = True
    ) -> None:
        # OpenAI's clients obey this header. Without it, they send a request again after a 408.
        headers = _HEADERS.get(status) if may_retry else {"X-Should-Retry": "false"}
        super().__init__(status, message, headers)
        self.param = param


@contextlib.contextmanager
def naming_fields(fields: Mapping[str, str] = {}) -> Iterator[None]:
    """Makes errors name options as JSON fields. `fields` has those that the route renames."""

    def spell(name: str, value: Any) -> str:
        if name in _SERVER_SETTINGS:
            return f"the server's {name}"
        field = fields.get(name, name)
        return field if value is None else f'"{field}": {json.dumps(value)}'

    try:
        with named_by(spell):
            yield
    except InputError as error:
        subject = re.match(
            r"(?:Input \d+ (?:has a bad option: |cannot use its ))?(\w*)", str(error)
        )
        is_field = subject and subject[1] in {*_REQUEST_OPTIONS, *fields.values()}
        raise Refusal(400, str(error), subject[1] if subject and is_field else None) from None


def as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, RequestValidationError):
        return _invalid_field(error)
    if isinstance(error, DeadlineError):
        message = "The request passed its timeout, or the server's limit on time. Ask for less."
        return Refusal(408, message, "timeout", may_retry=False)
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return Refusal(status, str(error))
    number = uuid.uuid4().hex[:8]
    logger.error("Failure %s:", number, exc_info=error)
    return Refusal(500, f"The server failed. Its log has the cause, as failure {number}.")


def body_of(refusal: HTTPException) -> dict[str, Any]:
    # A message may quote text that is not valid Unicode.
    message, param = (
        each and each.encode(errors="backslashreplace").decode()
        for each in (refusal.detail, getattr(refusal, "param", None))
    )
    kind = _TYPES.get(refusal.status_code, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": None}}


def response_to(error: Exception) -> JSONResponse:
    refusal = as_refusal(error)
    return JSONResponse(body_of(refusal), refusal.status_code, refusal.headers)


def _invalid_field(error: RequestValidationError) -> Refusal:
    """Reports one field. One that takes several types has a problem for each of them."""
    problems: dict[tuple[str, ...], list[Any]] = {}
    for each in error.errors():
        problems.setdefault(_path_of(each, error.body), []).append(each)
    # The fault is most likely at the deepest place, and where the most types were refused.
    path = max(problems, key=lambda path: (len(path), len(problems[path])))
    problem = problems[path][0]
    if problem["type"] == "json_invalid" or not path:
        return Refusal(400, "The body must be a JSON object, sent as application/json.")
    field = ".".join(path)
    if problem["type"] == "extra_forbidden":
        return Refusal(400, f"The field {field} is not supported. Leave it out.", path[0])
    if problem["type"] == "missing":
        return Refusal(400, f"The field {field} is required.", path[0])
    wanted = dict.fromkeys(each["msg"] for each in problems[path])
    message = ", or ".join(wanted).replace(", or Input should be", ", or")
    return Refusal(400, f"{field}: {message}.", path[0])


def _path_of(problem: Any, body: Any) -> tuple[str, ...]:
    """Returns the keys and indices that lead to a problem, without pydantic's names for types."""
    path, location = [], problem["loc"][1:]
    for depth, part in enumerate(location, 1):
        is_index = isinstance(body, list) and isinstance(part, int)
        if is_index or (isinstance(body, Mapping) and part in body):
            body = body[part]
        elif not (problem["type"] == "missing" and depth == len(location)):
            continue
        path.append(str(part)[:40])
    return tuple(path)
