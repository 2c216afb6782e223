"""What the files' headers are good for: types that drivers leave out, early refusals, inspect and the simulator."""

import json
import shutil

import numpy as np
import pytest

from axllm import InputError, ModelError
from tests.support import assert_close, axllm, runs_on, tiny
from tests.support.emulator.axmodel import read_model, write_model
from tests.support.emulator.models import EMBEDDINGS, compile_model
from tests.support.emulator.tables import Group, layer_group, post_group

IDS = tiny.prompt(40)
LAYER = "qwen2_p16_l1_together.axmodel"


@runs_on("driver", [], when_slow=["chip", "card"])
def test_a_chat_with_the_real_model_where_bf16_has_no_type(driver, load, smol, reference, tmp_path):
    driver["reports_bf16"] = 0
    llm = load(compile_model(smol, tmp_path / "model", "64:255:0,64,128"), backend="native")
    conversation = llm.conversation()
    for turn in reference["chat"]:
        reply = conversation.send(turn["question"], max_tokens=7, temperature=0, logprobs=True)
        assert reply.token_ids == turn["ids"]
        logprobs = [token.logprob for token in reply.logprobs]
        np.testing.assert_allclose(logprobs, turn["logprobs"], atol=0.3, rtol=0)
    assert reply.usage.cached_tokens > 50


def test_encrypted_files_run_only_where_the_driver_tells_their_type(driver, load, compiled, cold, monkeypatch):
    monkeypatch.setattr("axllm.model.axmodel._header", lambda model: None)  # the emulated driver has no cipher
    with pytest.raises(ModelError, match="neither the file nor the driver tells the type"):
        load(compiled)
    driver["reports_bf16"] = 1
    assert_close(load(compiled).logits(IDS), cold(IDS))


def test_a_folders_name_tells_the_chip_where_its_files_do_not(card, load, compiled, tmp_path, monkeypatch):
    folder = shutil.copytree(compiled, tmp_path / "tiny-ax630c")
    load(folder).close()
    card.zero_counts()
    monkeypatch.setattr("axllm.model.axmodel._header", lambda model: None)
    with pytest.raises(ModelError, match="built for an ax630c, but this machine runs ax650"):
        load(folder)
    assert card["loads"] == 0


def in_fp16(folder):
    sides = layer_group(1, 255, 64, 32)
    sides = ([x if x.name == "indices" else x._replace(dtype=np.dtype("f2")) for x in side] for side in sides)
    write_model(folder / LAYER, [Group(*sides)], {})


def for_another_chip(folder):
    write_model(folder / LAYER, [layer_group(1, 255, 64, 32)], {}, chip="ax630c")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (in_fp16, "Layer 1.* is fp16, but only bf16"),
        (for_another_chip, "AX630C"),
        (lambda x: write_model(x / LAYER, [layer_group(1, 255, 96, 32)], {}), "Layer 1.*two builds are mixed"),
        (lambda x: write_model(x / LAYER, [layer_group(0, 255, 64, 32)], {}), "Layer 1 has no 'indices'"),
        (lambda x: write_model(x / LAYER, [layer_group(16, 0, 64, 32)], {}), "Layer 1 has no decode group"),
        (lambda x: write_model(x / "qwen2_post.axmodel", [post_group(96, 448)], {}), "post model.*another model's"),
        (lambda x: (x / EMBEDDINGS).write_bytes(bytes(128 * 400)), "embedding file.*448 rows of 64"),
    ],
)
@pytest.mark.parametrize("backend", ["native", "axengine"])
def test_a_wrong_build_never_reaches_a_driver(card, load, compiled, tmp_path, damage, message, backend):
    damage(shutil.copytree(compiled, tmp_path / "model"))
    with pytest.raises(ModelError, match=message):
        load(tmp_path / "model", backend=backend)
    assert card["loads"] == 0


def test_inspect_tells_the_same_without_a_driver(use_driver, checkpoint, tmp_path):
    folder = compile_model(checkpoint, tmp_path / "model", "16:127,255:0,64", size=2 << 20)
    desktop = json.loads(axllm("inspect", folder, "--json").stdout)
    prefill = [{"chunk": 16, "history": 0}, {"chunk": 16, "history": 64}]
    assert desktop["groups"] == [
        {"layers": [0, 1, 2], "sliding_window": None, "decode": [127, 255], "prefill": prefill}
    ]
    assert (desktop["context_limit"], desktop["prefill_limit"], desktop["compiled"]["chip"]) == (255, 80, "ax650")
    assert "3 layers: decode on 127, 255; 16 rows on 0, 64" in axllm("inspect", folder).stdout

    use_driver("card")
    board = json.loads(axllm("inspect", folder, "--json").stdout)
    assert desktop["memory_mib"].pop("device_at_least") == pytest.approx(board["memory_mib"].pop("device_total"), 0.05)
    del desktop["not_loaded"], board["backend"], board["device"]
    assert desktop == board


def test_inspect_reads_one_file_of_any_kind(compiled, tmp_path):
    write_model(tmp_path / "alone.axmodel", [post_group(8, 100)], {}, chip="ax630c")
    alone = json.loads(axllm("inspect", "alone.axmodel", "--json").stdout)
    assert (alone["inputs"], alone["outputs"]) == ({"input": "bfloat16 [1, 1, 8]"}, {"output": "bfloat16 [1, 1, 100]"})
    assert (alone["compiled"]["chip"], alone["compiled"]["npu_cores"]) == ("ax630c", 2)

    layer = json.loads(axllm("inspect", compiled / LAYER, "--json").stdout)
    assert (layer["shape_groups"], layer["context_limit"]) == (len(read_model(compiled / LAYER)[0]), 255)


def test_the_simulator_takes_a_builds_groups(load, checkpoint, cold, tmp_path):
    def groups(llm):
        layout = llm.engine.layout
        return [sorted((x.rows, x.history) for x in layout.layer_types[kind].groups) for kind in layout.type_of]

    small, large = [(1, 99), (8, 0)], [(1, 99), (8, 0), (8, 24)]
    folder = compile_model(checkpoint, tmp_path / "builds/a", ["8:99:0,24", "8:99:0", "8:99:0,24"])
    llm = load(checkpoint, groups=str(folder))
    assert groups(llm) == [large, small, large]
    assert_close(llm.logits(IDS), cold(IDS))
    assert groups(load(checkpoint, groups="builds")) == [large, small, large]
    assert groups(load(checkpoint, groups=folder / "qwen2_p8_l1_together.axmodel")) == [small] * 3

    shutil.copytree(folder, tmp_path / "builds/b")
    with pytest.raises(InputError, match="holds 2 builds"):
        load(checkpoint, groups="builds")
    with pytest.raises(ModelError, match="groups cannot be read"):
        load(checkpoint, groups=folder / "tokenizer.json")
