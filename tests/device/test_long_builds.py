"""Builds from Pulsar2 7: long contexts, many groups or very few, and layers whose groups differ."""

import json

import numpy as np
import pytest

from axllm import LLM
from axllm.base.errors import ModelError
from axllm.device.drivers import card as card_driver
from axllm.device.drivers import chip as chip_driver
from axllm.model.axmodel import read_axmodel
from axllm.runtime.slot import Segment
from axllm.scheduler.planner import Planner
from tests.support import tiny
from tests.support.emulator import axmodel
from tests.support.emulator.models import compile_model, hollow_model, pulsar2_groups

BUILDS = {
    "6,000 in chunks of 64": pulsar2_groups(6000, 64, prefill=640, decode_step=512),
    "32,768 in chunks of 512": pulsar2_groups(32768, 512, prefill=2048),
    "one prefill group": "128:6143:6016",
    "decode groups in any order": "256:8191,255,1023,511:0,256,512,768",
    "layers with other lists": ["128:511,6143:0,128,256,640", "128:6143:1024", "128:6143,255,1023:0,384,768"],
}
IDS = tiny.prompt(560)
GREEDY = {"temperature": 0, "ignore_eos": True, "speculate": False}


def logits_along(llm):
    """After a few tokens, after chunks, and after decode steps that cross from one group to the next."""
    return [llm.logits(IDS[:length]) for length in (5, 510, 511, 512, 513, 514, 560)]


@pytest.fixture(scope="module")
def expected(checkpoint, tmp_path_factory):
    with LLM(checkpoint, groups="64:600:0,600", cache_dir=tmp_path_factory.mktemp("empty")) as llm:
        return logits_along(llm)


@pytest.mark.parametrize("name", BUILDS)
def test_a_build_gives_the_simulator_s_logits(driver, load, checkpoint, tmp_path, expected, name):
    llm = load(compile_model(checkpoint, tmp_path / "build", BUILDS[name]))
    np.testing.assert_allclose(logits_along(llm), expected, atol=0.25)
    assert driver["decodes"] < 3 * 30, "prompts are read in chunks"


def test_the_last_rows_of_32768_give_the_simulator_s_logits(driver, load, checkpoint, tmp_path, cold):
    runner = load(compile_model(checkpoint, tmp_path / "build", "64:2047,32767:0,16384,32704")).engine.runner
    slot, ids = runner.new_slot(), IDS[:21]
    for part, first_row in ((ids[:10], 32690), (ids[10:20], 32750), (ids[20:], 32766)):
        shape = runner.costs.chunk(slot.history) if len(part) > 1 else runner.costs.decode(slot.history)
        runner.run(shape, [Segment(slot, part)], first_row)
    np.testing.assert_allclose(runner.logits(padded=True), cold(ids), atol=0.25)


@pytest.mark.parametrize("family", ["hybrid", "windows"])
def test_recurrent_and_sliding_layers_take_lean_groups(driver, load, tmp_path, family):
    source = tmp_path / "checkpoint"
    source.mkdir()
    tiny.write_hybrid(source) if family == "hybrid" else tiny.write_checkpoint(source, "gemma3_text")
    llm = load(compile_model(source, tmp_path / "build", "64:127,6143:0,64,6016", linear_groups=1))
    reference = load(source, groups="256:256:0")
    for ids in (IDS[:140], IDS[:141]):
        reference.reset()
        np.testing.assert_allclose(llm.logits(ids), reference.logits(ids), atol=0.4)


def test_group_numbers_may_have_gaps(driver, load, checkpoint, tmp_path, expected, monkeypatch):
    named = axmodel._value_info
    monkeypatch.setattr(axmodel, "_value_info", lambda tensor, group: named(tensor, (0, 2, 9, 10)[group]))
    folder = compile_model(checkpoint, tmp_path / "build", "128:511,1023:0,640")
    np.testing.assert_allclose(logits_along(load(folder)), expected, atol=0.25)


@pytest.mark.parametrize("declared", [False, True])
def test_layer_numbers_may_be_padded(card, load, checkpoint, tmp_path, cold, declared):
    folder = compile_model(checkpoint, tmp_path / "build")
    for layer in range(3):
        (folder / f"qwen2_p16_l{layer}_together.axmodel").rename(folder / f"qwen2_p16_l{layer:02}_together.axmodel")
    if declared:
        config = {"template_filename_axmodel": "qwen2_p16_l%02d_together.axmodel", "axmodel_num": 3}
        (folder / "config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(load(folder).logits(IDS[:20]), cold(IDS[:20]), atol=0.25)


def test_an_ax637_takes_its_own_build(chip, load, checkpoint, tmp_path, monkeypatch, cold):
    (tmp_path / "chip_type").write_text("AX637_CHIP\n")
    monkeypatch.setattr(chip_driver, "PROC", tmp_path)
    other = compile_model(checkpoint, tmp_path / "model/tiny-ax650")
    compile_model(checkpoint, tmp_path / "model/tiny-AX637", "64:1023:0,64", chip="unknown")
    llm = load(tmp_path / "model", tokenizer=checkpoint)
    assert llm.max_context == 1023
    np.testing.assert_allclose(llm.logits(IDS[:70]), cold(IDS[:70]), atol=0.25)
    with pytest.raises(ModelError, match="this machine runs ax637 builds"):
        load(other)


@pytest.fixture(scope="module")
def hollow(checkpoint, tmp_path_factory):
    """By context. The two have the same groups up to 2,048 rows."""
    sizes = {"layers": 4, "hidden": 64, "width": 16, "vocab": tiny.VOCAB}
    return {
        context: hollow_model(tmp_path_factory.mktemp("m"), checkpoint, groups=pulsar2_groups(context, 256), **sizes)
        for context in (2048, 32768)
    }


def test_a_short_chat_moves_no_more_in_a_long_context(driver, load, hollow):
    def counts(folder):
        driver.zero_counts()
        handles, llm = driver["handles"], load(folder)
        llm.generate(IDS, max_tokens=20, **GREEDY)
        names = ("to_device", "to_host", "copies", "synced", "requests", "prefills", "decodes")
        return {name: driver[name] for name in names} | {"handles": driver["handles"] - handles}

    counts(hollow[2048])  # starts the driver
    assert counts(hollow[32768]) == counts(hollow[2048])


def test_the_driver_describes_only_one_of_the_layers_that_are_alike(card, load, hollow, monkeypatch):
    asked, tensors = [], card_driver._Program._tensors
    monkeypatch.setattr(card_driver._Program, "_tensors", lambda *call: asked.append(call) or tensors(*call))
    load(hollow[32768])
    assert len(asked) == (16 + 127) + 3 + 1  # one layer's groups, the others' first, and the post model's


def test_chats_that_share_passes_weigh_only_the_groups_that_fit_them(card, load, hollow, monkeypatch):
    weighed, pack = set(), Planner._pack
    monkeypatch.setattr(Planner, "_pack", lambda *call: weighed.add(call[1].history) or pack(*call))
    load(hollow[32768]).chat_many([[{"role": "user", "content": text}] for text in "abc"], max_tokens=8, **GREEDY)
    assert {256} <= weighed <= {0, 256}


def test_13000_stored_tokens_go_up_once(card, load, hollow, tmp_path):
    llm = load(hollow[32768])
    chat = [{"role": "system", "content": "~" * 13_000}, {"role": "user", "content": "Lamp?"}]
    llm.precompute(chat[0]["content"])
    llm.reset()
    card.zero_counts()
    usage = llm.chat(chat, max_tokens=1, **GREEDY).usage
    assert usage.cached_tokens > 13_000
    assert len(list((tmp_path / "kv").glob("*.safetensors"))) == 1
    assert (card["prefills"], card["decodes"]) == (4, 0)
    rows, mask, hidden = usage.cached_tokens * 4 * 2 * 16 * 2, 256 * (13_056 + 256) * 2, 256 * 64 * 2
    assert card["to_device"] == rows + mask + hidden + 256 * 4


def test_a_file_may_have_a_group_for_every_64_of_32768_rows(checkpoint, tmp_path):
    hollow_model(tmp_path, checkpoint, groups=pulsar2_groups(32768, 64), layers=1, hidden=64, vocab=tiny.VOCAB)
    assert len(read_axmodel(tmp_path / "qwen2_p128_l0_together.axmodel").signature) == 16 + 511
