"""Which device buffer each tensor is bound to. Buffers have keys, and tensors with the same key share one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from axllm.backends.drivers.base import aligned
from axllm.backends.layout import CACHE_OUTPUTS, CACHES, PER_LAYER_INPUT, Layout
from axllm.backends.stack import POST
from axllm.model.signature import Signature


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
