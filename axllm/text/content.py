"""A message's content: its text, and the pictures and videos among it.

Checked content is a string if it has no picture. Otherwise it is a list of parts, in the caller's order:

    {"type": "text", "text": str}
    {"type": "image", "image": Picture}
    {"type": "video", "video": [Picture, ...], "fps": float}
"""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from axllm.errors import InputError
from axllm.inputs.pictures import Picture, open_picture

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
