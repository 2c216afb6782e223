"""Drop a chat's oldest turns until it fits. A turn goes whole, and its pictures with it."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from axllm.api.prompts import PromptBuilder, Rendered
from axllm.decoding.options import Options
from axllm.errors import ContextOverflowError
from axllm.text.messages import Message, count_instructions


def room_for_prompt(limit: int, options: Options) -> int:
    """The most tokens that a trimmed prompt should have, which leaves some of the context for the reply."""
    return limit - min(options.max_tokens or limit, limit // 4)


def without_oldest(messages: list[Message], count: int) -> list[Message]:
    """System messages always stay, wherever they stand, and do not count."""
    others = [at for at, message in enumerate(messages) if message["role"] != "system"]
    dropped = set(others[:count])
    return [message for at, message in enumerate(messages) if at not in dropped]


def trim(prompts: PromptBuilder, messages: list[Message], options: Options) -> tuple[Rendered, int]:
    """The chat that fits, and how many messages were dropped."""
    room = room_for_prompt(prompts.limit, options)

    def from_turn(cut: int) -> tuple[Rendered, int]:
        dropped = sum(message["role"] != "system" for message in messages[:cut])
        return prompts.render(without_oldest(messages, dropped), options), dropped

    for cut in _cuts(prompts, messages, options, room):
        with suppress(ContextOverflowError):
            chat, dropped = from_turn(cut)
            if len(chat.ids) <= room:
                return chat, dropped
    chat, dropped = from_turn(_turns(messages)[-1])
    if len(chat.ids) > prompts.limit:
        raise ContextOverflowError(len(chat.ids), prompts.limit)
    return chat, dropped


def _turns(messages: list[Message]) -> list[int]:
    questions = (at for at, message in enumerate(messages) if message["role"] == "user")
    return sorted({count_instructions(messages), *questions})


def _cuts(prompts: PromptBuilder, messages: list[Message], options: Options, room: int) -> Iterator[int]:
    """Places to drop whole turns up to. The first drops nothing.

    They lie half the free space apart, counted from the start. So the next turns cut at the same place,
    and reuse the prefix again.
    """
    first = count_instructions(messages)
    yield first
    fixed = len(prompts.opening(messages[:first], options).ids)  # with the tools, and all that the template adds
    space = room - fixed
    stride = (min(room, prompts.reach(messages)) - fixed) // 2
    sizes = prompts.sizes_of(messages)
    left, since = sum(sizes[first:]), 0
    for start, stop in pairwise(_turns(messages)[:-1]):
        left, since = left - sum(sizes[start:stop]), since + sum(sizes[start:stop])
        if since >= stride:
            since = 0
            if left <= 2 * space:  # else it cannot fit, and is not worth rendering
                yield stop
