"""Ollama's routes: those that run a model, and those about the models, which never touch the device."""

import asyncio
import hashlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from functools import cache, partial
from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from axllm import __version__
from axllm.base.errors import AxllmError, ContextOverflowError
from axllm.base.files import encode_json
from axllm.base.results import Chunk, Reply
from axllm.chat.loading import load_text
from axllm.model.description import Model
from axllm.server.answers import ApiError, Json, Protocol, Writer, ending_json, json_response, logprob_json, timings
from axllm.server.fields import Body, EmbeddingBody, RawPrompt, Refused, ReplyBody
from axllm.server.models import Served
from axllm.server.service import service_of

# Clients compare this with Ollama's releases to choose the features that they use, so it cannot be our own number.
_API_VERSION = "0.12.11"
_A_CENTURY = 100 * 365 * 24 * 3600
_NO_TIME = re.compile(r"[+-]?0[0.hmsnuµ]*")  # such as "0", "0.0s" and "0m0s"
# Home Assistant writes the prompt and chooses the tools, by what is exposed. It reads our error aloud.
_ASSIST_ADVICE = (
    "Expose fewer devices, and fewer kinds of them, under Settings, Voice assistants. "
    "Or use a build with a larger context."
)
_template_reader = ThreadPoolExecutor(1, "axllm-show")  # one, since each reading loads a tokenizer


class _OllamaBody(ReplyBody):
    stream: bool = True
    keep_alive: Any = None  # seconds, or a duration such as "5m"
    truncate: bool | None = None

    def options(self) -> Json:
        return ({} if self.truncate is None else {"trim": self.truncate}) | super().options()


class ChatBody(_OllamaBody):
    """Ollama drops the oldest turns of a chat that does not fit, and goes on with a last message of the assistant's."""

    messages: list[Json] = Field(default_factory=list)
    truncate: bool = True
    continue_final_message: bool = True

    def chat(self) -> list[Json]:
        messages = list(map(_message, self.messages))
        if len(messages) > 1 and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()  # a placeholder for the reply, which may still begin with a thought
        return messages


def _comes_from_assist(body: Body) -> bool:
    """Home Assistant's agent, known by a tool that it offers for the home's devices."""
    return "HassTurnOn" in str(body.given.get("tools"))


def _message(message: Json) -> Json:
    """The library checks the rest, reads `images`, and matches results without an id to the calls in order."""
    given = {key: value for key, value in message.items() if value is not None}
    if isinstance(given.get("role"), str):
        given["role"] = given["role"].lower()
    return {"content": ""} | given  # the Python client leaves out empty text


class GenerateBody(_OllamaBody):
    refused = (
        Refused("context messages tools", "Send the conversation to /api/chat.", even_as_option=True),
        Refused("width height steps", "The models write only text."),
    )

    prompt: str = ""
    images: list[str] | None = None
    raw: bool = False

    def chat(self) -> list[Json] | RawPrompt:
        if self.raw and (self.given.get("system") or self.images):
            raise ApiError(400, "'system' and 'images' need the chat template, so 'raw' cannot have them.", param="raw")
        return RawPrompt(self.prompt) if self.raw else [{"role": "user", "content": self.prompt, "images": self.images}]


class EmbedBody(EmbeddingBody):
    input: str | list[str] = ""
    prompt: str = ""  # the old route's name for it. Ollama gives no vector if the two are mixed up.
    truncate: bool = True
    keep_alive: Any = None

    @property
    def texts(self) -> list[str]:
        given = self.input or []
        return ([given] if isinstance(given, str) else given) + ([self.prompt] if self.prompt else [])


class _ShowBody(Body):
    name: str | None = None  # the old name of `model`


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _line(value: Json) -> bytes:
    return encode_json(value) + b"\n"


class OllamaWriter(Writer):
    """Writes the answer to one request: for /api/chat if `chat`, else for /api/generate."""

    media_type = "application/x-ndjson"

    def __init__(self, model: str, chat: bool) -> None:
        self._model, self._chat = model, chat
        self._calls = 0
        # Clients parse every line as JSON, so neither a comment nor a blank line will do.
        self.keep_alive = _line(self.part(Chunk(0)))

    def whole(self, reply: Reply) -> Json:
        return self.part(reply) | _ending(reply)

    def chunk(self, chunk: Chunk) -> list[bytes]:
        has_news = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs
        return [_line(self.part(chunk))] if has_news else []

    def end(self, reply: Reply) -> list[bytes]:
        return [_line(self.part(Chunk(0)) | _ending(reply))]

    def error(self, error: ApiError) -> list[bytes]:
        return [_line(_error_body(error))]

    def part(self, part: Chunk | Reply) -> Json:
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


class _JsonWriter(OllamaWriter):
    """Frigate, for one, reads no `done_reason`. It would only report that the JSON is broken, and not why."""

    def __init__(self, model: str, chat: bool, served: Served) -> None:
        super().__init__(model, chat)
        self._served = served

    def whole(self, reply: Reply) -> Json:
        prompt_tokens, context = reply.usage.prompt_tokens, self._served.max_context
        if reply.finish_reason == "length" and context and prompt_tokens + reply.usage.completion_tokens >= context:
            message = (
                f"The prompt takes {prompt_tokens} of the context's {context} tokens, and the JSON did not fit "
                "in the rest. Shorten the prompt, or use a build with a larger context."
            )
            raise ApiError(400, message, "context_length_exceeded")
        return super().whole(reply)


async def _reply(request: Request, is_chat: bool) -> Response:
    body = await service_of(request).read(request, ChatBody if is_chat else GenerateBody)
    if not any(map(body.given.get, ("messages", "prompt", "images"))):
        name, reason = await _load_or_unload(request, body)
        return json_response(OllamaWriter(name, is_chat).part(Chunk(0)) | {"done": True, "done_reason": reason})
    served = service_of(request).models.find(body.model)
    writer = OllamaWriter if body.format is None else partial(_JsonWriter, served=served)
    try:
        return await service_of(request).answer(request, body, partial(writer, chat=is_chat))
    except ContextOverflowError as error:
        if not _comes_from_assist(body):
            raise
        raise ApiError(400, f"{error.problem} {_ASSIST_ADVICE}", "context_length_exceeded") from error


async def embed(request: Request, is_old_route: bool) -> Response:
    body = await service_of(request).read(request, EmbedBody)
    body.dimensions = body.dimensions or None  # 0 is all of them
    if is_old_route and len(body.texts) > 1:
        raise ApiError(400, "This route's answer holds one vector. Send several texts to /api/embed.", param="input")
    if not body.texts:
        name, _ = await _load_or_unload(request, body)
        return json_response({"embedding": []} if is_old_route else {"model": name, "embeddings": []})
    began = time.perf_counter()
    done = await service_of(request).embed(request, body, body.texts)
    seconds = time.perf_counter() - began
    if is_old_route:
        return json_response({"embedding": done.vectors[0].tolist()})
    answer = {"model": done.model, "embeddings": done.vectors.tolist(), "prompt_eval_count": done.prompt_tokens}
    times = {"total_duration": nanoseconds(seconds), "load_duration": nanoseconds(seconds - done.seconds)}
    return json_response(answer | times)


async def _load_or_unload(request: Request, body: _OllamaBody | EmbedBody) -> tuple[str, str]:
    """What a request without a prompt does. Gives the model's name, and which of the two it was."""
    service = service_of(request)
    served = service.models.find(body.model)
    if _NO_TIME.fullmatch(str(body.keep_alive)):
        await service.models.unload_if_idle(served)
        return served.name, "unload"
    await service.preload(request, served)
    return served.name, "load"


async def tags(request: Request) -> Response:
    entries = []
    for served in service_of(request).models.served:
        if served.kind == "speech":  # Ollama's clients offer every model in this list for chat
            continue
        try:
            capabilities = await _read_capabilities(served)
        except AxllmError:  # one damaged model must not hide the others; a request for it gets the error
            capabilities = []
        entries += [_entry(served, name) | {"capabilities": capabilities} for name in (served.name, *served.adapters)]
    return json_response({"models": entries})


async def ps(request: Request) -> Response:
    never = timestamp(time.time() + _A_CENTURY)  # no timer unloads a model
    loaded = [served for served in service_of(request).models.served if served.loaded]
    entries = []
    for served in loaded:
        memory = served.device_memory
        sizes = {"size": memory or served.size, "size_vram": memory, "context_length": served.max_context}
        entries.append(_entry(served, served.name) | sizes | {"expires_at": never})
    return json_response({"models": entries})


async def show(request: Request) -> Response:
    service = service_of(request)
    body = await service.read(request, _ShowBody)
    served = service.models.find(body.model or body.name)
    capabilities = await _read_capabilities(served)
    entry = _entry(served, served.name)
    family = entry["details"]["family"]
    facts = {"general.architecture": family}
    if isinstance(served.model, Model):
        facts[f"{family}.block_count"] = len(served.model.layer_kinds)
    if served.max_context:
        facts[f"{family}.context_length"] = served.max_context
    shared = {key: entry[key] for key in ("details", "modified_at")}
    return json_response(shared | {"model_info": facts, "capabilities": capabilities})


async def version(request: Request) -> Response:
    return json_response({"version": _API_VERSION, "axllm": __version__})


async def refuse_management(request: Request) -> Response:
    names = ", ".join(served.name for served in service_of(request).models.served if served.kind != "speech")
    raise ApiError(
        403,
        f"Clients cannot download, create, copy or delete models. Choose one that this server has: {names or 'none'}. "
        "For another, run 'axllm pull' on its machine, and name the model after 'axllm serve'.",
        "models_are_fixed",
    )


async def refuse_openai_url(request: Request) -> Response:
    raise ApiError(404, "Give a client of Ollama's API the server's URL without /v1.")


def _entry(served: Served, name: str) -> Json:
    model, modified = served.model, served.modified
    family = "whisper"
    if isinstance(model, Model):
        family = model.config.get("model_type", str) or model.tokenizer_family.lower() or "unknown"
    details = {"format": "axmodel" if model.compiled else "safetensors", "family": family, "families": [family]}
    tagged = name if ":" in name else f"{name}:latest"  # Open WebUI adds this tag before it looks a name up
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": timestamp(modified),
        "size": served.size,
        # It only has to tell models apart. Reading gigabytes from flash would make clients time out.
        "digest": hashlib.sha256(repr((name, served.size, modified)).encode()).hexdigest(),
        "details": details | dict.fromkeys(("parent_model", "parameter_size", "quantization_level"), ""),
    }


async def _read_capabilities(served: Served) -> list[str]:
    return await asyncio.wrap_future(_template_reader.submit(_capabilities, served))


@cache
def _capabilities(served: Served) -> list[str]:
    if served.kind != "chat":
        return ["embedding" if served.kind == "embedding" else "transcription"]
    assert isinstance(served.model, Model)
    _, template, _ = load_text(served.model, None, bool(served.settings.get("trust_remote_code")))
    abilities = {
        "completion": True,
        "vision": "image" in served.input_modalities,
        "tools": template.output.takes_tools,
        "thinking": template.output.can_think,
    }
    return [name for name, has in abilities.items() if has]


def _error_body(error: ApiError) -> Json:
    return {"error": error.message}


_ROUTES = [
    Route("/api/chat", partial(_reply, is_chat=True), methods=["POST"]),
    Route("/api/generate", partial(_reply, is_chat=False), methods=["POST"]),
    Route("/api/embed", partial(embed, is_old_route=False), methods=["POST"]),
    Route("/api/embeddings", partial(embed, is_old_route=True), methods=["POST"]),
    Route("/api/tags", tags),
    Route("/api/ps", ps),
    Route("/api/show", show, methods=["POST"]),
    Route("/api/version", version),
    Route("/v1/api/{rest:path}", refuse_openai_url, methods=["GET", "POST"]),
    *(
        Route(f"/api/{path}", refuse_management, methods=["POST", "DELETE", "HEAD"])
        for path in ("pull", "push", "create", "copy", "delete", "blobs/{digest}")
    ),
]
PROTOCOL = Protocol("/api/", _ROUTES, _error_body)
