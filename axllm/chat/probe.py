"""What a chat template can do, learnt once for a model by rendering a few small chats.

Its source would not tell: Phi-4-mini's template mentions `tools`, but only as a field of a message.
"""

import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import TYPE_CHECKING

from axllm.base.errors import AxllmError
from axllm.base.messages import Message, Tool, ToolCall, parse_tools
from axllm.chat.reply_formats import QWEN_JSON, REPLY_FORMATS, ReplyFormat
from axllm.chat.reply_parser import ReplyStream
from axllm.chat.turns import Turn, as_parts
from axllm.tokenizer.tokenizer import REPLY_TAGS, TOOL_CALL, Tokenizer

if TYPE_CHECKING:
    from axllm.chat.template import ChatTemplate


def _ferry_tool(**properties: dict[str, str]) -> Tool:
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return parse_tools([{"name": "find_ferry", "description": "Finds a ferry", "parameters": schema}])[0]


_QUESTION = Message("user", "When is the ferry?")
_ANSWER = Message("assistant", "At nine")
_HARBOUR = "Old Quay"
_TOOL = _ferry_tool(
    harbour={"type": "string", "description": "Where from", "pattern": "Any Quay"},
    seats={"type": "integer", "description": "How many"},
)
_CALL = ToolCall("call00000", _TOOL.name, {"harbour": _HARBOUR, "seats": 2})
_CALLING = Message("assistant", "", tool_calls=(_CALL,))
_CALLING_TWICE = Message("assistant", "", tool_calls=(_CALL, replace(_CALL, id="call00001")))
_RESULT = Message("tool", "At nine", name=_CALL.name, tool_call_id=_CALL.id)
_LONG_CHAT = [*[_QUESTION, _ANSWER] * 20, _QUESTION]
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_ASKS_FOR_QWEN_JSON = re.compile(rf'{TOOL_CALL}\s*\{{"name"')
_SAYS_HOW_TO_CALL = re.compile("call|invo[ck]|respon|reply|answer|format", re.IGNORECASE)


@dataclass(frozen=True)
class InputFacts:
    """What a template takes."""

    takes_parts: bool  # content may be a list of parts
    needs_parts: bool  # it must be: SmolVLM's template drops a plain string
    keeps_long_chats: bool
    lists_tools: bool  # and asks for calls that can be read; otherwise the model is told Qwen's format
    writes_calls: dict[bool, bool]  # by whether the request has tools, since a model may have a template for each
    abridges_schemas: bool
    hidden_names: list[str]  # Gemma 4's first template skips a property that is named like a keyword


@dataclass(frozen=True)
class OutputFacts:
    """What a template writes."""

    reply_format: ReplyFormat
    takes_tools: bool  # in its own way or in Qwen's
    turn_ends: set[int]  # the control tokens that come straight after an answer, and after a call
    can_think: bool  # it has a switch for thinking, or opens every reply with a thought
    thinks_by_default: bool  # false if that switch is off until it is set
    question_opening: str  # what stands before a user's text
    reply_opening_tokens: dict[bool | None, int]  # by the switch for thinking


def probe_input(template: "ChatTemplate", tokenizer: Tokenizer) -> InputFacts:
    def write(chat: list[Message], tools: list[Tool], in_parts: bool, open_reply: bool = True) -> str:
        turns: list[Turn] = [message.as_dict() for message in chat]
        if in_parts:
            turns = [turn | {"content": as_parts(turn["content"])} for turn in turns]
        try:
            return template.run(turns, [tool.listing for tool in tools], thinking=None, open_reply=open_reply)
        except AxllmError:  # a missing or broken template is reported when somebody chats
            return ""

    from_parts = "" if template.is_built_in else write([_QUESTION], [], in_parts=True)
    takes_parts = _QUESTION.text in from_parts and str(as_parts(_QUESTION.text)) not in from_parts
    needs_parts = takes_parts and _QUESTION.text not in write([_QUESTION], [], in_parts=False)

    long_chat = write(_LONG_CHAT, [], needs_parts)
    writes_calls = {
        bool(tools): _HARBOUR in write([_QUESTION, _CALLING, _RESULT], tools, needs_parts) for tools in ([], [_TOOL])
    }
    listing = write([_QUESTION], [_TOOL], needs_parts)
    lists_tools = _TOOL.name in listing
    if lists_tools and writes_calls[True]:
        called = write([_QUESTION, _CALLING], [_TOOL], needs_parts, open_reply=False)
        lists_tools = _format_of_call(listing, called) is not None
    elif lists_tools and not _ASKS_FOR_QWEN_JSON.search(listing):
        # A bare list will do for a model that knows Qwen's tags. Any other model has to be told that format.
        usual_hints = _SAYS_HOW_TO_CALL.findall(write([_QUESTION], [], needs_parts))
        lists_tools = len(_SAYS_HOW_TO_CALL.findall(listing)) <= len(usual_hints) and TOOL_CALL in tokenizer.controls
    odd_tool = _ferry_tool(**{name: {"type": "string", "description": f"Named {name}"} for name in _KEYWORDS})
    odd_listing = write([_QUESTION], [odd_tool], needs_parts)
    return InputFacts(
        takes_parts=takes_parts,
        needs_parts=needs_parts,
        keeps_long_chats=long_chat.count(_QUESTION.text) + long_chat.count(_ANSWER.text) >= len(_LONG_CHAT),
        lists_tools=lists_tools,
        writes_calls=writes_calls,
        abridges_schemas=lists_tools and "Any Quay" not in listing,
        hidden_names=[name for name in _KEYWORDS if f"Named {name}" not in odd_listing],
    )


def probe_output(template: "ChatTemplate", tokenizer: Tokenizer) -> OutputFacts:
    def write(*chat: Message, tools: bool = False, thinking: bool | None = None, open_reply: bool = False) -> str:
        try:
            return template.render(chat, [_TOOL] if tools else None, thinking, open_reply=open_reply)
        except AxllmError:
            return ""

    prompts = {switch: write(_QUESTION, thinking=switch, open_reply=True) for switch in (None, True, False)}
    answered = write(_QUESTION, _ANSWER, _QUESTION)
    called = write(_QUESTION, _CALLING, tools=True)

    prompt_with_tools = write(_QUESTION, tools=True, open_reply=True)
    endings = [answered.partition(_ANSWER.text)[2]]
    if reply_format := _format_of_call(prompt_with_tools, called):
        called_twice = write(_QUESTION, _CALLING_TWICE, tools=True)
        reply_format = replace(reply_format, parallel=called_twice.count(_HARBOUR) > called.count(_HARBOUR))
        endings.append(called.rpartition(_HARBOUR)[2].rpartition(reply_format.closing)[2])
    else:
        reply_format = QWEN_JSON
    leading_space = write(_QUESTION, _ANSWER).startswith(f"{prompts[None]} {_ANSWER.text}")

    def tokens_added(prompt: str, without: str) -> int:
        ids = tokenizer.encode(prompt)
        return len(ids) - len(commonprefix([ids, tokenizer.encode(without)]))  # noqa: RUF071

    before_first, _, rest = answered.partition(_QUESTION.text)
    before_second = rest.partition(_QUESTION.text)[0]
    return OutputFacts(
        reply_format=replace(reply_format, leading_space=leading_space),
        takes_tools=bool(prompt_with_tools),
        turn_ends={
            token
            for name, token in tokenizer.controls.items()
            if name not in REPLY_TAGS and any(ending.lstrip().startswith(name) for ending in endings)
        },
        can_think=prompts[True] != prompts[False] or prompts[True].rstrip().endswith(reply_format.think),
        thinks_by_default=prompts[None] == prompts[True] or prompts[None] != prompts[False],
        question_opening=commonprefix([before_first[::-1], before_second[::-1]])[::-1],  # noqa: RUF071
        reply_opening_tokens={x: tokens_added(prompt, write(_QUESTION, thinking=x)) for x, prompt in prompts.items()},
    )


def _format_of_call(prompt: str, chat: str) -> ReplyFormat | None:
    """`chat` is the `prompt` and a call."""
    return next((known for known in REPLY_FORMATS if _reads_call(known, prompt, chat)), None)


def _reads_call(candidate: ReplyFormat, prompt: str, chat: str) -> bool:
    """Whether this format reads back the call that the template wrote."""
    if candidate.tagged:
        start = chat.rpartition(_HARBOUR)[0].rfind(candidate.opening)
    else:
        start = len(prompt) if chat.startswith(prompt) else -1
    stream = ReplyStream([], candidate, [_TOOL], chat=False, thinking=False, strip_space=False, parallel=False)
    calls = stream.push(chat[start:].encode()).tool_calls if start >= 0 else []
    return [(call.name, call.arguments) for call in calls] == [(_CALL.name, _CALL.arguments)]
