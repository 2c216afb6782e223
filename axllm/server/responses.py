"""OpenAI's Responses API, without its stored state and hosted tools."""

import itertools
import time
from copy import deepcopy
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from axllm.base.messages import ToolCall
from axllm.base.results import Choice, Chunk, Reply
from axllm.server import answers, fields
from axllm.server.answers import ApiError, Json, invalid, new_id, sse, timings, unsupported
from axllm.server.fields import Refused, ReplyBody, as_object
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

    @property
    def truncates(self) -> bool:
        return self.truncation == "auto"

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


class _Output:
    """Builds a response's list of items. Each step returns the events that tell a client about it."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self._part: Json | None = None  # that of the last item, while it may still grow
        self._logprobs: list[Json] = []  # of the tokens since the last text

    def add(self, new: Chunk | Choice) -> list[Json]:
        self._logprobs += map(answers.logprob_json, new.logprobs or ())
        events = []
        if new.reasoning:
            events += self._write("reasoning_text", new.reasoning)
        if new.text:
            events += self._write("output_text", new.text)
        for call in new.tool_calls:
            events += self._close("completed") + self._call(call)
        return events

    def finish(self, status: str) -> list[Json]:
        opening = [] if self.items else self._open("output_text")  # an empty reply is still a message
        return opening + self._close(status)

    def _write(self, kind: str, text: str) -> list[Json]:
        events = [] if self._part and self._part["type"] == kind else self._close("completed") + self._open(kind)
        assert self._part
        self._part["text"] += text
        more = {"logprobs": self._take_logprobs(self._part)} if kind == "output_text" else {}
        return [*events, self._event(f"{kind}.delta", content_index=0, delta=text, **more)]

    def _open(self, kind: str) -> list[Json]:
        if kind == "output_text":
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
            self._part = {"type": kind, "text": "", "annotations": [], "logprobs": []}
        else:
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
            self._part = {"type": kind, "text": ""}
        return [self._begin(item), self._event("content_part.added", content_index=0, part=deepcopy(self._part))]

    def _close(self, status: str) -> list[Json]:
        part, self._part = self._part, None
        if part is None:
            return []
        if part["type"] == "output_text":
            self._take_logprobs(part)
        whole = {key: part[key] for key in ("text", "logprobs") if key in part}
        return [
            self._event(f"{part['type']}.done", content_index=0, **whole),
            self._event("content_part.done", content_index=0, part=part),
            self._end(status, content=[part]),
        ]

    def _call(self, call: ToolCall) -> list[Json]:
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        arguments = answers.arguments_text(call)
        return [
            self._begin(item),
            self._event("function_call_arguments.delta", delta=arguments),
            self._event("function_call_arguments.done", name=call.name, arguments=arguments),
            self._end("completed", arguments=arguments),
        ]

    def _take_logprobs(self, part: Json) -> list[Json]:
        taken, self._logprobs = self._logprobs, []
        part["logprobs"] += taken
        return taken

    def _begin(self, item: Json) -> Json:
        self.items.append(item | {"status": "in_progress"})
        return self._item_event("added")

    def _end(self, status: str, **filled: object) -> Json:
        self.items[-1] = self.items[-1] | filled | {"status": status}  # a copy, so that earlier events keep theirs
        return self._item_event("done")

    def _item_event(self, step: str) -> Json:
        return {"type": f"response.output_item.{step}", "output_index": len(self.items) - 1, "item": self.items[-1]}

    def _event(self, step: str, **more: object) -> Json:
        place = {"output_index": len(self.items) - 1, "item_id": self.items[-1]["id"]}
        return {"type": f"response.{step}"} | place | more


class _Writer(answers.Writer):
    def __init__(self, body: ResponsesBody, model: str) -> None:
        repeated = {name: body.given.get(name, default) for name, default in _REPEATED.items()}
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= repeated | {"store": False, "error": None, "incomplete_details": None, "usage": None}
        self._output = _Output()
        self._numbers = itertools.count()

    def whole(self, reply: Reply) -> Json:
        self._output.add(reply)
        self._output.finish(_status(reply))
        return self._finished(reply)

    def start(self) -> list[bytes]:
        response = self._response("in_progress")
        return self._send([{"type": f"response.{name}", "response": response} for name in ("created", "in_progress")])

    def chunk(self, chunk: Chunk) -> list[bytes]:
        return self._send(self._output.add(chunk))

    def end(self, reply: Reply) -> list[bytes]:
        events = self._output.finish(_status(reply))
        return self._send([*events, {"type": f"response.{_status(reply)}", "response": self._finished(reply)}])

    def error(self, error: ApiError) -> list[bytes]:
        # The fields are documented beside `type`, but the Python client raises only if they are under `error`.
        event = error.body["error"] | error.body | {"type": "error"}
        failed = self._response("failed") | {"error": {"code": "server_error", "message": error.message}}
        return self._send([event, {"type": "response.failed", "response": failed}])

    def _send(self, events: list[Json]) -> list[bytes]:
        return [sse(event | {"sequence_number": next(self._numbers)}, event["type"]) for event in events]

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": self._output.items}

    def _finished(self, reply: Reply) -> Json:
        status = _status(reply)
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        facts = {"incomplete_details": details, "usage": _usage(reply), "timings": timings(reply)}
        return self._response(status) | facts


def _status(reply: Reply) -> str:
    return "completed" if reply.finish_reason in ("stop", "tool_calls") else "incomplete"


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


ROUTES = [
    reply_route("/v1/responses", ResponsesBody, _Writer),
    Route("/v1/responses/{rest:path}", _stored, methods=["GET", "POST", "DELETE"]),
]
