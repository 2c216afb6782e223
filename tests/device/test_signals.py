"""A program that uses the library is sent a signal that would kill it."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.emulator import LIVE, read_report
from tests.support.emulator.models import SMALL, hollow_model

OPENING = """
import ctypes, os, resource, signal, sys, threading, time
from axllm import LLM

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
model, number = sys.argv[1], int(sys.argv[2])
signal.signal(number, signal.SIG_DFL)

def send():
    os.kill(os.getpid(), number)
"""
IDLE = "llm, other = LLM(model), LLM(model); send(); time.sleep(60)"
MOMENTS = {
    "during replies": """
llm = LLM(model)
threading.Timer(0.05, send).start()
while True:
    llm.generate([1, 2, 3], ignore_eos=True, temperature=1)
""",
    "between two files of a load": "llm = LLM(model, progress=lambda done, _: done == 1 and send()); time.sleep(60)",
    "loaded by a thread while the main one is in C": """
def work():
    llm = LLM(model)
    send(), send()
    time.sleep(60)
threading.Thread(target=work, daemon=True).start()
mutex = ctypes.create_string_buffer(64)
for _ in range(2):
    ctypes.CDLL(None).pthread_mutex_lock(mutex)
""",
    "after a forked child got one": """
llm = LLM(model)
if not (child := os.fork()):
    send()
    os._exit(1)
assert os.waitpid(child, 0)[1] == number
llm.generate([1], max_tokens=50)
print("survived", flush=True)
send()
time.sleep(60)
""",
    "after a handler has come and gone": """
with LLM(model):
    signal.signal(number, print)
signal.signal(number, signal.SIG_DFL)
llm = LLM(model)
send()
time.sleep(60)
""",
}


@pytest.fixture
def run(tmp_path):
    words = tiny.write_tokenizer(tmp_path / "words")
    model = hollow_model(tmp_path / "model", words, groups=SMALL, layers=2, hidden=64, width=32, vocab=tiny.TOKENS)

    def run_(driver, program, number=signal.SIGTERM):
        environment = os.environ | driver.environment() | {"AXEMU_REPORT": "report"}
        command = [sys.executable, "-c", OPENING + program, model, str(int(number))]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.stderr == ""
        report = read_report("report")
        assert report["loads"] and not any(report[name] for name in (*LIVE, "violations"))
        return done

    return run_


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT])
def test_the_device_is_released_and_the_process_dies_of_the_signal(card, run, number):
    assert run(card, IDLE, number).returncode == -number


@pytest.mark.parametrize("moment", MOMENTS)
def test_at_any_moment(driver, run, moment):
    done = run(driver, MOMENTS[moment])
    assert done.returncode == -signal.SIGTERM
    assert ("survived" in done.stdout) == ("forked" in moment)


@pytest.mark.parametrize(
    "program",
    [
        "signal.signal(number, signal.SIG_IGN); llm = LLM(model)",
        "signal.signal(number, lambda *_: None); llm = LLM(model)",
        "llm = LLM(model); signal.signal(number, lambda *_: None); llm.close(); llm = LLM(model)",
        "libc = ctypes.CDLL(None); libc.signal(number, libc.getpid); llm = LLM(model)",
    ],
    ids=["ignored", "set before", "set after", "set by C"],
)
def test_the_programs_own_handler_is_left_alone(card, run, program):
    assert run(card, f"{program}; send(); llm.generate([1], max_tokens=50)").returncode == 0
