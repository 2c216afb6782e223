"""Several users of one device: models in different threads, and a forked child."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from axllm.device.drivers import open_devices
from axllm.device.drivers.process import inside_driver
from axllm.model import axmodel
from tests.support import assert_close, tiny
from tests.support.processes import run_python


def test_closing_a_model_releases_only_its_own(driver, load, compiled, cold):
    first = load(compiled)
    with closing(open_devices([])[0]) as encoder:
        data = np.arange(256, dtype=np.uint8)
        with encoder.borrowed():
            buffer = encoder.allocate(256, output=False)
            encoder.write(buffer, 0, data)
        before = driver.live()
        load(compiled).close()
        assert driver.live() == before
        assert_close(first.logits(tiny.prompt(20)), cold(tiny.prompt(20)))
        first.close()
        with encoder.borrowed():
            assert np.array_equal(encoder.read(buffer, 0, 256), data)


def test_models_load_run_and_close_in_several_threads(driver, load, compiled, cold):
    def logits(length):
        with load(compiled) as llm:
            return llm.logits(tiny.prompt(length))

    lengths = [9, 14, 20, 27, 33, 40]
    with ThreadPoolExecutor(3) as pool:
        for length, found in zip(lengths, list(pool.map(logits, lengths)), strict=True):
            assert_close(found, cold(tiny.prompt(length)))


def test_one_thread_has_the_device_at_a_time(driver):
    entered = threading.Event()

    def borrow():
        with second.borrowed():
            entered.set()

    with closing(open_devices([])[0]) as first, closing(open_devices([])[0]) as second:
        thread = threading.Thread(target=borrow)
        with first.borrowed():
            thread.start()
            assert inside_driver()
            assert not entered.wait(0.1)
        thread.join()
        assert entered.is_set()
        assert not inside_driver()


FORK = """
import atexit, os, signal, sys, threading
from axllm import DeviceError
from axllm.device.drivers import open_devices
from tests.support.emulator import LIVE, read_report

(device,) = open_devices([])
atexit.register(device.close)
with device.borrowed():
    device.allocate(256, output=False)
busy, done = threading.Event(), threading.Event()

def hold():
    with device.borrowed():
        busy.set()
        done.wait()

if sys.argv[1] == "busy":
    threading.Thread(target=hold).start()
    busy.wait()
if not os.fork():
    signal.alarm(20)
    for attempt in (lambda: open_devices([]), lambda: device.borrowed().__enter__()):
        try:
            attempt()
        except DeviceError as error:
            print(error)
    sys.exit()
status = os.wait()[1]
done.set()
assert status == 0
left_by_child = read_report("report")
device.close()
print(sum(left_by_child[name] for name in LIVE))
"""


@pytest.mark.parametrize("state", ["idle", "busy"])
def test_a_forked_child_leaves_the_device_alone(driver, state, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    *errors, still_held = run_python(driver, FORK, state).stdout.splitlines()
    assert len(errors) == 2
    assert all("before this process forked" in error for error in errors)
    assert int(still_held) >= 2  # the buffer and the driver itself, when the child's exit handlers had run


def test_each_header_is_parsed_once(driver, load, compiled, monkeypatch):
    parsed, parse = [], axmodel._header
    monkeypatch.setattr(axmodel, "_header", lambda model: parsed.append(1) or parse(model))
    load(compiled)
    assert len(parsed) == len(list(compiled.glob("*.axmodel")))
