"""Recordings with known words (tools/record_speech.py made them), and the files that people would make of them."""

import functools
import io

import av
import numpy as np

from tests.support import ROOT

RATE = 16000
TEXTS = {
    "light": "Please turn on the light in the kitchen.",
    "question": "What is the capital of France?",
    "yes": "Yes.",
    "story": (
        "The morning train left the station a little after seven. "
        "Most of the people on board were reading the news or looking out of the window. "
        "An old man near the door told a story about his first job on a farm. "
        "He had to get up before the sun and carry water to the horses. "
        "In winter the road was covered with snow, and nobody came to visit for weeks. "
        "A young woman asked him whether he ever wanted to go back. "
        "He thought about it for a while, and then he began to laugh. "
        "The city has better coffee, he said, and the beds are much warmer. "
        "When the train crossed the river, the children ran to the other side to count the boats. "
        "At last they arrived, and everyone walked out into the rain."
    ),
}


def path(name="light"):
    """Ogg Opus. The story is longer than one window of 30 seconds, and the others take a few seconds at most."""
    return ROOT / "tests/data/speech" / f"{name}.ogg"


@functools.cache
def samples(name="light", rate=RATE):
    """Mono float32, read-only, and decoded without axllm."""
    resampler = av.AudioResampler("flt", "mono", rate)
    with av.open(path(name)) as file:
        frames = [out for frame in [*file.decode(audio=0), None] for out in resampler.resample(frame)]
    whole = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    whole.flags.writeable = False
    return whole


def encode(sound, container="wav", codec="pcm_s16le", rate=RATE, layout="mono", bit_rate=None, **options):
    """A file's bytes, from floats at `rate`: (samples,) or (samples, channels). `options` go to the container."""
    file = io.BytesIO()
    with av.open(file, "w", container, options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        if bit_rate:
            stream.bit_rate = bit_rate
        channels = np.broadcast_to(sound.reshape(len(sound), -1), (len(sound), stream.layout.nb_channels))
        for at in range(0, len(sound), rate):
            frame = av.AudioFrame.from_ndarray(channels[at : at + rate].astype("f4").reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate, at
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def wav(name="light"):
    return encode(samples(name))


def webm(name="light"):
    """As a browser records it: with no duration and no index."""
    return encode(samples(name, 48000), "webm", "libopus", 48000, live="1")
