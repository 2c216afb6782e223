"""Trimming chooses where the prompt starts. The history stays whole."""

import threading
import time

import pytest

from axllm import ContextOverflowError
from axllm.base.messages import parse_messages
from axllm.cli.chat import load_chat, save_chat
from tests.support import tiny, user
from tests.support.emulator.models import take_calls
from tests.support.scenes import scene
from tests.support.sharing import wait_until_idle, with_chunk_cost
from tests.support.vision_builds import vision_build


@pytest.mark.parametrize("stateless", [False, True])
def test_trimming_drops_whole_turns_rarely_and_keeps_the_system_prompt(scripted, stateless):
    llm = scripted("red green", groups="16:255:0,16,64,128,240")
    talk, whole, fresh = llm.conversation("the system", trim=True), [{"role": "system", "content": "the system"}], []
    for number in range(40):
        whole += user(f"Hello {number}")
        reply = llm.chat(whole, trim=True) if stateless else talk.send(whole[-1])
        whole.append(reply.message)
        assert (reply.finish_reason, reply.dropped_messages % 2) == ("stop", 0)
        fresh.append(reply.usage.prompt_tokens - reply.usage.cached_tokens)
    assert 3 <= sum(count > 25 for count in fresh) <= 8
    take_calls(folder := llm.engine.model.folder)
    llm.chat(whole[:-1], trim=True) if stateless else talk.send("again")
    assert take_calls(folder)[-1].sees[-1][:6] == llm.render(whole[:2])[:6]
    with pytest.raises(ContextOverflowError):
        llm.chat(user("x" * 300), trim=True)


@pytest.mark.parametrize("tools", [None, [{"name": "light", "description": "x" * 300}]])
def test_trimming_keeps_every_instruction_and_the_recent_turns(scripted, tools):
    llm = scripted("x", groups="128:1100:0,512,1024")
    talk = llm.conversation(trim=True, tools=tools, max_tokens=1)
    talk.messages += (instructions := [{"role": "developer", "content": "red"}, {"role": "system", "content": "blue"}])
    for _ in range(100):
        expected = llm.render(talk.messages + user("Hello"), trim=True, tools=tools, max_tokens=1)
        take_calls(llm.engine.model.folder)
        if (reply := talk.send("Hello")).dropped_messages:
            break
    assert reply.dropped_messages and len(talk.messages) > 12
    assert talk.messages[:2] == instructions
    assert expected in [call.sees[-1] for call in take_calls(llm.engine.model.folder)]
    talk.reset()
    assert talk.messages == instructions


def test_the_history_is_whole_and_the_prompt_is_its_end(scripted):
    llm, starts = scripted("red"), []
    talk = llm.conversation("the system", trim=True, max_tokens=2)
    for number in range(70):
        reply = talk.send(f"Hello {number}" + " blue" * (number * 7 % 11))
        read = talk.messages[:1] + talk.messages[1 + reply.dropped_messages : -1]
        assert reply.usage.prompt_tokens == len(llm.render(read))
        assert llm.render(talk.messages[:-1], trim=True, max_tokens=2) == llm.render(read)
        starts.append(reply.dropped_messages)
    assert [int(message["content"].split()[1]) for message in talk.messages[1::2]] == list(range(70))
    assert starts == sorted(starts)
    assert starts[-1] > 100


def test_a_chat_that_fills_up_names_trim_and_goes_on_with_it(scripted):
    talk = scripted("red").conversation()
    with pytest.raises(ContextOverflowError, match="Shorten the prompt"):
        talk.send("x" * 300)  # trimming could not help
    with pytest.raises(ContextOverflowError, match="set trim"):
        for _ in range(100):
            talk.send("Hello")
    history = list(talk.messages)
    with pytest.raises(ContextOverflowError, match="Shorten the prompt"):
        talk.send("x" * 300, trim=True)
    assert talk.messages == history
    assert talk.send("Hello", trim=True).dropped_messages
    assert talk.messages[:-2] == history


def test_a_turn_that_takes_the_whole_context_loses_no_history(scripted):
    talk = scripted("red").conversation(trim=True)
    talk.send("Hello")
    assert talk.send("x" * 220).dropped_messages == 2
    talk.undo()
    assert talk.send("again").dropped_messages == 0
    assert [message["content"] for message in talk.messages[::2]] == ["Hello", "again"]


def test_a_history_may_hold_more_pictures_than_one_request(card, load, checkpoint, tmp_path):
    llm = load(vision_build(checkpoint, tmp_path / "vlm", "InternVL3"))
    talk = llm.conversation(trim=True, max_tokens=1)
    talk.send("Who?", images=[scene(0)])
    talk.messages *= 130
    talk.send("Who?", images=[scene(1)])
    save_chat(tmp_path / "chat.json", parse_messages(talk.messages))
    talk.messages = [message.as_dict() for message in load_chat(tmp_path / "chat.json")]
    assert talk.send("Why?").dropped_messages
    assert len(talk.messages) == 2 * 132


LONG = "32:511:0,64,128,192"  # a chunk can follow up to 192 tokens, so the prefill limit is 224
ONE_TOKEN = {"max_tokens": 1, "temperature": 0}  # so every pass of a reply comes before its first token


def passes(reply):
    return reply.stats.prefill_passes + reply.stats.decode_passes


def chat_of(turns, system="the system"):
    turn = [*user("Hello"), {"role": "assistant", "content": "red"}]
    return [{"role": "system", "content": system}, *turn * turns, *user("Hello")]


def test_only_a_chat_that_may_trim_is_kept_under_the_prefill_limit(load, checkpoint):
    llm = load(checkpoint, groups=LONG)
    whole = [llm.render(chat_of(turns)) for turns in range(30)]
    trimmed = [llm.render(chat_of(turns), trim=True) for turns in range(30)]
    assert list(map(len, whole)) == sorted(set(map(len, whole)))
    assert 150 < max(map(len, trimmed)) <= 192 < 224 < len(whole[-1])
    assert trimmed[:4] == whole[:4]


def test_an_opening_that_forbids_quick_reading_leaves_the_chat_its_context(load, checkpoint):
    llm, chat = load(checkpoint, groups=LONG), chat_of(4, system="7" * 190)
    assert llm.render(chat, trim=True) == llm.render(chat)
    assert len(llm.render(chat)) > 224


def test_a_long_question_pushes_out_more_turns(load, checkpoint):
    llm = load(checkpoint, groups=LONG)
    for length in range(10, 180, 10):
        assert len(llm.render(chat_of(7)[:-1] + user("7" * length), trim=True)) <= 224


@pytest.mark.parametrize("recurrent", [False, True])
def test_after_a_pause_a_turn_reads_only_its_question(load, checkpoint, tmp_path, recurrent):
    llm = load(tiny.write_hybrid(tmp_path / "model") if recurrent else checkpoint, groups=LONG)
    with_chunk_cost(llm, 1.5)
    talk, starts = llm.conversation("the system", trim=True, **ONE_TOKEN), set()
    talk.send("Hello")
    for number in range(20):
        wait_until_idle(talk)
        reply = talk.send(f"Hello {number}" + " blue" * (number % 3))
        assert passes(reply) <= 2
        starts.add(reply.dropped_messages)
    assert len(starts) > 2


@pytest.mark.parametrize("change", ["undo", "reset", "cut", "edit"])
def test_a_history_that_changes_after_reading_ahead_is_read_as_it_stands(scripted, change):
    llm = scripted("red green", groups=LONG)
    talk = llm.conversation(trim=True)
    talk.messages = chat_of(12)[:-1]
    talk.send("Hello")
    wait_until_idle(talk)
    if change == "edit":
        talk.messages[-2]["content"] = "blue"
    elif change == "cut":
        talk.cut("red")
    else:
        getattr(talk, change)()
    wait_until_idle(talk)
    expected = llm.render(talk.messages + user("again"), trim=True)
    take_calls(llm.engine.model.folder)
    reply = talk.send("again", max_tokens=1)
    assert expected in [call.sees[-1] for call in take_calls(llm.engine.model.folder)]
    assert passes(reply) == 1 or change == "edit"


@pytest.mark.parametrize("comer", ["turn", "stranger", "close"])
def test_reading_ahead_gives_way_after_one_pass(load, checkpoint, monkeypatch, comer):
    llm = load(checkpoint, groups=LONG)
    engine, talk = llm.engine, llm.conversation(trim=True, **ONE_TOKEN)
    talk.messages = chat_of(6)[:-1]
    talk.send("Hello")
    wait_until_idle(talk)
    run, reading, is_ahead = engine.runner.run, threading.Event(), []

    def run_once_somebody_has_come(*arguments, **keywords):
        is_ahead.append(engine.scheduler._involved[0].works_ahead)
        reading.set()
        while len(is_ahead) == 1 and engine.worker._inbox.empty():
            time.sleep(0.001)
        return run(*arguments, **keywords)

    monkeypatch.setattr(engine.runner, "run", run_once_somebody_has_come)
    talk.messages[0]["content"] = "another system"  # so all has to be read again, in several passes
    talk.undo()
    assert reading.wait(30)
    if comer == "close":
        llm.close()
        assert is_ahead == [True]
    else:
        reply = talk.send("Hello") if comer == "turn" else llm.chat(user("blue"), **ONE_TOKEN)
        assert is_ahead[: 1 + passes(reply)] == [True] + [False] * passes(reply)
