"""What the protocols' requests and answers have in common."""

import json
import secrets
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from axllm.decoding.results import Logprob
from axllm.server.errors import ApiError
from axllm.text.messages import ToolCall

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
