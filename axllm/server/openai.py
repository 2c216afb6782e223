"""OpenAI's chat completions, completions, embeddings and list of models."""

import base64
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from axllm.api.embedder import parse_input
from axllm.base.files import encode_json
from axllm.base.messages import MAX_PICTURES, Message, ToolCall, parse_messages
from axllm.base.results import Choice, Chunk, Logprob, Reply
from axllm.base.stats import Usage
from axllm.server import answers
from axllm.server.answers import ApiError, Json, Protocol, invalid, json_response, sse, timings
from axllm.server.fields import EmbeddingBody, RawPrompt, Refused, ReplyBody, named
from axllm.server.service import Embedded, reply_route, service_of

_STARTED = int(time.time())
_DONE = sse(b"[DONE]")


class _ChoicesBody(ReplyBody):
    n: Any = named("n_cmpl", "n")
    n_cmpl: Any = None  # llama.cpp's name for it
    include_reasoning: bool = True
    include_usage: bool | None = named("stream_options.include_usage")


class ChatBody(_ChoicesBody):
    messages: list[Any] = Field(default_factory=list)

    def chat(self) -> list[Any]:
        return self.messages


class CompletionBody(_ChoicesBody):
    refused = (Refused("system tools", "This route has no chat. Use /v1/chat/completions.", even_as_option=True),)
    may_have_pictures = False

    prompt: Any = None
    raw: Any = None  # it always is

    def chat(self) -> RawPrompt:
        if self.prompt is None:
            raise invalid("prompt", "text or a list of token ids")
        prompt, *others = _one_or_several(self.prompt)
        if others:
            raise ApiError(400, "Send one prompt per request.", param="prompt")
        return RawPrompt(prompt)


class EmbeddingsBody(EmbeddingBody):
    refused = (
        Refused("add_special_tokens", "Send token ids to leave them out.", (True,)),
        Refused("normalize use_activation", "Vectors always have length 1.", (True,)),
        Refused("embd_normalize", "Vectors always have length 1.", (2,)),
        Refused("embed_dtype endianness", "Vectors are little-endian float32.", ("float32", "native", "little")),
    )
    may_have_pictures = True

    input: Any = None
    messages: list[Any] | None = None  # one input, as vLLM and the vendor's server take it
    encoding_format: Literal["float", "base64"] = "float"


def _one_or_several(given: Any) -> list[Any]:
    """Texts, each a string or a list of token ids."""
    return given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]


def _inputs_to_embed(body: EmbeddingsBody) -> tuple[list[Any], Any]:
    """With their instruction. No path is taken for a picture: a client must not make the server open its files."""
    if not body.messages:
        given = body.input
        inputs = given if isinstance(given, list) and given and isinstance(given[0], dict) else _one_or_several(given)
        if not all(isinstance(one, str | list | dict) and one for one in inputs):
            raise invalid("input", "text, token ids, an object with an image or a text, or a list of these, none empty")
        images = [one["image"] for one in inputs if isinstance(one, dict) and one.get("image")]
        if sum(len(image) if isinstance(image, list) else 1 for image in images) > MAX_PICTURES:
            raise ApiError(400, f"One request may have {MAX_PICTURES} pictures.", param="input")
        return [parse_input(x, allow_paths=False) if isinstance(x, dict) else x for x in inputs], body.instruction
    if body.input is not None:
        raise ApiError(400, "Send either `input` or `messages`.", param="messages")
    messages = parse_messages(body.messages, allow_paths=False)
    if messages[-1] == Message("assistant", ""):  # vLLM's clients open the reply so
        messages.pop()
    roles = [message.role for message in messages]
    if roles == ["user"]:
        return messages, body.instruction
    if roles == ["system", "user"] and body.instruction is None:
        return messages[1:], messages[0].text
    raise invalid("messages", "one user message, which may follow a system message in place of `instruction`")


async def _embed(request: Request) -> Response:
    body = await service_of(request).read(request, EmbeddingsBody)
    inputs, instruction = await run_in_threadpool(_inputs_to_embed, body)  # pictures are opened and hashed
    embedded = await service_of(request).embed(request, body.model_copy(update={"instruction": instruction}), inputs)
    return StreamingResponse(_write_vectors(embedded, body.encoding_format == "base64"), media_type="application/json")


def _write_vectors(embedded: Embedded, as_base64: bool) -> Iterator[bytes]:
    """A vector at a time: all at once, their text would take tens of megabytes, and hold up other requests."""
    yield b'{"object": "list", "data": ['
    for index, vector in enumerate(embedded.vectors):
        numbers = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector.tolist()
        item = encode_json({"object": "embedding", "index": index, "embedding": numbers})
        yield b", " + item if index else item
    usage = {"prompt_tokens": embedded.prompt_tokens, "total_tokens": embedded.prompt_tokens}
    rest = encode_json({"model": embedded.model, "usage": usage, "timings": {"total_time": embedded.seconds}})
    yield b"], " + rest.removeprefix(b"{")


async def _models(request: Request) -> Response:
    listed: Json = {}
    for served in service_of(request).models.served:
        facts = {
            "object": "model",
            "created": _STARTED,
            "owned_by": "axllm",
            "type": served.kind,
            "max_model_len": served.max_context,
            "input_modalities": served.input_modalities,
        }
        listed |= {name: {"id": name} | facts for name in (served.name, *served.adapters)}
    if "name" not in request.path_params:
        return json_response({"object": "list", "data": list(listed.values())})
    if request.path_params["name"] not in listed:
        raise ApiError(404, f"This server has only {', '.join(listed)}.", "model_not_found")
    return json_response(listed[request.path_params["name"]])


class _Writer(answers.Writer):
    """What chat completions and completions share: a list of choices in an envelope."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: _ChoicesBody, model: str) -> None:
        self._head = {"id": answers.new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._with_usage = body.include_usage
        self._last: list[Json] = []  # the stream's last finish reason, which waits for the timings

    @abstractmethod
    def _content(self, part: Choice | Chunk, index: int) -> Json: ...

    def whole(self, reply: Reply) -> Json:
        choices = [self._choice(choice, index) for index, choice in enumerate(reply.choices)]
        facts = {"usage": _usage(reply.usage), "timings": timings(reply)}
        return self._head | {"object": self.whole_object, "choices": choices} | facts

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
        return [sse(error_body(error)), _DONE]

    def _choice(self, part: Choice | Chunk, index: int) -> Json:
        return {"index": index} | answers.ending_json("finish_reason", part.finish_reason) | self._content(part, index)

    def _event(self, choices: list[Json], **more: Json) -> bytes:
        return sse(self._head | {"object": self.chunk_object, "choices": choices} | more)


class _ChatWriter(_Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: _ChoicesBody, model: str) -> None:
        super().__init__(body, model)
        self._with_reasoning = body.include_reasoning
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
        logprobs = None if part.logprobs is None else {"content": list(map(answers.logprob_json, part.logprobs))}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


class _TextWriter(_Writer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: _ChoicesBody, model: str) -> None:
        super().__init__(body, model)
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
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": answers.arguments_text(call)},
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def error_body(error: ApiError) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


_ROUTES = [
    reply_route("/v1/chat/completions", ChatBody, _ChatWriter),
    reply_route("/v1/completions", CompletionBody, _TextWriter),
    Route("/v1/embeddings", _embed, methods=["POST"]),
    Route("/v1/models", _models),
    Route("/v1/models/{name:path}", _models),
]
# It also answers for every path that is no other protocol's.
PROTOCOL = Protocol("", _ROUTES, error_body)
