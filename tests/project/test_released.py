"""Programs that follow the docs of a released version keep working.

This file uses only what those docs show. Add to it, but change no expectation.
tests/data/released was written by version 0.1.0 (commit 89b9b51), and must never be made again.
"""

import asyncio
import json
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import openai
import pytest
from click.testing import CliRunner

import axllm as package
from axllm import LLM, AxllmError, ContextOverflowError, InputError
from axllm.cli.commands import cli
from tests.support import COMMAND, axllm, tiny, user

DATA = Path(__file__).parents[1] / "data"
FLAGS = json.loads((DATA / "released/flags.json").read_text())
X = {"logit_bias": {ord("x"): 100}, "max_tokens": 3}  # the reply is then "xxx"
X_FLAGS = ["--logit-bias", '{"120": 100}', "--max-tokens", "2"]
TOOLS = [{"type": "function", "function": {"name": "light", "parameters": {"const": {"on": True}}}}]
FIELDS = {
    "Choice": "index text reasoning tool_calls token_ids finish_reason logprobs cumulative_logprob message",
    "Reply": "text reasoning tool_calls token_ids finish_reason logprobs message choices usage stats dropped_messages",
    "Chunk": "index text reasoning tool_calls finish_reason logprobs usage stats",
    "Logprob": "token_id token logprob bytes top",
    "Usage": "prompt_tokens cached_tokens completion_tokens",
    "Stats": "time_to_first_token time_per_output_token total_time device_time host_time prefill_tokens_per_second "
    "decode_tokens_per_second tokens_per_second tokens_per_pass prefill_passes decode_passes drafted_tokens "
    "accepted_tokens cached_in_context cached_in_memory cached_on_disk finish_reason",
}


@pytest.fixture
def llm(checkpoint):
    with LLM(checkpoint) as llm:
        yield llm


def test_the_public_names():
    errors = ["CacheError", "ContextOverflowError", "DeviceError", "InputError", "ModelError"]
    assert {*FIELDS, *errors, "LLM", "AxllmError", "Conversation", "Stream", "ToolCall"} <= set(package.__all__)
    assert all(issubclass(getattr(package, name), AxllmError) for name in errors)
    assert issubclass(ContextOverflowError, InputError)


def test_every_setting(checkpoint, tmp_path):
    loaded = []
    settings = {
        "backend": "sim",
        "tokenizer": checkpoint,
        "max_context": 200,
        "cache_dir": tmp_path / "caches",
        "cache_memory": 16,
        "date": "2025-01-31",
        "weights": "f32",
        "groups": "16:255:0,64",
        "adapters": {"polite": tiny.write_adapter(tmp_path / "polite", 1)},
        "trust_remote_code": False,
        "skip_check": True,
        "progress": lambda done, total: loaded.append(done == total),
        **dict.fromkeys(["build", "devices", "device_memory"]),
    }
    with LLM(str(checkpoint), **settings) as llm:
        assert (llm.name, llm.backend, llm.max_context, loaded[-1]) == ("tiny", "sim", 200, True)
        assert not np.allclose(llm.logits("Hello", adapter="polite"), llm.logits("Hello", adapter=False), atol=0.1)
        with pytest.raises(ContextOverflowError):
            llm.generate([1] * 201)
    llm.close()
    with pytest.raises(AxllmError, match="closed"):
        llm.generate("Hello")


def test_every_option_and_every_field_of_a_result(llm):
    read = []
    options = X | {"min_tokens": 1, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "seed": 1}
    options |= {"frequency_penalty": 0.1, "presence_penalty": 0.1, "repetition_penalty": 1.1, "penalty_window": 8}
    options |= {"stop": ["never"], "ignore_eos": True, "runaway_guard": True, "logprobs": 2, "n": 2, "best_of": 3}
    options |= {"enable_thinking": False, "speculate": False, "adapter": False, "trim": True}
    options |= {"progress": lambda done, total: read.append((done, total)), "cancel": threading.Event()}
    stream = llm.chat(user("Hello"), stream=True, **options)
    last = list(stream)[-1]
    reply, length = stream.reply, len(llm.render(user("Hello")))
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("xxx", "length")] * 2
    assert (reply.message, reply.token_ids) == ({"role": "assistant", "content": "xxx"}, [120] * 3)
    assert (read[-1], last.usage.prompt_tokens, len(reply.logprobs[0].top)) == ((length, length), length, 2)
    results = [reply.choices[0], reply, last, reply.logprobs[0], reply.usage, reply.stats]
    for result, (name, fields) in zip(results, FIELDS.items(), strict=True):
        assert isinstance(result, getattr(package, name))
        assert [field for field in fields.split() if not hasattr(result, field)] == []


def test_beams_schemas_and_tools(llm):
    best, second = llm.chat(user("Hello"), beam_width=3, n=2, length_penalty=1.0, max_tokens=4).choices
    assert best.cumulative_logprob >= second.cumulative_logprob
    assert llm.chat(user("Hello"), json_schema={"const": [1]}).text == "[1]"
    reply = llm.chat(user("Hello"), tools=TOOLS, tool_choice="light", max_tokens=80)
    call = reply.tool_calls[0]
    assert (call.name, call.arguments, bool(call.id)) == ("light", {"on": True}, True)


def test_text_ids_and_embeddings_are_the_same_prompt(llm):
    ids = tiny.tokenizer().encode("the old ferry").ids
    logits = llm.logits("the old ferry")
    assert (logits.shape, logits.dtype, llm.embed(ids).shape) == ((tiny.VOCAB,), np.float32, (len(ids), 64))
    for prompt in ("the old ferry", ids, llm.embed("the old ferry")):
        llm.reset()
        assert llm.generate(prompt, max_tokens=1).token_ids == [logits[: tiny.TOKENS].argmax()]


def test_a_text_far_beyond_the_context_can_be_counted_and_trimmed(checkpoint):
    text = "".join(f"the old ferry {number} 渡\n" for number in range(2000))
    ids = tiny.tokenizer().encode(text).ids
    with LLM(checkpoint, groups="64:255:0,64,128,192") as llm:
        assert len(llm.render(user(text))) == len(ids) + len(llm.render(user("x"))) - 1
        assert len(llm.render(user("x") * 300)) > 300
        assert llm.generate(text, trim=True, **X).usage.prompt_tokens == 252
        assert llm.generate(ids[-252:], **X).usage.cached_tokens >= 251


def test_streams_threads_and_asyncio(llm):
    async def read():
        return "".join([chunk.text async for chunk in llm.chat(user("Hello"), stream=True, **X)])

    assert asyncio.run(read()) == llm.generate("Hello", stream=True, **X).result().text == "xxx"
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda text: llm.generate(text, **X).text, "abcdef")) == {"xxx"}
    stream = llm.generate("Hello", stream=True, **X | {"max_tokens": 500})
    assert next(stream).text == "x"
    stream.cancel()
    assert (list(stream)[-1].finish_reason, stream.reply.text) == ("cancelled", "x")


def test_a_conversation_on_a_stored_opening(llm):
    system = "the old ferry crosses the river at nine"
    assert llm.precompute(system, None, messages=None, metadata={"site": "pier"}).is_file()
    llm.reset()
    talk = llm.conversation(system=system, **X)
    first = talk.send("Hello")
    assert first.stats.cached_on_disk == first.usage.cached_tokens > 20
    assert talk.send("again", stream=True).result().stats.cached_in_context > first.usage.prompt_tokens
    assert [message["content"] for message in talk.undo()] == ["again", "xxx"]
    talk.reset()
    assert talk.messages == [{"role": "system", "content": system}]


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_still_there(command):
    offered = re.findall(r"--?[a-z][a-z-]*", CliRunner().invoke(cli, [*command.split(), "--help"]).output)
    assert set(FLAGS[command].split()) <= set(offered)


def test_generate(checkpoint):
    assert axllm("generate", checkpoint, "-", "--raw", *X_FLAGS, stdin="Hello").stdout == "xx\n"
    reply = json.loads(axllm("generate", checkpoint, "Hello", "--json", "--system", "red", *X_FLAGS).stdout)
    assert (reply["text"], reply["usage"]["completion_tokens"]) == ("xx", 2)
    assert set(FIELDS["Stats"].split()) <= reply["stats"].keys()


def test_a_prompt_cache_is_listed_verified_and_used(tmp_path):
    folder = shutil.copytree(DATA / "cache-v1", tmp_path / "v1")
    (entry,) = json.loads(axllm("cache", "list", "--json", "--cache-dir", folder).stdout)
    axllm("cache", "verify", "--cache-dir", folder)
    with LLM(folder / "model", cache_dir=folder) as llm:
        reply = llm.conversation(entry["system"], **X).send("Hello")
    assert reply.stats.cached_on_disk == entry["tokens"]


def test_a_saved_chat_goes_on(checkpoint):
    shutil.copy(DATA / "released/chat.json", "old.json")
    axllm("chat", checkpoint, *X_FLAGS, stdin="/load old.json\nagain\n/save new.json\n")
    old, new = (json.loads(Path(name).read_bytes()) for name in ("old.json", "new.json"))
    assert new["messages"] == [*old["messages"], *user("again"), {"role": "assistant", "content": "xx"}]


def test_a_batch_output_that_was_cut_is_resumed():
    whole = (DATA / "released/batch-out.jsonl").read_bytes().splitlines(keepends=True)
    Path("out.jsonl").write_bytes(b"".join(whole)[:-30])
    flags = ["-o", "out.jsonl", "--resume-anyway", *X_FLAGS]  # the output has no record beside it
    axllm("batch", DATA / "cache-v1/model", DATA / "released/batch-in.jsonl", *flags)
    *kept, last = Path("out.jsonl").read_bytes().splitlines(keepends=True)
    assert kept == whole[:-1]
    row, expected = json.loads(last), json.loads(whole[-1])
    assert expected.pop("usage").keys() <= row["usage"].keys()
    assert {key: row[key] for key in expected} == expected


def test_the_servers_routes(checkpoint):
    server = subprocess.Popen([*COMMAND, "serve", checkpoint, "--port", "0"], stderr=subprocess.PIPE, text=True)
    try:
        url = server.stderr.readline().split()[-1]
        with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
            reply = client.chat.completions.create(model="any", messages=user("Hello"), **X)
            assert (reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens) == ("xxx", 0)
            chunks = client.completions.create(model="any", prompt=[1, 2], stream=True, **X)
            assert "".join(chunk.choices[0].text for chunk in chunks) == "xxx"
            with pytest.raises(openai.BadRequestError) as refusal:
                client.completions.create(model="any", prompt=[1] * 3000)
            assert refusal.value.code == "context_length_exceeded"
        with urlopen(url.removesuffix("/v1") + "/health") as response:
            assert response.status == 200
        with urlopen(url.removesuffix("/v1") + "/metrics") as response:
            assert re.search(r"^axllm_completion_tokens_total 6", response.read().decode(), re.M)
    finally:
        server.terminate()
        server.communicate(timeout=60)
    assert server.returncode == 0
