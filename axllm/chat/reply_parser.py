"""From a reply's tokens to its parts: valid text, split into reasoning, answer and tool calls, cut at stops."""

import codecs
import json
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from axllm.base.files import parse_json
from axllm.base.messages import Tool, ToolCall
from axllm.chat.argument_types import ArgumentTypes
from axllm.chat.call_readers import UnfinishedCallError
from axllm.chat.reply_formats import ReplyFormat
from axllm.grammar.limits import naming_tool

# Other JSON is an answer, and is not held back.
_UNTAGGED_STARTS = ('{"name"', '{"type"', '{"function"', '{"parameters"')
_FENCE = "```"
# JSON without a tag is surely a call once it has come this far, if the name is a tool's.
_BARE_HEAD = re.compile(r'(?:```(?:json)?)?\{(?:"type":"function",)?"name":"([^"]*)","(?:arguments|parameters)(.*)')


@dataclass(slots=True)
class Parts:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def _undecided(text: str, markers: Sequence[str]) -> int:
    """Where the end of `text` that may yet become one of the markers begins."""
    first = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= at < first and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        first = at if 0 <= at < first else first
    return first


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _as_far_as(head: str, written: str) -> str:
    """The start of `head` that differs from what is written only in white space. Empty if there is none."""
    characters = _squeezed(written)
    if not _squeezed(head).startswith(characters):
        return ""
    end = [at for at, character in enumerate(head, 1) if not character.isspace()][len(characters) - 1]
    return head[: end + (written[-1].isspace() and head[end : end + 1].isspace())]


class ReplyStream:
    """Text is held back only while it could still turn into a tag, a stop string or a character."""

    def __init__(
        self,
        stops: Sequence[str],
        reply_format: ReplyFormat,
        tools: Sequence[Tool],
        *,
        chat: bool,
        thinking: bool,
        strip_space: bool,
        parallel: bool = True,
        enforced: bool = False,
        required: bool = False,
        knows_thoughts: bool = True,
        checked: bool = False,
    ) -> None:
        """`thinking` says that the prompt has opened a think block, and `enforced` that a grammar shapes the reply.

        `required` says that the grammar allows calls alone. Without `parallel`, the first call ends the reply.
        Unless the model `knows_thoughts`, their tags are ordinary text once its answer has begun.
        If calls are `checked`, one that names no tool or breaks its tool's schema is text.
        """
        self._format, self._parallel, self._enforced, self._required = reply_format, parallel, enforced, required
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._checked = checked
        self._call_tags = (reply_format.opening, reply_format.closing)  # of the call that is being read
        self._closings = dict(filter(None, [self._call_tags, reply_format.inner_tags]))  # by opening
        thought_tags = (reply_format.think, reply_format.end_think) if chat and knows_thoughts and not enforced else ()
        self._thought_tags = tuple(tag for tag in thought_tags if tag not in stops)  # those that the answer is rid of
        self._types: dict[str, ArgumentTypes] = {}  # of the tools that have been called
        self.stopped = False
        self._stops, self._tools, self._strip_space = stops, bool(tools), strip_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._state: Callable[[], bool] = self._reasoning if thinking else self._opening if chat else self._answer
        self._skip_blank = thinking  # the white space around tags is format, not content
        self._after_word = False  # the answer so far ends in something other than white space
        self._pending = ""  # not yet sorted into a part
        self._held = ""  # answer text that may begin a stop string
        self._parts = Parts()
        self._may_stop = self._last = self._cut = False
        self._searched = 0  # how much of `_pending` is known not to hold the end of a call or thought
        self._awaited = ""  # what ends the value that a call is in the middle of
        self._thought_never_ended = self._called = False
        self._may_be_bare = bool(tools) and reply_format.is_json and reply_format.tagged  # until the answer has text

    @property
    def thinking(self) -> bool:
        return self._state in (self._reasoning, self._call_in_thought)

    def call_head(self) -> str:
        """How far the call that the model has just opened has come, in the grammar's spelling. Empty if none has."""
        opening, (before, after) = self._format.opening, self._format.head
        written = self._pending.lstrip()
        if self._state != self._tool_call:
            # A spelled-out tag opens one character early, since the token that ends it could go on with anything.
            return written if self._state == self._answer and self._tools and written == opening[:-1] else ""
        if self._lacks_outer_tag:
            written = opening + written
        elif self._call_tags[0] == "{":
            if not (bare := _BARE_HEAD.match(_squeezed(written))):
                return ""
            written = before + bare[1] + after.removesuffix('": ') + bare[2]
        return next(filter(None, (_as_far_as(before + name + after, written) for name in self._schemas)), "")

    def push(self, data: bytes, *, may_stop: bool = True, last: bool = False, cut: bool = False) -> Parts:
        """What these bytes complete. With `last`, everything that was held back; `cut` if the model went on."""
        text = self._decoder.decode(data, last)
        if self._strip_space and text:
            text, self._strip_space = text.removeprefix(" "), False
        self._pending += text
        self._parts, self._may_stop, self._last, self._cut = Parts(), may_stop, last, cut
        while not self.stopped:
            if self._skip_blank:
                self._pending = self._pending.lstrip()
                self._skip_blank = not self._pending
            if not self._state():
                break
        if last and not self.stopped:
            self._parts.text += self._held
        return self._parts

    # Each state consumes what it can of `_pending`, and returns whether another state takes over.

    def _opening(self) -> bool:
        start, think = self._pending.lstrip(), self._format.think
        if start.startswith(think):
            self._pending, self._state, self._skip_blank = start.removeprefix(think), self._reasoning, True
        elif start.startswith(self._thought_tags):
            self._pending, self._state = start, self._answer
        elif any(tag.startswith(start) for tag in (think, *self._thought_tags)) and not self._last:
            return False
        elif self._required and think.startswith(start):
            self._pending = ""
            return False
        else:
            self._state = self._answer
        return True

    def _reasoning(self) -> bool:
        end = self._format.end_think
        text, tag = self._until((end, *self._closings) if self._tools and self._format.tagged else (end,))
        self._parts.reasoning += text
        if tag == end:
            self._pending = self._pending.lstrip().removeprefix(end)
            self._state, self._skip_blank = self._answer, not self._after_word
        elif tag:
            self._searched, self._state = 0, self._call_in_thought
        return bool(tag)

    def _call_in_thought(self) -> bool:
        """A call in a thought is only a plan, unless the model ends its turn without ending the thought."""
        if (end := self._find(self._format.end_think)) >= 0:
            self._parts.reasoning += self._pending[:end].rstrip()
            self._pending, self._state = self._pending[end:], self._reasoning
            return True
        if self._last and self._cut:
            self._parts.reasoning += self._pending
        elif self._last:
            self._thought_never_ended, self._state = True, self._answer
            return True
        return False

    def _answer(self) -> bool:
        if self._tools and (self._enforced or not self._format.tagged):
            return self._call_or_answer()
        if self._may_be_bare:
            if self._names_a_tool():
                self._begin_call("{")
                return True
            if self._may_name_a_tool():
                return False
        text, tag = self._until((*self._closings, *self._thought_tags)) if self._tools else self._until_thought_tag()
        self._say(text)
        if tag in self._closings:
            self._begin_call(tag)
        elif tag:
            # What came before an end without a beginning has been sent as the answer, so only the tag can go.
            blank, _, self._pending = self._pending.partition(tag)
            self._say(blank)
            opens = tag == self._format.think
            self._state, self._skip_blank = self._reasoning if opens else self._answer, opens or not self._after_word
        return bool(tag)

    def _names_a_tool(self) -> bool:
        """Small models leave out the tags, or put a code block in their place."""
        bare = _BARE_HEAD.match(_squeezed(self._pending))
        return bare is not None and bare[1] in self._schemas

    def _may_name_a_tool(self) -> bool:
        start = _squeezed(self._pending)
        if self._last:
            return self._called and start == _FENCE  # it only closes the call's code block
        if f"{_FENCE}json".startswith(start):
            return True
        start = start.removeprefix(f"{_FENCE}json").removeprefix(_FENCE)
        return any(head.startswith(start) for head in self._json_heads("{"))

    def _json_heads(self, before: str = "") -> list[str]:
        return [f'{before}"name":"{name}","{key}' for name in self._schemas for key in ("parameters", "arguments")]

    def _call_or_answer(self) -> bool:
        """Here a call can only come first. Later on, its opening is part of the text, as in a JSON string."""
        if self._called:
            self._pending = self._pending.lstrip("; \n")  # Llama puts a semicolon between calls
        tagged = self._format.tagged
        start = self._pending.lstrip() if tagged else _squeezed(self._pending)
        openings = (self._format.opening,) if tagged else _UNTAGGED_STARTS
        may_be_call = any(opening.startswith(start) for opening in openings)
        if start.startswith(openings):
            self._begin_call(self._format.opening)
        elif may_be_call and (not self._last or self._only_calls or (self._cut and len(start) > 1)):
            return False
        else:
            self._tools = False
        return True

    @property
    def _only_calls(self) -> bool:
        """Whether what begins as a call can be nothing else, so that half of one is no text to show."""
        return self._required or (self._enforced and self._format.tagged)

    def _begin_call(self, opening: str) -> None:
        self._call_tags = (opening, self._closings.get(opening, self._format.closing))
        self._searched, self._awaited, self._state = 0, "", self._tool_call

    def _tool_call(self) -> bool:
        opening, closing = self._call_tags
        while not self._awaited or self._find(self._awaited) >= 0:
            self._awaited = ""
            if (at := self._find(closing)) < 0:
                break
            self._searched = end = at + len(closing)
            try:
                return self._take_call(end)
            except UnfinishedCallError as error:
                self._awaited = error.awaited
            except ValueError:
                return self._take_unclosed_call(end) or self._give_up(self._after_opening)
        if not self._last:
            return False
        try:
            return self._take_call(len(self._pending))  # models leave out the last closing tag
        except ValueError:
            if self._take_unclosed_call(len(self._pending)):
                return True
            if self._cut and (self._only_calls or self._is_half_a_call()):
                return False
        # No call is closed from here on, so only the last one can still be whole.
        last = self._pending.rfind(opening)
        later = last >= self._after_opening and not self._awaited
        return self._give_up(last if later else len(self._pending))

    @property
    def _after_opening(self) -> int:
        opening = self._call_tags[0]
        return self._pending.index(opening) + len(opening)

    @property
    def _lacks_outer_tag(self) -> bool:
        return self._call_tags == self._format.inner_tags

    def _take_unclosed_call(self, end: int) -> bool:
        """A model may open the next call without closing this one."""
        following = self._pending.find(self._call_tags[0], self._after_opening, end)
        if self._format.tagged and following >= 0:
            with suppress(ValueError):
                return self._take_call(following)
        return False

    def _is_half_a_call(self) -> bool:
        """As opposed to JSON that is an answer. A malformed call that has ended does not get here."""
        if self._format.tagged:
            return True
        text = _squeezed(self._pending)
        from_name = text[max(text.find('"name"'), 0) :]
        return any(from_name.startswith(head) or head.startswith(from_name) for head in self._json_heads())

    def _take_call(self, end: int) -> bool:
        try:
            name, written = self._format.read(self._pending[:end].strip())
            if name not in self._schemas and (self._lacks_outer_tag or not self._format.tagged):
                raise ValueError("without the tag of a call, what names no tool is an answer")
            if name not in self._types:
                self._types[name] = ArgumentTypes(self._schemas.get(name, {}), enforced=self._enforced)
            call = [name, self._types[name].convert(written)]
            # It must fit in the next prompt.
            name, arguments = parse_json(json.dumps(call, ensure_ascii=False, allow_nan=False).encode().decode())
        except (RecursionError, TypeError) as error:
            raise ValueError("the arguments are not JSON") from error
        self._state = partial(self._offer_call, name, arguments, end)
        return True

    def _offer_call(self, name: str, arguments: dict[str, Any], end: int) -> bool:
        if not self._keeps_to_schema(name, arguments):
            return self._give_up(end)
        self._parts.tool_calls.append(ToolCall(f"call_{secrets.token_hex(12)}", name, arguments))
        self._pending, self._skip_blank, self._called = self._pending[end:], True, True
        self._state = self._outer_closing if self._lacks_outer_tag else self._answer
        if not self._parallel:
            self._parts.text += self._held
            self.stopped = True
        return True

    def _keeps_to_schema(self, name: str, arguments: dict[str, Any]) -> bool:
        """A call is checked even under a grammar, which may not cover every keyword."""
        if not self._checked:
            return True
        from axllm.grammar.validation import fits

        with naming_tool(name):
            return name in self._schemas and fits(self._schemas[name], arguments)

    def _outer_closing(self) -> bool:
        """It may follow a call that lacked its outer opening."""
        if self._format.closing.startswith(self._pending):
            return False
        self._pending = self._pending.removeprefix(self._format.closing)
        self._state, self._skip_blank = self._answer, True
        return True

    def _give_up(self, end: int) -> bool:
        """A malformed call is better shown than lost."""
        text = self._pending[:end]
        for tag in self._thought_tags:
            text = text.replace(tag, "")
        self._say(text)
        self._pending, self._state, self._tools = self._pending[end:], self._answer, self._format.tagged
        return True

    def _find(self, tag: str) -> int:
        """Where the tag next stands in `_pending`, or -1. No text is searched twice."""
        at = self._pending.find(tag, self._searched)
        self._searched = at if at >= 0 else max(self._searched, len(self._pending) - len(tag) + 1)
        return at

    def _until(self, tags: tuple[str, ...]) -> tuple[str, str]:
        """Take the text that is surely before the first of the tags, and say which has come, if any.

        The tag, and the white space before it, stay pending.
        """
        text, found = self._pending, ""
        for tag in tags:
            if tag in text:
                text, found = text[: text.index(tag)], tag
        if found:
            text = text.rstrip()
        elif not self._last or (self._cut and len(text) - _undecided(text, tags) > 1):  # a lone "<" is text
            text = text[: _undecided(text, tags)].rstrip()
        self._pending = self._pending[len(text) :]
        return text, found

    def _until_thought_tag(self) -> tuple[str, str]:
        """As `_until`, but white space is not held back, since no call can follow it."""
        text = self._pending
        found = [(text.index(tag), tag) for tag in self._thought_tags if tag in text]
        end, tag = min(found) if found else (len(text) if self._last else _undecided(text, self._thought_tags), "")
        self._pending = text[end:]
        return text[:end], tag

    def _say(self, text: str) -> None:
        if text.strip():
            self._may_be_bare = False
        if self._thought_never_ended:
            self._parts.reasoning += text
            return
        if text:
            self._after_word = not text[-1].isspace()
        if self._stops:
            text, fresh = self._held + text, len(self._held)
            # Of the stop strings that end in the fresh text, the one that starts first cuts.
            places = [text.find(stop, max(0, fresh - len(stop) + 1)) for stop in self._stops]
            found = [at for at in places if at >= 0 and self._may_stop]
            cut = min(found) if found else _undecided(text, self._stops)
            text, self._held, self.stopped = text[:cut], text[cut:], bool(found)
        self._parts.text += text
