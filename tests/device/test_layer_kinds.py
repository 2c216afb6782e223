"""Recurrent and shared-KV layers on the stacks: what a call leaves behind, and the slower routes."""

import numpy as np
import pytest

from axllm.base.errors import DeviceError
from axllm.device.stack import Fault
from axllm.model.config import Config, layer_kinds
from axllm.model.families import find_family
from tests.support import tiny, tiny_gemma4
from tests.support.emulator.models import compile_model

IDS = list(range(20, 59))  # two chunks, and one with pad rows


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    tiny.write_hybrid(folder)
    return folder


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    tiny_gemma4.write_checkpoint(folder)
    return folder


def logits_after(runner, ids):
    """Through chunks, and then two decode steps."""
    slot = runner.new_slot()
    for part in (ids, [7], [8]):
        runner.fill(slot, part)
    return runner.logits().astype(np.float32)


def state_of(stack):
    return b"".join(part.tobytes() for part in stack.read_state())


@pytest.mark.parametrize("family", ["hybrid", "gemma"])
def test_every_route_gives_the_simulator_s_result(backend, load, request, family):
    source = request.getfixturevalue(family)
    expected = logits_after(load(source, backend="sim").engine.runner, IDS)
    runner = backend(source).engine.runner
    for fault in (None, *reversed(Fault)):
        if fault:
            runner.stack.fall_back(fault)
        np.testing.assert_allclose(logits_after(runner, IDS), expected, atol=0.4)
    assert runner.stack.fall_back() is None


@pytest.mark.parametrize("by_row", [False, True])
def test_a_failed_or_undone_call_leaves_the_old_state(driver, load, hybrid, tmp_path, by_row):
    runner = load(compile_model(hybrid, tmp_path, state="f32")).engine.runner
    stack, calls = runner.stack, []
    if by_row:
        assert stack.fall_back(Fault.RECURRENT_PREFILL)
    run = stack.run
    stack.run = lambda call: (calls.append(call), run(call))
    runner.fill(runner.new_slot(), IDS[:30])
    before = state_of(stack)
    run(calls[-1])
    assert state_of(stack) != before
    stack.undo_state()
    assert state_of(stack) == before
    driver.fail(driver.execute, 4)
    with pytest.raises(DeviceError):
        run(calls[-1])
    assert state_of(stack) == before


@pytest.mark.parametrize("family", ["hybrid", "gemma"])
def test_layers_split_over_cards_give_the_same_result(card, load, request, tmp_path, family):
    folder = compile_model(request.getfixturevalue(family), tmp_path)
    expected = logits_after(load(folder).engine.runner, IDS)
    runner = load(folder, devices=[0, 1]).engine.runner
    for _ in range(4):
        np.testing.assert_allclose(logits_after(runner, IDS), expected, atol=0.4)
        runner.stack.fall_back()


def test_keys_are_gathered_from_both_configs():
    vendor = Config({"text_config": {"num_kv_shared_layers": 2}})
    original = Config({"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2})
    assert layer_kinds([vendor, original], 4, None) == [
        (8, False, None),
        (0, False, None),
        (8, False, 0),
        (0, False, 1),
    ]


def test_gemma_4_e2b_needs_no_config():
    kinds = layer_kinds([Config()], 35, find_family("gemma4_text"))
    assert [layer for layer, kind in enumerate(kinds) if not kind.window] == list(range(4, 35, 5))
    assert [kind.kv_source for kind in kinds[14:20]] == [None, 13, 13, 13, 13, 14]
