"""The small interface that the chip's and the card's drivers share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import Array, as_bytes
from axllm.device.drivers.library import CallList, DriverCall, Word
from axllm.device.drivers.process import (
    c_prints_to_stderr,
    check_not_inherited,
    device_lock,
    release_on_signal,
    wait_for_turn,
)
from axllm.model.axmodel import Signature, Tensors

if TYPE_CHECKING:
    from axllm.device.drivers.card import CardStream

ALIGNMENT = 128


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def raw_bytes(data: Array | bytes) -> bytes | memoryview:
    return data if isinstance(data, bytes) else as_bytes(np.ascontiguousarray(data)).data


class Buffer(NamedTuple):
    address: int  # the device's
    size: int
    pointer: int = 0  # the CPU's, on a chip
    cached: bool = False
    row_bytes: int = 0  # if set, an output goes to the row of this buffer at which the pass starts

    def first(self, size: int) -> "Buffer":
        return self._replace(size=aligned(size))


class Program(ABC):
    """One compiled file on a device."""

    def __init__(self) -> None:
        self.signature: Signature = []  # a tensor has no dtype where the driver reports none, as most do for bf16
        self._cleanup = ExitStack()

    @abstractmethod
    def load(self, path: Path) -> int:
        """Returns the number of groups."""

    @abstractmethod
    def _tensors(self, group: int) -> Tensors: ...

    def read_signature(self, groups: int, expected: Signature | None) -> None:
        """A long context has a thousand tensors in each layer. If the first group is as `expected`, so are the rest."""
        if expected and len(expected) == groups and expected[0] == self._tensors(0):
            self.signature = expected
        else:
            self.signature = [self._tensors(group) for group in range(groups)]

    @abstractmethod
    def bind(self, group: int, inputs: list[Buffer], outputs: list[Buffer]) -> list[DriverCall]:
        """The calls that run a group with these buffers, in the signature's order. They are valid until `unload`."""

    def unload(self) -> None:
        self._cleanup.close()


class Device(ABC):
    """One user's access to a chip or a card. Each model opens its own, and borrows the hardware through it.

    It owns only the buffers and programs that were made through it, and `close` releases those.
    The driver starts with the first user and stops after the last.
    """

    name: str
    version: str
    can_reload = True  # whether a program that has run can be unloaded while its buffers stay in use
    stream: "CardStream | None" = None  # this user's, where the hardware has streams

    def __init__(self, hardware: Hashable) -> None:
        """`hardware` is equal for all users of one chip or card."""
        self._pid = os.getpid()
        self._lock = device_lock(hardware)
        self._runtime = ExitStack()
        self._buffers = ExitStack()
        self._programs: list[Program] = []
        with self._lock, c_prints_to_stderr():
            try:
                release_on_signal(self._runtime, self.close)
                self._open()
            except BaseException:
                self._buffers.close()
                self._runtime.close()
                raise

    def borrowed(self) -> AbstractContextManager[object]:
        """Have the hardware to this thread alone. Use the programs, and every method but `close`, inside this.

        Users of a card share one context of the driver, and nothing promises that threads may use it at once.
        """
        check_not_inherited(self._pid)
        wait_for_turn(self._lock)
        return self._exclusive()

    @abstractmethod
    def _exclusive(self) -> AbstractContextManager[object]:
        """Hold the lock, with this as the calling thread's device."""

    @abstractmethod
    def another(self) -> "Device":
        """Access to the same hardware for one more user, who must close it."""

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _program(self) -> Program: ...

    @abstractmethod
    def _enter(self) -> None:
        """Make this the calling thread's device."""

    @abstractmethod
    def free_memory(self) -> int | None: ...

    @abstractmethod
    def allocate(self, size: int, output: bool) -> Buffer:
        """`output` says that the NPU will write it and the host read it."""

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, data: Array | bytes) -> None: ...

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, size: int) -> Array:
        """Bytes that must not be changed, and are valid until this user next uses the device."""

    @abstractmethod
    def host_memory(self, size: int) -> Array:
        """Bytes that `upload_call` can send from. They last until `close`."""

    @abstractmethod
    def upload_call(self, target: Buffer, offset: int, source: Array) -> DriverCall:
        """A `write` for a `CallList`, to an input. `source` is a contiguous part of some `host_memory`."""

    @abstractmethod
    def download_call(self, source: Buffer, size: int) -> tuple[DriverCall, Array]:
        """A `read` for a `CallList`, from an output's start, and the bytes that it fills."""

    @abstractmethod
    def copy_calls(
        self, target: Buffer, offset: Word, source: Buffer, source_offset: Word, size: Word
    ) -> list[DriverCall]:
        """Within the device. A chip syncs all of a cached buffer, so give only the `first` bytes that matter."""

    def copy(self, target: Buffer, offset: int, source: Buffer, source_offset: int, size: int) -> None:
        target, source = target.first(offset + size), source.first(source_offset + size)
        CallList({"a copy": self.copy_calls(target, offset, source, source_offset, size)}).run()

    @abstractmethod
    def zero(self, buffer: Buffer) -> None: ...

    def load(self, path: Path, name: str = "a model", advice: str = "", expected: Signature | None = None) -> Program:
        """`expected` is what the driver reported for a file whose header declares the same tensors."""
        program = self._program()
        self._programs.append(program)  # first, so that a load that is interrupted is undone too
        try:
            with c_prints_to_stderr():
                program.read_signature(program.load(path), expected)
        except SplitNpuError:
            raise  # it names its own cause and cure
        except DeviceError as error:
            raise DeviceError(
                f"Loading {name} ({path}, {path.stat().st_size} bytes) failed: {error}\n{advice}"
            ) from error
        return program

    def unload_all_but(self, kept: Iterable[Program]) -> None:
        keep = set(kept)
        for program in self._programs:
            if program not in keep:
                program.unload()
        self._programs = [program for program in self._programs if program in keep]

    def close(self) -> None:
        if self._pid != os.getpid():
            return  # a forked child: the parent still uses all of this
        # Released from right to left: the buffers, then the programs, then our share of the driver.
        with self._lock, c_prints_to_stderr(), self._runtime, ExitStack() as programs, self._buffers:
            while self._programs:
                programs.callback(self._programs.pop().unload)
            with suppress(DeviceError):
                self._enter()


# By VNPU mode, the cores of the largest part. Mode 0 is the whole NPU, and an AX630C has only modes 0 and 1.
_LARGEST_PART = {1: 1, 2: 2, 3: 2}


class SplitNpuError(DeviceError):
    """Neither the file nor the device's memory is at fault."""


def check_split(mode: int, model_type: int, cure: str) -> None:
    """Both drivers number a model's type as its cores less one."""
    cores = model_type + 1
    if mode in _LARGEST_PART and cores > _LARGEST_PART[mode]:
        raise SplitNpuError(
            f"The NPU is split (VNPU mode {mode}): this model was compiled for {cores} cores, "
            f"but the largest part has {_LARGEST_PART[mode]}.\n{cure}"
        )
