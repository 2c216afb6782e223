"""Whisper on the simulator against transformers and faster-whisper, on three minutes of Piper's speech.

Each runs in a process of its own, on all the cores that this one may use.
Needs torch, transformers, faster-whisper, piper-tts and jiwer.

python -m tools.bench_speech [tiny]
"""

import multiprocessing
import re
import sys
import tempfile
from time import perf_counter, process_time

import jiwer
import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

from axllm import Transcriber
from axllm.speech.audio import RATE, open_recording
from tools.bench_simulator import PROSE, THREADS, peak_mb

SECONDS = 180
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def speak():
    """Whole sentences, with the short pauses of someone who reads aloud. Returns the text and the samples."""
    from piper import PiperVoice

    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")))
    rate = voice.config.sample_rate
    said, parts = [], []
    for sentence in re.split(r"(?<=[.?!])\s+", PROSE):
        said.append(sentence)
        parts += [*(chunk.audio_float_array for chunk in voice.synthesize(sentence)), np.zeros(rate // 5, np.float32)]
        if sum(map(len, parts)) >= SECONDS * rate:
            break
    return " ".join(said), np.concatenate(list(open_recording(np.concatenate(parts), rate).blocks()))


def ours(folder):
    transcriber = Transcriber(folder)
    return lambda samples: transcriber.transcribe(samples, sample_rate=RATE).text


def with_transformers(folder):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    processor = transformers.WhisperProcessor.from_pretrained(folder)

    def transcribe(samples):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
        return processor.decode(model.generate(**inputs, return_timestamps=True)[0], skip_special_tokens=True)

    return transcribe


def with_faster_whisper(folder):
    from faster_whisper import WhisperModel

    model = WhisperModel(folder, device="cpu", compute_type="float32", cpu_threads=THREADS)

    def transcribe(samples):
        segments, _ = model.transcribe(samples, beam_size=1, best_of=1, condition_on_previous_text=False)
        return "".join(segment.text for segment in segments)

    return transcribe


def convert(folder, target):
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(folder, copy_files=["tokenizer.json"]).convert(target, force=True)


def measure(load, folder, samples):
    transcribe = load(folder)
    transcribe(samples[: 3 * RATE])  # the warm-up
    start, cpu_start = perf_counter(), process_time()
    text = transcribe(samples)
    return perf_counter() - start, process_time() - cpu_start, peak_mb(), text


def apart(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def words(text):
    return " ".join(re.findall(r"[\w']+", text.lower()))


def main(size="tiny"):
    folder = snapshot_download(f"openai/whisper-{size}", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    said, samples = apart(speak)
    print(f"whisper-{size}, {len(samples) / RATE:.0f} s, {len(words(said).split())} words, {THREADS} threads")
    with tempfile.TemporaryDirectory() as converted:
        apart(convert, folder, converted)
        contenders = {
            "axllm": (ours, folder),
            "transformers": (with_transformers, folder),
            "faster-whisper": (with_faster_whisper, converted),
        }
        for name, contender in contenders.items():
            seconds, cpu_seconds, peak, text = apart(measure, *contender, samples)
            errors = jiwer.process_words(words(said), words(text))
            print(
                f"{name:15} {seconds:5.1f} s, {cpu_seconds:5.1f} s of CPU, {peak:4.0f} MB, word error rate "
                f"{errors.wer:.1%}: {errors.substitutions} changed, {errors.deletions} lost, {errors.insertions} added",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
