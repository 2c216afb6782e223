"""Anthropic's Messages API, its count of tokens and its list of models."""

import json
from datetime import datetime, timezone
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from axllm.base.messages import ToolCall
from axllm.base.results import Chunk, Reply
from axllm.server import answers, fields
from axllm.server.answers import ApiError, Json, Protocol, invalid, json_response, new_id, sse, timings, unsupported
from axllm.server.fields import EMPTY, Refused, ReplyBody, as_object, named
from axllm.server.service import reply_route, service_of

_STARTED = datetime.now(timezone.utc).isoformat(timespec="seconds")
_SIGNATURE = "unsigned"  # nothing checks it, but some clients send back only the thoughts that have one
_KEEP_THOUGHTS = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def _functions(tools: Any) -> list[Json]:
    if not isinstance(tools, list):
        raise invalid("tools", "a list")
    return [_function(as_object(f"tools[{at}]", tool), f"tools[{at}]") for at, tool in enumerate(tools)]


def _function(tool: Json, where: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported(where, f"{where} has the type {tool['type']!r:.40}. This server has only custom tools.")
    if tool.get("defer_loading"):
        raise unsupported(where, "'defer_loading' is not supported. Every tool is in the prompt from the start.")
    if tool.get("allowed_callers") not in (None, ["direct"]):
        raise unsupported(where, "'allowed_callers' is not supported. Only the model calls tools.")
    function = {key: tool[key] for key in ("name", "description", "strict") if tool.get(key)}
    if examples := tool.get("input_examples"):  # chat templates have no place of their own for them
        shown = f"Example inputs: {json.dumps(examples, ensure_ascii=False)}"
        function["description"] = f"{function.get('description', '')}\n{shown}".lstrip()
    return function | {"parameters": as_object(f"{where}.input_schema", tool.get("input_schema"))}


def _tool_choice(given: Any) -> Any:
    choice = as_object("tool_choice", given)
    if choice.get("type") == "tool":
        return {"name": choice.get("name")}
    if str(choice.get("type")) not in _TOOL_CHOICES:
        raise invalid("tool_choice.type", "auto, any, tool or none")
    return _TOOL_CHOICES[choice["type"]]


class MessagesBody(ReplyBody):
    refused = (
        Refused("container mcp_servers", "This server has no hosted tools."),
        Refused("context_management", "Use `trim`, or shorten the chat.", (*EMPTY, {"edits": []}, _KEEP_THOUGHTS)),
        Refused("output_config.task_budget", "Use `max_tokens`."),
    )
    objects = (*ReplyBody.objects, "thinking", "output_config", "tool_choice")

    messages: list[Any] = Field(default_factory=list)
    stop: Any = named("stop_sequences", "stop")
    tools: Annotated[Any, BeforeValidator(_functions)] = None
    tool_choice: Annotated[Any, BeforeValidator(_tool_choice)] = None
    one_call: bool | None = named("tool_choice.disable_parallel_tool_use")
    thinking_type: Literal["enabled", "adaptive", "disabled"] | None = named("thinking.type")
    thinking_display: Literal["summarized", "omitted"] | None = named("thinking.display")
    thinking_budget: Any = named("thinking.budget_tokens", "thinking_budget")
    response_format: fields.ResponseFormat = named("output_config.format", "output_format", "response_format")

    def chat(self) -> list[Json]:
        return read_messages(self.messages)

    def options(self) -> Json:
        options = super().options()
        if options.get("logprobs", False) is not False:
            raise unsupported("logprobs", "'logprobs' is not supported. This API's answer has no such part.")
        if self.given.get("thinking") and not self.thinking_type:
            raise invalid("thinking.type", "enabled, adaptive or disabled")
        # Clients that have not asked for a thought take the first block for the answer.
        options.setdefault("enable_thinking", self.thinking_type in ("enabled", "adaptive"))
        options.setdefault("continue_final_message", True)
        if self.one_call:
            options["parallel_tool_calls"] = False
        return options


class _Block(NamedTuple):
    role: str  # of the chat's message that it goes into
    fields: Json
    where: str


def read_messages(messages: list[Any]) -> list[Json]:
    """As in Anthropic's API, neighbours with one role are one turn. A tool's result is a message of its own."""
    blocks = [block for at, message in enumerate(messages) for block in _blocks_of(message, f"messages[{at}]")]
    chat: list[Json] = []
    for role, run in groupby(blocks, lambda block: block.role):
        if role == "tool":
            chat += [_result(block.fields, block.where) for block in run]
        elif role == "assistant":
            chat.append(_assistant_turn(list(run)))
        else:
            chat.append({"role": role, "content": [_part(block.fields, block.where) for block in run]})
    return chat


def _blocks_of(message: Any, where: str) -> list[_Block]:
    role = as_object(where, message).get("role")
    if role not in ("user", "assistant", "system"):
        raise invalid(f"{where}.role", "user, assistant or system")
    for key in ("tool_calls", "images", "reasoning_content"):
        if message.get(key):
            raise unsupported(where, f"{where} has {key!r}. On this route, that is a block in `content`.")
    return [
        _Block("tool" if role == "user" and block.get("type") == "tool_result" else role, block, place)
        for place, block in _content(message.get("content"), f"{where}.content").items()
    ]


def _content(content: Any, where: str) -> dict[str, Json]:
    """Its blocks, by their places in the body."""
    if isinstance(content, str) or content == []:
        return {where: {"type": "text", "text": content or ""}}
    if not isinstance(content, list):
        raise invalid(where, "text or a list of blocks")
    return {f"{where}[{at}]": as_object(f"{where}[{at}]", block) for at, block in enumerate(content)}


def _assistant_turn(blocks: list[_Block]) -> Json:
    parts, thoughts, calls = [], [], []
    for _, block, where in blocks:
        if block.get("type") == "thinking":
            thoughts.append(_text(block, "thinking", where))
        elif block.get("type") == "tool_use":
            arguments = as_object(f"{where}.input", block.get("input"))
            calls.append({"id": _text(block, "id", where), "name": _text(block, "name", where), "arguments": arguments})
        else:
            parts.append(_part(block, where))
    return {"role": "assistant", "content": parts, "reasoning_content": "\n".join(thoughts), "tool_calls": calls}


def _result(block: Json, where: str) -> Json:
    content = "" if block.get("content") is None else block["content"]
    parts = [_part(inner, place) for place, inner in _content(content, f"{where}.content").items()]
    if block.get("is_error"):  # chat templates have no such flag
        parts.insert(0, {"type": "text", "text": "Error:"})
    return {"role": "tool", "tool_call_id": _text(block, "tool_use_id", where), "content": parts}


def _part(block: Json, where: str) -> Json:
    if block.get("type") == "text":
        return {"type": "text", "text": _text(block, "text", where)}
    if block.get("type") == "image":
        return {"type": "image", "image": _picture_url(block, where)}
    raise unsupported(
        where,
        f"{where} has the type {block.get('type')!r:.40}, which is not supported there. This server takes text and "
        "image blocks, a user's tool_result, and the assistant's thinking and tool_use.",
    )


def _picture_url(block: Json, where: str) -> str:
    if block.get("transformations") not in (None, {}, {"oversized_image": "downsize"}):
        raise unsupported(where, f"{where} has transformations. Every picture is scaled to the build's size.")
    source = as_object(f"{where}.source", block.get("source"))
    if source.get("type") == "base64":  # the bytes tell the format
        return f"data:image/png;base64,{_text(source, 'data', f'{where}.source')}"
    if source.get("type") == "url":  # the library takes a data URL, and opens no other
        return _text(source, "url", f"{where}.source")
    raise unsupported(where, f"{where}.source must have the type base64. This server keeps no files.")


def _text(block: Json, key: str, where: str) -> str:
    if not isinstance(text := block.get(key), str):
        raise invalid(f"{where}.{key}", "text")
    return text


async def _count_tokens(request: Request) -> Response:
    service = service_of(request)
    body = await service.read(request, MessagesBody)
    return json_response({"input_tokens": await service.count_tokens(request, body)})


async def _models(request: Request) -> Response:
    """Those that can reply, on one page."""
    listed: Json = {}
    for served in service_of(request).models.served:
        facts = {"type": "model", "created_at": _STARTED, "lifecycle": "active", "max_input_tokens": served.max_context}
        if served.kind == "chat":
            listed |= {name: {"id": name, "display_name": name} | facts for name in (served.name, *served.adapters)}
    if "name" not in request.path_params:
        ends = {"first_id": next(iter(listed), None), "last_id": next(reversed(listed), None)}
        return json_response({"data": list(listed.values()), "has_more": False} | ends)
    if request.path_params["name"] not in listed:
        raise ApiError(404, f"This server's chat models are: {', '.join(listed) or 'none'}.", "model_not_found")
    return json_response(listed[request.path_params["name"]])


def _event(kind: str, **more: Any) -> bytes:
    return sse({"type": kind} | more, kind)


class _Writer(answers.Writer):
    """Builds a message's list of blocks, and notes each step as an event."""

    keep_alive = _event("ping")

    def __init__(self, body: MessagesBody, model: str) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._max_tokens, self._shows_thought = body.max_tokens, body.thinking_display != "omitted"
        self._blocks: list[Json] = []
        self._open: str | None = None  # the last block's type, while it may still grow
        self._events: list[bytes] = []  # not sent yet

    def whole(self, reply: Reply) -> Json:
        self.chunk(reply)
        self.end(reply)
        facts = {"usage": _usage(reply), "timings": timings(reply)}
        return self._head | {"content": self._blocks} | self._ending(reply) | facts

    def start(self) -> list[bytes]:
        """How much comes from the cache is not known yet. The last event's counts replace these."""
        usage = {"input_tokens": 0, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [_event("message_start", message=self._head | empty)]

    def chunk(self, chunk: Chunk | Reply) -> list[bytes]:
        if chunk.reasoning:
            self._write("thinking", chunk.reasoning if self._shows_thought else "")
        if chunk.text:
            self._write("text", chunk.text)
        for call in chunk.tool_calls:
            self._call(call)
        return self._take_events()

    def end(self, reply: Reply) -> list[bytes]:
        if not self._blocks:  # an empty reply is still a text
            self._write("text", "")
        self._close_block()
        ending = _event("message_delta", delta=self._ending(reply), usage=_usage(reply), timings=timings(reply))
        return [*self._take_events(), ending, _event("message_stop")]

    def error(self, error: ApiError) -> list[bytes]:
        return [sse(error_body(error), "error")]

    def _ending(self, reply: Reply) -> Json:
        if reply.finish_reason == "tool_calls":
            reason = "tool_use"
        elif reply.finish_reason == "stop":
            reason = "stop_sequence" if reply.stop_text else "end_turn"
        elif reply.finish_reason == "length" and len(reply.token_ids) < (self._max_tokens or 0):
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": reply.stop_text}

    def _write(self, kind: str, text: str) -> None:
        """A block of text or of thinking has its words under its type's name."""
        if self._open != kind:
            self._open_block({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        if text:
            self._blocks[-1][kind] += text
            self._block_event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _call(self, call: ToolCall) -> None:
        self._open_block({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        self._blocks[-1]["input"] = call.arguments
        self._block_event("delta", delta={"type": "input_json_delta", "partial_json": answers.arguments_text(call)})
        self._close_block()

    def _open_block(self, block: Json) -> None:
        self._close_block()
        self._blocks.append(block)
        self._open = block["type"]
        self._block_event("start", content_block=block)

    def _close_block(self) -> None:
        if self._open == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            self._block_event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            self._block_event("stop")
        self._open = None

    def _block_event(self, step: str, **more: Json) -> None:
        self._events.append(_event(f"content_block_{step}", index=len(self._blocks) - 1, **more))

    def _take_events(self) -> list[bytes]:
        events, self._events = self._events, []
        return events


def _usage(reply: Reply) -> Json:
    """Unlike OpenAI's, this API's `input_tokens` leaves out those from the cache."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
    }


def error_body(error: ApiError) -> Json:
    # Clients look for Anthropic's own words to learn that they must shorten a chat.
    preface = "The prompt is too long. " if error.code == "context_length_exceeded" else ""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": preface + error.message}}


_ROUTES = [
    reply_route("/v1/messages", MessagesBody, _Writer),
    Route("/v1/messages/count_tokens", _count_tokens, methods=["POST"]),
]
# OpenAI's API has the same paths, and gets them unless the client is Anthropic's.
_MODELS_ROUTES: list[Route] = [
    answers.HeaderRoute("/v1/models", _models),
    answers.HeaderRoute("/v1/models/{name:path}", _models),
]
PROTOCOL = Protocol("/v1/messages", _ROUTES, error_body)
MODELS = Protocol("/v1/models", _MODELS_ROUTES, error_body, header="anthropic-version")
