"""Every failure as a response in OpenAI's shape."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from t5x_lite.base.errors import ClosedError, DeadlineError, DeviceMemoryError, InputError

_STATUSES = {InputError: 400, DeadlineError: 408, DeviceMemoryError: 503, ClosedError: 503}
_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}

logger = logging.getLogger(__name__)


class Refusal(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
        super().__init__(status, message, headers)
        self.param = param


def as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, RequestValidationError):
        return _invalid_field(error.errors()[0])
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return Refusal(status, str(error))
    logger.error("A request failed.", exc_info=error)
    return Refusal(500, "The server failed. Its log has the cause.")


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


def _invalid_field(problem: Any) -> Refusal:
    path = [str(part)[:40] for part in problem["loc"][1:]]
    if problem["type"] == "json_invalid" or not path:
        return Refusal(400, "The body must be a JSON object, sent as application/json.")
    if problem["type"] == "extra_forbidden":
        return Refusal(400, f"The field {'.'.join(path)} is not supported. Leave it out.", path[0])
    return Refusal(400, f"{path[0]}: {problem['msg']}.", path[0])
