"""Ollama's API, through the real ollama client on a real socket."""

import asyncio
import json
from contextlib import contextmanager

import numpy as np
import ollama
import pytest

from axllm import Embedder
from axllm.server.ollama import OllamaWriter
from tests.support import tiny, user
from tests.support.embedding_models import embedding_build, write_embedding_checkpoint
from tests.support.emulator.models import scripted_model
from tests.support.frames import FRAMES
from tests.support.servers import ON_OFF, serving
from tests.support.vision_builds import vision_build

GREEDY = {"temperature": 0, "num_predict": 6}
SWITCHED = tiny.TEMPLATE + "{{ '<think></think>' if enable_thinking is false }}"
GROUPS = "128:2559:0,512,1024"


def call(room):
    return f"<tool_call>\n{json.dumps({'name': 'read_light', 'arguments': {'room': room}})}\n</tool_call>"


TURN_ON = {"name": "intent__HassTurnOn", "arguments": {"name": "Lamp", "domain": ["light"]}}
STOCK = {"rooms": ["hall", "porch"], "lamp": "light.hall", "language": "en"}
NO_THOUGHT = "<think></think>"  # the template writes it, and a script counts it as part of the reply
SCRIPT = {
    "Lamp on": f"{NO_THOUGHT}<tool_call>\n{json.dumps(TURN_ON)}\n</tool_call>",
    "switched": f"{NO_THOUGHT}Done.",
    "Take stock": NO_THOUGHT + json.dumps(STOCK),
    "Which lights?": f"{call('hall')}\n{call('porch')}",
    "porch is off": "Only the hall.",
    "Think first": "<think>\nHard.\n</think>\n\nEasy.",
}


def read_light(room: str) -> str:
    """Whether a light is on.

    Args:
        room: Where the light is
    """
    return f"{room} is {'on' if room == 'hall' else 'off'}"


def connect(server, key="key", kind=ollama.Client):
    return kind(f"http://127.0.0.1:{server.port}", headers={"Authorization": f"Bearer {key}"}, trust_env=False)


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    root = tmp_path_factory.mktemp("ollama")
    return {
        "eyes": vision_build(checkpoint, root / "eyes", "InternVL3"),
        "script": tiny.write_tokenizer(scripted_model(checkpoint, root / "script", SCRIPT, GROUPS), SWITCHED),
        "vectors": embedding_build(write_embedding_checkpoint(root / "small"), root / "vectors"),
    }


@pytest.fixture(scope="module")
def server(compiled, folders, drivers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama-server")
    with serving(compiled, folder, *folders.values(), env=drivers["card"].environment()) as started:
        started.chat(model="tiny")  # starts the driver, whose report is checked whichever tests run
        yield started


@pytest.fixture
def client(server):
    with connect(server) as connected:
        yield connected


@pytest.fixture
def library(card, load, compiled):
    return load(compiled)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request, client):
    """Calls a route, and gives the last part with all the parts' text, thinking, calls and logprobs."""

    def run(route, model, *arguments, **fields):
        answer = getattr(client, route)(model, *arguments, stream=request.param, **fields)
        parts = list(answer) if request.param else [answer]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        last = parts[-1]
        said = [part.message if route == "chat" else part for part in parts]
        key = "content" if route == "chat" else "response"
        if request.param:  # some clients drop what comes with `done`
            assert not (said[-1][key] or said[-1].thinking or said[-1].get("tool_calls"))
        text, thinking = "".join(x[key] for x in said), "".join(x.thinking or "" for x in said)
        last.logprobs = [item for part in parts for item in part.logprobs or ()]
        if route == "chat":
            calls = [item for x in said for item in x.tool_calls or ()]
            last.message = ollama.Message(role=said[0].role, content=text, thinking=thinking, tool_calls=calls)
        else:
            last.response, last.thinking = text, thinking
        return last

    return run


@contextmanager
def refused(words, status=400):
    with pytest.raises(ollama.ResponseError, match=words) as caught:
        yield
    assert caught.value.status_code == status
    assert isinstance(caught.value.error, str)


def assert_same(answer, expected):
    text = answer.message.content if isinstance(answer, ollama.ChatResponse) else answer.response
    counts = (expected.usage.prompt_tokens, expected.usage.completion_tokens)
    assert (text, answer.prompt_eval_count, answer.eval_count) == (expected.text, *counts)


def test_chat(ask, library):
    answer = ask("chat", "tiny:latest", user("Hello"), options=GREEDY, logprobs=True, top_logprobs=2)
    expected = library.chat(user("Hello"), temperature=0, max_tokens=6, logprobs=2)
    assert_same(answer, expected)
    assert (answer.message.role, answer.done_reason) == ("assistant", "length")
    assert [x.logprob for x in answer.logprobs] == pytest.approx([x.logprob for x in expected.logprobs], abs=0.05)
    assert {len(x.top_logprobs) for x in answer.logprobs} == {2}
    assert 0 < answer.prompt_eval_duration < answer.total_duration and answer.eval_duration > 0


def test_generate_uses_the_template_unless_raw(ask, library):
    chat = [{"role": "system", "content": "Be brief."}, *user("Hello")]
    answer = ask("generate", "tiny", "Hello", system="Be brief.", options=GREEDY)
    assert_same(answer, library.chat(chat, temperature=0, max_tokens=6))
    answer = ask("generate", "tiny", "Hello", raw=True, options=GREEDY)
    assert_same(answer, library.generate("Hello", temperature=0, max_tokens=6))


def test_options_reach_the_sampler(client, library):
    shared = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "seed": 7, "presence_penalty": 0.3}
    theirs = ollama.Options(**shared, num_predict=12, repeat_penalty=1.5, repeat_last_n=8, num_ctx=8192, num_gpu=1)
    expected = library.chat(user("Hello"), **shared, max_tokens=12, repetition_penalty=1.5, penalty_window=8)
    assert_same(client.chat("tiny", user("Hello"), options=theirs), expected)
    stopped = client.chat("script", user("porch is off"), options={"stop": [" hall"], "num_predict": -1})
    assert (stopped.message.content, stopped.done_reason) == ("Only the", "stop")


def test_format(ask):
    assert json.loads(ask("chat", "tiny", user("Light?"), format=ON_OFF).message.content)["state"] in ("on", "off")
    assert ask("generate", "tiny", "Light?", format="json", options=GREEDY).response.startswith("{")


def test_think(ask):
    message = ask("chat", "script", user("Think first"), think=True).message
    assert (message.thinking.strip(), message.content) == ("Hard.", "Easy.")
    answer = ask("generate", "script", "Think first", think="high")
    assert (answer.thinking.strip(), answer.response) == ("Hard.", "Easy.")
    switched_off = ask("generate", "script", "Think first", think=False, options=GREEDY)
    assert switched_off.prompt_eval_count > answer.prompt_eval_count  # by the template's empty thought


@pytest.mark.parametrize("named", [False, True])
def test_tool_loop(ask, named, card, load, folders):
    messages = user("Which lights?")
    answer = ask("chat", "script", messages, tools=[read_light])
    assert (answer.done_reason, answer.message.content) == ("stop", "")
    assert [x.function.arguments for x in answer.message.tool_calls] == [{"room": "hall"}, {"room": "porch"}]
    messages.append(answer.message)
    for wanted in answer.message.tool_calls:
        name = {"tool_name": wanted.function.name} if named else {}
        messages.append({"role": "tool", "content": read_light(**wanted.function.arguments)} | name)
    assert ask("chat", "script", messages, tools=[read_light]).message.content == "Only the hall."


def test_earlier_thinking_and_calls_reach_the_prompt(client, library):
    calls = [{"function": {"name": "read_light", "arguments": {"room": "hall"}}}]
    turn, result = {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": ""}
    answer = client.chat("tiny", [*user("Hi"), turn | {"thinking": "Let me look."}, result], options=GREEDY)
    ours = [*user("Hi"), turn | {"reasoning_content": "Let me look."}, result]
    assert_same(answer, library.chat(ours, temperature=0, max_tokens=6))


def test_pictures_as_frigate_sends_them(ask, client, card, load, folders):
    assert "vision" in client.show("eyes").capabilities
    options = {"temperature": 0.5, "repeat_penalty": 1.05, "presence_penalty": 0.3, "seed": 1, "num_predict": 4}
    messages = [{"role": "user", "content": "Who is it?", "images": FRAMES[:2]}]
    ours = {"temperature": 0.5, "repetition_penalty": 1.05, "presence_penalty": 0.3, "seed": 1, "max_tokens": 4}
    expected = load(folders["eyes"]).chat(messages, **ours)
    assert_same(ask("generate", "eyes", "Who is it?", images=FRAMES[:2], options=options, keep_alive=-1), expected)
    assert_same(ask("chat", "eyes", messages, options=options), expected)
    with refused("takes no images"):
        ask("chat", "tiny", messages)


def test_a_path_is_no_picture(server, tmp_path):
    (tmp_path / "door.jpg").write_bytes(FRAMES[0])
    response, text = server.fetch({"model": "eyes", "images": [str(tmp_path / "door.jpg")]}, "/api/generate")
    assert (response.status, "picture" in json.loads(text)["error"]) == (400, True)


def assist_tool(name, /, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


ASSIST_TOOLS = [
    assist_tool("homeassistant__GetLiveContext", domain={"description": "One kind of device, or a list"}),  # no type
    assist_tool("intent__HassTurnOn", name={"type": "string"}, domain={"type": "array", "items": {"type": "string"}}),
    assist_tool("llm__GetDateTime"),
]


def as_home_assistant(server, *turns, entities=1, **fields):
    """With its default settings, whose numbers are all floats. Gives the text and the calls."""

    async def converse():
        async with connect(server, kind=ollama.AsyncClient) as client:
            name = next(x["model"] for x in (await client.list())["models"] if x["model"].startswith("script"))
            house = ollama.Message(role="system", content="You run a house.\n" + "- names: Lamp\n" * entities)
            defaults = {"keep_alive": -1, "options": {"num_ctx": 8192.0}, "think": False, "stream": True}
            return [x.message async for x in await client.chat(name, [house, *turns], **defaults, **fields)]

    parts = asyncio.run(converse())
    return "".join(x.content for x in parts), [item for x in parts for item in x.tool_calls or ()]


def test_home_assistant_turns_a_lamp_on(server):
    _, (made,) = as_home_assistant(server, *user("Lamp on"), tools=ASSIST_TOOLS)
    assert made.function.model_dump() == TURN_ON
    called = ollama.Message(role="assistant", tool_calls=[made])
    result = ollama.Message(role="tool", content='{"data":{"outcome":"switched"},"error":false}')  # no id or name
    # It shortens a history by counting messages, so one may begin with a result that has lost its call.
    earlier = [result, ollama.Message(role="assistant", content="Done.")]
    assert as_home_assistant(server, *earlier, *user("Lamp on"), called, result, tools=ASSIST_TOOLS) == ("Done.", [])


def test_home_assistant_is_told_to_expose_fewer_entities(server):
    with refused("context holds 2559. Expose fewer devices"):
        as_home_assistant(server, *user("Lamp on"), entities=300, tools=ASSIST_TOOLS)
    with refused("Shorten the prompt"):
        as_home_assistant(server, *user("Lamp on"), entities=300)


def test_a_task_of_home_assistant(server):
    fields = {
        "rooms": {"type": "array", "items": {"type": "string", "enum": ["hall", "porch"]}, "uniqueItems": True},
        "lamp": {"type": "string", "format": "entity_id"},
        "language": {"type": "string", "format": "RFC 5646"},
        "rule": {"type": "string", "format": "jinja2"},
    }
    schema = {"type": "object", "properties": fields, "required": ["rooms", "lamp"], "additionalProperties": False}
    assert json.loads(as_home_assistant(server, *user("Take stock"), format=schema)[0]) == STOCK


def test_as_open_webui_asks(server):
    """It posts JSON itself, with fields that the Python client does not have. A stream is the default."""
    tools = [{"type": "function", "function": {"name": "read_light", "parameters": {"type": "object"}}}]
    body = {"model": "script:latest", "messages": user("Which lights?"), "tools": tools, "metadata": {"chat_id": "1"}}
    response, text = server.fetch(body, "/api/chat")
    parts = [json.loads(line) for line in text.splitlines()]
    calls = [item for part in parts for item in part["message"].get("tool_calls", ())]
    assert response.getheader("content-type").startswith("application/x-ndjson")
    assert [item["index"] for item in calls] == [0, 1]
    results = [{"role": "tool", "tool_call_id": x["id"], "content": "porch is off"} for x in calls]
    body["messages"] += [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
    answer = json.loads(server.fetch(body | {"stream": False, "num_predict": 2}, "/api/chat")[1])
    assert answer["eval_count"] == 2 and "Only the hall.".startswith(answer["message"]["content"])


def test_old_turns_are_dropped_unless_truncate_is_off(server):
    turns = [*user("When is the ferry?"), {"role": "assistant", "content": "At nine."}] * 40
    body = {"model": "tiny", "messages": [*turns, *user("Thanks")], "options": GREEDY, "stream": False}
    assert json.loads(server.fetch(body, "/api/chat")[1])["dropped_messages"] > 0
    assert server.fetch(body | {"truncate": False}, "/api/chat")[0].status == 400


def test_a_chat_is_kept_whole_while_it_is_quick_to_read(server, client, library):
    turn, messages = [*user("When is the ferry?"), {"role": "assistant", "content": "At nine."}], user("Thanks")
    while len(library.render(turn + messages)) <= 128:  # the most tokens that a chunk can follow
        messages = turn + messages
    length = len(library.render(messages))
    assert client.chat("tiny", messages).prompt_eval_count == length
    response = server.client.responses.create(model="tiny", input=messages, truncation="auto")
    assert response.usage.input_tokens == length
    longer = turn * 2 + messages
    assert client.chat("tiny", longer).prompt_eval_count <= 128
    assert server.chat(model="tiny", messages=longer).usage.prompt_tokens == len(library.render(longer)) > 144


def test_system_messages_stay_when_old_turns_go(client, library):
    first, later = ({"role": "system", "content": text} for text in ("Be brief.", "Speak French."))
    long = [*user("ferry " * library.max_context), {"role": "assistant", "content": "At nine."}]
    answer = client.chat("tiny", [first, *long, later, *long, *user("Thanks")], options=GREEDY)
    assert_same(answer, library.chat([first, later, *user("Thanks")], temperature=0, max_tokens=6))


def test_the_assistants_last_message_is_continued(server, ask, library):
    def begun(text):
        return [*user("porch is off"), {"role": "assistant", "content": text}]

    assert ask("chat", "script", begun("Only the")).message.content == " hall."
    assert ask("chat", "script", begun("")).message.content == "Only the hall."
    prompt = "<|im_start|>user\nporch is off<|im_end|>\n<|im_start|>assistant\nOnly "
    assert_same(
        ask("chat", "tiny", begun("Only "), options=GREEDY), library.generate(prompt, temperature=0, max_tokens=6)
    )
    with refused("cannot be continued"):
        ask("chat", "tiny", begun("{"), format="json")
    as_for_vllm = {"continue_final_message": True, "add_generation_prompt": False}
    reply = server.chat(model="script", messages=begun("Only the"), max_tokens=20, extra_body=as_for_vllm)
    assert reply.choices[0].message.content == " hall."


@pytest.mark.parametrize(
    ("model", "options"),
    [("script", {"num_predict": 0}), ("script", {"stop": [""]}), ("Script", {}), ("SCRIPT:Latest", {})],
)
def test_values_that_ollama_takes(client, model, options):
    assert client.chat(model, user("porch is off"), options=options).message.content == "Only the hall."


def test_no_dimensions_means_all(client):
    answer = client.embed("vectors", "red", dimensions=0)
    assert len(answer.embeddings[0]) == len(client.embed("vectors", "red").embeddings[0]) > 32
    assert 0 <= answer.load_duration < answer.total_duration


def test_durations_of_a_load_and_of_a_single_token(ask, client):
    client.generate("tiny", keep_alive=0)
    answer = ask("generate", "tiny", "Hello", options={"num_predict": 1})
    assert answer.eval_count == 1 and answer.eval_duration > 0
    assert 0 < answer.load_duration < answer.total_duration


def test_tags_have_capabilities(server):
    listed = {x["name"]: x["capabilities"] for x in json.loads(server.fetch(path="/api/tags")[1])["models"]}
    assert listed["script:latest"] == ["completion", "tools", "thinking"]
    assert listed["vectors:latest"] == ["embedding"] and "vision" in listed["eyes:latest"]


def test_embeddings(client, card, folders):
    texts, long = ["The ferry leaves at nine.", "Hello"], "ferry " * 3000
    with Embedder(folders["vectors"]) as embedder:
        expected, short = embedder.encode(texts), embedder.encode(texts, dimensions=32)
        cut = embedder.encode([long], truncate=True)
    name = folders["vectors"].name
    answer = client.embed(name, texts)
    np.testing.assert_allclose(answer.embeddings, expected, atol=0.01)
    assert answer.prompt_eval_count > 2 and answer.total_duration > 0
    np.testing.assert_allclose(client.embed(name, texts[1], dimensions=32).embeddings, short[1:], atol=0.01)
    np.testing.assert_allclose(client.embeddings(name, texts[0]).embedding, expected[0], atol=0.01)
    np.testing.assert_allclose(client.embed(name, long).embeddings, cut, atol=0.01)
    with refused("tokens"):
        client.embed(name, long, truncate=False)
    assert (client.embed(name).embeddings, client.embeddings(name).embedding) == ([], [])


def test_either_route_for_vectors_takes_either_name_for_the_text(server):
    def answer(route, **body):
        return json.loads(server.fetch({"model": "vectors"} | body, f"/api/{route}")[1])

    vector = answer("embeddings", input="red")["embedding"]
    assert vector and answer("embed", prompt="red")["embeddings"] == [vector]
    assert "/api/embed" in answer("embeddings", input=["red", "green"])["error"]


def test_tags_show_and_version(server, client, folders, library):
    listed = client.list().models
    assert [x.model for x in listed] == [f"{x}:latest" for x in ("tiny", *(x.name for x in folders.values()))]
    assert len({x.digest for x in listed}) == len(listed) and all(x.size > 0 and x.modified_at for x in listed)
    client.generate("tiny")
    shown = client.show("tiny")
    assert shown.capabilities == ["completion", "tools"]
    assert client.show("script").capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == library.max_context
    assert client.show(folders["vectors"].name).capabilities == ["embedding"]
    assert tuple(map(int, json.loads(server.fetch(path="/api/version")[1])["version"].split("."))) > (0, 9)


@pytest.mark.parametrize(("route", "no_time"), [("chat", 0), ("generate", "0s")])
def test_an_empty_request_loads_or_unloads(client, route, no_time):
    def loaded():
        return {x.model: x for x in client.ps().models}

    assert getattr(client, route)("script", keep_alive=no_time).done_reason == "unload"
    assert "tools" in client.show("script").capabilities
    assert "script:latest" not in loaded()
    assert [x.done_reason for x in getattr(client, route)("script", keep_alive="0.5s", stream=True)] == ["load"]
    assert loaded()["script:latest"].size_vram > 0 and loaded()["script:latest"].context_length == 2559


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"temperature": "hot"}}, "temperature"),
        ({"options": {"n": 2}}, "one choice"),
        ({"options": {"adapter": "folder"}}, "adapter"),
        ({"suffix": "end"}, "suffix"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [1, 2]}, "context"),
        ({"raw": True, "system": "Be brief."}, "raw"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ask, fields, words):
    with refused(words):
        ask("generate", "tiny", "Hello", **fields)


@pytest.mark.parametrize("route", ["chat", "generate", "embed", "embeddings", "show"])
def test_bad_bodies_and_names(server, client, route):
    wrong = {"messages": [3], "prompt": [], "input": [{"image": "AAAA"}]} if route != "show" else {"model": 3}
    for body in (b"[1]", b"{", {"model": "tiny"} | wrong):
        response, text = server.fetch(body, f"/api/{route}")
        assert (response.status, type(json.loads(text)["error"])) == (400, str)
    with refused("tiny", 404):
        getattr(client, route)("llama3")


def test_models_are_managed_on_the_board(client, tmp_path):
    (tmp_path / "blob").write_text("weights")
    for route, *arguments in [("pull", "a"), ("push", "a"), ("create", "a"), ("delete", "tiny"), ("copy", "tiny", "a")]:
        with refused("has: tiny, eyes, script, vectors.*axllm pull", 403):
            getattr(client, route)(*arguments)
    with refused("axllm pull", 403):
        client.create_blob(tmp_path / "blob")


def test_the_url_of_openais_api_is_corrected(server):
    response, text = server.fetch(path="/v1/api/tags")
    assert response.status == 404 and "without /v1" in text


def test_the_key(server):
    with connect(server, key="wrong") as stranger:
        for attempt in (stranger.list, stranger.ps, lambda: stranger.chat("tiny", user("Hello"))):
            with refused("key", 401):
                attempt()


def test_the_client_can_read_the_line_that_fills_a_silence():
    part = ollama.ChatResponse(**json.loads(OllamaWriter("tiny", chat=True).keep_alive))
    assert (part.message.content, part.done) == ("", False)
