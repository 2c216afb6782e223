"""A reply that decodes alone makes many passes in one step. It must still notice its reader, and other requests."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support import tiny

IDS, LONG = tiny.prompt(4), {"max_tokens": 60, "ignore_eos": True, "speculate": False}


def before_pass(llm, monkeypatch, number, action):
    """Call `action` before the pass with this number. Returns a list that gets every pass."""
    stack, passes = llm.engine.runner.stack, []
    run = stack.run

    def watched(call):
        passes.append(call)
        if len(passes) == number:
            action()
        run(call)

    monkeypatch.setattr(stack, "run", watched)
    return passes


def test_it_makes_way_for_a_newcomer_after_one_pass(sim, monkeypatch):
    newcomer, begun_after = sim.generate(tiny.prompt(4, 1), stream=True, max_tokens=1), []
    passes = before_pass(sim, monkeypatch, 10, lambda: sim.engine.start([newcomer]))
    monkeypatch.setattr(newcomer._task, "begin", lambda: begun_after.append(len(passes)))
    assert len(sim.generate(IDS, **LONG).token_ids) == 60
    assert (begun_after, len(newcomer.result().token_ids)) == ([10], 1)


def test_a_cancel_event_stops_it_though_nobody_wakes_the_worker(sim, monkeypatch):
    cancel = threading.Event()
    passes = before_pass(sim, monkeypatch, 10, cancel.set)
    assert sim.generate(IDS, cancel=cancel, **LONG).finish_reason == "cancelled"
    assert len(passes) == 10


def test_a_reader_that_always_falls_behind_wakes_it_every_time(sim):
    stream = sim.generate(IDS, stream=True, logprobs=0, **LONG)  # so that every token makes a chunk
    task = stream._task

    def read_slowly():
        chunks = 0
        for _ in stream:
            chunks += 1
            while task.sequences and not task.paused:
                time.sleep(0.001)
            time.sleep(0.002)  # for the worker to fall asleep. Asking it would wake it.
        return chunks

    with ThreadPoolExecutor(1) as pool:
        try:
            assert pool.submit(read_slowly).result(timeout=20) == 60
        finally:
            stream.cancel()
