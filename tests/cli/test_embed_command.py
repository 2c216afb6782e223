"""`axllm embed`, as a user runs it."""

import errno
import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from axllm import DeviceError, Embedder, InputError
from axllm.cli import embed
from axllm.cli.embed import EmbedJob
from tests.support import COMMAND, ENCODINGS, axllm

TEXTS = ["The ferry leaves at noon.", "你好", "[", '{"text": "not JSON here"}', "Dogs travel free, on the open deck."]


@pytest.fixture
def embedder(checkpoint):
    with Embedder(checkpoint) as embedder:
        yield embedder


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return Path(name)


def run(job, embedder, progress=lambda done, total: None):
    return job.run(embedder, None, None, False, progress)


def assert_vectors(found, embedder, texts, **options):
    np.testing.assert_allclose(found, [embedder.encode(text, **options) for text in texts], atol=0.02)


def test_text_to_an_array(checkpoint, embedder):
    write("in.txt", [*TEXTS, ""])
    done = axllm("embed", checkpoint, "in.txt", "-o", "out.npy", "--instruction", "Find it", "--dimensions", 16)
    assert (done.stdout, done.stderr) == ("", "5 vectors of 16 numbers in out.npy\n")
    assert np.load("out.npy").dtype == np.float32
    assert_vectors(np.load("out.npy"), embedder, TEXTS, instruction="Find it", dimensions=16)


def test_json_lines_keep_their_other_keys(checkpoint, embedder):
    rows = [{"id": "a", "text": "Two\nlines", "page": 3}, {"text": "你好"}]
    write("in.jsonl", map(json.dumps, rows))
    axllm("embed", checkpoint, "in.jsonl", "-o", "out.jsonl")
    found = [json.loads(line) for line in Path("out.jsonl").read_text("utf-8").splitlines()]
    assert_vectors([row.pop("embedding") for row in found], embedder, ["Two\nlines", "你好"])
    assert found == [rows[0], {"id": 1, "text": "你好"}]


def test_an_id_is_the_lines_place(embedder):
    run(EmbedJob(write("in.txt", ["a", "", "b"]), Path("out.jsonl")), embedder)
    found = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [(row["id"], row["text"]) for row in found] == [(0, "a"), (2, "b")]


def test_a_data_frames_rows_give_valid_json(embedder):
    run(EmbedJob(write("in.jsonl", ['{"ID": NaN, "Text": "a", "page": NaN}']), Path("out.jsonl")), embedder)
    found = json.loads(Path("out.jsonl").read_text())
    del found["embedding"]
    assert found == {"id": 0, "text": "a", "page": None}


def test_a_spreadsheet_keeps_its_other_columns(embedder):
    Path("in.csv").write_bytes("Page;Text\r\n3;Café, 5 €\r\n".encode("cp1252"))
    run(EmbedJob(Path("in.csv"), Path("out.jsonl"), "cp1252"), embedder)
    found = json.loads(Path("out.jsonl").read_bytes())
    assert_vectors([found.pop("embedding")], embedder, ["Café, 5 €"])
    assert found == {"id": 0, "Page": "3", "text": "Café, 5 €"}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_blocks_keep_the_order_in_every_encoding(embedder, encoding, monkeypatch):
    monkeypatch.setattr(embed, "_BLOCK", 2)
    Path("in.txt").write_bytes(ENCODINGS[encoding]("\n".join(TEXTS) + "\n"))
    counts = []
    run(EmbedJob(Path("in.txt"), Path("out.jsonl")), embedder, lambda *count: counts.append(count))
    found = [json.loads(line) for line in Path("out.jsonl").read_text("utf-8").splitlines()]
    assert [(row["id"], row["text"]) for row in found] == list(enumerate(TEXTS))
    assert_vectors([row["embedding"] for row in found], embedder, TEXTS)
    assert (counts, counts[-1]) == (sorted(counts), (5, 5))


def test_an_empty_file_gives_an_empty_array(embedder):
    run(EmbedJob(write("in.txt", []), Path("out.npy")), embedder)
    assert np.load("out.npy").shape == (0, embedder.dimensions)


@pytest.mark.parametrize(
    ("source", "content", "target", "cause"),
    [
        ("in.jsonl", b'{"text": "a"}\n\n{"text": \n', "out.npy", "in.jsonl, line 3: The line is not valid JSON"),
        ("in.jsonl", b'{"text": "a"}\n{"prompt": "b"}\n', "out.npy", "in.jsonl, line 2: A row needs a 'text'"),
        ("in.txt", b"a\ncaf\xe9\n", "out.npy", "in.txt is not UTF-8 or UTF-16 text (see line 2)"),
        ("in.txt", b"a\n\nb\n", "out.npy", "in.txt, line 2 is blank"),
        ("in.txt", b" \na\n", "out.npy", "in.txt, line 1 is blank"),
        ("in.txt", b"a\n", "out.csv", ".jsonl or .npy"),
        ("in.jsonl", b'{"text": "a"}\n', "in.jsonl", "is the input file"),
    ],
)
def test_bad_files_are_refused_before_the_model_is_looked_for(source, content, target, cause):
    Path(source).write_bytes(content)
    assert cause in axllm("embed", "nowhere", source, "-o", target, status=1).stderr


def test_a_long_text_names_its_line_or_is_cut(checkpoint):
    write("in.txt", ["short", "short", "far too long " * 100])
    command = ["embed", checkpoint, "in.txt", "-o", "out.npy", "--max-context", 64]
    assert "in.txt, line 3: " in axllm(*command, status=1).stderr
    assert not list(Path().glob("*out.npy*"))
    axllm(*command, "--truncate")
    assert len(np.load("out.npy")) == 3


@pytest.mark.parametrize("failure", [DeviceError("The card is gone."), KeyboardInterrupt()])
def test_a_failure_half_way_keeps_the_old_output(embedder, failure, monkeypatch):
    def fail_late(done, total):
        if done > 2:
            raise failure

    monkeypatch.setattr(embed, "_BLOCK", 2)
    Path("out.npy").write_text("old")
    with pytest.raises(type(failure)):
        run(EmbedJob(write("in.txt", TEXTS), Path("out.npy")), embedder, fail_late)
    assert Path("out.npy").read_text() == "old"


@pytest.fixture
def interrupted(embedder, monkeypatch):
    """A run over TEXTS that has finished two blocks of two."""

    def interrupt(done, total):
        if done > 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(embed, "_BLOCK", 2)
    with pytest.raises(KeyboardInterrupt):
        run(EmbedJob(write("in.txt", TEXTS), Path("out.npy")), embedder, interrupt)
    return Path("out.npy.partial")


@pytest.mark.parametrize(
    ("texts", "damage", "kept"),
    [
        (TEXTS, bytes, 4),
        (TEXTS, lambda data: data[:-1], 2),
        (TEXTS, lambda data: data[:-40] + bytes(40), 2),
        ([*TEXTS[:3], "Changed", "More", "And more"], bytes, 2),
        (TEXTS[::-1], bytes, 0),
        (TEXTS[:3], bytes, 2),
    ],
)
def test_a_run_resumes_with_the_blocks_that_still_hold(embedder, interrupted, monkeypatch, texts, damage, kept):
    interrupted.write_bytes(damage(interrupted.read_bytes()))
    encoded, encode = [], embedder.encode
    monkeypatch.setattr(embedder, "encode", lambda inputs, **rest: encoded.extend(inputs) or encode(inputs, **rest))
    run(EmbedJob(write("in.txt", texts), Path("out.npy")), embedder)
    assert encoded == texts[kept:]
    assert_vectors(np.load("out.npy"), embedder, texts)
    assert list(Path().glob("*out.npy*")) == [Path("out.npy")]


def test_other_flags_or_another_model_do_not_resume(checkpoint, embedder, interrupted, monkeypatch):
    before, job = interrupted.read_bytes(), EmbedJob(Path("in.txt"), Path("out.npy"))
    for cause, task, dimensions, settings in [
        ("--instruction", "Find it", None, {}),
        ("--dimensions", None, 16, {}),
        ("--no-final-norm", None, None, {"final_norm": False}),
        ("--weights", None, None, {"weights": "s8"}),
    ]:
        with pytest.raises(InputError, match=f"begun with another {cause}.*--restart"):
            job.run(embedder, task, dimensions, False, None, settings)
    other = shutil.copytree(checkpoint, "other")
    with open(Path(other, "model.safetensors"), "r+b") as weights:
        weights.seek(-60_000, os.SEEK_END)
        weights.write(bytes(20_000))
    with Embedder(other) as another, pytest.raises(InputError, match="begun with another model"):
        run(job, another)
    assert interrupted.read_bytes() == before
    axllm("embed", checkpoint, "in.txt", "-o", "out.npy", "--dimensions", 16, "--restart")
    assert_vectors(np.load("out.npy"), embedder, TEXTS, dimensions=16)


def test_the_next_run_removes_what_a_killed_one_left(embedder):
    writer = "from pathlib import Path; from axllm.base.files import atomic_write\n"
    writer += "with atomic_write(Path('out.npy')): print(flush=True); input()"
    job = EmbedJob(write("in.txt", TEXTS[:1]), Path("out.npy"))
    with subprocess.Popen([sys.executable, "-c", writer], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        run(job, embedder)
        assert len(list(Path().glob(".out.npy*"))) == 1  # its writer still lives
        process.kill()
    run(job, embedder)
    assert not list(Path().glob(".out.npy*"))


def test_a_full_disk_names_the_output(embedder, monkeypatch):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(OSError, match=r"No space.*out\.npy"):
        run(EmbedJob(write("in.txt", TEXTS[:1]), Path("out.npy")), embedder)
    assert not Path("out.npy").exists()


def test_an_input_that_shrinks_gives_no_array_with_a_false_header(embedder):
    job = EmbedJob(write("in.txt", TEXTS), Path("out.npy"))
    write("in.txt", TEXTS[:2])
    with pytest.raises(InputError, match="changed while it was read"):
        run(job, embedder)
    assert not Path("out.npy").exists()


def test_a_terminal_gets_a_bar(checkpoint):
    write("in.txt", TEXTS * 20)
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, "embed", checkpoint, "in.txt", "-o", "out.npy"], stderr=theirs):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal says that its other end is closed
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert "Texts ━" in shown.decode()
    assert "100 vectors" in shown.decode()
