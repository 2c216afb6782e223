"""From the items that the Responses API takes as `input` to a chat's messages."""

from typing import Any

from axllm.server.errors import ApiError
from axllm.server.field_values import as_object
from axllm.server.protocol import Json, unsupported
from axllm.text.messages import Message


def read_input(given: Any, instructions: str | None) -> list[Message]:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
    if not isinstance(items, list) or not (items or instructions):
        raise ApiError(400, "input must be text or a list of items, and not empty.", param="input")
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    for at, item in enumerate(items):
        _add(messages, as_object(f"input[{at}]", item), f"input[{at}]")
    for message in messages:
        if "reasoning_content" in message:
            message["reasoning_content"] = "".join(message["reasoning_content"])
    return messages


def _add(messages: list[Message], item: Json, where: str) -> None:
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


def _add_message(messages: list[Message], item: Json, where: str) -> None:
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


def _assistant_turn(messages: list[Message]) -> Message:
    """A thought, text and calls are items of their own, but one turn to a chat template."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _parts(content: Any, where: str) -> list[Json]:
    """The library reads this API's text and picture parts as they are."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ApiError(400, f"{where} must be text or a list of parts.", param=where)
    parts = []
    for at, part in enumerate(content):
        if as_object(f"{where}[{at}]", part).get("file_id"):
            raise unsupported(where, f"{where}[{at}] has a file_id, and this server keeps no files. Send a data URL.")
        parts.append({"type": "text", "text": part.get("refusal")} if part.get("type") == "refusal" else part)
    return parts


def _thought(item: Json, where: str) -> str:
    texts = [part.get("text") for part in _parts(item.get("content") or item.get("summary") or [], where)]
    return "\n".join(text for text in texts if isinstance(text, str))
