"""`axllm serve` as a process of its own, with the real openai client on a real socket."""

import json
import random
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ollama
import openai
import pytest

from axllm.base.pictures import open_picture
from tests.support import assert_close, log_softmax, tiny, user
from tests.support.call_templates import TEMPLATES
from tests.support.emulator.models import hollow_model
from tests.support.scenes import scene
from tests.support.servers import ON_OFF, serving
from tests.support.vision_builds import vision_build


@pytest.fixture(scope="module", params=["sim", "card"])
def server(request, checkpoint, compiled, drivers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    if request.param == "sim":
        flags, env = (
            [checkpoint, folder, "--max-context", "255", "--lora", f"a={tiny.write_adapter(folder / 'a', 1)}"],
            None,
        )
    else:
        flags, env = [compiled, folder], drivers["card"].environment()
    with serving(*flags, env=env) as started:
        yield started


def test_usage_is_the_same_streamed_or_not(server):
    server.chat(max_tokens=2)
    whole = server.chat(max_tokens=2)
    *chunks, last = server.chat(max_tokens=2, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, last.usage, last.choices) == ("assistant", whole.usage, [])
    assert (whole.usage.completion_tokens, whole.usage.prompt_tokens_details.cached_tokens) == (
        2,
        whole.usage.prompt_tokens - 1,
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": user("0123456789" * 9)}),
        ("/v1/completions", {"prompt": "0123456789" * 9}),
        ("/v1/responses", {"input": user("0123456789" * 9)}),
        ("/api/chat", {"messages": user("0123456789" * 9)}),
        ("/api/generate", {"prompt": "0123456789" * 9}),
    ],
)
def test_every_route_takes_a_cache_salt(server, path, body):
    def cached_for(salt):
        before = server.metric("cached_tokens_total")
        response, text = server.fetch(body | {"max_tokens": 1, "stream": False, "cache_salt": path + salt}, path)
        assert response.status == 200, text
        return server.metric("cached_tokens_total") - before

    assert cached_for("a") == cached_for("b") == 0
    assert cached_for("a") > 80


def test_what_openai_clients_send(server, sim):
    def messages(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "light", "arguments": arguments}}
        return [
            {"role": "developer", "content": "red"},
            *user([{"type": "text", "text": "Hello"}]),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
        ]

    given = {"stop": None, "store": False, "max_tokens": None, "max_completion_tokens": 3, "user": "me"}
    usage = server.chat(messages=messages('{"room":"客厅"}'), **given).usage
    ids = sim.render(messages({"room": "客厅"}))
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(ids), 3)
    assert '{"room": "客厅"}' in tiny.tokenizer().decode(ids)


def test_schemas_logprobs_and_completions(server, cold):
    wanted = {"type": "json_schema", "json_schema": {"name": "switch", "schema": ON_OFF}}
    sampling = {"temperature": 1, "seed": 0, "n": 2}
    reply = server.chat(response_format=wanted, max_tokens=60, logprobs=True, top_logprobs=2, **sampling)
    for choice in reply.choices:
        assert choice.message.content in ('{"state": "on"}', '{"state": "off"}')
        assert bytes(byte for item in choice.logprobs.content for byte in item.bytes).decode() == choice.message.content
        assert len(choice.logprobs.content[0].top_logprobs) == 2
    (choice,) = server.client.completions.create(model="tiny", prompt=[1, 2, 3], max_tokens=1, logprobs=1).choices
    assert_close(choice.logprobs.token_logprobs, [log_softmax(cold([1, 2, 3])).max()])
    chunks = server.client.completions.create(
        model="tiny", prompt="Hello", max_tokens=3, logit_bias={120: 100}, stream=True
    )
    assert [chunk.choices[0].text for chunk in chunks] == ["x", "x", "x", ""]


def test_completions_take_one_prompt_and_name_parts_of_characters(server):
    body = {"prompt": ["Hello"], "json_schema": {"const": "你"}, "logprobs": 0}
    logprobs = json.loads(server.fetch(body, "/v1/completions")[1])["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ['"', r"bytes:\xe4", r"bytes:\xbd", r"bytes:\xa0", '"']
    assert logprobs["text_offset"] == [0, 1, 2, 2, 2]
    assert "one prompt" in server.fetch({"prompt": ["a", "b"]}, "/v1/completions")[1]


def test_tool_calls_and_reasoning(tmp_path):
    template = TEMPLATES["qwen_json"] + "{{ '<think>' if enable_thinking }}"
    folder = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"), template)
    given = {
        "tools": [{"type": "function", "function": {"name": "light", "parameters": ON_OFF}}],
        "tool_choice": "required",
    }
    with serving(folder, tmp_path) as server:
        whole = server.chat(max_tokens=99, **given).choices[0]
        with server.client.chat.completions.stream(model="any", messages=user("Hello"), **given) as stream:
            streamed = stream.get_final_completion().choices[0]
        for choice in (whole, streamed):
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, call.function.name, call.type) == ("tool_calls", "light", "function")
            assert json.loads(call.function.arguments)["state"] in ("on", "off")
        for body in ({"enable_thinking": True}, {"chat_template_kwargs": {"enable_thinking": True}}):
            message = server.chat(extra_body=body, logit_bias={120: 100}).choices[0].message
            assert (message.reasoning_content, message.content) == ("xxxx", "")


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({"messages": user("x" * 300), "stream": True}, 400, "context_length_exceeded"),
        ({"messages": user("x"), "temperature": -1}, 400, None),
        ({"messages": "x"}, 400, None),
        ({"prompt": "x"}, 400, "unsupported_parameter"),
        ({"messages": user("\ud800")}, 400, None),
        ({"messages": user("x"), "adapter": "/some/folder"}, 400, "unknown_adapter"),
        ({"messages": user("x"), "functions": [{}]}, 400, "unsupported_parameter"),
        ({"messages": user("x"), "stop_token_ids": [5]}, 400, "unsupported_parameter"),
        ({"messages": user("x"), "response_format": {"type": "json_object", "schema": {"type": "?"}}}, 400, None),
        ({"messages": user("x"), "json_schema": {"type": "nonsense"}}, 400, None),
        (b"[1]", 400, None),
        (b"\xff{", 400, "invalid_json"),
        (b"[" * 10_000 + b"]" * 10_000, 400, "invalid_json"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_have_openais_shape(server, body, status, code):
    response, text = server.fetch(body)
    error = json.loads(text)["error"]
    assert (response.status, error["code"], error["type"]) == (status, code, "invalid_request_error")


def test_keys_routes_and_no_cors(server):
    statuses = [
        server.fetch(path=path, key="wrong")[0].status for path in ("/health", "/v1/models", "/metrics", "/nowhere")
    ]
    assert statuses == [200, 401, 401, 404]
    assert server.fetch({"messages": user("x")}, key="wrong")[0].status == 401
    assert not server.fetch(path="/health")[0].getheader("Access-Control-Allow-Origin")
    name, *adapters = [model.id for model in server.client.models.list()]
    assert name == "tiny"
    for adapter in adapters:
        first = [server.chat(model=x, logprobs=True).choices[0].logprobs.content[0].logprob for x in (name, adapter)]
        assert first[0] != pytest.approx(first[1], abs=0.02)
        assert server.chat(model=adapter).model == adapter


def test_a_name_must_be_right_where_there_is_a_choice(server):
    if len(server.client.models.list().data) == 1:
        assert server.chat(model="gpt-4o").model == "tiny"
        return
    with pytest.raises(openai.NotFoundError, match="only tiny, a"):
        server.chat(model="b")
    assert [server.chat(model=name).model for name in ("A:latest", "Tiny")] == ["a", "tiny"]
    with pytest.raises(openai.BadRequestError, match="Adapters do not apply"):
        server.client.embeddings.create(model="a", input="red")


def test_the_stream_helper_adds_up_several_choices(server):
    given = {"model": "tiny", "messages": user("Hello"), "n": 3, "max_tokens": 4, "logprobs": True, "temperature": 1}
    with server.client.chat.completions.stream(**given, logit_bias={120: 100}) as stream:
        parts = [choice for event in stream if event.type == "chunk" for choice in event.chunk.choices]
        choices = stream.current_completion_snapshot.choices
    assert [(x.index, x.message.content, len(x.logprobs.content)) for x in choices] == [
        (i, "xxxx", 4) for i in range(3)
    ]
    for index in range(3):
        first = next(part for part in parts if part.index == index)
        assert (first.delta.role, first.delta.content, first.logprobs) == ("assistant", "", None)


def test_a_loop_ends_with_a_reason_that_clients_know(server):
    looping = {"logit_bias": {120: 100}, "runaway_guard": True}
    whole = server.chat(max_tokens=None, extra_body=looping)
    *_, last = server.client.completions.create(model="tiny", prompt="a", stream=True, extra_body=looping)
    for choice in (whole.choices[0], last.choices[0]):
        assert (choice.finish_reason, choice.stop_reason) == ("length", "runaway")
    answer = json.loads(server.fetch({"prompt": "a", "stream": False} | looping, "/api/generate")[1])
    assert (answer["done_reason"], answer["stop_reason"]) == ("length", "runaway")


def test_a_timeout_ends_with_a_reason_that_clients_know(server):
    slow = {"ignore_eos": True, "timeout": 0.001}
    whole = server.chat(max_tokens=None, extra_body=slow)
    *_, last = server.chat(max_tokens=None, stream=True, extra_body=slow)
    for choice in (whole.choices[0], last.choices[0]):
        assert (choice.finish_reason, choice.stop_reason) == ("length", "timeout")


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("/v1/chat/completions", {"maxTokens": 1}, "max_tokens"),
        ("/v1/chat/completions", {"max_token": 1}, "max_tokens"),
        ("/v1/chat/completions", {"prompt": "In French."}, "prompt"),
        ("/v1/chat/completions", {"guided_whitespace_pattern": " *"}, "guided_whitespace_pattern"),
        ("/api/chat", {"options": {"Temperature": 0}}, "temperature"),
        ("/v1/completions", {"prompt": "Hello"}, "messages"),
        ("/v1/embeddings", {"messages": None, "input": "red", "adapter": "a"}, "adapter"),
        ("/api/embed", {"messages": None, "input": "red", "images": ["AAAA"]}, "images"),
    ],
)
def test_a_field_that_would_change_the_answer_is_not_ignored(server, path, fields, named):
    response, text = server.fetch({"messages": user("Hello"), "n_predict": 1} | fields, path)
    assert (response.status, f"'{named}'" in text) == (400, True)


def test_a_system_field_counts_beside_the_chats_own(server, sim):
    brief, french = ({"role": "system", "content": text} for text in ("Be brief.", "Speak French."))
    expected = len(sim.render([brief, french, *user("Hello")]))
    for messages in ([french, *user("Hello")], [brief, french, *user("Hello")]):
        reply = server.chat(messages=messages, extra_body={"system": "Be brief.", "chat_id": "the client's own"})
        assert reply.usage.prompt_tokens == expected


def assert_own_fault(server, folder, body, path="/v1/chat/completions"):
    response, text = server.fetch({"messages": user("Hello")} | body, path)
    assert response.status in (500, 503) and folder.name not in text, text


def test_a_damaged_model_is_the_servers_fault_and_only_the_log_has_its_path(checkpoint, tmp_path):
    broken = shutil.copytree(checkpoint, tmp_path / "my models" / "broken")
    (broken / "tokenizer.json").write_text("{")
    with serving(checkpoint, tmp_path, broken, "--log-file", tmp_path / "log") as server:
        for path in ("/v1/chat/completions", "/api/chat", "/api/show"):
            assert_own_fault(server, tmp_path, {"model": "broken"}, path)
        with ollama.Client(
            f"http://127.0.0.1:{server.port}", headers={"Authorization": "Bearer key"}, trust_env=False
        ) as client:
            assert len(client.list().models) == 2
    lines = [line for line in (tmp_path / "log").read_text().splitlines() if "/api/show" in line]
    assert str(broken / "tokenizer.json") in lines[0]


def test_a_lost_adapter_is_the_servers_fault(checkpoint, tmp_path):
    adapter = tiny.write_adapter(tmp_path / "polite", 1)
    with serving(checkpoint, tmp_path, "--lora", f"polite={adapter}") as server:
        (adapter / "adapter_model.safetensors").write_text("cut")
        assert_own_fault(server, tmp_path, {"model": "polite"})
        shutil.rmtree(adapter)
        assert_own_fault(server, tmp_path, {"model": "polite"})


def test_a_lost_image_encoder_is_the_servers_fault(checkpoint, drivers, tmp_path):
    folder = vision_build(checkpoint, tmp_path / "eyes", "InternVL3")
    (folder / "encoder.axmodel").unlink()
    picture = {"type": "image_url", "image_url": {"url": open_picture(scene()).data_url()}}
    with serving(folder, tmp_path, env=drivers["card"].environment()) as server:
        assert_own_fault(server, tmp_path, {"messages": user([picture])})


@pytest.mark.parametrize("framing", [b"Content-Length: 100000000", b"Transfer-Encoding: chunked"])
def test_a_huge_body_is_refused_before_it_has_arrived(server, framing):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key\r\n" + framing + b"\r\n\r\n"
        )
        with suppress(OSError):
            connection.sendall((b"100000\r\n" + b" " * 0x100000 + b"\r\n") * 3)
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_sixteen_clients_of_which_a_third_leave(server, cold):
    def ask(seed):
        body = {"prompt": tiny.prompt(20 + 7 * seed, seed), "max_tokens": 12, "logprobs": 0, "logit_bias": {120: 100}}
        if seed % 3:
            return body["prompt"], json.loads(server.fetch(body, "/v1/completions")[1])["choices"][0]["logprobs"]
        connection = server.send(body | {"stream": bool(seed % 2), "max_tokens": 100}, "/v1/completions")
        time.sleep(random.Random(seed).random() / 5)
        connection.close()
        assert server.fetch(path="/health")[0].status == 200

    with ThreadPoolExecutor(16) as pool:
        for ids, logprobs in filter(None, pool.map(ask, range(16))):
            assert_close(logprobs["token_logprobs"], [log_softmax(cold(ids + [120] * n))[120] for n in range(12)])
    server.wait_for(0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_device_error_fails_that_request_only(drivers, compiled, tmp_path, stream):
    with serving(compiled, tmp_path, env=drivers["card"].environment(axclrtEngineExecute=37)) as server:
        with pytest.raises(openai.APIError, match="Running layer"):
            list(server.chat(stream=stream, max_tokens=20, logit_bias={120: 100}))
        assert server.chat(logit_bias={120: 100}).choices[0].message.content == "xxxx"


def test_a_device_error_ends_a_streamed_response(drivers, compiled, tmp_path):
    with serving(compiled, tmp_path, env=drivers["card"].environment(axclrtEngineExecute=37)) as server:
        events = server.client.responses.create(
            model="any", input="Hello", stream=True, extra_body={"logit_bias": {120: 100}}
        )
        with pytest.raises(openai.APIError, match="Running layer"):
            list(events)


def test_leaving_clients_a_full_queue_keep_alives_and_sigterm(drivers, checkpoint, tmp_path):
    """On a paced card, where the long prompt takes half a minute and the long reply two."""
    model = hollow_model(tmp_path / "slow", checkpoint, groups="16:2559:0,2048", hidden=64, vocab=448, times="newer")
    in_prefill, in_decode = {"messages": user("a" * 2000)}, {"messages": user("b"), "logit_bias": {120: 100}}
    flags = ["--parallel", "1", "--max-queue", "1", "--no-speculate"]
    with serving(model, tmp_path, *flags, env=drivers["card"].environment(paced=1)) as server:
        for stream in (False, True):
            for body in (in_prefill, in_decode):
                running = server.send(body | {"stream": stream})
                server.wait_for(1)
                queued = server.send(in_decode | {"stream": stream})
                server.wait_for(2)
                refused = server.fetch(in_decode)[0]
                assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
                queued.close()
                server.wait_for(1)
                if stream:
                    assert (
                        running.getresponse().readline().startswith(b": keep-alive" if body is in_prefill else b"data:")
                    )
                running.close()
                server.wait_for(0)
        assert server.metric('requests_total{finish_reason="cancelled"}') == 8
        assert server.metric("prefill_passes_total") < 125  # fewer than one of the long prompts would take
        assert server.metric("decode_passes_total") < 2500  # or one of the long replies
        running, queued = server.send(in_decode), server.send(in_decode)
        server.wait_for(2)
        server.process.send_signal(signal.SIGTERM)
        for connection in (running, queued):
            assert connection.getresponse().status == 503
            connection.close()
        server.process.wait(30)


def test_a_short_request_overtakes_a_long_one_and_the_limit_counts_beyond_parallel(drivers, checkpoint, tmp_path):
    model = hollow_model(tmp_path / "slow", checkpoint, groups="16:2559:0,2048", hidden=64, vocab=448, times="newer")
    endless = {"messages": user("b"), "logit_bias": {120: 100}, "stream": True}
    flags = ["--parallel", "2", "--max-queue", "1", "--no-speculate"]
    with serving(model, tmp_path, *flags, env=drivers["card"].environment(paced=1)) as server:
        connections = [server.send(endless)]
        responses = [connections[0].getresponse()]
        assert server.chat(logit_bias={121: 100}).choices[0].message.content == "yyyy"
        assert server.metric("requests_in_flight") == 1

        connections += [server.send(endless), server.send(endless)]
        responses += [connection.getresponse() for connection in connections[1:]]
        assert [response.status for response in responses] == [200] * 3
        assert server.fetch(endless)[0].status == 429
        for each in (*responses, *connections):
            each.close()
        server.wait_for(0)
        assert server.metric('requests_total{finish_reason="cancelled"}') == 3
        assert server.metric("queue_seconds_total") > 0
