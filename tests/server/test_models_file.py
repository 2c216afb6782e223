"""A product's server: its file of models, its warm start, and labels."""

import base64
import json
import threading
from contextlib import closing, nullcontext

import pytest

from axllm import LLM, AxllmError
from axllm.base.messages import Message
from axllm.cli import run
from axllm.server.models import Served
from tests.support import user
from tests.support.emulator.models import compile_model
from tests.support.frames import FRAMES
from tests.support.servers import serving
from tests.support.vision_builds import vision_build

MIB = 1 << 20
PROMPTS = {"kiosk": "You sell ferry tickets. " * 6, "guide": "You know the way to the pier. " * 5}
LABELS = ["yes", "no", "not sure"]
PICTURE = f"data:image/jpeg;base64,{base64.b64encode(FRAMES[0]).decode()}"


@pytest.fixture(scope="module")
def product(drivers, checkpoint, tmp_path_factory):
    """The card holds one of the two chat models at a time. The server starts in another folder than the file's."""
    folder = tmp_path_factory.mktemp("product")
    compile_model(checkpoint, folder / "small", "32:511:0,128,256", size=10 * MIB)
    vision_build(checkpoint, folder / "eyes", "SmolVLM")
    (folder / "kiosk.txt").write_text(PROMPTS["kiosk"] + "\n")
    (folder / "models.toml").write_text(f"""
        [kiosk]
        model = "small"
        system-file = "kiosk.txt"
        max-tokens = 1

        ["guide-1.5"]
        model = "./small"
        system = "{PROMPTS["guide"]}"

        [camera]
        model = "eyes"
        temperature = 0.7
        think = true
    """)
    environment = drivers["card"].environment(capacity=188 * MIB)
    with serving(f"--models={folder / 'models.toml'}", folder, "--max-tokens", "2", env=environment) as server:
        server.folder = folder
        yield server


def visit(server, model):
    """A reply, and the passes that read its prompt."""
    before = server.metric("prefill_passes_total")
    reply = server.chat("Hi", model=model, max_tokens=None, extra_body={"ignore_eos": True})
    return reply, server.metric("prefill_passes_total") - before


def test_each_model_is_warm_for_its_first_visitor_and_has_its_own_flags(product):
    loaded = [model["name"] for model in json.loads(product.fetch(path="/api/ps")[1])["models"]]
    assert [name.removesuffix(":latest") for name in loaded if "camera" not in name] == ["kiosk"]
    assert len(list(product.folder.rglob("*.safetensors"))) == 2
    for name, tokens in (("kiosk", 1), ("guide-1.5", 2)):
        reply, passes = visit(product, name)
        assert (reply.model, reply.usage.completion_tokens, passes) == (name, tokens, 1)
        assert reply.usage.prompt_tokens_details.cached_tokens > 3 * 32  # which would take four passes


def test_a_model_is_warmed_where_no_cache_can_be_written(checkpoint, tmp_path):
    (tmp_path / "file").touch()
    settings = {"groups": "32:511:0,128,256", "cache_dir": tmp_path / "file" / "caches"}
    served = Served(str(checkpoint), settings, system=PROMPTS["kiosk"])
    with closing(served.replier):
        served.replier.open(None)
        reply = served.replier.opened.chat(served.with_prompt([Message("user", "Hi")]), max_tokens=1)
    assert reply.stats.prefill_passes == 1


def classify(server, key="key", **body):
    response, text = server.fetch({"labels": LABELS} | body, "/v1/classify", key=key)
    return response.status, json.loads(text)


def test_labels_are_the_librarys(product, card):
    with LLM(product.folder / "small") as llm:
        expected = llm.classify([{"role": "system", "content": PROMPTS["kiosk"]}, *user("Open?")], LABELS)
        cancel = threading.Event()
        cancel.set()
        with pytest.raises(AxllmError, match="cancelled"):
            llm.classify(user("Open?"), LABELS, cancel=cancel)
    for body in ({"text": "Open?"}, {"messages": user("Open?")}):
        status, answer = classify(product, model="kiosk", **body)
        assert (status, answer["model"], answer["label"]) == (200, "kiosk", next(iter(expected)))
        assert answer["probabilities"] == pytest.approx(expected, rel=0.05)


def test_a_picture_is_labelled(product, card):
    with LLM(product.folder / "eyes") as llm:
        expected = llm.classify([{"role": "user", "content": "Who?", "images": [PICTURE]}], LABELS)
    for image in (PICTURE, PICTURE.partition(",")[2]):
        answer = classify(product, model="camera", text="Who?", image=image)[1]
        assert answer["probabilities"] == pytest.approx(expected, rel=0.05)
    assert classify(product, model="camera", text="Who?")[1]["probabilities"] != answer["probabilities"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"key": "wrong"}, 401, "key"),
        ({"model": "other"}, 404, "only kiosk"),
        ({"labels": []}, 400, "labels must be"),
        ({"labels": list(map(str, range(257)))}, 400, "256 labels"),
        ({"text": ""}, 400, "Send either"),
        ({"messages": user("Hi")}, 400, "Send either"),
        ({"image": "door.jpg"}, 400, "data"),
        ({"images": [PICTURE]}, 400, "Did you mean 'image'"),
        ({"adapter": "./folder"}, 400, "adapter must be"),
        ({"temperature": 1}, 400, "samples nothing"),
        ({"text": "x" * 9000}, 400, "tokens"),
    ],
)
def test_a_bad_request_for_labels_is_told_why(product, body, status, cause):
    got, answer = classify(product, **{"model": "camera", "text": "Who?"} | body)
    assert got == status and cause in answer["error"]["message"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no model"),
        ("[a", "not valid TOML"),
        ("MODEL", "not a table"),
        ("[a]\nsystem = 'Hi'", "[a]: It needs a model"),
        ("[Qwen3-0.6B]\nMODEL", "needs quotes"),
        ("[a]\nmodel = './gone'", "No model"),
        ("[a]\nMODEL\ntemprature = 0", "Did you mean 'temperature'"),
        ("[a]\nMODEL\nport = 80", "whole server"),
        ("[a]\nMODEL\nmax-tokens = 1.5", "max_tokens must be"),
        ("[a]\nMODEL\nmax-context = 'many'", "max_context must be"),
        ("[a]\nMODEL\ntop_k = 1\ntop-k = 2", "twice"),
        ("[a]\nMODEL\nsystem = 3", "system must be a text"),
        ("[a]\nMODEL\nsystem-file = 'gone.txt'", "gone.txt"),
        ("[a]\nMODEL\nlora = ['polite']", "NAME=FOLDER"),
        ("[a]\nMODEL\nlora = 'b=polite'\n[b]\nMODEL", "Two models are named 'b'"),
        ("[a]\nMODEL\nmax-context = 16\nsystem = 'You sell ferry tickets.'", "a: "),
        ("[a]\nmodel = 'Qwen3-Embedding'\nsystem = 'Hi'", "does not apply to an embedding model"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(checkpoint, tmp_path, capsys, monkeypatch, text, cause):
    monkeypatch.setattr("axllm.server.run.serve_forever", lambda *arguments: None)
    monkeypatch.setattr("axllm.cli.flags.Flags.log", lambda self: nullcontext())  # the log is process-wide
    if "Embedding" in text:
        compile_model(checkpoint, tmp_path / "Qwen3-Embedding", norm_output="output_norm")
    (tmp_path / "models.toml").write_text(text.replace("MODEL", f"model = '{checkpoint}'"))
    assert run(["serve", "--models", str(tmp_path / "models.toml"), "--port", "0"]) == 1
    assert cause in capsys.readouterr().err
