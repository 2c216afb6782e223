"""The PCIe card's driver (libaxcl_rt). Types follow axcl_rt_type.h and axcl_rt_engine_type.h."""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char, c_char_p, c_int32, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import BF16, Array
from axllm.device.drivers.base import Buffer, Device, Program, check_split, raw_bytes
from axllm.device.drivers.library import DriverCall, Library, Prototypes, Varying, Word
from axllm.device.drivers.process import c_prints_to_stderr, process_lock, share
from axllm.model.axmodel import Tensor, Tensors

# What libaxcl_rt needs, each after those that it needs in turn.
_SIBLINGS = (
    "libspdlog.so.*",
    "libaxcl_logger.so",
    "libaxcl_token.so",
    "libaxcl_pcie_msg.so",
    "libaxcl_pcie_dma.so",
    "libaxcl_comm.so",
    "libaxcl_pkg.so",
)
_LOG = "/tmp/axcl/axcl_logs.txt"  # fixed in the library, whatever TMPDIR says


class DeviceList(ctypes.Structure):
    _fields_ = (("num", c_uint32), ("devices", c_int32 * 256))


class Runtime:
    """The vendor allows one `axclInit` per process, and demands `axclFinalize` before it ends.

    So the process is a user of the runtime, like each open card. The last one to leave finalizes it,
    in whichever order the exit handlers run.
    """

    def __init__(self, directory: Path, prototypes: Prototypes) -> None:
        with c_prints_to_stderr():
            advice = f"The driver's log is {_LOG}."
            self.library = Library(directory / "libaxcl_rt.so", prototypes, _SIBLINGS, advice)
        self._started = False
        self._stop = ExitStack()
        process = ExitStack()
        self._join(process)
        atexit.register(process.close)

    def card_ids(self, cleanup: ExitStack) -> list[int]:
        """Keeps the runtime up until `cleanup` closes. A card's id is not its place in the list."""
        self._join(cleanup)
        cards = DeviceList()
        with process_lock, c_prints_to_stderr():
            self._start()
            self.library.call("axclrtGetDeviceList", byref(cards))
        return list(cards.devices[: cards.num])

    def _join(self, cleanup: ExitStack) -> None:
        share(cleanup, self, lambda undo: undo.callback(self._finalize))

    def _start(self) -> None:
        rt = self.library
        if self._started:
            return
        if "axengine._axclrt" in sys.modules and not rt.axclrtGetDeviceList(byref(DeviceList())):
            return  # axengine runs other models in this process; it started the runtime and will stop it
        self._started = True  # first, since a call that is interrupted has still succeeded
        try:
            rt.acquire(self._stop, lambda: rt.axclFinalize(), "axclInit", None)
        except DeviceError as error:
            self._started = False  # a call that failed does not count
            raise DeviceError(
                f"The card's driver did not start: {error}\nCheck that a card is seated and that 'axcl-smi' lists it."
            ) from error

    def _finalize(self) -> None:
        with c_prints_to_stderr():
            self._stop.close()


_TO_DEVICE, _TO_HOST, _WITHIN = 1, 2, 3
_HUGE_FIRST = 0
_UNSPLIT = "Another program on this card has split it. Stop that program, or choose another card with --devices."
_DTYPES: dict[int, Any] = {7: np.dtype(np.int32), 8: np.dtype(np.uint32), 14: BF16, 15: np.dtype(np.float32)}


class Dims(ctypes.Structure):
    _fields_ = (("dimCount", c_int32), ("dims", c_int32 * 32))


class Properties(ctypes.Structure):
    _fields_ = (
        ("swVersion", c_char * 64),
        ("uid", c_uint64),
        ("pci", c_uint32 * 3),
        ("temperature", c_int32),
        ("totalMemSize", c_uint32),
        ("freeMemSize", c_uint32),
        ("totalCmmSize", c_uint32),
        ("freeCmmSize", c_uint32),
        ("loading", c_uint32 * 2),
        ("reserved", c_uint32 * 32),
    )


PROTOTYPES: Prototypes = {
    "axclInit": (c_int32, c_char_p),
    "axclFinalize": (c_int32,),
    "axclrtGetDeviceList": (c_int32, c_void_p),
    "axclrtGetDeviceProperties": (c_int32, c_int32, c_void_p),
    "axclrtSetDevice": (c_int32, c_int32),
    "axclrtResetDevice": (c_int32, c_int32),
    "axclrtGetCurrentContext": (c_int32, c_void_p),
    "axclrtSetCurrentContext": (c_int32, c_void_p),
    "axclrtMalloc": (c_int32, c_void_p, c_size_t, c_int32),
    "axclrtFree": (c_int32, c_void_p),
    "axclrtMallocHost": (c_int32, c_void_p, c_size_t),
    "axclrtFreeHost": (c_int32, c_void_p),
    "axclrtMemset": (c_int32, c_void_p, c_uint8, c_size_t),
    "axclrtMemcpy": (c_int32, c_void_p, c_void_p, c_size_t, c_int32),
    "axclrtEngineInit": (c_int32, c_int32),
    "axclrtEngineGetVNpuKind": (c_int32, c_void_p),
    "axclrtEngineFinalize": (c_int32,),
    "axclrtEngineGetModelType": (c_int32, c_char_p, c_void_p),
    "axclrtEngineLoadFromFile": (c_int32, c_char_p, c_void_p),
    "axclrtEngineUnload": (c_int32, c_uint64),
    "axclrtEngineCreateContext": (c_int32, c_uint64, c_void_p),
    "axclrtEngineGetIOInfo": (c_int32, c_uint64, c_void_p),
    "axclrtEngineDestroyIOInfo": (c_int32, c_void_p),
    "axclrtEngineGetShapeGroupsCount": (c_int32, c_void_p, c_void_p),
    "axclrtEngineCreateIO": (c_int32, c_void_p, c_void_p),
    "axclrtEngineDestroyIO": (c_int32, c_void_p),
    "axclrtEngineExecute": (c_int32, c_uint64, c_uint64, c_uint32, c_void_p),
    "axclrtEngineExecuteAsync": (c_int32, c_uint64, c_uint64, c_uint32, c_void_p, c_void_p),
    "axclrtCreateStream": (c_int32, c_void_p),
    "axclrtDestroyStream": (c_int32, c_void_p),
    "axclrtSynchronizeStream": (c_int32, c_void_p),
}
for _side in ("Input", "Output"):
    PROTOTYPES |= {
        f"axclrtEngineGetNum{_side}s": (c_uint32, c_void_p),
        f"axclrtEngineGet{_side}NameByIndex": (c_char_p, c_void_p, c_uint32),
        f"axclrtEngineGet{_side}SizeByIndex": (c_uint64, c_void_p, c_uint32, c_uint32),
        f"axclrtEngineGet{_side}Dims": (c_int32, c_void_p, c_uint32, c_uint32, c_void_p),
        f"axclrtEngineGet{_side}DataType": (c_int32, c_void_p, c_uint32, c_void_p),
        f"axclrtEngineSet{_side}BufferByIndex": (c_int32, c_void_p, c_uint32, c_void_p, c_uint64),
    }


class _Program(Program):
    def __init__(self, rt: Library) -> None:
        super().__init__()
        self._rt = rt
        self._model, self._context, self._info = c_uint64(), c_uint64(), c_void_p()

    def load(self, path: Path) -> int:
        rt, model, info, cleanup = self._rt, self._model, self._info, self._cleanup
        name = os.fsencode(path)
        try:
            rt.acquire(cleanup, lambda: rt.axclrtEngineUnload(model), "axclrtEngineLoadFromFile", name, byref(model))
        except DeviceError:
            self._check_split(name)
            raise
        rt.call("axclrtEngineCreateContext", model, byref(self._context))
        rt.acquire(cleanup, lambda: rt.axclrtEngineDestroyIOInfo(info), "axclrtEngineGetIOInfo", model, byref(info))
        count = c_int32()
        rt.call("axclrtEngineGetShapeGroupsCount", info, byref(count))
        return count.value

    def _check_split(self, path: bytes) -> None:
        mode, model_type = c_int32(), c_int32()
        try:
            self._rt.call("axclrtEngineGetVNpuKind", byref(mode))
            if mode.value:  # else spare the card a second transfer of the file
                self._rt.call("axclrtEngineGetModelType", path, byref(model_type))
        except DeviceError:  # an old driver, or a damaged file
            return
        check_split(mode.value, model_type.value, _UNSPLIT)

    def _tensors(self, group: int) -> Tensors:
        return Tensors(self._side("Input", group), self._side("Output", group))

    def _side(self, side: str, group: int) -> list[Tensor]:
        rt, info, dims, tensors = self._rt, self._info, Dims(), []
        for index in range(getattr(rt, f"axclrtEngineGetNum{side}s")(info)):
            name, dtype = getattr(rt, f"axclrtEngineGet{side}NameByIndex")(info, index).decode(), c_int32()
            getattr(rt, f"axclrtEngineGet{side}DataType")(info, index, byref(dtype))  # bf16 may report none
            rt.call(f"axclrtEngineGet{side}Dims", info, group, index, byref(dims))
            size = getattr(rt, f"axclrtEngineGet{side}SizeByIndex")(info, group, index)
            tensors.append(Tensor(name, tuple(dims.dims[: dims.dimCount]), _DTYPES.get(dtype.value), size))
        return tensors

    def bind(self, group: int, inputs: list[Buffer], outputs: list[Buffer]) -> list[DriverCall]:
        rt, handle, calls = self._rt, c_void_p(), []
        rt.acquire(
            self._cleanup, lambda: rt.axclrtEngineDestroyIO(handle), "axclrtEngineCreateIO", self._info, byref(handle)
        )
        io = handle.value or 0
        for side, buffers, tensors in zip(("Input", "Output"), (inputs, outputs), self.signature[group], strict=True):
            name = f"axclrtEngineSet{side}BufferByIndex"  # it stays on the host, and is no request to the card
            for index, (buffer, tensor) in enumerate(zip(buffers, tensors, strict=True)):
                if buffer.row_bytes:
                    row = Varying(buffer.address, per_start=buffer.row_bytes)
                    calls.append(rt.record(name, io, index, row, tensor.nbytes, waits=False))
                else:
                    rt.call(name, io, index, buffer.address, tensor.nbytes)
        return [*calls, rt.record("axclrtEngineExecute", self._model.value, self._context.value, group, io)]


class CardStream:
    """Calls run in the order in which they were queued. Whoever queues one must wait before giving the card back."""

    def __init__(self, rt: Library) -> None:
        self._rt, self._handle, self._cleanup = rt, c_void_p(), ExitStack()

    def queued(self, calls: list[DriverCall]) -> list[DriverCall]:
        """What `bind` gave, but only queuing the model. Like `wait_call`, it is valid until `close`."""
        *binding, execute = calls
        return [*binding, self._rt.record("axclrtEngineExecuteAsync", *execute.arguments, self._open())]

    def wait_call(self) -> DriverCall:
        return self._rt.record("axclrtSynchronizeStream", self._open())

    def _open(self) -> int:
        if not self._handle:
            rt, handle = self._rt, c_void_p()
            rt.acquire(self._cleanup, lambda: rt.axclrtDestroyStream(handle), "axclrtCreateStream", byref(handle))
            self._handle = handle
        return self._handle.value or 0

    def close(self) -> None:
        """Afterwards no call is left in the queue: even if the wait fails, the driver finishes them first."""
        with self._cleanup:
            handle, self._handle = self._handle, c_void_p()
            if handle:
                self._rt.axclrtSynchronizeStream(handle)


_runtimes: dict[Path, Runtime] = {}


def _runtime_in(directory: Path) -> Runtime:
    directory = directory.resolve()
    with process_lock:
        if directory not in _runtimes:
            _runtimes[directory] = Runtime(directory, PROTOTYPES)
        return _runtimes[directory]


def count_cards(directory: Path) -> int:
    with ExitStack() as cleanup:
        return len(_runtime_in(directory).card_ids(cleanup))


class Card(Device):
    def __init__(self, directory: Path, index: int) -> None:
        self._directory, self._index = directory, index
        self._context = c_void_p()
        super().__init__(("card", directory.resolve(), index))

    def another(self) -> "Card":
        return Card(self._directory, self._index)

    def _open(self) -> None:
        runtime = _runtime_in(self._directory)
        self._rt, ids = runtime.library, runtime.card_ids(self._runtime)
        if self._index >= len(ids):
            raise DeviceError(f"There is no card {self._index}: the driver lists {len(ids)}. --devices counts from 0.")
        self._id = ids[self._index]
        self._context = share(self._runtime, (runtime, self._id), self._start)
        self._runtime.callback(setattr, self, "_context", c_void_p())
        self._enter()
        self.name = f"card {self._index}"
        properties = self._properties()
        self.version = properties.swVersion.decode(errors="replace") if properties else "unknown"
        self._staging, self._staging_address = np.zeros(0, np.uint8), 0
        self.stream = CardStream(self._rt)
        self._buffers.callback(self.stream.close)

    def _start(self, cleanup: ExitStack) -> c_void_p:
        rt, card, context = self._rt, self._id, c_void_p()
        rt.acquire(cleanup, lambda: rt.axclrtResetDevice(card), "axclrtSetDevice", card)
        rt.call("axclrtGetCurrentContext", byref(context))
        try:
            rt.acquire(cleanup, lambda: rt.axclrtEngineFinalize(), "axclrtEngineInit", 0)
        except DeviceError:  # fine if another user of the card has started its engine
            if not rt.has("axclrtEngineGetVNpuKind") or rt.axclrtEngineGetVNpuKind(byref(c_int32())):
                raise
        return context

    def _program(self) -> Program:
        return _Program(self._rt)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            self._enter()
            yield

    def _enter(self) -> None:
        if not self._context:
            raise DeviceError("The card is closed.")
        self._rt.call_briefly("axclrtSetCurrentContext", self._context)

    def _properties(self) -> Properties | None:
        properties = Properties()
        known = self._rt.has("axclrtGetDeviceProperties")
        return properties if known and not self._rt.axclrtGetDeviceProperties(self._id, byref(properties)) else None

    def free_memory(self) -> int | None:
        self._enter()
        properties = self._properties()
        return (
            properties.freeCmmSize << 10 if properties and (properties.totalCmmSize or properties.freeCmmSize) else None
        )

    def allocate(self, size: int, output: bool) -> Buffer:
        return Buffer(self._malloc("axclrtMalloc", self._rt.axclrtFree, size, _HUGE_FIRST), size)

    def _malloc(self, name: str, free: Callable[[c_void_p], int], size: int, *policy: int) -> int:
        address = c_void_p()
        self._rt.acquire(self._buffers, lambda: address and free(address), name, byref(address), size, *policy)
        if not address.value:  # axclrtMallocHost reports success even then
            raise DeviceError(f"Out of memory: {name} could not give {size} bytes.")
        return address.value

    def host_memory(self, size: int) -> Array:
        address = self._malloc("axclrtMallocHost", self._rt.axclrtFreeHost, size)
        return np.ctypeslib.as_array((c_uint8 * size).from_address(address))

    def _stage(self, size: int) -> Array:
        """Host memory for one transfer."""
        if size > len(self._staging):
            self._staging = self.host_memory(max(2 * size, 1 << 20))  # doubling bounds the waste
            self._staging_address = self._staging.ctypes.data
        return self._staging[:size]

    def write(self, buffer: Buffer, offset: int, data: Array | bytes) -> None:
        raw = raw_bytes(data)
        self._stage(len(raw)).data[:] = raw
        self._rt.call("axclrtMemcpy", buffer.address + offset, self._staging_address, len(raw), _TO_DEVICE)

    def read(self, buffer: Buffer, offset: int, size: int) -> Array:
        data = self._stage(size)
        self._rt.call("axclrtMemcpy", self._staging_address, buffer.address + offset, size, _TO_HOST)
        return data

    def upload_call(self, target: Buffer, offset: int, source: Array) -> DriverCall:
        return self._rt.record("axclrtMemcpy", target.address + offset, source.ctypes.data, source.nbytes, _TO_DEVICE)

    def download_call(self, source: Buffer, size: int) -> tuple[DriverCall, Array]:
        data = self.host_memory(size)  # of its own, since other reads may come before it is used
        return self._rt.record("axclrtMemcpy", data.ctypes.data, source.address, size, _TO_HOST), data

    def copy_calls(
        self, target: Buffer, offset: Word, source: Buffer, source_offset: Word, size: Word
    ) -> list[DriverCall]:
        return [self._rt.record("axclrtMemcpy", target.address + offset, source.address + source_offset, size, _WITHIN)]

    def zero(self, buffer: Buffer) -> None:
        if self._rt.has("axclrtMemset"):
            self._rt.call("axclrtMemset", buffer.address, 0, buffer.size)
        else:
            self.write(buffer, 0, np.zeros(buffer.size, np.uint8))
