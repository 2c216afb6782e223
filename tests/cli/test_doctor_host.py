"""`doctor` on the host's settings, with made-up /sys and /proc trees."""

import os
import subprocess

import pytest

from axllm.api.settings import Settings
from axllm.cli import doctor, doctor_checks
from axllm.cli.doctor_host import check_host

RK3588 = [1800000] * 4 + [2256000] * 2 + [2352000] * 2
PI_5 = [2400000] * 4


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def make_host(root, speeds, governor, interrupts=()):
    write(root / "sys/devices/system/cpu/online", f"0-{len(speeds) - 1}")
    for core, speed in enumerate(speeds):
        write(root / f"sys/devices/system/cpu/cpu{core}/cpufreq/cpuinfo_max_freq", speed)
        write(root / f"sys/devices/system/cpu/cpu{core}/cpufreq/scaling_governor", governor)
    write(root / "sys/bus/pci/drivers/nvme/0002:21:00.0/irq", 99)
    for number in interrupts:
        write(root / f"sys/bus/pci/drivers/ax_pcie_dev_host/0000:{number:02x}:00.0/irq", number)
        write(root / f"proc/irq/{number}/smp_affinity_list", f"0-{len(speeds) - 1}")


def contents(root):
    return {path: path.read_text() for path in root.rglob("*") if path.is_file()}


def statuses(root):
    return [finding.status for finding in check_host(root)]


def command(finding):
    return finding.detail.partition("boot: ")[2]


def test_an_rk3588_is_told_what_to_type_and_is_left_as_it_is(tmp_path):
    make_host(tmp_path, RK3588, "schedutil", [155])
    before = contents(tmp_path)
    assert list(map(command, check_host(tmp_path))) == [
        "echo performance | sudo tee /sys/devices/system/cpu/cpu{4,5,6,7}/cpufreq/scaling_governor",
        "echo 4 | sudo tee /proc/irq/155/smp_affinity_list",
    ]
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("speeds", "interrupts", "expected"),
    [
        pytest.param(RK3588, [155, 170], ["note", "note", "note"], id="RK3588 with two cards"),
        pytest.param(PI_5, [38], ["note", "ok"], id="Pi 5"),
        pytest.param([1700000] * 8, [], ["note"], id="board"),
        pytest.param([1200000], [], ["note"], id="one core"),
        pytest.param([4700000, 4900000] * 6, [130], ["note", "ok"], id="PC"),
    ],
)
def test_typing_the_commands_settles_every_note(tmp_path, speeds, interrupts, expected):
    make_host(tmp_path, speeds, "ondemand", interrupts)
    assert statuses(tmp_path) == expected
    for finding in list(check_host(tmp_path)):
        within_the_tree = command(finding).replace("sudo tee /", "tee ./")
        subprocess.run(["bash", "-c", within_the_tree], cwd=tmp_path, check=True, capture_output=True)
    assert statuses(tmp_path) == ["ok"] * len(expected)


@pytest.mark.parametrize(("core", "status"), [(0, "note"), (6, "ok"), ("", "note")])
def test_the_core_that_really_takes_the_interrupt_counts(tmp_path, core, status):
    make_host(tmp_path, RK3588, "performance", [155])
    write(tmp_path / "proc/irq/155/effective_affinity_list", core)
    assert statuses(tmp_path) == ["ok", status]


def test_a_core_that_is_offline_is_not_advised(tmp_path):
    make_host(tmp_path, RK3588, "performance", [155])
    write(tmp_path / "sys/devices/system/cpu/online", "0-3,6-7")
    assert command(list(check_host(tmp_path))[1]).startswith("echo 6 ")


def test_what_cannot_be_read_is_skipped(tmp_path):
    assert statuses(tmp_path) == ["skipped"]
    make_host(tmp_path, RK3588, "schedutil", [155])
    for path in [*tmp_path.rglob("scaling_governor"), *tmp_path.rglob("smp_affinity_list")]:
        path.unlink()
        os.mkdir(path)  # permissions do not stop root
    assert statuses(tmp_path) == ["skipped", "skipped"]
    for path in tmp_path.rglob("cpuinfo_max_freq"):
        write(path, "<unknown>")
    assert statuses(tmp_path) == ["skipped", "skipped"]


def test_the_report_has_them_only_with_a_driver(use_driver, monkeypatch):
    def checks():
        return [finding.check for finding in doctor.examine(None, Settings(), None)]

    monkeypatch.setattr(doctor_checks, "_fatal_start", lambda kind: None)
    assert "CPU governor" not in checks()
    use_driver("card")
    assert "CPU governor" in checks()
