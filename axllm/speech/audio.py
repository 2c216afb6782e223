"""A recording that a caller gave, as blocks of mono samples at 16 kHz, and the features that models take from them."""

import functools
import io
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from axllm.base.errors import InputError, import_extra
from axllm.base.tensors import Array

RATE = 16000
FFT, HOP = 400, 160  # samples in a frame of features, and between two frames

MAX_FILE_BYTES = 4 << 30
MAX_SECONDS = 6 * 3600
MIN_RATE, MAX_RATE = 4000, 768_000
MAX_CHANNELS = 32
_MAX_PEAK = 16  # floats may overshoot 1, but beyond this they are on another scale

AudioSource = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Array
_Opener = Callable[[], AbstractContextManager[IO[bytes]]]

# FFmpeg also knows playlists, which name other files and addresses. It gets no reader for them and no protocol.
_ONLY_DECODE = {"format_whitelist": "wav,w64,aiff,caf,flac,mp3,aac,mov,ogg,matroska,amr", "protocol_whitelist": "none"}
_READABLE = "WAV, MP3, M4A, Ogg, WebM or FLAC"
_STATES_ITS_LENGTH = {"wav", "flac", "mov", "ogg"}  # for the others FFmpeg has a guess, or nothing
_MAX_MISSING_SECONDS = 0.5  # encoders pad, and round their times
_MAX_LOST_BYTES = 2048  # a frame is lost where two MP3 files were joined


@dataclass(frozen=True)
class Recording:
    """Made by `open_recording`. It reads its source as it goes, so the source must stay as it is."""

    name: str  # for error messages
    duration: float  # seconds; that of a compressed file may be off by its padding
    _decode: Callable[[], Iterator[Array]] = field(repr=False)

    def blocks(self) -> Iterator[Array]:
        """From the start: short float32 arrays of any length. Damage raises InputError when it is reached."""
        count = 0
        with _naming(self.name):
            for block in self._decode():
                count += len(block)
                _check_length(count / RATE)  # a header can understate it
                _check_samples(block)
                yield block


def open_recording(source: AudioSource, sample_rate: int | None = None) -> Recording:
    """Take a path, a file's bytes, a seekable binary file, or an array at `sample_rate`, which is 16 kHz by default."""
    name = f"the recording {os.fspath(source)!r}" if isinstance(source, str | os.PathLike) else "the recording"
    with _naming(name):
        if isinstance(source, np.ndarray):
            return _from_array(name, source, RATE if sample_rate is None else sample_rate)
        opener = _opener(source)
        if sample_rate is not None:
            raise InputError("A file states its own rate. sample_rate is for a numpy array, as numpy.frombuffer makes.")
        with _audio_stream(opener) as stream:
            duration = _stated_length(stream) or _length_of_packets(stream)
        _check_length(duration)
        return Recording(name, duration, lambda: _decode_file(opener))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot read {name}. {error}") from error
    except OSError as error:
        raise InputError(f"Cannot read {name}. {error.strerror or error}.") from error


def _check_length(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise InputError(f"It is longer than the limit of {MAX_SECONDS / 3600:g} hours. Split it.")


def _check_rate(rate: int) -> None:
    if not isinstance(rate, numbers.Real) or not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(f"Its sample rate is {rate!r}, but must be from {MIN_RATE} to {MAX_RATE} Hz.")


def _check_samples(samples: Array) -> None:
    peak = max(-samples.min(initial=0), samples.max(initial=0))
    if not np.isfinite(peak):
        raise InputError("Some of its samples are NaN or infinite.")
    if peak > _MAX_PEAK:
        raise InputError(f"Its samples reach {peak:g}, but floats must lie between -1 and 1. Scale them.")


def _av() -> Any:
    return import_extra("av", "audio", "Reading a recording")


def _from_array(name: str, samples: Array, rate: int) -> Recording:
    _check_rate(rate)
    if samples.dtype.kind != "f" and samples.dtype.name not in ("uint8", "int8", "int16", "int32"):
        raise InputError(f"Its samples are {samples.dtype}. Give floats from -1 to 1, int16, int32, int8 or uint8.")
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.ndim == 2 and 0 < len(samples) < samples.shape[1]:  # libraries differ on which axis is time
        samples = samples.T
    if samples.ndim != 2 or not 1 <= samples.shape[1] <= MAX_CHANNELS:
        raise InputError(f"Its shape is {samples.shape}. Give one axis of samples, and at most one of channels.")
    _check_length(len(samples) / rate)
    if samples.dtype.kind == "f":
        _check_samples(samples)
    return Recording(name, len(samples) / rate, lambda: _decode_array(samples, int(rate)))


def _decode_array(samples: Array, rate: int) -> Iterator[Array]:
    blocks = (_as_floats(samples[at : at + rate]).mean(axis=1) for at in range(0, len(samples), rate))
    if rate == RATE:
        return blocks
    return _resample(_frame(block, rate) for block in blocks)


def _as_floats(samples: Array) -> Array:
    floats = samples.astype(np.float32)
    if samples.dtype.kind == "u":
        floats -= 128
    if samples.dtype.kind != "f":
        floats /= 2 ** (8 * samples.itemsize - 1)
    return floats


def _frame(block: Array, rate: int) -> Any:
    frame = _av().AudioFrame.from_ndarray(block[None], format="flt", layout="mono")
    frame.sample_rate = rate
    return frame


def _resample(frames: Iterable[Any]) -> Iterator[Array]:
    """A resampler takes one kind of frame, and joined files may change the kind midway."""
    for (rate, _, _), run in itertools.groupby(frames, lambda x: (x.sample_rate, x.format.name, x.layout.name)):
        _check_rate(rate)
        resampler = _av().AudioResampler(format="flt", rate=RATE, frame_size=RATE)
        for frame in itertools.chain(run, [None]):  # None flushes it
            for resampled in resampler.resample(frame):
                # The mean keeps the level. FFmpeg's own mix is louder, and needs to know where each speaker stands.
                yield resampled.to_ndarray().reshape(resampled.samples, -1).mean(axis=1)


def _opener(source: object) -> _Opener:
    if isinstance(source, str | os.PathLike):
        if "://" in os.fspath(source):
            raise InputError("Addresses are never fetched. Download it, and give the file.")
        if not os.path.isfile(source):
            raise InputError("It is not a regular file." if os.path.exists(source) else "There is no such file.")
        path = Path(source).absolute()
        return lambda: path.open("rb")
    if isinstance(source, bytes | bytearray | memoryview):
        return lambda: io.BytesIO(source)
    file: Any = source
    if hasattr(file, "read") and hasattr(file, "seek") and not isinstance(file, io.TextIOBase):
        return lambda: nullcontext(file)
    raise InputError(f"Give a path, a file's bytes, a binary file or a numpy array, not {type(source).__name__}.")


class _Content:
    """A file without its name, so that FFmpeg goes by what is in it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged header asked for it; PyAV would print a traceback
            return -1


@contextmanager
def _audio_stream(opener: _Opener) -> Iterator[Any]:
    av = _av()
    with opener() as file:
        size = file.seek(0, os.SEEK_END)
        if size == 0:
            raise InputError("It is empty.")
        if size > MAX_FILE_BYTES:
            raise InputError(f"It is larger than the limit of {MAX_FILE_BYTES >> 30} GiB. Compress or split it.")
        file.seek(0)
        try:
            container = av.open(_Content(file), "r", container_options=_ONLY_DECODE, metadata_errors="replace")
        except av.FFmpegError as error:
            raise InputError(f"It is not audio, or it is damaged. Give a {_READABLE} file.") from error
        with container:
            if not container.streams.audio:
                raise InputError("It has no sound track.")
            stream = container.streams.audio[0]
            if stream.codec_context is None:
                raise InputError(f"Its sound has an unknown encoding. Convert it to {_READABLE}.")
            try:
                yield stream
            except av.FFmpegError as error:
                raise InputError(f"It is damaged: {error.strerror}.") from error


def _stated_length(stream: Any) -> float:
    """Zero where the file does not say."""
    if stream.duration and _STATES_ITS_LENGTH.intersection(stream.container.format.name.split(",")):
        return float(stream.duration * stream.time_base)
    return 0.0


def _length_of_packets(stream: Any) -> float:
    """Far quicker than decoding. It stops at the limit."""
    seconds, tick = 0.0, float(stream.time_base)
    for packet in stream.container.demux(stream):
        seconds += (packet.duration or 0) * tick
        _check_length(seconds)
    return seconds


def _decode_file(opener: _Opener) -> Iterator[Array]:
    with _audio_stream(opener) as stream:
        seconds, stated = 0.0, _stated_length(stream)
        for block in _resample(_decode_packets(stream)):
            seconds += len(block) / RATE
            yield block
        if seconds < stated - _MAX_MISSING_SECONDS:
            raise InputError(f"It is damaged or cut short: only {seconds:.1f} of its {stated:.1f} seconds are there.")


def _decode_packets(stream: Any) -> Iterator[Any]:
    """FFmpeg passes over what it cannot read, and words would be missing without a sign. So count what is lost."""
    lost, previous = 0, None
    for packet in stream.container.demux(stream):
        if packet.size and lost > _MAX_LOST_BYTES:  # what follows the last sound is a tag, and no loss
            raise InputError("It is damaged: a part of its sound cannot be decoded.")
        if previous is not None and len(stream.container.streams) == 1:
            lost += _bytes_skipped(previous, packet)
        try:
            yield from packet.decode()
        except _av().InvalidDataError:
            lost += packet.size
        previous = packet


def _bytes_skipped(before: Any, after: Any) -> int:
    """Between two packets whose times do not join. A recorder that was paused leaves no bytes there."""
    if None in (before.pts, before.pos, after.pts, after.pos):
        return 0
    gap = (after.pts - before.pts - (before.duration or 0)) * float(after.time_base)
    return max(int(after.pos - before.pos - before.size), 0) if gap > _MAX_MISSING_SECONDS else 0


def log_mel(samples: Array, bands: int) -> Array:
    """Whisper's features, (bands, len(samples) // HOP) in float32. The caller pads the samples to its window."""
    if len(samples) < HOP:
        return np.zeros((bands, 0), np.float32)
    levels = np.log10(np.maximum(_mel_filters(bands) @ _power(samples).T, 1e-10))
    features: Array = (np.maximum(levels, levels.max() - 8) + 4) / 4
    return features


def _power(samples: Array) -> Array:
    """The power spectrum, (frames, bins of 40 Hz)."""
    frames = sliding_window_view(np.pad(samples, FFT // 2, "reflect"), FFT)[::HOP][:-1]
    spectrum = np.fft.rfft(frames * np.hanning(FFT + 1)[:-1])
    power: Array = (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
    return power


@functools.cache
def _mel_filters(bands: int) -> Array:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mels) and logarithmic above."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / log_step, bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))[:, None]
    low, middle, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.fft.rfftfreq(FFT, 1 / RATE)
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    filters: Array = (triangles * 2 / (high - low)).astype(np.float32)
    return filters


_VOICE_BINS, _VOICE_BANDS = slice(4, 100), 6  # 160 Hz to 4 kHz; in narrower bands, noise would swell by chance
_QUIETEST_POWER = 1e-7  # a little over the rounding noise of 16-bit samples
_SMOOTHING, _SYLLABLE, _STEADY = 5, 9, 101  # frames
_MIN_RISE_DB = 5.5  # steady noise reaches about 4.5


def has_speech(samples: Array) -> bool:
    """Whether some band of the voice swells and fades as a syllable does, however quietly.

    Silence, hum, steady noise and clicks do not. Music does, so the model has the last word.
    """
    if len(samples) < (_SMOOTHING + _SYLLABLE + 1) * HOP:
        return False
    power = _power(samples)[1:-1, _VOICE_BINS]  # the outer frames are partly padding
    bands = power.reshape(len(power), _VOICE_BANDS, -1).mean(axis=2)
    level = 10 * np.log10(sliding_window_view(bands, _SMOOTHING, axis=0).mean(axis=2) + _QUIETEST_POWER)
    # The level that is held for a whole second is the background. It follows a fan that is switched on.
    background = _around(_around(level, _STEADY).min(axis=2), _STEADY).max(axis=2)
    held_rise = sliding_window_view(level - background, _SYLLABLE, axis=0).min(axis=2)
    return bool(held_rise.max() > _MIN_RISE_DB)


def _around(values: Array, frames: int) -> Array:
    """Each frame's neighbours, on a new last axis."""
    padded = np.pad(values, ((frames // 2, frames // 2), (0, 0)), "reflect")
    return sliding_window_view(padded, frames, axis=0)
