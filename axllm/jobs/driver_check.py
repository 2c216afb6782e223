"""The part of the self-test that needs no model: whether the driver starts, and keeps what it is given."""

import signal
import subprocess
import sys
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from axllm.backends import drivers
from axllm.backends.device_memory import MIB
from axllm.backends.drivers.base import Device
from axllm.jobs.findings import Finding, guarded, judged

_TRIAL_START = """
import contextlib, sys
from axllm.backends import drivers
with contextlib.suppress(Exception):  # the doctor meets the same error, and reports it
    for device in drivers.open_devices([0] if sys.argv[1] == "card" else []):
        device.close()
print("axllm survived")
"""
_START_SECONDS = 120


def check_drivers() -> Generator[Finding, None, bool]:
    """Returns whether this process can start them and survive."""
    found = drivers.find_drivers()
    if not found:
        yield Finding("driver", "note", f"{drivers.missing_driver()} The simulator needs none.")
    all_start = True
    for kind, directory in found.items():
        yield Finding("driver", "note", f"{kind} libraries in {directory}")
        if problem := _fatal_start(kind):
            all_start = False
            yield Finding(kind, "FAILED", problem)
        else:
            yield from guarded(kind, lambda: _devices(kind, directory))  # noqa: B023 (it is run at once)
    return all_start


def _fatal_start(kind: str) -> str | None:
    """Start the driver in a process of its own first: one that crashes or hangs would take the report with it."""
    command = [sys.executable, "-c", _TRIAL_START, kind]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        return f"The driver did not start within {_START_SECONDS} seconds. Cycle the power."
    if "axllm survived" in done.stdout:
        return None
    how = signal.strsignal(-done.returncode) if done.returncode < 0 else f"status {done.returncode}"
    printed = (done.stdout + done.stderr).strip().splitlines()
    last_words = f" It last printed: {printed[-1]}" if printed else ""
    return f"The driver ended the program as it started ({how}).{last_words}"


def _devices(kind: str, directory: Path) -> Iterator[Finding]:
    from axllm.backends.drivers.card import count_cards

    choices = [[index] for index in range(count_cards(directory))] if kind == "card" else [[]]
    if not choices:
        yield Finding("card", "FAILED", "The driver lists no card. Check that it is seated and powered.")
    for choice in choices:
        (device,) = drivers.open_devices(choice)
        try:
            with device.borrowed():
                free, copies = device.free_memory(), _memory(device)
            memory = "free memory unknown" if free is None else f"{free // MIB} MiB free"
            yield Finding(device.name, "note", f"driver {device.version}, {memory}")
            yield copies
        finally:
            device.close()


def _memory(device: Device) -> Finding:
    source, target = device.allocate(4096, output=True), device.allocate(4096, output=False)
    data = np.random.default_rng().integers(0, 256, 4096, np.uint8)
    device.write(source, 0, data)
    if not np.array_equal(device.read(source, 0, 4096), data):
        return judged("memory", False, "Data that was written did not come back: the driver drops flushes or copies.")
    device.zero(target)
    device.copy(target, 512, source, 1024, 512)
    if not np.array_equal(device.read(target, 0, 1536), np.pad(data[1024:1536], 512)):
        return judged("memory", False, "A copy within the device was lost or misplaced: the driver drops row copies.")
    return judged("memory", True, "data reaches the device's memory and comes back unchanged")
