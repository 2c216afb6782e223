"""What goes into a device's memory: which layers stay loaded within a budget."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low

from axllm.base.errors import DeviceMemoryError
from axllm.device.drivers.base import Device
from axllm.device.stack import POST

MIB = 1 << 20
SPARE = 128 * MIB  # overloading can crash the driver; the vendor keeps this much free


class MemoryPlan:
    """Under a budget the first layers stay, and the others are loaded in turn.

    Least-recently-used would miss every time: each step walks all layers in the same order.

    A model takes its file's size, plus what the drop in free memory shows on top of that. The driver's
    own figure for a model is of no use: the chip's counts the weights once per shape group.
    """

    def __init__(self, device: Device, files: dict[int, Path], budget: int | None) -> None:
        self._device, self._budget = device, budget
        self._file_sizes = {layer: path.stat().st_size for layer, path in files.items()}
        self._overheads: list[int] = []  # of the layers loaded so far
        self.sizes = dict(self._file_sizes)
        self._kept: list[int] = []
        self._buffers = 0
        self._encoders: dict[Path, int] = {}  # each with its buffers
        self._check_budget()
        self._check_free(min(sum(self.sizes.values()), budget or math.inf))

    @property
    def peak(self) -> int:
        return self._buffers + sum(self._encoders.values()) + self._peak_with(self._kept)

    @contextmanager
    def measuring(self, layer: int) -> Iterator[None]:
        """Around a model's first load: check that there is room, and learn what it takes."""
        before = self._check_free(self.sizes[layer])
        yield
        after = self._device.free_memory()
        if before is None or after is None:
            return
        overhead = max(before - after - self._file_sizes[layer], 0)
        if layer == POST:
            self.sizes[POST] += overhead
            return
        # Layers are alike, so the median also holds for those to come, and another
        # program that takes memory during one of the loads does not upset it.
        self._overheads.append(overhead)
        typical = median_low(self._overheads)
        self.sizes |= {other: size + typical for other, size in self._file_sizes.items() if other != POST}

    def keeps(self, layer: int) -> bool:
        """Whether this model, which was just loaded, stays."""
        over_budget = self._budget and self._peak_with([*self._kept, layer]) > self._budget
        if over_budget and layer != POST and self._device.can_reload:
            return False
        self._kept.append(layer)
        return True

    def make_room(self, buffers: int) -> list[int]:
        """The layers that must be unloaded before this many more bytes of buffers are allocated."""
        loaded, evicted = self._buffers + self._loaded(self._kept), []
        self._buffers += buffers
        self._check_budget()
        while self._budget and self.peak > self._budget:
            evicted.append(self._kept.pop())
        self._check_free(self.peak - loaded)
        return evicted

    def make_room_for_encoder(self, path: Path, name: str, size: int, loaded: int) -> list[int]:
        """The layers that must be unloaded for an encoder, of whose `size` bytes `loaded` are there already.

        If it cannot fit, this raises and changes nothing, so the model still reads text.
        """
        kept, encoders = list(self._kept), self._encoders | {path: size}
        while (
            self._budget and (needed := self._buffers + sum(encoders.values()) + self._peak_with(kept)) > self._budget
        ):
            if not self._device.can_reload or kept in ([], [POST]):
                raise DeviceMemoryError(
                    f"--device-memory {self._budget / MIB:g} is too little for {name}: "
                    f"with it, the model needs {math.ceil(needed / MIB)} MiB."
                )
            kept.pop()
        if size:
            self._check_free(size - loaded + self._peak_with(kept) - self._loaded(self._kept), name)
        evicted = self._kept[len(kept) :]
        self._kept, self._encoders = kept, encoders
        return evicted

    def _loaded(self, layers: list[int]) -> int:
        return sum(self.sizes[layer] for layer in layers)

    def _peak_with(self, kept: list[int]) -> int:
        return self._loaded(kept) + max((self.sizes[x] for x in self.sizes if x not in kept), default=0)

    def _check_budget(self) -> None:
        whole = self._buffers + sum(self.sizes.values())
        if self._budget and whole > self._budget and not self._device.can_reload:
            raise DeviceMemoryError(
                f"The model needs at least {math.ceil(whole / MIB)} MiB, which is more than --device-memory, and "
                f"driver {self._device.version} cannot load layers in turn: it frees buffers that are still in use.\n"
                "Update the board's system, raise --device-memory or take a smaller model."
            )
        least = self._buffers + self._peak_with([POST] if POST in self.sizes else [])
        if self._budget and least > self._budget:
            what = "KV rows, the post model and one layer" if self._buffers else "post model and one layer alone"
            raise DeviceMemoryError(
                f"--device-memory {self._budget / MIB:g} is too little: the {what} need {math.ceil(least / MIB)} MiB."
            )

    def _check_free(self, more: float, user: str = "the model") -> int | None:
        in_turn = "pass --device-memory MB to load layers in turn"
        return check_free(self._device, more, user, in_turn if self._device.can_reload else "take a smaller model")


def check_free(device: Device, more: float, user: str, advice: str) -> int | None:
    """Returns the free bytes, where the driver tells."""
    free = device.free_memory()
    if free is not None and more + SPARE > free:
        raise DeviceMemoryError(
            f"Not enough device memory on {device.name}: {user} needs {math.ceil(more / MIB)} MiB "
            f"more and the driver {SPARE // MIB} MiB spare, but {free // MIB} MiB are free.\n"
            f"Stop other programs that use it, {advice}, or reboot if a killed program leaked memory.",
            missing=more + SPARE - free,
        )
    return free
