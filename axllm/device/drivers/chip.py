"""The on-chip driver (libax_sys, libax_engine). Types follow ax_engine_type.h and ax_sys_api.h.

The NPU is not cache-coherent. Inputs are uncached, so a step flushes nothing; outputs are cached, and
invalidated before each read.
"""

import ctypes
import mmap
import re
import sys
from contextlib import AbstractContextManager, ExitStack, suppress
from ctypes import POINTER, byref, c_char_p, c_int32, c_uint8, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import BF16, Array
from axllm.device.drivers.base import ALIGNMENT, Buffer, Device, Program, aligned, check_split, raw_bytes
from axllm.device.drivers.library import Argument, DriverCall, Function, Library, Prototypes, Varying, Word
from axllm.device.drivers.process import c_prints_to_stderr, share
from axllm.model.axmodel import Tensor, Tensors

PROC = Path("/proc/ax_proc")
_DTYPES: dict[int, Any] = {3: np.dtype(np.float32), 6: np.dtype(np.int32), 7: np.dtype(np.uint32), 9: BF16}
_FLUSH, _INVALIDATE = "AX_SYS_MflushCache", "AX_SYS_MinvalidateCache"
_MEMMOVE = Function(ctypes.PYFUNCTYPE(None)(("memmove", ctypes.CDLL(None))), failure=None)
_ADVICE = "The engine writes its reasons to the system log."
_UNSPLIT = (
    "Stop the program that split it, such as a camera's AI noise reduction. "
    "On a MaixCAM2, set maix_npu_ai_isp=0 in /boot/configs and reboot."
)


def _struct(name: str, size: int = 0, **fields: Any) -> Any:
    """A C struct whose reserved tail fills it up to `size` bytes, as the headers do on ARM."""
    members = list(fields.items())
    used = ctypes.sizeof(type(name, (ctypes.Structure,), {"_fields_": members}))
    tail = [("reserved", c_uint64 * ((size - used) // 8))] if size else []
    return type(name, (ctypes.Structure,), {"_fields_": members + tail})


# fmt: off
NpuAttr = _struct("AX_ENGINE_NPU_ATTR_T", eHardMode=c_int32, reserve=c_uint32 * 8)
HandleExtra = _struct("AX_ENGINE_HANDLE_EXTRA_T", nNpuSet=c_uint32, pName=c_char_p, reserve=c_uint32 * 8)
Meta = _struct(
    "AX_ENGINE_IOMETA_T", 128, pName=c_char_p, pShape=POINTER(c_int32), nShapeSize=c_uint8, eLayout=c_int32,
    eMemoryType=c_int32, eDataType=c_int32, pExtraMeta=c_void_p, nSize=c_uint32, nQuantizationValue=c_uint32,
    pStride=c_void_p,
)
Info = _struct(
    "AX_ENGINE_IO_INFO_T", 128, pInputs=POINTER(Meta), nInputSize=c_uint32, pOutputs=POINTER(Meta),
    nOutputSize=c_uint32, nMaxBatchSize=c_uint32, bDynamicBatchSize=c_int32,
)
# fmt: on

PROTOTYPES: Prototypes = {
    "AX_SYS_Init": (c_int32,),
    "AX_SYS_Deinit": (c_int32,),
    "AX_SYS_MemAlloc": (c_int32, c_void_p, c_void_p, c_uint32, c_uint32, c_char_p),
    "AX_SYS_MemAllocCached": (c_int32, c_void_p, c_void_p, c_uint32, c_uint32, c_char_p),
    "AX_SYS_MemFree": (c_int32, c_uint64, c_void_p),
    "AX_SYS_MflushCache": (c_int32, c_uint64, c_void_p, c_uint32),
    "AX_SYS_MinvalidateCache": (c_int32, c_uint64, c_void_p, c_uint32),
    "AX_ENGINE_GetVersion": (c_char_p,),
    "AX_ENGINE_GetVNPUAttr": (c_int32, c_void_p),
    "AX_ENGINE_Init": (c_int32, c_void_p),
    "AX_ENGINE_Deinit": (c_int32,),
    "AX_ENGINE_GetModelType": (c_int32, c_void_p, c_uint32, c_void_p),
    "AX_ENGINE_CreateHandleV2": (c_int32, c_void_p, c_void_p, c_uint32, c_void_p),
    "AX_ENGINE_DestroyHandle": (c_int32, c_void_p),
    "AX_ENGINE_CreateContext": (c_int32, c_void_p),
    "AX_ENGINE_CreateContextV2": (c_int32, c_void_p, c_void_p),
    "AX_ENGINE_GetIOInfo": (c_int32, c_void_p, c_void_p),
    "AX_ENGINE_GetGroupIOInfoCount": (c_int32, c_void_p, c_void_p),
    "AX_ENGINE_GetGroupIOInfo": (c_int32, c_void_p, c_uint32, c_void_p),
    "AX_ENGINE_RunSync": (c_int32, c_void_p, c_void_p),
    "AX_ENGINE_RunGroupIOSync": (c_int32, c_void_p, c_void_p, c_uint32, c_void_p),
}


def _libraries(directory: Path) -> tuple[Library, Library]:
    with c_prints_to_stderr():
        system = Library(directory / "libax_sys.so", PROTOTYPES)  # first: the engine needs it
        return system, Library(directory / "libax_engine.so", PROTOTYPES, ["libax_interpreter.so"], _ADVICE)


def _npu_mode(engine: Library) -> Any:
    """None until some program has started the engine."""
    mode = NpuAttr()
    known = engine.has("AX_ENGINE_GetVNPUAttr") and not engine.AX_ENGINE_GetVNPUAttr(byref(mode))
    return mode if known else None


def chip_name(directory: Path) -> str:
    with suppress(OSError):
        return (PROC / "chip_type").read_text(errors="replace").strip().removesuffix("_CHIP")
    with suppress(DeviceError):
        engine = _libraries(directory)[1]
        if engine.has("AX_ENGINE_SetAffinity"):  # the symbols by which axengine tells the families apart
            return "AX620E" if engine.has("AX_ENGINE_GetTotalOps") else "AX650"
    return "unknown"


class _Program(Program):
    def __init__(self, engine: Library) -> None:
        super().__init__()
        self._engine = engine
        self._handle, self._context = c_void_p(), c_void_p()

    def load(self, path: Path) -> int:
        engine, handle = self._engine, self._handle
        self._extra = HandleExtra(pName=path.stem.encode(errors="replace")[:60])
        try:
            with open(path, "rb") as file:
                data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except (OSError, ValueError) as error:
            raise DeviceError(str(error)) from error
        arguments = byref(handle), data.ctypes.data, data.size, byref(self._extra)
        try:
            engine.acquire(
                self._cleanup, lambda: engine.AX_ENGINE_DestroyHandle(handle), "AX_ENGINE_CreateHandleV2", *arguments
            )
        except DeviceError:
            self._check_split(data)
            raise
        count = c_uint32(1)
        if engine.has("AX_ENGINE_GetGroupIOInfoCount"):
            engine.call("AX_ENGINE_GetGroupIOInfoCount", handle, byref(count))
        # Each context takes device memory, so make only the one that `run` uses.
        if count.value == 1 and engine.has("AX_ENGINE_CreateContext"):
            engine.call("AX_ENGINE_CreateContext", handle)
        else:
            engine.call("AX_ENGINE_CreateContextV2", handle, byref(self._context))
        return count.value

    def _tensors(self, group: int) -> Tensors:
        pointer = POINTER(Info)()
        if self._engine.has("AX_ENGINE_GetGroupIOInfoCount"):
            self._engine.call("AX_ENGINE_GetGroupIOInfo", self._handle, group, byref(pointer))
        else:
            self._engine.call("AX_ENGINE_GetIOInfo", self._handle, byref(pointer))
        info = pointer.contents
        sides = info.pInputs[: info.nInputSize], info.pOutputs[: info.nOutputSize]
        return Tensors(*([_tensor(meta) for meta in side] for side in sides))

    def _check_split(self, data: Array) -> None:
        npu, model_type = NpuAttr(), c_int32()
        try:
            self._engine.call("AX_ENGINE_GetVNPUAttr", byref(npu))
            self._engine.call("AX_ENGINE_GetModelType", data.ctypes.data, data.size, byref(model_type))
        except DeviceError:  # an old driver, or a damaged file
            return
        check_split(npu.eHardMode, model_type.value, _UNSPLIT)

    def bind(self, group: int, inputs: list[Buffer], outputs: list[Buffer]) -> list[DriverCall]:
        # AX_ENGINE_IO_T: pInputs, nInputSize, pOutputs, nOutputSize
        io = _io_struct(_io_buffers(inputs), len(inputs), _io_buffers(outputs), len(outputs))
        handle, context = self._handle.value or 0, self._context.value or 0
        if len(self.signature) == 1:
            return [self._engine.record("AX_ENGINE_RunSync", handle, io)]
        return [self._engine.record("AX_ENGINE_RunGroupIOSync", handle, context, group, io)]


def _io_buffers(buffers: list[Buffer]) -> list[Argument]:
    """An array of AX_ENGINE_IO_BUFFER_T: phyAddr, pVirAddr, nSize."""
    words: list[Argument] = []
    for buffer in buffers:
        offset = Varying(per_start=buffer.row_bytes) if buffer.row_bytes else 0
        words += _io_struct(buffer.address + offset, buffer.pointer + offset, buffer.row_bytes or buffer.size)
    return words


def _io_struct(*fields: Argument) -> list[Argument]:
    """Both structs have 128 bytes. Each field that we set begins a word, and the others stay zero."""
    return [*fields, *[0] * (16 - len(fields))]


def _tensor(meta: Any) -> Tensor:
    return Tensor(meta.pName.decode(), tuple(meta.pShape[: meta.nShapeSize]), _DTYPES.get(meta.eDataType), meta.nSize)


class Chip(Device):
    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._memory: dict[int, memoryview] = {}  # the CPU's view of each buffer, by the device's address
        self._readable: dict[int, Array] = {}  # the same, as arrays that cannot be written
        super().__init__(("chip", self._directory))

    def another(self) -> "Chip":
        return Chip(self._directory)

    def _open(self) -> None:
        self._system, self._engine = _libraries(self._directory)
        share(self._runtime, ("chip", self._directory), self._start)
        self.name = f"chip {chip_name(self._directory)}"
        known = self._engine.has("AX_ENGINE_GetVersion")
        self.version = ((known and self._engine.AX_ENGINE_GetVersion()) or b"unknown").decode(errors="replace")
        # Before 2.7, destroying a handle frees the output buffers that it last ran with, and our layers share those.
        self.can_reload = not re.match(r"1\.|2\.[0-6]\.", self.version)

    def _start(self, cleanup: ExitStack) -> None:
        system, engine = self._system, self._engine
        if "axengine._axe" in sys.modules and _npu_mode(engine):
            return  # axengine runs other models in this process; it started the driver and will stop it
        system.acquire(cleanup, lambda: system.AX_SYS_Deinit(), "AX_SYS_Init")
        mode = _npu_mode(engine) or NpuAttr()  # the whole NPU, unless another program has set a mode
        engine.acquire(cleanup, lambda: engine.AX_ENGINE_Deinit(), "AX_ENGINE_Init", byref(mode))

    def _program(self) -> Program:
        return _Program(self._engine)

    def _exclusive(self) -> AbstractContextManager[object]:
        return self._lock

    def _enter(self) -> None:
        """Any thread may use the chip."""

    def free_memory(self) -> int | None:
        with suppress(OSError):
            if match := re.search(rb"remain=\s*(\d+)KB", (PROC / "mem_cmm_info").read_bytes()):
                return int(match[1]) << 10
        return None

    def allocate(self, size: int, output: bool) -> Buffer:
        system, address, pointer = self._system, c_uint64(), c_void_p()
        name = "AX_SYS_MemAllocCached" if output else "AX_SYS_MemAlloc"
        arguments = byref(address), byref(pointer), size, ALIGNMENT, b"axllm"
        system.acquire(self._buffers, lambda: system.AX_SYS_MemFree(address, pointer), name, *arguments)
        buffer = Buffer(address.value, size, pointer.value or 0, output)
        self._memory[buffer.address] = memoryview((c_uint8 * size).from_address(buffer.pointer)).cast("B")
        self._readable[buffer.address] = np.frombuffer(self._memory[buffer.address].toreadonly(), np.uint8)
        return buffer

    def write(self, buffer: Buffer, offset: int, data: Array | bytes) -> None:
        raw = raw_bytes(data)
        end = offset + len(raw)
        self._memory[buffer.address][offset:end] = raw
        self._sync(_FLUSH, buffer, end)

    def _sync(self, name: str, buffer: Buffer, end: int) -> None:
        """Always from the buffer's start: older drivers document no ranges at an offset."""
        if buffer.cached:
            self._system.call(name, buffer.address, buffer.pointer, aligned(end))

    def read(self, buffer: Buffer, offset: int, size: int) -> Array:
        self._sync(_INVALIDATE, buffer, offset + size)
        data = self._readable[buffer.address][offset : offset + size]
        return data if buffer.cached else data.copy()  # uncached memory is slow, so it is read only once

    def host_memory(self, size: int) -> Array:
        return np.zeros(size, np.uint8)

    def upload_call(self, target: Buffer, offset: int, source: Array) -> DriverCall:
        assert not target.cached, "inputs need no flush"
        return DriverCall(_MEMMOVE, (target.pointer + offset, source.ctypes.data, source.nbytes))

    def download_call(self, source: Buffer, size: int) -> tuple[DriverCall, Array]:
        return self._sync_call(_INVALIDATE, source.first(size)), self._readable[source.address][:size]

    def copy_calls(
        self, target: Buffer, offset: Word, source: Buffer, source_offset: Word, size: Word
    ) -> list[DriverCall]:
        calls = [DriverCall(_MEMMOVE, (target.pointer + offset, source.pointer + source_offset, size))]
        if source.cached:
            calls.insert(0, self._sync_call(_INVALIDATE, source))
        if target.cached:
            calls.append(self._sync_call(_FLUSH, target))
        return calls

    def _sync_call(self, name: str, buffer: Buffer) -> DriverCall:
        return self._system.record(name, buffer.address, buffer.pointer, buffer.size)

    def zero(self, buffer: Buffer) -> None:
        ctypes.memset(buffer.pointer, 0, buffer.size)
        self._sync(_FLUSH, buffer, buffer.size)
