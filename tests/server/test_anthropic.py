"""The real anthropic package, against a model that writes given replies and one that sees."""

import base64

import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support import tiny, user
from tests.support.call_templates import TEMPLATES
from tests.support.emulator.models import scripted_model, write_script
from tests.support.frames import jpeg
from tests.support.scenes import scene
from tests.support.servers import ON_OFF, serving
from tests.support.vision_builds import vision_build

CALL = '<tool_call>\n{"name": "light", "arguments": {"state": "%s"}}\n</tool_call>'
LIGHT = {"name": "light", "description": "Switch the lamp.", "input_schema": ON_OFF}
THINK = {"type": "enabled", "budget_tokens": 1024}
EVENT = TypeAdapter(RawMessageStreamEvent)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anthropic")
    thoughts = TEMPLATES["qwen_json"].replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    header = "{% if add_generation_prompt %}"
    template = thoughts.replace(header, "{{ '/no_think' if enable_thinking is false }}" + header)
    source = tiny.write_tokenizer(tiny.write_checkpoint(folder / "source"), template)
    return scripted_model(source, folder / "tiny", "", "128:2047:0,1024")


@pytest.fixture(scope="module")
def server(build, checkpoint, drivers):
    eyes = vision_build(checkpoint, build.parent / "eyes", "InternVL3")
    with serving(build, build.parent, eyes, env=drivers["card"].environment()) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    address = f"http://127.0.0.1:{server.port}"
    with anthropic.Anthropic(base_url=address, api_key="key", max_retries=0) as opened:
        yield opened


@pytest.fixture
def says(build):
    return lambda replies: write_script(build, replies)


def ask(client, stream=False, **given):
    """The message, once it or each event has passed the client's own types, which it does not check itself."""
    given = {"model": "tiny", "max_tokens": 200, "messages": user("Hello")} | given
    if not stream:
        return Message.model_validate(client.messages.create(**given).to_dict())
    with client.messages.stream(**given) as events:
        raw = [
            x.type for x in events if x.type.startswith(("message", "content")) and EVENT.validate_python(x.to_dict())
        ]
        message = events.get_final_message()
    steps = [kind for kind in raw if kind != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * len(message.content)
    assert steps == ["message_start", *blocks, "message_delta", "message_stop"]
    return message


def text(words):
    return {"type": "text", "text": words}


def assert_same_prompt(server, client, openai_messages, model="tiny", **given):
    """The cache knows a prompt by its tokens and pixels, so only an equal one comes from it up to its last token."""
    more = {"reasoning_effort": "none"}
    if "tools" in given:
        more["tools"] = [{"name": "light", "description": "Switch the lamp.", "parameters": ON_OFF}]
    length = server.chat(model=model, messages=openai_messages, max_tokens=1, **more).usage.prompt_tokens
    usage = ask(client, model=model, max_tokens=1, **given).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, length - 1)
    assert client.messages.count_tokens(model=model, **given).input_tokens == length


@both_ways
@pytest.mark.parametrize(
    ("reply", "given", "expected"),
    [
        ("red 绿 blue", {}, ("red 绿 blue", "end_turn", None)),
        ("", {}, ("", "end_turn", None)),
        ("red green blue", {"stop_sequences": ["blue", "en b", "x"]}, ("red gre", "stop_sequence", "en b")),
        ("red EN", {"stop_sequences": ["END"]}, ("red EN", "end_turn", None)),
        ("<think>a</think>\n\nc b", {"stop_sequences": ["a", "\n", "b"]}, ("c ", "stop_sequence", "b")),
        ("绿" * 9, {"max_tokens": 3}, ("绿", "max_tokens", None)),
    ],
)
def test_a_reply_says_why_it_ended(client, says, stream, reply, given, expected):
    says(reply)
    message = ask(client, stream, **given)
    assert (message.content[-1].text, message.stop_reason, message.stop_sequence) == expected
    assert message.usage.output_tokens and message.usage.input_tokens


@both_ways
def test_a_tool_loop_with_a_thought(client, says, stream):
    says({"Lamp on": "<think>\nIt is dark\n</think>\n\nWait.\n" + CALL % "on", "It shines": "The lamp is on."})
    first = ask(client, stream, messages=user("Lamp on"), tools=[LIGHT], thinking=THINK)
    thought, words, call = first.content
    assert (thought.thinking, words.text, call.name, call.input) == ("It is dark", "Wait.", "light", {"state": "on"})
    assert first.stop_reason == "tool_use" and thought.signature
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It shines"}
    messages = [*user("Lamp on"), {"role": "assistant", "content": first.content}, *user([result])]
    assert ask(client, stream, messages=messages, tools=[LIGHT]).content[0].text == "The lamp is on."


def test_thinking_is_off_until_it_is_asked_for(client, says):
    says({"/no_think": "plain", "Hello": "<think>\nred green blue\n</think>\n\nyes"})
    assert [block.text for block in ask(client).content] == ["plain"]
    assert ask(client, thinking={"type": "disabled"}).content[0].text == "plain"
    assert ask(client, thinking={"type": "adaptive"}).content[0].thinking == "red green blue"
    hidden, answer = ask(client, True, thinking=THINK | {"display": "omitted"}).content
    assert (hidden.thinking, answer.text) == ("", "yes")
    assert ask(client, thinking=THINK | {"budget_tokens": 2}).content[0].thinking not in ("", "red green blue")


def test_tool_choice(client, says):
    def kinds(**choice):
        return [block.type for block in ask(client, tools=[LIGHT], tool_choice=choice).content]

    says(CALL % "on" + "\n" + CALL % "off")
    assert kinds(type="auto") == ["tool_use", "tool_use"]
    assert kinds(type="auto", disable_parallel_tool_use=True) == ["tool_use"]
    assert kinds(type="none") == ["text"]
    says("No.")
    assert kinds(type="auto") == ["text"]
    assert kinds(type="any")[0] == kinds(type="tool", name="light")[0] == "tool_use"


def test_blocks_make_the_same_prompt_as_openais_messages(server, client, says):
    says("Yes")
    uses = [{"type": "tool_use", "id": x, "name": "light", "input": {"state": x}} for x in ("on", "off")]
    results = [
        {"type": "tool_result", "tool_use_id": "off", "content": [text("stuck")], "is_error": True},
        {"type": "tool_result", "tool_use_id": "on"},
    ]
    thought = {"type": "thinking", "thinking": "Both", "signature": "x"}
    messages = [*user("One"), *user("Two"), {"role": "assistant", "content": [thought, text("So"), *uses]}]
    calls = [{"id": x, "name": "light", "arguments": {"state": x}} for x in ("on", "off")]
    same = [
        {"role": "system", "content": "Be\nbrief"},
        *user("One\nTwo"),
        {"role": "assistant", "content": "So", "reasoning_content": "Both", "tool_calls": calls},
        {"role": "tool", "content": ""},
        {"role": "tool", "content": "Error:\nstuck"},
        *user("Why?"),
    ]
    system = [text("Be"), text("brief") | {"cache_control": {"type": "ephemeral"}}]
    messages += user([*results, text("Why?")])
    assert_same_prompt(server, client, same, system=system, messages=messages, tools=[LIGHT])


def test_pictures_reach_the_model_from_a_user_and_from_a_tool(server, client):
    data = base64.b64encode(jpeg(scene(0))).decode()
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}
    part = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}
    assert_same_prompt(server, client, user([part, text("Who?")]), "eyes", messages=user([block, text("Who?")]))
    chat = [*user("Look"), {"role": "assistant", "content": "So"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    assert_same_prompt(
        server, client, [*chat, {"role": "tool", "content": [part]}], "eyes", messages=chat + user([result])
    )


def test_the_assistants_last_message_is_continued(client, says):
    says({"Hello": "a new turn", "The sky is": " blue"})
    messages = [*user("Hello"), {"role": "assistant", "content": "The sky is"}]
    assert ask(client, messages=messages).content[0].text == " blue"


def test_structured_output(client, says):
    class Switch(BaseModel):
        on: bool

    says("No JSON.")
    message = client.messages.parse(model="tiny", max_tokens=200, messages=user("Hello"), output_format=Switch)
    assert isinstance(message.parsed_output, Switch)


def test_a_chat_that_does_not_fit_is_counted_but_not_answered(client):
    long = user("绿" * 1000)
    assert client.messages.count_tokens(model="tiny", messages=long).input_tokens > 3000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(client, True, messages=long)
    with pytest.raises(anthropic.BadRequestError, match="characters are counted"):
        client.messages.count_tokens(model="tiny", messages=user("绿" * 100_000))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "only custom tools"),
        ({"tools": [LIGHT | {"defer_loading": True}]}, "defer_loading"),
        ({"tools": [{"name": "light", "parameters": ON_OFF}]}, "input_schema"),
        ({"tools": [LIGHT], "tool_choice": {"type": "tool", "name": "fan"}}, "not among the tools"),
        ({"container": "mine"}, "container"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type"),
        ({"extra_body": {"logprobs": True}}, "logprobs"),
        ({"messages": user([{"type": "document", "source": {}}])}, r"content\[0\] has the type .{1,2}document"),
        ({"messages": [{"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]}]}, "redacted"),
        ({"messages": user([{"type": "image", "source": {"type": "file", "file_id": "x"}}])}, "keeps no files"),
        ({"messages": []}, "not empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused(client, given, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
        ask(client, **given)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_each_client_gets_its_own_list_of_models(server, client):
    listed = [ModelInfo.model_validate(model.to_dict()) for model in client.models.list()]
    assert [model.id for model in listed] == ["tiny", "eyes"]
    assert client.models.retrieve("eyes").display_name == "eyes"
    assert [model.type for model in server.client.models.list()] == ["chat", "chat"]
    for missing in (lambda: client.models.retrieve("other"), lambda: ask(client, model="other")):
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            missing()


def test_the_key_may_come_in_either_header(client):
    wrong = client.with_options(api_key="wrong")
    for refused in (wrong.models.list, lambda: ask(wrong)):
        with pytest.raises(anthropic.AuthenticationError) as caught:
            refused()
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
    assert wrong.with_options(auth_token="key").models.list().data
