"""Trimming chooses where the prompt starts. The history stays whole."""

import pytest

from axllm import ContextOverflowError
from axllm.base.messages import parse_messages
from axllm.cli.chat import load_chat, save_chat
from tests.support import user
from tests.support.emulator.models import take_calls
from tests.support.scenes import scene
from tests.support.vision_builds import vision_build


@pytest.mark.parametrize("stateless", [False, True])
def test_trimming_drops_whole_turns_rarely_and_keeps_the_system_prompt(scripted, stateless):
    llm = scripted("red green")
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
    assert (talk.messages[:2], take_calls(llm.engine.model.folder)[-1].sees[-1]) == (instructions, expected)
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
