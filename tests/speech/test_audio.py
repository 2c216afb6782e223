import io
import os
import struct
import tracemalloc
import wave
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import pytest

from axllm import InputError
from axllm.speech import audio
from axllm.speech.audio import RATE, has_speech, log_mel, open_recording
from tests.support import recordings
from tests.support.recordings import encode

SPEECH = recordings.samples()
FORMATS = {
    "wav 8 bits": ("wav", "pcm_u8", 16000, "mono"),
    "wav 16 bits": ("wav", "pcm_s16le", 44100, "stereo"),
    "wav 24 bits": ("wav", "pcm_s24le", 96000, "stereo"),
    "wav 32 bits": ("wav", "pcm_s32le", 22050, "7.1"),
    "wav floats": ("wav", "pcm_f32le", 48000, "mono"),
    "wav of a telephone": ("wav", "pcm_mulaw", 8000, "mono"),
    "aiff": ("aiff", "pcm_s16be", 44100, "mono"),
    "mp3": ("mp3", "libmp3lame", 44100, "stereo"),
    "m4a": ("ipod", "aac", 44100, "stereo"),
    "aac": ("adts", "aac", 16000, "mono"),
    "ogg": ("ogg", "libopus", 48000, "stereo"),
    "webm": ("webm", "libopus", 48000, "mono"),
    "flac": ("flac", "flac", 32000, "7.1"),
}


def read(source, sample_rate=None):
    blocks = list(open_recording(source, sample_rate).blocks())
    assert all(block.dtype == np.float32 and block.ndim == 1 for block in blocks)
    return np.concatenate([np.zeros(0, np.float32), *blocks])


def saved_as(kind, name="light"):
    container, codec, rate, layout = FORMATS[kind]
    return encode(recordings.samples(name, rate), container, codec, rate, layout)


def assert_is_the_speech(heard):
    """The same wave at the same level, after the encoder's delay."""
    assert -0.01 < (len(heard) - len(SPEECH)) / RATE < 0.15
    match = np.correlate(np.pad(heard, (0, 200)), SPEECH).max() / (SPEECH @ SPEECH)
    assert match == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_format_is_known_by_its_content(kind):
    Path("my clip: 1.M3U8").write_bytes(saved_as(kind))
    assert_is_the_speech(read("my clip: 1.M3U8"))
    assert open_recording("my clip: 1.M3U8").duration == pytest.approx(len(SPEECH) / RATE, abs=0.15)


def test_bytes_and_open_files_can_be_read_again():
    content = saved_as("m4a")
    assert content.index(b"moov") > content.index(b"mdat")  # the index is at the end, as phones write it
    for source in (content, bytearray(content), memoryview(content), io.BytesIO(content)):
        recording = open_recording(source)
        for _ in range(2):
            assert_is_the_speech(np.concatenate(list(recording.blocks())))


def test_a_browsers_recording_states_no_length():
    with av.open(io.BytesIO(recordings.webm())) as file:
        assert file.duration is None
    assert open_recording(recordings.webm()).duration == pytest.approx(len(SPEECH) / RATE, abs=0.05)
    assert_is_the_speech(read(recordings.webm()))


@pytest.mark.parametrize("size", [0, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe(size):
    content = bytearray(recordings.wav())
    struct.pack_into("<I", content, content.index(b"data") + 4, size)
    assert_is_the_speech(read(content))


def test_wav_samples_are_exact():
    values = np.random.default_rng(0).integers(-32768, 32768, (5000, 2), dtype=np.int16)
    with wave.open("a.wav", "wb") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        file.writeframes(values.tobytes())
    assert np.array_equal(read("a.wav"), values.mean(axis=1) / 32768)


def test_a_tag_after_an_mp3s_sound():
    assert_is_the_speech(read(saved_as("mp3") + b"LYRICSBEGIN" + b"la " * 3000))


def test_joined_mp3_files_of_two_rates():
    joined = saved_as("mp3") + encode(SPEECH, "mp3", "libmp3lame")
    assert len(read(joined)) / RATE == pytest.approx(2 * len(SPEECH) / RATE, abs=0.3)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.float16),
        lambda x: (x * 2**15).astype(">i2"),
        lambda x: (x * 2**31).astype(np.int32),
        lambda x: (x * 128 + 128).round().astype(np.uint8),
        lambda x: np.stack([x, x]),
        lambda x: np.stack([2 * x, 0 * x], axis=1),
    ],
)
def test_arrays(convert, rate):
    assert_is_the_speech(read(convert(recordings.samples(rate=rate)), rate))


def test_resampling_has_no_joins_and_no_aliases():
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(3 * rate) / rate) / 2

    heard = read(tone(440, 44100) + tone(12000, 44100), 44100)
    assert np.abs(heard - tone(440, RATE))[100:-100].max() < 1e-3


def test_no_samples_are_no_error():
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
    assert len(read("a.wav")) == len(read(np.zeros(0), 48000)) == len(read(np.zeros((0, 2)))) == 0


def silent_film():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("mpeg4", width=16, height=16)
        output.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"Minutes of the meeting\n" * 99, "not audio"),
        (lambda: np.random.default_rng(0).bytes(50_000), "not audio"),
        (lambda: recordings.wav()[:30], "not audio"),
        (lambda: saved_as("m4a")[:9000], "damaged"),
        (lambda: saved_as("flac")[:30_000], "cut short"),
        (lambda: recordings.wav().replace(b"\x01\x00\x01\x00", b"\x99\x99\x01\x00", 1), "unknown encoding"),
        (silent_film, "no sound track"),
        (lambda: "missing.wav", "'missing.wav'. There is no such file"),
        (lambda: ".", "not a regular file"),
        (lambda: os.mkfifo("pipe") or "pipe", "not a regular file"),
        (lambda: "file://a.wav", "never fetched"),
        (lambda: [0.0, 0.1], "not list"),
        (lambda: np.array([0, np.nan]), "NaN"),
        (lambda: encode(np.full(999, np.inf), codec="pcm_f32le"), "infinite"),
        (lambda: SPEECH * 32768, "between -1 and 1"),
        (lambda: np.arange(9, dtype=np.int64), "int64"),
        (lambda: np.zeros((2, 2, 99)), "shape"),
        (lambda: np.zeros((80, 3000)), "shape"),
        (lambda: encode(SPEECH[:99], rate=1), "sample rate is 1,"),
    ],
)
def test_what_cannot_be_read_names_its_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        read(make())


@pytest.mark.parametrize(("source", "rate"), [(SPEECH, 0), (SPEECH, 44.1), (SPEECH, "16000"), (b"RIFF", 16000)])
def test_a_wrong_sample_rate(source, rate):
    with pytest.raises(InputError, match="rate"):
        open_recording(source, rate)


@pytest.mark.parametrize("kind", ["mp3", "m4a", "ogg", "webm", "flac"])
def test_a_hole_in_a_file_is_not_passed_over(kind):
    container, codec, *_ = FORMATS[kind]
    content = bytearray(encode(np.tile(SPEECH, 4), container, codec))
    third = len(content) // 3
    content[third : 2 * third] = np.random.default_rng(0).bytes(third)
    with pytest.raises(InputError, match="damaged"):
        read(content)


@pytest.mark.parametrize("kind", ["wav 16 bits", "mp3", "m4a", "ogg", "webm", "flac"])
def test_random_damage_gives_samples_or_our_error(kind, capfd):
    random, whole = np.random.default_rng(0), np.frombuffer(saved_as(kind, "yes"), np.uint8)
    for _ in range(20):
        content = whole.copy()
        content[random.integers(-600, 100, 20)] = random.integers(0, 256, 20)
        with suppress(InputError):
            assert np.isfinite(read(content.tobytes())).all()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile private.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{folder}/private.mp3\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(playlist):
    Path("private.mp3").write_bytes(saved_as("mp3"))
    path = Path("list.m3u8" if playlist.startswith("#") else "list.txt")
    path.write_text(playlist.format(folder=Path.cwd()))
    with av.open(path) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    for source in (path, path.read_bytes()):
        with pytest.raises(InputError, match="not audio"):
            open_recording(source)


def test_limits_are_checked_before_anything_is_decoded(monkeypatch):
    with open("huge.wav", "wb") as file:
        file.truncate(audio.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 4 GiB"):
        open_recording("huge.wav")
    with pytest.raises(InputError, match="limit of 6 hours"):
        open_recording(np.broadcast_to(np.int16(0), 7 * 3600 * RATE))
    monkeypatch.setattr(audio, "MAX_SECONDS", 2)
    for content in (recordings.wav(), recordings.webm(), saved_as("mp3")):
        with pytest.raises(InputError, match="longer than"):
            open_recording(content)


def test_a_header_that_understates_the_length_does_not_lift_the_limit(monkeypatch):
    content = bytearray(saved_as("flac"))
    struct.pack_into(">I", content, 22, 1000)  # the count of samples
    monkeypatch.setattr(audio, "MAX_SECONDS", 2)
    recording = open_recording(content)
    with pytest.raises(InputError, match="longer than"):
        list(recording.blocks())


def test_a_long_recording_is_never_held_whole():
    minutes = np.zeros(120 * 8000, np.int16)
    Path("long.flac").write_bytes(encode(minutes, "flac", "flac", 8000))
    for source in (("long.flac",), (minutes, 8000)):
        tracemalloc.start()
        count = sum(map(len, open_recording(*source).blocks()))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert count == 120 * RATE and peak < 1e6


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize("length", [30 * RATE, 20_001])
def test_features_equal_transformers(bands, length):
    from transformers import WhisperFeatureExtractor

    sound = np.pad(SPEECH, (0, 30 * RATE))[:length]
    expected = WhisperFeatureExtractor(bands)(sound, sampling_rate=RATE, padding=False).input_features[0]
    features = log_mel(sound, bands)
    assert features.dtype == np.float32
    np.testing.assert_allclose(features, expected, atol=1e-4)


def noise(slope, seconds=30):
    """Of unit power. Its slope is 0 for white, 1 for pink and 2 for brown."""
    spectrum = np.fft.rfft(np.random.default_rng(slope).normal(size=seconds * RATE))
    sound = np.fft.irfft(spectrum / np.maximum(np.fft.rfftfreq(seconds * RATE, 1 / RATE), 20) ** (slope / 2))
    return sound / sound.std()


TIME = np.arange(10 * RATE) / RATE
NO_SPEECH = {
    "nothing": lambda: np.zeros(0),
    "silence": lambda: 0 * TIME,
    "an offset": lambda: 0 * TIME + 0.2,
    "white noise": lambda: noise(0) / 4,
    "pink noise": lambda: noise(1) / 100,
    "rumble": lambda: noise(2) / 4,
    "hum": lambda: np.sin(2 * np.pi * 50 * TIME) / 2,
    "buzz": lambda: np.sign(np.sin(2 * np.pi * 60 * TIME)) / 4,
    "a fan that starts and stops": lambda: np.pad(noise(1, 3) / 9, 2 * RATE),
    "a ticking clock": lambda: noise(0, 10) * np.where(TIME % 1 < 0.01, 0.3, 0.001),
}


@pytest.mark.parametrize("kind", NO_SPEECH)
def test_no_speech(kind):
    assert not has_speech(NO_SPEECH[kind]().astype(np.float32))


@pytest.mark.parametrize("name", ["light", "yes"])
def test_speech_is_found_however_quiet_short_or_noisy(name):
    sound = recordings.samples(name)
    words = sound[int(0.3 * RATE) : -int(0.3 * RATE)]
    assert has_speech(words)
    assert has_speech((sound / 1000 * 32768).round() / 32768)  # 60 dB down, in 16 bits
    for slope in range(3):
        assert has_speech(noise(slope) * words.std() + np.pad(sound, (30 * RATE - len(sound), 0)))
