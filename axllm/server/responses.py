"""OpenAI's Responses API, without its stored state and hosted tools."""

import itertools
import time
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from axllm.base.messages import ToolCall
from axllm.base.results import Chunk, Reply
from axllm.server import answers, fields
from axllm.server.answers import ApiError, Json, Protocol, invalid, new_id, sse, timings, unsupported
from axllm.server.fields import Refused, ReplyBody, as_object
from axllm.server.openai import error_body
from axllm.server.service import reply_route

_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
# A response repeats these fields of its request. The values are for those that were not given.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}


class ResponsesBody(ReplyBody):
    refused = (
        Refused(
            "previous_response_id previous_response previous_input_messages conversation prompt background "
            "context_management",
            "This server keeps no state: send the whole conversation in `input`.",
        ),
    )
    objects = (*ReplyBody.objects, "text")

    input: Any = None
    instructions: str | None = None
    include: list[Any] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    response_format: fields.ResponseFormat = fields.named("text.format", "response_format")

    def chat(self) -> list[Json]:
        return read_input(self.input, self.instructions)

    def options(self) -> Json:
        options = super().options()
        if self.truncation:
            options.setdefault("trim", self.truncation == "auto")
        if "message.output_text.logprobs" in (self.include or ()):
            options.setdefault("logprobs", True)
        if isinstance(options.get("tools"), list):
            options["tools"] = [_function(as_object(f"tools[{at}]", x)) for at, x in enumerate(options["tools"])]
        return options


def _function(tool: Json) -> Json:
    """This API's other settings of a tool are not for the model to read."""
    if "function" in tool:
        return tool
    return {key: tool[key] for key in _FUNCTION_KEYS if tool.get(key) not in (None, False)}


def read_input(given: Any, instructions: str | None) -> list[Json]:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
    if not isinstance(items, list) or not (items or instructions):
        raise invalid("input", "text or a list of items, and not empty")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for at, item in enumerate(items):
        _add(messages, as_object(f"input[{at}]", item), f"input[{at}]")
    for message in messages:
        if "reasoning_content" in message:
            message["reasoning_content"] = "".join(message["reasoning_content"])
    return messages


def _add(messages: list[Json], item: Json, where: str) -> None:
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    if kind == "message":
        _add_message(messages, item, where)
    elif kind == "reasoning":
        if thought := _thought(item, where):
            _assistant_turn(messages).setdefault("reasoning_content", []).append(thought)
    elif kind == "function_call":
        call = {"id": item.get("call_id") or "", "name": item.get("name"), "arguments": item.get("arguments")}
        _assistant_turn(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        content = _parts(item.get("output"), f"{where}.output")
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
    else:
        raise unsupported(
            where,
            f"{where} has the type {kind!r:.40}, which is not supported. This server keeps no state and has no "
            "hosted tools: it takes message, reasoning, function_call and function_call_output items.",
        )


def _add_message(messages: list[Json], item: Json, where: str) -> None:
    """The library reads or refuses what it has beside its content, such as `images`."""
    rest = dict(item)
    for key in ("tool_calls", "reasoning_content"):
        if rest.pop(key, None):
            raise unsupported(where, f"{where} has {key!r}. On this route, calls and reasoning are items of their own.")
    content = _parts(rest.pop("content", None), f"{where}.content")
    if item.get("role") == "assistant":
        turn = _assistant_turn(messages)
        turn.update(rest)
        turn["content"] += content
    else:
        messages.append({"role": None} | rest | {"content": content})


def _assistant_turn(messages: list[Json]) -> Json:
    """A thought, text and calls are items of their own, but one turn to a chat template."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _parts(content: Any, where: str) -> list[Json]:
    """The library reads this API's text and picture parts as they are."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise invalid(where, "text or a list of parts")
    parts = []
    for at, part in enumerate(content):
        if as_object(f"{where}[{at}]", part).get("file_id"):
            raise unsupported(where, f"{where}[{at}] has a file_id, and this server keeps no files. Send a data URL.")
        parts.append({"type": "text", "text": part.get("refusal")} if part.get("type") == "refusal" else part)
    return parts


def _thought(item: Json, where: str) -> str:
    texts = [part.get("text") for part in _parts(item.get("content") or item.get("summary") or [], where)]
    return "\n".join(text for text in texts if isinstance(text, str))


async def _stored(request: Request) -> Response:
    raise ApiError(404, "This server stores no responses. It only takes POST /v1/responses.", "not_stored")


class _Writer(answers.Writer):
    """Builds a response's list of items, and notes each step as an event."""

    def __init__(self, body: ResponsesBody, model: str) -> None:
        repeated = {name: body.given.get(name, default) for name, default in _REPEATED.items()}
        self._items: list[Json] = []
        self._response = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        self._response |= repeated | {"store": False, "error": None, "incomplete_details": None, "usage": None}
        self._response |= {"status": "in_progress", "output": self._items}
        self._part: Json | None = None  # that of the last item, while it may still grow
        self._logprobs: list[Json] = []  # of the tokens since the last text
        self._events: list[bytes] = []  # not sent yet
        self._numbers = itertools.count()

    def whole(self, reply: Reply) -> Json:
        self.chunk(reply)
        self.end(reply)
        return self._response

    def start(self) -> list[bytes]:
        self._event("response.created", response=self._response)
        self._event("response.in_progress", response=self._response)
        return self._take_events()

    def chunk(self, chunk: Chunk | Reply) -> list[bytes]:
        self._logprobs += map(answers.logprob_json, chunk.logprobs or ())
        if chunk.reasoning:
            self._write("reasoning_text", chunk.reasoning)
        if chunk.text:
            self._write("output_text", chunk.text)
        for call in chunk.tool_calls:
            self._call(call)
        return self._take_events()

    def end(self, reply: Reply) -> list[bytes]:
        status = "completed" if reply.finish_reason in ("stop", "tool_calls") else "incomplete"
        if not self._items:  # an empty reply is still a message
            self._open_part("output_text")
        self._close_part(status)
        self._response |= {"status": status, "usage": _usage(reply), "timings": timings(reply)}
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._event(f"response.{status}", response=self._response)
        return self._take_events()

    def error(self, error: ApiError) -> list[bytes]:
        # The fields are documented beside `type`, but the Python client raises only if they are under `error`.
        body = error_body(error)
        self._event("error", **body["error"], **body)
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        self._event("response.failed", response=self._response)
        return self._take_events()

    def _write(self, kind: str, text: str) -> None:
        part = self._part if self._part and self._part["type"] == kind else self._open_part(kind)
        part["text"] += text
        self._item_event(f"{kind}.delta", content_index=0, delta=text, **self._move_logprobs(part))

    def _open_part(self, kind: str) -> Json:
        if kind == "output_text":
            self._open_item(id=new_id("msg_"), type="message", role="assistant", content=[])
            self._part = {"type": kind, "text": "", "annotations": [], "logprobs": []}
        else:
            self._open_item(id=new_id("rs_"), type="reasoning", summary=[], content=[])
            self._part = {"type": kind, "text": ""}
        self._item_event("content_part.added", content_index=0, part=self._part)
        return self._part

    def _close_part(self, status: str) -> None:
        part, self._part = self._part, None
        if part:
            self._move_logprobs(part)
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._item_event(f"{part['type']}.done", content_index=0, **whole)
            self._item_event("content_part.done", content_index=0, part=part)
            self._close_item(status=status, content=[part])

    def _move_logprobs(self, part: Json) -> Json:
        """Into the part, unless it is a thought. Returns those that have moved."""
        if "logprobs" not in part:
            return {}
        moved, self._logprobs = self._logprobs, []
        part["logprobs"] += moved
        return {"logprobs": moved}

    def _call(self, call: ToolCall) -> None:
        arguments = answers.arguments_text(call)
        self._open_item(id=new_id("fc_"), type="function_call", call_id=call.id, name=call.name, arguments="")
        self._item_event("function_call_arguments.delta", delta=arguments)
        self._item_event("function_call_arguments.done", name=call.name, arguments=arguments)
        self._close_item(status="completed", arguments=arguments)

    def _open_item(self, **item: Any) -> None:
        self._close_part("completed")
        self._items.append(item | {"status": "in_progress"})
        self._event("response.output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close_item(self, **filled: Any) -> None:
        self._items[-1] |= filled
        self._event("response.output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _item_event(self, step: str, **more: Any) -> None:
        self._event(f"response.{step}", output_index=len(self._items) - 1, item_id=self._items[-1]["id"], **more)

    def _event(self, kind: str, **more: Any) -> None:
        self._events.append(sse(more | {"type": kind, "sequence_number": next(self._numbers)}, kind))

    def _take_events(self) -> list[bytes]:
        events, self._events = self._events, []
        return events


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


_ROUTES = [
    reply_route("/v1/responses", ResponsesBody, _Writer),
    Route("/v1/responses/{rest:path}", _stored, methods=["GET", "POST", "DELETE"]),
]
PROTOCOL = Protocol("/v1/responses", _ROUTES, error_body)
