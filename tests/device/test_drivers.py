"""The bindings against the real libraries' habits: missing types, split NPUs, prints, and one start per process."""

import base64
import json
import signal
from contextlib import closing

import numpy as np
import onnx
import pytest

from axllm import DeviceError
from axllm.device.drivers import open_devices
from axllm.device.drivers.base import SplitNpuError
from tests.support import assert_close, axllm, tiny
from tests.support.emulator.axmodel import HOLLOW_LAYER, write_model
from tests.support.emulator.models import compile_model
from tests.support.emulator.tables import BF16, Group, Tensor
from tests.support.processes import run_python

IDS = tiny.prompt(20)


def test_an_emulated_file_is_sparse_onnx_with_numbered_names(tmp_path):
    group = Group([Tensor("pixels", (1, 8, 8, 3), np.dtype("u1"))], [Tensor("features", (1, 4, 6), BF16)])
    write_model(tmp_path / "a.axmodel", [group, group], {}, size=4 << 20)
    model, stat = onnx.load(tmp_path / "a.axmodel", format="protobuf"), (tmp_path / "a.axmodel").stat()
    assert (model.producer_name, [node.op_type for node in model.graph.node]) == ("Pulsar2", ["neu mode"] * 2)
    assert [x.name for x in model.graph.output] == ["features", "features_1"]
    assert 512 * stat.st_blocks < len(model.graph.initializer[0].raw_data) < stat.st_size == 4 << 20


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"pixels_1", b"pixels_2"), (b"_1\x28\x01", b"_1\x28\x00"), (b"_b1_", b"_b2_"), (b"0_params", b"9_params")],
    ids=["a tensor", "its group", "the code", "the weights"],
)
def test_a_file_does_not_load_if_its_extra_data_misnames(driver, tmp_path, old, new):
    """On such files the vendor's engine crashes, or takes all groups for one."""
    group = Group([Tensor("pixels", (1, 8), BF16)], [Tensor("features", (1, 4), BF16)])
    write_model(path := tmp_path / "a.axmodel", [group, group], {}, HOLLOW_LAYER)
    extra = onnx.load(path, format="protobuf").metadata_props[0].value.encode()
    with closing(open_devices([])[0]) as device:
        assert len(device.load(path).signature) == 2
        path.write_bytes(path.read_bytes().replace(extra, base64.b64encode(base64.b64decode(extra).replace(old, new))))
        with pytest.raises(DeviceError):
            device.load(path)


@pytest.mark.parametrize("reports_bf16", [False, True])
def test_a_tensor_without_a_type_still_has_its_size(driver, tmp_path, reports_bf16):
    driver["reports_bf16"] = reports_bf16
    groups = [
        Group([Tensor("a", (1, rows), BF16), Tensor("b", (rows,), np.dtype("f2"))], [Tensor("c", (3,), np.dtype("f4"))])
        for rows in (5, 7)
    ]
    write_model(tmp_path / "a.axmodel", groups, {}, HOLLOW_LAYER)
    with closing(open_devices([])[0]) as device:
        inputs, outputs = device.load(tmp_path / "a.axmodel").signature[1]
    assert inputs == [("a", (1, 7), BF16 if reports_bf16 else None, 14), ("b", (7,), None, 14)]
    assert outputs == [("c", (3,), np.float32, 12)]


@pytest.mark.parametrize(("mode", "fits"), [(1, 1), (2, 2), (3, 2)])
def test_a_split_npu_is_named_as_the_cause(driver, load, checkpoint, cold, tmp_path, mode, fits):
    driver["npu_mode"] = mode
    with pytest.raises(DeviceError, match=rf"NPU is split \(VNPU mode {mode}\).* {fits + 1} cores") as caught:
        load(compile_model(checkpoint, tmp_path / "large", cores=fits + 1))
    assert ("maix_npu_ai_isp" in str(caught.value)) == (driver.kind == "chip")
    assert_close(load(compile_model(checkpoint, tmp_path / "small", cores=fits)).logits(IDS), cold(IDS))


def test_a_split_npu_is_not_blamed_for_other_failures(driver, checkpoint, tmp_path):
    driver["npu_mode"], driver["capacity"] = 1, 100
    (tmp_path / "damaged.axmodel").write_bytes(b"not a model")
    too_large = compile_model(checkpoint, tmp_path / "model", cores=1) / "qwen2_post.axmodel"
    with closing(open_devices([])[0]) as device:
        for path in (too_large, tmp_path / "damaged.axmodel"):
            with pytest.raises(DeviceError, match="returned 0x") as caught:
                device.load(path)
            assert not isinstance(caught.value, SplitNpuError)


def test_an_engine_that_frees_our_outputs_never_reloads_a_layer(chip, load, checkpoint, cold, tmp_path):
    chip["old_engine"] = 1
    folder = compile_model(checkpoint, tmp_path / "model", size=1 << 20)
    with pytest.raises(DeviceError, match=r"2\.6\.3sp"):
        load(folder, device_memory=3.5)
    assert_close(load(folder, device_memory=5).logits(IDS), cold(IDS))


OPEN_THRICE = """
import weakref
from axllm import DeviceError
from axllm.device.drivers import open_devices

left_open = []
weakref.finalize(open_devices, lambda: left_open[0].close())  # this exit handler runs after the runtime's
for _ in range(2):
    try:
        open_devices([])[0].close()
    except (DeviceError, KeyboardInterrupt) as error:
        print(repr(error))
left_open += open_devices([])
"""


@pytest.mark.parametrize(
    ("settings", "printed"),
    [
        ({}, ""),
        ({"axclInit": 0}, "axcl/axcl_logs.txt"),
        ({"axclInit": 0, "fail_signal": int(signal.SIGINT)}, "KeyboardInterrupt"),
    ],
)
def test_the_cards_runtime_starts_once_and_stops_last(card, settings, printed):
    stdout = run_python(card, OPEN_THRICE, **settings).stdout
    assert printed in stdout
    assert len(stdout.splitlines()) == bool(printed)


FAIL_AFTER_LOADING = """
import ctypes, sys, threading, axllm
from axllm.device.drivers.process import c_prints_to_stderr

with c_prints_to_stderr():
    thread = threading.Thread(target=print, args=["another thread"], kwargs={"flush": True})
    thread.start()
    thread.join()
try:
    axllm.LLM(sys.argv[1], skip_check=True).logits([1, 2, 3])
except axllm.DeviceError as error:
    print(error, file=sys.stderr)
ctypes.CDLL(None).puts(b"the program's own C code")
"""


def test_a_drivers_prints_go_to_stderr_and_all_others_stay(driver, compiled):
    call = "AX_ENGINE_CreateHandleV2" if driver.kind == "chip" else driver.execute
    done = run_python(driver, FAIL_AFTER_LOADING, compiled, **{call: 1})
    assert done.stdout == "another thread\nthe program's own C code\n"
    assert f"[E][{call}]" in done.stderr
    assert ("axcl_logs.txt" in done.stderr) == (driver.kind == "card")


def test_doctor_prints_valid_json_without_a_card(card):
    done = axllm("doctor", "--json", env=card.environment(cards=0) | {"LD_LIBRARY_PATH": ""}, status=1)
    assert "axcl_logs.txt" in json.dumps(json.loads(done.stdout))
    assert "[E][axclInit]" in done.stderr
