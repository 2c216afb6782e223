"""Text to token ids and back, for callers."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from axllm.errors import InputError
from axllm.parameters import read_switch
from axllm.text.messages import is_list
from axllm.text.tokenizer import Tokenizer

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
