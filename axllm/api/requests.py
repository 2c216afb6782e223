"""From parsed messages, text, ids or embedding rows to a request that the scheduler can run."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral
from os.path import commonprefix
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from axllm.api.trimming import ANY_QUESTION, can_stay_quick, room_for_prompt, trim, turn_starts
from axllm.base.errors import ContextOverflowError, InputError
from axllm.base.messages import Message, Part, is_list, with_system
from axllm.base.options import Options
from axllm.base.tensors import BF16, Array
from axllm.chat.constraint import CallGrammar, Grammars
from axllm.chat.schema_note import NOTE_OPENING, schema_note, with_note
from axllm.chat.template import ChatTemplate
from axllm.device.layout import OutputHead
from axllm.grammar.limits import naming_tool
from axllm.model.adapters import Adapter, open_adapter
from axllm.model.description import Model
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Prompt, common_prefix
from axllm.scheduler.task import Request
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.vision.families import Tile
from axllm.vision.reader import PictureReader, why_no_pictures

log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 16  # only padding has more on average, and it is the slowest text to tokenise
_PIECE = 4096  # characters that are tokenised in one go
_ALWAYS_WHOLE = 4 * _PIECE
_TOKENS_PER_CUT = 64  # a cut adds no more than this, even through a word or a control token
_TOKENS_AROUND_MESSAGE = 5  # its role and markers, in most templates
_LAST_WORD = re.compile(r"\s?\S{0,12}\s{0,12}\Z")  # bounded, as Chinese has no spaces
_GOES_ON = "TheReplyGoesOnHere"  # shows where the template begins to close a turn
_SCHEMAS_PER_CONTEXT = 4  # the text of a schema may take a quarter of it
_LEAST_OPENING = 16  # tokens; a shorter one is read again sooner than its snapshot is taken


@dataclass(frozen=True)
class Rendered:
    """A chat as the model reads it. Its pictures have their places, but are not decoded yet."""

    text: str
    ids: list[int]
    tiles: Mapping[int, Tile] = field(default_factory=dict)  # by their first token


class RequestBuilder:
    """It runs in the caller's thread, and touches neither the device nor its cache."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        stop_ids: list[int],
        runner: Runner,
        adapters: dict[str, list[Path] | Path],
        spelling: Callable[[str, str | None], str],
    ) -> None:
        self._model, self._tokenizer, self._template, self._stop_ids = model, tokenizer, template, stop_ids
        self._runner, self._layout, self.limit = runner, runner.layout, runner.layout.limit
        self.prefill_limit, self.last_prefill_start = runner.layout.prefill_limit, runner.costs.last_prefill_start
        self._adapters, self._spelling, self._format = adapters, spelling, template.output.reply_format
        self._reader = why_no_pictures(model, runner.stack.layout) or PictureReader(model, tokenizer, runner.stack)
        self._warned_of_prefill_limit = False

    def chat(self, messages: list[Message], options: Options, *, rather_whole: bool = False) -> Request:
        """With `rather_whole`, `trim` spares a chat that fits and is quick to read, even if the reply lacks room."""
        messages = self.with_system(messages, options.cache_salt)
        chat, kept = self._fit(messages, options, rather_whole)
        in_thought = chat.text.rstrip().endswith(self._format.think)
        request = self._request(self._with_checkpoints(chat, options), options, in_thought)
        request.chat = not is_continued(messages, options)  # in mid-turn, a leading space is content
        request.dropped_messages = len(messages) - len(kept)
        self.warn_past_prefill_limit(len(request.prompt))
        return request

    def ahead(self, messages: list[Message], options: Options) -> Request | None:
        """`chat` without what may still change: the last word, and the template's tail. None if nothing is left."""
        chat, kept = self._fit(self.with_system(messages, options.cache_salt), options)
        *earlier, last = kept
        length = len(chat.ids)
        for ending in ("", "7"):  # a template may trim the first, and the second may be what is there
            variant = self._render([*earlier, replace(last, content=_with_ending(last.content, ending))], options)
            length = min(length, common_prefix(chat.ids, variant.ids))
        if not length:
            return None
        prompt = self._with_checkpoints(chat, options)
        checkpoints = tuple(at for at in prompt.checkpoints if at <= length)
        return self._request(replace(prompt.cut(length), checkpoints=checkpoints), options)

    def raw(self, given: object, options: Options) -> Request:
        if options.tools:
            raise InputError("tools need the chat template. Use chat(), not generate().")
        kept = slice(-room_for_prompt(self.limit, options) if options.trim else 0, None)
        if isinstance(given, Prompt):
            prompt = given
        elif isinstance(given, np.ndarray) and given.ndim > 1:
            prompt = Prompt.from_embeddings(self._rows(given)[kept].astype(np.float32))
        else:
            if isinstance(given, str) and options.trim:
                given = enough_of(self._tokenizer, given, self.limit, from_end=True)
            elif isinstance(given, str):
                self._refuse_oversized(given)
            prompt = Prompt.from_ids(self.ids(given)[kept])
            if self._runner.states.in_use:  # for a repeat, or a longer prompt whose last word splits differently
                prompt = replace(prompt, checkpoints=(len(prompt) - 1,))
        request = self._request(prompt.salted(options.cache_salt), options)
        self.warn_past_prefill_limit(len(prompt))
        return request

    def check(self, options: Options) -> None:
        """Raises for an adapter or a schema that no request could use."""
        self._request(Prompt.from_ids([0]), options)

    def _request(self, prompt: Prompt, options: Options, in_thought: bool = False) -> Request:
        if not len(prompt):
            raise InputError("The prompt is empty.")
        if len(prompt) > self.limit:
            raise ContextOverflowError(len(prompt), self.limit)
        adapter = self.adapter(options.adapter)
        self._runner.stack.check_adapter(adapter)
        max_tokens = min(options.max_tokens or self.limit, max(1, self.limit - len(prompt)))
        request = Request(prompt, options, max_tokens, self._tokenizer, self._stop_ids, adapter, self._format)
        request.in_thought = in_thought
        if options.constrained:
            request.constraint = self._grammars.compile(options, self._format, in_thought)
        elif options.may_call_tools:
            request.call_grammar = self._call_grammar(options)
        if options.constrained or options.may_call_tools:
            _require_checkable(options)
        return request

    def _call_grammar(self, options: Options) -> CallGrammar | None:
        """Every call is checked once it is written. A grammar, where possible, makes it pass."""
        if self._layout.head is OutputHead.BEST_TOKEN or not self._stop_ids:
            return None
        return self._grammars.one_call(options, self._format)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._runner.vocab, self._stop_ids)

    def warn_past_prefill_limit(self, tokens: int, *, stored: bool = False) -> None:
        """Say, once per loaded model, why a prompt of this length is slow. `stored` is for a prompt cache."""
        limit = self.prefill_limit
        # A cache is followed by a question, which needs one more chunk with the whole cache as its history.
        slow = self._runner.costs.chunk(tokens) is None if stored else tokens > limit
        if not slow or self._warned_of_prefill_limit:
            return
        self._warned_of_prefill_limit = True
        if not limit:
            effect = "this build has no prefill groups. Every prompt is"
        elif stored:
            effect = f"this build's prefill limit of {limit} leaves no room for a chunk after it. What follows it is"
        else:
            effect = f"this build's prefill limit is {limit}. Unless they are cached, the last {tokens - limit} are"
        what = "prompt cache" if stored else "prompt"
        log.warning("The %s has %d tokens, and %s read one token at a time, which is slow.", what, tokens, effect)

    def adapter(self, name: str | bool | None) -> Adapter | None:
        name = self._model.default_adapter if name is None else name
        return open_adapter(name, self._adapters, self._layout.layers) if isinstance(name, str) else None

    def thinks(self, options: Options) -> bool:
        """Whether a reply with these options may think first."""
        by_default = self._template.output.thinks_by_default
        return by_default if options.enable_thinking is None else options.enable_thinking

    def with_system(self, messages: list[Message], salt: str | None = None) -> list[Message]:
        """With the default system prompt of the vendor's config, if there is no other.

        It is spelt as in the cache that was built from it, so that the same file hits however it was read.
        """
        messages = with_system(messages, self._model.system_prompt)
        if not messages or messages[0].role != "system":
            return messages
        system = self._spelling(messages[0].text, salt)
        return [replace(messages[0], content=system), *messages[1:]]

    def render(self, messages: list[Message], options: Options) -> Rendered:
        """Callers count a chat's tokens with this, so its text need not fit in the context."""
        messages = self.with_system(messages, options.cache_salt)
        return trim(self, messages, options)[0] if options.trim else self._render(messages, options, any_length=True)

    def render_within_context(self, messages: list[Message], options: Options) -> Rendered:
        chat = self._render(messages, options)
        if len(chat.ids) > self.limit:
            raise ContextOverflowError(len(chat.ids), self.limit)
        return chat

    def _fit(
        self, messages: list[Message], options: Options, rather_whole: bool = False
    ) -> tuple[Rendered, list[Message]]:
        """The chat's prompt, trimmed if that is asked for, and the messages that are in it."""
        if options.trim and rather_whole:
            with suppress(ContextOverflowError):
                chat = self.render_within_context(messages, options)
                if len(chat.ids) <= self.last_prefill_start or not can_stay_quick(self, messages, options):
                    return chat, messages
        try:
            if options.trim:
                return trim(self, messages, options)
            return self.render_within_context(messages, options), messages
        except ContextOverflowError as error:
            if self._tools_take_the_room(options):
                count = len(options.tools or ())
                tools = "Its tool takes" if count == 1 else f"Its {count} tools take"
                error.advice = f"{tools} more than half of the context. Offer fewer tools, or shorter ones."
                error.tools_take_the_room = True
            elif not options.trim and len(turn_starts(messages)) > 1:
                error.advice = "Shorten the chat, or set trim to leave its oldest turns out of the prompt."
            raise

    def _tools_take_the_room(self, options: Options) -> bool:
        """A client may add tools that its user never sees, so that even a greeting is too long."""
        if not options.tools:
            return False
        half = self.limit // 2
        text = self._template.render([ANY_QUESTION], tools=options.tools)
        return len(self._tokenizer.encode(enough_of(self._tokenizer, text, half))) > half

    def _render(self, messages: list[Message], options: Options, *, any_length: bool = False) -> Rendered:
        """A chat that is far too long raises as soon as that is certain, unless its caller wants `any_length`."""
        if len(messages) > self.limit and not any_length:  # each takes a token, and some templates take quadratic time
            raise ContextOverflowError(len(messages), self.limit, exact=False)
        parts = [part for message in messages for part in message.media]
        reader = self.picture_reader() if parts else None
        text = self._text(messages, options, reader.marks if reader else {})
        text, tiles = reader.expand(text, parts) if reader else (text, [])
        if not any_length:
            self._refuse_oversized(text, has_pictures=bool(tiles))
        ids = self._known(self._tokenizer.encode(text))
        if not reader:
            return Rendered(text, ids)
        ids, placed = reader.place(ids, tiles)
        reader.check_fits(len(ids), placed, sum(len(message.pictures) for message in messages))
        return Rendered(text, ids, placed)

    def _text(self, messages: list[Message], options: Options, marks: Mapping[str, str]) -> str:
        render = partial(self._template.render, tools=options.tools, thinking=options.enable_thinking, marks=marks)
        if not is_continued(messages, options):
            return render(self._with_schema(messages, options))
        if options.constrained:
            raise InputError("The assistant's last message cannot be continued under a schema or a required call.")
        *earlier, last = messages
        text = render([*earlier, replace(last, content=last.text + _GOES_ON)], open_reply=False)
        return text.rpartition(_GOES_ON)[0]

    def _with_schema(self, messages: list[Message], options: Options) -> list[Message]:
        """A schema that would crowd out the chat is enforced without being told."""
        if options.json_schema is None or options.must_call_tool:
            return messages
        note = schema_note(options.json_schema, messages)
        most = self.limit // _SCHEMAS_PER_CONTEXT
        if not note or len(note) > most * _CHARACTERS_PER_TOKEN or len(self._tokenizer.encode_plain(note)) > most:
            return messages
        return with_note(messages, note)

    def prompt(self, chat: Rendered, salt: str | None) -> Prompt:
        prompt = self.picture_reader().prompt(chat.ids, chat.tiles, salt) if chat.tiles else Prompt.from_ids(chat.ids)
        return prompt.salted(salt)

    def opening(self, messages: list[Message], options: Options) -> Rendered:
        """What every conversation starting with `messages` begins with.

        Two are rendered and compared, since a template may not render a system message alone.
        """
        one, other = (self._render([*messages, Message("user", word)], options) for word in ("Ask", "7"))
        ids = one.ids[: common_prefix(one.ids, other.ids)]
        if len(ids) > self.limit:
            raise ContextOverflowError(len(ids), self.limit)
        text = self._tokenizer.unescape(commonprefix([one.text, other.text]))  # noqa: RUF071
        return Rendered(text, ids, {start: tile for start, tile in one.tiles.items() if start < len(ids)})

    def _with_checkpoints(self, chat: Rendered, options: Options) -> Prompt:
        """The chat's prompt. A recurrent model keeps its state where later prompts are likely to part from this one.

        Another conversation parts after the instructions, another question after the last picture,
        and the next turn before the reply's opening, or before the schema that this one was told.
        """
        prompt = self.prompt(chat, options.cache_salt)
        if not self._runner.states.in_use:
            return prompt
        opening = common_prefix(self._tokenizer.encode(self._template.instructions_in(chat.text)), chat.ids)
        after_pictures = self.picture_reader().end_of(chat.tiles) if chat.tiles else 0
        reply_opening = self._template.output.reply_opening_tokens[options.enable_thinking]
        before_reply = len(chat.ids) - max(1, reply_opening)
        earlier = {opening if opening >= _LEAST_OPENING else 0, after_pictures}
        if before_note := chat.text.rpartition(NOTE_OPENING)[0]:
            earlier.add(common_prefix(self._tokenizer.encode(before_note), chat.ids))
        return replace(prompt, checkpoints=(*sorted(at for at in earlier if 0 < at < before_reply), before_reply))

    def reach(self, messages: list[Message]) -> int:
        """The part of the context that these messages' pictures must lie within."""
        return self.picture_reader().reach if any(message.media for message in messages) else self.limit

    def size_of(self, message: Message) -> int:
        """About how many tokens a message takes. One that is longer than the context is not counted to its end."""
        text = enough_of(self._tokenizer, message.text + str(message.as_dict().get("tool_calls", "")), self.limit)
        in_pictures = sum(self.picture_reader().size_of(part) for part in message.media)
        return len(self._tokenizer.encode(text)) + in_pictures + _TOKENS_AROUND_MESSAGE

    def forget_pictures(self) -> None:
        """Drop the encoder's recent outputs, for a benchmark."""
        self.picture_reader().forget()

    def ids(self, prompt: object) -> list[int]:
        """Of text or token ids, however many."""
        if isinstance(prompt, str):
            return self._known(self._tokenizer.encode(prompt, add_special_tokens=True))
        if not are_token_ids(prompt):
            raise InputError("A prompt must be text or a list of token ids. generate also takes embedding rows.")
        return self._known([int(token) for token in prompt])

    def _rows(self, prompt: Array) -> Array:
        hidden = self._runner.layout.hidden
        rows: Array = prompt[0] if prompt.ndim == 3 and len(prompt) == 1 else prompt
        if rows.ndim != 2 or rows.shape[1] != hidden or not (rows.dtype.kind == "f" or rows.dtype == BF16):
            raise InputError(
                f"Embedding rows must be floats of shape (n, {hidden}), not {prompt.dtype} {prompt.shape}."
            )
        if not (np.abs(rows.astype(np.float64)) < 3e38).all():
            raise InputError("The embedding rows hold NaN or infinite values.")
        return rows

    def picture_reader(self) -> PictureReader:
        if isinstance(self._reader, str):
            raise InputError(self._reader)
        return self._reader

    def _refuse_oversized(self, text: str, *, has_pictures: bool = False) -> None:
        if len(enough_of(self._tokenizer, text, self.limit)) < len(text):
            # Its tokens were not counted to the end, and "at least one too many" would mislead.
            size = "text and pictures" if has_pictures else f"{len(text):,} characters"
            problem = f"The prompt's {size} do not fit in the context, which holds {self.limit} tokens."
            raise ContextOverflowError(self.limit + 1, self.limit, exact=False, problem=problem)

    def _known(self, ids: list[int]) -> list[int]:
        rows = len(self._runner.embeddings)
        if ids and not 0 <= min(ids) <= max(ids) < rows:
            raise InputError(f"The prompt has a token id outside the model's vocabulary of {rows}.")
        return ids


def _require_checkable(options: Options) -> None:
    """What the grammar leaves out is checked afterwards, so a schema that cannot be is refused now."""
    from axllm.grammar.validation import require_checkable

    if options.json_schema is not None:
        require_checkable(json.dumps(options.json_schema))
    for tool in (options.tools or ()) if options.may_call_tools else ():
        with naming_tool(tool.name):
            require_checkable(json.dumps(tool.parameters))


def is_continued(messages: list[Message], options: Options) -> bool:
    """Whether the reply goes on with the last message. One that ends in tool calls is complete."""
    if not (options.continue_final_message and messages):
        return False
    return messages[-1].role == "assistant" and not messages[-1].tool_calls


def _with_ending(content: str | tuple[Part, ...], ending: str) -> str | tuple[Part, ...]:
    """With another last word, since one that is half typed splits into other tokens than the whole."""
    if isinstance(content, str):
        return _LAST_WORD.sub(ending, content, count=1)
    *parts, last = content
    return (*parts, _LAST_WORD.sub(ending, last, count=1)) if isinstance(last, str) else (*content, ending)


def enough_of(tokenizer: Tokenizer, text: str, limit: int, *, from_end: bool = False) -> str:
    """The text, or a start (or end) of it that already has more than `limit` tokens. The rest is never tokenised."""
    if len(text) <= _ALWAYS_WHOLE:
        return text
    most_characters, tokens = max(limit * _CHARACTERS_PER_TOKEN, 2 * _ALWAYS_WHOLE), 0
    for done in range(0, len(text), _PIECE):
        if done >= most_characters:
            raise InputError(
                f"The text has {len(text):,} characters, and this context takes at most {most_characters:,}. "
                "Remove its long runs of white space or of one mark."
            )
        part = text[-(done + _PIECE) :] if from_end else text[: done + _PIECE]
        piece = part[: len(part) - done] if from_end else part[done:]
        piece = piece.encode(errors="replace").decode()  # `encode` reports bad Unicode later
        tokens += len(tokenizer.encode(piece)) - _TOKENS_PER_CUT
        if tokens > limit:
            return part
    return text


def are_token_ids(value: Any) -> TypeGuard[Sequence[int]]:
    if isinstance(value, memoryview) and value.itemsize > 1:  # single bytes are more likely encoded text
        value = np.asarray(value)
    is_flat = is_list(value) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_flat and all(kind is not bool and issubclass(kind, Integral) for kind in set(map(type, value)))
