"""A voice assistant. It hears with a speech model, answers with a language model, and speaks with Piper.

pip install piper-tts sounddevice
python -m piper.download_voices en_US-ljspeech-medium
python examples/voice.py MODEL SPEECH_MODEL en_US-ljspeech-medium.onnx [RECORDING...] [--out FILE.wav]
"""

import argparse
import queue
import re
import shutil
import sys
import threading
import time
import wave
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from axllm import LLM, AxllmError, Conversation, Transcriber, Transcript
from axllm.speech.audio import RATE, has_speech

SYSTEM = "You are a voice assistant. Answer in one or two short sentences, without lists or markup."
ONE_MOMENT = "One moment."

# The microphone gives blocks of a tenth of a second, and these count them.
BLOCK = RATE // 10
PAUSE = 4  # the words so far are transcribed, and the language model reads them
END = 5  # after this many more, the turn is over
LEAD = 10  # kept from before speech was noticed
LONGEST_TURN = 290

# A full stop counts only once a space follows it, so "3.5" stays whole.
SENTENCE_END = re.compile(r"""[.!?]+["”')]*\s|[。！？]|\n""")
# Titles and the like, initials, "p.m." and a list's number
NO_END = re.compile(r"(\b(Dr|Mr|Mrs|Ms|Prof|St|Jr|vs|approx|[A-HJ-Z]|[a-z]\.[a-z])|^\s*\d+)\. $")


def microphone(muted: Callable[[], bool]) -> Iterator[np.ndarray]:
    import sounddevice

    blocks: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()  # it fills while the models work, so no word is lost

    def keep(block: np.ndarray, *_: object) -> None:
        if not muted():
            blocks.put(block[:, 0].copy())

    with sounddevice.InputStream(RATE, BLOCK, channels=1, dtype="float32", callback=keep):
        print("Listening. Ctrl-C ends.", flush=True)
        while True:
            yield blocks.get()


def listen(blocks: Iterable[np.ndarray], transcribe: Callable[[np.ndarray], Transcript]) -> Iterator[tuple[str, bool]]:
    """Gives the words so far at each pause, with False, and once more when the turn is over, with True."""
    turn: list[np.ndarray] = []
    words, quiet = "", None  # quiet counts the blocks of a pause, and is None between turns
    for block in blocks:
        turn.append(block)
        if len(turn) < LONGEST_TURN and has_speech(np.concatenate(turn[-PAUSE:])):
            quiet = 0
        elif quiet is None:
            del turn[:-LEAD]
        else:
            quiet += 1
            if quiet == 1:
                words = transcribe(np.concatenate(turn)).text
                yield words, False
            elif quiet > END:  # nothing was said since, so the transcript is ready
                yield words, True
                turn, quiet = turn[-END:], None


def sentences(pieces: Iterable[str]) -> Iterator[str]:
    pending = ""
    for piece in pieces:
        pending, start = pending + piece, 0
        for end in SENTENCE_END.finditer(pending):
            sentence = pending[start : end.end()]
            if sentence.strip() and not NO_END.search(sentence):
                yield sentence.strip()
                start = end.end()
        pending = pending[start:]
    if pending.strip():
        yield pending.strip()


class Voice:
    """Piper, through the loudspeaker or into a file. Another synthesizer would go here."""

    def __init__(self, model: str, out: str | None, cleanup: ExitStack) -> None:
        from piper import PiperVoice

        self.piper = PiperVoice.load(model)
        self.rate: int = self.piper.config.sample_rate
        self.file = cleanup.enter_context(wave.open(out, "wb")) if out else None  # noqa: SIM115
        if self.file:
            self.file.setparams((1, 2, self.rate, 0, "NONE", ""))

    def synthesize(self, sentence: str) -> np.ndarray:
        parts = [part.audio_int16_array for part in self.piper.synthesize(sentence)]
        return np.concatenate([*parts, np.zeros(self.rate // 5, np.int16)])  # a breath, in which the echo fades

    def play(self, sound: np.ndarray, interrupted: threading.Event) -> float:
        """Returns the share of it that was played."""
        if self.file:
            self.file.writeframes(sound.tobytes())
            return 1
        import sounddevice

        start, seconds = time.monotonic(), len(sound) / self.rate
        sounddevice.play(sound, self.rate)
        if interrupted.wait(seconds):
            sounddevice.stop()
            return (time.monotonic() - start) / seconds
        sounddevice.wait()
        return 1


def speak(voice: Voice, sentence: str, sound: Future[np.ndarray], interrupted: threading.Event) -> str:
    """Returns about the words that were played."""
    if interrupted.is_set():
        sound.cancel()
        return ""
    share = voice.play(sound.result(), interrupted)
    words = sentence.split()
    played = " ".join(words[: int(share * len(words))])
    print("Assistant:", played, flush=True)
    return played


def answer(talk: Conversation, voice: Voice, heard: str, interrupted: threading.Event) -> None:
    print("You:", heard, flush=True)
    stream = talk.send(heard, stream=True, cancel=interrupted)
    # A stream pauses when it is not read. So this thread only reads, a second synthesizes, and a third plays.
    with ThreadPoolExecutor(1) as synthesizer, ThreadPoolExecutor(1) as speaker:
        speeches: list[Future[str]] = []

        def say(sentence: str) -> Future[str]:
            sound = synthesizer.submit(voice.synthesize, sentence)
            return speaker.submit(speak, voice, sentence, sound, interrupted)

        def pieces() -> Iterator[str]:
            filler = None  # it is no part of the reply, so it is not among the speeches
            for chunk in stream:
                yield chunk.text
                if chunk.tool_started:  # the function runs when the next chunk is asked for
                    yield "\n"  # a sentence before it need not wait
                    if not speeches and not filler:
                        filler = say(ONE_MOMENT)

        for sentence in sentences(pieces()):
            speeches.append(say(sentence))
    spoken = " ".join(speech.result() for speech in speeches)
    if interrupted.is_set():
        talk.cut(spoken)  # else the model would believe that all of its reply was heard
        print("(interrupted)", flush=True)


class Assistant:
    """It answers on a thread of its own, so that the caller can go on listening."""

    def __init__(self, talk: Conversation, voice: Voice) -> None:
        self.talk, self.voice = talk, voice
        self.thread, self.interrupted = ThreadPoolExecutor(1), threading.Event()
        self.reply: Future[None] | None = None

    def hear(self, words: str, is_final: bool) -> None:
        if not words:  # a door, or a cough
            return
        self.interrupt()
        if is_final:
            self.interrupted = threading.Event()
            self.reply = self.thread.submit(answer, self.talk, self.voice, words, self.interrupted)
        else:
            self.talk.prefill(words)

    def is_answering(self) -> bool:
        return self.reply is not None and not self.reply.done()

    def wait(self) -> None:
        if self.reply:
            self.reply.result()

    def interrupt(self) -> None:
        self.interrupted.set()
        self.wait()


def clock() -> str:
    return time.strftime("(It is %H:%M.)")


def free_disk_space() -> str:
    """Tell how much room is left on this device's disk."""
    return f"{shutil.disk_usage('/').free / 1e9:.1f} gigabytes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="the language model")
    parser.add_argument("speech_model", help="Whisper or Qwen3-ASR")
    parser.add_argument("voice", help="a Piper voice's .onnx file")
    parser.add_argument("recordings", nargs="*", default=[], help="one for each turn, in place of the microphone")
    parser.add_argument("--out", help="write the answers to this WAV file, in place of the loudspeaker")
    parser.add_argument("--language", help="such as en; it is detected otherwise")
    parser.add_argument("--headset", action="store_true", help="listen while speaking, so that you can interrupt")
    parser.add_argument("--tools", action="store_true", help="offer a function, to a model that is trained for tools")
    given = parser.parse_args()

    with ExitStack() as cleanup:
        voice = Voice(given.voice, given.out, cleanup)
        ears = cleanup.enter_context(Transcriber(given.speech_model))
        llm = cleanup.enter_context(LLM(given.model))
        transcribe = partial(ears.transcribe, language=given.language)
        tools = [free_disk_space] if given.tools else None
        talk = llm.conversation(SYSTEM, tools=tools, facts=clock, max_tokens=96, enable_thinking=False, trim=True)
        assistant = Assistant(talk, voice)
        cleanup.callback(assistant.interrupt)

        for recording in given.recordings:
            assistant.hear(transcribe(recording).text, is_final=True)
            assistant.wait()
        if not given.recordings:
            # Beside a loudspeaker it would hear itself, and answer that.
            blocks = microphone(muted=lambda: assistant.is_answering() and not given.headset)
            for words, is_final in listen(blocks, transcribe):
                assistant.hear(words, is_final)


if __name__ == "__main__":
    try:
        with suppress(KeyboardInterrupt):
            main()
    except AxllmError as error:
        sys.exit(str(error))
