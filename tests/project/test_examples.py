import json
import runpy
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support import ROOT, smolvlm

VOICE = runpy.run_path(str(ROOT / "examples/voice.py"))


def run(name, *arguments, stdin=""):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True, timeout=300)


def test_kiosk(checkpoint):
    for _ in range(2):
        reused, _, total = run("kiosk.py", checkpoint, stdin="When?\n").stderr.strip("(").split()[:3]
        assert int(total) - 12 < int(reused) < int(total)


def test_voice(scripted, monkeypatch, capsys):
    llm, speaking, spoken = scripted("Red is red."), threading.Event(), []

    def microphone():
        yield "Tell me a long story.\n"
        assert speaking.wait(30)
        yield from ("Why is the...\n", "Why is the sky blue?\n")

    def speak(sentence, interrupted):
        if not speaking.is_set():  # the first sentence lasts until the user speaks again
            speaking.set()
            assert interrupted.wait(30)
            sentence = "Red is"
        spoken.append(sentence)
        return sentence

    talks, conversation = [], llm.conversation
    monkeypatch.setattr(
        llm, "conversation", lambda *x, **options: talks.append(conversation(*x, **options)) or talks[0]
    )
    monkeypatch.setattr(sys, "stdin", microphone())
    for name, value in {"LLM": lambda model: llm, "speak": speak, "clock": lambda: "Noon."}.items():
        monkeypatch.setitem(VOICE["main"].__globals__, name, value)
    VOICE["main"]("model")
    assert capsys.readouterr().out == "[interrupted]\n"
    assert spoken == ["Red is", "Red is red."]
    history = [message["content"] for message in talks[0].messages[1:]]
    assert history == ["Noon.\n\nTell me a long story.", "Red is", "Noon.\n\nWhy is the sky blue?", "Red is red."]


@pytest.mark.parametrize("step", [1, 3, 1000])
def test_voice_splits_only_whole_sentences(step):
    whole = ["Dr. J. Lee pays 3.5 at 5 p.m. today.", '"Really?!"', "So do I.", "1. It is 42.", "好。", "Bye"]
    text = " ".join(whole)
    assert list(VOICE["sentences"](text[at : at + step] for at in range(0, len(text), step))) == whole


def test_voice_generates_while_it_speaks_and_keeps_what_was_played(scripted, monkeypatch):
    talk, interrupted = scripted("Red is red. " + "blue " * 60).conversation(), threading.Event()

    def speak(sentence, interrupted):
        if interrupted.is_set():
            return ""
        deadline = time.monotonic() + 30
        while not talk.messages:  # the whole reply is written during the first sentence
            assert time.monotonic() < deadline
            time.sleep(0.01)
        interrupted.set()
        return "Red is"

    monkeypatch.setitem(VOICE["answer"].__globals__, "speak", speak)
    VOICE["answer"](talk, "Hello", interrupted)
    assert [message["content"] for message in talk.messages] == ["Hello", "Red is"]


def test_voice_keeps_a_sentence_that_the_next_one_interrupts(scripted, monkeypatch):
    talk, interrupted = scripted("red").conversation(), threading.Event()
    monkeypatch.setitem(VOICE["answer"].__globals__, "SECONDS_PER_WORD", 0)
    interrupted.set()
    VOICE["answer"](talk, "Set a timer.", interrupted)
    VOICE["answer"](talk, "Ten minutes.", threading.Event())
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


def test_doorbell():
    smolvlm.house(512).save("door.jpg")
    event = json.loads(run("doorbell.py", smolvlm.download("SmolVLM"), "door.jpg").stdout)
    assert (event["frame"], event["person"]) == ("door.jpg", False)
    assert "house" in event["description"].lower()
