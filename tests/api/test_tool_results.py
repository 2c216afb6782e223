"""What the model and the program learn when a conversation's function returns or fails."""

import asyncio
import datetime
import io
import json
import logging
import pickle

import numpy as np
import pytest
from PIL import Image
from pydantic import BaseModel

import axllm
from axllm import ContextOverflowError, InputError
from axllm.api.conversation import Turn
from axllm.base.messages import parse_messages
from tests.support.scenes import scene
from tests.support.vision_builds import vision_build

BUILD = "128:2559:0,512,1024,2048"
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'


class Reading(BaseModel):
    day: datetime.date
    degrees: float


def returning(result):
    def look():
        if isinstance(result, Exception):
            raise result
        return result

    return look


def png():
    file = io.BytesIO()
    Image.fromarray(scene()).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def llm(scripted):
    return scripted({"Hello": "Hi.", "Go": CALL, "</tool_response>": "It is red."}, groups=BUILD)


def results(talk):
    return [message["content"] for message in talk.messages if message["role"] == "tool"]


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_only_the_program_learns_why_a_function_failed(llm, caplog, in_a_loop):
    async def read(stream):
        return [chunk async for chunk in stream]

    error = OSError("postgres://user:secret@db")
    talk = llm.conversation(tools=[returning(error)])
    stream = talk.send("Go", stream=True)
    asyncio.run(read(stream)) if in_a_loop else stream.result()
    assert results(talk) == ["Error: The call failed."]
    assert [(call.name, cause) for call, cause in talk.tool_errors] == [("look", error)]
    assert [(x.levelno, x.exc_info[1]) for x in caplog.records if "look" in x.message] == [(logging.ERROR, error)]
    talk.send("Hello")
    assert talk.tool_errors == []


def test_the_model_gets_the_words_of_a_tool_error(llm):
    talk = llm.conversation(tools=[returning(axllm.ToolError("The door is locked."))])
    talk.send("Go")
    assert results(talk) == ["Error: The door is locked."]
    assert len(talk.tool_errors) == 1


def test_results_become_json(llm):
    reading = Reading(day=datetime.date(2030, 1, 2), degrees=3.5)
    talk = llm.conversation(tools=[returning([reading, {"ids": {7}}, np.arange(2), np.float32(0.5)])])
    talk.send("Go")
    assert json.loads(results(talk)[0]) == [{"day": "2030-01-02", "degrees": 3.5}, {"ids": [7]}, [0, 1], 0.5]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (object, "object has no JSON form"),
        (lambda: {"door": Image.fromarray(scene())}, "a picture must be returned alone"),
        (lambda: b"\x00\x01", "as a picture"),
        (lambda: Image.fromarray(scene()), "is a text model"),
    ],
)
def test_a_result_that_the_model_cannot_read_is_an_error(llm, make, cause):
    talk = llm.conversation(tools=[returning(make())])
    with pytest.raises(InputError, match=f"the tool look.*{cause}"):
        talk.send("Go")
    assert results(talk) == ["The call was made, but its result cannot be shown."]
    assert talk.send("Hello").text == "Hi."


@pytest.mark.parametrize("make", [scene, png, lambda: Image.fromarray(scene()), lambda: ["The door:", png()]])
def test_a_picture_reaches_a_vision_model(card, load, checkpoint, tmp_path, make):
    llm = load(vision_build(checkpoint, tmp_path / "vlm", "InternVL3", groups=BUILD))
    talk = llm.conversation(tools=[returning(make())], max_tokens=80)
    reply = talk.send("Go", tool_choice="look")
    [picture] = parse_messages(talk.messages)[2].pictures
    assert picture.size == scene().shape[1::-1]
    assert reply.stats.encoder_time > 0


@pytest.mark.parametrize("trim", [False, True])
def test_a_result_that_does_not_fit_is_named_and_costs_no_history(llm, trim):
    talk = llm.conversation(tools=[returning("x" * 3600)], trim=trim)
    talk.send("Hello")
    earlier = list(talk.messages)
    with pytest.raises(ContextOverflowError, match="result of the tool look does not fit") as caught:
        talk.send("Go")
    assert ("trim=True" in str(caught.value)) != trim
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert talk.send("Hello").dropped_messages == 0
    assert talk.messages[:2] == earlier
    assert [x["role"] for x in talk.messages[2:]] == ["user", "assistant", "tool", "user", "assistant"]


def test_stats_cover_the_whole_turn(llm, monkeypatch):
    clock, rounds, record = [0], [], Turn.record

    def look():
        clock[0] += 1000

    monkeypatch.setattr("axllm.api.conversation.perf_counter", lambda: clock[0])
    monkeypatch.setattr(Turn, "record", lambda turn, reply: rounds.append(reply) or record(turn, reply))
    reply = llm.conversation(tools=[look]).send("Go")
    stats, (first, second) = reply.stats, (one.stats for one in rounds)
    assert stats.total_time == pytest.approx(first.total_time + 1000 + second.total_time)
    assert stats.time_to_first_token == first.time_to_first_token
    assert stats.decode_passes == first.decode_passes + second.decode_passes
    assert stats.cached_in_context + stats.cached_in_memory + stats.cached_on_disk == reply.usage.cached_tokens
    assert stats.tokens_per_second == pytest.approx(reply.usage.completion_tokens / stats.total_time)
    decode_time = sum(x.total_time - x.time_to_first_token for x in (first, second))
    # The tokens that a call's grammar forces come with a round's first, so they are not decoded.
    decoded = sum((x.total_time - x.time_to_first_token) / x.time_per_output_token for x in (first, second))
    assert 0 < decoded < reply.usage.completion_tokens - 1
    assert stats.decode_tokens_per_second == pytest.approx(decoded / decode_time)
