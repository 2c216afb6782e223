"""The public face of a loaded model."""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from axllm.api import prompts as tokens
from axllm.api.conversation import Conversation, request_options, split_options
from axllm.api.engine import Engine, LoadedModel, check_callbacks, read_settings
from axllm.api.precompute import store_opening
from axllm.api.settings import SETTINGS, PathLike
from axllm.api.stream import Stream
from axllm.base.errors import ContextOverflowError, InputError
from axllm.base.messages import Message, count_instructions, is_list, parse_messages, with_system
from axllm.base.options import Options
from axllm.base.parameters import read_switch
from axllm.base.results import Reply
from axllm.base.tensors import Array, to_float32
from axllm.device.layout import OutputHead
from axllm.model.description import Progress
from axllm.scheduler.request import Request
from axllm.scheduler.scoring import Classification
from axllm.scheduler.task import Prefill, WorkAhead

_OPTIONS = ("tools", "adapter", "trim", "enable_thinking", "cache_salt")


def classification(engine: Engine, messages: Any, labels: Any, options: Mapping[str, Any]) -> Classification:
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - set(_OPTIONS):
        raise InputError(f"classify samples nothing, so it has no option {name!r:.60}. It takes {', '.join(_OPTIONS)}.")
    if read_switch("enable_thinking", given.get("enable_thinking")):
        raise InputError("classify reads the label at the start of the reply, so the model cannot think first.")
    if engine.layout.head is not OutputHead.LOGITS:
        raise InputError("This build was compiled with --post_topk and gives no logits, so it cannot classify.")
    request = engine.requests.chat(parse_messages(messages), engine.options(given | {"enable_thinking": False}))
    tokens = _label_tokens(engine, request, labels)
    longest = len(request.prompt) + max(map(len, tokens.values()))
    if longest > engine.layout.limit:
        raise ContextOverflowError(longest, engine.layout.limit)
    return Classification(request.prompt, request.adapter, tokens, engine.stop_ids)


def _label_tokens(engine: Engine, request: Request, labels: Any) -> dict[str, list[int]]:
    """Each label as the model would write it at the start of its reply."""
    if not is_list(labels) or not labels or not all(isinstance(label, str) and label for label in labels):
        raise InputError("labels must be a list of texts, like ['yes', 'no']. Neither it nor they may be empty.")
    tokenizer, reply_format = engine.tokenizer, request.reply_format
    # Some templates open a thought whatever they are told.
    opening = tokenizer.encode(reply_format.end_think + reply_format.after_thought) if request.in_thought else []
    space = " " if reply_format.leading_space else ""
    label_of: dict[tuple[int, ...], str] = {}
    for label in labels:
        ids = tuple(opening + tokenizer.encode_plain(space + label))
        if ids in label_of:
            raise InputError(
                f"The labels {label_of[ids]!r:.40} and {label!r:.40} are the same to the model. Give each once."
            )
        if max(ids, default=0) >= engine.vocab or len(ids) == len(opening):
            raise InputError(f"The model has no tokens for the label {label!r:.40}.")
        label_of[ids] = label
    if not engine.stop_ids and any(ids[:end] in label_of for ids in label_of for end in range(len(ids))):
        raise InputError("This model has no end-of-text token, so no label can be the start of another.")
    return {label: list(ids) for ids, label in label_of.items()}


Messages = Sequence[Mapping[str, Any] | Message]
Prompt = str | Sequence[int] | Array


class LLM(LoadedModel):
    """A model on an NPU or on the simulator. Safe to share between threads.

    `model` is a folder, a name under ./models, or a hub id. docs/api.md lists the settings (backend,
    tokenizer, cache_dir, devices, max_context, ...) and the options of each request.
    """

    def __init__(self, model: PathLike, **settings: Any) -> None:
        self.engine = Engine(model, read_settings(settings, SETTINGS))
        self._requests = self.engine.requests

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **options: Any) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Any) -> Stream: ...
    def chat(self, messages: Messages, *, stream: bool = False, **options: Any) -> Reply | Stream:
        """Answer a conversation. Bad input raises here, before any work, also with `stream`."""
        stream = read_switch("stream", stream)
        started = self._start(self.engine.prepare_chat, parse_messages(messages), **options)
        return started if stream else started.result()

    def chat_many(self, chats: Sequence[Messages], *, progress: Progress | None = None, **options: Any) -> list[Reply]:
        """Answer several conversations in shared passes. The replies come in order, and `progress` counts them."""
        check_callbacks(progress, None)
        if not is_list(chats) or not all(map(is_list, chats)):
            raise InputError("chat_many takes a list of conversations, each a list of messages.")
        streams = [self._start(self.engine.prepare_chat, parse_messages(messages), **options) for messages in chats]
        replies = []
        try:
            self.engine.start(streams)
            for stream in streams:
                replies.append(stream.result())
                if progress:
                    progress(len(replies), len(streams))
        finally:
            for stream in streams:
                stream.cancel()
        return replies

    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[False] = False, **options: Any) -> Reply: ...
    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[True], **options: Any) -> Stream: ...
    def generate(self, prompt: Prompt, *, stream: bool = False, **options: Any) -> Reply | Stream:
        """Continue text, token ids or embedding rows, without the chat template."""
        stream = read_switch("stream", stream)
        started = self._start(self.engine.prepare_text, prompt, **options)
        return started if stream else started.result()

    def _start(
        self,
        prepare: Callable[[Any, Options], Request],
        given: Any,
        /,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **options: Any,
    ) -> Stream:
        check_callbacks(progress, cancel)
        return self.engine.submit(prepare(given, self.engine.options(options)), progress, cancel)

    def prefill(
        self,
        messages: Messages,
        *,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **options: Any,
    ) -> int:
        """Work ahead on a chat whose last message is still growing, so that `chat` has only its end to read.

        It waits while other requests run. Returns how many tokens are ready, or 0 if it was cancelled.
        """
        check_callbacks(progress, cancel)
        request = self._requests.ahead(messages, self.engine.options(options))
        if request is None:
            return 0
        task = WorkAhead(request.prompt, request.adapter)
        task.cancel_event = cancel
        return self.engine.run(task, progress)

    def classify(self, messages: Messages, labels: Sequence[str], **options: Any) -> dict[str, float]:
        """The probability of each label as the whole reply, if only these were allowed. The likeliest comes first."""
        return self.engine.run(classification(self.engine, messages, labels, options))

    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The token ids of a text. `add_special_tokens` adds what `generate` does, such as a BOS token."""
        return tokens.tokenize(self.engine.tokenizer, text, add_special_tokens)

    def render(self, messages: Messages, **options: Any) -> list[int]:
        """The token ids of the prompt that `chat` would run with these options."""
        return self._requests.render(messages, self.engine.options(options)).ids

    def embed(self, prompt: str | Sequence[int]) -> Array:
        """The float32 embedding rows of text or ids, to join with an encoder's rows for `generate`.

        Text begins with the model's BOS token, if it has one. `embed(tokenize(text))` leaves that out.
        """
        return to_float32(self.engine.runner.embeddings[self._requests.prompts.ids(prompt)])

    def logits(
        self, prompt: Prompt, *, adapter: PathLike | Literal[False] | None = None, cache_salt: str | None = None
    ) -> Array:
        """The model's float32 logits for the token after `prompt`."""
        options = self.engine.options({"adapter": adapter, "cache_salt": cache_salt, "logprobs": 0})
        request = self._requests.raw(prompt, options)
        task = Prefill(request.prompt, request.adapter, lambda slot, output: output.logits().dense(padded=True))
        return self.engine.run(task)

    def precompute(
        self,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
        *,
        messages: Messages | None = None,
        metadata: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Path:
        """Store the opening that conversations with this system prompt, tools and example `messages` share.

        The examples may hold pictures.
        """
        check_callbacks(progress, None)
        checked = self.engine.options({"tools": tools, **options})
        examples = parse_messages(messages) if messages else []
        if system is not None and count_instructions(examples):
            raise InputError("The example messages begin with a system prompt of their own. Give only one.")
        path = store_opening(self.engine, with_system(examples, system), checked, metadata, progress=progress)
        assert path, "a pinned entry is always written"
        return path

    def conversation(self, system: str | None = None, **options: Any) -> Conversation:
        """A chat that keeps its history. `options` apply to every turn."""
        _, _, shared = split_options(options)
        self.engine.options(request_options(shared))
        return Conversation(self, system, options)

    def reset(self) -> None:
        """Forget the prefixes that are held in memory. Stored caches stay."""
        self.engine.call(self.engine.cache.forget)
