"""The slower route for a device whose recurrent layers go wrong on chunks."""

from collections.abc import Callable

import numpy as np

from axllm.backends.block import Block
from axllm.backends.layout import CACHES, PER_LAYER_INPUT
from axllm.backends.stack import Call
from axllm.backends.wiring import Binding
from axllm.tensors import BF16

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
