"""From one window of a recording to Whisper's text, by the rules of OpenAI's paper and its reference decoder.

The model writes a phrase between two timestamps: <0.00> Hello. <1.20><1.80> Who is there? <3.00>
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from axllm.base.errors import InputError
from axllm.base.options import Options
from axllm.base.results import Transcript, TranscriptSegment
from axllm.base.tensors import Array
from axllm.device.whisper import FRAMES, WhisperSessions
from axllm.model.speech import WhisperFiles
from axllm.scheduler.sampling import draw, log_softmax
from axllm.speech.audio import HOP, RATE, log_mel

_TICK = 0.02  # seconds from one timestamp token to the next
_LATEST_START = 50  # ticks: the first timestamp is within a second
_LOOPS_ABOVE = 2.4  # a compression ratio
_UNSURE_BELOW = -1.0  # a mean log-probability
_SILENT_ABOVE = 0.6  # the probability of the no-speech token
_WARMING = 0.2  # what each retry adds to the temperature
_SHORTEST_PART = 1.0  # seconds: a window is not split so that less comes before or after
_LONGEST_TOKEN = 64  # characters, generously


@dataclass(frozen=True)
class _Attempt:
    tokens: list[int]  # without the end token
    temperature: float
    avg_logprob: float
    compression_ratio: float

    @property
    def loops(self) -> bool:
        return self.compression_ratio > _LOOPS_ABOVE

    @property
    def is_unsure(self) -> bool:
        return self.avg_logprob < _UNSURE_BELOW


class _Phrase(NamedTuple):
    start: float
    end: float
    tokens: list[int]


class Whisper:
    """A `Recognizer`. A window is never shown the text of the one before, so a mistake cannot spread."""

    window = FRAMES * HOP

    def __init__(self, files: WhisperFiles, sessions: WhisperSessions) -> None:
        self.files, self.sessions = files, sessions
        self.name, self.backend = files.name, sessions.backend
        self.languages = tuple(files.languages) or ("en",)
        self._suppressed = np.array([*files.non_speech, *range(files.eot + 1, files.timestamp_begin)])

    def check(self, prompt: str, translate: bool) -> None:
        if translate and not self.files.languages:
            raise InputError(f"{self.name} knows only English, so it cannot translate.")
        self._prompt_tokens(prompt)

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
        files, duration = self.files, len(samples) / RATE
        nothing = Transcript("", language, duration, [])
        if cancel():
            return nothing
        self.sessions.encode(log_mel(np.pad(samples, (0, self.window - len(samples))), files.bands))

        # Both are judged without the prompt, which would make the model expect speech, and in its own language.
        logits = self.sessions.step(files.sot, 0)
        no_speech = float(np.exp(log_softmax(logits)[files.no_speech]))
        language = language or max(files.languages, key=lambda code: logits[files.languages[code]], default="en")

        opening = [*self._prompt_tokens(prompt), files.sot]
        if files.languages:
            opening += [files.languages[language], files.translate if translate else files.transcribe]
        known = 0 if prompt or len(opening) == 1 else 1  # the start token is in the cache already
        self.sessions.prefill(opening[known:-1], known)
        first = self.sessions.step(opening[-1], len(opening) - 1)

        attempts: list[_Attempt] = []
        for warmth in np.arange(temperature, 1.001, _WARMING).round(6).tolist():
            attempts.append(attempt := self._write(first.copy(), len(opening), warmth, cancel))
            if cancel() or (no_speech > _SILENT_ABOVE and (attempt.is_unsure or attempt.loops)):
                return nothing
            if not attempt.loops and not attempt.is_unsure:
                break
        best = max(attempts, key=lambda attempt: (not attempt.loops, attempt.avg_logprob))
        return self._transcript(best, language, duration, no_speech)

    def close(self) -> None:
        self.sessions.close()

    def _prompt_tokens(self, prompt: str) -> list[int]:
        """The model takes them for what was said before. Half of the context is left for its own text."""
        if not prompt:
            return []
        room = self.files.context // 2 - 1
        if len(prompt) > room * _LONGEST_TOKEN or len(tokens := self.files.text.encode(f" {prompt}")) > room:
            raise InputError(f"The prompt is longer than the {room} tokens that Whisper takes. Shorten it.")
        return [self.files.sot_prev, *tokens]

    def _write(self, logits: Array, offset: int, temperature: float, cancel: Callable[[], bool]) -> _Attempt:
        """One try at the window's text, from the logits of its first token, which takes the place `offset`."""
        files, options = self.files, Options(temperature=temperature)
        random = np.random.default_rng(round(temperature * 100))  # so that a recording always gives the same text
        tokens: list[int] = []
        logprob = 0.0
        while not cancel():
            self._apply_rules(logits, tokens)
            token = draw(logits, options, random.random()) if options.is_random else int(logits.argmax())
            logprob += float(log_softmax(logits)[token])
            if token == files.eot:
                break
            tokens.append(token)
            # OpenAI always stops at half of the context, which is too little for some languages.
            has_run_away = len(tokens) == files.context // 2 and self._compression_ratio(tokens) > _LOOPS_ABOVE
            if has_run_away or offset + len(tokens) > files.context:
                break
            logits = self.sessions.step(token, offset + len(tokens) - 1)
        return _Attempt(tokens, temperature, logprob / (len(tokens) + 1), self._compression_ratio(tokens))

    def _apply_rules(self, logits: Array, tokens: list[int]) -> None:
        """Rule out, in place, what may not follow `tokens`."""
        zero = self.files.timestamp_begin
        logits[self._suppressed] = -np.inf
        times = logits[zero:]
        if not tokens:
            logits[:zero] = times[_LATEST_START + 1 :] = -np.inf
            return
        latest = next(token for token in reversed(tokens) if token >= zero) - zero
        if tokens[-1] < zero:  # inside a phrase, which must end after it began
            times[: latest + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= zero:  # a phrase has begun
            times[:] = -np.inf
        else:  # a phrase has ended: the next one begins, or the text ends
            logits[: self.files.eot] = times[:latest] = -np.inf
        # A time's probability is spread over many tokens, so they compete as one.
        if np.logaddexp.reduce(times) > logits[:zero].max():
            logits[:zero] = -np.inf

    def _compression_ratio(self, tokens: list[int]) -> float:
        text = self.files.text.decode(tokens).strip().encode()
        return len(text) / len(zlib.compress(text))

    def _phrases(self, tokens: list[int], duration: float) -> tuple[list[_Phrase], float]:
        """The phrases that are whole, and the seconds that they account for."""
        zero = self.files.timestamp_begin
        phrases: list[_Phrase] = []
        start, words = 0.0, []
        for token in tokens:
            if token < zero:
                words.append(token)
                continue
            time = min(round((token - zero) * _TICK, 2), duration)
            if words:
                phrases.append(_Phrase(start, time, words))
            start, words = time, []
        # A last phrase that is begun and not ended is the model's way to ask for a window that starts there.
        is_finished = not words and (len(tokens) < 2 or tokens[-2] < zero)
        if phrases and not is_finished and _SHORTEST_PART <= phrases[-1].end <= duration - _SHORTEST_PART:
            return phrases, phrases[-1].end
        return [*phrases, _Phrase(start, duration, words)], duration

    def _transcript(self, attempt: _Attempt, language: str, duration: float, no_speech: float) -> Transcript:
        decode = self.files.text.decode
        phrases, reached = self._phrases(attempt.tokens, duration)
        scores = attempt.temperature, attempt.avg_logprob, attempt.compression_ratio, no_speech
        segments = [
            TranscriptSegment(start, end, text, tuple(tokens), *scores)
            for start, end, tokens in phrases
            if (text := decode(tokens).strip())
        ]
        return Transcript(decode(token for phrase in phrases for token in phrase.tokens), language, reached, segments)
