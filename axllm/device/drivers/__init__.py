"""Finding the vendor's driver libraries. Each driver's binding is imported only when it is used."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from axllm.base.errors import DeviceError, InputError
from axllm.device.drivers.base import Device

# Per driver: a library that it has, where that lies, and a path that exists only with its hardware.
_DRIVERS = {
    "chip": ("libax_engine.so", ("/soc/lib", "/opt/lib", "/opt/usr/lib", "/usr/local/lib"), "/proc/ax_proc"),
    "card": ("libaxcl_rt.so", ("/usr/lib/axcl",), "/dev/axcl_host"),
}


def find_drivers() -> dict[str, Path]:
    """The directory of each driver that is present, the preferred one first."""
    chosen = os.environ.get("AXLLM_DRIVER_DIR")
    found = {}
    for name, (library, directories, hardware) in _DRIVERS.items():
        places = [chosen] if chosen else directories if os.path.exists(hardware) else []
        if directory := next((Path(place) for place in places if Path(place, library).exists()), None):
            found[name] = directory.absolute()
    return found


def missing_driver() -> str:
    if chosen := os.environ.get("AXLLM_DRIVER_DIR"):
        return f"AXLLM_DRIVER_DIR ({chosen}) holds no driver: neither libax_engine.so nor libaxcl_rt.so."
    return "No Axera driver was found on this machine (AXLLM_DRIVER_DIR can name its directory)."


def _choose(cards: Sequence[int]) -> tuple[str, Path] | None:
    drivers = find_drivers()
    return ("card", drivers["card"]) if cards and "card" in drivers else next(iter(drivers.items()), None)


def detect_chip(cards: Sequence[int] = ()) -> str | None:
    """The family of builds that this machine runs, if it can be told."""
    driver = _choose(cards)
    if driver and driver[0] == "chip":
        from axllm.device.drivers.chip import chip_name
        from axllm.model.builds import chip_family

        return chip_family(chip_name(driver[1]))
    return "ax650" if driver else None


def open_devices(cards: Sequence[int]) -> list[Device]:
    """Access for one more user, who must close it. Other users of the same hardware are not disturbed.

    `cards` are places in the driver's list. Without any, the chip is preferred to the first card.
    """
    driver = _choose(cards)
    if not driver:
        raise DeviceError(missing_driver())
    if driver[0] == "chip":
        from axllm.device.drivers.chip import Chip

        if list(cards) not in ([], [0]):
            raise InputError("--devices chooses among cards, but this machine has only its own chip.")
        return [Chip(driver[1])]
    from axllm.device.drivers.card import Card

    with ExitStack() as on_failure:
        devices: list[Device] = []
        for index in cards or [0]:
            devices.append(Card(driver[1], index))
            on_failure.callback(devices[-1].close)
        on_failure.pop_all()
    return devices
