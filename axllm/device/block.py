"""The consecutive layers on one device: loading their files, and the buffers that they share."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from axllm.base.errors import DeviceError, InputError
from axllm.base.tensors import BF16, Array
from axllm.device.drivers.base import Buffer, CardStream, Device, Program, RowOutputs, SplitNpuError, aligned
from axllm.device.drivers.library import DriverCall, RowAddresses
from axllm.device.layout import CACHE_OUTPUTS, CACHES, PER_LAYER_INPUT, Layout
from axllm.device.memory import MemoryPlan
from axllm.device.stack import POST, Call, model_name
from axllm.model.axmodel import Signature


class Binding(NamedTuple):
    """One choice of buffers for a group."""

    group: int
    side: int = 0  # which state buffer holds the old state
    by_row: bool = False  # the decode group stands in for a prefill group, with buffers of its own
    in_place: bool = False  # a layer writes its K and V into the cache; the post model reads the last layer's output


@dataclass(frozen=True)
class Wiring:
    layout: Layout
    first_layers: tuple[int, ...] = (0,)  # of each device
    chained: bool = True  # one layer's output buffer is the next one's input
    recurrent_by_row: bool = False
    buffer_per_reader: bool = False  # else the layers that read one layer's K and V share a copy of them

    def bindings(self, layer: int) -> Iterator[Binding]:
        if layer == POST:
            yield Binding(0)
            return
        recurrent = self.layout.specs[layer].state_bytes
        for side in (0, 1) if recurrent else (0,):
            yield from (Binding(group.number, side) for group in self.layout.groups(layer))
            if recurrent and self.recurrent_by_row:
                yield Binding(self.layout.decode_group(layer).number, side, by_row=True)

    def key(self, layer: int, role: str, output: bool = False, side: int = 0, by_row: bool = False) -> str:
        if layer == POST:
            return f"post {role} out" if output else f"post {role}"
        if role in self.layout.lora:
            return f"{role} {layer}"
        if role in CACHE_OUTPUTS and self.layout.specs[layer].state_bytes:
            return self._cache_key(layer, role.removesuffix("_out"), 1 - side)
        if by_row and role != PER_LAYER_INPUT:
            return f"row {role}"
        if role in CACHES:
            return self._cache_key(layer, role, side)
        if role == "mask":
            return f"mask {self.layout.type_of[layer]}"
        if role == "output":  # chained layers take turns with two output buffers
            return f"output {layer % 2 if self.chained else 0}"
        if role == "input" and self.chained and layer not in self.first_layers:
            return self.key(layer - 1, "output", True)
        return role

    def _cache_key(self, layer: int, role: str, side: int) -> str:
        spec = self.layout.specs[layer]
        if spec.state_bytes:
            return f"{role} {layer} side {side}"
        if spec.kv_source is not None and not self.buffer_per_reader:
            return f"{role} {spec.kv_source} for type {self.layout.type_of[layer]}"
        return f"{role} {layer}"

    def buffer_sizes(self, signatures: dict[int, Signature]) -> dict[str, tuple[int, bool]]:
        """By key, the bytes that the largest group needs, and whether the NPU writes them."""
        sizes: dict[str, tuple[int, bool]] = {}
        for layer, signature in signatures.items():
            for group, side, by_row, _ in self.bindings(layer):
                for output, tensors in zip((False, True), signature[group], strict=True):
                    for tensor in tensors:
                        key = self.key(layer, tensor.role, output, side, by_row)
                        size, written = sizes.get(key, (0, False))
                        sizes[key] = max(size, aligned(tensor.nbytes)), written or output
        return sizes


class RunError(DeviceError):
    """An error that already says where in the model it happened."""

    @classmethod
    def at(cls, layer: int, error: Exception) -> "RunError":
        return cls(f"Running {model_name(layer)} failed: {error}")


class PreparedRun:
    def __init__(
        self, calls: Mapping[int, Sequence[DriverCall]], addresses: RowAddresses | None, stream: CardStream | None
    ) -> None:
        """`calls` are by layer. With `addresses` K and V go in place, and with a `stream` the calls are queued."""
        self._layers = list(calls)
        self._calls = [call.run for of_layer in calls.values() for call in of_layer]
        self._origins = {call.run: (layer, call) for layer, of_layer in calls.items() for call in of_layer}
        self._addresses, self._stream = addresses, stream

    def run(self, row: int = 0) -> None:
        """K and V that go in place go to this cache row. No call is still running afterwards, even if this raises."""
        if self._addresses:
            self._addresses.point_at(row)
        if self._stream:
            self._stream.open()
        try:
            for run in self._calls:
                if code := run():
                    layer, call = self._origins[run]
                    raise RunError.at(layer, call.failure(code))
        finally:
            if self._stream:
                self._wait(self._stream)

    def _wait(self, stream: CardStream) -> None:
        try:
            stream.wait()
        except DeviceError as error:  # the driver does not say which call it was
            raise RunError(f"Running layers {self._layers[0]} to {self._layers[-1]} failed: {error}") from error


_ADVICE = (
    "If the file is truncated or for another chip, download it again. If device memory is full, try --device-memory."
)


class Block:
    wiring: Wiring

    def __init__(self, device: Device, files: dict[int, Path], budget: int | None) -> None:
        self.device, self.files = device, files
        self.layers = [layer for layer in files if layer != POST]
        self.buffers: dict[str, Buffer] = {}
        self._programs: dict[int, Program] = {}  # those that stay loaded
        self._runs: dict[tuple[int, Binding], PreparedRun] = {}  # one layer each, for those programs
        self._steps: dict[Hashable, PreparedRun] = {}  # whole decode steps
        self._masks: dict[int, bytes] = {}  # on the device, by layer type
        self._needs_only_caches = False  # no layer takes another's K and V, or a per-layer input
        with device.borrowed():
            self.plan = MemoryPlan(device, files, budget)

    def load(self, layer: int) -> Signature:
        """Load a file for the first time, and keep it if there is room. Returns the tensors that the driver reports."""
        with self.device.borrowed():  # file by file, so that other models keep running
            with self.plan.measuring(layer):
                program = self._load_file(layer)
            if self.plan.keeps(layer):
                self._programs[layer] = program
            else:
                program.unload()
        return program.signature

    def wire(self, wiring: Wiring, signatures: dict[int, Signature]) -> None:
        """Allocate the buffers that are still missing, and bind the programs that stay loaded."""
        sizes = wiring.buffer_sizes({layer: signatures[layer] for layer in self.files})
        missing = {
            key: need for key, need in sizes.items() if key not in self.buffers or self.buffers[key].size < need[0]
        }
        with self.device.borrowed():
            self._unload(self.plan.make_room(sum(size for size, _ in missing.values())))
            self._forget_prepared()
            self._masks.clear()
            for key, (size, output) in missing.items():
                self.buffers[key] = self.device.allocate(size, output)
                self.device.zero(self.buffers[key])
            self.wiring = wiring
            reads_others = any(wiring.layout.specs[layer].kv_source is not None for layer in self.layers)
            self._needs_only_caches = not (reads_others or wiring.layout.per_layer_width)
            for layer, program in self._programs.items():
                for binding in wiring.bindings(layer):
                    self._runs[layer, binding] = self._prepare([(layer, program, binding)])

    def make_room_for_encoder(self, size: int, loaded: int) -> None:
        """Only while the device is borrowed."""
        self._unload(self.plan.make_room_for_encoder(size, loaded))

    def _unload(self, layers: list[int]) -> None:
        for layer in layers:
            self._forget_prepared()
            self._programs.pop(layer).unload()

    def _forget_prepared(self) -> None:
        self._runs.clear()
        self._steps.clear()

    @property
    def can_prepare_steps(self) -> bool:
        """Whether the host has nothing to load, copy or upload between the layers of a decode step."""
        return len(self._programs) == len(self.files) and self._needs_only_caches

    def buffer(self, layer: int, role: str, output: bool = False, side: int = 0, by_row: bool = False) -> Buffer:
        return self.buffers[self.wiring.key(layer, role, output, side, by_row)]

    def upload(self, hidden: Array, call: Call) -> None:
        """The inputs that all layers share. Only while the device is borrowed, like the methods below."""
        write, buffers = self.device.write, self.buffers
        write(buffers["input"], 0, hidden.tobytes())
        write(buffers["indices"], 0, call.indices.tobytes())
        for layer_type, mask in enumerate(call.masks):
            buffer, data = buffers.get(f"mask {layer_type}"), mask.tobytes()
            if buffer and data != self._masks.pop(layer_type, None):  # popped, since the write may fail halfway
                write(buffer, 0, data)
            self._masks[layer_type] = data

    def writers(self, call: Call) -> list[Callable[[], None]]:
        """What `upload` does, for arrays that are updated in place."""
        self._masks.clear()  # the writers will change the device's masks without recording them
        arrays = {"input": call.hidden, "indices": call.indices} | {f"mask {n}": x for n, x in enumerate(call.masks)}
        return [self.device.writer(self.buffers[key], array) for key, array in arrays.items()]

    def read_output(self, layer: int, like: Array) -> Array:
        data = self.device.read(self.buffer(layer, "output", True), 0, like.nbytes)
        return data.view(BF16).reshape(like.shape).copy()

    def add_to_output(self, layer: int, rows: slice, features: Array) -> None:
        """No compiled file adds, so these rows visit the host."""
        output, offset = self.buffer(layer, "output", True), rows.start * features[0].nbytes
        hidden = self.device.read(output, offset, features.nbytes).view(BF16).reshape(features.shape)
        self.device.write(output, offset, hidden + features)

    def execute(self, layer: int, binding: Binding, row: int = 0) -> None:
        """`row` is the cache row for K and V, if they go in place."""
        prepared = self._runs.get((layer, binding))
        if not prepared and layer in self._programs:
            prepared = self._runs[layer, binding] = self._prepare([(layer, self._programs[layer], binding)])
        if prepared:
            prepared.run(row)
            return
        try:
            self._prepare([(layer, self._load_file(layer), binding)]).run(row)
        finally:
            self.device.unload_all_but(self._programs.values())  # also one that is half loaded

    def decode_step(self, call: Call, sides: dict[int, int], queued: bool) -> PreparedRun:
        """With rows in place. `sides` says which state buffer each recurrent layer reads."""
        key = (call.shape, call.depth, queued, *sides.values())
        if step := self._steps.get(key):
            return step
        layout, parts = self.wiring.layout, []
        for layer in self.layers_in(call):
            group = call.shape.groups[layout.type_of[layer]]
            binding = Binding(group.number, sides.get(layer, 0), in_place=layout.specs[layer].kv_width > 0)
            parts.append((layer, self._programs[layer], binding))
        step = self._steps[key] = self._prepare(parts, self.device.stream if queued else None)
        return step

    def layers_in(self, call: Call) -> list[int]:
        return self.layers if call.depth is None else [layer for layer in self.layers if layer < call.depth]

    def _prepare(self, parts: list[tuple[int, Program, Binding]], stream: CardStream | None = None) -> PreparedRun:
        """Each part is a layer, its program, and the buffers that it is to run with."""
        in_place = [x.signature[binding.group] for layer, x, binding in parts if binding.in_place and layer != POST]
        addresses = RowAddresses(sum(len(tensors.outputs) for tensors in in_place)) if in_place else None
        calls = {layer: self._calls(layer, program, binding, addresses, stream) for layer, program, binding in parts}
        return PreparedRun(calls, addresses, stream)

    def _calls(
        self, layer: int, program: Program, binding: Binding, addresses: RowAddresses | None, stream: CardStream | None
    ) -> list[DriverCall]:
        group, side, by_row, in_place = binding
        tensors = program.signature[group]
        inputs = [self.buffer(layer, tensor.role, False, side, by_row) for tensor in tensors.inputs]
        outputs = [self.buffer(layer, tensor.role, True, side, by_row) for tensor in tensors.outputs]
        rows = None
        if in_place and layer == POST:
            inputs = [self.buffer(self.layers[-1], "output", True)]
        elif in_place and addresses:
            roles = [tensor.role for tensor in tensors.outputs]
            numbers = [roles.index(role) for role in CACHE_OUTPUTS]
            caches = [self.buffer(layer, role) for role in CACHES]
            rows = RowOutputs(numbers, caches, tensors.outputs[numbers[0]].nbytes, addresses)
        program.bind(group, inputs, outputs, binding)
        return program.prepare(group, binding, rows, stream)

    def _load_file(self, layer: int) -> Program:
        return load_program(self.device, self.files[layer], model_name(layer), _ADVICE)


def load_program(device: Device, path: Path, name: str, advice: str) -> Program:
    try:
        return device.load(path)
    except SplitNpuError:
        raise  # it names its own cause and cure
    except DeviceError as error:
        raise DeviceError(f"Loading {name} ({path}, {path.stat().st_size} bytes) failed: {error}\n{advice}") from error


def split_layers(devices: Sequence[Device], paths: dict[int, Path], budget: int | None) -> list[Block]:
    """Equal shares of consecutive layers. The post model goes with the last."""
    count = len(paths.keys() - {POST})
    if len(devices) > count:
        raise InputError(f"{count} layers cannot be split over {len(devices)} cards.")
    blocks = []
    for place, device in enumerate(devices):
        files = {layer: paths[layer] for layer in range(count) if layer * len(devices) // count == place}
        if device is devices[-1] and POST in paths:
            files[POST] = paths[POST]
        blocks.append(Block(device, files, budget))
    return blocks


class RepeatedStep:
    def __init__(self, block: Block, call: Call, queued: bool) -> None:
        self._block, self._call, self._queued = block, call, queued
        self._writers: list[Callable[[], None]] = []
        self._layers: PreparedRun | None = None

    def run(self, row: int) -> float | None:
        """K and V go to this cache row. Returns the seconds that the layers took, or None if it cannot run."""
        block = self._block
        with block.device.borrowed():
            if not block.can_prepare_steps:  # at any step, since another thread's image encoder can unload layers
                return None
            if self._layers is None:
                self._writers = block.writers(self._call)
                self._layers = block.decode_step(self._call, {}, self._queued)
            try:
                for write in self._writers:
                    write()
            except DeviceError as error:
                raise RunError.at(0, error) from error
            start = perf_counter()
            self._layers.run(row)
            return perf_counter() - start
