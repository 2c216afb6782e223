"""Speak the tests' texts with Piper, into tests/data/speech. Needs `pip install piper-tts`.

python -m tools.record_speech [NAME...]

Piper varies its delivery from run to run, so whatever was recorded from a clip must be recorded again after it.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice

from axllm.speech.audio import RATE, open_recording
from tests.support import recordings

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PAUSE_SECONDS = 0.3


def load_voice():
    model, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    return PiperVoice.load(model, config)


def speak(voice, text):
    """Samples at 16 kHz, with a pause around each sentence."""
    rate = voice.config.sample_rate
    pause = np.zeros(int(PAUSE_SECONDS * rate), np.float32)
    parts = [pause]
    for sentence in voice.synthesize(text):
        parts += [0.7 * sentence.audio_float_array, pause]
    return np.concatenate(list(open_recording(np.concatenate(parts), rate).blocks()))


def main(names):
    voice = load_voice()
    for name in names or recordings.TEXTS:
        sound = speak(voice, recordings.TEXTS[name])
        recordings.path(name).write_bytes(recordings.encode(sound, "ogg", "libopus", bit_rate=24000))
        print(f"{name}: {len(sound) / RATE:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
