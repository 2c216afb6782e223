"""The small interface that the chip's and the card's drivers share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from ctypes import byref, c_int32, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import Array, as_bytes
from axllm.device.drivers.library import (
    DriverCall,
    Library,
    Prototypes,
    RowAddresses,
    c_prints_to_stderr,
    check_not_inherited,
    device_lock,
)
from axllm.device.drivers.signals import release_on_signal
from axllm.model.axmodel import Signature

STREAM_PROTOTYPES: Prototypes = {
    "axclrtCreateStream": (c_int32, c_void_p),
    "axclrtDestroyStream": (c_int32, c_void_p),
    "axclrtSynchronizeStream": (c_int32, c_void_p),
}


class CardStream:
    """Calls run in the order in which they were queued. Whoever queues one must wait before giving the card back."""

    def __init__(self, rt: Library) -> None:
        self._rt = rt
        self.handle = c_void_p()
        self._cleanup = ExitStack()
        self._is_open = False

    def open(self) -> None:
        """Harmless when repeated."""
        if not self._is_open:
            rt, handle = self._rt, self.handle
            rt.acquire(self._cleanup, lambda: rt.axclrtDestroyStream(handle), "axclrtCreateStream", byref(handle))
            self._is_open = True

    def wait(self) -> None:
        """Afterwards no call is left in the queue, even if this raises."""
        try:
            self._rt.call("axclrtSynchronizeStream", self.handle)
        except DeviceError:
            self.close()
            raise

    def close(self) -> None:
        """The driver first finishes what is queued."""
        self._is_open = False
        self._cleanup.close()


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


class RowOutputs(NamedTuple):
    """The K and V outputs of a decode step, which go straight to a row of their caches."""

    numbers: list[int]  # among the group's outputs
    caches: list[Buffer]
    row_bytes: int
    addresses: RowAddresses  # holds the addresses of that row, and moves them from step to step


class Program(ABC):
    """One compiled file on a device."""

    signature: Signature  # a tensor has no dtype where the driver reports none, as most do for bf16

    def __init__(self) -> None:
        self._cleanup = ExitStack()

    @abstractmethod
    def load(self, path: Path) -> None: ...

    @abstractmethod
    def bind(self, group: int, inputs: list[Buffer], outputs: list[Buffer], variant: Hashable = None) -> None:
        """Give every tensor of a group its buffer, in the signature's order.

        A group keeps one set of buffers for each `variant`, so that changing between them costs nothing.
        """

    @abstractmethod
    def prepare(
        self, group: int, variant: Hashable = None, rows: RowOutputs | None = None, stream: CardStream | None = None
    ) -> list[DriverCall]:
        """The calls that run a group that is bound. With a `stream` it is only queued. Not valid after `unload`."""

    def run(self, group: int) -> None:
        for call in self.prepare(group):
            call.make()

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
    stream: CardStream | None = None  # this user's, where the hardware has streams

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
    def writer(self, buffer: Buffer, source: Array) -> Callable[[], None]:
        """A quicker `write` for every token: of this contiguous array as it then is, to an input's start."""

    @abstractmethod
    def reader(self, buffer: Buffer, size: int) -> tuple[DriverCall, Array]:
        """A quicker `read` for every token: a call, and the bytes that it fills from an output's start."""

    @abstractmethod
    def copy(self, target: Buffer, offset: int, source: Buffer, source_offset: int, size: int) -> None:
        """From one buffer to another, within the device."""

    @abstractmethod
    def zero(self, buffer: Buffer) -> None: ...

    def load(self, path: Path) -> Program:
        program = self._program()
        self._programs.append(program)  # first, so that a load that is interrupted is undone too
        with c_prints_to_stderr():
            program.load(path)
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
