"""The public face of a model that turns texts and pictures into vectors."""

import os
import threading
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypedDict

import numpy as np
from typing_extensions import Unpack

from axllm.api.engine import Engine, LoadedModel, check_callbacks, check_text
from axllm.api.requests import Rendered, enough_of
from axllm.api.settings import EMBEDDER_SETTINGS, EmbedderSettings, PathLike, read_settings
from axllm.base.errors import AxllmError, ContextOverflowError, InputError, ModelError
from axllm.base.messages import MAX_PICTURES, Clip, Message, is_list
from axllm.base.options import Parameter, read_switch
from axllm.base.pictures import Picture, open_picture
from axllm.base.tensors import Array
from axllm.model.description import Progress
from axllm.runtime.final_norm import final_norm
from axllm.runtime.slot import Prompt
from axllm.scheduler.scoring import Pooling

if TYPE_CHECKING:
    from PIL.Image import Image

PICTURE_BLOCK = 16  # inputs whose pictures are in memory at once

# Qwen3-VL-Embedding reads each input as a chat.
_CHAT_OPENING = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n"
_CHAT_CLOSING = "<|im_end|>\n<|im_start|>assistant\n"
_USUAL_INSTRUCTION = "Represent the user's input."


class Mixed(TypedDict, total=False):
    """Pictures and a text that get one vector together."""

    image: Any  # a picture as in a chat, or a list of them
    text: str


# A string is always text. A list of numbers is token ids, and an array of three axes is a picture.
Input: TypeAlias = "str | Sequence[int] | os.PathLike[str] | Image | Array | Mixed | Message"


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
            self._closing = engine.tokenizer.encode(_CHAT_CLOSING) if engine.model.embeds_pictures else []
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

    def encode(self, texts: "Input | Iterable[Input]", **options: Unpack[EncodeOptions]) -> Array:
        """A float32 vector of length 1 for each input, as (n, dimensions). A single input gives one vector.

        A string is always text. A picture is a `Path`, a Pillow image or an RGB array, or {"image": …, "text": …}.
        `instruction` says what a query is for; documents take none. `dimensions` keeps each vector's first values.
        A text that is too long raises before any work, unless `truncate` cuts it. `progress` counts texts.
        """
        is_single = isinstance(texts, str) or _may_have_pictures(texts)
        vectors, _ = self.encode_with_counts(_as_sequence([texts] if is_single else texts), **options)
        return vectors[0] if is_single else vectors

    def tokenize(self, text: str) -> list[int]:
        """A text's own token ids, without the start and end tokens that `encode` adds."""
        check_text(text)
        return self.engine.tokenizer.encode(self.engine.tokenizer.escape(text))  # control tokens stay plain text

    def render(self, text: Input, *, instruction: str | None = None, truncate: bool = False) -> list[int]:
        """The token ids that `encode` would run for one text."""
        _check_options(instruction, truncate)
        return self._render(text, instruction, truncate, "").ids

    def encode_with_counts(
        self,
        texts: Iterable[Input],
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

        def rendered(start: int, stop: int) -> Iterator[Rendered]:
            for index in range(start, stop):
                yield self._render(listed[index], instruction, truncate, f" at index {index}")

        # Each input is read twice: now, so that a bad one costs no work, and in its turn, so that nothing piles up.
        total = len(listed)
        token_counts = np.fromiter((len(one.ids) for one in rendered(0, total)), np.int32, total)
        norm = self._norm[:dimensions]
        vectors = np.empty((total, len(norm)), np.float32)
        chunk_rows, has_pictures = max(engine.layout.chunks, default=1), any(map(_may_have_pictures, listed))

        def pool(start: int, stop: int) -> None:
            prompts: Iterable[Prompt] = (engine.requests.prompt(one, None) for one in rendered(start, stop))
            if has_pictures:  # decode them here, and not in the thread that runs the device
                prompts = list(prompts)
            task = Pooling(prompts, vectors[start:stop], norm, chunk_rows, engine.requests.adapter(None))
            task.cancel_event = cancel
            engine.run(task, (lambda done, _: progress(start + done, total)) if progress else None)
            if start + task.done < stop:
                raise AxllmError(f"Encoding was cancelled after {start + task.done} of {total} texts.")

        block = PICTURE_BLOCK if has_pictures else max(total, 1)
        for start in range(0, total, block):
            pool(start, min(start + block, total))
        return Encoded(vectors, token_counts)

    def _render(self, given: Any, instruction: str | None, truncate: bool, place: str) -> Rendered:
        """The input between the model's start and end tokens, which are never cut off. `place` is for errors."""
        name = f"The {'input' if _may_have_pictures(given) else 'text'}{place}"
        opening, limit = self._opening(instruction), self.max_context
        try:
            body, is_whole = self._body(opening, given)
        except InputError as error:
            raise InputError(f"{name} cannot be used. {error}") from error

        end = self._closing + self._end
        room = limit - len(self._start) - len(end)
        if len(body.ids) > room or not is_whole:
            tokens = len(self._start + body.ids + end)
            if body.tiles and self.engine.requests.picture_reader().end_of(body.tiles) > room:
                raise ContextOverflowError(tokens, limit, exact=is_whole, subject=name, advice="Send fewer pictures.")
            if not truncate:
                advice = "Split it, or pass --truncate (truncate=True) to cut it."
                raise ContextOverflowError(tokens, limit, exact=is_whole, subject=name, advice=advice)
            if len(self.engine.tokenizer.encode(opening)) >= room:
                raise InputError(f"A context of {limit} tokens has no room for a text after the instruction.")
        ids = self._start + body.ids[:room] + end
        if not ids:
            raise InputError(f"{name} is empty, and this model has no vector for an empty text.")
        tiles = {len(self._start) + at: tile for at, tile in body.tiles.items()}
        if tiles:
            self.engine.requests.picture_reader().check_fits(len(ids), tiles, len(tiles))
        return Rendered(body.text, ids, tiles)

    def _opening(self, instruction: str | None) -> str:
        """What stands before the input, as the model was trained."""
        escape = self.engine.tokenizer.escape
        if not self.engine.model.embeds_pictures:
            return f"Instruct: {escape(instruction)}\nQuery:" if instruction else ""
        sentence = (instruction or "").strip() or _USUAL_INSTRUCTION
        if not unicodedata.category(sentence[-1]).startswith("P"):  # punctuation
            sentence += "."
        return _CHAT_OPENING.format(escape(sentence))

    def _body(self, opening: str, given: Any) -> tuple[Rendered, bool]:
        """The opening and the input, and whether that is all of it: of a text that is far too long, a start will do."""
        tokenizer, requests = self.engine.tokenizer, self.engine.requests
        if not (isinstance(given, str) or _may_have_pictures(given)):
            return Rendered(opening, tokenizer.encode(opening) + self._given_ids(given)), True
        message = Message("user", given) if isinstance(given, str) else parse_input(given)
        reader = requests.picture_reader() if message.media else None
        text, is_whole = opening, True
        for part in message.parts:
            if isinstance(part, str):
                start = enough_of(tokenizer, part, self.max_context)
                is_whole &= len(start) == len(part)
                text += tokenizer.escape(start)
            elif reader:
                text += reader.marks["video" if isinstance(part, Clip) else "image"]
        if not reader:
            return Rendered(text, requests.ids(tokenizer.encode(text))), is_whole
        text, tiles = reader.expand(text, message.media)
        return Rendered(text, *reader.place(requests.ids(tokenizer.encode(text)), tiles)), is_whole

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


def _may_have_pictures(given: Any) -> bool:
    """By its type alone."""
    is_pillow = hasattr(given, "getbands")
    return is_pillow or isinstance(given, os.PathLike | Mapping | Message | Picture) or getattr(given, "ndim", 0) == 3


def parse_input(given: Any, *, allow_paths: bool = True, folder: Path | None = None) -> Message:
    """A picture, or a `Mixed`. The keywords are those of `open_picture`."""
    if isinstance(given, Message):
        return given
    fields = given if isinstance(given, Mapping) else {"image": given}
    image, text = fields.get("image"), fields.get("text")
    images = [] if image is None else image if is_list(image) else [image]
    if fields.keys() - {"image", "text"} or not isinstance(text, str | None) or (text is None and not images):
        raise InputError("A dict must have an 'image', a 'text' that is a string, or both, and no other key.")
    if len(images) > MAX_PICTURES:
        raise InputError(f"It has {len(images)} pictures, and the limit is {MAX_PICTURES}.")
    pictures = [open_picture(source, allow_paths=allow_paths, folder=folder) for source in images]
    return Message("user", (*pictures, text or "") if pictures else text or "")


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
