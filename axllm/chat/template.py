"""From messages to the text of a prompt, in which only the template makes control tokens and nothing is left out."""

import inspect
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import cached_property, partial
from typing import Any

from axllm.base.errors import AxllmError, InputError, ModelError
from axllm.base.messages import Message, Tool
from axllm.chat.probe import InputFacts, OutputFacts, probe_input, probe_output
from axllm.chat.rewrites import Rewrite, TaggedChat, needed_rewrites, plain_tool
from axllm.chat.turns import (
    Listing,
    Source,
    Turn,
    as_parts,
    ask_for_answers,
    inline_tools,
    result_in_tags,
    result_in_words,
)
from axllm.tokenizer.tokenizer import REPLY_TAGS, TOOL_CALL, Tokenizer

_MOST_OUTLINES = 256  # that a template remembers
_Write = Callable[[list[Turn], list[Listing]], str]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: Source, names: dict[str, str], today: date | None) -> None:
        """`names` are the special tokens, such as bos_token. `today` pins the date that a template prints."""
        self._tokenizer, self._source, self._names, self._today = tokenizer, source, names, today
        self._rewrites: dict[Hashable, list[Rewrite]] = {}  # by the outline of a chat
        jinja = "" if callable(source) else "".join(source.values())
        self.is_built_in = callable(source)
        self.variables = set(inspect.signature(source).parameters if callable(source) else re.findall(r"\w+", jinja))
        self.follows_clock = "strftime_now" in self.variables and not today

    @cached_property
    def input(self) -> InputFacts:
        return probe_input(self, self._tokenizer)

    @cached_property
    def output(self) -> OutputFacts:
        return probe_output(self, self._tokenizer)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        thinking: bool | None = None,
        *,
        open_reply: bool = True,
        marks: Mapping[str, str] | None = None,
    ) -> str:
        """Text for `Tokenizer.encode`.

        A chat that the template refuses, or renders only in part, is rewritten until all of it shows, or refused.
        Which rewrites that takes depends on the chat's outline alone, so they are sought only for a new outline.
        `marks` has the text that stands for an "image" and a "video", and "between" a message's parts, where the
        template does not write its own.
        """

        def write(turns: list[Turn], listings: list[Listing]) -> str:
            if self.input.needs_parts:
                turns = [turn | {"content": as_parts(turn["content"])} for turn in turns]
            return self.run(turns, listings, thinking, open_reply)

        turns = _name_results([self._turn(message, marks or {}) for message in messages])
        listings = [self._listing(tool) for tool in tools or ()]
        sample = _without_repeats(turns) if self.input.keeps_long_chats else turns
        outline = (tuple(map(_outline, sample)), tuple(tuple(x["function"]) for x in listings), thinking, open_reply)
        if (rewrites := self._rewrites.get(outline)) is None:
            rewrites = self._find_rewrites(sample, listings, write)
            if len(self._rewrites) >= _MOST_OUTLINES:
                self._rewrites.clear()
            self._rewrites[outline] = rewrites

        turns, listings = self._inline(turns, listings)
        for rewrite in rewrites:
            turns = rewrite(turns)
        return write(turns, listings)

    def instructions_in(self, prompt: str) -> str:
        """A rendered prompt up to the first user's text. Chats with the same system prompt and tools share it."""
        opening = self.output.question_opening
        return prompt[: prompt.index(opening) + len(opening)] if opening in prompt else ""

    def run(self, turns: list[Turn], listings: list[Listing], thinking: bool | None, open_reply: bool) -> str:
        """The template itself, with nothing escaped or rewritten."""
        render = partial(self._function(with_tools=bool(listings)), documents=None, **self._names)
        variables: dict[str, Any] = {"messages": turns, "add_generation_prompt": open_reply}
        if thinking is not None:
            variables["enable_thinking"] = variables["thinking"] = thinking  # DeepSeek's and Granite's name for it
        variables["strftime_now"] = (self._today or datetime.now()).strftime
        try:
            if not listings:
                with suppress(TypeError):  # transformers gives None, but a few templates count their tools regardless
                    return render(**variables, tools=None)
            return render(**variables, tools=listings)
        except AxllmError:
            raise
        except Exception as error:  # a template can raise anything that Python can
            raise InputError(f"The model's chat template fails on these messages: {error}") from error

    def _find_rewrites(self, turns: list[Turn], listings: list[Listing], write: _Write) -> list[Rewrite]:
        tagged = TaggedChat(turns, listings)
        tagged_turns, tagged_listings = self._inline(tagged.turns, tagged.listings)

        def shows_all(turns: list[Turn]) -> bool:
            try:
                return not tagged.missing_from(write(turns, tagged_listings))
            except InputError:
                return False

        if (rewrites := needed_rewrites(tagged_turns, shows_all)) is not None:
            return rewrites
        write(*self._inline(turns, listings))  # if the template refuses, its own words say why
        what, text = tagged.missing_from(write(tagged_turns, tagged_listings))[0]
        raise InputError(f"The model's chat template has no place for {what} {self._tokenizer.unescape(text)[:60]!r}.")

    def _inline(self, turns: list[Turn], listings: list[Listing]) -> tuple[list[Turn], list[Listing]]:
        """Tools, calls and results that the template cannot write become text, in Qwen's format."""
        has_calls = any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        writes_calls = self.input.lists_tools and self.input.writes_calls[bool(listings)]
        if (has_calls and not writes_calls) or (listings and not self.input.lists_tools):
            inlined, listings = ([], listings) if self.input.lists_tools else (listings, [])
            knows_tags = TOOL_CALL in self._tokenizer.controls
            turns = inline_tools(turns, inlined, result_in_tags if knows_tags else result_in_words)
            if not knows_tags and not self.input.writes_calls[True]:  # one that knows tools may need a second call
                turns = ask_for_answers(turns)
        return turns, listings

    def _function(self, with_tools: bool) -> Callable[..., str]:
        if callable(self._source):
            return self._source
        name = "tool_use" if with_tools and "tool_use" in self._source else "default"
        if name not in self._source:
            raise ModelError(
                "This model has no chat template. Use generate() or --raw, "
                "or point --tokenizer at a folder that has one."
            )
        from axllm.chat.jinja import compile_template

        return compile_template(self._source[name])

    def _turn(self, message: Message, marks: Mapping[str, str]) -> Turn:
        turn = message.as_dict()
        if message.media:
            parts = [self._part(part, marks) for part in turn["content"]]
            content = parts if self.input.takes_parts else marks.get("between", "").join(x["text"] for x in parts)
        else:  # an assistant's earlier turns may hold the tags that the model itself writes
            content = self._escape(message.content, REPLY_TAGS if message.role == "assistant" else ())
        return {key: content if key == "content" else self._escape(value) for key, value in turn.items()}

    def _part(self, part: dict[str, Any], marks: Mapping[str, str]) -> dict[str, str]:
        if part["type"] == "image" and self.input.takes_parts:
            return {"type": "image"}
        # A video is always given as its mark, since SmolVLM's templates do not know videos.
        return {"type": "text", "text": self._escape(part["text"]) if part["type"] == "text" else marks[part["type"]]}

    def _listing(self, tool: Tool) -> Listing:
        listing = plain_tool(tool.listing, self.input.hidden_names) if self.input.abridges_schemas else tool.listing
        return dict(self._escape(listing))

    def _escape(self, value: Any, allowed: Collection[str] = ()) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape_end(self._tokenizer.escape(value, allowed))
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value


def _name_results(turns: list[Turn]) -> list[Turn]:
    """Some templates print which function a result is from. One with neither id nor name answers the calls in order."""
    named, unanswered = [], []
    for turn in turns:
        if turn["role"] != "tool":
            unanswered = [call["function"]["name"] for call in turn.get("tool_calls", ())]
        elif unanswered:
            name = unanswered.pop(0)
            turn = turn if "tool_call_id" in turn else {"name": name} | turn
        named.append(turn)
    return named


def _outline(turn: Turn) -> Hashable:
    """A turn without its words: its role, its fields, and which of its texts are empty or blank."""
    content = turn["content"]
    parts: list[dict[str, str]] = [{"type": "string", "text": content}] if isinstance(content, str) else content
    texts = tuple((part["type"], part.get("text") == "", part.get("text", "").isspace()) for part in parts)
    arguments = tuple(isinstance(call["function"]["arguments"], dict) for call in turn.get("tool_calls", ()))
    return turn["role"], tuple(turn), texts, arguments


def _without_repeats(turns: list[Turn]) -> list[Turn]:
    """At most two like exchanges in a row, so that a growing chat keeps its outline.

    An exchange is a question and its answer, a call and its result, or all four.
    """
    kept: list[Turn] = []
    outlines: list[Hashable] = []
    for turn in turns:
        kept.append(turn)
        outlines.append(_outline(turn))
        for size in (2, 4):
            if outlines[-3 * size :] != outlines[-size:] * 3:
                continue
            roles = [earlier["role"] for earlier in kept[-size:]]
            if roles[0] != "tool" and "system" not in roles:
                del kept[-3 * size : -2 * size], outlines[-3 * size : -2 * size]
    return kept
