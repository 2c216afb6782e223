"""An encoder: one more model with fixed shapes, which turns a picture or a recording into rows for the prompt."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from axllm.base.errors import DeviceError, InputError, ModelError
from axllm.base.files import sample_digest
from axllm.base.tensors import BF16, Array
from axllm.device.contract import complete_types
from axllm.device.drivers.base import Buffer, Device, Program, aligned
from axllm.device.drivers.library import CallList, RunError
from axllm.device.stack import ENCODER
from axllm.model.axmodel import Header, Tensor, Tensors, read_axmodel
from axllm.model.description import Model

Spent = Callable[[int, float, float], None]  # records a call: its rows, its start and its end
MakeRoom = Callable[["DeviceEncoder", int, int], None]  # for so many bytes, of which so many are on the device already
_TYPE_BY_SIZE: dict[int, np.dtype[Any]] = {1: np.dtype(np.uint8), 4: np.dtype(np.float32)}


class Encoder(ABC):
    """Reads no file until it is asked, and loads on first use, so that users of text alone pay nothing for it."""

    def __init__(self, model: Model, hidden: int, spent: Spent) -> None:
        self._model, self._hidden, self._spent = model, hidden, spent
        self.name = "the audio encoder" if model.audio else "the image encoder"
        self._load_lock = threading.RLock()
        self._loaded: Tensors | None = None
        self._closed = False

    @property
    @abstractmethod
    def identity(self) -> str:
        """Differs between two encoders of one model that give different rows."""

    @abstractmethod
    def _declared_tensors(self) -> Tensors | None:
        """None if they are known only after loading."""

    @abstractmethod
    def _load(self) -> Tensors:
        """Returns the tensors as the backend sees them."""

    @abstractmethod
    def _run(self, inputs: list[Array]) -> list[Array]:
        """The outputs, in the order that `_load` gave. They are the caller's to keep."""

    @abstractmethod
    def _unload(self) -> None:
        """Also undoes half a load. Harmless when repeated."""

    @cached_property
    def tensors(self) -> Tensors:
        """For pictures: one input, and outputs that are rows of the model's width. Any thread may ask."""
        tensors = self._declared_tensors() or self.load()
        if vision := self._model.vision:
            _check_tensors(tensors, self._hidden, self._model.name)
            if vision.size and vision.size_is_required:
                _check_size(tensors.inputs[0], *vision.size)
        return tensors

    def run(self, *inputs: Array) -> list[Array]:
        """The outputs, in the order and with the shapes of `tensors`."""
        outputs = self.tensors.outputs
        for wanted, given in zip(self.tensors.inputs, inputs, strict=True):
            if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
                raise InputError(f"The encoder takes {tensor_text(wanted)}, not {given.dtype} {list(given.shape)}.")
        names = [tensor.name for tensor in self.load().outputs]
        start = perf_counter()
        try:
            results = dict(zip(names, self._run([np.ascontiguousarray(x) for x in inputs]), strict=True))
        except RunError:
            raise
        except DeviceError as error:
            raise RunError.at(self.name, error) from error
        self._spent(math.prod(outputs[0].shape[:-1]), start, perf_counter())
        if not all(np.isfinite(result).all() for result in results.values()):
            raise DeviceError(f"{self.name.capitalize()} gave values that are not numbers. Its file may be damaged.")
        return [results[tensor.name] for tensor in outputs]

    def close(self) -> None:
        self._closed = True
        self._unload()

    def load(self) -> Tensors:
        """Only the first call loads it."""
        with self._load_lock:
            self._check_open()
            if self._loaded is None:
                try:
                    loaded = self._load()
                    self._check_open()  # another thread may have closed the model meanwhile
                except BaseException:
                    self._unload()
                    raise
                self._loaded = loaded
            return self._loaded

    def _check_open(self) -> None:
        if self._closed:
            raise DeviceError(f"{self.name.capitalize()} is closed.")


class CompiledEncoder(Encoder):
    """An encoder in an .axmodel file."""

    def __init__(self, model: Model, hidden: int, spent: Spent, path: Path) -> None:
        super().__init__(model, hidden, spent)
        self.path = path

    @cached_property
    def _header(self) -> Header | None:
        return read_encoder_header(self.path, self._model.chip)

    @cached_property
    def identity(self) -> str:
        try:
            return sample_digest(self.path)
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error.strerror}. Download or copy it again.") from error

    def _declared_tensors(self) -> Tensors | None:
        return self._header.signature[0] if self._header else None


class DeviceEncoder(CompiledEncoder):
    """For the `native` backend. It opens the device anew, so a load that fails is undone and the layers stay."""

    def __init__(
        self, model: Model, hidden: int, spent: Spent, path: Path, beside: Device, make_room: MakeRoom
    ) -> None:
        super().__init__(model, hidden, spent, path)
        self._beside, self._make_room = beside, make_room
        self._device: Device | None = None

    def _load(self) -> Tensors:
        size, declared = self.path.stat().st_size, self._declared_tensors()
        with self._beside.borrowed():
            self._check_open()
            self._make_room(self, size + (_buffer_bytes(declared) if declared else 0), 0)
            try:
                return self._load_file(size)
            except BaseException:
                self._make_room(self, 0, 0)
                raise

    def _load_file(self, size: int) -> Tensors:
        self._device = device = self._beside.another()
        before = device.free_memory()
        advice = "The file may be damaged or for another chip, or the device's memory full."
        program = device.load(self.path, self.name, advice)
        after = device.free_memory()
        taken = size if before is None or after is None else max(size, before - after)
        tensors = self._typed_tensors(program)
        self._make_room(self, taken + _buffer_bytes(tensors), taken)
        try:
            self._inputs = [device.allocate(aligned(x.nbytes), output=False) for x in tensors.inputs]
            self._outputs = [(x, device.allocate(aligned(x.nbytes), output=True)) for x in tensors.outputs]
            calls = program.bind(0, self._inputs, [buffer for _, buffer in self._outputs])
            self._calls = CallList({self.name: calls})
        except DeviceError as error:
            raise DeviceError(f"Giving {self.name} its buffers failed: {error}") from error
        return tensors

    def _typed_tensors(self, program: Program) -> Tensors:
        reported = program.signature[0]
        if self._header:
            return complete_types({ENCODER: [reported]}, {ENCODER: self._header})[ENCODER][0]
        return Tensors(*([_typed_by_size(tensor) for tensor in side] for side in reported))

    def _run(self, inputs: list[Array]) -> list[Array]:
        device = self._device
        assert device
        with device.borrowed():
            for buffer, values in zip(self._inputs, inputs, strict=True):
                device.write(buffer, 0, values)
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


def read_encoder_header(path: Path, chip: str | None) -> Header | None:
    """Refuses a file that a driver should not see. None if only a driver can read it."""
    header = read_axmodel(path)
    if header and chip and header.chip not in (None, chip):
        raise ModelError(f"The encoder {path} is compiled for an {header.chip}, but this machine runs {chip}.")
    return header


def _check_tensors(tensors: Tensors, hidden: int, model: str) -> None:
    if len(tensors.inputs) != 1 or tensors.inputs[0].dtype not in (np.dtype(np.uint8), np.dtype(np.float32)):
        found = ", ".join(map(tensor_text, tensors.inputs))
        raise ModelError(f"The image encoder must have one input of uint8 or float32 pixels, but it has {found}.")
    for tensor in tensors.outputs:
        if tensor.dtype not in (np.dtype(np.float32), BF16):
            raise ModelError(
                f"The image encoder's outputs must be float32 or bfloat16, but one is {tensor_text(tensor)}."
            )
        if tensor.shape[-1:] != (hidden,):
            raise ModelError(
                f"The encoder gives {tensor_text(tensor)}, but {model} has rows of {hidden}: it is another model's."
            )


def _check_size(pixels: Tensor, width: int, height: int) -> None:
    area = math.prod(pixels.shape) // (2 * 3)  # two frames of RGB
    if area != width * height:
        raise InputError(
            f"--image-size {width}x{height} does not fit this image encoder, which takes {area} pixels. "
            "A compiled encoder has one size. If the folder has several, choose one with --encoder."
        )


def tensor_text(tensor: Tensor) -> str:
    return f"'{tensor.name}' {tensor.dtype or 'of an unknown type'} {list(tensor.shape)}"
