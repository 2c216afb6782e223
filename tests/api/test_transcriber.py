"""Transcriber on the real whisper-tiny, and its windows and its thread on a model that hears beeps."""

import json
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from axllm import AxllmError, InputError, ModelError, Transcriber, Transcript, TranscriptSegment
from tests.support import ROOT, recordings
from tests.support.emulator.whisper import compile_whisper
from tests.support.recordings import RATE

RECORDED = json.loads((ROOT / "tests/data/transcripts.json").read_text())


@pytest.fixture(scope="module")
def ears(whisper_tiny):
    with Transcriber(whisper_tiny) as transcriber:
        yield transcriber


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: "-".join([case["recording"], *case["options"]]))
def test_the_greedy_text_and_times_are_those_of_transformers(ears, case):
    samples = recordings.samples(case["recording"])[: int(case["seconds"] * RATE)]
    heard = ears.transcribe(samples, **case["options"])
    assert heard.text == " ".join(text for _, _, text in case["segments"])
    assert heard.language == case["options"].get("language", "en")
    expected = [(start, min(end, round(heard.duration, 3)), text) for start, end, text in case["segments"]]
    assert [(segment.start, segment.end, segment.text) for segment in heard.segments] == expected


def test_the_emulated_card_hears_the_same(card, whisper_tiny, tmp_path):
    with Transcriber(compile_whisper(whisper_tiny, tmp_path / "build")) as transcriber:
        assert transcriber.backend == "native"
        assert transcriber.transcribe(recordings.path("light")).text == RECORDED[0]["segments"][0][2]


def test_a_long_file_keeps_every_word(ears):
    def words(text):
        return text.lower().replace(",", "").replace(".", "").replace("7", "seven").split()

    heard = ears.transcribe(recordings.path("story"), language="en-US")
    assert heard.duration > 30
    assert words(heard.text) == words(recordings.TEXTS["story"])
    assert heard.segments[-1].end == pytest.approx(heard.duration, abs=1)


@pytest.mark.parametrize("level", [0, 0.001, 0.3])
def test_silence_and_noise_have_no_text(ears, level):
    noise = np.random.default_rng(0).uniform(-level, level, 5 * RATE)
    assert ears.transcribe(noise, prompt="Kitchen") == Transcript("", None, 5, [])


@pytest.mark.parametrize(
    "option",
    [
        {"language": "klingon"},
        {"language": 3},
        {"prompt": ["a"]},
        {"prompt": "word " * 300},
        {"temperature": 2},
        {"translate": "no"},
        {"on_progress": 1},
        {"cancel": True},
    ],
)
def test_a_bad_option_is_named(ears, option):
    with pytest.raises(InputError, match=next(iter(option))):
        ears.transcribe(np.zeros(RATE), **option)


def test_other_models_and_settings_are_refused(whisper_tiny, checkpoint):
    with pytest.raises(ModelError, match="not a speech model"):
        Transcriber(checkpoint)
    with pytest.raises(InputError, match="cache_dir"):
        Transcriber(whisper_tiny, cache_dir="kv")
    with pytest.raises(ModelError, match="tokenizer"):
        Transcriber(whisper_tiny, tokenizer=checkpoint)
    with pytest.raises(InputError, match="weights"):
        Transcriber(whisper_tiny, weights="s8")


def beeps(count):
    """Beep n lasts 0.3 s and has the pitch 300 + 5n. The pauses are short and uneven."""
    random, times = np.random.default_rng(0), np.arange(RATE * 3 // 10) / RATE
    parts = []
    for number in range(count):
        parts += [0.5 * np.cos(2 * np.pi * (300 + 5 * number) * times), np.zeros(random.integers(2000, 4000))]
    return np.concatenate(parts).astype(np.float32)


class BeepModel:
    """Names each whole beep, and writes ? for a part of one. With `most`, it stops early, at a rough time."""

    name = backend = "beeps"
    languages, window = ("en",), 30 * RATE

    def __init__(self):
        self.lengths, self.most, self.closes, self.meanwhile = [], None, 0, lambda cancel: None

    def check(self, prompt, translate):
        pass

    def hear(self, samples, cancel, **options):
        self.lengths.append(len(samples))
        self.meanwhile(cancel)
        edges = np.flatnonzero(np.diff(samples != 0, prepend=False, append=False)).reshape(-1, 2)
        segments = []
        for start, end in edges[: self.most]:
            pitch = np.abs(np.fft.rfft(samples[start:end], RATE)).argmax()
            text = str(round((pitch - 300) / 5)) if end - start == RATE * 3 // 10 else "?"
            segments.append(TranscriptSegment(start / RATE, end / RATE, text))
        reached = segments[-1].end - 0.1 if len(segments) < len(edges) else len(samples) / RATE
        return Transcript("".join(f" {segment.text}" for segment in segments), "en", reached, segments)

    def close(self):
        self.closes += 1


@pytest.fixture
def beeper(monkeypatch):
    monkeypatch.setattr("axllm.api.transcriber._open_recognizer", lambda model, settings: BeepModel())
    with Transcriber("beeps") as transcriber:
        yield transcriber


def counting(count):
    return " ".join(map(str, range(count)))


def wait_for(cancel):
    deadline = time.monotonic() + 10
    while not cancel():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_recording_that_fits_one_window_goes_whole(beeper):
    beeper.transcribe(beeps(70)[: 30 * RATE])
    assert beeper.recognizer.lengths == [30 * RATE]


@pytest.mark.parametrize("most", [None, 33])
def test_no_word_is_lost_split_or_repeated_at_a_join(beeper, most):
    beeper.recognizer.most, samples, reports = most, beeps(200), []
    heard = beeper.transcribe(samples, on_progress=lambda *report: reports.append(report))
    assert heard.text == counting(200)
    starts = np.flatnonzero(np.diff(samples != 0, prepend=False))[::2] / RATE
    assert [segment.start for segment in heard.segments] == pytest.approx(starts, abs=0.001)
    assert max(beeper.recognizer.lengths) <= 30 * RATE
    assert len(reports) > 3 and reports == sorted(set(reports))
    assert reports[-1] == (len(samples) / RATE, heard.duration)


def test_memory_does_not_grow_with_the_recording(beeper):
    peaks = []
    for samples in (beeps(200), beeps(600)):
        tracemalloc.start()
        beeper.transcribe(samples)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 30 * RATE * 4


def test_threads_take_turns(beeper):
    hearers = set()
    beeper.recognizer.meanwhile = lambda cancel: hearers.add(threading.get_ident())
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda count: beeper.transcribe(beeps(count)).text, [80, 5, 9]))
    assert texts == [counting(80), counting(5), counting(9)]
    assert len(hearers) == 1


def test_a_cancel_ends_the_window_in_progress(beeper):
    event = threading.Event()
    beeper.recognizer.meanwhile = lambda cancel: event.set() or wait_for(cancel)
    with pytest.raises(AxllmError, match="cancelled"):
        beeper.transcribe(beeps(80), cancel=event)
    assert len(beeper.recognizer.lengths) == 1


def test_ctrl_c_ends_the_window_and_leaves_the_model_usable(beeper):
    ended = []

    def interrupt(cancel):
        beeper.recognizer.meanwhile = lambda cancel: None
        time.sleep(0.05)  # until the caller waits
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        ended.append(wait_for(cancel))

    beeper.recognizer.meanwhile = interrupt
    with pytest.raises(KeyboardInterrupt):
        beeper.transcribe(beeps(5))
    assert beeper.transcribe(beeps(5)).text == counting(5)
    assert ended


def test_closing_fails_a_transcription_and_releases_once(beeper):
    began = threading.Event()
    beeper.recognizer.meanwhile = lambda cancel: began.set() or wait_for(cancel)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(beeper.transcribe, beeps(5))
        assert began.wait(10)
        beeper.close()
        with pytest.raises(AxllmError, match="closed"):
            future.result()
    beeper.close()
    assert beeper.recognizer.closes == 1


def test_subtitles_keep_text_as_text():
    segments = [TranscriptSegment(0, 59.9996, "Hi"), TranscriptSegment(3661.5, 3662, "a <b> &\n\nc --> d")]
    heard = Transcript("", "en", 3662, segments)
    assert heard.srt() == "1\n00:00:00,000 --> 00:01:00,000\nHi\n\n2\n01:01:01,500 --> 01:01:02,000\na <b> & c -> d\n\n"
    assert heard.vtt() == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nHi\n\n01:01:01.500 --> 01:01:02.000\na &lt;b&gt; &amp; c --&gt; d\n\n"
    )
