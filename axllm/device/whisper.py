"""Whisper's two sessions: an encoder that hears 30 seconds, and a decoder that takes one token a step."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from axllm.base.errors import DeviceError, DeviceMemoryError, InputError, ModelError
from axllm.base.tensors import Array
from axllm.device.drivers.base import Buffer, Device, Program, aligned
from axllm.device.drivers.library import CallList, DriverCall, Varying
from axllm.device.memory import MIB, check_free
from axllm.model.axmodel import Tensor, Tensors, read_axmodel
from axllm.model.description import Progress
from axllm.model.speech import WhisperFiles

log = logging.getLogger(__name__)

FRAMES = 3000  # of a window's log-mel features
AUDIO_ROWS = 1500  # that the encoder makes of them
_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
_ADVICE = "The file may be damaged or for another chip, or the device's memory full."


class WhisperShape(NamedTuple):
    bands: int
    layers: int  # the decoder's, like the width
    width: int
    context: int  # in tokens
    vocab: int

    @classmethod
    def of(cls, files: WhisperFiles) -> "WhisperShape":
        return cls(files.bands, files.layers, files.width, files.context, files.vocab)

    def tensors(self) -> tuple[Tensors, Tensors]:
        """The compiled encoder's and decoder's. Like the vendor's runtimes, we go by their order, not their names."""

        def pair(name: str, rows: int) -> list[Tensor]:
            return [Tensor(f"{name}_{part}", (self.layers, 1, rows, self.width), _FLOAT32) for part in "kv"]

        cross = pair("cross", AUDIO_ROWS)
        inputs = [
            Tensor("tokens", (1, 1), _INT32),
            *pair("self", self.context),
            *cross,
            Tensor("offset", (1,), _INT32),
            Tensor("mask", (self.context,), _INT32),  # 0 shows a row, 1 hides it. The token always sees itself.
        ]
        outputs = [Tensor("logits", (1, 1, self.vocab), _FLOAT32), *pair("this_self", 1)]
        return Tensors([Tensor("mel", (1, self.bands, FRAMES), _FLOAT32)], cross), Tensors(inputs, outputs)


class WhisperSessions(ABC):
    """What every backend offers. It holds one window and one text, so it serves one thread at a time."""

    backend: str
    device: str

    def __init__(self, shape: WhisperShape) -> None:
        self.shape = shape
        self._rows: int | None = None  # of the self cache that belong to this window. None without a window.
        self._closed = False

    def encode(self, mel: Array) -> None:
        """Hear a window of (bands, FRAMES). Its cross caches stay where they are, and the text starts anew."""
        self._check_open()
        if mel.shape[-2:] != (self.shape.bands, FRAMES) or mel.size != self.shape.bands * FRAMES:
            raise InputError(f"Whisper's encoder takes {[self.shape.bands, FRAMES]} features, not {list(mel.shape)}.")
        if not np.isfinite(mel).all():
            raise InputError("Whisper's features must be finite numbers.")
        self._rows = None
        self._encode(np.ascontiguousarray(mel, np.float32).reshape(-1, FRAMES))
        self._rows = 0

    def step(self, token: int, offset: int) -> Array:
        """The float32 logits after `token`, which are the caller's to change.

        The token takes the place `offset` and sees the tokens before it. So a lower offset takes the text back.
        """
        self._rewind([token], offset)
        logits = self._step(token, offset)
        if not np.isfinite(logits).all():
            raise DeviceError("Whisper gave values that are not numbers. Its files may be damaged.")
        self._rows = offset + 1
        return logits

    def prefill(self, tokens: Sequence[int], offset: int = 0) -> None:
        """A `step` for each token, without logits. That is much quicker for a prompt."""
        self._rewind(tokens, offset)
        if tokens:
            self._prefill(tokens, offset)
        self._rows = offset + len(tokens)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._release()

    def _check_open(self) -> None:
        if self._closed:
            raise DeviceError("The speech model is closed.")

    def _rewind(self, tokens: Sequence[int], offset: int) -> None:
        """A device checks none of this, and would read or write outside its tables."""
        self._check_open()
        if self._rows is None:
            raise InputError("Whisper's decoder needs a window: encode one first.")
        if not 0 <= offset <= self._rows:
            raise InputError(f"Whisper's text has {self._rows} tokens, so it cannot go on at {offset}.")
        if offset + len(tokens) > self.shape.context:
            raise InputError(f"Whisper's decoder holds at most {self.shape.context} tokens.")
        if not all(0 <= token < self.shape.vocab for token in tokens):
            raise InputError(f"This Whisper's token ids go from 0 to {self.shape.vocab - 1}.")
        self._rows = offset

    @abstractmethod
    def _encode(self, mel: Array) -> None: ...

    @abstractmethod
    def _step(self, token: int, offset: int) -> Array: ...

    @abstractmethod
    def _prefill(self, tokens: Sequence[int], offset: int) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...


class DeviceWhisper(WhisperSessions):
    """For the `native` backend. Tensors of one name share a buffer, so the decoder reads what the encoder wrote.

    The hardware is borrowed for one run at a time, so that another model's passes fit in between.
    """

    backend = "native"

    def __init__(
        self, device: Device, files: WhisperFiles, budget: int | None, skip_check: bool, progress: Progress
    ) -> None:
        """It takes over `device`, and closes it even if loading fails."""
        super().__init__(WhisperShape.of(files))
        self._device, self.device = device, device.name
        self._deaf_logits: Array | None = None  # with empty cross caches. Kept until the first window is checked.
        try:
            self._encoder, self._decoder = self._load(files, budget, progress)
            with device.borrowed():
                self._allocate()
                self._record()
            if not skip_check:
                self._check_cache()
        except BaseException:
            device.close()
            raise

    def _check_cache(self) -> None:
        """A driver that lost the rows of the self cache would give wrong words, and no error."""
        device, row_bytes = self._device, self.shape.width * _FLOAT32.itemsize
        with device.borrowed():
            for buffer in self._buffers.values():
                device.zero(buffer)
            self._run(self._step_calls, 0, 1)
            self._deaf_logits = self._logits.copy()
            for part in "kv":
                for layer in range(self.shape.layers):
                    place = (layer * self.shape.context + 1) * row_bytes
                    stored = device.read(self._buffers[f"self_{part}"], place, row_bytes).tobytes()
                    made = device.read(self._buffers[f"this_self_{part}"], layer * row_bytes, row_bytes).tobytes()
                    if stored != made or not any(made):
                        raise DeviceError(
                            f"The driver of {device.name} does not keep Whisper's cache on the device.\n"
                            "Update it, try --backend axengine, or pass --skip-check to go on anyway."
                        )

    def _check_chaining(self, deaf_logits: Array) -> None:
        """The vendor copies the cross caches. We do that only if the decoder does not hear them where they are."""
        self._run(self._step_calls, 0, 1)
        if np.isfinite(self._logits).all() and not np.array_equal(self._logits, deaf_logits):
            return
        log.warning("On this driver, Whisper's decoder cannot read the encoder's buffers. They are copied instead.")
        sizes = {name: self._buffers[name].size for name in ("cross_k", "cross_v")}
        self._check_free(sum(sizes.values()))
        self._record({name: self._device.allocate(size, output=False) for name, size in sizes.items()})
        self._encode_calls.run()

    def _load(self, files: WhisperFiles, budget: int | None, progress: Progress) -> list[Program]:
        device, programs = self._device, []
        buffers = sum(aligned(tensor.nbytes) for tensor in self._tensors_by_name().values())
        missing = buffers + sum(path.stat().st_size for path in files.compiled)
        if budget and missing > budget:
            raise DeviceMemoryError(
                f"--device-memory {budget / MIB:g} is too little: {files.name} needs {math.ceil(missing / MIB)} MiB."
            )
        for done, (path, wanted) in enumerate(zip(files.compiled, self.shape.tensors(), strict=True)):
            progress(done, len(files.compiled))
            with device.borrowed():
                self._check_free(missing)
                programs.append(device.load(path, "Whisper", _ADVICE))
            check_tensors(path, programs[-1].signature[0], wanted)
            missing -= path.stat().st_size
        with device.borrowed():
            self._check_free(buffers)  # a loaded model takes more than its file
        return programs

    def _check_free(self, more: int) -> None:
        check_free(self._device, more, "Whisper", "take a smaller Whisper")

    def _tensors_by_name(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for model in self.shape.tensors() for side in model for tensor in side}

    def _allocate(self) -> None:
        outputs = [tensor.name for model in self.shape.tensors() for tensor in model.outputs]
        self._buffers: dict[str, Buffer] = {
            name: self._device.allocate(aligned(tensor.nbytes), output=name in outputs)
            for name, tensor in self._tensors_by_name().items()
        }

    def _record(self, copies: dict[str, Buffer] | None = None) -> None:
        """`copies` are buffers that the decoder reads in place of the encoder's."""
        device, buffers, shape, tensors = self._device, self._buffers, self.shape, self._tensors_by_name()
        encode = _bind(self._encoder, shape.tensors()[0], buffers)
        decode = _bind(self._decoder, shape.tensors()[1], buffers | (copies or {}))
        for name, copy in (copies or {}).items():
            encode += device.copy_calls(copy, 0, buffers[name], 0, copy.size)
        self._inputs = {x: device.host_memory(tensors[x].nbytes).view(_INT32) for x in ("tokens", "offset", "mask")}
        calls = [device.upload_call(buffers[name], 0, data) for name, data in self._inputs.items()] + decode
        row_bytes = shape.width * _FLOAT32.itemsize
        for part in "kv":
            cache, new = buffers[f"self_{part}"], buffers[f"this_self_{part}"]
            for layer in range(shape.layers):
                row = Varying(layer * shape.context * row_bytes, per_start=row_bytes)
                calls += device.copy_calls(cache, row, new, layer * row_bytes, row_bytes)
        download, logits = device.download_call(buffers["logits"], tensors["logits"].nbytes)
        self._logits: Array = logits.view(_FLOAT32)
        self._encode_calls = CallList({"Whisper's encoder": encode})
        self._prefill_calls = CallList({"Whisper's decoder": calls})
        self._step_calls = CallList({"Whisper's decoder": [*calls, download]})

    def _encode(self, mel: Array) -> None:
        with self._device.borrowed():
            self._device.write(self._buffers["mel"], 0, mel)
            self._encode_calls.run()
            if self._deaf_logits is not None:
                self._check_chaining(self._deaf_logits)
                self._deaf_logits = None
            for name in ("self_k", "self_v"):  # a NaN in a hidden row would still poison attention
                self._device.zero(self._buffers[name])

    def _step(self, token: int, offset: int) -> Array:
        with self._device.borrowed():
            self._run(self._step_calls, token, offset)
            return self._logits.copy()

    def _prefill(self, tokens: Sequence[int], offset: int) -> None:
        for place, token in enumerate(tokens, offset):
            with self._device.borrowed():
                self._run(self._prefill_calls, token, place)

    def _run(self, calls: CallList, token: int, offset: int) -> None:
        inputs = self._inputs
        inputs["tokens"][0], inputs["offset"][0] = token, offset
        inputs["mask"][:offset], inputs["mask"][offset:] = 0, 1
        calls.run(offset)

    def _release(self) -> None:
        self._device.close()


def _bind(program: Program, tensors: Tensors, buffers: dict[str, Buffer]) -> list[DriverCall]:
    return program.bind(0, [buffers[x.name] for x in tensors.inputs], [buffers[x.name] for x in tensors.outputs])


def check_files(files: WhisperFiles, chip: str | None) -> None:
    """Refuse files that a driver should not see. `chip` is the family that this machine runs, if that is known."""
    for path, wanted in zip(files.compiled, WhisperShape.of(files).tensors(), strict=True):
        if header := read_axmodel(path):
            if chip and header.chip not in (None, chip):
                raise ModelError(f"{path} is compiled for an {header.chip}, but this machine runs {chip}.")
            check_tensors(path, header.signature[0], wanted)


def check_tensors(path: Path, found: Tensors, wanted: Tensors) -> None:
    for side, has, needs in zip(("input", "output"), found, wanted, strict=True):
        if len(has) != len(needs):
            raise ModelError(
                f"{path} has {len(has)} {side}s, but Whisper's current form has {len(needs)}: "
                f"{', '.join(tensor.name for tensor in needs)}. Get that form from AXERA-TECH/Whisper."
            )
        for tensor, needed in zip(has, needs, strict=True):
            right_type = tensor.nbytes == needed.nbytes if tensor.dtype is None else tensor.dtype == needed.dtype
            if tensor.shape != needed.shape or not right_type:
                raise ModelError(
                    f"In {path}, the {side} '{tensor.name}' is {tensor.dtype or 'of an unknown type'} "
                    f"{list(tensor.shape)}, but the config implies '{needed.name}' {needed.dtype} "
                    f"{list(needed.shape)}. The folder's four files must be of one Whisper."
                )
