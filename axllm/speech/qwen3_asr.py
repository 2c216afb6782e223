"""Qwen3-ASR: two encoder models make rows of a window's sound, and a Qwen3 writes down what they say.

prompt   system: words to expect   user: <|audio_start|> 13 rows a second <|audio_end|>   assistant:
reply    language English<asr_text>Hello. Who is there?
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import xxhash

from axllm.base.errors import AxllmError, InputError, ModelError
from axllm.base.results import Reply, Transcript, TranscriptSegment
from axllm.base.tensors import BF16, Array
from axllm.device.encoder import Encoder, tensor_text
from axllm.device.layout import OutputHead
from axllm.device.stack import Stack
from axllm.model.axmodel import Tensors
from axllm.model.description import Model
from axllm.model.families import find_family, tokenizer_advice
from axllm.runtime.slot import Prompt, Span, span_keys
from axllm.speech.audio import HOP, RATE, log_mel
from axllm.tokenizer.tokenizer import Tokenizer

Complete = Callable[[Prompt, Mapping[str, Any], Callable[[], bool]], Reply]  # of a prompt, its options, and `cancel`

LANGUAGES = {  # the names that the model writes
    **{"ar": "Arabic", "cs": "Czech", "da": "Danish", "de": "German", "el": "Greek", "en": "English"},
    **{"es": "Spanish", "fa": "Persian", "fi": "Finnish", "fil": "Filipino", "fr": "French", "hi": "Hindi"},
    **{"hu": "Hungarian", "id": "Indonesian", "it": "Italian", "ja": "Japanese", "ko": "Korean", "mk": "Macedonian"},
    **{"ms": "Malay", "nl": "Dutch", "pl": "Polish", "pt": "Portuguese", "ro": "Romanian", "ru": "Russian"},
    **{"sv": "Swedish", "th": "Thai", "tr": "Turkish", "vi": "Vietnamese", "yue": "Cantonese", "zh": "Chinese"},
}
_WITHOUT_SPACES = ("ja", "yue", "zh")
_START, _ROW, _END, _TEXT = "<|audio_start|>", "<|audio_pad|>", "<|audio_end|>", "<asr_text>"
_BANDS = 128
_FRAMES_PER_SECOND, _ROWS_PER_SECOND, _FRAMES_PER_ROW = RATE // HOP, 13, 8
_SHORTEST = RATE // 2  # samples: Qwen's own code pads a recording to this
_TOKENS_PER_SECOND = _ROWS_PER_SECOND + 25  # of the context: the sound, and fast speech in a script of short tokens
_FRAME_TOKENS = 48  # the prompt's own, and the reply's name for the language, generously
_LONGEST_TOKEN = 64  # characters, generously
_WARMING = 0.2  # what each retry adds to the temperature


class AudioEncoder:
    """From log-mel frames to rows. Builds differ in their length, their order of axes, and in having a mask."""

    def __init__(self, encoders: Sequence[Encoder], hidden: int, model: Model) -> None:
        self._frontend, self._transformer = encoders
        self.seconds = _seconds_of(self._frontend.tensors, self._transformer.tensors, hidden, model)
        for encoder in encoders:  # every use needs them, so a device that is too full says so now
            encoder.load()

    def encode(self, mel: Array) -> Array:
        """From (bands, frames) to (rows, H)."""
        padded = np.zeros((1, _BANDS, self.seconds * _FRAMES_PER_SECOND), np.float32)
        padded[0, :, : mel.shape[1]] = mel
        if self._frontend.tensors.inputs[0].shape[-1] == _BANDS:
            padded = padded.swapaxes(1, 2)
        (features,) = self._frontend.run(padded)

        rows = rows_for(mel.shape[1])
        is_sound = np.arange(features.shape[1])[None] < rows
        masks = [is_sound.astype(tensor.dtype) for tensor in self._transformer.tensors.inputs[1:]]
        (output,) = self._transformer.run(features, *masks)
        return output[0, :rows].astype(BF16)


def rows_for(frames: int) -> int:
    """Each second is convolved alone, so each rounds up."""
    seconds, rest = divmod(frames, _FRAMES_PER_SECOND)
    return seconds * _ROWS_PER_SECOND + math.ceil(rest / _FRAMES_PER_ROW)


def _seconds_of(frontend: Tensors, transformer: Tensors, hidden: int, model: Model) -> int:
    """The length that the two models take. Raises unless they fit each other and the layers."""
    sides = (*frontend, *transformer)
    if [len(side) for side in sides] in ([1, 1, 1, 1], [1, 1, 2, 1]):
        (mel,), (features,), (taken, *masks), (output,) = sides
        seconds = math.prod(mel.shape) // (_BANDS * _FRAMES_PER_SECOND)
        frames, rows = seconds * _FRAMES_PER_SECOND, seconds * _ROWS_PER_SECOND
        if (
            mel.shape in ((1, frames, _BANDS), (1, _BANDS, frames))
            and features.shape == taken.shape
            and features.shape[:-1] == (1, rows)
            and all(mask.shape == (1, rows) and mask.dtype == np.uint8 for mask in masks)
            and output.shape == (1, rows, hidden)
            and all(tensor.dtype == np.float32 for tensor in (mel, features, taken, output))
        ):
            return seconds
    found = ", ".join(tensor_text(tensor) for side in sides for tensor in side)
    raise ModelError(
        f"The audio encoder of {model.name} must turn float32 frames of {_BANDS} bands into {_ROWS_PER_SECOND} rows "
        f"of {hidden} a second, but its two models have {found}. Take both from the same build as the layers."
    )


class Qwen3Asr:
    """A `Recognizer`. The model gives no times, so each window is one segment."""

    languages = tuple(LANGUAGES)

    def __init__(
        self, model: Model, tokenizer: Tokenizer, stack: Stack, complete: Complete, close: Callable[[], None]
    ) -> None:
        self.name, self.backend = model.name, stack.backend
        self._tokenizer, self._complete, self.close = tokenizer, complete, close
        self._can_sample = stack.layout.head is not OutputHead.BEST_TOKEN
        if missing := [token for token in (_START, _ROW, _END, _TEXT) if token not in tokenizer.controls]:
            advice = tokenizer_advice(find_family(model.tokenizer_family))
            raise ModelError(f"The tokenizer {model.tokenizer} lacks {missing[0]}: it is another model's. {advice}")
        self._encoder = AudioEncoder(stack.encoders, stack.layout.hidden, model)

        # A small context takes shorter windows, so that their text fits, and keeps a quarter for words to expect.
        room = stack.layout.limit - _FRAME_TOKENS
        seconds = min(self._encoder.seconds, room * 3 // 4 // _TOKENS_PER_SECOND)
        if seconds < 1:
            raise ModelError(f"A context of {stack.layout.limit} tokens is too small for a second of speech.")
        self.window = seconds * RATE
        self._prompt_room = room - seconds * _TOKENS_PER_SECOND

    def check(self, prompt: str, translate: bool) -> None:
        if translate:
            raise InputError(f"{self.name} cannot translate: it writes the language that is spoken. Whisper can.")
        room = self._prompt_room
        if len(prompt) > room * _LONGEST_TOKEN or len(self._tokenizer.encode_plain(prompt)) > room:
            raise InputError(f"The prompt is longer than the {room} tokens that {self.name} has room for. Shorten it.")

    def hear(
        self,
        samples: Array,
        *,
        language: str | None,
        prompt: str,
        translate: bool,
        temperature: float,
        cancel: Callable[[], bool],
    ) -> Transcript:
        duration = len(samples) / RATE
        question = self.prompt_for(samples, language, prompt)
        warmths = np.arange(temperature, 1.001, _WARMING).round(6).tolist() if self._can_sample else [temperature]
        for warmth in warmths:
            reply = self._complete(question, {"temperature": warmth, "runaway_guard": True}, cancel)
            if cancel():
                return Transcript("", language, duration, [])
            if reply.finish_reason == "stop":  # a reply that loops or fills the context has left words out
                return self._transcript(reply.token_ids, language, duration, warmth)
        raise AxllmError(
            f"{self.name} came to no end in {duration:.0f} seconds of the recording, so words would be missing. "
            "Try it with the language given, with another prompt, or with Whisper."
        )

    def prompt_for(self, samples: Array, language: str | None, expected: str) -> Prompt:
        """Every row depends on the whole window, so two prompts share their rows only if all the sound is the same."""
        tokenizer = self._tokenizer
        mel = log_mel(np.pad(samples, (0, max(_SHORTEST - len(samples), 0))), _BANDS)
        rows = rows_for(mel.shape[1])

        opening = f"language {LANGUAGES[language]}{_TEXT}" if language else ""
        system = f"<|im_start|>system\n{tokenizer.escape(expected)}<|im_end|>\n"
        before = tokenizer.encode(f"{system}<|im_start|>user\n{_START}")
        after = tokenizer.encode(f"{_END}<|im_end|>\n<|im_start|>assistant\n{opening}")
        ids = [*before, *[tokenizer.controls[_ROW]] * rows, *after]

        span = Span(len(before), len(before) + rows, cache(lambda: self._encoder.encode(mel)[None]))
        keys = np.array(ids, np.int64)
        keys[span.start : span.stop] = span_keys(xxhash.xxh3_128_digest(mel.tobytes()), rows)
        return Prompt(ids, keys, (span,))

    def _transcript(self, tokens: list[int], language: str | None, duration: float, temperature: float) -> Transcript:
        tokenizer = self._tokenizer
        if not language and (mark := tokenizer.controls[_TEXT]) in tokens:
            at = tokens.index(mark)
            name = tokenizer.decode(tokens[:at]).strip().removeprefix("language ")  # "None" if nobody spoke
            language = next((code for code, known in LANGUAGES.items() if known == name), None)
            tokens = tokens[at:]
        controls = set(tokenizer.controls.values())
        words = tuple(token for token in tokens if token not in controls)
        if not (text := tokenizer.decode(words).strip()):
            return Transcript("", language, duration, [])
        segment = TranscriptSegment(0.0, duration, text, words, temperature)
        return Transcript(text if language in _WITHOUT_SPACES else f" {text}", language, duration, [segment])
