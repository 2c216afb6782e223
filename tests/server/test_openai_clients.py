"""The real openai package and Agents SDK, against a model that writes given replies."""

import asyncio
import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support import tiny, user
from tests.support.call_templates import TEMPLATES
from tests.support.emulator.models import scripted_model, write_script
from tests.support.servers import ON_OFF, serving

GROUPS = "128:2047:0,1024"
CALL = '<tool_call>\n{"name": "light", "arguments": {"state": "%s"}}\n</tool_call>'
LIGHT = {"name": "light", "description": "Switch the lamp.", "parameters": ON_OFF}
LOOP = {"Lamp on": CALL % "on", "It shines": "The lamp is on."}
THOUGHT = "<think>\nred or 绿\n</think>\n\ngreen"
EVENT = TypeAdapter(ResponseStreamEvent)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Switch(BaseModel):
    on: bool


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    thoughts = TEMPLATES["qwen_json"].replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    header = "{% if add_generation_prompt %}"
    template = thoughts.replace(header, "{{ '/no_think' if enable_thinking is false }}" + header)
    source = tiny.write_tokenizer(tiny.write_checkpoint(folder / "source"), template)
    return scripted_model(source, folder / "tiny", "", GROUPS)


@pytest.fixture(scope="module")
def server(build, drivers):
    with serving(build, build.parent, env=drivers["card"].environment()) as started:
        yield started


@pytest.fixture
def says(build):
    return lambda replies: write_script(build, replies)


def chat(server, stream, **given):
    if not stream:
        return server.client.chat.completions.create(model="any", **given).choices[0]
    with server.client.chat.completions.stream(model="any", **given) as events:
        return events.get_final_completion().choices[0]


def respond(server, stream, **given):
    """The response, once it and each event have passed the client's own types, which it does not check itself."""
    answer = server.client.responses.create(model="any", stream=stream, **given)
    if not stream:
        return Response.model_validate(answer.to_dict())
    events = [EVENT.validate_python(event.to_dict()) for event in answer]
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for at, item in enumerate(response.output):
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.output_index == at]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
    return response


@pytest.mark.parametrize(
    ("reply", "given", "reason"),
    [
        ("red green blue", {"max_tokens": 2}, "length"),
        ('"on"', {"extra_body": {"json_schema": {"enum": ["on", "off"]}}}, "stop"),
        (CALL % "on", {"tools": [{"type": "function", "function": LIGHT}], "tool_choice": "required"}, "tool_calls"),
        ("red green blue", {"max_tokens": 2, "n": 2}, "length"),
        ("red green blue", {"stop": "en bl", "logprobs": True}, "stop"),
        ("red EN", {"stop": "END"}, "stop"),
    ],
)
def test_the_finish_reason_comes_in_a_chunk_of_its_own(server, says, reply, given, reason):
    says(reply)
    given = {"max_tokens": None} | given
    whole = server.chat(**given).choices[0].message
    chunks = list(server.chat(stream=True, **given))
    for index in range(given.get("n", 1)):
        *pieces, last = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert (last.finish_reason, last.delta.content, last.delta.tool_calls) == (reason, "", None)
        assert not any(piece.finish_reason for piece in pieces)
        assert "".join(piece.delta.content or "" for piece in pieces) == (whole.content or "")
        assert sum(len(piece.delta.tool_calls or ()) for piece in pieces) == len(whole.tool_calls or ())
    assert chunks[-1].timings


@both_ways
def test_a_tool_loop_in_chat_completions(server, says, stream):
    says(LOOP)
    messages, tools = user("Lamp on"), [{"type": "function", "function": LIGHT}]
    first = chat(server, stream, messages=messages, tools=tools)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.arguments) == ("tool_calls", '{"state": "on"}')
    messages += [first.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "It shines"}]
    assert chat(server, stream, messages=messages, tools=tools).message.content == "The lamp is on."


@both_ways
@pytest.mark.parametrize(("parallel", "states"), [(True, ["on", "off"]), (False, ["on"])])
def test_parallel_tool_calls(server, says, stream, parallel, states):
    says(CALL % "on" + "\n" + CALL % "off")
    tools = [{"type": "function", "function": LIGHT}]
    calls = chat(server, stream, messages=user("Blink"), tools=tools, parallel_tool_calls=parallel).message.tool_calls
    assert [json.loads(call.function.arguments)["state"] for call in calls] == states
    tools = [{"type": "function", **LIGHT}]
    items = respond(server, stream, input="Blink", tools=tools, parallel_tool_calls=parallel).output
    assert [json.loads(item.arguments)["state"] for item in items] == states


def test_a_call_follows_its_schema_on_both_routes(server, says):
    says(CALL % "dim")
    tool = LIGHT | {"strict": True}
    (call,) = chat(
        server, False, messages=user("Dim"), tools=[{"type": "function", "function": tool}]
    ).message.tool_calls
    (item,) = respond(server, True, input="Dim", tools=[{"type": "function", **tool}]).output
    assert {call.function.arguments, item.arguments} <= {'{"state": "on"}', '{"state": "off"}'}


def test_a_reasoning_effort_of_none_turns_thinking_off(server, says):
    says({"Which?": THOUGHT, "/no_think": "blue"})
    thinking, direct = (chat(server, False, messages=user("Which?"), reasoning_effort=x) for x in ("low", "none"))
    assert (thinking.message.reasoning_content, thinking.message.content) == ("red or 绿", "green")
    assert direct.message.to_dict() == {"role": "assistant", "content": "blue"}
    assert respond(server, False, input="Which?", reasoning={"effort": "none"}).output_text == "blue"


@pytest.mark.parametrize("opened", ["", "<think>"], ids=["by the model", "by the template"])
def test_thinking_is_turned_off_without_a_switch_in_the_template(scripted, tmp_path, opened):
    source = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "source"), tiny.TEMPLATE + opened)
    llm = scripted({"Which?": THOUGHT, "</think>": "blue"}, source)
    assert llm.chat(user("Which?"), max_tokens=20).reasoning
    reply = llm.chat(user("Which?"), max_tokens=20, enable_thinking=False)
    assert (reply.reasoning, reply.text) == ("", "blue")


@both_ways
def test_reasoning_can_be_left_out(server, says, stream):
    says(THOUGHT)
    message = chat(server, stream, messages=user("Which?"), extra_body={"include_reasoning": False}).message
    assert (message.content, "reasoning_content" in message.to_dict()) == ("green", False)


def test_a_system_prompt_beside_the_messages_is_used_unless_they_have_their_own(server, says):
    says({"Be brief.": "red", "Be kind.": "green"})
    for own, reply in (([], "red"), ([{"role": "system", "content": "Be kind."}], "green")):
        answer = chat(server, False, messages=[*own, *user("Hello")], extra_body={"system": "Be brief."})
        assert answer.message.content == reply


@both_ways
def test_a_response_with_reasoning_and_logprobs(server, says, stream):
    says(THOUGHT)
    response = respond(server, stream, input="Which?", include=["message.output_text.logprobs"], top_logprobs=2)
    thought, message = response.output
    assert (thought.content[0].text, response.output_text, response.status) == ("red or 绿", "green", "completed")
    usage, logprobs = response.usage, message.content[0].logprobs
    assert (len(logprobs), len(logprobs[0].top_logprobs)) == (usage.output_tokens, 2)
    assert usage.output_tokens_details.reasoning_tokens == len(tiny.tokenizer().encode("<think>\nred or 绿").ids)
    assert response.timings


@both_ways
def test_a_response_that_is_cut_short_or_empty(server, says, stream):
    says("red green blue")
    cut = respond(server, stream, input="Hello", max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "red")
    says("")
    empty = respond(server, stream, input="Hello")
    assert (empty.status, [item.type for item in empty.output], empty.output_text) == ("completed", ["message"], "")


@both_ways
def test_a_tool_loop_in_responses_makes_the_prompt_of_the_same_chat(server, says, stream):
    says(LOOP | {"Lamp on": "<think>\nDark.\n</think>\n\nWait.\n" + CALL % "on"})
    given = {"instructions": "Be brief.", "tools": [{"type": "function", "strict": True, **LIGHT}]}
    output = respond(server, stream, input="Lamp on", **given).output
    assert [item.type for item in output] == ["reasoning", "message", "function_call"]
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "It shines"}
    second = respond(server, stream, input=[*user("Lamp on"), *(item.to_dict() for item in output), result], **given)
    assert second.output_text == "The lamp is on."

    calls = [{"id": "1", "type": "function", "function": {"name": "light", "arguments": '{"state": "on"}'}}]
    text = output[1].content[0].text
    messages = [
        {"role": "system", "content": "Be brief."},
        *user("Lamp on"),
        {"role": "assistant", "reasoning_content": "Dark.", "content": text, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "It shines"},
    ]
    usage = server.chat(messages=messages, tools=[{"type": "function", "function": LIGHT | {"strict": True}}]).usage
    assert usage.prompt_tokens == second.usage.input_tokens == usage.prompt_tokens_details.cached_tokens + 1


def test_responses_enforce_json(server, says):
    says('{"on": true} and more')
    given = {"model": "any", "input": "Is it on?", "text_format": Switch}
    with server.client.responses.stream(**given) as events:
        streamed = events.get_final_response()
    assert server.client.responses.parse(**given).output_parsed == streamed.output_parsed == Switch(on=True)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"input": [{"type": "computer_call_output", "call_id": "1"}]}, "computer_call_output"),
        ({"input": user([{"type": "input_image", "file_id": "file_1"}])}, "file_id"),
        ({"input": user([{"type": "input_file", "file_data": "AA=="}])}, "input_file"),
        ({"input": []}, "input must"),
        ({"input": [5]}, r"input\[0\] must"),
        ({"input": "x" * 3000}, "2047"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_responses_refuse_by_name_before_a_stream_starts(server, given, named):
    with pytest.raises(openai.BadRequestError, match=named):
        server.client.responses.create(**{"model": "any", "input": "Hello", "stream": True} | given)


def test_no_response_is_stored(server, says):
    says("red")
    response = server.client.responses.create(model="any", input="Hello", store=True)
    assert response.store is False
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        server.client.responses.retrieve(response.id)


def test_the_agents_sdk_runs_a_tool_loop_in_its_default_set_up(server, says, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", str(server.client.base_url))
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    from agents import Agent, Runner, function_tool

    switched = []

    @function_tool
    def light(state: str) -> str:
        """Switch the lamp."""
        switched.append(state)
        return "It shines"

    async def run_both_ways():  # in one event loop, to which the SDK's connections belong
        agent = Agent(name="House", instructions="Be brief.", tools=[light])
        whole = await Runner.run(agent, "Lamp on")
        streamed = Runner.run_streamed(agent, "Lamp on")
        async for _ in streamed.stream_events():
            pass
        return whole, streamed

    says(LOOP)
    for result in asyncio.run(run_both_ways()):
        assert result.final_output == "The lamp is on."
        assert result.raw_responses[0].response_id.startswith("resp_")
    assert switched == ["on", "on"]


@both_ways
def test_a_reply_that_breaks_its_schema_ends_in_an_error_in_every_protocol(server, says, stream):
    says("[1, 1]")
    schema = {"type": "array", "uniqueItems": True}
    wanted = {"type": "json_schema", "name": "numbers", "schema": schema}
    with pytest.raises(openai.APIError, match="breaks the schema"):
        chat(server, stream, messages=user("Hi"), response_format={"type": "json_schema", "json_schema": wanted})
    for path, body in {
        "/v1/responses": {"input": "Hi", "text": {"format": wanted}},
        "/api/chat": {"messages": user("Hi"), "format": schema},
        "/api/generate": {"prompt": "Hi", "format": schema},
    }.items():
        response, text = server.fetch(body | {"model": "tiny", "stream": stream}, path)
        assert response.status == (200 if stream else 400)
        assert "breaks the schema" in text.strip().splitlines()[-1]
