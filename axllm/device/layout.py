"""What the compiled files' own tensor shapes say: sizes, and the shape groups of every layer."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from axllm.model.axmodel import Tensor

CACHES = ("K_cache", "V_cache")
CACHE_OUTPUTS = ("K_cache_out", "V_cache_out")
PER_LAYER_INPUT = "per_layer_input"
LAYER_INPUTS = (*CACHES, "indices", "input", "mask")
LAYER_OUTPUTS = (*CACHE_OUTPUTS, "output")
HIDE = 0xC780  # -65536 in bf16. The mask is added to the attention scores; 0 shows a column.


class Group(NamedTuple):
    number: int  # its place in the file
    rows: int  # 1 is decode
    history: int  # cache rows that it can see


class LayerType(NamedTuple):
    """Layers with the same groups and window. They share one mask."""

    groups: tuple[Group, ...]  # by history, ascending
    window: int
    recurrent: bool = False  # then the mask is (1, rows): 1.0 for a real row, 0 for a pad row

    def smallest_group(self, rows: int, history: int) -> Group | None:
        return next((group for group in self.groups if group.rows == rows and group.history >= history), None)


class LayerSpec(NamedTuple):
    """What a layer remembers: cache rows of its own, another layer's, or a recurrent state."""

    kv_width: int  # of its own cache rows; 0 if it has none
    kv_source: int | None = None  # the layer whose cache rows it reads
    state_bytes: tuple[int, int] | None = None  # of the states that it takes as K_cache and V_cache


class PassShape(NamedTuple):
    """The groups that one pass through all layers runs."""

    rows: int  # 1 is decode
    history: int  # cache rows that every attention layer can see
    groups: tuple[Group, ...]  # one for each layer type


class OutputHead(Enum):
    """What the post model gives."""

    LOGITS = auto()
    BEST_TOKEN = auto()  # a build with --post_topk, which can only be greedy
    HIDDEN_STATE = auto()  # for embeddings: the row after the final norm


@dataclass(frozen=True)
class Layout:
    hidden: int
    specs: tuple[LayerSpec, ...]  # per layer
    head: OutputHead
    post_output: Tensor | None  # None for an embedding model whose post model is missing or of no use
    limit: int  # tokens in the context
    position_rows: dict[int, int]  # by a group's rows: 3 with mRoPE, else 1
    layer_types: tuple[LayerType, ...]
    type_of: tuple[int, ...]  # per layer
    lora: dict[str, tuple[int, ...]]
    per_layer_width: int = 0  # of the extra input that Gemma 4's layers take

    @property
    def layers(self) -> int:
        return len(self.type_of)

    @property
    def kv_layers(self) -> list[int]:
        """The layers with cache rows of their own."""
        return [layer for layer, spec in enumerate(self.specs) if spec.kv_width]

    @property
    def recurrent_layers(self) -> list[int]:
        return [layer for layer, spec in enumerate(self.specs) if spec.state_bytes]

    @property
    def row_bytes(self) -> int:
        """One cache row: K and V of all layers, in bf16."""
        return 4 * sum(spec.kv_width for spec in self.specs)

    @property
    def state_sizes(self) -> list[int]:
        """The bytes of each recurrent layer's K state and V state, in order."""
        return [size for spec in self.specs for size in spec.state_bytes or ()]

    @property
    def state_bytes(self) -> int:
        return sum(self.state_sizes)

    @property
    def logit_count(self) -> int | None:
        """The vocabulary with its padding, if the post model shows it."""
        return self.post_output.shape[-1] if self.post_output and self.head is OutputHead.LOGITS else None

    @property
    def chunks(self) -> list[int]:
        """The prefill sizes that every layer has, ascending."""
        sizes = [{group.rows for group in layer_type.groups} for layer_type in self.layer_types]
        return sorted(set.intersection(*sizes) - {1})

    @cached_property
    def prefill_limit(self) -> int:
        """How many tokens of the context can be read in chunks. The rest go through decode, one at a time."""
        reach = (shape.rows + shape.history for shape in self.shapes() if shape.rows > 1)
        return min(max(reach, default=0), self.limit)

    def groups(self, layer: int) -> tuple[Group, ...]:
        return self.layer_types[self.type_of[layer]].groups

    def decode_group(self, layer: int) -> Group:
        return next(group for group in self.groups(layer) if group.rows == 1)

    def cache_rows(self, layer: int) -> int:
        """The rows of a layer's own cache."""
        return max(group.history for group in self.groups(layer)) if self.specs[layer].kv_width else 0

    def shape_for(self, rows: int, history: int) -> PassShape | None:
        """The smallest pass with this many rows that can see `history` cache rows."""
        attention = [x.smallest_group(rows, history) for x in self.layer_types if not x.recurrent]
        reach = min(group.history if group else 0 for group in attention)
        # A recurrent layer's group must serve every history that the pass can be used for.
        longest = min(reach, self.limit)
        found = [x.smallest_group(rows, longest if x.recurrent else history) for x in self.layer_types]
        groups = tuple(group for group in found if group)
        return PassShape(rows, reach, groups) if len(groups) == len(found) else None

    def shapes(self) -> list[PassShape]:
        """Every way to make one pass, smallest first."""
        sizes = {(group.rows, group.history) for x in self.layer_types if not x.recurrent for group in x.groups}
        shapes = (self.shape_for(rows, history) for rows, history in sorted(sizes))
        return list(dict.fromkeys(shape for shape in shapes if shape))
