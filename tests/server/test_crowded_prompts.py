"""First requests in the shapes that Open WebUI and Frigate send, which may leave a small context no room."""

import base64
import json

import ollama
import openai
import pytest

from tests.support import tiny, user
from tests.support.frames import FRAMES
from tests.support.servers import serving
from tests.support.vision_builds import vision_build

CONTEXT, PREFILL_LIMIT = 1023, 256
REVIEW = {
    "type": "object",
    "properties": {"scene": {"type": "string", "minLength": 20, "maxLength": 30}},
    "required": ["scene"],
    "additionalProperties": False,
}


def tools(count, description="Looks through the notes that the user has kept. " * 14):
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    functions = [{"name": f"find_{n}", "description": description, "parameters": parameters} for n in range(count)]
    return [{"type": "function", "function": function} for function in functions]


@pytest.fixture(scope="module")
def server(drivers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowded")
    rope = {"type": "mrope", "mrope_section": [2, 3, 3]}
    checkpoint = tiny.write_checkpoint(folder / "tiny", model_type="qwen2_5_vl_text", rope_scaling=rope)
    build = vision_build(checkpoint, folder / "vlm", "Qwen3VL", groups=f"64:{CONTEXT}:0,192")
    with serving(build, folder, env=drivers["card"].environment()) as started:
        started.chat()  # starts the driver, whose report is checked whichever tests run
        yield started


@pytest.fixture
def client(server):
    url = f"http://127.0.0.1:{server.port}"
    with ollama.Client(url, headers={"Authorization": "Bearer key"}, trust_env=False) as connected:
        yield connected


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/api/chat"])
@pytest.mark.parametrize("earlier", [[], [*user("Hi"), {"role": "assistant", "content": "Hello"}]])
@pytest.mark.parametrize("count", [2, 28], ids=["counted to the end", "far too long"])
def test_a_greeting_with_many_tools_is_told_the_setting(server, path, earlier, count):
    body = {"model": "vlm", "messages": [*earlier, *user("Hi")], "stream": True, "tools": tools(count)}
    response, answer = server.fetch(body, path)
    assert response.status == 400
    assert f"Its {count} tools take more than half" in answer and "Builtin Tools" in answer


def test_a_small_tool_is_not_blamed_for_a_long_message(server):
    small = [{"type": "function", "function": {"name": "f"}}]
    with pytest.raises(openai.BadRequestError, match="Shorten the prompt") as caught:
        server.chat("x" * CONTEXT, tools=small)
    assert "tool" not in caught.value.message


def test_frames_after_a_long_text_need_a_larger_prefill_limit(server, client):
    """Frigate's openai provider sends the text first. On Ollama's route the frames come first, so they fit."""
    instructions = "x" * PREFILL_LIMIT
    urls = [f"data:image/jpeg;base64,{base64.b64encode(frame).decode()}" for frame in FRAMES[:3]]
    frames = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    with pytest.raises(openai.BadRequestError, match="a build with a larger prefill limit"):
        server.chat([{"type": "text", "text": instructions}, *frames])
    assert client.generate("vlm", instructions, images=FRAMES[:3], options={"num_predict": 1}).done


def test_json_that_the_context_cuts_short_is_an_error(client):
    options = {"temperature": 0.5, "repeat_penalty": 1.05, "presence_penalty": 0.3, "seed": 1}
    review = {"model": "vlm", "images": FRAMES[:3], "format": REVIEW}
    roomy = client.generate(prompt="x", options=options, **review)
    assert len(json.loads(roomy.response)["scene"]) >= 20
    assert client.generate(prompt="x", options={"num_predict": 2}, **review).done_reason == "length"
    crowding = "x" * (CONTEXT - roomy.prompt_eval_count - 4)
    with pytest.raises(ollama.ResponseError, match=r"takes 1018 of the context's 1023 .* larger context") as caught:
        client.generate(prompt=crowding, options=options, **review)
    assert caught.value.status_code == 400
