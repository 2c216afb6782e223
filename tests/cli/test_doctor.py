"""The doctor's closing verdict, and its report when the driver does not start."""

import json
import os
import subprocess

import pytest

from axllm.api.settings import Settings
from axllm.cli import doctor
from axllm.cli import doctor_checks as driver_check
from axllm.cli.doctor import conclusion
from tests.support import axllm, tiny
from tests.support.emulator.models import compile_model


def conclude(model=None, reference=None):
    return conclusion(list(doctor.examine(model and str(model), Settings(), reference and str(reference))))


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
    assert "works on the simulator" in conclude(checkpoint)
    assert conclude(compiled).startswith("Not ready. The model did not load")
    use_driver("chip")
    assert "No model was tested" in conclude()
    assert "works on the simulator" in conclude(checkpoint)
    assert conclude(compiled).startswith("Ready.")


@pytest.mark.parametrize(("fault", "cause"), [("drop_copies", "loses data"), ("plain_masks", "results are wrong")])
def test_the_verdict_names_the_earliest_fault(card, compiled, fault, cause):
    card[fault] = 1
    said = conclude(compiled)
    assert said.startswith("Not ready.")
    assert cause in said


def test_another_checkpoint_is_not_blamed_on_the_device(card, compiled, tmp_path):
    assert "its checkpoint" in conclude(compiled, tiny.write_checkpoint(tmp_path / "other", seed=5))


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
    found = {finding.check: finding for finding in doctor.examine(str(compiled), Settings(), None)}
    assert "OSError: no such ioctl" in found["card"].detail
    assert found["load"].status == "ok"


def test_branches_that_mix_do_not_stop_a_chat():
    findings = [doctor.Finding("load", "ok", ""), doctor.Finding("masks with branches", "FAILED", "")]
    assert conclusion(findings).startswith("Ready to chat. One check failed")
