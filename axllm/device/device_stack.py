"""The stack that keeps the KV rows, the recurrent state and hidden states on the device: the `native` backend."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from time import perf_counter

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import BF16, Array, as_bytes
from axllm.device.block import Block, Wiring, split_layers
from axllm.device.contract import complete_types, model_files, model_headers, read_layout
from axllm.device.drivers.base import Buffer, Device
from axllm.device.drivers.library import RunError
from axllm.device.encoder import DeviceEncoder
from axllm.device.layout import CACHES
from axllm.device.stack import POST, Call, Fault, Shortcut, Stack, StateSides, model_name
from axllm.model.axmodel import Signature
from axllm.model.description import Model, Progress
from axllm.model.read_ahead import reading_ahead

_ALL_ROWS = -1  # a set of rows is an integer with one bit for each, which costs a decode step next to nothing


def _rows(start: int, stop: int) -> int:
    return (1 << int(stop)) - (1 << int(start))  # one of numpy's integers would overflow


def _runs(rows: int) -> list[tuple[int, int]]:
    """The start and stop of each run of these rows."""
    return [run.span() for run in re.finditer("1+", f"{rows:b}"[::-1])]


class Mirror:
    """A copy of a layer's cache for the layers that share it, in which a pass's own rows follow the group's history.

    The cache itself cannot serve, because other sequences' rows may lie there.
    """

    def __init__(self, source: int) -> None:
        self.source = source
        self.stale = _ALL_ROWS  # those that differ from the cache's


class DeviceStack(Stack):
    backend = "native"
    needs_check = True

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
        headers = model_headers(model)
        declared = {layer: header.signature for layer, header in headers.items()}
        reported: dict[int, Signature] = {}
        order = [layer for block in self._blocks for layer in sorted(block.files)]  # the post model first: it stays
        paths = reading_ahead([self._block_of[layer].files[layer] for layer in order])
        for layer, _ in zip(order, paths, strict=True):
            progress(len(reported), len(order))
            alike = (reported[x] for x in reported if layer in declared and declared.get(x) == declared[layer])
            reported[layer] = self._block_of[layer].load(layer, next(alike, None))
        self._signatures = complete_types(reported, headers)
        layers = [self._signatures[layer] for layer in range(len(model.layers))]
        self.layout = read_layout(layers, self._signatures.get(POST), model.layer_kinds, limit, model.embeds)
        self._sides = StateSides(self.layout)
        self.first_layers = tuple(block.layers.start for block in self._blocks)
        self._wire(Wiring(self.layout, self.first_layers))
        self.encoders = [  # on the first card, since the last has the post model
            DeviceEncoder(model, self.layout.hidden, self.encoder_spent, path, devices[0], self._fit_encoder)
            for path in model.encoders
        ]
        for encoder in self.encoders:
            self._cleanup.callback(encoder.close)

    def _fit_encoder(self, encoder: DeviceEncoder, size: int, loaded: int) -> None:
        block = self._blocks[0]
        block.unload(block.plan.make_room_for_encoder(encoder.path, encoder.name, size, loaded))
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
        self._caches = [[self._block_of[layer].buffer(layer, role) for role in CACHES] for layer in layers]
        self._mirrors: dict[int, Mirror] = {}  # by the first layer that reads each
        seen = set()
        for layer, spec in enumerate(self.layout.specs):
            block = self._block_of[layer]
            if spec.kv_source is not None and (block, self._caches[layer][0]) not in seen:
                seen.add((block, self._caches[layer][0]))
                self._mirrors[layer] = Mirror(spec.kv_source)
                if spec.kv_source in block.layers:
                    block.mirror_fillers.add(layer)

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
        copies_between_layers = self._mirrors or self.layout.per_layer_width  # a copy cannot be queued
        can_queue = all(block.device.stream and len(block.programs) == len(block.files) for block in self._blocks)
        return tuple(Shortcut) if can_queue and not copies_between_layers else (Shortcut.ROWS_IN_PLACE,)

    def use_shortcuts(self, shortcuts: tuple[Shortcut, ...]) -> None:
        super().use_shortcuts(shortcuts)
        self._wiring = replace(self._wiring, shortcuts=shortcuts)
        for block in self._blocks:
            with block.device.borrowed():
                block.forget_passes()
                block.wiring = self._wiring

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
        self._sides.forget_previous()
        self.has_posted = False
        for mirror in self._mirrors.values():
            mirror.stale |= _rows(call.start, call.start + call.real)
        for block in self._blocks:
            layers = block.layers if call.depth is None else block.layers[: max(call.depth - block.layers.start, 0)]
            if layers:
                call = self._run_block(block, layers, call)
        self._sides.swap(call.depth)

    def _run_block(self, block: Block, layers: range, call: Call) -> Call:
        """Returns the call for the next device."""
        span = layers
        try:
            mirrors = self._update_mirrors(block, layers, call) if self._mirrors else {}
            with block.device.borrowed():
                for span in self._spans(block, layers, call):
                    start = perf_counter()
                    then_post = call.then_post and POST in block.programs and span == block.layers and len(span) > 1
                    block.run(call, span, self._sides.current, then_post)
                    self.has_posted = then_post
                    self._spent(span.start, call.real, start, perf_counter())
                    if self.tap:
                        self.tap(span.start, block.read_output(span.start, call.real))
                    if deepstack := call.deepstack_for(span.start):
                        block.add_to_output(span.start, *deepstack)
                if block is not self._blocks[-1]:
                    call = call._replace(hidden=block.read_output(layers[-1], call.shape.rows)[None])
        except RunError:
            raise
        except DeviceError as error:
            raise RunError.at(model_name(span.start), error) from error
        for mirror, rows in mirrors.items():
            mirror.stale &= ~rows
        return call

    def _spans(self, block: Block, layers: range, call: Call) -> list[range]:
        """The runs of layers between which the host has nothing to do. Usually that is all of them at once."""
        is_watched = self.tap or self.trace is not None
        if is_watched or len(block.programs) < len(block.files):
            alone = len(layers)
        elif call.deepstack is not None:
            alone = max(len(call.deepstack) - layers.start, 0)
        else:
            return [layers]
        spans = [range(layer, layer + 1) for layer in layers[:alone]]
        return [*spans, layers[alone:]] if layers[alone:] else spans

    def _update_mirrors(self, block: Block, layers: range, call: Call) -> dict[Mirror, int]:
        """Bring their histories up to date. Returns the rows of each that the pass itself will."""
        filled, stop = {}, call.start + call.real
        own_rows = _rows(call.start, stop)
        for reader, mirror in self._mirrors.items():
            if reader not in layers:
                continue
            history = call.shape.groups[self.layout.type_of[reader]].history
            if self._wiring.buffer_per_reader:
                mirror.stale = _ALL_ROWS  # this route trusts nothing that a layer was given before
            visible = _rows(0, history)
            if missing := mirror.stale & visible & ~own_rows:
                for first, last in _runs(missing):
                    self._copy_to_mirror(reader, first, first, last)
                mirror.stale &= ~missing
            mirror.stale |= _rows(history, history + call.real)
            if reader in block.mirror_fillers:
                filled[mirror] = own_rows & visible
            else:
                self._copy_to_mirror(reader, history, call.start, stop)
        return filled

    def _copy_to_mirror(self, reader: int, row: int, start: int, stop: int) -> None:
        """The source's cache rows from `start` to `stop` go to `row`. From an earlier card they cross the host."""
        source, block = self._mirrors[reader].source, self._block_of[reader]
        size = 2 * self.layout.specs[source].kv_width
        if source not in block.layers:
            self._write_halves(reader, row * size, self.read_rows(source, start, stop))
            return
        with block.device.borrowed():
            for mirror, cache in zip(self._caches[reader], self._caches[source], strict=True):
                block.device.copy(mirror, row * size, cache, start * size, (stop - start) * size)

    def read_output(self, rows: int) -> Array:
        block = self._blocks[-1]
        with block.device.borrowed():
            return block.read_output(block.layers[-1], rows)

    def post_of(self, hidden: Array) -> Array:
        block = self._blocks[-1]
        with block.device.borrowed():
            block.device.write(block.buffers["post input"], 0, hidden)
        return self.post(None)

    def post(self, row: int | None) -> Array:
        block = self._blocks[-1]
        if self.has_posted and row == 0:
            return block.post_output
        self.has_posted = False
        with block.device.borrowed():
            start = perf_counter()
            output = block.post(row)
        self._spent(POST, 1, start, perf_counter())
        return output

    def read_rows(self, layer: int, start: int, stop: int) -> Array:
        device, width = self._block_of[layer].device, self.layout.specs[layer].kv_width
        rows = np.empty((2, stop - start, width), BF16)
        with device.borrowed():
            for half, buffer in zip(rows, self._caches[layer], strict=True):
                as_bytes(half)[:] = device.read(buffer, 2 * start * width, half.nbytes)
        return rows

    def write_rows(self, layer: int, start: int, rows: Array) -> None:
        for mirror in self._mirrors.values():
            if mirror.source == layer:
                mirror.stale |= _rows(start, start + rows.shape[1])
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
