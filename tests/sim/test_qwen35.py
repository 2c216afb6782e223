"""Qwen3.5 against float32 transformers, and where its recurrent state lives."""

import json
from contextlib import closing

import numpy as np
import pytest

from axllm import DeviceError, InputError, ModelError
from axllm.device.drivers import open_devices
from axllm.device.drivers.library import CallList
from axllm.model.folder import describe
from axllm.sim.families import open_layer, open_network
from axllm.sim.sessions import PostSession
from tests.support import assert_matches, tiny
from tests.support.emulator.models import SMALL, compile_model
from tests.support.emulator.tables import BF16

IDS = tiny.prompt(200)
TOLERANCE = 0.1  # in log-probability
STATE_VALUES = 4 * (3 * 160 + 4 * 16 * 24)  # four linear layers' conv and recurrent states
MIB = 1 << 20


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.write_hybrid(tmp_path_factory.mktemp("hybrid") / "tiny")


@pytest.fixture(scope="module")
def network(hybrid):
    return open_network(describe(hybrid, "", None, None, lambda: None))


@pytest.fixture
def check(reference):
    """Compares the logits after each of these prefixes with transformers'."""

    def check_(llm, *lengths, tolerance=TOLERANCE):
        for length in lengths:
            assert_matches(llm.logits(IDS[:length]), reference["qwen3_5"]["text"][str(length)], tolerance)

    return check_


def test_prompts_across_chunk_and_group_edges_and_past_the_prefill_limit(backend, hybrid, reference, check):
    llm = backend(hybrid)
    assert llm.engine.layout.prefill_limit == 144
    for length in reference["qwen3_5"]["text"]:
        llm.reset()
        check(llm, int(length))


@pytest.mark.parametrize("groups", [SMALL, "16:63,255:0,32", "16:255"])
def test_a_growing_prompt_carries_its_state_on(backend, hybrid, check, groups):
    check(backend(hybrid, groups), 1, 2, 3, 15, 17, 33, 50, 81)


@pytest.mark.parametrize(
    "build",
    [
        {"state": "fp16"},
        {"state": "f32"},
        {"linear_groups": 1},
        {"linear_groups": 2},
        {"mrope": False},
        {"linear_mrope": True},
    ],
    ids=str,
)
def test_each_kind_of_build(driver, load, hybrid, check, tmp_path, build):
    check(load(compile_model(hybrid, tmp_path / "build", **build)), 3, 17, 50, 145)


def test_a_checkpoint_nested_as_the_published_ones_are(backend, check, tmp_path):
    check(backend(tiny.write_hybrid(tmp_path / "nested", nested=True)), 50)


def test_int8_weights(load, hybrid, check):
    check(load(hybrid, weights="s8"), 3, 50, tolerance=0.4)


def test_the_state_outlives_layers_that_are_loaded_for_each_pass(driver, load, hybrid, check, tmp_path):
    llm = load(compile_model(hybrid, tmp_path / "build", size=4 * MIB), device_memory=18)
    driver.zero_counts()
    check(llm, 17, 32, 33, 50)
    assert driver["loads"] > 7
    assert driver["peak_bytes"] <= 18 * MIB


def test_a_decode_step_moves_no_state_over_the_link(card, load, tmp_path):
    """So its traffic is the same whatever the size of the state."""

    def bytes_per_step(value_size):
        source = tiny.write_hybrid(tmp_path / f"source{value_size}", linear_value_head_dim=value_size)
        llm = load(compile_model(source, tmp_path / f"build{value_size}"))

        def traffic(tokens):
            llm.reset()
            card.zero_counts()
            llm.generate(IDS[:1], max_tokens=tokens, ignore_eos=True)  # no chunks, whose plan follows the clock
            assert card["prefills"] == 0
            return card["to_device"] + card["to_host"]

        traffic(2)  # checks that run once
        return (traffic(25) - traffic(5)) / 20

    small, large = bytes_per_step(24), bytes_per_step(96)
    assert 0 < small == large < STATE_VALUES * BF16.itemsize / 4


@pytest.mark.parametrize("layers_done", [1, 3, 5])
@pytest.mark.parametrize(("before", "after"), [(32, 33), (17, 32)])
def test_a_failed_call_leaves_the_state_whole(driver, load, hybrid, check, tmp_path, layers_done, before, after):
    llm = load(compile_model(hybrid, tmp_path / "build"))
    stack = llm.engine.runner.stack
    check(llm, before)
    state = np.concatenate(stack.read_state())
    assert state.any()
    assert state.nbytes == STATE_VALUES * BF16.itemsize
    driver.fail(driver.execute, after=layers_done)
    with pytest.raises(DeviceError):
        llm.logits(IDS[:after])
    np.testing.assert_array_equal(np.concatenate(stack.read_state()), state)
    check(llm, after)


def test_the_emulated_driver_refuses_a_state_output_bound_over_its_input(driver, hybrid, tmp_path):
    build = compile_model(hybrid, tmp_path / "build")
    with closing(open_devices([])[0]) as device, device.borrowed():
        program = device.load(build / "qwen2_p16_l0_together.axmodel")
        inputs, outputs = ([device.allocate(x.size, False) for x in side] for side in program.signature[0])
        calls = CallList({"layer 0": program.bind(0, inputs, [outputs[0], inputs[1], outputs[2]])})
        with pytest.raises(DeviceError):
            calls.run()
    assert (driver["violations"], driver["decodes"]) == (1, 0)
    driver["violations"] = 0


def test_the_simulator_takes_the_groups_of_a_hybrid_build(load, hybrid, check, tmp_path):
    build = compile_model(hybrid, tmp_path / "build", "16:99:0,32", linear_groups=1)
    llm = load(hybrid, groups=build)
    assert (llm.engine.layout.limit, llm.engine.layout.prefill_limit) == (99, 48)
    check(llm, 50)
    with pytest.raises(InputError, match="only recurrent layers"):
        load(hybrid, groups=build / "qwen2_p16_l0_together.axmodel")


def zeros_for(session, group):
    return {x.name: np.zeros(x.shape, x.dtype) for x in session.get_inputs(group)}


def test_attention_follows_three_different_rows_of_positions(network, reference):
    x = network.tensors["model.embed_tokens.weight"].read()[IDS[:16]][None]
    causal = np.triu(np.full((1, 16, 16), -65536.0), 1).astype(BF16)
    for layer in range(6):
        session = open_layer(network, layer, [(1, 31), (16, 0)], mrope=True)
        if layer in (2, 5):
            feed = {"mask": causal, "indices": tiny.image_positions().astype(np.uint32)}
        else:
            feed = {"mask": np.ones((1, 16), BF16)}
        x = session.run(None, zeros_for(session, 1) | feed | {"input": x}, shape_group=1)[2]
    for length, recorded in reference["qwen3_5"]["image"].items():
        logits = PostSession(network)(x[0, int(length) - 1][None])[0, : tiny.TOKENS].astype(np.float32)
        assert_matches(logits, recorded, TOLERANCE)


@pytest.mark.parametrize("mask", [[0, 0, 0, 0], [0, 1, 1, 1], [1, 0, 1, 0], [0, 0, -65536, -65536], [1, 2, 0, 0]])
def test_a_linear_layer_refuses_any_mask_but_ones_then_zeros(network, mask):
    session = open_layer(network, 0, [(1, 31), (4, 0)])
    with pytest.raises(ValueError, match="mask"):
        session.run(None, zeros_for(session, 1) | {"mask": np.array([mask], BF16)}, shape_group=1)


def test_only_the_first_of_several_prefill_groups_ignores_the_state(network):
    def reads_state(groups, number):
        session = open_layer(network, 0, groups)
        feed = zeros_for(session, number) | {"mask": np.ones((1, 4), BF16)}
        feed["V_cache"] += 1
        return session.run(None, feed, shape_group=number)[1].any()

    assert [reads_state([(1, 31), (4, 0), (4, 8)], number) for number in (1, 2)] == [False, True]
    assert reads_state([(1, 31), (4, 0)], 1)


def test_an_adapter_is_refused(load, tmp_path):
    llm = load(tiny.write_hybrid(tmp_path / "model", num_hidden_layers=3), groups=SMALL)
    before = llm.logits(IDS[:3])
    with pytest.raises(ModelError, match="Merge it"):
        llm.logits(IDS[:3], adapter=tiny.write_adapter(tmp_path / "adapter", 1))
    llm.reset()
    np.testing.assert_array_equal(llm.logits(IDS[:3]), before)


def test_a_nan_in_a_pad_row_poisons_the_state(network):
    session = open_layer(network, 0, [(1, 31), (4, 0)])
    feed = zeros_for(session, 1) | {"mask": np.array([[1, 1, 0, 0]], BF16)}
    assert np.isfinite(session.run(None, feed, shape_group=1)[1]).all()
    feed["input"][0, 3, 0] = np.nan
    assert np.isnan(session.run(None, feed, shape_group=1)[1]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"mrope_section": [4, 4]}}, "mrope_section"),
        ({"rope_parameters": {"partial_rotary_factor": 2}}, "partial_rotary_factor"),
        ({"linear_num_key_heads": 3}, "uneven"),
        ({"linear_conv_kernel_dim": 5}, "conv1d"),
    ],
)
def test_a_wrong_config_is_named(load, tmp_path, change, message):
    config = tiny.write_hybrid(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        load(config.parent)
