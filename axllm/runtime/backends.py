"""Open the stack that `--backend` names."""

from collections.abc import Sequence

from axllm.base.errors import DeviceError, InputError, ModelError
from axllm.device import drivers
from axllm.device.contract import check_build, model_headers
from axllm.device.encoder import Encoder
from axllm.device.stack import Stack
from axllm.device.whisper import DeviceWhisper, WhisperSessions, check_files
from axllm.model.description import Model, Progress
from axllm.model.speech import WhisperFiles


def open_stack(
    model: Model,
    backend: str,
    *,
    devices: Sequence[int],
    max_context: int | None,
    device_memory: float | None,
    groups: str | None,
    weights: str | None,
    progress: Progress,
) -> Stack:
    backend = _resolve(model, backend)
    if backend != "sim" and (groups or weights):
        raise InputError("--groups and --weights are for the simulator; a compiled model has its own.")
    if backend != "native" and device_memory:
        raise InputError(f"--device-memory needs the native backend, not {backend}.")
    if backend == "sim":
        from axllm.sim.stack import SimStack

        return SimStack(model, groups, weights or "f32", max_context, progress)
    check_build(model, model_headers(model), max_context)  # before a driver sees the files
    if backend == "axengine":
        from axllm.device.axengine import open_axengine

        return open_axengine(model, devices, max_context, progress)
    from axllm.device.device_stack import DeviceStack

    budget = int(device_memory * (1 << 20)) if device_memory else None
    return DeviceStack(drivers.open_devices(devices), model, max_context, budget, progress)


def open_whisper(
    files: WhisperFiles,
    backend: str = "auto",
    *,
    devices: Sequence[int] = (),
    device_memory: float | None = None,
    weights: str | None = None,
    skip_check: bool = False,
    progress: Progress = lambda done, total: None,
) -> WhisperSessions:
    """Whisper is never split: like an image encoder, it goes to the first of `devices`."""
    backend = _resolve(files, backend)
    if weights and (backend, weights) != ("sim", "f32"):
        raise InputError(f"Whisper has no --weights {weights}: the simulator runs it in f32, and a build has its own.")
    if backend != "native" and device_memory:
        raise InputError(f"--device-memory needs the native backend, not {backend}.")
    if backend == "sim":
        from axllm.sim.whisper import SimWhisper

        return SimWhisper(files.folder)
    check_files(files, drivers.detect_chip(devices))
    if backend == "axengine":
        from axllm.device.axengine import AxengineWhisper

        return AxengineWhisper(files, devices, progress)
    budget = int(device_memory * (1 << 20)) if device_memory else None
    return DeviceWhisper(drivers.open_devices(devices[:1])[0], files, budget, skip_check, progress)


def open_encoder(model: Model, stack: Stack) -> Encoder:
    """The model's image encoder, which is not loaded until it runs. Raises if there is none that can."""
    if model.vision and model.vision.problem:
        raise ModelError(model.vision.problem)
    if not stack.encoders:
        raise ModelError(f"{model.name} reads only text: it has no image encoder.")
    return stack.encoders[0]


def computed_by(model: Model, weights: str | None) -> str:
    """Whose arithmetic makes this model's rows. Rows from different arithmetic are never mixed."""
    return "npu" if model.compiled else f"sim-{weights or 'f32'}"


def _resolve(model: Model | WhisperFiles, backend: str) -> str:
    if not model.compiled:
        if backend not in ("auto", "sim"):
            raise ModelError(f"{model.name} is a checkpoint, not a compiled model. Use --backend sim.")
        return "sim"
    if backend == "sim":
        raise ModelError(f"The simulator cannot run the compiled files of {model.name}. Give it the checkpoint.")
    if backend == "axengine":
        return backend
    if drivers.find_drivers():
        return "native"
    problem = DeviceError(
        f"{drivers.missing_driver()}\n{model.name} is compiled for an NPU. "
        "Without one, run its Hugging Face checkpoint on the simulator."
    )
    if backend == "native":
        raise problem
    from axllm.device.axengine import import_axengine

    try:
        import_axengine()
    except DeviceError as error:
        raise problem from error
    return "axengine"
