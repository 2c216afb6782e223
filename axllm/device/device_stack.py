"""The stack that keeps the KV rows, the recurrent state and hidden states on the device: the `native` backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from time import perf_counter

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import BF16, Array
from axllm.device.block import Binding, Block, RepeatedStep, RunError, Wiring, split_layers
from axllm.device.contract import complete_types, model_files, model_headers, read_layout
from axllm.device.device_encoder import DeviceEncoder
from axllm.device.drivers.base import Buffer, Device
from axllm.device.layout import CACHES, PER_LAYER_INPUT, Group, Layout
from axllm.device.stack import POST, Call, Fault, Shortcut, Stack, StateSides
from axllm.model.axmodel import Signature
from axllm.model.description import Model, Progress
from axllm.model.read_ahead import reading_ahead

_CURRENT, _STALE = b"\0", b"\1"


class Mirror:
    """A copy of a layer's cache, in which each call's own rows follow the group's history.

    The cache itself cannot serve, because other sequences' rows may lie there. Only rows that
    differ are copied: in a decode step, the new row to its place in the cache and to the end.
    """

    def __init__(self, layout: Layout, source: int, buffers: list[Buffer]) -> None:
        self.source, self.buffers = source, buffers
        self.row_bytes = 2 * layout.specs[source].kv_width
        self._stale = bytearray(_STALE * layout.cache_rows(source))

    def outdate(self, start: int = 0, stop: int | None = None) -> None:
        """These rows no longer equal the cache's."""
        self._stale[start:stop] = _STALE * len(self._stale[start:stop])

    def copies(self, group: Group, call: Call) -> Iterator[tuple[int, int, int]]:
        """What to copy before `group` runs, as (row here, row in the cache, rows). Each counts as done at the next."""
        history = min(group.history, len(self._stale))
        while (start := self._stale.find(_STALE, 0, history)) >= 0:
            stop = self._stale.find(_CURRENT, start, history)
            stop = history if stop < 0 else stop
            yield start, start, stop - start
            self._stale[start:stop] = bytes(stop - start)
        self.outdate(group.history, group.history + call.real)
        yield group.history, call.start, call.real


Execute = Callable[[Block, int, Binding, int], None]  # runs and times a layer on so many rows


def run_by_row(block: Block, layer: int, call: Call, side: int, execute: Execute) -> None:
    """Feed a chunk to a recurrent layer's decode group. The old state, on `side`, stays whole here too."""
    device, buffers, layout = block.device, block.buffers, block.wiring.layout
    size, state_bytes = 2 * layout.hidden, layout.specs[layer].state_bytes or ()
    hidden, output = block.buffer(layer, "input"), block.buffer(layer, "output", True)
    device.zero(output)  # pad rows must be finite
    device.write(buffers["row mask"], 0, np.ones(1, BF16))
    for row in range(call.real):
        for role, state_size in zip(CACHES, state_bytes, strict=True):
            state = block.buffer(layer, role, side=1 - side if row else side)
            device.copy(buffers[f"row {role}"], 0, state, 0, state_size)
        device.copy(buffers["row input"], 0, hidden, row * size, size)
        device.write(buffers["row indices"], 0, call.indices[:, row])
        if call.per_layer is not None:
            device.write(buffers[PER_LAYER_INPUT], 0, call.per_layer[layer, row])
        execute(block, layer, Binding(layout.decode_group(layer).number, side, by_row=True), 1)
        device.copy(output, row * size, buffers["row output"], 0, size)


_POST_OF_COPY, _POST_IN_PLACE = Binding(0), Binding(0, in_place=True)


class DeviceStack(Stack):
    backend = "native"
    needs_check = True
    _queued = False
    _repeated: RepeatedStep | None = None  # kept for as long as each call repeats the one before

    def __init__(
        self, devices: Sequence[Device], model: Model, max_context: int | None, budget: int | None, progress: Progress
    ) -> None:
        """`devices` are this model's own access to the hardware, which other models may use too.

        They are closed with the stack, or when loading fails. `budget` is in bytes, for each device.
        """
        self._cleanup = ExitStack()
        for device in devices:
            self._cleanup.callback(device.close)
        self.device = " + ".join(device.name for device in devices)
        try:
            self._load(devices, model, max_context, budget, progress)
        except BaseException:
            self.close()
            raise

    def _load(
        self, devices: Sequence[Device], model: Model, limit: int | None, budget: int | None, progress: Progress
    ) -> None:
        self._blocks = split_layers(devices, model_files(model), budget)
        self._block_of = {layer: block for block in self._blocks for layer in block.files}
        reported: dict[int, Signature] = {}
        order = [layer for block in self._blocks for layer in sorted(block.files)]  # the post model first: it stays
        paths = reading_ahead([self._block_of[layer].files[layer] for layer in order])
        for layer, _ in zip(order, paths, strict=True):
            progress(len(reported), len(order))
            reported[layer] = self._block_of[layer].load(layer)
        self._signatures = complete_types(reported, model_headers(model))
        layers = [self._signatures[layer] for layer in range(len(model.layers))]
        self.layout = read_layout(layers, self._signatures.get(POST), model.layer_kinds, limit, model.embeds)
        self._sides = StateSides(self.layout)
        self.first_layers = tuple(block.layers[0] for block in self._blocks)
        self._wire(Wiring(self.layout, self.first_layers))
        if model.vision:  # on the first card, since the last has the post model
            self.encoder = DeviceEncoder(model, self.layout.hidden, self.encoder_spent, devices[0], self._fit_encoder)
            self._cleanup.callback(self.encoder.close)

    def _fit_encoder(self, size: int, loaded: int) -> None:
        self._blocks[0].make_room_for_encoder(size, loaded)
        self._count_memory()

    def _count_memory(self) -> None:
        self.device_memory = sum(block.plan.peak for block in self._blocks)

    def _wire(self, wiring: Wiring) -> None:
        """New buffers start as zeros: an empty cache, the state before any token, and no adapter."""
        for block in self._blocks:
            block.wire(wiring, self._signatures)
        self._wiring = wiring
        self._count_memory()
        layers = range(self.layout.layers)
        self._outputs = [self._block_of[layer].buffer(layer, "output", True) for layer in layers]
        self._caches = [[self._block_of[layer].buffer(layer, role) for role in CACHES] for layer in layers]
        self._mirrors: dict[int, Mirror] = {}  # by the first layer that reads each
        seen = set()
        for layer, spec in enumerate(self.layout.specs):
            place = self._block_of[layer], self._caches[layer][0]
            if spec.kv_source is not None and place not in seen:
                seen.add(place)
                self._mirrors[layer] = Mirror(self.layout, spec.kv_source, self._caches[layer])
        if output := self.layout.post_output:
            last = self._blocks[-1]
            with last.device.borrowed():
                self._read_post, data = last.device.reader(last.buffer(POST, output.role, True), output.nbytes)
            self._post_output = data.view(np.dtype(output.dtype))

    @property
    def chained(self) -> bool:
        return self._wiring.chained

    @property
    def route(self) -> str:
        how = "directly" if self.chained else "by copying, which is a little slower"
        return f"layers pass their results on {how}"

    def possible_shortcuts(self) -> tuple[Shortcut, ...]:
        if not self.chained:
            return ()
        can_queue = all(block.device.stream and block.can_prepare_steps for block in self._blocks)
        return tuple(Shortcut) if can_queue else (Shortcut.ROWS_IN_PLACE,)

    def use_shortcuts(self, shortcuts: tuple[Shortcut, ...]) -> None:
        super().use_shortcuts(shortcuts)
        self._queued = Shortcut.ONE_STREAM in shortcuts
        for device in (block.device for block in self._blocks):
            if device.stream and not self._queued:
                with device.borrowed():
                    device.stream.close()

    def _avoid(self, fault: Fault) -> str | None:
        """The routes are those of the vendor's own programs."""
        if fault is Fault.SHORTCUT and self.shortcuts:
            self.use_shortcuts(())
            return "This driver fails on the fastest route for decode steps, so they take the usual one."
        if fault is Fault.CHAINING and self.chained:
            self.use_shortcuts(())
            self._wire(replace(self._wiring, chained=False))
            return "This driver cannot hand one layer's output to the next, so it is copied instead."
        if fault is Fault.SHARED_KV and self._mirrors and not self._wiring.buffer_per_reader:
            self._wire(replace(self._wiring, buffer_per_reader=True))
            return "This driver cannot share K and V between layers, so each gets a copy, which is slower."
        if warning := super()._avoid(fault):
            self._wire(replace(self._wiring, recurrent_by_row=True))
        return warning

    def run(self, call: Call) -> None:
        self._repeated = (self._repeated or self._prepare_repeats(call)) if call.repeats else None
        if self._repeated and (seconds := self._repeated.run(call.start)) is not None:
            self.device_time += seconds
            return
        self._sides.forget_previous()
        for mirror in self._mirrors.values():
            if self._wiring.buffer_per_reader:
                mirror.outdate()  # this route trusts nothing that a layer was given before
            else:
                mirror.outdate(call.start, call.start + call.real)
        self._run_blocks(call)
        self._sides.swap(call.depth)

    def _prepare_repeats(self, call: Call) -> RepeatedStep | None:
        if len(self._blocks) > 1 or self._sides.current or not self._is_plain_step(call):
            return None
        return RepeatedStep(self._blocks[0], call, self._queued)

    def _is_plain_step(self, call: Call) -> bool:
        is_watched = self.tap or self.trace is not None
        return call.shape.rows == 1 and bool(self.shortcuts) and call.deepstack is None and not is_watched

    def _run_blocks(self, call: Call) -> None:
        hidden, is_plain_step = call.hidden, self._is_plain_step(call)
        for block in self._blocks:
            if not (layers := block.layers_in(call)):
                return
            layer = layers[0]
            try:
                if self._mirrors:
                    self._fetch_shared_rows(block, call)
                with block.device.borrowed():
                    block.upload(hidden, call)
                    if is_plain_step and block.can_prepare_steps:
                        step, start = block.decode_step(call, self._sides.current, self._queued), perf_counter()
                        step.run(call.start)
                        self.device_time += perf_counter() - start
                    else:
                        for layer in layers:
                            self._run_layer(block, layer, call)
                    if block is not self._blocks[-1]:
                        layer = layers[-1]
                        hidden = block.read_output(layer, hidden)
            except RunError:
                raise
            except DeviceError as error:
                raise RunError.at(layer, error) from error

    def _group(self, layer: int, call: Call) -> Group:
        return call.shape.groups[self.layout.type_of[layer]]

    def _fetch_shared_rows(self, block: Block, call: Call) -> None:
        """K and V from earlier cards cross through the host. Only one card is borrowed at a time."""
        for reader, mirror in self._mirrors.items():
            if reader in block.files and mirror.source not in block.files:
                for row, cache_row, count in mirror.copies(self._group(reader, call), call):
                    rows = self.read_rows(mirror.source, cache_row, cache_row + count)
                    self._write_halves(reader, row * mirror.row_bytes, rows)

    def _run_layer(self, block: Block, layer: int, call: Call) -> None:
        device, buffers = block.device, block.buffers
        spec, group = self.layout.specs[layer], self._group(layer, call)
        if not self._wiring.chained and layer != block.layers[0]:
            device.copy(buffers["input"], 0, self._outputs[layer - 1], 0, call.hidden.nbytes)
        if call.per_layer is not None:
            device.write(buffers[PER_LAYER_INPUT], 0, call.per_layer[layer])
        if spec.kv_width and group.rows == 1 and self.shortcuts:
            self._execute(block, layer, Binding(group.number, in_place=True), 1, call.start)
        elif spec.kv_width:
            self._execute(block, layer, Binding(group.number), call.real)
            offset, size = call.start * 2 * spec.kv_width, call.real * 2 * spec.kv_width
            keys, values = self._caches[layer]
            device.copy(keys, offset, buffers["K_cache_out"], 0, size)
            device.copy(values, offset, buffers["V_cache_out"], 0, size)
        elif spec.kv_source is not None:
            self._copy_shared_rows(block, layer, call)
            self._execute(block, layer, Binding(group.number), call.real)
        elif self._wiring.recurrent_by_row and group.rows > 1:
            run_by_row(block, layer, call, self._sides.current[layer], self._execute)
        else:
            self._execute(block, layer, Binding(group.number, self._sides.current[layer]), call.real)
        if self.tap:
            self.tap(layer, block.read_output(layer, call.hidden)[0, : call.real])
        if deepstack := call.deepstack_for(layer):
            block.add_to_output(layer, *deepstack)

    def _copy_shared_rows(self, block: Block, reader: int, call: Call) -> None:
        mirror = self._mirrors.get(reader)
        if mirror and mirror.source in block.files:
            size = mirror.row_bytes
            for row, cache_row, count in mirror.copies(self._group(reader, call), call):
                for target, cache in zip(mirror.buffers, self._caches[mirror.source], strict=True):
                    block.device.copy(target, row * size, cache, cache_row * size, count * size)

    def _execute(self, block: Block, layer: int, binding: Binding, rows: int, cache_row: int = 0) -> None:
        start = perf_counter()
        block.execute(layer, binding, cache_row)
        self._spent(layer, rows, start, perf_counter())

    def read_output(self, rows: int) -> Array:
        device = self._blocks[-1].device
        with device.borrowed():
            return device.read(self._outputs[-1], 0, 2 * rows * self.layout.hidden).view(BF16).reshape(rows, -1).copy()

    def post_of(self, hidden: Array) -> Array:
        return self.post(hidden)

    def post(self, row: int | Array) -> Array:
        """`row` is the number of a row of the last call's output, or the row itself."""
        block, size, binding = self._blocks[-1], 2 * self.layout.hidden, _POST_OF_COPY
        try:
            with block.device.borrowed():
                if isinstance(row, np.ndarray):
                    block.device.write(block.buffers["post input"], 0, row)
                elif row == 0 and self._wiring.chained:
                    binding = _POST_IN_PLACE
                else:
                    block.device.copy(block.buffers["post input"], 0, self._outputs[-1], row * size, size)
                self._execute(block, POST, binding, 1)
                self._read_post.make()
                return self._post_output
        except RunError:
            raise
        except DeviceError as error:
            raise RunError.at(POST, error) from error

    def read_rows(self, layer: int, start: int, stop: int) -> Array:
        device, width = self._block_of[layer].device, self.layout.specs[layer].kv_width
        rows = np.empty((2, stop - start, width), np.uint16)
        with device.borrowed():
            for half, buffer in zip(rows, self._caches[layer], strict=True):
                half[:] = device.read(buffer, 2 * start * width, half.nbytes).view(np.uint16).reshape(half.shape)
        return rows.view(BF16)

    def write_rows(self, layer: int, start: int, rows: Array) -> None:
        for mirror in self._mirrors.values():
            if mirror.source == layer:
                mirror.outdate(start, start + rows.shape[1])
        self._write_halves(layer, 2 * start * self.layout.specs[layer].kv_width, rows)

    def _write_halves(self, layer: int, offset: int, rows: Array) -> None:
        device = self._block_of[layer].device
        with device.borrowed():
            for half, buffer in zip(rows, self._caches[layer], strict=True):
                device.write(buffer, offset, half)

    def zero_rows(self) -> None:
        for layer in (*self.layout.kv_layers, *self._mirrors):
            device = self._block_of[layer].device
            with device.borrowed():
                for buffer in self._caches[layer]:
                    device.zero(buffer)

    def _state_buffer(self, layer: int, half: int) -> Buffer:
        return self._block_of[layer].buffer(layer, CACHES[half], side=self._sides.current[layer])

    def _read_state(self, layer: int, half: int, size: int) -> Array:
        device = self._block_of[layer].device
        with device.borrowed():
            return device.read(self._state_buffer(layer, half), 0, size).copy()

    def _write_state(self, layer: int, half: int, data: Array | None) -> None:
        device, buffer = self._block_of[layer].device, self._state_buffer(layer, half)
        with device.borrowed():
            if data is None:
                device.zero(buffer)
            else:
                device.write(buffer, 0, data)

    def _write_adapter(self, layer: int, matrices: dict[str, Array]) -> None:
        block = self._block_of[layer]
        with block.device.borrowed():
            for name, matrix in matrices.items():
                block.device.write(block.buffer(layer, name), 0, matrix)

    def close(self) -> None:
        self._cleanup.close()
