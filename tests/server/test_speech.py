"""`axllm serve` with whisper-tiny beside a chat model, through OpenAI's client, Wyoming's, and the page."""

import asyncio
import json
import socket
import subprocess
import time

import numpy as np
import openai
import pytest
from openai.types.audio import TranscriptionVerbose
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.error import Error
from wyoming.info import Describe, Info

from tests.support import COMMAND, recordings, tiny_qwen3_asr
from tests.support.browser import Page, start_chromium
from tests.support.servers import serving

LIGHT = recordings.TEXTS["light"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("speech")


@pytest.fixture(scope="module")
def server(whisper_tiny, checkpoint, folder):
    (folder / "ears").symlink_to(whisper_tiny)
    flags = ["--wyoming", "0", "--log-json", "--log-file", folder / "log"]
    with serving(folder / "ears", folder, checkpoint, *flags) as started:
        yield started


def transcribe(server, **given):
    given = {"model": "whisper-1", "file": recordings.path().read_bytes()} | given
    return server.client.audio.transcriptions.create(**given)


def logged(folder, **wanted):
    """The last request's line that has these fields. It is written a moment after the request has ended."""
    for _ in range(600):
        lines = map(json.loads, (folder / "log").read_text().splitlines())
        if found := [line for line in lines if line["message"] == "Request" and wanted.items() <= line.items()]:
            return found[-1]
        time.sleep(0.05)
    raise AssertionError(f"no request was logged with {wanted}")


def test_a_transcription_is_logged_and_counted_without_its_text(server, folder):
    before = server.metric("audio_seconds_total")
    assert transcribe(server, file=("voice.webm", recordings.webm()), prompt="kitchen").text == LIGHT
    seconds = pytest.approx(len(recordings.samples()) / 16000, abs=0.1)
    assert server.metric("audio_seconds_total") - before == seconds
    server.wait_for(0)
    line = logged(folder, method="POST", status=200)
    assert (line["model"], line["status"], line["audio_seconds"]) == ("ears", 200, seconds)
    assert "kitchen" not in (folder / "log").read_text()


def test_the_other_formats(server):
    assert transcribe(server, response_format="text", language="en", model="EARS") == LIGHT + "\n"
    number, times, text = transcribe(server, response_format="srt").strip().splitlines()
    assert (number, times[:9], text) == ("1", "00:00:00,", LIGHT)
    assert transcribe(server, response_format="vtt").startswith("WEBVTT\n\n00:00:00.")
    heard = transcribe(server, response_format="verbose_json", timestamp_granularities=["segment"], temperature=0)
    heard = TranscriptionVerbose.model_validate(heard.to_dict())  # the client itself does not check
    assert (heard.language, heard.text, heard.segments[0].text.strip()) == ("english", LIGHT, LIGHT)


def test_a_translation(server):
    create = server.client.audio.translations.create
    heard = create(model="whisper", file=recordings.wav(), response_format="verbose_json")
    assert heard.task == "translate" and "kitchen" in heard.text


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"stream": True}, "stream"),
        ({"timestamp_granularities": ["word", "segment"]}, "Only segments"),
        ({"include": ["logprobs"]}, "include"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"extra_body": {"responseFormat": "srt"}}, "Did you mean"),
        ({"temperature": 7}, "temperature"),
        ({"language": "xx"}, "no language"),
        ({"prompt": "word " * 4000}, "16KB"),
        ({"file": b"A shopping list."}, "not audio"),
        ({"file": b""}, "empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, given, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(server, **given)


def test_each_model_does_only_its_own_job(server, checkpoint):
    assert {x.id: x.type for x in server.client.models.list()} == {"ears": "speech", checkpoint.name: "chat"}
    assert [x["name"] for x in json.loads(server.fetch(path="/api/tags")[1])["models"]] == [f"{checkpoint.name}:latest"]
    assert json.loads(server.fetch({"model": "ears"}, "/api/show")[1])["capabilities"] == ["transcription"]
    assert server.chat().model == checkpoint.name
    with pytest.raises(openai.BadRequestError, match="is a speech model"):
        server.chat(model="ears")
    with pytest.raises(openai.BadRequestError, match="is a speech model"):
        server.client.embeddings.create(model="ears", input="Hello")
    with pytest.raises(openai.BadRequestError, match="not a speech model"):
        transcribe(server, model=checkpoint.name)
    with pytest.raises(openai.NotFoundError):
        transcribe(server, model="whisper-large-v3")


def test_a_speech_model_is_loaded_and_unloaded(server):
    for keep_alive, is_loaded in ((0, False), (300, True)):
        server.fetch({"model": "ears", "keep_alive": keep_alive}, "/api/generate")
        assert ("ears:latest" in server.fetch(path="/api/ps")[1]) == is_loaded


def post(server, size, body=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), 60)
    head = "POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key\r\n"
    head += f"Content-Type: multipart/form-data; boundary=boundary\r\nContent-Length: {size}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_an_upload_needs_the_key_a_form_and_a_size_within_the_limit(server):
    assert server.fetch({"file": "a"}, "/v1/audio/transcriptions", key="wrong")[0].status == 401
    assert "multipart form" in server.fetch({"file": "a"}, "/v1/audio/transcriptions")[1]
    with post(server, 33 << 20) as connection:  # and none of it is sent
        assert connection.recv(12) == b"HTTP/1.1 413"


def events(pcm, rate=16000, width=2, channels=1, **asked):
    size = 4096 * width * channels
    chunks = [AudioChunk(rate, width, channels, pcm[at : at + size]) for at in range(0, len(pcm), size)]
    return [Transcribe(**asked), AudioStart(rate, width, channels), *chunks, AudioStop()]


async def send(client, messages):
    for message in messages:
        await client.write_event(message.event())


def converse(server, *requests):
    """Over one connection. Gives the answer to each."""

    async def run():
        answers = []
        async with AsyncTcpClient("127.0.0.1", server.wyoming_port) as client:
            for request in requests:
                await send(client, request)
                answers.append(await asyncio.wait_for(client.read_event(), 60))
        return answers

    return asyncio.run(run())


def pcm(rate=16000, width=2, channels=1, name="light"):
    whole = (recordings.samples(name, rate).clip(-0.99, 0.99) * 2**31).astype("<i4").repeat(channels)
    high_bytes = whole.view(np.uint8).reshape(-1, 4)[:, 4 - width :]
    return (high_bytes ^ 128 if width == 1 else high_bytes).tobytes()


def test_wyoming_describes_the_model_and_takes_any_pcm(server):
    formats = [(16000, 2, 1), (22050, 1, 2), (44100, 3, 6), (48000, 4, 1)]
    requests = [events(pcm(*each), *each, language="en-US") for each in formats]
    info, *heard, nothing = converse(server, [Describe()], *requests, events(b""))
    (model,) = Info.from_event(info).asr[0].models
    assert model.name == "ears" and {"en", "de"} < set(model.languages)
    assert [Transcript.from_event(event).text for event in heard] == [LIGHT] * len(formats)
    assert Transcript.from_event(nothing).text == ""


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (events(bytes(64), language="xx"), "no language"),
        (events(bytes(64), name="other"), "has only"),
        ([AudioChunk(16000, 5, 1, bytes(5))], "width"),
        ([AudioChunk(16000, 2, 1, bytes(2)), AudioChunk(8000, 2, 1, bytes(2))], "changed"),
        ([AudioChunk(16000, 2, 1, bytes(1 << 20))] * 24, "16 MiB"),
    ],
)
def test_wyoming_names_what_it_refuses(server, messages, cause):
    assert cause in Error.from_event(*converse(server, messages)).text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"type": "audio-chunk", "payload_length": 2000000}', b"limit of 1 MiB"),
        (b"GET / HTTP/1.1", b"not an event"),
        (b"[]", b"not an event"),
    ],
)
def test_wyoming_ends_a_connection_that_it_cannot_read(server, line, cause):
    with socket.create_connection(("127.0.0.1", server.wyoming_port), 60) as connection:
        connection.sendall(line + b"\n")
        assert cause in connection.makefile("rb").read()


def test_wyoming_has_only_so_many_connections(server):
    held = []
    for _ in range(32):
        held.append(socket.create_connection(("127.0.0.1", server.wyoming_port), 60))
        held[-1].sendall(b'{"type": "ping"}\n')
        assert b"pong" in held[-1].recv(1000)
    assert "32 connections" in Error.from_event(*converse(server, [])).text
    for connection in held:
        connection.close()


def test_a_client_that_leaves_stops_the_work(server, folder):
    before = server.metric("transcriptions_total")
    long = pcm(name="story") * 10
    body = b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    body += recordings.encode(np.tile(recordings.samples("story"), 10)) + b"\r\n--boundary--\r\n"
    with post(server, len(body), body):
        server.wait_for(1)
    logged(folder, method="POST", status=499)
    server.wait_for(0)

    async def speak_and_leave():
        async with AsyncTcpClient("127.0.0.1", server.wyoming_port) as client:
            await send(client, events(long))
            server.wait_for(1)

    asyncio.run(speak_and_leave())
    logged(folder, method="WYOMING", status=499)
    server.wait_for(0)
    assert server.metric("transcriptions_total") == before


def test_wyoming_admits_only_the_addresses_given(whisper_tiny, tmp_path):
    with serving(whisper_tiny, tmp_path, "--wyoming", "0", "--wyoming-allow", "127.0.0.2/31") as alone:
        assert "not allowed" in Error.from_event(*converse(alone, [])).text
        connection = socket.create_connection(("127.0.0.1", alone.wyoming_port), 60, ("127.0.0.2", 0))
        connection.sendall(b'{"type": "describe"}\n')
        assert b"info" in connection.recv(100)
    connection.close()  # only now, since an open connection must not keep the server from stopping


def test_qwen3_asr_on_a_card(drivers, tmp_path):
    source = tiny_qwen3_asr.write_checkpoint(tmp_path / "source")
    replies = {"assistant\n": "language English<asr_text>Hello"}
    build = tiny_qwen3_asr.write_build(source, tmp_path / "asr", replies=replies)
    with serving(build, tmp_path, "--wyoming", "0", "--skip-check", env=drivers["card"].environment()) as alone:
        assert transcribe(alone, model="any name").text == "Hello"
        assert "yue" in Info.from_event(*converse(alone, [Describe()])).asr[0].models[0].languages
        with pytest.raises(openai.BadRequestError, match="is a speech model"):
            alone.chat()


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--host", "0.0.0.0", "--api-key", "key"], "--wyoming-allow"), ([], "needs a speech model")]
)
def test_wyoming_does_not_start(checkpoint, flags, cause):
    command = [*COMMAND, "serve", checkpoint, "--port", "0", "--wyoming", "0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0 and cause in done.stderr


def test_the_page_takes_dictation(server, checkpoint, tmp_path):
    (tmp_path / "voice.wav").write_bytes(recordings.encode(np.pad(recordings.samples(), (8000, 16000))))
    fake = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    with start_chromium(*fake, f"--use-file-for-fake-audio-capture={tmp_path}/voice.wav%noloop") as browser:
        page = Page(browser)
        browser.get(f"http://127.0.0.1:{server.port}/")
        page.enter_key("key")
        page.wait(page.one("#microphone").is_displayed)
        assert page.texts("#model option") == [checkpoint.name]
        page.one("#message").send_keys("Hello.")
        page.one("#microphone").click()
        page.wait(lambda: page.all("#microphone[aria-pressed=true]"))
        browser.execute_async_script("setTimeout(arguments[0], 4000)")  # the fake device speaks in real time
        page.one("#microphone").click()
        page.wait(lambda: page.all("#microphone[aria-busy=false][aria-pressed=false]"))
        assert page.one("#problem").text == ""
        assert page.draft().startswith("Hello. ") and "kitchen" in page.draft()
