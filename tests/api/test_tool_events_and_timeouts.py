"""What a stream says about its functions, and how a request ends when its time is up."""

import asyncio
import time

import pytest

from axllm import InputError
from axllm.scheduler import task
from axllm.scheduler.choice import ChoiceWriter

BUILD = "128:2559:0,512,1024,2048"
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
STORY = "red blue " * 30
either_reader = pytest.mark.parametrize("in_a_loop", [False, True])


@pytest.fixture
def llm(scripted):
    replies = {"Tell": STORY, "Go": CALL, "Twice": f"{CALL}\n{CALL}", "</tool_response>": "It is red."}
    return scripted(replies, groups=BUILD)


@pytest.fixture
def an_hour_passes(monkeypatch):
    return lambda: monkeypatch.setattr(task, "perf_counter", lambda: time.perf_counter() + 3600)


@pytest.fixture
def late_after(monkeypatch, an_hour_passes):
    """Lets the time run out when a reply has so many tokens."""
    accept = ChoiceWriter.accept

    def arrange(tokens):
        def accept_slowly(writer, *arguments):
            if len(writer.tokens) + 1 == tokens:
                an_hour_passes()
            return accept(writer, *arguments)

        monkeypatch.setattr(ChoiceWriter, "accept", accept_slowly)

    return arrange


def read(stream, in_a_loop, see):
    async def read_async():
        async for chunk in stream:
            see(chunk)

    asyncio.run(read_async()) if in_a_loop else list(map(see, stream))
    return stream.reply


@either_reader
def test_each_function_runs_between_its_two_chunks_even_if_it_fails(llm, in_a_loop):
    events, chunks = [], []

    def look():
        events.append("ran")
        if len(events) > 2:
            raise OSError

    def see(chunk):
        chunks.append(chunk)
        events.extend(name for name in ("tool_started", "tool_finished") if getattr(chunk, name))

    talk = llm.conversation(tools=[look])
    reply = read(talk.send("Twice", stream=True), in_a_loop, see)
    assert events == ["tool_started", "ran", "tool_finished"] * 2
    ids = [message["tool_call_id"] for message in talk.messages if message["role"] == "tool"]
    assert [x.tool_started.id for x in chunks if x.tool_started] == ids
    assert [x.tool_finished.id for x in chunks if x.tool_finished] == ids
    assert "".join(chunk.text for chunk in chunks) == reply.text == "It is red."


@either_reader
def test_cancelling_at_the_announcement_keeps_the_function_from_running(llm, in_a_loop):
    ran = []

    def look():
        ran.append(True)

    stream = llm.conversation(tools=[look]).send("Go", stream=True)
    reply = read(stream, in_a_loop, lambda chunk: chunk.tool_started and stream.cancel())
    assert (reply.finish_reason, ran) == ("cancelled", [])


@either_reader
def test_a_timeout_keeps_what_was_written(llm, late_after, in_a_loop):
    late_after(5)
    chunks = []
    reply = read(llm.conversation().send("Tell", stream=True, timeout=600), in_a_loop, chunks.append)
    assert reply.finish_reason == chunks[-1].finish_reason == reply.stats.finish_reason == "timeout"
    assert len(reply.token_ids) == 5
    assert STORY.startswith(reply.text) and "".join(chunk.text for chunk in chunks) == reply.text != ""


def test_a_stream_that_waits_for_its_reader_still_ends(llm, an_hour_passes):
    stream = llm.conversation().send("Tell", stream=True, timeout=600)
    first = next(stream)
    an_hour_passes()
    assert first.text + "".join(chunk.text for chunk in stream) == stream.reply.text
    assert stream.reply.finish_reason == "timeout"


def test_time_in_a_queue_counts(llm):
    request = llm.engine.prepare_text("Tell", llm.engine.options({"timeout": 600}))
    reply = llm.engine.submit(request, waited=601).result()
    assert (reply.finish_reason, reply.token_ids, reply.stats.prefill_passes) == ("timeout", [], 0)


def test_a_slow_prompt_counts(llm, an_hour_passes):
    reply = llm.generate("red " * 400, timeout=600, progress=lambda done, total: an_hour_passes())
    assert (reply.finish_reason, reply.token_ids) == ("timeout", [])


def test_a_half_written_call_does_not_run(llm, late_after):
    ran = []

    def look():
        ran.append(True)

    late_after(4)
    reply = llm.conversation(tools=[look]).send("Go", timeout=600)
    assert (reply.finish_reason, reply.tool_calls, ran) == ("timeout", [], [])


@either_reader
def test_no_function_or_round_starts_after_the_time_is_up(llm, an_hour_passes, in_a_loop):
    def look():
        an_hour_passes()
        return "red"

    talk = llm.conversation(tools=[look], timeout=600)
    assert read(talk.send("Twice", stream=True), in_a_loop, repr).finish_reason == "timeout"
    first, second = talk.messages[-2:]
    assert first["content"] == "red" and "interrupted" in second["content"]


@pytest.mark.parametrize("timeout", [0, -1, "3", float("nan")])
def test_a_bad_timeout_is_refused(llm, timeout):
    with pytest.raises(InputError, match="timeout must be a number"):
        llm.generate("Tell", timeout=timeout)
