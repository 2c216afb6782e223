"""What happens between the start and the first token, and in which order."""

import os
import queue
import subprocess
import sys
import threading

import pytest

from axllm import DeviceError, ModelError
from axllm.chat import loading
from axllm.model import read_ahead
from tests.support import ROOT, user

PATIENCE = 30  # seconds; only a failing test waits that long


@pytest.fixture
def before_text(monkeypatch):
    """Has a function called before the tokenizer loads, in its thread."""
    load_text = loading.load_text
    return lambda first: monkeypatch.setattr(loading, "load_text", lambda *given: (first(), load_text(*given))[1])


def join_loading_thread():
    for thread in threading.enumerate():
        if thread.name == "axllm-load":
            thread.join(PATIENCE)


def broken_tokenizer():
    raise ModelError("The tokenizer is broken.")


def test_the_tokenizer_loads_while_the_layers_do(chip, load, compiled, before_text):
    meeting = threading.Barrier(2, timeout=PATIENCE)
    before_text(meeting.wait)
    llm = load(compiled, progress=lambda done, total: done == 1 and meeting.wait())
    assert llm.chat(user("Hi"), max_tokens=1).token_ids


def test_a_broken_tokenizer_stops_the_load_at_the_next_file(driver, load, compiled, before_text):
    first_file, begun = threading.Event(), []
    before_text(lambda: (first_file.wait(PATIENCE), broken_tokenizer()))

    def progress(done, total):
        begun.append(done)
        first_file.set()
        join_loading_thread()

    with pytest.raises(ModelError, match="tokenizer is broken"):
        load(compiled, progress=progress)
    assert (begun, driver.live()) == ([0], {})


def test_if_both_sides_fail_the_error_is_the_tokenizers(chip, load, compiled, before_text):
    failed = threading.Event()
    before_text(lambda: (failed.wait(PATIENCE), broken_tokenizer()))

    def progress(done, total):
        failed.set()
        raise DeviceError("The device is broken.")

    with pytest.raises(ModelError, match="tokenizer is broken"):
        load(compiled, progress=progress)


def test_ctrl_c_releases_the_device_without_waiting_for_the_tokenizer(driver, load, compiled, before_text):
    interrupted, waits = threading.Event(), []
    before_text(lambda: waits.append(interrupted.wait(PATIENCE)))

    def progress(done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(compiled, progress=progress)
    assert (waits, driver.live()) == ([], {})
    interrupted.set()
    join_loading_thread()


def test_one_file_is_read_ahead_of_the_driver(device, load, compiled, monkeypatch):
    read, seen = queue.Queue(), []
    monkeypatch.setattr(read_ahead, "_read", read.put)

    def progress(done, total):
        while len(seen) < min(done + 2, total):
            seen.append(read.get(timeout=PATIENCE))
        assert read.empty()

    load(compiled, progress=progress)
    assert sorted(seen) == sorted(compiled.glob("*.axmodel"))


@pytest.mark.skipif(sys.platform != "linux", reason="the drivers exist only for Linux")
def test_reading_ahead_covers_the_whole_file_and_ignores_a_missing_one(tmp_path, monkeypatch):
    sent, sendfile = [], os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *given: sent.append(sendfile(*given)) or sent[-1])
    (tmp_path / "layer").write_bytes(bytes(17 << 20))
    read_ahead._read(tmp_path / "layer")
    read_ahead._read(tmp_path / "missing")
    assert sum(sent) == 17 << 20


def test_a_later_launch_imports_only_what_the_first_token_needs(chip, compiled):
    code = "import sys, atexit, axllm.cli; atexit.register(lambda: print(*sys.modules)); axllm.cli.main()"
    command = [sys.executable, "-c", code, "generate", compiled, "Hi", "--max-tokens", "1", "--temperature", "0"]
    for _ in range(2):
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    imported = set(output.splitlines()[-1].split())
    assert "axllm.device.drivers.chip" in imported
    unneeded = {
        *("PIL", "huggingface_hub", "llguidance", "loguru", "numba", "prompt_toolkit", "rich", "transformers"),
        *("axllm.sim.stack", "axllm.device.drivers.card", "axllm.cli.bench", "axllm.server"),
        *("axllm.tokenizer.sentencepiece", "axllm.tokenizer.vendor"),
    }
    assert imported & unneeded == set()


def test_the_loads_begin_before_the_modules_for_text_are_imported():
    code = "import sys, axllm.cli.chat; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    late = ("tokenizers", "jinja2", "axllm.chat", "axllm.grammar", "axllm.tokenizer", "axllm.vision")
    assert "axllm.api.engine" in imported
    assert [name for name in imported if name.startswith(late)] == []
