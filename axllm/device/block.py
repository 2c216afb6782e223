"""The consecutive layers on one device: their files, their buffers, and the driver calls that make a pass."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from axllm.base.errors import InputError
from axllm.base.tensors import BF16, Array, as_bytes
from axllm.device.drivers.base import Buffer, Device, Program, aligned
from axllm.device.drivers.library import CallList, DriverCall, Varying
from axllm.device.layout import CACHE_OUTPUTS, CACHES, PER_LAYER_INPUT, Layout
from axllm.device.memory import MemoryPlan
from axllm.device.stack import POST, Call, Shortcut, model_name
from axllm.model.axmodel import Signature

_ADVICE = (
    "If the file is truncated or for another chip, download it again. If device memory is full, try --device-memory."
)


class Binding(NamedTuple):
    """One choice of buffers for a group."""

    group: int
    side: int = 0  # which state buffer holds the old state
    by_row: bool = False  # the decode group stands in for a prefill group, with buffers of its own
    in_place: bool = False  # a layer writes its K and V into the cache; the post model reads the last layer's output


@dataclass(frozen=True)
class Wiring:
    """Which buffer each tensor gets. Tensors with the same key share one."""

    layout: Layout
    first_layers: tuple[int, ...] = (0,)  # of each device
    chained: bool = True  # one layer's output buffer is the next one's input
    recurrent_by_row: bool = False
    buffer_per_reader: bool = False  # else the layers that read one layer's K and V share a copy of them
    shortcuts: tuple[Shortcut, ...] = ()

    def variants(self, layer: int) -> Iterator[tuple[list[int], int, bool]]:
        """The groups that a layer may run with each `side` and `by_row`."""
        if layer == POST:
            yield [0], 0, False
            return
        recurrent = self.layout.specs[layer].state_bytes
        for side in (0, 1) if recurrent else (0,):
            yield [group.number for group in self.layout.groups(layer)], side, False
            if recurrent and self.recurrent_by_row:
                yield [self.layout.decode_group(layer).number], side, True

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
        largest: dict[Hashable, dict[tuple[str, bool], int]] = {}  # layers that are alike share their signature
        for layer, signature in signatures.items():
            for groups, side, by_row in self.variants(layer):
                if (alike := (id(signature), *groups)) not in largest:
                    largest[alike] = _largest_tensors([signature[group] for group in groups])
                for (role, output), needed in largest[alike].items():
                    key = self.key(layer, role, output, side, by_row)
                    size, written = sizes.get(key, (0, False))
                    sizes[key] = max(size, aligned(needed)), written or output
        return sizes


def _largest_tensors(groups: Signature) -> dict[tuple[str, bool], int]:
    """The most bytes in any of these groups, by a tensor's role and whether it is an output."""
    sizes: dict[tuple[str, bool], int] = {}
    for group in groups:
        for output, tensors in zip((False, True), group, strict=True):
            for tensor in tensors:
                sizes[tensor.role, output] = max(sizes.get((tensor.role, output), 0), tensor.nbytes)
    return sizes


class Block:
    """Every pass runs in one way: its driver calls are recorded the first time, and then replayed."""

    wiring: Wiring

    def __init__(self, device: Device, files: dict[int, Path], budget: int | None) -> None:
        self.device, self.files = device, files
        self.layers = range(min(files.keys() - {POST}), max(files) + 1)
        self.buffers: dict[str, Buffer] = {}
        self.programs: dict[int, Program] = {}  # those that stay loaded
        self.mirror_fillers: set[int] = set()  # layers before which a pass's K and V are copied from their source
        self._bound: dict[tuple[int, Binding], list[DriverCall]] = {}  # for the programs that stay loaded
        self._reported: dict[int, Signature] = {}  # by the driver
        self._recorded: dict[Hashable, CallList] = {}
        self._inputs: dict[str, memoryview] = {}  # host memory that the recorded calls upload from, by buffer
        self._masks: dict[str, bytes] = {}  # a decode step's, as they are on the device
        self._visitor: Program | None = None  # a program that is loaded for one pass
        with device.borrowed():
            self.plan = MemoryPlan(device, files, budget)

    def load(self, layer: int, expected: Signature | None) -> Signature:
        """Load a file for the first time, and keep it if there is room. Returns the tensors that the driver reports."""
        with self.device.borrowed():  # file by file, so that other models keep running
            with self.plan.measuring(layer):
                program = self._load_file(layer, expected)
            self._reported[layer] = program.signature
            if self.plan.keeps(layer):
                self.programs[layer] = program
            else:
                program.unload()
        return program.signature

    def _load_file(self, layer: int, expected: Signature | None) -> Program:
        return self.device.load(self.files[layer], model_name(layer), _ADVICE, expected)

    def wire(self, wiring: Wiring, signatures: dict[int, Signature]) -> None:
        """Allocate the buffers that are still missing. Most groups are bound to them when they first run."""
        sizes = wiring.buffer_sizes({layer: signatures[layer] for layer in self.files})
        missing = {
            key: need for key, need in sizes.items() if key not in self.buffers or self.buffers[key].size < need[0]
        }
        with self.device.borrowed():
            self.unload(self.plan.make_room(sum(size for size, _ in missing.values())))
            self.forget_passes()
            self._bound.clear()
            for key, (size, output) in missing.items():
                self.buffers[key] = self.device.allocate(size, output)
                self.device.zero(self.buffers[key])
                if key in ("input", "indices") or key.startswith("mask"):
                    self._inputs[key] = self.device.host_memory(size).data
                elif key == PER_LAYER_INPUT:
                    self._inputs[key] = self.device.host_memory(size * wiring.layout.layers).data
            self.wiring = wiring
            for layer in self.programs:  # so that a driver that cannot bind fails the load, and not a check
                self._model_calls(layer, Binding(0 if layer == POST else wiring.layout.decode_group(layer).number))
            if POST in self.files and (tensor := wiring.layout.post_output):
                buffer = self.buffer(POST, tensor.role, True)
                self._download_post, data = self.device.download_call(buffer, tensor.nbytes)
                self.post_output: Array = data.view(np.dtype(tensor.dtype))

    def buffer(self, layer: int, role: str, output: bool = False, side: int = 0, by_row: bool = False) -> Buffer:
        return self.buffers[self.wiring.key(layer, role, output, side, by_row)]

    # The methods below need the device to be borrowed.

    def unload(self, layers: list[int]) -> None:
        for layer in layers:
            self.forget_passes()
            self.programs.pop(layer).unload()

    def forget_passes(self) -> None:
        """Nothing is left running on the device afterwards."""
        self._recorded.clear()
        self._masks.clear()
        if self.device.stream:
            self.device.stream.close()

    def run(self, call: Call, layers: range, sides: Mapping[int, int], then_post: bool) -> None:
        """Run one layer, or several that stay loaded. `sides` says which state buffer each recurrent layer reads."""
        try:
            uploads = self._stage_inputs(call) if layers.start == self.layers.start else ()
            key = (call.shape, layers, uploads, then_post, *sides.values())
            calls = self._recorded.get(key)
            if calls is None:
                calls = self._record(call, layers, uploads, sides, then_post)
                depends_on_real_rows = self.wiring.recurrent_by_row and call.shape.rows > 1
                if not (self._visitor or depends_on_real_rows):
                    self._recorded[key] = calls
            calls.run(call.start, call.real)
        except BaseException:
            self.forget_passes()
            raise
        finally:
            if layers.start not in self.programs:
                self._visitor = None
                self.device.unload_all_but(self.programs.values())  # also one that is half loaded

    def post(self, row: int | None) -> Array:
        """The post model's output for a row of the last layer's. With None, for the row in its own input buffer."""
        calls = self._recorded.get((POST, row))
        if calls is None:
            calls = self._recorded[POST, row] = CallList({model_name(POST): self._post_calls(row)})
        calls.run()
        return self.post_output

    def read_output(self, layer: int, rows: int) -> Array:
        """A copy of a layer's first output rows."""
        data = self.device.read(self.buffer(layer, "output", True), 0, 2 * rows * self.wiring.layout.hidden)
        return np.array(data.view(BF16)).reshape(rows, -1)

    def add_to_output(self, layer: int, rows: slice, features: Array) -> None:
        """No compiled file adds, so these rows visit the host."""
        output, offset = self.buffer(layer, "output", True), rows.start * features[0].nbytes
        hidden = self.device.read(output, offset, features.nbytes).view(BF16).reshape(features.shape)
        self.device.write(output, offset, hidden + features)

    def _stage_inputs(self, call: Call) -> tuple[tuple[str, int], ...]:
        """Copy a pass's inputs to host memory. Returns the key and size of each that must go up before it."""
        inputs: dict[str, bytes | memoryview] = {"input": call.hidden.tobytes(), "indices": call.indices.tobytes()}
        for layer_type, mask in enumerate(call.masks):
            if (key := f"mask {layer_type}") not in self._inputs:
                continue
            if call.shape.rows > 1:  # a chunk's mask may have megabytes, and seldom comes twice
                inputs[key], self._masks[key] = as_bytes(mask).data, b""
            elif (data := mask.tobytes()) != self._masks.get(key):
                inputs[key] = self._masks[key] = data
        uploads = []
        for key, source in inputs.items():
            self._inputs[key][: len(source)] = source
            uploads.append((key, len(source)))
        if call.per_layer is not None:
            self._inputs[PER_LAYER_INPUT][: call.per_layer.nbytes] = call.per_layer.tobytes()
        return tuple(uploads)

    def _record(
        self, call: Call, layers: range, uploads: Sequence[tuple[str, int]], sides: Mapping[int, int], then_post: bool
    ) -> CallList:
        calls = {model_name(layer): self._layer_calls(layer, call, sides.get(layer, 0)) for layer in layers}
        is_queued = Shortcut.ONE_STREAM in self.wiring.shortcuts and call.shape.rows == 1 and len(layers) > 1
        if is_queued and (stream := self.device.stream):
            calls = {place: stream.queued(of_layer) for place, of_layer in calls.items()}
            calls[f"layers {layers[0]} to {layers[-1]}"] = [stream.wait_call()]  # it does not say which one failed
        calls[model_name(layers[0])][:0] = [self._upload(key, 0, size) for key, size in uploads]
        if then_post:
            calls[model_name(POST)] = self._post_calls(0)
        return CallList(calls)

    def _post_calls(self, row: int | None) -> list[DriverCall]:
        in_place = row == 0 and self.wiring.chained
        calls = []
        if row is not None and not in_place:
            size, output = 2 * self.wiring.layout.hidden, self.buffer(self.layers[-1], "output", True)
            calls = self.device.copy_calls(
                self.buffers["post input"], 0, output.first((row + 1) * size), row * size, size
            )
        calls += self._model_calls(POST, Binding(0, in_place=in_place))
        return [*calls, self._download_post]

    def _upload(self, key: str, start: int, size: int, target: str | None = None, offset: int = 0) -> DriverCall:
        """Part of an input, to the buffer with the same key or to `target`."""
        source = np.asarray(self._inputs[key][start : start + size])
        return self.device.upload_call(self.buffers[target or key], offset, source)

    def _layer_calls(self, layer: int, call: Call, side: int) -> list[DriverCall]:
        wiring, calls = self.wiring, []
        spec, group = wiring.layout.specs[layer], call.shape.groups[wiring.layout.type_of[layer]]
        if not wiring.chained and layer != self.layers.start:
            size, previous = call.hidden.nbytes, self.buffer(layer - 1, "output", True)
            calls += self.device.copy_calls(self.buffers["input"], 0, previous.first(size), 0, size)
        if spec.state_bytes and wiring.recurrent_by_row and group.rows > 1:
            return calls + self._calls_by_row(layer, call, side)
        if call.per_layer is not None:
            size = call.per_layer[layer].nbytes
            calls.append(self._upload(PER_LAYER_INPUT, layer * size, size))
        if layer in self.mirror_fillers:
            calls += self._mirror_calls(layer, group.history)
        in_place = spec.kv_width > 0 and group.rows == 1 and Shortcut.ROWS_IN_PLACE in wiring.shortcuts
        calls += self._model_calls(layer, Binding(group.number, side, in_place=in_place))
        if spec.kv_width and not in_place:
            row = 2 * spec.kv_width
            for role, output in zip(CACHES, CACHE_OUTPUTS, strict=True):
                cache, rows = self.buffer(layer, role), self.buffers[output].first(group.rows * row)
                calls += self.device.copy_calls(cache, Varying(per_start=row), rows, 0, Varying(per_real=row))
        return calls

    def _mirror_calls(self, layer: int, history: int) -> Iterator[DriverCall]:
        """The pass's K and V go to their own rows for later passes, and then after the history for this one."""
        layout = self.wiring.layout
        source = layout.specs[layer].kv_source
        assert source is not None
        row = 2 * layout.specs[source].kv_width
        own_rows, size = Varying(per_start=row), Varying(per_real=row)
        for role in CACHES:
            mirror, cache = self.buffer(layer, role), self.buffer(source, role)
            for offset in (own_rows, history * row):
                yield from self.device.copy_calls(mirror, offset, cache, own_rows, size)

    def _calls_by_row(self, layer: int, call: Call, side: int) -> list[DriverCall]:
        """Feed a chunk to a recurrent layer's decode group. The old state, on `side`, stays whole here too."""
        layout, buffers, copy = self.wiring.layout, self.buffers, self.device.copy_calls
        size, hidden, output = 2 * layout.hidden, self.buffer(layer, "input"), self.buffer(layer, "output", True)
        calls = copy(output, 0, hidden, 0, call.hidden.nbytes)  # so that pad rows are finite
        calls.append(self._upload(f"mask {layout.type_of[layer]}", 0, 2, "row mask"))
        for row in range(call.real):
            for role, state_size in zip(CACHES, layout.specs[layer].state_bytes or (), strict=True):
                state = self.buffer(layer, role, side=1 - side if row else side)
                calls += copy(buffers[f"row {role}"], 0, state, 0, state_size)
            calls += copy(buffers["row input"], 0, hidden.first((row + 1) * size), row * size, size)
            for axis in range(len(call.indices)):
                calls.append(self._upload("indices", 4 * (axis * call.shape.rows + row), 4, "row indices", 4 * axis))
            if call.per_layer is not None:
                width = 2 * layout.per_layer_width
                calls.append(self._upload(PER_LAYER_INPUT, (layer * call.shape.rows + row) * width, width))
            calls += self._model_calls(layer, Binding(layout.decode_group(layer).number, side, by_row=True))
            calls += copy(output.first((row + 1) * size), row * size, buffers["row output"], 0, size)
        return calls

    def _model_calls(self, layer: int, binding: Binding) -> list[DriverCall]:
        if layer not in self.programs:
            self._visitor = self._visitor or self._load_file(layer, self._reported[layer])
            return self._bind(self._visitor, layer, binding)
        if (layer, binding) not in self._bound:
            self._bound[layer, binding] = self._bind(self.programs[layer], layer, binding)
        return self._bound[layer, binding]

    def _bind(self, program: Program, layer: int, binding: Binding) -> list[DriverCall]:
        group, side, by_row, in_place = binding
        tensors = program.signature[group]
        inputs = [self.buffer(layer, tensor.role, False, side, by_row) for tensor in tensors.inputs]
        outputs = [self.buffer(layer, tensor.role, True, side, by_row) for tensor in tensors.outputs]
        if in_place and layer == POST:
            inputs = [self.buffer(self.layers[-1], "output", True)]
        elif in_place:
            for number, tensor in enumerate(tensors.outputs):
                if tensor.role in CACHE_OUTPUTS:
                    cache = self.buffer(layer, tensor.role.removesuffix("_out"))
                    outputs[number] = cache._replace(row_bytes=tensor.nbytes)
        return program.bind(group, inputs, outputs)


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
