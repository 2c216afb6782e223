"""The image encoder on the `native` backend."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import Array
from axllm.device.contract import complete_types
from axllm.device.drivers.base import Buffer, Device, Program, aligned
from axllm.device.drivers.library import CallList
from axllm.device.encoder import CompiledEncoder, Spent
from axllm.device.stack import ENCODER
from axllm.model.axmodel import Tensor, Tensors
from axllm.model.description import Model

MakeRoom = Callable[[int, int], None]  # for so many bytes, of which so many are on the device already
_TYPE_BY_SIZE: dict[int, np.dtype[Any]] = {1: np.dtype(np.uint8), 4: np.dtype(np.float32)}


class DeviceEncoder(CompiledEncoder):
    """It has its own access to the layers' hardware, so a load that fails is undone without touching them."""

    def __init__(self, model: Model, hidden: int, spent: Spent, beside: Device, make_room: MakeRoom) -> None:
        super().__init__(model, hidden, spent)
        self._beside, self._make_room = beside, make_room
        self._device: Device | None = None

    def _load(self) -> Tensors:
        size, declared = self._path.stat().st_size, self._declared_tensors()
        with self._beside.borrowed():
            self._check_open()
            self._make_room(size + (_buffer_bytes(declared) if declared else 0), 0)
            try:
                return self._load_file(size)
            except BaseException:
                self._make_room(0, 0)
                raise

    def _load_file(self, size: int) -> Tensors:
        self._device = device = self._beside.another()
        before = device.free_memory()
        advice = "The file may be damaged or for another chip, or the device's memory full."
        program = device.load(self._path, "the image encoder", advice)
        after = device.free_memory()
        taken = size if before is None or after is None else max(size, before - after)
        tensors = self._typed_tensors(program)
        self._make_room(taken + _buffer_bytes(tensors), taken)
        try:
            self._inputs = [device.allocate(aligned(x.nbytes), output=False) for x in tensors.inputs]
            self._outputs = [(x, device.allocate(aligned(x.nbytes), output=True)) for x in tensors.outputs]
            calls = program.bind(0, self._inputs, [buffer for _, buffer in self._outputs])
            self._calls = CallList({"the image encoder": calls})
        except DeviceError as error:
            raise DeviceError(f"Giving the image encoder its buffers failed: {error}") from error
        return tensors

    def _typed_tensors(self, program: Program) -> Tensors:
        reported = program.signature[0]
        if self._header:
            return complete_types({ENCODER: [reported]}, {ENCODER: self._header})[ENCODER][0]
        return Tensors(*([_typed_by_size(tensor) for tensor in side] for side in reported))

    def _run(self, pixels: Array) -> list[Array]:
        device = self._device
        assert device
        with device.borrowed():
            device.write(self._inputs[0], 0, pixels)
            self._calls.run()
            return [_read(device, buffer, tensor) for tensor, buffer in self._outputs]

    def _unload(self) -> None:
        device, self._device = self._device, None
        if device:
            device.close()


def _buffer_bytes(tensors: Tensors) -> int:
    return sum(aligned(tensor.nbytes) for tensor in (*tensors.inputs, *tensors.outputs))


def _typed_by_size(tensor: Tensor) -> Tensor:
    if tensor.dtype is not None:
        return tensor
    return tensor._replace(dtype=_TYPE_BY_SIZE.get(tensor.nbytes // max(math.prod(tensor.shape), 1)))


def _read(device: Device, buffer: Buffer, tensor: Tensor) -> Array:
    return device.read(buffer, 0, tensor.nbytes).view(np.dtype(tensor.dtype)).reshape(tensor.shape).copy()
