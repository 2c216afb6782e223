"""From what a caller gives (messages, text, ids or embedding rows, and options) to a checked request."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from axllm.api.prompts import PromptBuilder, Rendered, is_continued
from axllm.base.errors import AxllmError, ContextOverflowError, InputError
from axllm.base.messages import Message, count_instructions, with_system
from axllm.base.options import Options, check_options
from axllm.chat.constraint import Constraint, Grammars
from axllm.chat.reply_formats import REPLY_FORMATS, ReplyFormat
from axllm.device.layout import OutputHead
from axllm.grammar.limits import naming_tool
from axllm.model.adapters import Adapter, open_adapter
from axllm.model.description import Model
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Prompt
from axllm.scheduler.request import Request
from axllm.tokenizer.tokenizer import Tokenizer


def room_for_prompt(limit: int, options: Options) -> int:
    """The most tokens that a trimmed prompt should have, which leaves some of the context for the reply."""
    return limit - min(options.max_tokens or limit, limit // 4)


def fit(prompts: PromptBuilder, messages: list[Message], options: Options) -> tuple[Rendered, list[Message]]:
    """The chat's prompt, trimmed if that is asked for, and the messages that are in it."""
    if options.trim:
        return trim(prompts, messages, options)
    try:
        return _render(prompts, messages, options), messages
    except ContextOverflowError as error:
        if len(_turn_starts(messages)) > 1:
            error.advice = "Shorten the chat, or set trim to leave its oldest turns out of the prompt."
        raise


def trim(prompts: PromptBuilder, messages: list[Message], options: Options) -> tuple[Rendered, list[Message]]:
    """Begin with the last turn alone, which must fit, and move the start back for as long as the prompt fits."""
    room, starts = room_for_prompt(prompts.limit, options), _turn_starts(messages)
    kept = _starting_at(messages, starts[-1])
    chat = _render(prompts, kept, options)
    spare = min(room, prompts.reach(messages)) - len(chat.ids)
    # So many recent turns are as good as sure to fit, although their size is only an estimate.
    recent = _turn_within(prompts, messages, starts, spare // 3)
    for turn in _rounded_down(recent):
        more = _starting_at(messages, starts[turn])
        if len(more) == len(kept):
            continue
        try:
            longer = _render(prompts, more, options)
        except ContextOverflowError:
            break
        if len(longer.ids) > room:
            break
        chat, kept = longer, more
    return chat, kept


def _starting_at(messages: list[Message], start: int) -> list[Message]:
    return [message for message in messages[:start] if message.role == "system"] + messages[start:]


def _render(prompts: PromptBuilder, messages: list[Message], options: Options) -> Rendered:
    chat = prompts.render(messages, options)
    if len(chat.ids) > prompts.limit:
        raise ContextOverflowError(len(chat.ids), prompts.limit)
    return chat


def _turn_starts(messages: list[Message]) -> list[int]:
    """A turn is a user's message with all that answers it."""
    questions = (at for at, message in enumerate(messages) if message.role == "user")
    return sorted({count_instructions(messages), *questions})


def _turn_within(prompts: PromptBuilder, messages: list[Message], starts: list[int], tokens: int) -> int:
    """The number of the earliest turn that begins within about so many tokens before the last turn."""
    for turn in range(len(starts) - 1, 0, -1):
        tokens -= sum(map(prompts.size_of, messages[starts[turn - 1] : starts[turn]]))
        if tokens < 0:
            return turn
    return 0


def _rounded_down(turn: int) -> list[int]:
    """A turn's number, rounded down to multiples of 1, 2, 4 and so on: 13 gives 13, 12, 8 and 0.

    A prompt that starts at a new place has to be read again. Round numbers stay the same while the chat grows,
    so the start moves only now and then.
    """
    return sorted({turn - turn % 2**power for power in range(turn.bit_length() + 1)}, reverse=True)


_NEEDS_LOGITS = ("temperature", "logit_bias", "min_tokens", "frequency_penalty", "presence_penalty", "beam_width")

log = logging.getLogger(__name__)


class RequestBuilder:
    """It runs in the caller's thread, and touches neither the device nor its cache."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        prompts: PromptBuilder,
        reply_format: ReplyFormat,
        stop_ids: list[int],
        runner: Runner,
        defaults: Mapping[str, Any],
        adapters: dict[str, list[Path] | Path],
        spelling: Callable[[str, str | None], str],
    ) -> None:
        self._spelling = spelling
        self._model, self._tokenizer, self.prompts, self._stop_ids = model, tokenizer, prompts, stop_ids
        self._runner, self._layout, self._limit = runner, runner.layout, runner.layout.limit
        self._defaults, self._adapters, self._format = defaults, adapters, reply_format
        self._warned_of_prefill_limit = False

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._runner.vocab, self._stop_ids)

    def warn_past_prefill_limit(self, tokens: int, *, stored: bool = False) -> None:
        """Say, once per loaded model, why a prompt of this length is slow. `stored` is for a prompt cache."""
        limit = self._layout.prefill_limit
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

    def options(self, given: Mapping[str, Any]) -> Options:
        options = check_options(given, self._defaults)
        if any(token >= self._runner.vocab for token in options.logit_bias):
            raise InputError(f"logit_bias has a token id past the vocabulary of {self._runner.vocab}.")
        if self._layout.head is OutputHead.BEST_TOKEN:
            asked = [name for name in _NEEDS_LOGITS if getattr(options, name)]
            if (
                asked
                or options.constrained
                or options.width > 1
                or options.logprobs is not None
                or options.repetition_penalty != 1
            ):
                raise InputError(
                    "This build was compiled with --post_topk and gives no logits, so it is greedy only: "
                    "no sampling, penalties, logprobs, n or schemas."
                )
        if given.get("enable_thinking") is False:  # some templates have no switch, and always open a thought
            options = replace(options, thinking_budget=0)
        return options

    def check(self, given: Mapping[str, Any]) -> None:
        """For options that many requests will share: a bad adapter or schema fails now, and not in each."""
        self._request(Prompt.from_ids([0]), self.options(given), in_thought=False)

    def thinks(self, options: Options) -> bool:
        """Whether a reply with these options may think first."""
        by_default = self.prompts.template.output.thinks_by_default
        return by_default if options.enable_thinking is None else options.enable_thinking

    def render(self, messages: list[Message], options: Options) -> Rendered:
        """Callers count a chat's tokens with this, so its text need not fit in the context."""
        checked = self.with_system(messages, options.cache_salt)
        if options.trim:
            return trim(self.prompts, checked, options)[0]
        return self.prompts.render(checked, options, any_length=True)

    def chat(self, messages: list[Message], options: Options) -> Request:
        checked = self.with_system(messages, options.cache_salt)
        chat, kept = fit(self.prompts, checked, options)
        prompt = self.prompts.prompt(chat, options.cache_salt)
        if self._runner.states.in_use:
            prompt = replace(prompt, checkpoints=self.prompts.checkpoints(options, chat))
        request = self._request(prompt, options, in_thought=chat.text.rstrip().endswith(self._format.think))
        request.chat = not is_continued(checked, options)  # in mid-turn, a leading space is content
        request.dropped_messages = len(checked) - len(kept)
        self.warn_past_prefill_limit(len(prompt))
        return request

    def ahead(self, messages: list[Message], options: Options) -> Request | None:
        """`chat` without what may still change: the last word, and the template's tail. None if nothing is left."""
        checked = self.with_system(messages, options.cache_salt)
        chat, kept = fit(self.prompts, checked, options)
        if not (length := self.prompts.settled_length(kept, options, chat)):
            return None
        prompt = self.prompts.prompt(chat, options.cache_salt).cut(length)
        if self._runner.states.in_use:
            checkpoints = self.prompts.checkpoints(options, chat)
            prompt = replace(prompt, checkpoints=tuple(at for at in checkpoints if at <= length))
        return self._request(prompt, options, in_thought=False)

    def raw(self, prompt: Any, options: Options) -> Request:
        if options.tools:
            raise InputError("tools need the chat template. Use chat(), not generate().")
        room = room_for_prompt(self._limit, options) if options.trim else None
        if isinstance(prompt, np.ndarray) and prompt.ndim > 1:
            checked = Prompt.from_embeddings(self.prompts.rows_to_run(prompt, room))
        else:
            checked = Prompt.from_ids(self.prompts.ids_to_run(prompt, room))
            if self._runner.states.in_use:  # for a repeat, or a longer prompt whose last word splits differently
                checked = replace(checked, checkpoints=(len(checked) - 1,))
        request = self._request(checked.salted(options.cache_salt), options, in_thought=False)
        self.warn_past_prefill_limit(len(checked))
        return request

    def with_system(self, messages: list[Message], salt: str | None = None) -> list[Message]:
        """With the default system prompt of the vendor's config, if there is no other.

        It is spelt as in the cache that was built from it, so that the same file hits however it was read.
        """
        messages = with_system(messages, self._model.system_prompt)
        if not messages or messages[0].role != "system":
            return messages
        system = self._spelling(messages[0].text, salt)
        return [replace(messages[0], content=system), *messages[1:]]

    def _request(self, prompt: Prompt, options: Options, in_thought: bool) -> Request:
        if options.may_call_tools and not self._format.has_calls and not options.constrained:
            raise InputError(
                "This model's chat template asks for tool calls in a format that cannot be read, so it takes tools "
                "only when tool_choice requires a call. "
                f"The formats are {', '.join(known.name for known in REPLY_FORMATS)}."
            )
        if not len(prompt):
            raise InputError("The prompt is empty.")
        if len(prompt) > self._limit:
            raise ContextOverflowError(len(prompt), self._limit)
        adapter = self.adapter(options.adapter)
        self._runner.stack.check_adapter(adapter)
        max_tokens = min(options.max_tokens or self._limit, max(1, self._limit - len(prompt)))
        request = Request(prompt, options, max_tokens, self._tokenizer, self._stop_ids, adapter, in_thought=in_thought)
        request.reply_format = self._format
        if options.constrained:
            request.constraint = self._grammars.compile(options, self._format, in_thought)
        elif options.has_strict_tools:
            request.constraint = self._strict_calls(options, in_thought)
        return request

    def _strict_calls(self, options: Options, in_thought: bool) -> Constraint | None:
        """Every call of a strict tool is checked once it is written. A grammar, where possible, makes it pass."""
        from axllm.grammar.validation import require_checkable

        for tool in (tool for tool in options.tools or () if tool.strict):
            with naming_tool(tool.name):
                require_checkable(json.dumps(tool.parameters))
        if self._layout.head is OutputHead.BEST_TOKEN:
            return None
        try:
            return self._grammars.strict_calls(options, self._format, in_thought)
        except AxllmError:  # for example without the schema extra
            return None
