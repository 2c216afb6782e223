"""The image encoder: one more model with fixed shapes, which turns a picture's pixels into rows for the prompt."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from time import perf_counter

import numpy as np

from axllm.base.errors import DeviceError, InputError, ModelError
from axllm.base.files import sample_digest
from axllm.base.tensors import BF16, Array
from axllm.device.drivers.library import RunError
from axllm.model.axmodel import Header, Tensor, Tensors
from axllm.model.builds import check_axmodel
from axllm.model.description import Model

Spent = Callable[[int, float, float], None]  # records a call: its rows, its start and its end


class Encoder(ABC):
    """Reads no file until it is asked, and loads on first use, so that users of text alone pay nothing for it."""

    def __init__(self, model: Model, hidden: int, spent: Spent) -> None:
        self._model, self._hidden, self._spent = model, hidden, spent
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
    def _run(self, pixels: Array) -> list[Array]:
        """The outputs, in the order that `_load` gave. They are the caller's to keep."""

    @abstractmethod
    def _unload(self) -> None:
        """Also undoes half a load. Harmless when repeated."""

    @cached_property
    def tensors(self) -> Tensors:
        """One input, and outputs that are rows of the model's width. Any thread may ask."""
        tensors = self._declared_tensors() or self._load_once()
        _check_tensors(tensors, self._hidden, self._model.name)
        if (vision := self._model.vision) and vision.size and vision.size_is_required:
            _check_size(tensors.inputs[0], *vision.size, vision.temporal_patch_size)
        return tensors

    def run(self, pixels: Array) -> list[Array]:
        """The outputs, in the order and with the shapes of `tensors`."""
        (wanted,), outputs = self.tensors
        if (pixels.shape, pixels.dtype) != (wanted.shape, wanted.dtype):
            raise InputError(f"The image encoder takes {_text(wanted)}, not {pixels.dtype} {list(pixels.shape)}.")
        names = [tensor.name for tensor in self._load_once().outputs]
        start = perf_counter()
        try:
            results = dict(zip(names, self._run(np.ascontiguousarray(pixels)), strict=True))
        except RunError:
            raise
        except DeviceError as error:
            raise RunError.at("the image encoder", error) from error
        self._spent(math.prod(outputs[0].shape[:-1]), start, perf_counter())
        if not all(np.isfinite(result).all() for result in results.values()):
            raise DeviceError("The image encoder gave values that are not numbers. Its file may be damaged.")
        return [results[tensor.name] for tensor in outputs]

    def close(self) -> None:
        self._closed = True
        self._unload()

    def _load_once(self) -> Tensors:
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
            raise DeviceError("The image encoder is closed.")


class CompiledEncoder(Encoder):
    """An encoder in an .axmodel file."""

    @property
    def _path(self) -> Path:
        assert self._model.vision and self._model.vision.encoder
        return self._model.vision.encoder

    @cached_property
    def _header(self) -> Header | None:
        return read_encoder_header(self._path, self._model.chip)

    @cached_property
    def identity(self) -> str:
        try:
            return sample_digest(self._path)
        except OSError as error:
            raise ModelError(f"Cannot read {self._path}: {error.strerror}. Download or copy it again.") from error

    def _declared_tensors(self) -> Tensors | None:
        return self._header.signature[0] if self._header else None


def read_encoder_header(path: Path, chip: str | None) -> Header | None:
    """Refuses a file that a driver should not see. None if only a driver can read it."""
    header = check_axmodel(path)
    if header and chip and header.chip not in (None, chip):
        raise ModelError(f"The image encoder {path} is compiled for an {header.chip}, but this machine runs {chip}.")
    return header


def _check_tensors(tensors: Tensors, hidden: int, model: str) -> None:
    if len(tensors.inputs) != 1 or tensors.inputs[0].dtype not in (np.dtype(np.uint8), np.dtype(np.float32)):
        found = ", ".join(map(_text, tensors.inputs))
        raise ModelError(f"The image encoder must have one input of uint8 or float32 pixels, but it has {found}.")
    for tensor in tensors.outputs:
        if tensor.dtype not in (np.dtype(np.float32), BF16):
            raise ModelError(f"The image encoder's outputs must be float32 or bfloat16, but one is {_text(tensor)}.")
        if tensor.shape[-1:] != (hidden,):
            raise ModelError(
                f"The image encoder gives {_text(tensor)}, but {model} has rows of {hidden}: it is another model's."
            )


def _check_size(pixels: Tensor, width: int, height: int, frames: int) -> None:
    area = math.prod(pixels.shape) // (3 * frames)
    if area != width * height:
        raise InputError(
            f"--image-size {width}x{height} does not fit this image encoder, which takes {area} pixels. "
            "A compiled encoder has one size. If the folder has several, choose one with --encoder."
        )


def _text(tensor: Tensor) -> str:
    return f"'{tensor.name}' {tensor.dtype or 'of an unknown type'} {list(tensor.shape)}"
