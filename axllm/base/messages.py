"""A chat's messages and tools as frozen values, and the one place where a caller's dicts are parsed into them."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypeGuard, cast

import numpy as np

from axllm.base.errors import InputError
from axllm.base.files import parse_json
from axllm.base.pictures import Picture, open_picture

MAX_PICTURES = 128  # in one request; each frame of a video counts
DEFAULT_FPS = 2.0  # what Qwen's models and the vendor's runtime sample videos at

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Clip:
    """A video, as its frames."""

    frames: tuple[Picture, ...]
    fps: float


Part = str | Picture | Clip


@dataclass(frozen=True)
class ToolCall:
    """A function that the model wants called."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # a JSON schema, or empty
    listing: dict[str, Any]  # for the chat template, as the caller wrote it: {"type": "function", "function": {...}}


@dataclass(frozen=True)
class Message:
    role: Role
    content: str | tuple[Part, ...]  # parts only if there is a picture among them
    reasoning: str = ""
    name: str = ""
    tool_call_id: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> list[Picture | Clip]:
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def pictures(self) -> list[Picture]:
        """With each frame of its videos."""
        return [picture for part in self.media for picture in (part.frames if isinstance(part, Clip) else [part])]

    def with_preface(self, text: str) -> "Message":
        """With a paragraph before its first text, or else after its pictures."""
        if isinstance(self.content, str):
            return replace(self, content=f"{text}\n\n{self.content}")
        at = next((at for at, part in enumerate(self.content) if isinstance(part, str)), len(self.content))
        return replace(self, content=(*self.content[:at], f"{text}\n\n", *self.content[at:]))

    def as_dict(self, convert: Callable[[Picture], Any] = lambda picture: picture) -> dict[str, Any]:
        """As templates, histories and saved chats have it. `convert` gives what stands for each picture."""

        def part_as_dict(part: Part) -> dict[str, Any]:
            if isinstance(part, str):
                return {"type": "text", "text": part}
            if isinstance(part, Clip):
                return {"type": "video", "video": [convert(frame) for frame in part.frames], "fps": part.fps}
            return {"type": "image", "image": convert(part)}

        content = self.content if isinstance(self.content, str) else [part_as_dict(part) for part in self.content]
        extras = {
            "reasoning_content": self.reasoning,
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ],
        }
        return {"role": self.role, "content": content} | {key: value for key, value in extras.items() if value}


def count_instructions(messages: Sequence[Message]) -> int:
    """How many system messages the chat begins with. Trimming and resetting keep them."""
    return next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))


def with_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    """With this system prompt in front, if there is one and the messages have none of their own."""
    if system is None or count_instructions(messages):
        return list(messages)
    parser = _MessageParser(allow_paths=False, folder=None, max_pictures=MAX_PICTURES)
    return [parser.parse({"role": "system", "content": system}, "The system prompt"), *messages]


def with_pictures(messages: list[Message], pictures: Sequence[Picture]) -> list[Message]:
    """With these pictures at the start of the first user message."""
    if not pictures:
        return messages
    first = next((at for at, message in enumerate(messages) if message.role == "user"), None)
    if first is None:
        raise InputError("Pictures go into a user message, and this chat has none.")
    message = replace(messages[first], content=(*pictures, *filter(None, messages[first].parts)))
    return [*messages[:first], message, *messages[first + 1 :]]


def parse_messages(
    messages: object, *, allow_paths: bool = True, folder: Path | None = None, max_pictures: float = MAX_PICTURES
) -> list[Message]:
    """A `Message` among the dicts is taken as it is.

    A picture's relative path starts at `folder`. Without `allow_paths`, no file is opened: that is for a server.
    """
    if not is_list(messages) or not messages:
        raise InputError("messages must be a list like [{'role': 'user', 'content': 'Hello'}], and not empty.")
    parser = _MessageParser(allow_paths, folder, max_pictures)
    parsed = [x if isinstance(x, Message) else parser.parse(x, f"messages[{at}]") for at, x in enumerate(messages)]
    return _results_in_order(parsed)


def parse_tools(tools: object) -> list[Tool]:
    """Each is a Python function, or a dict in OpenAI's format, with or without the outer {"function": ...}."""
    if not is_list(tools):
        raise InputError("tools must be a list of functions or their descriptions.")
    parsed = [tool if isinstance(tool, Tool) else _tool(tool, f"tools[{at}]") for at, tool in enumerate(tools)]
    names = [tool.name for tool in parsed]
    for tool, name in zip(tools, names, strict=True):
        if callable(tool) and names.count(name) > 1:
            raise InputError(f"Two tools are named {name}, so a call could mean either.")
    return parsed


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


def plain_json(value: Any, what: str) -> Any:
    """A copy of `value` that is known to be JSON of bounded depth."""
    try:
        return parse_json(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} must be JSON: {error}.") from error


_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # as DeepSeek, vLLM and Ollama name it
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input")  # as OpenAI, Llama, LangChain and Anthropic name them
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


class _MessageParser:
    """For the messages of one request, whose pictures it counts."""

    def __init__(self, allow_paths: bool, folder: Path | None, max_pictures: float) -> None:
        self._allow_paths, self._folder, self._max_pictures = allow_paths, folder, max_pictures
        self._count = 0

    def parse(self, message: Any, where: str) -> Message:
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or role not in _ROLES:
            raise InputError(f"{where} needs a role, one of {', '.join(_ROLES)}.")
        if unread := _unread_keys(message):
            raise InputError(f"{where} has {unread[0]!r}, which is not supported. Put text and pictures in 'content'.")
        content = self._content(message, where)
        if not content and message.get("content") is None and role != "assistant":
            raise InputError(f"{where} has no content.")
        if not isinstance(content, str) and role not in ("user", "tool"):  # templates would drop it
            raise InputError(f"{where} has a picture, which only a user's or a tool's message may have.")
        older_call = message.get("function_call")  # OpenAI's form before it had tools
        calls = message.get("tool_calls") or ([older_call] if older_call else [])
        if not is_list(calls):
            raise InputError(f"{where}.tool_calls must be a list.")
        return Message(
            cast(Role, "system" if role == "developer" else role),
            content,
            reasoning=_text_under(message, *_REASONING_KEYS),
            name=_text_under(message, "tool_name", "name"),  # Ollama's and OpenAI's
            tool_call_id=_text_under(message, "tool_call_id"),
            tool_calls=tuple(_tool_call(call, f"{where}.tool_calls") for call in calls),
        )

    def _content(self, message: Mapping[str, Any], where: str) -> str | tuple[Part, ...]:
        # Ollama's `images` have no place among the text. Models are trained with the picture first.
        images, content = message.get("images"), message.get("content")
        parts: list[Part] = [*self._open_all(images, f"{where}.images")] if _is_given(images) else []
        if is_list(content):
            parts += [self._part(part, f"{where}.content[{at}]") for at, part in enumerate(content)]
        elif content is not None and not isinstance(content, str):
            raise InputError(f"{where}.content must be text or a list of parts.")
        elif content:
            parts.append(content)
        if refusal := _text_under(message, "refusal"):  # where OpenAI puts such an answer
            parts.append(refusal)
        texts = [part for part in parts if isinstance(part, str)]
        return "\n".join(texts) if len(texts) == len(parts) else tuple(parts)

    def _part(self, part: Any, where: str) -> Part:
        if not isinstance(part, Mapping):
            raise InputError(f"{where} must be a part like {{'type': 'text', 'text': ...}}, not {type(part).__name__}.")
        kind = part.get("type")
        is_text = part.get("text") or (kind not in (*_IMAGE_TYPES, *_VIDEO_TYPES) and "text" in part)
        if is_text and any(_is_given(part.get(key)) for key in (*_PICTURE_KEYS, "images")):
            raise InputError(f"{where} has both text and a picture. Give each a part of its own.")
        if kind in _IMAGE_TYPES:
            return self._open(_image_source(part, where), where)
        if kind in _VIDEO_TYPES:
            return self._video(part, where)
        text = part.get("refusal" if kind == "refusal" else "text")
        if not isinstance(text, str):
            raise InputError(
                f"{where} is a part of type {kind!r:.40} without text; "
                "only 'text', 'image_url', 'image' and 'video' parts are supported."
            )
        return text

    def _video(self, part: Mapping[str, Any], where: str) -> Clip:
        frames = part.get("video")
        if frames is None or not _is_picture_list(frames) or not len(frames):
            raise InputError(
                f"{where} is a {part['type']!r} part without a list of frames. Video files and URLs are not read: "
                "send {'type': 'video', 'video': [frame, ...], 'fps': 2}."
            )
        fps: Any = DEFAULT_FPS if part.get("fps") is None else part["fps"]
        if isinstance(fps, bool) or not isinstance(fps, Real) or not 0.001 <= fps <= 1000:  # type: ignore[operator]
            raise InputError(f"{where}.fps must be a number from 0.001 to 1000.")
        return Clip(tuple(self._open_all(frames, f"{where}.video")), float(fps))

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


def _text_under(message: Mapping[str, Any], *keys: str) -> str:
    value = next(filter(None, map(message.get, keys)), "")
    return value if isinstance(value, str) else ""


def _tool_call(call: Any, where: str) -> ToolCall:
    call = vars(call) if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"Each of {where} needs a function with a name.")
    arguments: Any = next(filter(None, map(function.get, _ARGUMENTS_KEYS)), {})
    if isinstance(arguments, str):  # OpenAI sends JSON text; templates want the object
        try:
            arguments = parse_json(arguments)
        except ValueError as error:
            raise InputError(f"The arguments in {where} are not valid JSON: {error}.") from error
    return ToolCall(str(call.get("id", "")), function["name"], plain_json(arguments, f"The arguments in {where}"))


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates print no ids, so the model matches results to calls by their order alone."""
    runs = [list(run) for _, run in groupby(messages, lambda message: message.role)]
    for turns, results in pairwise(runs):
        calls = [call for turn in turns for call in turn.tool_calls]
        if not calls or results[0].role != "tool":
            continue
        answers, others = _match_results(calls, results)
        results[:] = [answers[place] for place in sorted(answers)] + others
        # A call that has no result goes last, or it would seem to have the next one's.
        answered = {id(calls[place]) for place in answers}
        for at, turn in enumerate(turns):
            turns[at] = replace(turn, tool_calls=tuple(sorted(turn.tool_calls, key=lambda x: id(x) not in answered)))
    return [message for run in runs for message in run]


def _match_results(calls: list[ToolCall], results: list[Message]) -> tuple[dict[int, Message], list[Message]]:
    """The results by their call's place, and those left over. They match by id, else by name, else in order."""
    answers: dict[int, Message] = {}
    ids, names = [call.id for call in calls], [call.name for call in calls]
    for key, labels in (("tool_call_id", ids), ("name", names)):
        waiting, unmatched = defaultdict[str, deque[int]](deque), []
        for place, label in enumerate(labels):
            if place not in answers:
                waiting[label].append(place)
        for result in results:
            if places := getattr(result, key) and waiting[getattr(result, key)]:
                answers[places.popleft()] = result
            else:
                unmatched.append(result)
        results = unmatched
    free = [place for place in range(len(calls)) if place not in answers]
    return answers | dict(zip(free, results, strict=False)), results[len(free) :]


def _tool(given: Any, where: str) -> Tool:
    if callable(given):
        from axllm.base.tools import FunctionTool

        given = FunctionTool(given).description
    listing = plain_json(given, "tools")
    function = listing.get("function", listing) if isinstance(listing, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise InputError(f"{where} must describe a function with a name.")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or function.keys() & {"input_schema", "inputSchema"}:
        raise InputError(f"{where} must give its JSON schema as an object named 'parameters'.")
    _split_unions(parameters)
    if "function" not in listing:
        listing = {"type": "function", "function": function}
    return Tool(function["name"], parameters, listing)


def _split_unions(parameters: dict[str, Any]) -> None:
    """Ollama's Python client writes the type of a parameter that is a union as "integer, number"."""
    properties = parameters.get("properties")
    for schema in properties.values() if isinstance(properties, dict) else ():
        if isinstance(schema, dict) and isinstance(schema.get("type"), str) and "," in schema["type"]:
            schema["type"] = sorted(name.strip() for name in schema["type"].split(","))
