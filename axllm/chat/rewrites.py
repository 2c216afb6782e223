"""Other ways to write the same chat, for a template that refuses it or would leave a part of it out.

Each rewrite keeps every text and call, in its order. None looks at what a text says, only at whether it is empty.
"""

from collections.abc import Callable
from itertools import groupby

from axllm.chat import chatml
from axllm.chat.chatml import Turn

Rewrite = Callable[[list[Turn]], list[Turn]]


def _one_system_message(messages: list[Turn]) -> list[Turn]:
    count = _count_instructions(messages)
    return [_joined(messages[:count]), *messages[count:]] if count > 1 else messages


def _later_systems_as_user(messages: list[Turn]) -> list[Turn]:
    """They stay in their place, so what comes before them is still cached."""
    count = _count_instructions(messages)
    return messages[:count] + [_as_user(x) if x["role"] == "system" else x for x in messages[count:]]


def _stray_results_as_user(messages: list[Turn]) -> list[Turn]:
    turns: list[Turn] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        stray = are_results and not (turns and "tool_calls" in turns[-1])
        turns += chatml.results_as_user_turns(run) if stray else run
    return turns


def _instructions_as_user(messages: list[Turn]) -> list[Turn]:
    count = _count_instructions(messages)
    if count == len(messages):  # the model would answer them as a question
        return messages
    return [*map(_as_user, messages[:count]), *messages[count:]]


def _user_first(messages: list[Turn]) -> list[Turn]:
    """For a chat that opens with the assistant's greeting."""
    count = _count_instructions(messages)
    if count == len(messages) or messages[count]["role"] != "assistant":
        return messages
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def _alternating(messages: list[Turn]) -> list[Turn]:
    runs: list[list[Turn]] = []
    for message in messages:
        previous = runs[-1][-1] if runs else {}
        if previous.get("role") == message["role"] in ("user", "assistant") and "tool_calls" not in previous:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) if len(run) > 1 else run[0] for run in runs]


def _one_call_a_turn(messages: list[Turn]) -> list[Turn]:
    """Each call is followed by its result. Calls that lack results stay together."""
    turns: list[Turn] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        calls = message.get("tool_calls", [])
        results = messages[at : at + len(calls)]
        if len(calls) < 2 or [result["role"] for result in results] != ["tool"] * len(calls):
            turns.append(message)
            continue
        at += len(calls)
        for call, result in zip(calls, results, strict=True):
            turns += [message | {"tool_calls": [call]}, result]
            message = {"role": message["role"], "content": ""}
    return turns


def _text_before_calls(messages: list[Turn]) -> list[Turn]:
    turns: list[Turn] = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            turns.append({key: value for key, value in message.items() if key != "tool_calls"})
            turns.append({"role": message["role"], "content": "", "tool_calls": message["tool_calls"]})
        else:
            turns.append(message)
    return turns


def _count_instructions(messages: list[Turn]) -> int:
    return next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _as_user(message: Turn) -> Turn:
    return message | {"role": "user"}


def _joined(messages: list[Turn]) -> Turn:
    first, *others = messages
    # Templates take all that stands before the end of a thought for reasoning, and drop it.
    later = [
        chatml.split_reasoning({"content": x["content"]})[1] if x["role"] == "assistant" else x["content"]
        for x in others
    ]
    return messages[-1] | {"content": chatml.join("\n\n", list(filter(None, [first["content"], *later])))}


# In the order in which they apply. Those that make user turns come before the one that joins neighbours.
REWRITES: tuple[Rewrite, ...] = (
    _one_system_message,
    _later_systems_as_user,
    _stray_results_as_user,
    _instructions_as_user,
    _user_first,
    _alternating,
    _one_call_a_turn,
    _text_before_calls,
)


def rewrite(messages: list[Turn], rewrites: list[Rewrite]) -> list[Turn]:
    for change in rewrites:
        messages = change(messages)
    return messages


def needed_rewrites(messages: list[Turn], accepted: Callable[[list[Turn]], bool]) -> list[Rewrite] | None:
    """Rewrites that make the chat accepted, none of which could be left out. None if they do not help."""
    chosen: list[Rewrite] = []
    changed, untried = messages, iter(REWRITES)
    while not accepted(changed):
        change = next((change for change in untried if change(changed) != changed), None)
        if change is None:
            return None
        chosen.append(change)
        changed = change(changed)
    for change in reversed(chosen[:-1]):
        others = [other for other in chosen if other is not change]
        if accepted(rewrite(messages, others)):
            chosen = others
    return chosen
