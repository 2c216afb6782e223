"""What a program's own signals and forks do to a loaded model. Each runs in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.emulator import LIVE, read_report
from tests.support.emulator.models import SMALL, hollow_model

INTERRUPTS = """
import itertools, random, signal, sys, time
from axllm import LLM

armed = False

def interrupt(*_):
    if armed:
        raise KeyboardInterrupt

def read_stream():
    with llm.generate([4, 5], stream=True, **options) as stream:
        list(stream)

signal.signal(signal.SIGALRM, interrupt)
llm, options, chance = LLM(sys.argv[1], parallel=2), {"max_tokens": 6, "ignore_eos": True}, random.Random(0)
chat = [{"role": "user", "content": "Hello"}]
talk = llm.conversation(trim=True, **options)
calls = [
    lambda: llm.generate([1, 2, 3], **options),
    lambda: llm.chat_many([chat] * 3, **options),
    lambda: llm.logits([6, 7]),
    read_stream,
    llm.reset,
    lambda: next(talk.send("Hello", stream=True)),
    lambda: talk.prefill("When does the next"),
    lambda: llm.classify(chat, ["yes", "no"]),
    lambda: llm.generate([8] * 40, progress=lambda done, total: None, **options),
]
expected = llm.generate([1, 2, 3], **options).token_ids
for _ in range(1000):
    try:
        armed = True
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 3e-3), 0.05)  # again, if a finalizer swallows it
        while True:
            chance.choice(calls)()
    except KeyboardInterrupt:
        armed = False
    assert llm.generate([1, 2, 3], **options).token_ids == expected
signal.setitimer(signal.ITIMER_REAL, 0)
for call in calls:
    call()
talk.send("Hello")  # on a busy machine, every turn so far may have been interrupted
roles = [message["role"] for message in talk.messages]  # a question stays alone if its reply never began
assert roles[0] == "user" and ("assistant", "assistant") not in itertools.pairwise(roles)
llm.close()
"""

INTERRUPTED_LOADS = """
import gc, itertools, sys, threading
from axllm import LLM

def interrupt_in_turn(frame, event, argument):
    global calls_left
    if event in ("call", "return") and frame.f_back.f_globals["__name__"].startswith("axllm."):
        calls_left -= 1
        if calls_left < 0:
            raise KeyboardInterrupt

def when_loaded(done, total):
    if done == total:
        sys.setprofile(interrupt_in_turn)

for moment in itertools.count():
    calls_left, llm = moment, None
    try:
        llm = LLM(sys.argv[1], progress=when_loaded, skip_check=True)
    except KeyboardInterrupt:
        pass
    sys.setprofile(None)
    if llm:
        break
    gc.collect()
    for thread in set(threading.enumerate()) - {threading.main_thread()}:
        thread.join(20)
        assert not thread.is_alive(), (moment, thread.name)
print(moment)
"""

FORK = """
import asyncio, os, signal, sys, threading
from axllm import LLM, AxllmError

llm, options = LLM(sys.argv[1]), {"max_tokens": 60, "ignore_eos": True}
expected = llm.generate([1, 2, 3], **options).token_ids
stream = llm.generate([1, 2, 3], stream=True, **options)
if sys.argv[2] == "during a reply":
    next(stream)
reading, go_on = threading.Event(), threading.Event()
held = llm.generate([4] * 40, stream=True, progress=lambda *_: reading.set() or go_on.wait(), max_tokens=1)
if sys.argv[2] == "while a thread reads":
    threading.Thread(target=held.result).start()
    reading.wait()

async def read_held():
    async for _ in held:
        pass

if child := os.fork():
    status = os.waitpid(child, 0)[1]
    go_on.set()
    assert status == 0
    assert stream.result().token_ids == expected
else:
    os.environ["AXEMU_REPORT"] = "child"
    signal.alarm(30)  # a child that hangs must not outlive the test
    chat = [{"role": "user", "content": "Hello"}]
    for use in (
        *(lambda: llm.generate([1]), lambda: llm.logits([1]), llm.reset, stream.result),
        *(lambda: llm.prefill(chat), lambda: llm.classify(chat, ["a", "b"]), lambda: llm.chat_many([chat])),
        *(lambda: llm.precompute("Be brief."), lambda: llm.conversation().send("Hello"), lambda: LLM(sys.argv[1])),
        *(held.result, lambda: list(held), lambda: next(held), lambda: asyncio.run(read_held())),
    ):
        try:
            use()
        except AxllmError as error:
            print(error)
    llm.close()
"""

CLOSING_HANDLER = """
import signal, sys
from axllm import LLM

llm = LLM(sys.argv[1])
signal.signal(signal.SIGALRM, lambda *_: stream.close())
for read in (list, lambda stream: stream.result()) * 10:
    stream = llm.generate([1], stream=True, ignore_eos=True, speculate=False)
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    read(stream)
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(stream.reply.finish_reason)
"""


@pytest.fixture
def run(card, tmp_path):
    words = tiny.write_tokenizer(tmp_path / "words")
    model = hollow_model(tmp_path / "model", words, groups=SMALL, layers=2, hidden=64, width=32, vocab=tiny.TOKENS)

    def run_(program, *arguments):
        environment = os.environ | card.environment() | {"AXEMU_REPORT": "parent"}
        command = [sys.executable, "-c", program, model, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        parent = read_report("parent")
        assert not any(parent[name] for name in (*LIVE, "violations"))
        return done.stdout

    return run_


def test_the_model_is_usable_after_each_of_a_thousand_interrupts(run):
    run(INTERRUPTS)


def test_an_interrupt_at_the_end_of_a_load_leaves_no_thread_and_nothing_on_the_device(run):
    assert int(run(INTERRUPTED_LOADS)) > 10


def test_a_signal_handler_can_close_the_stream_that_is_being_read(run):
    assert "cancelled" in run(CLOSING_HANDLER)


@pytest.mark.parametrize("moment", ["idle", "during a reply", "while a thread reads"])
def test_a_forked_child_gets_a_clear_error_and_leaves_the_device_alone(run, moment):
    assert run(FORK, moment).count("process forked") == 14
    child = read_report("child")
    assert (child["models"], child["violations"]) == (3, 0)
    assert child["runtime"]
