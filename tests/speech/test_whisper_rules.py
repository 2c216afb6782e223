"""OpenAI's decoding rules, on sessions that say what a test tells them to."""

from pathlib import Path

import numpy as np
import pytest

from axllm import InputError
from axllm.device.whisper import WhisperSessions, WhisperShape
from axllm.model.config import Config
from axllm.model.speech import WhisperFiles, WhisperText
from axllm.speech.whisper import Whisper

# Each byte is a token, and the control tokens follow in Whisper's order.
END, START, EN, DE, TRANSLATE, TRANSCRIBE, _, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS, ZERO = range(256, 267)
SHAPE = WhisperShape(bands=80, layers=1, width=8, context=448, vocab=ZERO + 1501)


def tokens(*parts):
    """A number is a timestamp. A dict gives several tokens' logits for one step."""
    steps = []
    for part in parts:
        steps += part.encode() if isinstance(part, str) else [part if isinstance(part, dict) else at(part)]
    return steps


def at(seconds):
    return ZERO + round(seconds * 50)


class Script(WhisperSessions):
    """Says each reply in turn, and the last one from then on. All begin with the first one's first token."""

    backend = device = "script"

    def __init__(self, replies, at_start):
        super().__init__(SHAPE)
        self.replies, self.at_start, self.seen, self.tries = replies, at_start, [], 0

    def _encode(self, mel):
        self.seen = []

    def _prefill(self, tokens, offset):
        self.seen[offset:] = tokens

    def _step(self, token, offset):
        self.seen[offset:] = [token]
        wanted = self.at_start
        if token != START:
            written = len(self.seen) - self.seen.index(START) - 3
            self.tries += written == 1
            reply = self.replies[min(max(self.tries, 1), len(self.replies)) - 1]
            wanted = reply[written] if written < len(reply) else END
        logits = np.zeros(SHAPE.vocab, np.float32)
        for token, logit in (wanted if isinstance(wanted, dict) else {wanted: 40}).items():
            logits[token] = logit
        return logits

    def _release(self):
        pass


def whisper(*replies, at_start=EN):
    text = WhisperText([bytes([byte]) for byte in range(256)])
    files = WhisperFiles(
        "scripted", Path(), Config(), 80, SHAPE.vocab, 1, 8, 448, START, END, NO_TIMESTAMPS,
        languages={"en": EN, "de": DE}, non_speech=(ord("#"),), text=text,
    )  # fmt: skip
    return Whisper(files, Script(replies, at_start))


def hear(model, **given):
    options = {"language": None, "prompt": "", "translate": False, "temperature": 0.0, "cancel": lambda: False}
    return model.hear(np.zeros(10 * 16000, np.float32), **options | given)


def phrases(heard):
    return [(segment.start, segment.end, segment.text) for segment in heard.segments]


HELLO = tokens(0, " Hello.", 2)
LOOP = tokens(0, " again" * 100)
MUMBLE = tokens(0, *[dict.fromkeys(b"abcdefgh", 40)] * 6, 2)


def test_phrases_have_their_times_and_none_outlasts_the_recording():
    heard = hear(whisper(tokens(0.5, " Grüß dich.", 2, 3.02, " Ja.", 12)))
    assert phrases(heard) == [(0.5, 2, "Grüß dich."), (3.02, 10, "Ja.")]
    assert (heard.text, heard.duration) == (" Grüß dich. Ja.", 10)


@pytest.mark.parametrize(
    ("reply", "text", "reached"),
    [
        (tokens(0, " One.", 4, 4, " Tw"), " One.", 4),
        (tokens(0, " One.", 4, 4), " One.", 4),
        (tokens(0, " One.", 9.5, 9.5, " Two"), " One. Two", 10),
        (tokens(0, " One"), " One", 10),
    ],
)
def test_an_unfinished_phrase_is_left_for_the_next_window_or_kept(reply, text, reached):
    heard = hear(whisper(reply))
    assert (heard.text, heard.duration) == (text, reached)


def test_the_language_is_detected_unless_it_is_given():
    model = whisper(HELLO, at_start={ord("a"): 50, DE: 40, EN: 39})
    assert hear(model).language == "de"
    assert model.sessions.seen[:3] == [START, DE, TRANSCRIBE]
    assert hear(model, language="en", translate=True).language == "en"
    assert model.sessions.seen[:3] == [START, EN, TRANSLATE]


def test_a_prompt_stays_text_and_is_never_cut():
    model = whisper(HELLO)
    assert hear(model, prompt="<|de|>").text == " Hello."
    assert model.sessions.seen[:11] == [PREVIOUS, *b" <|de|>", START, EN, TRANSCRIBE]
    model.check("a" * 222, False)
    with pytest.raises(InputError, match="223 tokens"):
        model.check("a" * 223, False)


@pytest.mark.parametrize("banned", [ord("#"), START, DE, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS])
def test_symbols_and_control_tokens_are_suppressed(banned):
    assert hear(whisper(tokens(0, "a", {banned: 50, ord("b"): 40}, 2))).text == "ab"


def test_timestamps_come_first_in_pairs_and_in_order():
    reply = tokens(
        {ord("x"): 60, END: 60, at(1.02): 50, at(1): 40},
        {at(2): 50, ord("a"): 40},
        {at(1): 50, at(3): 40},
        {ord("x"): 60, at(2): 50, at(3): 40},
        {at(4): 50, ord("b"): 40},
        5,
    )
    assert phrases(hear(whisper(reply))) == [(1, 3, "a"), (3, 5, "b")]


def test_timestamps_that_together_beat_the_best_word_end_the_phrase():
    reply = tokens(0, "a", {ord("x"): 40, at(2): 39.6, at(2.02): 39.5})
    assert phrases(hear(whisper(reply))) == [(0, 2, "a")]


@pytest.mark.parametrize("bad", [LOOP, MUMBLE])
def test_a_window_that_loops_or_is_unsure_is_tried_again_warmer(bad):
    heard = hear(whisper(bad, bad, HELLO))
    assert (heard.text, heard.segments[0].temperature) == (" Hello.", 0.4)


def test_the_retries_end_and_repeat_exactly():
    model = whisper(LOOP, MUMBLE)
    heard = hear(model)
    assert model.sessions.tries == 6
    assert len(set(heard.text)) > 1 and set(heard.text) <= set("abcdefgh")
    assert hear(whisper(LOOP, MUMBLE)) == heard


def test_no_speech_empties_only_a_text_that_the_model_doubts():
    assert hear(whisper(MUMBLE, at_start=NO_SPEECH)).segments == []
    assert hear(whisper(HELLO, at_start=NO_SPEECH)).text == " Hello."


def test_a_dense_text_may_fill_the_context():
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), 500, np.uint8).tobytes().decode()
    assert hear(whisper(tokens(0, letters))).text == letters[:445]


def test_cancelling_stops_at_the_next_step():
    model = whisper(LOOP)
    assert hear(model, cancel=lambda: len(model.sessions.seen) >= 10).text == ""
    assert len(model.sessions.seen) == 10
