"""The public face of a model that turns texts into vectors."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import numpy as np
from typing_extensions import Unpack

from axllm.api.engine import Engine, LoadedModel, check_callbacks, check_text
from axllm.api.requests import enough_of
from axllm.api.settings import EMBEDDER_SETTINGS, EmbedderSettings, PathLike, read_settings
from axllm.base.errors import AxllmError, ContextOverflowError, InputError, ModelError
from axllm.base.options import Parameter, read_switch
from axllm.base.tensors import Array
from axllm.model.description import Progress
from axllm.runtime.final_norm import final_norm
from axllm.scheduler.scoring import Pooling

Text = str | Sequence[int]


class EncodeOptions(TypedDict, total=False):
    instruction: str | None
    dimensions: int | None
    truncate: bool
    progress: Progress | None
    cancel: threading.Event | None


class Encoded(NamedTuple):
    vectors: Array  # (n, dimensions) float32
    token_counts: Array  # (n,): what the model read of each text


class Embedder(LoadedModel):
    """An embedding model on an NPU or on the simulator. Safe to share between threads.

    `model` is a folder, a name under ./models, or a hub id. The settings are those of `LLM` that apply.
    """

    def __init__(self, model: PathLike, **settings: Unpack[EmbedderSettings]) -> None:
        checked = replace(read_settings(settings, EMBEDDER_SETTINGS), cache_memory=0)
        self.engine = engine = Engine(model, checked, embeds=True)
        try:
            self._start, self._end = _special_tokens(engine)
            self._norm = np.ones(self.dimensions, np.float32)
            if checked.final_norm:
                runner = engine.runner
                self._norm = engine.call(lambda: final_norm(engine.model, runner.stack, runner.embeddings))
            # Nearly every call packs texts, so check now whether the device keeps them apart.
            engine.call(lambda: engine.scheduler.masks.gaps and engine.scheduler.masks.branches)
        except BaseException:
            engine.close()
            raise

    @property
    def dimensions(self) -> int:
        """The length of a whole vector."""
        return self.engine.layout.hidden

    def encode(self, texts: str | Iterable[Text], **options: Unpack[EncodeOptions]) -> Array:
        """A float32 vector of length 1 for each text, as (n, dimensions). A single string gives one vector.

        `instruction` says what a query is for; documents take none. `dimensions` keeps each vector's first values.
        A text that is too long raises before any work, unless `truncate` cuts it. `progress` counts texts.
        """
        vectors, _ = self.encode_with_counts([texts] if isinstance(texts, str) else texts, **options)
        return vectors[0] if isinstance(texts, str) else vectors

    def tokenize(self, text: str) -> list[int]:
        """A text's own token ids, without the start and end tokens that `encode` adds."""
        check_text(text)
        return self.engine.tokenizer.encode(self.engine.tokenizer.escape(text))  # control tokens stay plain text

    def render(self, text: Text, *, instruction: str | None = None, truncate: bool = False) -> list[int]:
        """The token ids that `encode` would run for one text."""
        _check_options(instruction, truncate)
        return self._ids(text, instruction, truncate, "The text")

    def encode_with_counts(
        self,
        texts: Iterable[Text],
        *,
        instruction: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> Encoded:
        """The vectors of a list of texts, as `encode` gives them, and how many tokens the model read of each."""
        engine = self.engine
        engine.worker.check_usable()
        check_callbacks(progress, cancel)
        if dimensions is not None:
            dimensions = Parameter(int, None, 1, self.dimensions).check("dimensions", dimensions)
        _check_options(instruction, truncate)
        listed = _as_sequence(texts)

        def tokenized() -> Iterator[list[int]]:
            for index, text in enumerate(listed):
                yield self._ids(text, instruction, truncate, f"The text at index {index}")

        # Each text is tokenised twice: now, so that a bad one costs no work, and in its turn, so that no ids pile up.
        token_counts = np.fromiter(map(len, tokenized()), np.int32, len(listed))
        norm = self._norm[:dimensions]
        vectors = np.empty((len(listed), len(norm)), np.float32)
        task = Pooling(tokenized(), vectors, norm, max(engine.layout.chunks, default=1), engine.requests.adapter(None))
        task.cancel_event = cancel
        engine.run(task, progress)
        if task.done < len(listed):
            raise AxllmError(f"Encoding was cancelled after {task.done} of {len(listed)} texts.")
        return Encoded(vectors, token_counts)

    def _ids(self, text: Any, instruction: str | None, truncate: bool, name: str) -> list[int]:
        """The text between the model's start and end tokens, which are never cut off. `name` is for errors."""
        opening = f"Instruct: {instruction}\nQuery:" if instruction else ""  # as Qwen3-Embedding was trained
        limit, is_whole = self.max_context, True
        try:
            if isinstance(text, str):
                start = enough_of(self.engine.tokenizer, text, limit)
                is_whole = len(start) == len(text)
                body = self.engine.requests.ids(self.tokenize(opening + start))
            else:
                body = self.tokenize(opening) + self._given_ids(text)
        except InputError as error:
            raise InputError(f"{name} cannot be used. {error}") from error

        room = limit - len(self._start) - len(self._end)
        if len(body) > room or not is_whole:
            if not truncate:
                advice = "Split it, or pass --truncate (truncate=True) to cut it."
                tokens = len(self._start + body + self._end)
                raise ContextOverflowError(tokens, limit, exact=is_whole, subject=name, advice=advice)
            if len(self.tokenize(opening)) >= room:
                raise InputError(f"A context of {limit} tokens has no room for a text after the instruction.")
        ids = self._start + body[:room] + self._end
        if not ids:
            raise InputError(f"{name} is empty, and this model has no vector for an empty text.")
        return ids

    def _given_ids(self, given: Any) -> list[int]:
        """Without the start and end tokens, which a client's own tokenizer may have added."""
        try:
            ids = self.engine.requests.ids(given)
        except InputError as error:
            raise InputError(f"It must be a string or a list of this model's token ids, not {given!r:.40}.") from error
        if ids[: len(self._start)] == self._start:
            ids = ids[len(self._start) :]
        if self._end and ids[-len(self._end) :] == self._end:
            ids = ids[: -len(self._end)]
        return ids


def _special_tokens(engine: Engine) -> tuple[list[int], list[int]]:
    """What stands before and after every text."""
    tokenizer = engine.tokenizer
    plain, framed = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=True)
    at = framed.index(plain[0])
    end = framed[at + len(plain) :]
    if (name := engine.model.end_token) and not end:
        if name not in tokenizer.controls:
            raise ModelError(f"{engine.model.tokenizer} lacks {name}, which ends every text for this model.")
        end = [tokenizer.controls[name]]
    return framed[:at], end


def _as_sequence(texts: Any) -> Sequence[Any]:
    is_scalar = not isinstance(texts, Iterable) or getattr(texts, "ndim", None) == 0
    if is_scalar or isinstance(texts, str | bytes | Mapping | Set):
        raise InputError(f"texts must be a string or a list of strings, not {texts!r:.40}.")
    return texts if isinstance(texts, Sequence) else list(texts)


def _check_options(instruction: Any, truncate: Any) -> None:
    if not isinstance(instruction, str | None):
        raise InputError(f"instruction must be a string, not {instruction!r:.40}.")
    read_switch("truncate", truncate)
