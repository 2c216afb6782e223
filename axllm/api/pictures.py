"""The pictures that --image, /image and a batch row add to a chat."""

from collections.abc import Sequence
from dataclasses import replace

from axllm.api.llm import LLM
from axllm.base.errors import InputError
from axllm.base.messages import Message
from axllm.base.pictures import Picture


def with_pictures(messages: list[Message], pictures: Sequence[Picture]) -> list[Message]:
    """With these pictures at the start of the first user message."""
    if not pictures:
        return messages
    first = next((at for at, message in enumerate(messages) if message.role == "user"), None)
    if first is None:
        raise InputError("Pictures go into a user message, and this chat has none.")
    message = replace(messages[first], content=(*pictures, *filter(None, messages[first].parts)))
    return [*messages[:first], message, *messages[first + 1 :]]


def check_pictures(llm: LLM, pictures: Sequence[Picture]) -> None:
    """Raises if the model takes no pictures, or not so many. No question need be typed or sent to learn that."""
    if pictures:
        llm.render(with_pictures([Message("user", "")], pictures))
