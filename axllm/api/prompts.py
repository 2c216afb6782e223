"""From messages, text, ids or embedding rows to a prompt's tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from axllm.base.errors import ContextOverflowError, InputError
from axllm.base.messages import Message, Part, is_list
from axllm.base.options import Options, read_switch
from axllm.base.tensors import BF16, Array
from axllm.chat.template import ChatTemplate
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Prompt, common_prefix
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.vision.families import Tile
from axllm.vision.reader import PictureReader

_CHARACTERS_PER_TOKEN = 16  # only padding has more on average, and it is the slowest text to tokenise
_PIECE = 4096  # characters that are tokenised in one go
_ALWAYS_WHOLE = 4 * _PIECE
_TOKENS_PER_CUT = 64  # a cut adds no more than this, even through a word or a control token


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


def are_token_ids(value: Any) -> bool:
    if isinstance(value, memoryview) and value.itemsize > 1:  # single bytes are more likely encoded text
        value = np.asarray(value)
    is_flat = is_list(value) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_flat and all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, value)))


def checked_text(text: Any) -> str:
    if not isinstance(text, str):
        raise InputError(f"tokenize takes a string, not {text!r:.40}.")
    return text


def tokenize(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    return tokenizer.encode(
        checked_text(text), add_special_tokens=read_switch("add_special_tokens", add_special_tokens)
    )


def detokenize(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    if not are_token_ids(ids):
        raise InputError("detokenize takes a list of token ids.")
    for token in ids:
        if not 0 <= token < tokenizer.size:
            raise InputError(f"The token id {token} is outside the vocabulary of {tokenizer.size}.")
    return tokenizer.decode([int(token) for token in ids])


_TOKENS_AROUND_MESSAGE = 5  # its role and markers, in most templates
_LAST_WORD = re.compile(r"\s?\S{0,12}\s{0,12}\Z")  # bounded, as Chinese has no spaces
_GOES_ON = "TheReplyGoesOnHere"  # shows where the template begins to close a turn
_LEAST_OPENING = 16  # tokens; a shorter one is read again sooner than its snapshot is taken


@dataclass(frozen=True)
class Rendered:
    """A chat as the model reads it. Its pictures have their places, but are not decoded yet."""

    text: str
    ids: list[int]
    tiles: Mapping[int, Tile] = field(default_factory=dict)  # by their first token


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, runner: Runner, reader: PictureReader | str):
        """In place of a `reader`, a model that takes no pictures has the reason."""
        self._tokenizer, self.template, self._runner, self._reader = tokenizer, template, runner, reader
        self.limit = runner.layout.limit

    def render(self, messages: list[Message], options: Options, *, any_length: bool = False) -> Rendered:
        """A chat that is far too long raises as soon as that is certain, unless its caller wants `any_length`."""
        if len(messages) > self.limit and not any_length:  # each takes a token, and some templates take quadratic time
            raise ContextOverflowError(len(messages), self.limit, exact=False)
        encode = self._encode if any_length else self._encode_unless_oversized
        parts = [part for message in messages for part in message.media]
        marks = self._pictures().marks if parts else {}
        text = self._text(messages, options, marks)
        if not parts:
            return Rendered(text, encode(text))
        reader = self._pictures()
        text, tiles = reader.expand(text, parts)
        ids, placed = reader.place(encode(text), tiles)
        reader.check_fits(len(ids), placed, sum(len(message.pictures) for message in messages))
        return Rendered(text, ids, placed)

    def _text(self, messages: list[Message], options: Options, marks: Mapping[str, str]) -> str:
        render = partial(self.template.render, tools=options.tools, thinking=options.enable_thinking, marks=marks)
        if not is_continued(messages, options):
            return render(messages)
        if options.constrained:
            raise InputError("The assistant's last message cannot be continued under a schema or a required call.")
        *earlier, last = messages
        text = render([*earlier, replace(last, content=last.text + _GOES_ON)], open_reply=False)
        return text.rpartition(_GOES_ON)[0]

    def prompt(self, chat: Rendered, salt: str | None) -> Prompt:
        prompt = self._pictures().prompt(chat.ids, chat.tiles, salt) if chat.tiles else Prompt.from_ids(chat.ids)
        return prompt.salted(salt)

    def opening(self, messages: list[Message], options: Options) -> Rendered:
        """What every conversation starting with `messages` begins with.

        Two are rendered and compared, since a template may not render a system message alone.
        """
        one, other = (self.render([*messages, Message("user", word)], options) for word in ("Ask", "7"))
        ids = one.ids[: common_prefix(one.ids, other.ids)]
        if len(ids) > self.limit:
            raise ContextOverflowError(len(ids), self.limit)
        differences = (at for at, (a, b) in enumerate(zip(one.text, other.text, strict=False)) if a != b)
        text = self._tokenizer.unescape(one.text[: next(differences, len(one.text))])
        return Rendered(text, ids, {start: tile for start, tile in one.tiles.items() if start < len(ids)})

    def settled_length(self, messages: list[Message], options: Options, chat: Rendered) -> int:
        """How many of the chat's tokens stay as they are, however its last message goes on."""
        *earlier, last = messages
        length = len(chat.ids)
        for ending in ("", "7"):  # a template may trim the first, and the second may be what is there
            variant = self.render([*earlier, replace(last, content=_with_ending(last.content, ending))], options)
            length = min(length, common_prefix(chat.ids, variant.ids))
        return length

    def checkpoints(self, options: Options, chat: Rendered) -> tuple[int, ...]:
        """Where later prompts are likely to part from this one.

        Another conversation parts after the instructions, another question after the last picture,
        and the next turn before the reply's opening.
        """
        opening = common_prefix(self._tokenizer.encode(self.template.instructions_in(chat.text)), chat.ids)
        after_pictures = self._pictures().end_of(chat.tiles) if chat.tiles else 0
        reply_opening = self.template.output.reply_opening_tokens[options.enable_thinking]
        before_reply = len(chat.ids) - max(1, reply_opening)
        earlier = {opening if opening >= _LEAST_OPENING else 0, after_pictures}
        return (*sorted(length for length in earlier if 0 < length < before_reply), before_reply)

    def reach(self, messages: list[Message]) -> int:
        """The part of the context that these messages' pictures must lie within."""
        return self._pictures().reach if any(message.media for message in messages) else self.limit

    def size_of(self, message: Message) -> int:
        """About how many tokens a message takes. One that is longer than the context is not counted to its end."""
        text = enough_of(self._tokenizer, message.text + str(message.as_dict().get("tool_calls", "")), self.limit)
        in_pictures = sum(self._pictures().size_of(part) for part in message.media)
        return len(self._tokenizer.encode(text)) + in_pictures + _TOKENS_AROUND_MESSAGE

    def forget_pictures(self) -> None:
        """Drop the encoder's recent outputs, for a benchmark."""
        self._pictures().forget()

    def ids_to_run(self, prompt: Any, room: int | None) -> list[int]:
        """With `room`, only so many last tokens. Of an oversized text, no more is tokenised than it takes."""
        if isinstance(prompt, str) and room is None:
            return self._encode_unless_oversized(prompt, add_special_tokens=True)
        if isinstance(prompt, str):
            prompt = enough_of(self._tokenizer, prompt, self.limit, from_end=True)
        return _last(self.ids(prompt), room)

    def ids(self, prompt: Any) -> list[int]:
        """Of text or token ids, however many."""
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=True)
        if not are_token_ids(prompt):
            raise InputError("A prompt must be text or a list of token ids. generate also takes embedding rows.")
        return self._known([int(token) for token in prompt])

    def rows_to_run(self, prompt: Array, room: int | None) -> Array:
        hidden = self._runner.layout.hidden
        rows = prompt[0] if prompt.ndim == 3 and len(prompt) == 1 else prompt
        if rows.ndim != 2 or rows.shape[1] != hidden or not (rows.dtype.kind == "f" or rows.dtype == BF16):
            raise InputError(
                f"Embedding rows must be floats of shape (n, {hidden}), not {prompt.dtype} {prompt.shape}."
            )
        if not (np.abs(rows.astype(np.float64)) < 3e38).all():
            raise InputError("The embedding rows hold NaN or infinite values.")
        return _last(rows, room).astype(np.float32)

    def _pictures(self) -> PictureReader:
        if isinstance(self._reader, str):
            raise InputError(self._reader)
        return self._reader

    def _encode_unless_oversized(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(enough_of(self._tokenizer, text, self.limit)) < len(text):
            raise ContextOverflowError(self.limit + 1, self.limit, exact=False)
        return self._encode(text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._known(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def _known(self, ids: list[int]) -> list[int]:
        rows = len(self._runner.embeddings)
        if ids and not 0 <= min(ids) <= max(ids) < rows:
            raise InputError(f"The prompt has a token id outside the model's vocabulary of {rows}.")
        return ids


def is_continued(messages: list[Message], options: Options) -> bool:
    """Whether the reply goes on with the last message. One that ends in tool calls is complete."""
    if not (options.continue_final_message and messages):
        return False
    return messages[-1].role == "assistant" and not messages[-1].tool_calls


def _last(items: Any, count: int | None) -> Any:
    return items if count is None else items[-count:]


def _with_ending(content: str | tuple[Part, ...], ending: str) -> str | tuple[Part, ...]:
    """With another last word, since one that is half typed splits into other tokens than the whole."""
    if isinstance(content, str):
        return _LAST_WORD.sub(ending, content, count=1)
    *parts, last = content
    return (*parts, _LAST_WORD.sub(ending, last, count=1)) if isinstance(last, str) else (*content, ending)
