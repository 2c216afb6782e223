"""Pictures over HTTP, in the shapes that camera programs send, through the real openai client."""

import base64
import json
import select
import socket
from contextlib import ExitStack, suppress

import numpy as np
import openai
import pytest

from tests.support import user
from tests.support.frames import FRAMES, jpeg
from tests.support.scenes import scene
from tests.support.servers import ON_OFF, serving
from tests.support.vision_builds import vision_build

FIRST_TOKEN = {"max_tokens": 1, "logprobs": True, "top_logprobs": 5}


def text(words):
    return {"type": "text", "text": words}


def image(data, **more):
    url = data if isinstance(data, str) else f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **more}}


def in_python(messages):
    """The same chat with the files' bytes, and without what only OpenAI's API has."""

    def part(given):
        if given["type"] == "text":
            return given
        return {"type": "image", "image": base64.b64decode(given["image_url"]["url"].partition(",")[2])}

    return [x if isinstance(x["content"], str) else x | {"content": list(map(part, x["content"]))} for x in messages]


@pytest.fixture(scope="module")
def build(checkpoint, tmp_path_factory):
    return vision_build(checkpoint, tmp_path_factory.mktemp("camera") / "vlm", "InternVL3")


@pytest.fixture(scope="module")
def server(build, drivers):
    with serving(build, build.parent, env=drivers["card"].environment()) as started:
        yield started


@pytest.fixture
def assert_answers_as_python(server, card, load, build):
    def check(messages, served=server, expected_messages=None):
        expected = load(build).chat(expected_messages or in_python(messages), max_tokens=1, logprobs=20)
        reply = served.chat(messages=messages, **FIRST_TOKEN)
        assert reply.usage.prompt_tokens == expected.usage.prompt_tokens
        best = [x.logprob for x in reply.choices[0].logprobs.content[0].top_logprobs]
        assert best == pytest.approx([x.logprob for x in expected.logprobs[0].top[:5]], abs=0.05)

    return check


@pytest.mark.parametrize("text_first", [False, True], ids=["older versions", "newer versions"])
def test_frigate(server, assert_answers_as_python, text_first):
    (model,) = server.client.models.list().data  # it sizes a review by the context
    assert (model.max_model_len, model.input_modalities) == (511, ["text", "image", "video"])
    frames = [image(frame, detail="low") for frame in FRAMES]
    messages = user([text("What happens?"), *frames] if text_first else [*frames, text("What happens?")])
    assert_answers_as_python(messages)
    wanted = {"type": "json_schema", "json_schema": {"name": "review", "strict": True, "schema": ON_OFF}}
    reply = server.client.chat.completions.create(model=model.id, messages=messages, timeout=60, response_format=wanted)
    assert json.loads(reply.choices[0].message.content)["state"] in ("on", "off")


def test_a_review_with_too_many_frames_gets_the_counts(server):
    with pytest.raises(openai.BadRequestError, match=r"100 (pictures|images)") as caught:
        server.chat([image(FRAMES[0], detail="low")] * 100 + [text("What happens?")], stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_llm_vision(server, assert_answers_as_python):
    """A system prompt, a turn of remembered pictures, and then a label before each frame."""
    remembered = [text("Known:"), text("Our cat:"), image(FRAMES[3])]
    frames = [part for number in range(3) for part in (text(f"Image {number + 1}:"), image(FRAMES[number]))]
    messages = [{"role": "system", "content": "Be brief."}, *user(remembered), *user([*frames, text("Who?")])]
    assert_answers_as_python(messages)
    options = {"model": "any", "max_completion_tokens": 5, "temperature": 0.5, "top_p": 0.9}
    for chat in (messages, [*user([text("Give a title.")]), *user([text("A cat came.")])]):
        assert isinstance(
            server.client.chat.completions.create(messages=chat, **options).choices[0].message.content, str
        )


def test_a_follow_up_that_sends_the_picture_again_runs_no_encoder(server):
    messages = user([image(jpeg(scene(11))), text("Who is it?")])
    before = server.metric("encoder_seconds_total")
    first = server.chat(messages=messages)
    spent = server.metric("encoder_seconds_total")
    assert spent > before
    second = server.chat(messages=[*messages, {"role": "assistant", "content": "red"}, *user("Why?")])
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1
    assert server.metric("encoder_seconds_total") == spent


def test_ollamas_images_are_used(assert_answers_as_python):
    message = {"role": "user", "content": "Describe it", "images": [base64.b64encode(FRAMES[1]).decode()]}
    assert_answers_as_python([message], expected_messages=user([image(FRAMES[1]), text("Describe it")]))


def test_a_picture_from_the_flag_begins_every_chat(build, card, tmp_path, assert_answers_as_python):
    (tmp_path / "empty.jpg").write_bytes(FRAMES[0])
    question = [image(FRAMES[1]), text("What is new?")]
    with serving(build, tmp_path, "--image", "empty.jpg", env=card.environment()) as served:
        assert_answers_as_python(user(question), served, user([image(FRAMES[0]), *question]))


def test_no_path_is_opened_and_no_url_is_fetched(server, tmp_path):
    (tmp_path / "cat.jpg").write_bytes(FRAMES[0])
    with socket.create_server(("127.0.0.1", 0)) as camera:
        url = f"http://127.0.0.1:{camera.getsockname()[1]}/cat.jpg"
        for source in (str(tmp_path / "cat.jpg"), str(tmp_path / "none.jpg"), (tmp_path / "cat.jpg").as_uri(), url):
            parts = [image(source), {"type": "image", "image": source}, {"type": "video", "video": [source]}]
            for message in [*({"content": [part]} for part in parts), {"content": "Describe it", "images": [source]}]:
                with pytest.raises(openai.BadRequestError, match="as a data URL"):
                    server.chat(messages=[{"role": "user"} | message])
        assert not select.select([camera], [], [], 0)[0]


def test_a_picture_that_cannot_be_used_is_refused(server):
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[1\].*damaged"):
        server.chat([text("Who?"), image(FRAMES[0][:-2000])], stream=True)
    with pytest.raises(openai.BadRequestError, match="'images' is not supported"):
        server.chat(extra_body={"images": [base64.b64encode(FRAMES[0]).decode()]})


def test_a_text_model_says_so(checkpoint, tmp_path):
    with serving(checkpoint, tmp_path) as served:
        assert served.client.models.list().data[0].input_modalities == ["text"]
        with pytest.raises(openai.BadRequestError, match="takes no images"):
            served.chat([image(FRAMES[0]), text("Who?")])


def test_only_pictures_may_make_a_body_large(server):
    frame = jpeg(np.random.default_rng(0).integers(0, 256, (1440, 2560, 3), np.uint8), quality=95)
    assert len(frame) > 3 << 20
    assert server.chat([image(frame)] * 3 + [text("Who?")]).choices
    response, answer = server.fetch({"messages": user("x"), "padding": [{}] * (1 << 20)})
    assert (response.status, "The request's text" in answer) == (413, True)
    response, answer = server.fetch({"messages": user([image(frame)] * 9)})
    assert (response.status, "32 MiB" in answer) == (413, True)


def test_all_bodies_share_one_budget(server):
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key\r\nContent-Length: {32 << 20}"
    with ExitStack() as stack:
        cameras = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30)) for _ in range(5)]
        for camera in cameras:
            with suppress(ConnectionError):
                camera.sendall(f"{head}\r\n\r\n".encode() + bytes(30 << 20))
        (refused,) = select.select(cameras, [], [], 30)[0]
        assert refused.recv(100).startswith(b"HTTP/1.1 429")
    for _ in range(5):  # 150 MiB pass one after another, so both dropped and answered requests give their share back
        assert server.fetch(b'"' + b"A" * (30 << 20) + b'"')[0].status == 400


def test_pictures_in_the_responses_api(server):
    url = image(FRAMES[0])["image_url"]["url"]
    chat = server.chat([text("Who is there?"), image(url)], **FIRST_TOKEN)
    parts = [
        {"type": "input_text", "text": "Who is there?"},
        {"type": "input_image", "image_url": url, "detail": "auto"},
    ]
    response = server.client.responses.create(model="any", input=user(parts), max_output_tokens=1)
    assert response.usage.input_tokens == chat.usage.prompt_tokens
    assert response.usage.input_tokens_details.cached_tokens == chat.usage.prompt_tokens - 1  # the very same prompt
