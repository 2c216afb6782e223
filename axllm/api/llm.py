"""The public face of a loaded model."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from typing_extensions import Unpack

from axllm.api.conversation import Conversation, TurnOptions
from axllm.api.engine import Engine, LoadedModel, check_callbacks, check_text, split_callbacks
from axllm.api.precompute import store_opening
from axllm.api.settings import SETTINGS, LLMSettings, PathLike, read_settings
from axllm.api.stream import Stream
from axllm.base.errors import AxllmError, ContextOverflowError, InputError
from axllm.base.messages import Message, count_instructions, is_list, parse_messages, with_system
from axllm.base.options import ChatOptions, ClassifyOptions, PromptOptions, ReplyOptions, Tools, read_switch
from axllm.base.results import Reply
from axllm.base.tensors import Array, to_float32
from axllm.cache.store import StoredCache, check_name
from axllm.device.layout import OutputHead
from axllm.model.description import Progress
from axllm.scheduler.scoring import Classification
from axllm.scheduler.task import Prefill, Request

Messages = Sequence[Mapping[str, Any] | Message]
Prompt = str | Sequence[int] | Array


class LLM(LoadedModel):
    """A model on an NPU or on the simulator. Safe to share between threads.

    `model` is a folder, a name under ./models, or a hub id. docs/api.md lists the settings (backend,
    tokenizer, cache_dir, devices, max_context, ...) and the options of each request.
    """

    def __init__(self, model: PathLike, **settings: Unpack[LLMSettings]) -> None:
        self.engine = Engine(model, read_settings(settings, SETTINGS))

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **options: Unpack[ChatOptions]) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatOptions]) -> Stream: ...
    @overload
    def chat(self, messages: Messages, *, stream: bool, **options: Unpack[ChatOptions]) -> Reply | Stream: ...
    def chat(self, messages: Messages, *, stream: bool = False, **options: Unpack[ChatOptions]) -> Reply | Stream:
        """Answer a conversation. Bad input raises here, before any work, also with `stream`."""
        stream = read_switch("stream", stream)
        given, progress, cancel = split_callbacks(options)
        request = self.engine.prepare_chat(parse_messages(messages), self.engine.options(given))
        answer = self.engine.submit(request, progress, cancel)
        return answer if stream else answer.result()

    def chat_many(self, chats: Sequence[Messages], **options: Unpack[ChatOptions]) -> list[Reply]:
        """Answer several conversations in shared passes. The replies come in order, and `progress` counts them."""
        if not is_list(chats) or not all(map(is_list, chats)):
            raise InputError("chat_many takes a list of conversations, each a list of messages.")
        engine = self.engine
        given, progress, cancel = split_callbacks(options)
        parsed = engine.options(given)
        streams = [engine.submit(engine.prepare_chat(parse_messages(chat), parsed), cancel=cancel) for chat in chats]
        replies = []
        try:
            engine.start(streams)
            for stream in streams:
                replies.append(stream.result())
                if progress:
                    progress(len(replies), len(streams))
        finally:
            for stream in streams:
                stream.cancel()
        return replies

    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[False] = False, **options: Unpack[ChatOptions]) -> Reply: ...
    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[True], **options: Unpack[ChatOptions]) -> Stream: ...
    @overload
    def generate(self, prompt: Prompt, *, stream: bool, **options: Unpack[ChatOptions]) -> Reply | Stream: ...
    def generate(self, prompt: Prompt, *, stream: bool = False, **options: Unpack[ChatOptions]) -> Reply | Stream:
        """Continue text, token ids or embedding rows, without the chat template."""
        stream = read_switch("stream", stream)
        given, progress, cancel = split_callbacks(options)
        answer = self.engine.submit(self.engine.prepare_text(prompt, self.engine.options(given)), progress, cancel)
        return answer if stream else answer.result()

    def prefill(self, messages: Messages, **options: Unpack[ChatOptions]) -> int:
        """Work ahead on a chat whose last message is still growing, so that `chat` has only its end to read.

        It waits while other requests run. Returns how many tokens are ready, or 0 if it was cancelled.
        """
        given, progress, cancel = split_callbacks(options)
        return self.engine.prefill(parse_messages(messages), self.engine.options(given), progress, cancel)

    def classify(
        self,
        messages: Messages,
        labels: Sequence[str],
        *,
        cancel: threading.Event | None = None,
        **options: Unpack[ClassifyOptions],
    ) -> dict[str, float]:
        """The probability of each label as the whole reply, if only these were allowed. The likeliest comes first."""
        check_callbacks(None, cancel)
        engine, known = self.engine, ClassifyOptions.__annotations__
        for name, value in options.items():
            if name not in known and value is not None:
                raise InputError(
                    f"classify samples nothing, so it has no option {name!r:.60}. It takes {', '.join(known)}."
                )
        if read_switch("enable_thinking", options.get("enable_thinking")):
            raise InputError("classify reads the label at the start of the reply, so the model cannot think first.")
        if engine.layout.head is not OutputHead.LOGITS:
            raise InputError("This build was compiled with --post_topk and gives no logits, so it cannot classify.")
        request = engine.requests.chat(parse_messages(messages), engine.options({**options, "enable_thinking": False}))
        label_ids = _label_tokens(engine, request, labels)
        longest = len(request.prompt) + max(map(len, label_ids.values()))
        if longest > self.max_context:
            raise ContextOverflowError(longest, self.max_context)
        task = Classification(request.prompt, request.adapter, label_ids, engine.stop_ids)
        task.cancel_event = cancel
        if not (probabilities := engine.run(task)):
            raise AxllmError("classify was cancelled.")
        return probabilities

    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The token ids of a text. `add_special_tokens` adds what `generate` does, such as a BOS token."""
        check_text(text)
        framed = read_switch("add_special_tokens", add_special_tokens)
        return self.engine.tokenizer.encode(text, add_special_tokens=framed)

    def render(self, messages: Messages, **options: Unpack[ReplyOptions]) -> list[int]:
        """The token ids of the prompt that `chat` would run with these options."""
        return self.engine.requests.render(parse_messages(messages), self.engine.options(options)).ids

    def embed(self, prompt: str | Sequence[int]) -> Array:
        """The float32 embedding rows of text or ids, to join with an encoder's rows for `generate`.

        Text begins with the model's BOS token, if it has one. `embed(tokenize(text))` leaves that out.
        """
        return to_float32(self.engine.runner.embeddings[self.engine.requests.ids(prompt)])

    def logits(
        self, prompt: Prompt, *, adapter: PathLike | Literal[False] | None = None, cache_salt: str | None = None
    ) -> Array:
        """The model's float32 logits for the token after `prompt`."""
        options = self.engine.options({"adapter": adapter, "cache_salt": cache_salt, "logprobs": 0})
        request = self.engine.requests.raw(prompt, options)
        task = Prefill(request.prompt, request.adapter, lambda slot, output: output.logits().dense(padded=True))
        return self.engine.run(task)

    def precompute(
        self,
        system: str | None = None,
        tools: Tools | None = None,
        *,
        name: str | None = None,
        messages: Messages | None = None,
        metadata: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        **options: Unpack[PromptOptions],
    ) -> Path:
        """Store the opening that conversations with this system prompt, tools and example `messages` share.

        Call it at every start: a cache that is there already is not computed again. It replaces the cache that had
        this `name`. The examples may hold pictures.
        """
        if name is not None:
            check_name(name)
        check_callbacks(progress, None)
        checked = self.engine.options({"tools": tools, **options})
        examples = parse_messages(messages) if messages else []
        if system is not None and count_instructions(examples):
            raise InputError("The example messages begin with a system prompt of their own. Give only one.")
        opening = with_system(examples, system)
        path = store_opening(self.engine, opening, checked, metadata, progress=progress, name=name)
        assert path, "a pinned entry is always written"
        return path

    def caches(self) -> list[StoredCache]:
        """The prompt caches in the cache directory, also those of other models. The oldest comes first."""
        return self.engine.store.listing()

    def remove_cache(self, name: str) -> None:
        """Delete the stored cache that has this name or id."""
        check_name(name)
        self.engine.store.remove(self.engine.store.find(name, by_start=False))

    def conversation(self, system: str | None = None, **options: Unpack[TurnOptions]) -> Conversation:
        """A chat that keeps its history. `options` apply to every turn."""
        return Conversation(self.engine, system, options)

    def reset(self) -> None:
        """Forget the prefixes that are held in memory. Stored caches stay."""
        self.engine.call(self.engine.cache.forget)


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
