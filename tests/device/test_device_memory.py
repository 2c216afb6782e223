"""The memory plan, against what the device really holds."""

from types import SimpleNamespace

import pytest

from axllm import DeviceError
from axllm.device.memory import MemoryPlan
from axllm.device.stack import POST
from tests.support import tiny
from tests.support.emulator.models import hollow_model

MIB = 1 << 20


def test_a_model_that_fits_is_loaded_once_although_the_driver_overcounts(driver, load, checkpoint, tmp_path):
    driver["exact_usage"] = 0
    groups = "16:255:0,16,32,48,64,80,96,112,128"
    folder = hollow_model(tmp_path / "model", checkpoint, groups=groups, layers=6, hidden=64, vocab=448, size=16 * MIB)
    llm = load(folder, device_memory=120)
    llm.generate(tiny.prompt(40), max_tokens=5, ignore_eos=True)
    assert driver["loads"] == 7
    assert llm.engine.runner.stack.device_memory == pytest.approx(driver["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("drops", "peak"),
    [
        ([10, 10, 10, 10, 10], 50),
        ([11, 14, 14, 14, 14], 67),  # working memory on top of the files
        ([10, 10, 510, 10, 10], 50),  # another program starts during a load
        ([10, 10, -300, 10, 10], 50),  # or ends
        ([0, 0, 0, 0, 0], 50),  # the driver's figure never changes
    ],
)
def test_models_are_measured_by_the_drop_in_free_memory(tmp_path, drops, peak):
    with open(tmp_path / "model", "wb") as file:
        file.truncate(10 * MIB)
    layers, free = [POST, 0, 1, 2, 3], 2000 * MIB
    device = SimpleNamespace(name="a device", can_reload=True, free_memory=lambda: free)
    plan = MemoryPlan(device, dict.fromkeys(layers, tmp_path / "model"), budget=70 * MIB)
    for layer, drop in zip(layers, drops, strict=True):
        with plan.measuring(layer):
            free -= drop * MIB
        assert plan.keeps(layer)
    assert plan.peak == peak * MIB


def test_a_driver_that_cannot_reload_must_hold_the_whole_model(tmp_path):
    with open(tmp_path / "model", "wb") as file:
        file.truncate(10 * MIB)
    files = dict.fromkeys([POST, 0, 1, 2], tmp_path / "model")
    device = SimpleNamespace(version="2.6.3sp", can_reload=False, free_memory=lambda: None)
    with pytest.raises(DeviceError, match=r"at least 40 MiB.*2\.6\.3sp cannot load layers in turn"):
        MemoryPlan(device, files, budget=35 * MIB)

    plan = MemoryPlan(device, files, budget=45 * MIB)
    assert all(plan.keeps(layer) for layer in files)
    assert plan.make_room(5 * MIB) == []
    with pytest.raises(DeviceError, match="at least 46 MiB"):
        plan.make_room(1 * MIB)  # on top of the first five
