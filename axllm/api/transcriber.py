"""The public face of a model that turns speech into text."""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Literal, Protocol, TypedDict

import numpy as np
from typing_extensions import Self, Unpack

from axllm.api.settings import PathLike, Settings, read_settings
from axllm.base.errors import AxllmError, InputError
from axllm.base.options import Parameter, read_switch
from axllm.base.results import Transcript, TranscriptSegment
from axllm.base.tensors import Array
from axllm.device.drivers.process import inside_driver
from axllm.model.description import Model
from axllm.model.speech import WhisperFiles
from axllm.runtime.backends import open_whisper
from axllm.speech.audio import RATE, AudioSource, has_speech, open_recording
from axllm.speech.whisper import Whisper


class TranscriberSettings(TypedDict, total=False):
    """The keywords of `Transcriber`. None means the default."""

    backend: Literal["auto", "native", "axengine", "sim"] | None
    tokenizer: PathLike | None
    build: str | None
    devices: Sequence[int] | str | int | None
    device_memory: float | None
    weights: Literal["f32", "s8"] | None
    skip_check: bool | None
    progress: Callable[[int, int], None] | None


TRANSCRIBER_SETTINGS = tuple(TranscriberSettings.__annotations__)


class Recognizer(Protocol):
    """A family of speech models. It hears one window at a time, and `Transcriber` joins them."""

    @property
    def name(self) -> str: ...

    @property
    def backend(self) -> str: ...

    @property
    def languages(self) -> Collection[str]:
        """Codes, such as "en"."""

    @property
    def window(self) -> int:
        """The most samples that it hears at once."""

    def check(self, prompt: str, translate: bool) -> None:
        """Raises InputError for what it cannot honour. Any thread may call this."""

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
        """The window's speech, with any space that comes before its text. It ends early once `cancel` says so.

        The result's duration is how far it got. What is left of the window is heard again with the next one.
        """

    def close(self) -> None: ...


class Transcriber:
    """A speech model on an NPU or on the simulator. Safe to share between threads, which take turns by the window.

    `model` is a folder, a name under ./models, or a hub id. The settings are those of `LLM` that apply.
    """

    def __init__(self, model: PathLike, **settings: Unpack[TranscriberSettings]) -> None:
        self.recognizer = _open_recognizer(model, read_settings(settings, TRANSCRIBER_SETTINGS))
        self._worker = _Worker(self.recognizer.close)
        weakref.finalize(self, self._worker.close)  # it also runs at exit
        self._worker.start()

    @property
    def name(self) -> str:
        return self.recognizer.name

    @property
    def backend(self) -> str:
        return self.recognizer.backend

    @property
    def languages(self) -> tuple[str, ...]:
        """The codes that `language` takes."""
        return tuple(self.recognizer.languages)

    def transcribe(
        self,
        audio: AudioSource,
        *,
        sample_rate: int | None = None,
        language: str | None = None,
        prompt: str | None = None,
        translate: bool = False,
        temperature: float | None = None,
        on_progress: Callable[[float, float], None] | None = None,
        cancel: threading.Event | None = None,
    ) -> Transcript:
        """What is said in a file, in a file's bytes, or in an array of samples at `sample_rate`.

        The language is detected unless it is given. `prompt` has words to expect, and `translate` writes English.
        `on_progress` gets the seconds that are done, and the recording's length.
        """
        self._worker.check_usable()
        if not (on_progress is None or callable(on_progress)) or not (cancel is None or hasattr(cancel, "is_set")):
            raise InputError("on_progress must be a function of (done, total), and cancel a threading.Event.")
        if not isinstance(prompt, str | None):
            raise InputError(f"prompt must be a string, not {prompt!r:.40}.")
        prompt, translate = (prompt or "").strip(), read_switch("translate", translate)
        temperature = Parameter(float, None, 0, 1).check("temperature", 0 if temperature is None else temperature)
        language = self._language_code(language)
        self.recognizer.check(prompt, translate)
        hear = partial(self.recognizer.hear, prompt=prompt, translate=translate, temperature=temperature)

        recording = open_recording(audio, sample_rate)
        blocks, window = recording.blocks(), self.recognizer.window
        waiting = np.empty(0, np.float32)  # decoded, and not yet heard
        done = 0  # samples
        texts: list[str] = []
        segments: list[TranscriptSegment] = []
        while len(waiting := _fill(waiting, blocks, window)):
            samples = waiting[:window]
            if len(waiting) > window:
                samples = samples[: _pause(samples, near=window, reach=window // 3, width=RATE // 4)]
            if has_speech(samples):
                heard = self._worker.run(partial(hear, samples, language=language), cancel)
                if heard.segments:
                    language = heard.language
                    texts.append(heard.text)
                    segments += [_shifted(segment, done / RATE) for segment in heard.segments]
                if (reached := round(heard.duration * RATE)) < len(samples):
                    # A model's times are rough, so go on from the pause that it meant.
                    samples = samples[: _pause(samples, near=reached, reach=RATE // 2, width=RATE // 8)]
            if cancel and cancel.is_set():
                raise AxllmError(f"The transcription was cancelled after {done / RATE:.0f} seconds of the recording.")
            waiting, done = waiting[len(samples) :], done + len(samples)
            if on_progress and len(waiting):
                on_progress(done / RATE, max(recording.duration, done / RATE))
        if on_progress:
            on_progress(done / RATE, done / RATE)
        return Transcript("".join(texts).strip(), language, done / RATE, segments)

    def close(self) -> None:
        """Release the device. Harmless when repeated."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _language_code(self, given: object) -> str | None:
        """Clients also send tags such as en-US, and an empty field."""
        if given is None or (isinstance(given, str) and given in ("", "auto")):
            return None
        code = given.strip().lower().replace("_", "-").partition("-")[0] if isinstance(given, str) else None
        if code not in self.languages:
            raise InputError(f"{self.name} has no language {given!r:.40}. It has: {', '.join(sorted(self.languages))}.")
        return code


def _open_recognizer(model: PathLike, settings: Settings) -> Recognizer:
    found = settings.find(model, wants_speech=True)
    if not isinstance(found, WhisperFiles):
        return _open_qwen3_asr(found, settings)
    sessions = open_whisper(
        found,
        settings.backend,
        devices=settings.cards(),
        device_memory=settings.device_memory,
        weights=settings.weights,
        skip_check=settings.skip_check,
        progress=settings.progress or (lambda done, total: None),
    )
    return Whisper(found, sessions)


def _open_qwen3_asr(model: Model, settings: Settings) -> Recognizer:
    from axllm.api.engine import Engine
    from axllm.speech.qwen3_asr import Qwen3Asr

    engine = Engine(model, replace(settings, cache_memory=0), embeds=None)  # an old window is not worth a copy
    try:
        return Qwen3Asr(model, engine.tokenizer, engine.runner.stack, engine.complete, engine.close)
    except BaseException:
        engine.close()
        raise


def _fill(waiting: Array, blocks: Iterator[Array], window: int) -> Array:
    """More than a window of samples, unless the recording ends first."""
    parts, count = [waiting], len(waiting)
    while count <= window and (block := next(blocks, None)) is not None:
        parts.append(block)
        count += len(block)
    return np.concatenate(parts) if len(parts) > 1 else waiting


def _pause(samples: Array, near: int, reach: int, width: int) -> int:
    """Where a cut splits no word: the middle of the quietest `width` samples within `reach` of a place."""
    start = max(near - reach, 0)
    part = samples[start : near + reach]
    if len(part) <= width:
        return len(samples)
    energy = np.cumsum(np.square(part - part.mean(), dtype=np.float64))
    stretches = energy[width:] - energy[:-width]
    # Of pauses that are about as quiet, the nearest.
    middles = start + width // 2 + np.flatnonzero(stretches <= 1.5 * stretches.min() + 0.003 * stretches.mean())
    return int(middles[np.abs(middles - near).argmin()])


def _shifted(segment: TranscriptSegment, seconds: float) -> TranscriptSegment:
    return replace(segment, start=round(segment.start + seconds, 3), end=round(segment.end + seconds, 3))


class _Worker:
    """The thread that owns the model. Ctrl-C reaches only the main thread, so it never cuts a step short."""

    def __init__(self, release_device: Callable[[], None]) -> None:
        self._release_device = release_device
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closed = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._work, name="axllm-speech", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def check_usable(self) -> None:
        if os.getpid() != self._process:
            raise AxllmError("This model was loaded before the process forked. Load it in the child instead.")
        if self._closed:
            raise AxllmError("This model is closed.")

    def run(self, hear: Callable[..., Transcript], cancel: threading.Event | None) -> Transcript:
        """Wait for a window's turn, and for its transcript."""
        outcome: SimpleQueue[Transcript | BaseException] = SimpleQueue()
        caller_left = False

        def is_unwanted() -> bool:
            return caller_left or self._closed or bool(cancel and cancel.is_set())

        def job() -> None:
            try:
                outcome.put(hear(cancel=is_unwanted))
            except BaseException as error:
                outcome.put(error)

        try:
            self._inbox.put(job)
            self.check_usable()  # if it has closed, nobody looks into the inbox
            result = outcome.get()
        finally:
            caller_left = True
        self.check_usable()  # closing cuts a window short
        if isinstance(result, BaseException):
            raise result
        return result

    def close(self) -> None:
        if os.getpid() != self._process:
            return  # the device is the parent's
        self._closed = True
        self._inbox.put(None)
        # A finalizer can run in our own thread, or in one that holds a device which we need in order to stop.
        if self._thread.is_alive() and threading.current_thread() is not self._thread and not inside_driver():
            self._thread.join()

    def _work(self) -> None:
        # So that the kernel gives these to the main thread, which then wakes up to handle them.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        while job := self._inbox.get():
            job()
        self._release_device()
