"""The contract between the runtime and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import BF16, Array
from axllm.device.layout import Layout, PassShape
from axllm.model.adapters import Adapter

if TYPE_CHECKING:
    from axllm.device.encoder import Encoder


class StateSides:
    """A call reads one side and writes the other, so the old state outlives a failure, and one call."""

    def __init__(self, layout: Layout) -> None:
        self.current = dict.fromkeys(layout.recurrent_layers, 0)  # by layer: 0 or 1
        self._swapped: list[int] | None = None

    def forget_previous(self) -> None:
        """Before anything writes to either side."""
        self._swapped = None

    def swap(self, depth: int | None) -> None:
        """After a call that succeeded. Layers past `depth` did not run, and keep their state."""
        self._swapped = [layer for layer in self.current if depth is None or layer < depth]
        self._flip(self._swapped)

    def swap_back(self) -> None:
        if self._swapped is None:
            raise RuntimeError("The state can be undone only once, directly after a call that succeeded.")
        self._flip(self._swapped)
        self._swapped = None

    def _flip(self, layers: list[int]) -> None:
        for layer in layers:
            self.current[layer] ^= 1


POST = -1  # stands for the post model where a layer's number is expected
ENCODER = -2  # and this for an encoder


class Call(NamedTuple):
    """One pass through all layers. The arrays have the groups' full shapes."""

    shape: PassShape
    hidden: Array  # (1, rows, H) bf16
    indices: Array  # (1 or 3, rows) uint32
    masks: list[Array]  # per layer type: (1, rows, history + rows) bf16, or (1, rows) for recurrent layers
    start: int  # the cache row that the first output row goes to
    real: int  # rows that are not padding
    depth: int | None = None  # a check may stop after so many layers
    per_layer: Array | None = None  # (layers, rows, width) bf16, where the layers take `per_layer_input`
    deepstack: Array | None = None  # (k, rows, H) bf16, zero outside pictures: item i is added to layer i's output
    then_post: bool = False  # a decode step whose `post` will be asked for, so a stack may run that at once

    def deepstack_for(self, layer: int) -> tuple[slice, Array] | None:
        """The rows of this layer's output from the first picture row to the last, and what to add to them."""
        if self.deepstack is None or layer >= len(self.deepstack):
            return None
        used = np.flatnonzero(self.deepstack[layer].view(np.uint16).any(axis=1))
        if not len(used):
            return None
        rows = slice(int(used[0]), int(used[-1]) + 1)
        return rows, self.deepstack[layer, rows]


class Fault(Enum):
    """What a check may find wrong with a device or a build, and a stack may have a slower route around."""

    SHORTCUT = auto()  # one that passed its check on the first layers fails on all of them
    CHAINING = auto()  # one layer's output buffer does not work as the next one's input
    RECURRENT_PREFILL = auto()  # pad rows disturb the state, or a prefill group ignores it
    SHARED_KV = auto()  # one K and V buffer does not work for several layers


class Shortcut(Enum):
    """A faster route for decode steps that the vendor's programs do not use. Each builds on the one before."""

    ROWS_IN_PLACE = "rows in place"  # layers write their K and V straight into the cache
    ONE_STREAM = "one stream"  # a card gets all of its layers at once, and the host waits once


class Stack(ABC):
    """Runs calls and owns the KV cache and the recurrent state.

    A call changes only the `real` cache rows from `start` on, whether it succeeds or fails.
    Other sequences' rows lie before and after them.
    It advances the recurrent state only if it succeeds.
    """

    layout: Layout
    backend: str
    device: str  # for reports
    # Set where timing passes would mislead: a prefill pass's cost in decode steps, as (fixed, per real row).
    chunk_cost: tuple[float, float] | None = None
    device_memory: int | None = None  # at its peak, in bytes
    needs_check = False  # True where only the hardware can show that the route works
    encoders: "Sequence[Encoder]" = ()  # one for pictures, or two for recordings; they are closed with the stack
    shortcuts: tuple[Shortcut, ...] = ()  # in use; none until they are checked
    first_layers: tuple[int, ...] = (0,)  # of each device

    has_posted = False  # whether the last call included the post model, whose output is still there
    device_time = 0.0  # seconds spent in model calls since loading
    trace: list[tuple[int, int, float, float]] | None = None  # (layer, real rows, start, end), when set
    tap: Callable[[int, Array], None] | None = None  # sees each layer's output, when set

    _sides: StateSides
    _recurrent_by_row = False

    @abstractmethod
    def run(self, call: Call) -> None: ...

    @abstractmethod
    def read_output(self, rows: int) -> Array:
        """The first rows of the last call's output: (rows, H) bf16. Valid until the next use of the stack."""

    @abstractmethod
    def post(self, row: int) -> Array:
        """The post model's output for one row of the last call, flat. Valid until the next use of the stack."""

    @abstractmethod
    def post_of(self, hidden: Array) -> Array:
        """Like `post`, for a bf16 row (H,) that the host gives."""

    @abstractmethod
    def read_rows(self, layer: int, start: int, stop: int) -> Array:
        """A copy of K and V, for one of `layout.kv_layers`: (2, rows, D) bf16."""

    @abstractmethod
    def write_rows(self, layer: int, start: int, rows: Array) -> None: ...

    @abstractmethod
    def zero_rows(self) -> None:
        """Even a hidden NaN poisons attention, so rows that may hold one must be cleared."""

    @abstractmethod
    def close(self) -> None:
        """Release everything. Harmless when repeated."""

    @abstractmethod
    def _write_adapter(self, layer: int, matrices: dict[str, Array]) -> None: ...

    @abstractmethod
    def _read_state(self, layer: int, half: int, size: int) -> Array:
        """`half` is 0 for the state that the layer takes as K_cache, and 1 for V_cache."""

    @abstractmethod
    def _write_state(self, layer: int, half: int, data: Array | None) -> None: ...

    def read_state(self) -> list[Array]:
        """Copies, as bytes: the K state and then the V state of each recurrent layer."""
        return [
            self._read_state(layer, half, size)
            for layer, spec in enumerate(self.layout.specs)
            for half, size in enumerate(spec.state_bytes or ())
        ]

    def write_state(self, state: Sequence[Array] | None) -> None:
        """None is the state before any token. After a failure the state is a mix, until this succeeds."""
        if state is not None and [part.nbytes for part in state] != self.layout.state_sizes:
            raise ModelError("This recurrent state has other sizes than the model's.")
        self._sides.forget_previous()
        for place, layer in enumerate(self.layout.recurrent_layers):
            for half in (0, 1):
                self._write_state(layer, half, None if state is None else state[2 * place + half])

    def undo_state(self) -> None:
        """Go back to the state before the last call. Valid once, directly after a call that succeeded."""
        self._sides.swap_back()

    @property
    def route(self) -> str:
        """How a layer's result reaches the next layer, as a sentence for reports."""
        return "layers pass their results on through host memory"

    def possible_shortcuts(self) -> tuple[Shortcut, ...]:
        """Those that are worth a check, in order."""
        return ()

    def use_shortcuts(self, shortcuts: tuple[Shortcut, ...]) -> None:
        self.shortcuts = shortcuts

    def fall_back(self, fault: Fault | None = None) -> str | None:
        """Switch to the slower route around `fault`, or without one, to the next slower route.

        Returns the warning to log, or None if there is no such route left.
        """
        for candidate in [fault] if fault else Fault:
            if warning := self._avoid(candidate):
                return warning
        return None

    def _avoid(self, fault: Fault) -> str | None:
        if fault is not Fault.RECURRENT_PREFILL or self._recurrent_by_row or not self.layout.recurrent_layers:
            return None
        self._recurrent_by_row = True
        return "This build's recurrent layers go wrong on chunks, so they read prompts token by token, which is slower."

    def check_adapter(self, adapter: Adapter | None) -> None:
        if adapter and not self.layout.lora:
            raise ModelError("This build has no LoRA inputs, so it cannot take an adapter. Use a LoRA build.")

    def set_adapter(self, adapter: Adapter | None) -> None:
        """After a failure the layers hold a mix of adapters, until this succeeds."""
        self.check_adapter(adapter)
        shapes = self.layout.lora
        zeros = {name: np.zeros(shape, BF16) for name, shape in shapes.items()}
        for layer in range(self.layout.layers if shapes else 0):
            self._write_adapter(layer, adapter.matrices(layer, shapes) if adapter else zeros)

    def _spent(self, layer: int, rows: int, start: float, end: float) -> None:
        self.device_time += end - start
        if self.trace is not None:
            self.trace.append((layer, rows, start, end))

    def encoder_spent(self, rows: int, start: float, end: float) -> None:
        self._spent(ENCODER, rows, start, end)


def model_name(layer: int) -> str:
    return {POST: "the post model", ENCODER: "the encoder"}.get(layer, f"layer {layer}")
