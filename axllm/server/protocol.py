"""What the protocols' requests and answers have in common."""

import json
import re
import secrets
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.responses import Response

from axllm.base.errors import AxllmError, ContextOverflowError, InputError
from axllm.base.files import encode_json
from axllm.base.messages import ToolCall
from axllm.base.results import Logprob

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


Json = dict[str, Any]
_Shape = TypeVar("_Shape", bound="Shape")


class Shape(BaseModel):
    """The fields of a body that its route reads itself. The others are for the tables in field_tables.py."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def parse(cls: type[_Shape], value: Any) -> _Shape:
        if not isinstance(value, dict):
            raise ApiError(400, "The body must be a JSON object.")
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))
            raise ApiError(400, f"{param}: {first['msg']}.", param=param) from error


class EventWriter:
    """The base of the writers that stream server-sent events."""

    media_type = "text/event-stream; charset=utf-8"
    keep_alive = b": keep-alive\n\n"


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, "unsupported_parameter", param)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def ending_json(field: str, reason: str | None) -> Json:
    """Typed clients reject a reason that their API lacks. So ours goes beside it, under vLLM's name for the detail."""
    return {field: "length", "stop_reason": reason} if reason == "runaway" else {field: reason}


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def logprob_json(item: Logprob) -> Json:
    def token(x: Logprob) -> Json:
        return {"token": x.token, "logprob": x.logprob, "bytes": x.bytes}

    return token(item) | {"top_logprobs": list(map(token, item.top))}
