"""Refusals and failures, with the status and the shape that clients expect."""

import re
from typing import Any

from starlette.responses import Response

from axllm.errors import AxllmError, ContextOverflowError, InputError
from axllm.files import encode_json

_HEADERS = {429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)  # whole, for the log
        self.status, self.code, self.param = status, code, param
        self.message = _without_paths(message) if status >= 500 else message

    @property
    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextOverflowError):
            return cls(400, str(error), "context_length_exceeded")
        if isinstance(error, InputError):
            return cls(400, str(error))
        return cls(500, str(error) if isinstance(error, AxllmError) else "The server failed; its log says why.")


def _without_paths(message: str) -> str:
    """A client must not learn where the server keeps its files. Whole sentences go, since a path may have spaces."""
    sentences = re.split(r"(?<=\.)\s+", message)
    kept = [sentence for sentence in sentences if "/" not in sentence]
    return message if kept == sentences else " ".join([*kept, "The server's log says what failed."])


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", "shutting_down")


def json_response(value: Any, status: int = 200) -> Response:
    return Response(encode_json(value), status, _HEADERS.get(status), "application/json")


def error_response(path: str, error: ApiError) -> Response:
    """Ollama's clients, under /api/, take only a message."""
    return json_response({"error": error.message} if path.startswith("/api/") else error.body, error.status)
