"""Writing a cache, or copying one to the host, holds up no other reply."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby

import numpy as np
import pytest

from axllm import CacheError
from axllm.cache import disk, file
from tests.support import assert_close, user
from tests.support.emulator.models import SMALL

SYSTEM = "You run the ferry kiosk.\n" + "Tickets cost 5. " * 6
LONG = "64:1023:0,256,512,768"
PATIENCE = 30  # seconds; only a failing test waits so long


@contextmanager
def stalled_write(llm, monkeypatch):
    """A cache is being written, and the disk stands still within its first layer."""
    stalled, go_on, checksums = threading.Event(), threading.Event(), file._row_checksums

    def stall(*arguments):
        if not stalled.is_set():
            stalled.set()
            assert go_on.wait(PATIENCE)
        return checksums(*arguments)

    monkeypatch.setattr(file, "_row_checksums", stall)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(llm.precompute, SYSTEM)
        try:
            assert stalled.wait(PATIENCE)
            yield writing
        finally:
            go_on.set()


def note_device_work(llm, monkeypatch):
    """Each pass as None, and each read of one layer's cache as its number of rows."""
    work, runner = [], llm.engine.runner
    run, read = runner.run, runner.stack.read_rows
    monkeypatch.setattr(runner, "run", lambda *arguments, **keywords: work.append(None) or run(*arguments, **keywords))
    monkeypatch.setattr(
        runner.stack, "read_rows", lambda x, start, stop: work.append(stop - start) or read(x, start, stop)
    )
    return work


def reads_between_passes(work):
    return [list(reads) for is_pass, reads in groupby(work, lambda rows: rows is None) if not is_pass]


@pytest.mark.parametrize("question", ["Hello", "x" * 200], ids=["beside its rows", "in place of its rows"])
def test_a_whole_reply_comes_while_the_disk_stands_still(backend, cold, monkeypatch, question):
    llm = backend(groups=SMALL, parallel=1)
    with stalled_write(llm, monkeypatch) as writing:
        assert llm.chat(user(question), max_tokens=5, ignore_eos=True).usage.completion_tokens == 5
        assert not writing.done()
    assert writing.result().exists()
    llm.reset()
    messages = [{"role": "system", "content": SYSTEM}, *user("Hi")]
    assert llm.chat(messages, max_tokens=1).stats.cached_on_disk > 100
    assert_close(llm.logits(llm.render(messages)), cold(llm.render(messages)))


def test_a_reply_has_a_pass_between_any_two_layers_of_a_cache(load, checkpoint, monkeypatch):
    llm = load(checkpoint, groups=LONG)
    llm.chat_many([user("a"), user("b")], max_tokens=2)  # the checks of the masks also read rows
    llm.reset()
    reply = llm.chat(user("Hi"), stream=True, max_tokens=800, ignore_eos=True, speculate=False)
    with stalled_write(llm, monkeypatch):
        work = note_device_work(llm, monkeypatch)
        llm.engine.start([reply])
    reply.cancel()
    later_layers = len(llm.engine.layout.kv_layers) - 1
    assert list(map(len, reads_between_passes(work)))[:later_layers] == [1] * later_layers


def test_a_failed_write_lets_go_of_its_rows(sim, monkeypatch):
    def fail(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk, "write_entry", fail)
    with pytest.raises(CacheError, match="No space"):
        sim.precompute(SYSTEM)
    sim.chat(user("Hi"), max_tokens=1)
    assert sim.engine.call(sim.engine.runner.states.live_slots) == []


@pytest.mark.parametrize("passes", [1, 12], ids=["back before it is all copied", "back afterwards"])
def test_a_long_chat_goes_to_the_host_in_slices(backend, monkeypatch, passes):
    llm = backend(groups=LONG)
    ids = np.random.default_rng(0).integers(5, 200, 700).tolist()
    expected = llm.logits(ids)
    work = note_device_work(llm, monkeypatch)
    llm.generate([3], max_tokens=passes, ignore_eos=True, speculate=False)
    layers = len(llm.engine.layout.kv_layers)
    copied = [sum(reads) // layers for reads in reads_between_passes(work)]
    assert copied == [128, 128, 128, 128, 128, 60][:passes]
    assert llm.generate(ids, max_tokens=1).stats.cached_in_memory == 699
    assert_close(llm.logits(ids), expected)
