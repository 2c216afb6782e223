"""OpenAI's chat completions, completions and list of models."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from axllm.base.messages import ToolCall
from axllm.base.results import Choice, Chunk, Logprob, Reply
from axllm.base.stats import Usage
from axllm.server.answers import sse, timings
from axllm.server.field_tables import Api
from axllm.server.protocol import (
    ApiError,
    EventWriter,
    Json,
    Shape,
    arguments_text,
    ending_json,
    json_response,
    logprob_json,
    new_id,
)
from axllm.server.service import Ask, service_of

_STARTED = int(time.time())
_DONE = sse(b"[DONE]")


class _StreamOptions(Shape):
    include_usage: bool | None = None


class _Body(Shape):
    model: str | None = None
    messages: list[Any] | None = None
    prompt: Any = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    include_reasoning: bool | None = None

    @property
    def with_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


async def _chat(request: Request) -> Response:
    service = service_of(request)
    given = await service.read_body(request, with_pictures=True)
    body = _Body.parse(given)
    ask = Ask(given, Api.CHAT, bool(body.stream), messages=body.messages)
    return await service.answer(request, ask, lambda model: _ChatWriter(model, body))


async def _complete(request: Request) -> Response:
    service = service_of(request)
    given = await service.read_body(request)
    body = _Body.parse(given)
    ask = Ask(given, Api.COMPLETIONS, bool(body.stream), prompt=_one_prompt(body.prompt))
    return await service.answer(request, ask, lambda model: _TextWriter(model, body))


def _one_prompt(prompt: Any) -> Any:
    if prompt is None:
        raise ApiError(400, "prompt must be text or a list of token ids.", param="prompt")
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return prompt
    if len(prompt) > 1:
        raise ApiError(400, "Send one prompt per request.", param="prompt")
    return prompt[0]


async def _models(request: Request) -> Response:
    listed: Json = {}
    for served in service_of(request).models.all():
        facts = {
            "object": "model",
            "created": _STARTED,
            "owned_by": "axllm",
            "type": "embedding" if served.is_embedding else "chat",
            "max_model_len": served.max_context,
            "input_modalities": served.input_modalities,
        }
        listed |= {name: {"id": name} | facts for name in (served.name, *served.adapters)}
    if "name" not in request.path_params:
        return json_response({"object": "list", "data": list(listed.values())})
    if request.path_params["name"] not in listed:
        raise ApiError(404, f"This server has only {', '.join(listed)}.", "model_not_found")
    return json_response(listed[request.path_params["name"]])


class _Writer(EventWriter, ABC):
    """What chat completions and completions share: a list of choices in an envelope."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, body: _Body) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._with_usage = body.with_usage
        self._last: list[Json] = []  # the stream's last finish reason, which waits for the timings

    @abstractmethod
    def _content(self, part: Choice | Chunk, index: int) -> Json: ...

    def whole(self, reply: Reply) -> Json:
        choices = [self._choice(choice, index) for index, choice in enumerate(reply.choices)]
        facts = {"usage": _usage(reply.usage), "timings": timings(reply)}
        return self._head | {"object": self.whole_object, "choices": choices} | facts

    def start(self) -> list[bytes]:
        return []

    def chunk(self, chunk: Chunk) -> list[bytes]:
        pieces = [chunk]
        if chunk.finish_reason and (chunk.text or chunk.reasoning or chunk.tool_calls):
            # Home Assistant, for one, reads nothing else from a chunk that has a finish reason.
            pieces = [replace(chunk, finish_reason=None), Chunk(chunk.index, finish_reason=chunk.finish_reason)]
        choices = [self._choice(piece, chunk.index) for piece in pieces]
        if chunk.usage:
            self._last = [choices.pop()]
        return [self._event([choice]) for choice in choices]

    def end(self, reply: Reply) -> list[bytes]:
        times = timings(reply)
        events = [self._event([choice], timings=times) for choice in self._last]
        if self._with_usage:
            events.append(self._event([], usage=_usage(reply.usage), timings=times))
        return [*events, _DONE]

    def error(self, error: ApiError) -> list[bytes]:
        return [sse(error.body), _DONE]

    def _choice(self, part: Choice | Chunk, index: int) -> Json:
        return {"index": index} | ending_json("finish_reason", part.finish_reason) | self._content(part, index)

    def _event(self, choices: list[Json], **more: Json) -> bytes:
        return sse(self._head | {"object": self.chunk_object, "choices": choices} | more)


class _ChatWriter(_Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: _Body) -> None:
        super().__init__(model, body)
        self._with_reasoning = body.include_reasoning is not False
        self._calls: dict[int, int] = {}  # by choice that has begun, its tool calls so far

    def chunk(self, chunk: Chunk) -> list[bytes]:
        """Each choice opens with its role alone, and in order. Else openai's stream helper adds them up wrongly."""
        unopened = range(len(self._calls), chunk.index + 1)
        openings = [self._event([self._choice(Chunk(index), index)]) for index in unopened]
        return openings + super().chunk(chunk)

    def _content(self, part: Choice | Chunk, index: int) -> Json:
        streamed = isinstance(part, Chunk)
        message: Json = {} if index in self._calls else {"role": "assistant"}
        message["content"] = None if part.tool_calls and not part.text else part.text
        if part.reasoning and self._with_reasoning:
            message["reasoning_content"] = part.reasoning
        before = self._calls.get(index, 0)
        self._calls[index] = before + len(part.tool_calls)
        if part.tool_calls:
            message["tool_calls"] = [
                _tool_call(call) | ({"index": place} if streamed else {})
                for place, call in enumerate(part.tool_calls, before)
            ]
        logprobs = None if part.logprobs is None else {"content": list(map(logprob_json, part.logprobs))}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


class _TextWriter(_Writer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, body: _Body) -> None:
        super().__init__(model, body)
        self._characters: Counter[int] = Counter()  # by choice, those that have begun

    def _content(self, part: Choice | Chunk, index: int) -> Json:
        return {"text": part.text, "logprobs": None if part.logprobs is None else self._logprobs(part.logprobs, index)}

    def _logprobs(self, items: list[Logprob], index: int) -> Json:
        offsets = []
        for item in items:
            offsets.append(self._characters[index])
            self._characters[index] += sum(byte >> 6 != 0b10 for byte in item.bytes)  # 10 continues a character
        return {
            "tokens": list(map(_token_name, items)),
            "token_logprobs": [item.logprob for item in items],
            "top_logprobs": [{_token_name(other): other.logprob for other in reversed(item.top)} for item in items],
            "text_offset": offsets,
        }


def _token_name(item: Logprob) -> str:
    """Part of a character goes by its bytes, so that two such parts are different keys."""
    whole = item.token.encode() == bytes(item.bytes)
    return item.token if whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in item.bytes)


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_text(call)}}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


ROUTES = [
    Route("/v1/chat/completions", _chat, methods=["POST"]),
    Route("/v1/completions", _complete, methods=["POST"]),
    Route("/v1/models", _models),
    Route("/v1/models/{name:path}", _models),
]
