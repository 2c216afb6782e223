import json
import runpy
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from axllm import Chunk
from tests.support import ROOT, recordings, slow, smolvlm

VOICE = runpy.run_path(str(ROOT / "examples/voice.py"))


def run(name, *arguments, stdin=""):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True, timeout=300)


def test_kiosk(checkpoint):
    for _ in range(2):
        reused, _, total = run("kiosk.py", checkpoint, stdin="When?\n").stderr.strip("(").split()[:3]
        assert int(total) - 12 < int(reused) < int(total)


@pytest.mark.parametrize("step", [1, 3, 1000])
def test_voice_splits_only_whole_sentences(step):
    whole = ["Dr. J. Lee pays 3.5 at 5 p.m. today.", '"Really?!"', "So do I.", "1. It is 42.", "好。", "Bye"]
    text = " ".join(whole)
    assert list(VOICE["sentences"](text[at : at + step] for at in range(0, len(text), step))) == whole


class Voice:
    """Its sound is the sentence itself. `play` is given that and the event, and returns the share that it played."""

    def __init__(self, play=lambda sound, interrupted: 1):
        self.synthesize, self.play = str, play


def heard_in(*parts):
    """What the example's listener gives, when a transcript is the seconds of sound that it was made from."""
    sound = np.concatenate([np.zeros(int(x * 16000)) if isinstance(x, float) else recordings.samples(x) for x in parts])
    sound += np.random.default_rng(0).normal(0, 0.003, len(sound))
    blocks = (sound[at : at + 1600] for at in range(0, len(sound), 1600))
    return list(VOICE["listen"](blocks, lambda turn: SimpleNamespace(text=len(turn) / 16000)))


def test_voice_transcribes_at_a_pause_and_has_the_words_when_the_turn_ends():
    assert heard_in(9.0) == []
    heard = heard_in(9.0, "yes", "light", 3.0, "question", 1.0)
    assert [is_final for _, is_final in heard] == [False, False, True, False, True]
    yes, both, first_turn, question, second_turn = (seconds for seconds, _ in heard)
    assert yes < 2.5 and 3.5 < both < 5 and 2.2 < question < 4
    assert (first_turn, second_turn) == (both, question)


def test_voice_ends_a_turn_that_would_not_fit_a_window():
    assert next(seconds for seconds, is_final in heard_in("story") if is_final) == pytest.approx(29, abs=0.6)


def test_voice_works_ahead_and_is_interrupted_by_words(scripted, capsys):
    talk, speaking = scripted("Red is red.").conversation(), threading.Event()

    def play(sound, interrupted):
        if speaking.is_set():
            return 1
        speaking.set()
        assert interrupted.wait(30)  # the first sentence lasts until the user speaks again
        return 0.7

    read_ahead, prefill = [], talk.prefill
    talk.prefill = lambda words: read_ahead.append(words) or prefill(words)
    assistant = VOICE["Assistant"](talk, Voice(play))
    assistant.hear("Tell me a long story.", True)
    assert speaking.wait(30)
    assistant.hear("", True)
    assert assistant.is_answering()
    assistant.hear("Why is the", False)
    assistant.hear("Why is the sky blue?", True)
    assistant.wait()
    assert read_ahead == ["Why is the"] and capsys.readouterr().out.count("(interrupted)") == 1
    history = [message["content"] for message in talk.messages]
    assert history == ["Tell me a long story.", "Red is", "Why is the sky blue?", "Red is red."]


def test_voice_generates_while_it_speaks_and_keeps_what_was_played(scripted):
    talk = scripted("Red is red. " + "blue " * 60).conversation()

    def play(sound, interrupted):
        deadline = time.monotonic() + 30
        while not talk.messages:  # the whole reply is written during the first sentence
            assert time.monotonic() < deadline
            time.sleep(0.01)
        interrupted.set()
        return 0.7

    VOICE["answer"](talk, Voice(play), "Hello", threading.Event())
    assert [message["content"] for message in talk.messages] == ["Hello", "Red is"]


def test_voice_speaks_before_the_rest_is_written():
    spoken = threading.Event()

    def send(*_, **options):
        yield Chunk(0, "One. Tw")
        assert spoken.wait(30)
        yield Chunk(0, "o.")

    played = []
    voice = Voice(lambda sound, interrupted: played.append(sound) or spoken.set() or 1)
    VOICE["answer"](SimpleNamespace(send=send), voice, "Count.", threading.Event())
    assert played == ["One.", "Two."]


@pytest.mark.parametrize(("before", "said"), [("", "One moment."), ("Let me look.", "Let me look.")])
def test_voice_speaks_while_a_function_runs(scripted, before, said):
    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    llm = scripted({"Go": before + call, "</tool_response>": "It is red."}, groups="128:2559:0,512,1024,2048")
    played, spoken, interrupted = [], threading.Event(), threading.Event()

    def look():
        assert spoken.wait(30)

    def play(sound, interrupted):
        played.append(sound)
        (interrupted if spoken.is_set() else spoken).set()  # so the reply is cut, which the filler must not upset
        return 1

    talk = llm.conversation(tools=[look])
    VOICE["answer"](talk, Voice(play), "Go", interrupted)
    assert (played, talk.tool_errors, talk.messages[-1]["content"]) == ([said, "It is red."], [], "It is red.")


def test_voice_keeps_a_sentence_that_the_next_one_interrupts(scripted):
    talk, interrupted = scripted("red").conversation(), threading.Event()
    interrupted.set()
    VOICE["answer"](talk, Voice(), "Set a timer.", interrupted)
    VOICE["answer"](talk, Voice(), "Ten minutes.", threading.Event())
    assert [message["content"] for message in talk.messages] == ["Set a timer.", "Ten minutes.", "red"]


def test_home(smol):
    lights = json.loads(run("home.py", smol, "Turn on the kitchen light.").stdout.splitlines()[0])
    assert lights == {"kitchen": "on", "bedroom": "off", "hall": "off"}


def test_handbook_is_embedded_once_and_the_nearest_passage_comes_first(checkpoint):
    # Random weights know no meanings, but the very text that they read for a query is nearest to it.
    task = runpy.run_path(str(ROOT / "examples/handbook.py"))["TASK"]
    Path("book.txt").write_text(f"Fares\n\nDogs\n\nInstruct: {task}\nQuery:When?\n\nCars\n\n{'Long. ' * 100}")
    first, second = (run("handbook.py", checkpoint, checkpoint, "book.txt", stdin="When?\n") for _ in range(2))
    embedding, sources = first.stderr.splitlines()
    assert int(embedding.split()[1]) > 5  # the long paragraph is split
    assert sources.startswith("(passages [2, ")
    assert int(sources.split()[-3]) > 30  # the system prompt's tokens, from the stored cache
    assert second.stderr.splitlines() == [sources]
    assert "Embedding" in run("handbook.py", checkpoint, checkpoint).stderr  # another handbook: the sample


def test_handbook_answers_from_its_passages(checkpoint, smol):
    Path("book.txt").write_text("Dogs travel free.\n\nThe captain's name is Ingrid.")
    assert "Ingrid" in run("handbook.py", checkpoint, smol, "book.txt", stdin="What is the captain's name?\n").stdout


@slow
def test_doorbell():
    smolvlm.house(512).save("door.jpg")
    event = json.loads(run("doorbell.py", smolvlm.download("SmolVLM"), "door.jpg").stdout)
    assert (event["frame"], event["person"]) == ("door.jpg", False)
    assert "house" in event["description"].lower()
