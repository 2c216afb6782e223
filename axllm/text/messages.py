"""Check OpenAI-style messages and tools, and put them in the one form that templates expect."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from axllm.errors import InputError
from axllm.files import parse_json
from axllm.inputs.pictures import Picture
from axllm.text.content import MAX_PICTURES, ContentReader, is_list, map_pictures
from axllm.text.content import pictures_of as pictures_of
from axllm.text.content import text_of as text_of
from axllm.text.schema_forms import parts

Message = dict[str, Any]
Tool = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # as DeepSeek, vLLM and Ollama name it
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input")  # as OpenAI, Llama, LangChain and Anthropic name them


@dataclass(frozen=True)
class ToolCall:
    """A function that the model wants called."""

    id: str
    name: str
    arguments: dict[str, Any]


def plain_json(value: Any, what: str) -> Any:
    """A copy of `value` that is known to be JSON of bounded depth."""
    try:
        return parse_json(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} must be JSON: {error}.") from error


def check_messages(
    messages: Any, *, allow_paths: bool = True, folder: Path | None = None, max_pictures: float = MAX_PICTURES
) -> list[Message]:
    """Checking twice is harmless.

    A picture's relative path starts at `folder`. Without `allow_paths`, no file is opened: that is for a server.
    """
    if not is_list(messages) or not messages:
        raise InputError("messages must be a list like [{'role': 'user', 'content': 'Hello'}], and not empty.")
    reader = ContentReader(allow_paths, folder, max_pictures)
    checked = [_message(message, f"messages[{index}]", reader) for index, message in enumerate(messages)]
    return _results_in_order(checked)


def plain_messages(messages: list[Message]) -> list[Message]:
    """Checked messages as JSON that `check_messages` takes back, with data URLs for their pictures."""
    return [map_pictures(message, Picture.data_url) for message in messages]


def count_instructions(messages: list[Message]) -> int:
    """How many system messages the chat begins with. Trimming and resetting keep them."""
    return next((at for at, x in enumerate(messages) if _ROLES.get(x["role"]) != "system"), len(messages))


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """With this system prompt in front, if there is one and the messages have none of their own."""
    if system is None or (messages and messages[0]["role"] == "system"):
        return messages
    reader = ContentReader(allow_paths=False)
    return [_message({"role": "system", "content": system}, "The system prompt", reader), *messages]


def _message(message: Any, where: str, reader: ContentReader) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{where} needs a role, one of {', '.join(_ROLES)}.")
    content = reader.read(message, where)
    if not content and message.get("content") is None and role != "assistant":
        raise InputError(f"{where} has no content.")
    if not isinstance(content, str) and role not in ("user", "tool"):  # templates would drop it
        raise InputError(f"{where} has a picture, which only a user's or a tool's message may have.")
    checked: Message = {"role": _ROLES[role], "content": content}
    reasoning = next(filter(None, map(message.get, _REASONING_KEYS)), None)
    name = message.get("tool_name") or message.get("name")  # Ollama's and OpenAI's
    extras = {"reasoning_content": reasoning, "name": name, "tool_call_id": message.get("tool_call_id")}
    checked |= {key: value for key, value in extras.items() if value and isinstance(value, str)}
    older_call = message.get("function_call")  # OpenAI's form before it had tools
    if calls := message.get("tool_calls") or (older_call and [older_call]):
        if not is_list(calls):
            raise InputError(f"{where}.tool_calls must be a list.")
        checked["tool_calls"] = [_tool_call(call, f"{where}.tool_calls") for call in calls]
    return checked


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates print no ids, so the model matches results to calls by their order alone."""
    runs = [list(run) for _, run in groupby(messages, lambda message: message["role"])]
    for turns, results in pairwise(runs):
        calls = [call for turn in turns for call in turn.get("tool_calls", ())]
        if not calls or results[0]["role"] != "tool":
            continue
        answers, others = _match_results(calls, results)
        results[:] = [answers[place] for place in sorted(answers)] + others
        # A call that has no result goes last, or it would seem to have the next one's.
        answered = {id(calls[place]) for place in answers}
        for turn in turns:
            turn.get("tool_calls", []).sort(key=lambda call: id(call) not in answered)
    return [message for run in runs for message in run]


def _match_results(calls: list[dict[str, Any]], results: list[Message]) -> tuple[dict[int, Message], list[Message]]:
    """The results by their call's place, and those left over. They match by id, else by name, else in order."""
    answers: dict[int, Message] = {}
    ids, names = [call["id"] for call in calls], [call["function"]["name"] for call in calls]
    for key, labels in (("tool_call_id", ids), ("name", names)):
        waiting, unmatched = defaultdict[str | None, deque[int]](deque), []
        for place, label in enumerate(labels):
            if place not in answers:
                waiting[label].append(place)
        for result in results:
            if places := waiting[result.get(key)]:
                answers[places.popleft()] = result
            else:
                unmatched.append(result)
        results = unmatched
    free = [place for place in range(len(calls)) if place not in answers]
    return answers | dict(zip(free, results, strict=False)), results[len(free) :]


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    if isinstance(call, ToolCall):
        call = {"id": call.id, "name": call.name, "arguments": call.arguments}
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"Each of {where} needs a function with a name.")
    arguments: Any = next(filter(None, map(function.get, _ARGUMENTS_KEYS)), {})
    if isinstance(arguments, str):  # OpenAI sends JSON text; templates want the object
        try:
            arguments = parse_json(arguments)
        except ValueError as error:
            raise InputError(f"The arguments in {where} are not valid JSON: {error}.") from error
    function = {"name": function["name"], "arguments": plain_json(arguments, f"The arguments in {where}")}
    return {"id": str(call.get("id", "")), "type": "function", "function": function}


def check_tools(tools: Any) -> list[Tool]:
    """Each tool as {"type": "function", "function": {...}}. It may be given bare, or as a Python function."""
    if not is_list(tools):
        raise InputError("tools must be a list of functions or their descriptions.")
    checked = []
    for index, tool in enumerate(plain_json([_describe(x) if callable(x) else x for x in tools], "tools")):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise InputError(f"tools[{index}] must describe a function with a name.")
        if not isinstance(function.get("parameters") or {}, dict) or function.keys() & {"input_schema", "inputSchema"}:
            raise InputError(f"tools[{index}] must give its JSON schema as an object named 'parameters'.")
        for part in parts(function.get("parameters")):
            if isinstance(part.get("type"), str) and "," in part["type"]:  # as Ollama's Python client writes a union
                part["type"] = sorted(name.strip() for name in part["type"].split(","))
        checked.append(tool if "function" in tool else {"type": "function", "function": tool})
    names = [tool["function"]["name"] for tool in checked]
    for tool, name in zip(tools, names, strict=True):
        if callable(tool) and names.count(name) > 1:
            raise InputError(f"Two tools are named {name}, so a call could mean either.")
    return checked


def _describe(function: Callable[..., Any]) -> Tool:
    from axllm.text.function_tools import FunctionTool

    return FunctionTool(function).description
