"""A recorded list holds all that its calls need as plain words, which the C library's own functions read here."""

import ctypes
import ctypes.util
from pathlib import Path

import numpy as np
import pytest

from axllm import DeviceError
from axllm.device.drivers.library import CallList, Library, Varying


@pytest.fixture
def libc(loop):
    return Library(Path(ctypes.util.find_library("c")), {"memcmp": (ctypes.c_int32,)})


def test_arguments_and_structs_follow_the_pass(libc):
    expected = np.zeros(3, np.int64)
    struct = [7, Varying(100, per_start=8), 5 + Varying(per_real=3)]
    calls = CallList({"layer 0": [libc.record("memcmp", expected.ctypes.data, struct, Varying(24))]})
    for start, real in [(0, 1), (1, 1), (9, 4), (2, 1)]:
        expected[:] = 7, 100 + 8 * start, 5 + 3 * real
        calls.run(start, real)
        with pytest.raises(DeviceError):
            calls.run(start + 1, real)


def test_the_first_call_that_fails_names_its_place(libc):
    same, different = (libc.record("memcmp", [1], [other], 8) for other in (1, 2))
    with pytest.raises(DeviceError, match="Running layer 1 failed: memcmp returned"):
        CallList({"layer 0": [same], "layer 1": [same, different], "layer 2": [different]}).run()
