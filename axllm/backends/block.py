"""The consecutive layers on one device: loading their files, and the buffers that they share."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from axllm.backends.device_memory import MemoryPlan
from axllm.backends.drivers.base import Buffer, Device, Program, RowOutputs
from axllm.backends.drivers.card_stream import CardStream
from axllm.backends.drivers.prepared import DriverCall, RowAddresses
from axllm.backends.drivers.split_npu import SplitNpuError
from axllm.backends.layout import CACHE_OUTPUTS, CACHES
from axllm.backends.prepared_run import PreparedRun
from axllm.backends.stack import POST, Call, model_name
from axllm.backends.wiring import Binding, Wiring
from axllm.errors import DeviceError, InputError
from axllm.model.signature import Signature
from axllm.tensors import BF16, Array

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
