"""The vendor's Python package as a backend. It copies whole caches on every call, but is the vendor's own."""

import inspect
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from axllm.base.errors import DeviceError, InputError
from axllm.base.tensors import Array
from axllm.device.encoder import CompiledEncoder
from axllm.device.host_stack import HostStack, read_signature
from axllm.device.stack import POST, model_name
from axllm.model.axmodel import Tensors
from axllm.model.description import Model, Progress
from axllm.model.read_ahead import reading_ahead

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


def open_axengine(model: Model, devices: Sequence[int], max_context: int | None, progress: Progress) -> HostStack:
    axengine = import_axengine()
    on_card = _CARD in axengine.get_available_providers() if devices else False
    if list(devices) not in ([], [0]) and not on_card:
        raise InputError("--devices chooses among cards, and axengine finds no card driver.")
    sessions = []
    for done, path in enumerate(reading_ahead(model.compiled)):
        progress(done, len(model.compiled))
        card = devices[min(done * len(devices) // len(model.layers), len(devices) - 1)] if on_card else None
        sessions.append(_open_session(path, model_name(done if done < len(model.layers) else POST), card))
    stack = HostStack(sessions, model, max_context)
    stack.backend, stack.device = "axengine", "the device that axengine chose"
    stack.encoders = [_Encoder(model, stack, path, devices[0] if on_card else None) for path in model.encoders]
    return stack
