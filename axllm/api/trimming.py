"""Leaving a chat's oldest turns out of a prompt that would not fit, or would be slow to read."""

from contextlib import suppress
from typing import TYPE_CHECKING

from axllm.base.errors import ContextOverflowError
from axllm.base.messages import Message, count_instructions
from axllm.base.options import Options

if TYPE_CHECKING:
    from axllm.api.requests import Rendered, RequestBuilder

ANY_QUESTION = Message("user", "?")  # stands for one that is not known yet
_QUESTION_SHARE = 16  # one part in so many of the room is left for the question
_LEAST_TURN = 32  # tokens of a short question and its answer


def room_for_prompt(limit: int, options: Options) -> int:
    """The most tokens that a trimmed prompt should have, which leaves some of the context for the reply."""
    return limit - min(options.max_tokens or limit, limit // 4)


def trim(requests: "RequestBuilder", messages: list[Message], options: Options) -> tuple["Rendered", list[Message]]:
    """The prompt, and the messages that are in it.

    The earlier turns alone decide where it starts, unless the last turn is long. So a conversation can read them
    before the question comes, and needs no record of where it has trimmed.
    """
    room, starts = room_for_prompt(requests.limit, options), turn_starts(messages)
    if len(starts) == 1:
        return requests.render_within_context(messages, options), messages
    earlier, last_turn = messages[: starts[-1]], messages[starts[-1] :]
    with suppress(ContextOverflowError):
        room_before_question = room
        if can_stay_quick(requests, earlier, options):
            room, room_before_question = min(room, requests.prefill_limit), min(room, requests.last_prefill_start)
        room_before_question -= room_before_question // _QUESTION_SHARE
        _, planned = _fill(requests, [*earlier, ANY_QUESTION], options, room_before_question)
        kept = planned[:-1] + last_turn
        chat = requests.render_within_context(kept, options)
        if len(chat.ids) <= room:
            return chat, kept
    return _fill(requests, messages, options, room)


def can_stay_quick(requests: "RequestBuilder", messages: list[Message], options: Options) -> bool:
    """Whether what is never left out, the instructions and the tools, leaves room for a turn that is read in chunks."""
    opening = requests.render_within_context([*_starting_at(messages, len(messages)), ANY_QUESTION], options)
    return len(opening.ids) + _LEAST_TURN <= requests.last_prefill_start


def _fill(
    requests: "RequestBuilder", messages: list[Message], options: Options, room: int
) -> tuple["Rendered", list[Message]]:
    """Begin with the last turn alone, which must fit, and move the start back for as long as the prompt has room."""
    starts = turn_starts(messages)
    kept = _starting_at(messages, starts[-1])
    chat = requests.render_within_context(kept, options)
    spare = min(room, requests.reach(messages)) - len(chat.ids)
    # So many recent turns are as good as sure to fit, although their size is only an estimate.
    recent = _turn_within(requests, messages, starts, spare // 3)
    for turn in _rounded_down(recent):
        more = _starting_at(messages, starts[turn])
        if len(more) == len(kept):
            continue
        try:
            longer = requests.render_within_context(more, options)
        except ContextOverflowError:
            break
        if len(longer.ids) > room:
            break
        chat, kept = longer, more
    return chat, kept


def _starting_at(messages: list[Message], start: int) -> list[Message]:
    return [message for message in messages[:start] if message.role == "system"] + messages[start:]


def turn_starts(messages: list[Message]) -> list[int]:
    """A turn is a user's message with all that answers it."""
    questions = (at for at, message in enumerate(messages) if message.role == "user")
    return sorted({count_instructions(messages), *questions})


def _turn_within(requests: "RequestBuilder", messages: list[Message], starts: list[int], tokens: int) -> int:
    """The number of the earliest turn that begins within about so many tokens before the last turn."""
    for turn in range(len(starts) - 1, 0, -1):
        tokens -= sum(map(requests.size_of, messages[starts[turn - 1] : starts[turn]]))
        if tokens < 0:
            return turn
    return 0


def _rounded_down(turn: int) -> list[int]:
    """A turn's number, rounded down to multiples of 1, 2, 4 and so on: 13 gives 13, 12, 8 and 0.

    A prompt that starts at a new place has to be read again. Round numbers stay the same while the chat grows,
    so the start moves only now and then.
    """
    return sorted({turn - turn % 2**power for power in range(turn.bit_length() + 1)}, reverse=True)
