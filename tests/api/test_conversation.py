"""A conversation that runs functions, carries facts, and is cut back to what was spoken."""

import asyncio
import json
import threading

import pytest

from axllm import ContextOverflowError, InputError, Stream
from axllm.base.messages import Message
from tests.support import tiny

BUILD = "128:2559:0,512,1024,2048"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def add(a: int, b: int = 1):
    """Add two numbers."""
    return {"sum": a + b}


async def slow_add(a: int):
    await asyncio.sleep(0)
    return a + 1


def broken():
    raise OSError("no bulb")


@pytest.fixture
def talking(scripted):
    """A conversation with a model that answers "Go" with `first`, and any result with `then`."""

    def open_(first, tools, then="It is red.", **options):
        llm = scripted({"Go": first, "</tool_response>": then}, groups=BUILD)
        return llm.conversation(tools=tools, **options)

    return open_


def contents(talk, role):
    return [message["content"] for message in talk.messages if message["role"] == role]


def roles(talk):
    return " ".join(message["role"] for message in talk.messages)


async def read_async(stream):
    return [chunk async for chunk in stream]


async def read_inside_a_loop(stream):
    return list(stream)


@pytest.mark.parametrize("how", [None, read_async, read_inside_a_loop])
def test_functions_run_and_the_model_goes_on(talking, how):
    calls = [call("add", a=2), call("slow_add", a=4), call("broken")]
    talk = talking("Wait.\n" + "\n".join(calls), [add, slow_add, broken])
    stream = talk.send("Go", stream=True)
    chunks = asyncio.run(how(stream)) if how else list(stream)
    reply = stream.result()
    assert isinstance(stream, Stream)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("Wait.\nIt is red.", [], "stop")
    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert [chunk for chunk in chunks if chunk.finish_reason or chunk.usage or chunk.tool_calls] == chunks[-1:]
    assert reply.usage.completion_tokens == len(reply.token_ids)
    assert contents(talk, "tool") == ['{"sum": 3}', "5", "Error: The call failed."]
    assert [x["id"] for x in talk.messages[1]["tool_calls"]] == [x["tool_call_id"] for x in talk.messages[2:-1]]


def test_a_required_call_is_required_once(talking):
    talk = talking(call("slow_add", a=1), [slow_add])
    assert talk.send("Go", tool_choice="slow_add").text == "It is red."
    assert contents(talk, "tool") == ["2"]


@pytest.mark.parametrize(("given", "rounds"), [(None, 5), (1, 1), (0, 0)])
def test_past_the_limit_calls_are_returned(talking, given, rounds):
    talk = talking(call("add", a=1), [add], then=call("add", a=1), max_tool_rounds=given)
    reply = talk.send("Go")
    assert (len(contents(talk, "tool")), len(reply.tool_calls), reply.finish_reason) == (rounds, 1, "tool_calls")


def test_a_dict_is_left_to_the_caller_and_results_keep_the_calls_order(talking):
    talk = talking(call("door") + call("add", a=1), [add, {"name": "door"}])
    [left] = [x for chunk in talk.send("Go", stream=True) for x in chunk.tool_calls]
    assert talk.send({"role": "tool", "tool_call_id": left.id, "content": "open"}).text == "It is red."
    assert [x["function"]["name"] for x in talk.messages[1]["tool_calls"]] == ["add", "door"]
    assert contents(talk, "tool") == ['{"sum": 2}', "open"]


@pytest.mark.parametrize("how", ["event", "cancel", "close", "interrupt"])
def test_every_call_has_a_result_however_the_turn_is_stopped(talking, how):
    def interrupt():
        raise KeyboardInterrupt

    def stop():
        {"event": event.set, "cancel": stream.cancel, "close": stream.close, "interrupt": interrupt}[how]()

    talk, event = talking(call("add", a=1) + call("stop") + call("add", a=2), [add, stop]), threading.Event()
    stream = talk.send("Go", stream=True, cancel=event)
    if how == "interrupt":
        with pytest.raises(KeyboardInterrupt):
            stream.result()
    else:
        assert stream.result().finish_reason == "cancelled"
    assert ["interrupted" in text for text in contents(talk, "tool")] == [False, how == "interrupt", True]
    talk.send("Go", tools=[], max_tokens=1)
    assert roles(talk) == "user assistant tool tool tool user assistant"


def test_a_stream_that_is_left_runs_nothing(talking):
    talk = talking("red blue " + call("broken"), [broken])
    next(talk.send("Go", stream=True))
    talk.cut("red")
    assert talk.messages[1:] == [{"role": "assistant", "content": "red"}]


def test_what_ran_stays_when_the_next_round_fails(talking):
    def dump():
        return "x" * 3000

    talk = talking(call("dump"), [dump])
    with pytest.raises(ContextOverflowError):
        talk.send("Go")
    assert roles(talk) == "user assistant tool"
    assert len(talk.undo()) == 3


@pytest.mark.parametrize("options", [{"n": 2}, {"max_tool_rounds": -1}, {"facts": 3}, {"facts": list}])
def test_bad_options(talking, options):
    talk = talking("red", [add])
    with pytest.raises(InputError, match=f"{next(iter(options))} must"):
        talk.send("Go", **options)
    assert not talk.messages


def test_cutting_back_across_rounds(talking):
    talk = talking("One  moment.\n" + call("add", a=1), [add])
    talk.send("Go")
    with pytest.raises(InputError, match="does not begin"):
        talk.cut("It is")
    talk.cut("One moment. It is")
    assert contents(talk, "assistant") == ["One  moment.", "It is"]
    talk.cut("One")
    assert (contents(talk, "assistant"), roles(talk)) == (["One", ""], "user assistant tool assistant")
    talk.send("Go", stream=True)
    talk.cut("")  # that reply never began, and the one before it is not touched
    assert contents(talk, "assistant") == ["One", ""]


@pytest.mark.parametrize("write", [tiny.write_checkpoint, tiny.write_hybrid])
def test_changing_facts_and_a_cut_keep_the_prefix(load, tmp_path, write):
    llm, minutes = (load(tiny.write_tokenizer(write(tmp_path / "tiny"), tiny.NO_THINK_TEMPLATE)), iter(range(10, 60)))
    letters = {"max_tokens": 6, "logit_bias": dict.fromkeys(range(97, 123), 20)}
    talk = llm.conversation("the system", tools=[add], facts=lambda: {"time": f"8:{next(minutes)}"}, **letters)
    reply = talk.send("Hello")
    for _ in range(3):
        talk.cut(reply.text[:2])
        last, reply = reply, talk.send("again")
        assert reply.usage.cached_tokens >= last.usage.prompt_tokens - 7  # all but the reply's opening
    assert contents(talk, "user")[::3] == ["time: 8:10\n\nHello", "time: 8:13\n\nagain"]
    with pytest.raises(InputError, match="user's message"):
        talk.send({"role": "tool", "content": "x"}, facts="late")


def test_working_ahead_uses_the_conversations_facts_and_tools(talking):
    talk = talking("red", [add], facts="It is late.")
    ready = talk.prefill("Go to the old ferry and")
    assert not talk.messages
    usage = talk.send("Go to the old ferry and wait").usage
    assert usage.cached_tokens >= ready > usage.prompt_tokens - 20


def test_facts_go_between_a_picture_and_its_question():
    picture = object()
    assert Message("user", (picture, "Who?")).with_preface("Late.").content == (picture, "Late.\n\n", "Who?")


@pytest.mark.parametrize("refused", [{"turn": "x" * 3000}, {"turn": "Go", "top_p": 7}, {"turn": 3}])
def test_a_refused_turn_leaves_the_last_reply_to_cut(talking, refused):
    talk = talking("red green blue", None)
    talk.send("Go")
    with pytest.raises(InputError):
        talk.send(**refused)
    talk.cut("red")
    assert [message["content"] for message in talk.messages] == ["Go", "red"]


def test_a_turn_with_a_bad_option_does_not_stop_the_reply_before_it(talking):
    talk = talking("red green blue", None)
    stream = talk.send("Go", stream=True)
    next(stream)
    with pytest.raises(InputError):
        talk.send("Go", top_p=7)
    assert stream.result().text == "red green blue"


@pytest.mark.parametrize("tools", [None, [add]])
@pytest.mark.parametrize("how", ["event", "unread"])
def test_what_the_user_said_stays_when_no_reply_began(talking, tools, how):
    talk, event = talking("red", tools), threading.Event()
    event.set()
    talk.send("Wait", **({"cancel": event} if how == "event" else {"stream": True}))
    talk.send("Go")
    assert [message["content"] for message in talk.messages] == ["Wait", "Go", "red"]
