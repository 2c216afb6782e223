"""Seeded requests that are malformed, oversized or costly, for a server of our own on the loopback interface."""

import http.client
import json
import os
import random
import re
import resource
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import COMMAND, recordings, tiny, tiny_qwen3_asr
from tests.support.embedding_models import write_embedding_checkpoint
from tests.support.hard_schemas import REFUSED, nest, random_schema

MEMORY_CAP = 2 << 30  # bytes of the server's data
TIME_CAP = 30  # seconds for any answer

_FIELDS = (
    *("model", "messages", "prompt", "input", "instructions", "system", "stream", "stream_options", "options", "think"),
    *("tools", "tool_choice", "format", "response_format", "text", "reasoning", "reasoning_effort", "images", "raw"),
    *("temperature", "top_p", "top_k", "seed", "stop", "n", "best_of", "beam_width", "logit_bias", "logprobs", "trim"),
    *("top_logprobs", "min_tokens", "thinking_budget", "adapter", "dimensions", "truncate", "encoding_format"),
    *("keep_alive", "context", "include", "chat_template_kwargs", "content", "role", "type", "name", "tool_calls"),
    *("thinking", "stop_sequences", "output_config", "input_schema", "input_examples", "source", "is_error"),
)
_FORM_FIELDS = ("file", "model", "language", "prompt", "keywords[]", "temperature", "response_format", "stream")
_AUDIO_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
_BOUNDARY = "fuzz-boundary"
_REPLY_LENGTHS = ("max_tokens", "max_output_tokens", "num_predict")
_SMALL = (
    *(None, True, False, 0, -1, 2, 64, 2**64, 10**400, 1.5, 1e308, float("nan"), float("inf")),
    *("", "x", "auto", "json", "tool", "\ud800", "\x00\r\n", "<|im_end|>", "data:image/png;base64,AAAA"),
    *([], {}, [[]], [None], [""], [{}], [-1], [10**9], {"": None}, {"type": []}, {"function": 1}),
)
_LARGE = (
    *("渡" * 300_000, " " * 1_000_000, "<|im_end|>" * 100_000, "9" * 100_000, [1] * 300_000, [{}] * 100_000),
    [{"role": "user", "content": "渡"}] * 30_000,
    [{"type": "text", "text": "a"}] * 30_000,
    {str(n): 1 for n in range(100_000)},
    nest(50, lambda x: [x], 1),
)


def _valid_bodies(schema, as_tool, model, embedder):
    """By route. The schema is that of the answer, or of a tool."""
    messages, function = [{"role": "user", "content": "Hi"}], {"name": "f", "parameters": schema}
    tools, named = [{"type": "function", "function": function}], {"name": "x", "schema": schema}
    if schema is None:
        chat = responses = ollama = anthropic = {}
    elif as_tool:
        chat, ollama = {"tools": tools, "tool_choice": "required"}, {"tools": tools}
        responses = {"tools": [{"type": "function"} | function], "tool_choice": "required"}
        anthropic = {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}
    else:
        chat, ollama = {"response_format": {"type": "json_schema", "json_schema": named}}, {"format": schema}
        responses = {"text": {"format": {"type": "json_schema"} | named}}
        anthropic = {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Hi"}]}
    blocks = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    writing = {
        "/v1/messages": {"messages": messages + blocks, "max_tokens": 16} | anthropic,
        "/v1/messages/count_tokens": {"messages": messages + blocks} | anthropic,
        "/v1/chat/completions": {"messages": messages, "max_tokens": 16} | chat,
        "/v1/completions": {"prompt": "Hi", "max_tokens": 16} | chat,
        "/v1/responses": {"input": messages, "max_output_tokens": 16} | responses,
        "/api/chat": {"messages": messages, "options": {"num_predict": 16}} | ollama,
        "/api/generate": {"prompt": "Hi", "options": {"num_predict": 16}} | ollama,
    }
    others = {
        "/v1/embeddings": {"model": embedder, "input": ["Hi"]},
        "/api/embed": {"model": embedder, "input": ["Hi"]},
        "/api/embeddings": {"model": embedder, "prompt": "Hi"},
        "/api/show": {"model": model},
    }
    return {route: body | {"model": model} for route, body in writing.items()} | (others if schema is None else {})


def _spoil(choose, value):
    """With one value replaced or added, at any depth."""
    if isinstance(value, dict) and value and choose.random() < 0.95:
        key = choose.choice([*value] if choose.random() < 0.6 else _FIELDS)
        if key in _REPLY_LENGTHS:  # a long reply rightly takes long
            return value | {key: choose.choice([None, 0, -7, 1.5, "x", []])}
        return value | {key: _spoil(choose, value.get(key))}
    if isinstance(value, list) and value and choose.random() < 0.7:
        at = choose.randrange(len(value))
        return [*value[:at], _spoil(choose, value[at]), *value[at + 1 :]]
    return choose.choice(_LARGE if choose.random() < 0.2 else _SMALL)


def _form(choose):
    """A multipart form with a short recording. A field, the recording or the form itself may be spoilt."""
    sound = bytearray(recordings.encode(recordings.samples("yes"), *choose.choice([("wav",), ("flac", "flac")])))
    fields = {"file": sound, "response_format": choose.choice(["json", "text", "verbose_json", "srt", "vtt"])}
    fault = choose.choice(["none", "field", "field", "header", "recording", "form"])
    if fault == "field":
        fields[choose.choice(_FORM_FIELDS)] = _spoil(choose, None)
    elif fault == "header":
        sound[choose.randrange(44)] = choose.randrange(256)
    elif fault == "recording":
        del sound[choose.randrange(len(sound)) :]
    data = b""
    for name, value in fields.items():
        file_name = '; filename="voice"' if value is sound else ""
        data += f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="{name}"{file_name}\r\n\r\n'.encode()
        data += (sound if value is sound else str(value).encode(errors="surrogatepass")) + b"\r\n"
    data += f"--{_BOUNDARY}--\r\n".encode()
    if fault == "form":
        at = choose.randrange(choose.choice([90, len(data)]))
        data = data[:at] + choose.choice([b"", b"\xff" + data[at:], data])
    return data


def request(seed, model, embedder):
    """A route and a body."""
    choose, schema = random.Random(seed), None
    if choose.random() < 0.1:
        return choose.choices(_AUDIO_ROUTES, [4, 1])[0], _form(choose)
    if choose.random() < 0.5:
        schema = choose.choice([*REFUSED.values()])[0] if choose.random() < 0.15 else random_schema(choose)
    route, body = choose.choice([*_valid_bodies(schema, choose.random() < 0.3, model, embedder).items()])
    if choose.random() < 0.3:
        body["stream"] = choose.random() < 0.7
    for _ in range(choose.choice([0, 0, 0, 1] if schema else [1, 1, 2])):
        body = _spoil(choose, body)
    data = json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
    if choose.random() < 0.05:
        data = data[: choose.randrange(len(data))] + choose.choice([b"", b"\xff", b"[" * 100_000, b"1" * 100_000])
    return route, data


@dataclass
class Findings:
    statuses: Counter = field(default_factory=Counter)  # by route and status
    faults: list = field(default_factory=list)  # each with its seed
    seconds: dict = field(default_factory=dict)  # by seed
    waits: dict = field(default_factory=lambda: {"health": [], "plain request": []})  # seconds, meanwhile
    peak_memory: int = 0  # bytes
    exit_status: int | None = None
    log: str = ""


def _write_speech_model(folder):
    """Every token ends its reply. With random weights it would never come to an end, which is a 500."""
    tiny_qwen3_asr.write_checkpoint(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(tiny.VOCAB))}))
    return folder


def fuzz(checkpoint, folder, seeds):
    """Start a server with the checkpoint, an embedding and a speech model, and send it the seeds' requests."""
    embedder, log = write_embedding_checkpoint(folder / "embedder"), folder / "log"
    models = [checkpoint, embedder, _write_speech_model(folder / "ears")]
    command = [*COMMAND, "serve", *models, "--port", "0", "--max-context", "2047", "--max-tokens", "16"]
    env = os.environ | {"AXLLM_API_KEY": "key", "AXLLM_CACHE_DIR": str(folder / "cache"), "OPENBLAS_NUM_THREADS": "1"}
    with log.open("w") as output, subprocess.Popen(command, stderr=output, env=env) as process:
        try:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)/", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            findings = _send_all(int(address[1]), seeds, checkpoint.name, embedder.name)
            status = Path(f"/proc/{process.pid}/status").read_text()
            findings.peak_memory = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10
            process.terminate()
            process.wait(TIME_CAP)
        finally:
            process.kill()
    findings.exit_status, findings.log = process.returncode, log.read_text()
    return findings


def _send_all(port, seeds, model, embedder):
    """Two clients send the seeds' requests, while a third asks for the server's health and for a plain token."""
    findings, done = Findings(), threading.Event()

    def exchange(route, data=None):
        connection, began = http.client.HTTPConnection("127.0.0.1", port, timeout=TIME_CAP), time.perf_counter()
        try:
            kind = f"multipart/form-data; boundary={_BOUNDARY}" if route in _AUDIO_ROUTES else "application/json"
            headers = {"Authorization": "Bearer key", "Content-Type": kind}
            connection.request("GET" if data is None else "POST", route, data, headers)
            response = connection.getresponse()
            return response.status, response.read(), time.perf_counter() - began
        finally:
            connection.close()

    def send(seed):
        route, data = request(seed, model, embedder)
        try:
            status, answer, findings.seconds[seed] = exchange(route, data)
        except (OSError, http.client.HTTPException) as error:
            if len(data) > 2 << 20 and isinstance(error, ConnectionError):
                return  # refused while it was still being sent
            status, answer = 599, repr(error).encode()
        findings.statuses[route, status] += 1
        if status >= 500 or b"server_error" in answer or b"The server failed" in answer:
            findings.faults.append((seed, route, status, answer[-200:]))

    plain = json.dumps({"model": model, "prompt": "Hi", "max_tokens": 1}).encode()
    exchange("/v1/completions", plain)  # it loads the model

    def watch():
        while not done.wait(0.05):
            for name, arguments in (("health", ["/health"]), ("plain request", ["/v1/completions", plain])):
                status, answer, seconds = exchange(*arguments)
                assert status == 200, answer
                findings.waits[name].append(seconds)

    with ThreadPoolExecutor(3) as pool:
        watcher = pool.submit(watch)
        try:
            list(pool.map(send, seeds))
        finally:
            done.set()
        watcher.result()
    return findings
