"""From messages to the text of a prompt, in which only the template makes control tokens.

Looking for the texts themselves would prove nothing: templates trim and quote them, and "yes" may stand anywhere.
"""

import inspect
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from functools import cached_property
from typing import Any

from axllm.base.errors import AxllmError, InputError, ModelError
from axllm.base.messages import Message, Tool, parse_messages, parse_tools
from axllm.chat import chatml
from axllm.chat.chatml import Listing, Turn
from axllm.chat.plain_tools import plain_tool
from axllm.chat.reply_formats import QWEN_JSON, REPLY_FORMATS, ReplyFormat
from axllm.chat.reply_parser import ReplyStream
from axllm.chat.rewrites import needed_rewrites, rewrite
from axllm.tokenizer.tokenizer import REPLY_TAGS, TOOL_CALL, Tokenizer

_PREFIX = str(secrets.randbits(32) | 1 << 32)  # digits, which no template escapes or changes the case of
_TAG = re.compile(rf"{_PREFIX}\d{{8}}")


class TaggedChat:
    """Reasoning gets no tag, since models are trained without that of their earlier turns."""

    def __init__(self, messages: list[Turn], tools: list[Listing] | None) -> None:
        self._originals: dict[str, tuple[str, str]] = {}  # by tag: what it stands for, and that thing's text or name
        self.messages = [self._message(message) for message in messages]
        self.tools = tools and [self._tool(tool) for tool in tools]

    def missing_from(self, rendered: str) -> list[tuple[str, str]]:
        """Such as ("the call of", "lamp_on")."""
        found = set(_TAG.findall(rendered))
        return [original for tag, original in self._originals.items() if tag not in found]

    def _tag(self, what: str, text: str) -> str:
        tag = f"{_PREFIX}{len(self._originals):08}"
        self._originals[tag] = (what, text)
        return tag

    def _message(self, message: Turn) -> Turn:
        def tag(text: str) -> str:
            return self._tag(f"the {message['role']} message", text) if text.strip() else text

        content: Any = message["content"]
        if isinstance(content, str):
            content = tag(content)
        else:
            content = [part | {"text": tag(part["text"])} if "text" in part else part for part in content]
        tagged = message | {"content": content}
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return tagged

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Its name stays, since a result repeats it."""
        function = call["function"]
        tag = self._tag("the call of", function["name"])
        arguments = {"value": tag} if isinstance(function["arguments"], dict) else [tag]
        return call | {"function": function | {"arguments": arguments}}

    def _tool(self, tool: Listing) -> Listing:
        function = tool["function"]
        return tool | {"function": function | {"name": self._tag("the tool", function["name"])}}


_PROBE = "When is the ferry?"
_GREETING = {"role": "user", "content": "Hi"}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_PROBE_CALL = {"id": "call00000", "type": "function", "function": {"name": _PROBE, "arguments": {"at": "Old Quay"}}}
_ASKS_FOR_QWEN_JSON = re.compile(rf'{TOOL_CALL}\s*\{{"name"')
_SAYS_HOW_TO_CALL = re.compile("call|invo[ck]|respon|reply|answer|format", re.IGNORECASE)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: chatml.Source, names: dict[str, str], today: date | None) -> None:
        """`names` are the special tokens, such as bos_token. `today` pins the date that a template prints."""
        self._tokenizer, self._source, self._names, self._today = tokenizer, source, names, today
        self._compiled: dict[str, Callable[..., str]] = {}
        self._calls_written: dict[bool, bool] = {}
        jinja = "" if callable(source) else "".join(source.values())
        self.follows_clock = "strftime_now" in jinja and not today
        variables = inspect.signature(source).parameters if callable(source) else re.findall(r"\w+", jinja)
        self._variables = set(variables)

    def mentions(self, variable: str) -> bool:
        return variable in self._variables

    def render(
        self,
        chat: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        thinking: bool | None = None,
        *,
        open_reply: bool = True,
        marks: Mapping[str, str] | None = None,
    ) -> str:
        """Text for `Tokenizer.encode`.

        A chat that the template refuses, or renders only in part, is rewritten until all of it shows, or refused.
        `marks` has the text that stands for an "image" and a "video", where the template does not write its own.
        """
        messages = [self._escape_message(x, marks or {}) for x in _name_results([x.as_dict() for x in chat])]
        return self._render(messages, [tool.listing for tool in tools or ()], thinking, open_reply)

    def _render(
        self, messages: list[Turn], tools: list[Listing] | None, thinking: bool | None, open_reply: bool
    ) -> str:
        if tools and self._abridges_schemas:
            tools = [plain_tool(tool, self._hidden_names) for tool in tools]
        tools = self._escape(tools) or None
        tagged = TaggedChat(messages, tools)
        messages, tools = self._inline(messages, tools)
        tagged_messages, tagged_tools = self._inline(tagged.messages, tagged.tools)

        def write(messages: list[Turn], tools: list[Listing] | None) -> str:
            return self._run(self._with_parts(messages), tools, thinking, open_reply)

        def shows_all(messages: list[Turn]) -> bool:
            try:
                return not tagged.missing_from(write(messages, tagged_tools))
            except InputError:
                return False

        if (rewrites := needed_rewrites(tagged_messages, shows_all)) is not None:
            return write(rewrite(messages, rewrites), tools)
        write(messages, tools)  # if the template refuses, its own words say why
        what, text = tagged.missing_from(write(tagged_messages, tagged_tools))[0]
        raise InputError(f"The model's chat template has no place for {what} {self._tokenizer.unescape(text)[:60]!r}.")

    def _inline(self, messages: list[Turn], tools: list[Listing] | None) -> tuple[list[Turn], list[Listing] | None]:
        """Tools, calls and results that the template cannot write become text, in Qwen's format."""
        has_calls = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        if (tools or has_calls) and not self._lists_tools:
            return chatml.inline_tools(messages, tools), None
        if has_calls and not self._writes_calls(with_tools=bool(tools)):
            return chatml.inline_tools(messages, None), tools
        return messages, tools

    def _run(self, messages: list[Turn], tools: list[Listing] | None, thinking: bool | None, open_reply: bool) -> str:
        render = self._function(bool(tools))
        variables = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": open_reply}
        if thinking is not None:
            variables["enable_thinking"] = variables["thinking"] = thinking  # DeepSeek's and Granite's name for it
        try:
            return render(**variables, **self._names, strftime_now=(self._today or datetime.now()).strftime)
        except AxllmError:
            raise
        except Exception as error:  # a template can raise anything that Python can
            raise InputError(f"The model's chat template fails on these messages: {error}") from error

    @property
    def thinks_by_default(self) -> bool:
        """False if the template has a switch for thinking that is off until it is set."""
        unset, on, off = (self.render([Message("user", "Hi")], None, x) for x in (None, True, False))
        return unset == on or unset != off

    @cached_property
    def _lists_tools(self) -> bool:
        """Whether the template is given the tools.

        Judged by what it renders, since Phi-4-mini's template has `tools` only as a field of a message.
        """
        if callable(self._source) or not self.mentions("tools"):
            return self.mentions("tools")
        listing = self._try([_GREETING], [_PROBE_TOOL])
        if _PROBE not in listing:
            return False
        if self._writes_calls(with_tools=True) or _ASKS_FOR_QWEN_JSON.search(listing):
            return True
        # A bare list will do for a model that knows Qwen's tags. Any other model has to be told that format.
        hints, usual = (len(_SAYS_HOW_TO_CALL.findall(text)) for text in (listing, self._try([_GREETING], None)))
        return hints <= usual and TOOL_CALL in self._tokenizer.controls

    @cached_property
    def _abridges_schemas(self) -> bool:
        return self._lists_tools and not self._shows_property("at", {"pattern": "Old Quay"})

    @cached_property
    def _hidden_names(self) -> list[str]:
        """Gemma 4's first template skips a property that is named like a keyword."""
        keywords = ("description", "type", "properties", "required", "nullable")
        return [name for name in keywords if not self._shows_property(name, {"description": "Old Quay"})]

    def _shows_property(self, name: str, keywords: dict[str, str]) -> bool:
        parameters = {"type": "object", "properties": {name: {"type": "string", "description": "Where"} | keywords}}
        tool = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": parameters}}
        return "Old Quay" in self._try([_GREETING], [tool])

    def _writes_calls(self, with_tools: bool) -> bool:
        """A model may have one template for requests with tools, and another for those without."""
        if with_tools not in self._calls_written:
            calling = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}
            result = {"role": "tool", "content": "At nine", "tool_call_id": _PROBE_CALL["id"], "name": _PROBE}
            text = self._try([_GREETING, calling, result], [_PROBE_TOOL] if with_tools else None)
            self._calls_written[with_tools] = "Old Quay" in text
        return self._calls_written[with_tools]

    def _try(self, messages: list[Turn], tools: list[Listing] | None) -> str:
        try:
            return self._run(self._with_parts(messages), tools, None, open_reply=True)
        except AxllmError:
            return ""

    def _with_parts(self, messages: list[Turn]) -> list[Turn]:
        if not self._needs_parts:
            return messages
        return [message | {"content": chatml.as_parts(message["content"])} for message in messages]

    @cached_property
    def _takes_parts(self) -> bool:
        return not callable(self._source) and self._shows(chatml.as_parts(_PROBE))

    @cached_property
    def _needs_parts(self) -> bool:
        """SmolVLM's template drops content that is a plain string."""
        return self._takes_parts and not self._shows(_PROBE)

    def _shows(self, content: chatml.Content) -> bool:
        try:
            text = self._run([{"role": "user", "content": content}], None, None, open_reply=True)
        except AxllmError:
            return False
        return _PROBE in text and str(chatml.as_parts(_PROBE)) not in text

    def _escape_message(self, message: Turn, marks: Mapping[str, str]) -> Turn:
        if isinstance(message["content"], str):
            # An assistant's earlier turns may hold the tags that the model itself writes.
            return self._escape(message, REPLY_TAGS if message["role"] == "assistant" else ())
        parts = []
        for part in message["content"]:
            if part["type"] == "text":
                parts.append(self._escape(part))
            elif part["type"] == "image" and self._takes_parts:
                parts.append({"type": "image"})
            else:  # videos always go this way, since SmolVLM's templates do not know them
                parts.append({"type": "text", "text": marks[part["type"]]})
        content = parts if self._takes_parts else "".join(part["text"] for part in parts)
        return self._escape(message | {"content": ""}) | {"content": content}

    def _function(self, with_tools: bool) -> Callable[..., str]:
        if callable(self._source):
            return self._source
        name = "tool_use" if with_tools and "tool_use" in self._source else "default"
        if name not in self._source:
            raise ModelError(
                "This model has no chat template. Use generate() or --raw, "
                "or point --tokenizer at a folder that has one."
            )
        if name not in self._compiled:
            from axllm.chat.jinja import compile_template

            self._compiled[name] = compile_template(self._source[name])
        return self._compiled[name]

    def _escape(self, value: Any, allowed: Collection[str] = ()) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape_end(self._tokenizer.escape(value, allowed))
        if isinstance(value, dict):
            return {self._escape(k): self._escape(v, allowed if k == "content" else ()) for k, v in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value


def _name_results(messages: list[Turn]) -> list[Turn]:
    """Some templates print which function a result is from. One with neither id nor name answers the calls in order."""
    named, unanswered = [], []
    for message in messages:
        if message["role"] != "tool":
            unanswered = [call["function"]["name"] for call in message.get("tool_calls", ())]
        elif unanswered:
            name = unanswered.pop(0)
            message = message if "tool_call_id" in message else {"name": name} | message
        named.append(message)
    return named


_NAME, _ARGUMENTS = "find_ferry", {"harbour": "Old Quay", "seats": 2}
_PROPERTIES = {
    "harbour": {"type": "string", "description": "Where from"},
    "seats": {"type": "integer", "description": "How many"},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["harbour"]}
_TOOLS = parse_tools([{"name": _NAME, "description": "Finds a ferry", "parameters": _SCHEMA}])
_QUESTION = {"role": "user", "content": "When is the ferry?"}
_ANSWER = {"role": "assistant", "content": "At nine"}


def find_reply_format(template: ChatTemplate) -> ReplyFormat:
    prompt = _render(template, [_QUESTION], tools=False, open_reply=True)
    answered = _render(template, [_QUESTION, _ANSWER], tools=False)
    return replace(_call_format(template), leading_space=answered.startswith(f"{prompt} {_ANSWER['content']}"))


def can_think(template: ChatTemplate, reply_format: ReplyFormat) -> bool:
    """Whether the template has a switch for thinking, or opens every reply with a thought."""
    on, off = (_render(template, [_QUESTION], tools=False, open_reply=True, thinking=x) for x in (True, False))
    return on != off or on.rstrip().endswith(reply_format.think)


def _call_format(template: ChatTemplate) -> ReplyFormat:
    """The format that reads back the call that the template renders."""
    prompt = _render(template, [_QUESTION], open_reply=True)
    chat = _render(template, [_QUESTION, _calling(1)])
    for candidate in REPLY_FORMATS:
        if _reads_call(candidate, prompt, chat):
            twice = _render(template, [_QUESTION, _calling(2)])
            return replace(candidate, parallel=twice.count("Old Quay") > chat.count("Old Quay"))
    return replace(QWEN_JSON, has_calls=False)


def find_turn_ends(template: ChatTemplate, tokenizer: Tokenizer, reply_format: ReplyFormat) -> set[int]:
    """The control tokens that the template puts straight after an answer, and after a call."""
    answered = _render(template, [_QUESTION, _ANSWER, _QUESTION], tools=False)
    endings = [answered.partition(_ANSWER["content"])[2]]
    if reply_format.has_calls:
        after_value = _render(template, [_QUESTION, _calling(1)]).rpartition("Old Quay")[2]
        endings.append(after_value.rpartition(reply_format.closing)[2])
    return {
        token
        for name, token in tokenizer.controls.items()
        if name not in REPLY_TAGS and any(ending.lstrip().startswith(name) for ending in endings)
    }


def _calling(count: int) -> Turn:
    calls = [{"id": f"call0000{index}", "name": _NAME, "arguments": _ARGUMENTS} for index in range(count)]
    return {"role": "assistant", "tool_calls": calls}


def _render(
    template: ChatTemplate,
    messages: list[Turn],
    *,
    tools: bool = True,
    open_reply: bool = False,
    thinking: bool | None = None,
) -> str:
    try:
        return template.render(parse_messages(messages), _TOOLS if tools else None, thinking, open_reply=open_reply)
    except AxllmError:  # a missing or broken template is reported when somebody chats
        return ""


def _reads_call(candidate: ReplyFormat, prompt: str, chat: str) -> bool:
    if candidate.tagged:
        before_value = chat.rpartition("Old Quay")[0]
        start = before_value.rfind(candidate.opening)
    else:
        start = len(prompt) if chat.startswith(prompt) else -1
    stream = ReplyStream([], candidate, _TOOLS, chat=False, thinking=False, strip_space=False, parallel=False)
    calls = stream.push(chat[start:].encode()).tool_calls if start >= 0 else []
    return [(call.name, call.arguments) for call in calls] == [(_NAME, _ARGUMENTS)]
