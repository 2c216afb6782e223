"""Pictures in chat, generate, batch, bench and cache build, as a user runs them."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image

from axllm.cli.batch import Batch
from axllm.cli.flags import Prompting
from tests.support import axllm, user
from tests.support.scenes import scene
from tests.support.terminal import Terminal
from tests.support.vision_builds import vision_build

ONE_TOKEN = ("--max-tokens", 1, "--logprobs", 0)


@pytest.fixture
def vlm(card, checkpoint, tmp_path):
    Path("frames").mkdir()
    for seed, name in enumerate(("cat.jpg", "frames/cat.jpg", "my door.png")):
        Image.fromarray(scene(seed, 80 + seed)).save(name)
    return vision_build(checkpoint, tmp_path / "vlm", "InternVL3")


@pytest.fixture
def expected(vlm, load):
    """The first token's log-probability in Python, which depends on every pixel."""
    llm = load(vlm)

    def ask(*images):
        reply = llm.chat([{"role": "user", "content": "Describe it", "images": images}], max_tokens=1, logprobs=0)
        return pytest.approx(reply.logprobs[0].logprob, abs=0.01)

    return ask


def saved(name="chat.json"):
    return json.loads(Path(name).read_text())


def test_generate_takes_pictures_in_order(vlm, expected):
    flags = ("--image", "cat.jpg", "--image", "my door.png", "--json", *ONE_TOKEN)
    logprob = json.loads(axllm("generate", vlm, "Describe it", *flags).stdout)["logprobs"][0]["logprob"]
    assert logprob == expected("cat.jpg", "my door.png")
    assert logprob != expected("my door.png", "cat.jpg")


def test_mistakes_are_named(vlm, checkpoint):
    Path("in.jsonl").write_text('{"prompt": "Hi"}\n')
    for arguments, words in (
        (("chat", "no-model", "--image", "dog.jpg"), "dog.jpg"),  # before any model is looked for
        (("chat", vlm, "--image", "in.jsonl"), "not a JPEG"),
        (("generate", vlm, "Hi", "--raw", "--image", "cat.jpg"), "--raw"),
        (("bench", vlm, "--image", "cat.jpg", "--prompt-tokens", 8), "--prompt-tokens"),
        (("batch", checkpoint, "in.jsonl", "-o", "out.jsonl", "--image", "cat.jpg"), "takes no images"),
    ):
        assert words in axllm(*arguments, status=1).stderr
    assert not Path("out.jsonl").exists()


def test_a_picture_in_the_terminal_is_read_once(vlm):
    terminal = Terminal(vlm, "--max-tokens", 2)
    terminal.enter("/image 'my door.png'", r"The next message gets \[picture 82x60\]")
    terminal.enter("Who?", r"first token [\d.]+ s \(encoder [\d.]+ s\)")
    terminal.enter("Why?", r"first token [\d.]+ s · ")
    terminal.enter("/retry", r"(?s:/retry.*)first token [\d.]+ s · ")
    terminal.leave()


def test_history_retry_save_and_load(vlm):
    lines = "/image frames/cat.jpg\n/undo\n/image my door.png\nWho?\n"
    lines += "/retry\n/history\n/save chat.json\nWhy?\n/save 2.json\n"
    first = axllm("chat", vlm, "--image", "cat.jpg", "--max-tokens", 3, stdin=lines)
    assert "user: [picture 80x60] [picture 82x60] Who?\n" in first.stdout
    assert (saved()["version"], len(saved()["messages"])) == (2, 2)
    assert saved("2.json")["messages"][2] == {"role": "user", "content": "Why?"}
    Path("cat.jpg").unlink()
    lines = "/load chat.json\nWhy?\n/save 3.json\n/reset\nHi\n/save text.json\n"
    axllm("chat", vlm, "--max-tokens", 3, stdin=lines)
    assert [x["content"] for x in saved("3.json")["messages"][1:]] == [
        x["content"] for x in saved("2.json")["messages"][1:]
    ]
    assert saved("text.json")["version"] == 1


def test_a_failed_message_keeps_its_picture(vlm):
    lines = f"/image dog.jpg\n/image cat.jpg\n{'x' * 600}\nWho?\n/history\n/image cat.jpg\n"
    done = axllm("chat", vlm, "--max-tokens", 1, stdin=lines, status=1)
    assert "user: [picture 80x60] Who?\n" in done.stdout
    assert done.stderr.count("Error:") == 3
    assert "no message about the attached pictures" in done.stderr


def test_a_loaded_chat_with_images_is_used_or_refused(vlm, checkpoint):
    Path("frames/chat.json").write_text(json.dumps([{"role": "user", "content": "Describe it", "images": ["cat.jpg"]}]))
    lines = "/load frames/chat.json\n/retry\n/history\n"
    assert "user: [picture 81x60] Describe it" in axllm("chat", vlm, "--max-tokens", 1, stdin=lines).stdout
    assert re.search("Error: .*takes no images", axllm("chat", checkpoint, stdin=lines, status=1).stderr)


def test_batch_paths_start_at_the_input_and_it_resumes(vlm, expected):
    rows = [
        {"prompt": "Describe it", "images": ["cat.jpg"]},
        {"prompt": "Describe it", "image": "../my door.png"},
        {"messages": [{"role": "user", "content": "Describe it", "images": ["cat.jpg"]}]},
        {"prompt": "Describe it", "images": None},
        {"prompt": "Describe it", "images": ["dog.jpg"]},
    ]
    source, output = Path("frames/in.jsonl"), Path("out.jsonl")
    source.write_text("\n".join(map(json.dumps, rows)))
    command = ("batch", vlm, source, "-o", output, "--parallel", 1, *ONE_TOKEN)
    axllm(*command)
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:3])[:-9])
    assert "Resuming after 2 of 5" in axllm(*command).stderr
    *answers, missing = map(json.loads, output.read_text().splitlines())
    cat = expected("frames/cat.jpg")
    assert [x["logprobs"][0]["logprob"] for x in answers] == [cat, expected("my door.png"), cat, expected()]
    assert answers[0]["images"] == ["cat.jpg"]
    assert "dog.jpg" in missing["error"]
    source.write_text(source.read_text().replace("cat.jpg", "owl.jpg", 1))
    assert "--restart" in axllm(*command, status=1).stderr


def test_a_bad_or_too_large_picture_fails_only_its_row(vlm, load, monkeypatch):
    def no_memory(image):
        raise MemoryError

    monkeypatch.setattr("PIL.PngImagePlugin.PngImageFile.load", no_memory)
    Path("cut.jpg").write_bytes(Path("cat.jpg").read_bytes()[:-200])
    names = ["my door.png", "cut.jpg", "cat.jpg"]
    Path("in.jsonl").write_text("\n".join(json.dumps({"prompt": "Who?", "image": name}) for name in names))
    list(Batch(Path("in.jsonl"), Path("out.jsonl"), False).run(load(vlm).engine, Prompting({"max_tokens": 1})))
    large, cut, good = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert ("too large" in large["error"], "damaged" in cut["error"], "predict" in good) == (True, True, True)


def test_a_batch_flag_comes_before_each_rows_pictures(vlm, expected):
    Path("in.jsonl").write_text(json.dumps({"messages": user("Describe it"), "images": ["cat.jpg"]}))
    axllm("batch", vlm, "in.jsonl", "-o", "out.jsonl", "--image", "my door.png", *ONE_TOKEN)
    assert saved("out.jsonl")["logprobs"][0]["logprob"] == expected("my door.png", "cat.jpg")
    Path("in.jsonl").write_text('{"prompt": "Describe it", "images": ["cat.jpg"]}')
    axllm("batch", vlm, "in.jsonl", "-o", "raw.jsonl", "--raw", status=1)
    assert "no pictures" in saved("raw.jsonl")["error"]


@pytest.mark.parametrize("example", [("--image", "frames/cat.jpg"), ("--messages", "frames/turns.json")])
def test_a_built_cache_spares_the_encoder(vlm, example):
    Path("frames/turns.json").write_text('[{"role": "user", "content": "Describe it", "images": ["cat.jpg"]}]')
    axllm("cache", "build", vlm, "--system", "Be brief.", *example)
    for name, runs_encoder in (("frames/cat.jpg", False), ("cat.jpg", True)):
        done = axllm("generate", vlm, "Who?", "--system", "Be brief.", "--image", name, "--json", *ONE_TOKEN)
        assert bool(json.loads(done.stdout)["stats"]["encoder_time"]) == runs_encoder


@pytest.mark.parametrize("source", [("--image", "cat.jpg"), ("--dataset", "frames/set.jsonl")])
def test_bench_shows_the_encoder_after_its_warmup(vlm, source):
    Path("frames/set.jsonl").write_text('{"prompt": "Who?", "images": ["cat.jpg"]}')
    done = axllm("bench", vlm, *source, "--runs", 2, "--output-tokens", 2, "--trace", "trace.json")
    assert "encoder" in done.stdout
    assert [x["name"] for x in saved("trace.json")["traceEvents"] if x["cat"] == "encoder"] == ["encoder"]
