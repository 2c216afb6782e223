"""The files of /save and /load."""

import math
from pathlib import Path

from axllm.errors import InputError
from axllm.files import atomic_write, encode_json, read_json
from axllm.text.messages import Message, check_messages, pictures_of, plain_messages

_TEXT_ONLY, _WITH_PICTURES = 1, 2  # the format's versions; the second holds pictures as data URLs
_MAX_BYTES = 256 << 20


def save_chat(path: Path, messages: list[Message]) -> None:
    version = _WITH_PICTURES if any(map(pictures_of, messages)) else _TEXT_ONLY
    data = encode_json({"format": "axllm-chat", "version": version, "messages": plain_messages(messages)}, indent=1)
    if len(data) > _MAX_BYTES:
        raise InputError(f"The chat is larger than the {_MAX_BYTES >> 20} MiB that /load reads, so it was not saved.")
    with atomic_write(path) as file:
        file.write(data)


def load_chat(path: Path, encoding: str | None = None) -> list[Message]:
    """A saved chat, or a bare list of messages. It is a whole history, so it may hold more pictures than a request."""
    if encoding and path.is_file():
        with open(path, "rb") as file:
            if b'"axllm-chat"' in file.read(64):  # /save writes UTF-8, whatever --encoding says
                encoding = None
    saved = read_json(path, limit=_MAX_BYTES, encoding=encoding)
    messages = saved.get("messages") if isinstance(saved, dict) else saved
    return [] if messages == [] else check_messages(messages, folder=path.parent, max_pictures=math.inf)
