"""The host's settings that slow a model down. They are only read: the report says what to type."""

from collections.abc import Iterator
from pathlib import Path

from axllm.cli.doctor_checks import Finding

_CPUS = "sys/devices/system/cpu"
# The vendor's ax_pcie_dev_host.c gives its PCI driver this name, and asks for message-signalled interrupts.
_CARDS = "sys/bus/pci/drivers/ax_pcie_dev_host"
# Of the best core's speed. An RK3588's fast cores differ by a few percent, and its slow ones reach about 0.8.
_FAST = 0.9


def check_host(root: Path = Path("/")) -> Iterator[Finding]:
    speeds = _core_speeds(root)
    fast = sorted(core for core, speed in speeds.items() if speed >= _FAST * max(speeds.values()))
    yield _governor(root, fast)
    for interrupt in _card_interrupts(root):
        yield _interrupt(root, interrupt, fast, slow=speeds.keys() - fast)


def _read(path: Path) -> str:
    """Empty if this kernel lacks the file, or this user may not read it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _core_speeds(root: Path) -> dict[int, int]:
    """The highest frequency of each core that is online, where the kernel controls it."""
    speeds = {}
    for core in _cores(_read(root / _CPUS / "online")):
        if (speed := _read(root / _CPUS / f"cpu{core}/cpufreq/cpuinfo_max_freq")).isdecimal():
            speeds[core] = int(speed)
    return speeds


def _cores(text: str) -> list[int]:
    """From the kernel's list, such as "0-3,6"."""
    cores: list[int] = []
    for part in text.split(","):
        ends = part.split("-")
        if all(end.isdecimal() for end in ends):
            cores += range(int(ends[0]), int(ends[-1]) + 1)
    return cores


def _governor(root: Path, fast: list[int]) -> Finding:
    check = "CPU governor"
    governors = {core: _read(root / _CPUS / f"cpu{core}/cpufreq/scaling_governor") for core in fast}
    if not governors or not all(governors.values()):
        return Finding(check, "skipped", "this system does not show one")
    others = {core: governor for core, governor in governors.items() if governor != "performance"}
    if not others:
        return Finding(check, "ok", "the fastest cores stay at full speed")
    names, cores = " and ".join(sorted(set(others.values()))), ",".join(map(str, others))
    pattern = f"{{{cores}}}" if len(others) > 1 else cores
    command = f"echo performance | sudo tee /{_CPUS}/cpu{pattern}/cpufreq/scaling_governor"
    return Finding(check, "note", f"it is {names}, which can slow replies down. Until the next boot: {command}")


def _card_interrupts(root: Path) -> list[int]:
    """Each card's first, which is the number in its `irq` file once its driver has started."""
    numbers = [_read(card / "irq") for card in (root / _CARDS).glob("*:*")]
    return sorted(int(number) for number in numbers if number.isdecimal())


def _interrupt(root: Path, number: int, fast: list[int], slow: set[int]) -> Finding:
    check, folder = "card interrupt", f"proc/irq/{number}"
    # The second lists the cores that may take it, which by default are all. The first has the one that does.
    listed = _read(root / folder / "effective_affinity_list") or _read(root / folder / "smp_affinity_list")
    if not (cores := _cores(listed)) or not fast:
        return Finding(check, "skipped", f"this system does not show how fast a core takes interrupt {number}")
    if not slow.intersection(cores):
        return Finding(check, "ok", f"interrupt {number} goes to CPU {listed}, and no core is much faster")
    command = f"echo {fast[0]} | sudo tee /{folder}/smp_affinity_list"
    problem = f"a slow core takes interrupt {number} (CPU {listed}), which can slow replies down"
    return Finding(check, "note", f"{problem}. Until the next boot: {command}")
