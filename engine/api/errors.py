"""A failure as a status, and in the shape that each protocol gives it."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from engine.api.json_response import Json, json_response
from engine.errors import BusyError, ContextError, RequestError, StageError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_OPENAI_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_KINDS = _OPENAI_KINDS | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
}


def status_of(error: Exception) -> int:
    if isinstance(error, RequestError):
        return 404 if error.code in ("model_not_found", "not_found") else 400
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, BusyError):
        return 429
    return 503 if isinstance(error, StageError) else 500


def openai_error(error: Exception) -> Json:
    field, code = (error.field, error.code) if isinstance(error, RequestError) else (None, None)
    kind = _OPENAI_KINDS.get(status_of(error), "invalid_request_error")
    return {"error": {"message": _message(error), "type": kind, "param": field, "code": code}}


def anthropic_error(error: Exception) -> Json:
    message = _message(error)
    if isinstance(error, ContextError):  # The words on which Anthropic's clients compact.
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum; {message}"
    kind = _ANTHROPIC_KINDS.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(path: str, error: Exception) -> Response:
    status = status_of(error)
    shape = anthropic_error if path.startswith("/v1/messages") else openai_error
    return json_response(shape(error), status, _HEADERS.get(status))


def _message(error: Exception) -> str:
    return error.detail if isinstance(error, HTTPException) else str(error)
