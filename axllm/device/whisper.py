"""Whisper's two sessions: an encoder that hears 30 seconds, and a decoder that takes one token a step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from axllm.base.errors import DeviceError, InputError
from axllm.base.tensors import Array

FRAMES = 3000  # of a window's log-mel features
AUDIO_ROWS = 1500  # that the encoder makes of them


class WhisperShape(NamedTuple):
    bands: int
    layers: int  # the decoder's, like the width
    width: int
    context: int  # in tokens
    vocab: int


class WhisperSessions(ABC):
    """What every backend offers. It holds one window and one text, so it serves one thread at a time."""

    backend: str
    device: str

    def __init__(self, shape: WhisperShape) -> None:
        self.shape = shape
        self._rows: int | None = None  # of the self cache that belong to this window. None without a window.
        self._closed = False

    def encode(self, mel: Array) -> None:
        """Hear a window of (bands, FRAMES). Its cross caches stay where they are, and the text starts anew."""
        self._check_open()
        if mel.shape[-2:] != (self.shape.bands, FRAMES) or mel.size != self.shape.bands * FRAMES:
            raise InputError(f"Whisper's encoder takes {[self.shape.bands, FRAMES]} features, not {list(mel.shape)}.")
        self._rows = None
        self._encode(np.ascontiguousarray(mel, np.float32).reshape(-1, FRAMES))
        self._rows = 0

    def step(self, token: int, offset: int) -> Array:
        """The float32 logits after `token`, which are the caller's to change.

        The token takes the place `offset` and sees the tokens before it. So a lower offset takes the text back.
        """
        self._rewind([token], offset)
        logits = self._step(token, offset)
        if not np.isfinite(logits).all():
            raise DeviceError("Whisper gave values that are not numbers. Its files may be damaged.")
        self._rows = offset + 1
        return logits

    def prefill(self, tokens: Sequence[int], offset: int = 0) -> None:
        """A `step` for each token, without logits. That is much quicker for a prompt."""
        self._rewind(tokens, offset)
        if tokens:
            self._prefill(tokens, offset)
        self._rows = offset + len(tokens)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._release()

    def _check_open(self) -> None:
        if self._closed:
            raise DeviceError("The speech model is closed.")

    def _rewind(self, tokens: Sequence[int], offset: int) -> None:
        """A device checks none of this, and would read or write outside its tables."""
        self._check_open()
        if self._rows is None:
            raise InputError("Whisper's decoder needs a window: encode one first.")
        if not 0 <= offset <= self._rows:
            raise InputError(f"Whisper's text has {self._rows} tokens, so it cannot go on at {offset}.")
        if offset + len(tokens) > self.shape.context:
            raise InputError(f"Whisper's decoder holds at most {self.shape.context} tokens.")
        if not all(0 <= token < self.shape.vocab for token in tokens):
            raise InputError(f"This Whisper's token ids go from 0 to {self.shape.vocab - 1}.")
        self._rows = offset

    @abstractmethod
    def _encode(self, mel: Array) -> None: ...

    @abstractmethod
    def _step(self, token: int, offset: int) -> Array: ...

    @abstractmethod
    def _prefill(self, tokens: Sequence[int], offset: int) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...
