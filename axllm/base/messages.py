"""A chat's messages: their text, their pictures, and the calls among them.

Checked content is a string if it has no picture. Otherwise it is a list of parts, in the caller's order:

    {"type": "text", "text": str}
    {"type": "image", "image": Picture}
    {"type": "video", "video": [Picture, ...], "fps": float}
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from axllm.base.errors import InputError
from axllm.base.files import parse_json
from axllm.base.pictures import Picture, open_picture
from axllm.grammar.schema import parts

MAX_PICTURES = 128  # in one request; each frame of a video counts
DEFAULT_FPS = 2.0  # what Qwen's models and the vendor's runtime sample videos at

Part = dict[str, Any]

_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64")  # as OpenAI's API and transformers name the source
_VIDEO_TYPES = ("video", "video_url", "input_video")
_PICTURE_KEYS = ("image", "image_url", "image_urls", "video", "videos", "video_url")
# What other APIs and templates take beside a message's content. It would not reach the model.
_UNREAD_KEYS = (
    *(*_PICTURE_KEYS, "audio", "audios", "input_audio"),
    *("file", "files", "attachments", "experimental_attachments", "documents"),
    *("tools", "toolCalls", "toolInvocations", "tool_responses"),
)
_NAMES_OF_CONTENT = ("text", "contents")  # in other APIs. Beside content, they are only a client's own notes.


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


class ContentReader:
    """Checks the content of one request's messages, and counts their pictures."""

    def __init__(self, allow_paths: bool, folder: Path | None = None, max_pictures: float = MAX_PICTURES) -> None:
        self._allow_paths, self._folder, self._max_pictures = allow_paths, folder, max_pictures
        self._count = 0

    def read(self, message: Mapping[str, Any], where: str) -> str | list[Part]:
        if unread := _unread_keys(message):
            raise InputError(f"{where} has {unread[0]!r}, which is not supported. Put text and pictures in 'content'.")
        # Ollama's `images` have no place among the text. Models are trained with the picture first.
        images = message.get("images")
        pictures = self._open_all(images, f"{where}.images") if _is_given(images) else []
        parts: list[Part] = [{"type": "image", "image": picture} for picture in pictures]

        content = message.get("content")
        if is_list(content):
            parts += [self._part(part, f"{where}.content[{at}]") for at, part in enumerate(content or ())]
        elif content is not None and not isinstance(content, str):
            raise InputError(f"{where}.content must be text or a list of parts.")
        elif content:
            parts.append({"type": "text", "text": content})
        if isinstance(refusal := message.get("refusal"), str) and refusal:  # where OpenAI puts such an answer
            parts.append({"type": "text", "text": refusal})
        return parts if any(part["type"] != "text" for part in parts) else _join_text(parts)

    def _part(self, part: Any, where: str) -> Part:
        if not isinstance(part, Mapping):
            raise InputError(f"{where} must be a part like {{'type': 'text', 'text': ...}}, not {type(part).__name__}.")
        kind = part.get("type")
        is_text = part.get("text") or (kind not in (*_IMAGE_TYPES, *_VIDEO_TYPES) and "text" in part)
        if is_text and any(_is_given(part.get(key)) for key in (*_PICTURE_KEYS, "images")):
            raise InputError(f"{where} has both text and a picture. Give each a part of its own.")
        if kind in _IMAGE_TYPES:
            return {"type": "image", "image": self._open(_image_source(part, where), where)}
        if kind in _VIDEO_TYPES:
            return self._video(part, where)
        text = part.get("refusal" if kind == "refusal" else "text")
        if not isinstance(text, str):
            raise InputError(
                f"{where} is a part of type {kind!r:.40} without text; "
                "only 'text', 'image_url', 'image' and 'video' parts are supported."
            )
        return {"type": "text", "text": text}

    def _video(self, part: Mapping[str, Any], where: str) -> Part:
        frames = part.get("video")
        if frames is None or not _is_picture_list(frames) or not len(frames):
            raise InputError(
                f"{where} is a {part['type']!r} part without a list of frames. Video files and URLs are not read: "
                "send {'type': 'video', 'video': [frame, ...], 'fps': 2}."
            )
        fps: Any = DEFAULT_FPS if part.get("fps") is None else part["fps"]
        if isinstance(fps, bool) or not isinstance(fps, Real) or not 0.001 <= fps <= 1000:  # type: ignore[operator]
            raise InputError(f"{where}.fps must be a number from 0.001 to 1000.")
        return {"type": "video", "video": self._open_all(frames, f"{where}.video"), "fps": float(fps)}

    def _open_all(self, sources: Any, where: str) -> list[Picture]:
        if not _is_picture_list(sources):
            raise InputError(f"{where} must be a list of pictures.")
        self._check_room(len(sources))
        return [self._open(source, f"{where}[{at}]") for at, source in enumerate(sources)]

    def _open(self, source: Any, where: str) -> Picture:
        if isinstance(source, Picture):  # it was counted when it was opened. A long history may hold any number.
            return source
        self._check_room(1)
        self._count += 1
        return open_picture(source, allow_paths=self._allow_paths, folder=self._folder, name=f"the picture in {where}")

    def _check_room(self, more: int) -> None:
        if self._count + more > self._max_pictures:
            raise InputError(
                f"The messages have at least {self._count + more} pictures and frames, "
                f"and the limit is {self._max_pictures}."
            )


def _is_given(value: Any) -> bool:
    """Clients send null, false, 0 or something empty for what they do not use."""
    return bool(value) if isinstance(value, int | Sequence | Mapping) else value is not None


def _unread_keys(message: Mapping[str, Any]) -> list[str]:
    keys = [*_UNREAD_KEYS, *(() if _is_given(message.get("content")) else _NAMES_OF_CONTENT)]
    parts, content = message.get("parts"), message.get("content")
    if not (isinstance(content, str) and isinstance(parts, list) and parts == [{"type": "text", "text": content}]):
        keys.append("parts")  # some clients send the same text both ways
    return [key for key in keys if _is_given(message.get(key))]


def _is_picture_list(value: Any) -> bool:
    return is_list(value) or (isinstance(value, np.ndarray) and value.ndim == 4)


def _image_source(part: Mapping[str, Any], where: str) -> Any:
    sources = [part[key] for key in _IMAGE_KEYS if part.get(key) is not None]
    sources = [source.get("url") if isinstance(source, Mapping) else source for source in sources]
    if len(sources) != 1 or sources[0] is None:
        raise InputError(
            f"{where} needs one picture: {{'type': 'image_url', 'image_url': {{'url': ...}}}} "
            "or {'type': 'image', 'image': ...}."
        )
    return sources[0]


def _join_text(parts: list[Part]) -> str:
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def text_of(message: Mapping[str, Any]) -> str:
    """A checked message's text, without its pictures."""
    content = message["content"]
    return content if isinstance(content, str) else _join_text(content)


def pictures_of(message: Mapping[str, Any]) -> list[Picture]:
    """A checked message's pictures and video frames, in order."""
    pictures = []
    for part in [] if isinstance(message["content"], str) else message["content"]:
        if part["type"] == "image":
            pictures.append(part["image"])
        elif part["type"] == "video":
            pictures.extend(part["video"])
    return pictures


def map_pictures(message: dict[str, Any], change: Callable[[Picture], Any]) -> dict[str, Any]:
    """A copy of a checked message, with `change(picture)` in the place of each picture and frame."""

    def changed(part: Part) -> Part:
        if part["type"] == "image":
            return part | {"image": change(part["image"])}
        if part["type"] == "video":
            return part | {"video": [change(frame) for frame in part["video"]]}
        return part

    content = message["content"]
    return message | {"content": content if isinstance(content, str) else [changed(part) for part in content]}


def with_preface(message: dict[str, Any], text: str) -> dict[str, Any]:
    """A copy of a checked message, with a paragraph before its first text, or else after its pictures."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": f"{text}\n\n{content}"}
    at = next((at for at, part in enumerate(content) if part["type"] == "text"), len(content))
    return message | {"content": [*content[:at], {"type": "text", "text": f"{text}\n\n"}, *content[at:]]}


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
    from axllm.base.tools import FunctionTool

    return FunctionTool(function).description
