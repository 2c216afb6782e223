"""Ollama's routes that run a model, translated onto the inner request."""

import re
import time
from datetime import datetime, timezone
from functools import partial
from time import perf_counter
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from axllm.base.files import encode_json
from axllm.base.results import Chunk, Reply
from axllm.server.answers import timings
from axllm.server.field_tables import Api
from axllm.server.fields import read_options
from axllm.server.protocol import ApiError, Json, Shape, ending_json, json_response, logprob_json
from axllm.server.service import Ask, service_of


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _line(value: Json) -> bytes:
    return encode_json(value) + b"\n"


class OllamaWriter:
    """Writes the answer to one request: for /api/chat if `chat`, else for /api/generate."""

    media_type = "application/x-ndjson"

    def __init__(self, model: str, chat: bool) -> None:
        self._model, self._chat = model, chat
        self._calls = 0
        # Clients parse every line as JSON, so neither a comment nor a blank line will do.
        self.keep_alive = _line(self._part(Chunk(0)))

    def whole(self, reply: Reply) -> Json:
        return self._part(reply) | _ending(reply)

    def nothing(self, reason: str) -> Json:
        """The answer to a request that only loads or unloads a model."""
        return self._part(Chunk(0)) | {"done": True, "done_reason": reason}

    def start(self) -> list[bytes]:
        return []

    def chunk(self, chunk: Chunk) -> list[bytes]:
        has_news = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs
        return [_line(self._part(chunk))] if has_news else []

    def end(self, reply: Reply) -> list[bytes]:
        return [_line(self._part(Chunk(0)) | _ending(reply))]

    def error(self, error: ApiError) -> list[bytes]:
        return [_line({"error": error.message})]

    def _part(self, part: Chunk | Reply) -> Json:
        answer: Json = {"model": self._model, "created_at": timestamp(time.time()), "done": False}
        if part.logprobs:
            answer["logprobs"] = list(map(logprob_json, part.logprobs))
        extras: Json = {"thinking": part.reasoning} if part.reasoning else {}
        if not self._chat:
            return answer | {"response": part.text} | extras
        for call in part.tool_calls:
            # Ollama numbers a call inside its function, and Open WebUI looks for the number beside it.
            function = {"index": self._calls, "name": call.name, "arguments": call.arguments}
            extras.setdefault("tool_calls", []).append({"id": call.id, "index": self._calls, "function": function})
            self._calls += 1
        return answer | {"message": {"role": "assistant", "content": part.text} | extras}


def _ending(reply: Reply) -> Json:
    usage, stats = reply.usage, reply.stats
    # Clients divide the count by this. The first token counts at the others' rate, or at its own if it is alone.
    writing_time = stats.time_per_output_token * usage.completion_tokens or stats.time_to_first_token
    return {
        "done": True,
        **ending_json("done_reason", "stop" if reply.finish_reason == "tool_calls" else reply.finish_reason),
        "total_duration": nanoseconds(stats.queue_time + stats.total_time),
        "load_duration": nanoseconds(stats.queue_time),  # the wait for the model, and for a turn on it
        "prompt_eval_count": usage.prompt_tokens,
        "prompt_eval_cached_count": usage.cached_tokens,
        "prompt_eval_duration": nanoseconds(stats.time_to_first_token),
        "eval_count": usage.completion_tokens,
        "eval_duration": nanoseconds(writing_time),
        "dropped_messages": reply.dropped_messages,
        "timings": timings(reply),
    }


_NO_TIME = re.compile(r"[+-]?0[0.hmsnuµ]*")  # such as "0", "0.0s" and "0m0s"


class _Body(Shape):
    model: str | None = None
    keep_alive: Any = None  # seconds, or a duration such as "5m"


class _ChatBody(_Body):
    messages: list[Json] | None = None
    stream: bool | None = None


class _GenerateBody(_Body):
    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None
    stream: bool | None = None


class _EmbedBody(_Body):
    input: str | list[str] | None = None
    prompt: str | None = None  # the old route's name for it. Ollama gives no vector if the two are mixed up.

    @property
    def texts(self) -> list[str]:
        given = self.input or []
        return ([given] if isinstance(given, str) else given) + ([self.prompt] if self.prompt else [])


async def chat(request: Request) -> Response:
    service = service_of(request)
    given = await service.read_body(request, with_pictures=True)
    body = _ChatBody.parse(given)
    ask = Ask(given, Api.OLLAMA_CHAT, body.stream is not False)
    if not body.messages:
        name, reason = await _load_or_unload(request, body)
        return json_response(OllamaWriter(name, chat=True).nothing(reason))
    # Ollama drops the oldest turns of a chat that does not fit, and goes on with a last message of the assistant's.
    ask.options = {"trim": True, "continue_final_message": True} | ask.options
    ask.messages = list(map(_message, body.messages))
    if len(ask.messages) > 1 and ask.messages[-1] == {"role": "assistant", "content": ""}:
        ask.messages.pop()  # a placeholder for the reply, which may still begin with a thought
    return await service.answer(request, ask, partial(OllamaWriter, chat=True))


def _message(message: Json) -> Json:
    """The library checks the rest, reads `images`, and matches results without an id to the calls in order."""
    given = {key: value for key, value in message.items() if value is not None}
    if isinstance(given.get("role"), str):
        given["role"] = given["role"].lower()
    return {"content": ""} | given  # the Python client leaves out empty text


async def generate(request: Request) -> Response:
    service = service_of(request)
    given = await service.read_body(request, with_pictures=True)
    body = _GenerateBody.parse(given)
    ask = Ask(given, Api.OLLAMA_GENERATE, body.stream is not False)
    if not body.prompt and not body.images:
        name, reason = await _load_or_unload(request, body)
        return json_response(OllamaWriter(name, chat=False).nothing(reason))
    if body.raw and (body.system or body.images):
        raise ApiError(400, "'system' and 'images' need the chat template, so they cannot go with 'raw'.", param="raw")
    if body.raw:
        ask.prompt = body.prompt
    else:
        ask.messages = [{"role": "user", "content": body.prompt or "", "images": body.images}]
    return await service.answer(request, ask, partial(OllamaWriter, chat=False))


async def embed(request: Request) -> Response:
    given = await service_of(request).read_body(request)
    body = _EmbedBody.parse(given)
    return json_response(await _embed(request, given, body))


async def old_embeddings(request: Request) -> Response:
    given = await service_of(request).read_body(request)
    body = _EmbedBody.parse(given)
    if len(body.texts) > 1:
        raise ApiError(400, "This route's answer holds one vector. Send several texts to /api/embed.", param="input")
    vectors = (await _embed(request, given, body))["embeddings"]
    return json_response({"embedding": vectors[0] if vectors else []})


async def _embed(request: Request, given: Json, body: _EmbedBody) -> Json:
    options = {"truncate": True} | read_options(given, Api.OLLAMA_EMBED)  # Ollama's default
    if options.get("dimensions") == 0:  # all of them
        del options["dimensions"]
    if not body.texts:
        name, _ = await _load_or_unload(request, body)
        return {"model": name, "embeddings": []}
    began = perf_counter()
    done = await service_of(request).embed(request, body.model, body.texts, **options)
    seconds = perf_counter() - began
    return {
        "model": done.model,
        "embeddings": done.vectors.tolist(),
        "total_duration": nanoseconds(seconds),
        "load_duration": nanoseconds(seconds - done.seconds),
        "prompt_eval_count": done.prompt_tokens,
    }


async def _load_or_unload(request: Request, body: _Body) -> tuple[str, str]:
    """What a request without a prompt does. Gives the model's name, and which of the two it was."""
    service = service_of(request)
    name = service.models.find(body.model).name
    if _NO_TIME.fullmatch(str(body.keep_alive)):
        await service.unload(name)
        return name, "unload"
    await service.preload(request, name)
    return name, "load"


ROUTES = [
    Route("/api/chat", chat, methods=["POST"]),
    Route("/api/generate", generate, methods=["POST"]),
    Route("/api/embed", embed, methods=["POST"]),
    Route("/api/embeddings", old_embeddings, methods=["POST"]),
]
