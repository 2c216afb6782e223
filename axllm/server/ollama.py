"""Ollama's routes that run a model, translated onto the inner request."""

import re
from functools import partial
from time import perf_counter
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from axllm.server.errors import ApiError, json_response
from axllm.server.field_tables import Api
from axllm.server.fields import read_options
from axllm.server.ollama_answers import OllamaWriter, nanoseconds
from axllm.server.protocol import Json, Shape
from axllm.server.service import Ask, service_of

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
