"""`axllm doctor`: what it finds, its last line, and its report when the driver does not start."""

import importlib.util
import json
import os
import subprocess
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from axllm.api.engine import Engine
from axllm.api.settings import Settings
from axllm.cli import doctor
from axllm.cli import doctor_checks as driver_check
from axllm.cli.doctor import conclusion
from axllm.device.encoder import DeviceEncoder
from tests.support import axllm, tiny, tiny_qwen3_asr, tiny_qwen_vl
from tests.support.emulator.models import SMALL, compile_model
from tests.support.vision_builds import BYTES, replace_encoder, vision_build


def examine(model=None, reference=None, **settings):
    """Without the driver's trial start, which takes a process, or the host's settings. Other tests cover those."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver_check, "_fatal_start", lambda kind: None)
        patch.setattr(doctor, "check_host", tuple)
        return list(doctor.examine(model and str(model), Settings(**settings), reference and str(reference)))


def conclude(*models, **settings):
    return conclusion(examine(*models, **settings))


def card_library(folder, start):
    """A card's library whose axclInit runs this C code."""
    folder.mkdir()
    headers = "".join(f"#include <{name}.h>\n" for name in ("signal", "stdio", "stdlib", "unistd"))
    source = f"{headers}int axclInit(const char *config) {{ {start} }}\nint axclFinalize(void) {{ return 0; }}"
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", folder / "libaxcl_rt.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return {"AXLLM_DRIVER_DIR": str(folder)}


def test_only_a_model_on_a_device_is_called_ready(use_driver, checkpoint, compiled):
    assert "no driver was found" in conclude()
    assert "works on the simulator" in conclude(checkpoint, groups=SMALL)
    assert conclude(compiled).startswith("Not ready. The model did not load")
    use_driver("chip")
    assert "No model was tested" in conclude()
    assert "works on the simulator" in conclude(checkpoint, groups=SMALL)
    assert conclude(compiled).startswith("Ready.")


@pytest.mark.parametrize(("fault", "cause"), [("drop_copies", "loses data"), ("plain_masks", "results are wrong")])
def test_the_verdict_names_the_earliest_fault(card, compiled, fault, cause):
    card[fault] = 1
    said = conclude(compiled)
    assert said.startswith("Not ready.")
    assert cause in said


def test_another_checkpoint_is_not_blamed_on_the_device(card, compiled, tmp_path):
    assert "its checkpoint" in conclude(compiled, tiny.write_checkpoint(tmp_path / "other", seed=5))


def statuses(findings):
    return {finding.check: finding.status for finding in findings}


def negate(checkpoint, part):
    """Changes the weights with this in their names, and no others."""
    path = checkpoint / "model.safetensors"
    save_file({name: -x if part in name else x for name, x in load_file(path).items()}, path)
    return checkpoint


def encoder_findings(build, *references):
    """For each reference. Without the layers' checks, which take most of the time."""
    with closing(Engine(build, Settings(skip_check=True), embeds=None)) as engine:
        return [list(doctor._encoders(engine, str(reference))) for reference in references]


def test_an_image_encoder_is_compared_with_its_checkpoint(card, tmp_path):
    original, other = (tiny_qwen_vl.write_checkpoint(tmp_path / name, "qwen3_vl") for name in ("original", "other"))
    negate(other, "deepstack_merger_list.0.linear_fc2")  # the main output stays the same
    same, changed = encoder_findings(compile_model(original, tmp_path / "build", "64:127:0"), original, other)
    assert {statuses(same)[check] for check in ("pictures", "a later picture", "encoder's reference")} == {"ok"}
    assert [x.check for x in changed if x.status == "FAILED"] == ["encoder's reference"]
    assert "its checkpoint" in conclusion(changed)


def test_audio_encoders_are_compared_with_their_checkpoint(card, tmp_path):
    original, other = (tiny_qwen3_asr.write_checkpoint(tmp_path / name) for name in ("original", "other"))
    build = tiny_qwen3_asr.write_build(original, tmp_path / "build")
    same, changed = encoder_findings(build, original, negate(other, "conv_out"))
    assert statuses(same)["encoder's reference"] == "ok"
    assert [x.check for x in changed if x.status == "FAILED"] == ["encoder's reference"]


@pytest.mark.parametrize("fault", ["truncated", "another model's", "blind"])
def test_a_faulty_image_encoder_is_found_though_text_works(card, checkpoint, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(doctor, "find_spec", lambda name: None)  # axengine's run takes a process
    build = vision_build(checkpoint, tmp_path / "build", "SmolVLM", groups="64:127:0")
    if fault == "truncated":
        os.truncate(build / "encoder.axmodel", 300)
    elif fault == "blind":
        run = DeviceEncoder._run
        monkeypatch.setattr(DeviceEncoder, "_run", lambda self, inputs: run(self, [np.zeros_like(inputs[0])]))
    else:
        replace_encoder(build, BYTES, hidden=48)
    assert conclude(build).startswith("Not ready. Text works, but pictures do not.")


def test_each_adapter_is_tried(card, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "find_spec", lambda name: None)
    build = compile_model(checkpoint, tmp_path / "build", rank=4)
    adapters = {f"rank {rank}": tmp_path / str(rank) for rank in (4, 8)}
    for rank in (4, 8):
        tiny.write_adapter(tmp_path / str(rank), seed=1, rank=rank)
    findings = examine(build, adapters=adapters)
    assert [x.status for x in findings if x.check == "adapter"] == ["ok", "FAILED"]
    assert "not with every adapter" in conclusion(findings)


@pytest.mark.parametrize(("check", "command"), [("speech", "transcribe"), ("embeddings", "embed"), ("limits", "chat")])
def test_the_last_line_names_the_command_that_suits_the_model(check, command):
    passed = [doctor.Finding(name, "ok", "") for name in ("load", check)]
    assert f"axllm {command} MODEL" in conclusion(passed)
    assert f"axllm {command} MODEL" in conclusion([*passed, doctor.Finding("simulator", "note", "")])
    assert conclusion([*passed, doctor.Finding("masks with branches", "FAILED", "")]).startswith(f"Ready to {command}.")


def test_the_report_gives_the_limits_and_ends_with_the_verdict(chip, checkpoint, tmp_path):
    model = compile_model(checkpoint, tmp_path / "model", "16:255:0,16")
    report = json.loads(axllm("doctor", model, "--json").stdout)
    assert report["ok"] is True
    assert all(check.keys() == {"check", "status", "detail"} for check in report["checks"])
    (limits,) = (check["detail"] for check in report["checks"] if check["check"] == "limits")
    assert "255 tokens; past 32," in limits
    assert axllm("doctor", model).stdout.splitlines()[-1] == report["verdict"]


@pytest.mark.parametrize(
    ("start", "detail"),
    [
        ('puts("no such device"); return -1;', "axclInit"),
        ('puts("no such device"); exit(0);', "no such device"),
        ("raise(SIGKILL);", "Killed"),
    ],
)
def test_the_report_is_json_however_the_driver_fails_to_start(compiled, tmp_path, start, detail):
    env = card_library(tmp_path / "driver", start)
    report = json.loads(axllm("doctor", compiled, "--json", env=env, status=1).stdout)
    (failure,) = (check for check in report["checks"] if check["check"] == "card")
    assert (report["ok"], failure["status"]) == (False, "FAILED")
    assert detail in failure["detail"]
    assert "could not open the NPU" in report["verdict"]


def test_a_driver_that_hangs_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("AXLLM_DRIVER_DIR", card_library(tmp_path / "driver", "pause();")["AXLLM_DRIVER_DIR"])
    monkeypatch.setattr(driver_check, "_START_SECONDS", 1)
    *_, last = doctor.examine(None, Settings(), None)
    assert (last.status, "did not start within" in last.detail) == ("FAILED", True)


def test_an_unforeseen_error_becomes_a_finding(card, compiled, monkeypatch):
    def fail(device):
        raise OSError("no such ioctl")

    monkeypatch.setattr(driver_check, "_memory", fail)
    found = {finding.check: finding for finding in examine(compiled)}
    assert "OSError: no such ioctl" in found["card"].detail
    assert found["load"].status == "ok"


def test_branches_that_mix_do_not_stop_a_chat():
    findings = [doctor.Finding("load", "ok", ""), doctor.Finding("masks with branches", "FAILED", "")]
    assert conclusion(findings).startswith("Ready to chat. One check failed")


def failures(model, reference=None):
    return {x.check: x.detail for x in examine(model, reference) if x.status == "FAILED"}


def test_doctor_passes_a_sound_device(driver, checkpoint, tmp_path):
    model = compile_model(checkpoint, tmp_path / "model", noise=0.01)
    report = json.loads(axllm("doctor", model, "--reference", checkpoint, "--json", env=driver.environment()).stdout)
    passed = {check["check"] for check in report["checks"] if check["status"] == "ok"}
    assert {
        "memory",
        "prefill, history 128",
        "decode, history 255",
        "masks with gaps",
        "masks with branches",
        "reference",
    } < passed
    assert ("native against axengine" in passed) == bool(importlib.util.find_spec("axengine"))


def test_doctor_passes_a_top_k_build(card, checkpoint, tmp_path):
    found = examine(compile_model(checkpoint, tmp_path / "model", top_k=1))
    assert [(x.check, x.status) for x in found if x.status not in ("ok", "note")] == [
        ("native against axengine", "skipped")
    ]


@pytest.mark.parametrize(
    ("kind", "fault", "checks"),
    [
        ("chip", "drop_flush", {"memory"}),
        ("chip", "drop_invalidate", {"hand-over"}),
        ("card", "drop_copies", {"memory", "hand-over"}),
        ("card", "plain_masks", {"masks with gaps", "masks with branches"}),
    ],
)
def test_doctor_finds_a_faulty_driver(use_driver, compiled, kind, fault, checks):
    use_driver(kind)[fault] = 1
    assert failures(compiled).keys() >= checks


@pytest.mark.parametrize("weight", ["mlp.down_proj", "self_attn.v_proj"])
def test_doctor_names_the_layer_that_was_converted_badly(card, checkpoint, tmp_path, weight):
    altered = tiny.write_checkpoint(tmp_path / "altered")
    tensors, name = load_file(altered / "model.safetensors"), f"model.layers.1.{weight}.weight"
    tensors[name] = np.concatenate((tensors[name][:4][::-1], tensors[name][4:]))
    save_file(tensors, altered / "model.safetensors")
    found = failures(compile_model(altered, tmp_path / "model"), checkpoint)
    assert list(found) == ["reference"]
    assert "is layer 1 " in found["reference"]
