"""The checks on recurrent and shared layers, against builds that have the faults that a real one might."""

import shutil
import sys

import pytest
from safetensors.numpy import load_file, save_file

from axllm import DeviceError
from axllm.api.settings import Settings
from axllm.cli import doctor
from axllm.cli.doctor import conclusion
from tests.support import assert_close, tiny, tiny_gemma4
from tests.support.emulator.models import compile_model
from tests.support.sharing import with_cheap_chunks

GROUPS = "8:47:0,8,24"
RECURRENT_FAULTS = {
    "pad rows": {"pad_rows_count": True},
    "state in chunks": {"linear_groups": 1, "ignores_state": True},
}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.write_hybrid(tmp_path_factory.mktemp("hybrid") / "tiny")


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    return tiny_gemma4.write_checkpoint(tmp_path_factory.mktemp("gemma4") / "tiny")


def examine(model, reference=None):
    return {x.check: x for x in doctor.examine(str(model), Settings(), reference and str(reference))}


@pytest.mark.parametrize("flags", [{}, {"linear_groups": 1, "state": "f32", "noise": 0.02}])
def test_a_sound_hybrid_build_passes(card, hybrid, tmp_path, flags):
    found = examine(compile_model(hybrid, tmp_path / "model", GROUPS, **flags), None if flags else hybrid)
    assert [found[check].status for check in RECURRENT_FAULTS] == ["ok", "ok"]
    assert conclusion(list(found.values())).startswith("Ready."), found


@pytest.mark.parametrize("check", RECURRENT_FAULTS)
def test_a_recurrent_fault_is_named_and_avoided(card, load, hybrid, tmp_path, caplog, check):
    model, ids = compile_model(hybrid, tmp_path / "model", GROUPS, **RECURRENT_FAULTS[check]), tiny.prompt(21)
    found = examine(model)
    assert [name for name in RECURRENT_FAULTS if found[name].status == "note"] == [check]
    assert conclusion(list(found.values())).startswith("Ready."), found

    def after_a_padded_chunk(llm):
        with_cheap_chunks(llm).logits(ids[:5])
        return llm.logits(ids)

    expected = load(hybrid).logits(ids)
    assert_close(after_a_padded_chunk(load(model)), expected)
    assert "token by token" in caplog.text
    with pytest.raises(AssertionError):
        assert_close(after_a_padded_chunk(load(model, skip_check=True)), expected)


def test_the_axengine_backend_is_checked_too(load, hybrid, tmp_path, caplog, monkeypatch):
    from tests.support import fake_axengine

    monkeypatch.setitem(sys.modules, "axengine", fake_axengine)
    load(compile_model(hybrid, tmp_path / "model", GROUPS, pad_rows_count=True), backend="axengine")
    assert "token by token" in caplog.text


@pytest.mark.parametrize("applied_by", ["host", "post model"])
def test_a_sound_gemma4_build_passes(card, gemma4, tmp_path, applied_by):
    found = examine(compile_model(gemma4, tmp_path / "model", GROUPS, post_caps=applied_by != "host"), gemma4)
    assert found["shared KV"].status == found["reference"].status == "ok"
    assert f"the {applied_by} caps" in found["soft cap"].detail
    assert conclusion(list(found.values())).startswith("Ready."), found


def test_rounding_is_not_taken_for_a_shared_kv_fault(card, load, gemma4, tmp_path, caplog):
    load(compile_model(gemma4, tmp_path / "model", GROUPS, noise=0.02))
    assert not caplog.text


@pytest.mark.parametrize("groups", ["decode", "prefill"])
def test_shared_layers_that_misread_are_refused(card, load, gemma4, tmp_path, groups):
    model = compile_model(gemma4, tmp_path / "model", GROUPS, shared_fault=groups)
    with pytest.raises(DeviceError, match="another layer's K and V"):
        load(model)
    assert "shared layers" in conclusion(list(examine(model).values()))


def test_a_misreading_that_all_groups_share_shows_against_the_checkpoint(card, gemma4, tmp_path):
    model = compile_model(gemma4, tmp_path / "model", GROUPS, shared_fault="both")
    assert "is layer 4 " in examine(model, gemma4)["reference"].detail


def test_layers_that_spoil_a_shared_buffer_get_their_own(card, load, gemma4, tmp_path, caplog):
    model, ids = compile_model(gemma4, tmp_path / "model", GROUPS, shared_fault="overwrites"), tiny.prompt(21)
    assert examine(model)["shared KV"].status == "note"
    expected = load(gemma4).logits(ids)
    assert_close(load(model).logits(ids), expected)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    with pytest.raises(AssertionError):
        assert_close(load(model, skip_check=True).logits(ids), expected)


@pytest.mark.parametrize(
    ("family", "tensor", "named"),
    [
        ("hybrid", "layers.1.linear_attn.out_proj", "layer 1"),
        ("hybrid", "layers.2.self_attn.k_proj", "layer 2"),
        ("gemma4", "layers.5.self_attn.o_proj", "layer 5"),
        ("gemma4", "embed_tokens_per_layer", "the per-layer input"),
    ],
)
def test_the_reference_names_the_part_that_differs(card, request, tmp_path, family, tensor, named):
    source = request.getfixturevalue(family)
    other = shutil.copytree(source, tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    tensors[f"model.{tensor}.weight"] = tensors[f"model.{tensor}.weight"][::-1].copy()
    save_file(tensors, other / "model.safetensors")
    assert f"is {named} " in examine(compile_model(source, tmp_path / "model", GROUPS), other)["reference"].detail
