"""The vendor's Python package as a backend. It copies whole caches on every call, but is the vendor's own."""

import inspect
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from axllm.base.errors import DeviceError, InputError
from axllm.base.tensors import Array
from axllm.device.encoder import CompiledEncoder
from axllm.device.host_stack import HostStack, read_signature
from axllm.device.stack import POST, model_name
from axllm.device.whisper import WhisperSessions, WhisperShape, check_tensors
from axllm.model.axmodel import Tensors
from axllm.model.description import Model, Progress
from axllm.model.read_ahead import reading_ahead
from axllm.model.speech import WhisperFiles

_CARD = "AXCLRTExecutionProvider"
_RELEASES = "https://github.com/AXERA-TECH/pyaxengine/releases"


class _Session:
    """Smooths over one habit: axengine demands the first group's input names in every group's feed."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self.get_inputs, self.get_outputs = session.get_inputs, session.get_outputs
        self._first_names = [node.name for node in session.get_inputs(0)]

    def run(self, output_names: None, input_feed: dict[str, Array], *, shape_group: int = 0) -> list[Array]:
        feed = dict(zip(self._first_names, input_feed.values(), strict=True)) | input_feed
        return list(self._session.run(output_names, feed, shape_group=shape_group))


def import_axengine() -> Any:
    try:
        with redirect_stdout(io.StringIO()):
            import axengine
    except (ImportError, OSError, AssertionError) as error:
        raise DeviceError(
            f"The axengine package cannot be used ({error}). It needs a driver, and its wheel from {_RELEASES}."
        ) from error
    if not {"shape_group", "kwargs"} & set(inspect.signature(axengine.InferenceSession.run).parameters):
        raise DeviceError(f"This axengine cannot choose shape groups. Install 0.1.3 or later from {_RELEASES}.")
    return axengine


def _advice(error: Exception) -> str:
    if "Unsupported data type" in str(error):
        return "This driver reports no type for bf16 tensors, and axengine needs one. Use --backend native."
    return "The file may be damaged or for another chip, or the device's memory full."


def _open_session(path: Path, name: str, card: int | None) -> _Session:
    options = {} if card is None else {"providers": [_CARD], "provider_options": [{"device_id": card}]}
    axengine = import_axengine()
    try:
        with redirect_stdout(io.StringIO()):
            return _Session(axengine.InferenceSession(str(path), **options))
    except (RuntimeError, ValueError, OSError, AssertionError) as error:
        raise DeviceError(f"axengine cannot load {name} ({path}): {error}\n{_advice(error)}") from error


class _Encoder(CompiledEncoder):
    def __init__(self, model: Model, stack: HostStack, path: Path, card: int | None) -> None:
        super().__init__(model, stack.layout.hidden, stack.encoder_spent, path)
        self._card = card
        self._session: _Session | None = None

    def _load(self) -> Tensors:
        self._session = _open_session(self.path, self.name, self._card)
        return read_signature(self._session)[0]

    def _run(self, inputs: list[Array]) -> list[Array]:
        assert self._session
        feed = {tensor.name: values for tensor, values in zip(self.tensors.inputs, inputs, strict=True)}
        try:
            outputs = self._session.run(None, feed)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise DeviceError(str(error)) from error
        return [output.copy() for output in outputs]  # in one release, the next run overwrites them

    def _unload(self) -> None:
        self._session = None


class AxengineWhisper(WhisperSessions):
    """Its caches are on the host, and axengine sends them all for every token."""

    backend, device = "axengine", "the device that axengine chose"

    def __init__(self, files: WhisperFiles, devices: Sequence[int], progress: Progress) -> None:
        super().__init__(WhisperShape.of(files))
        card = devices[0] if _on_card(devices) else None
        self._sessions: list[_Session] = []
        for done, (path, wanted) in enumerate(zip(files.compiled, self.shape.tensors(), strict=True)):
            progress(done, len(files.compiled))
            self._sessions.append(_open_session(path, "Whisper", card))
            check_tensors(path, read_signature(self._sessions[-1])[0], wanted)

    def _encode(self, mel: Array) -> None:
        self._cross = self._run(self._sessions[0], mel[None])
        self._cache = np.zeros((2, self.shape.layers, 1, self.shape.context, self.shape.width), np.float32)

    def _step(self, token: int, offset: int) -> Array:
        tokens, offsets = np.array([[token]], np.int32), np.array([offset], np.int32)
        mask = (np.arange(self.shape.context) >= offset).astype(np.int32)
        logits, *rows = self._run(self._sessions[1], tokens, *self._cache, *self._cross, offsets, mask)
        self._cache[:, :, :, offset : offset + 1] = rows
        return logits.reshape(-1)

    def _prefill(self, tokens: Sequence[int], offset: int) -> None:
        for place, token in enumerate(tokens, offset):
            self._step(token, place)

    def _run(self, session: _Session, *inputs: Array) -> list[Array]:
        feed = {node.name: array for node, array in zip(session.get_inputs(0), inputs, strict=True)}
        try:
            return [output.copy() for output in session.run(None, feed)]
        except (RuntimeError, ValueError, AssertionError) as error:
            raise DeviceError(f"Running Whisper failed: {error}") from error

    def _release(self) -> None:
        self._sessions.clear()


def _on_card(devices: Sequence[int]) -> bool:
    axengine = import_axengine()
    on_card = _CARD in axengine.get_available_providers() if devices else False
    if list(devices) not in ([], [0]) and not on_card:
        raise InputError("--devices chooses among cards, and axengine finds no card driver.")
    return on_card


def open_axengine(model: Model, devices: Sequence[int], max_context: int | None, progress: Progress) -> HostStack:
    on_card = _on_card(devices)
    sessions = []
    for done, path in enumerate(reading_ahead(model.compiled)):
        progress(done, len(model.compiled))
        card = devices[min(done * len(devices) // len(model.layers), len(devices) - 1)] if on_card else None
        sessions.append(_open_session(path, model_name(done if done < len(model.layers) else POST), card))
    stack = HostStack(sessions, model, max_context)
    stack.backend, stack.device = "axengine", "the device that axengine chose"
    stack.encoders = [_Encoder(model, stack, path, devices[0] if on_card else None) for path in model.encoders]
    return stack
