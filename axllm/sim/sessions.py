"""Simulated compiled files. They obey only what they are fed, and refuse what a device would."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import BF16, Array, to_float32
from axllm.device.layout import HIDE, LAYER_OUTPUTS
from axllm.model.axmodel import Signature, Tensor, Tensors
from axllm.model.checkpoint import EMBEDDINGS
from axllm.sim.network import Layer, Network
from axllm.sim.qwen35 import DeltaLayer

GroupTable = Sequence[tuple[int, int]]  # (rows, history), in the file's order


def layer_signature(
    groups: GroupTable, hidden: int, width: int, lora: dict[str, tuple[int, int]], mrope: bool = False
) -> Signature:
    signature = []
    for rows, history in groups:
        cache = (1, history, width) if history else (1, 1, hidden)
        inputs = [
            Tensor("K_cache", cache, BF16),
            Tensor("V_cache", cache, BF16),
            Tensor("indices", (3 if mrope and rows > 1 else 1, rows), np.dtype(np.uint32)),
            Tensor("input", (1, rows, hidden), BF16),
            Tensor("mask", (1, rows, history + rows), BF16),
            *(Tensor(name, shape, BF16) for name, shape in lora.items()),
        ]
        sizes = zip(LAYER_OUTPUTS, (width, width, hidden), strict=True)
        signature.append(Tensors(inputs, [Tensor(name, (1, rows, size), BF16) for name, size in sizes]))
    return signature


class Session(ABC):
    signature: Signature

    def get_inputs(self, shape_group: int = 0) -> list[Tensor]:
        if not 0 <= shape_group < len(self.signature):
            raise ValueError(f"there is no shape group {shape_group}")
        return self.signature[shape_group].inputs

    def get_outputs(self, shape_group: int = 0) -> list[Tensor]:
        self.get_inputs(shape_group)
        return self.signature[shape_group].outputs

    def set_rank(self, rank: int) -> None:
        """Give the layer LoRA inputs of this rank. Rank 0 removes them."""
        if rank:
            raise ModelError("The simulator cannot give this model family an adapter. Merge it into the checkpoint.")

    def run(self, output_names: None, input_feed: dict[str, Array], *, shape_group: int = 0) -> list[Array]:
        inputs = self.get_inputs(shape_group)
        if output_names is not None:
            raise ValueError("output names must be None")
        for name, shape, dtype, _ in inputs:
            array = input_feed.get(name)
            if array is None or array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
                found = "missing" if array is None else f"{array.shape} {array.dtype}"
                raise ValueError(f"input '{name}' must be C-contiguous {shape} {dtype}, but is {found}")
        if len(input_feed) != len(inputs):
            raise ValueError(f"unknown inputs: {input_feed.keys() - {tensor.name for tensor in inputs}}")
        return self._compute(input_feed)

    @abstractmethod
    def _compute(self, feed: dict[str, Array]) -> list[Array]: ...


class AttentionSession(Session):
    """Hidden columns and pad rows are skipped, but a NaN among them still poisons the output.

    Looking for one reads the whole cache, which takes as long as a decode step itself. So decode
    looks only when `thorough` is set; prefill always does.
    """

    thorough = False

    def __init__(self, network: Network, groups: GroupTable, kv_width: int) -> None:
        self._network, self._kv_width = network, kv_width
        self._limit = max(history for rows, history in groups if rows == 1)

    @abstractmethod
    def _run_layer(
        self, feed: dict[str, Array], x: Array, positions: Array, cache: tuple[Array, Array], mask: Array
    ) -> tuple[Array, Array, Array]:
        """The K, V and output of the real rows `x`. `cache` and `mask` are cut down to what they see."""

    def _compute(self, feed: dict[str, Array]) -> list[Array]:
        mask, indices, x = feed["mask"][0], feed["indices"], feed["input"][0]
        rows, history = len(mask), mask.shape[1] - len(mask)
        if indices.max() >= self._limit:
            raise ValueError(f"positions must be below {self._limit}")
        is_text = len(indices) == 1 or (indices == indices[0]).all()
        if not is_text and self._network.shape.mrope_axes is None:
            raise ValueError("positions must be equal in all three rows, since the checkpoint has no mRoPE")
        real, seen, used = _used_part(mask.view(np.uint16).tobytes(), rows)
        if history:
            keys, values = feed["K_cache"][0, seen], feed["V_cache"][0, seen]
        else:
            keys = values = np.zeros((0, self._kv_width), BF16)
        positions = indices[0, :real] if is_text else indices[:, :real]
        results = self._run_layer(feed, x[:real], positions, (keys, values), used)
        fed = (x, feed["K_cache"], feed["V_cache"]) if history else (x,)
        if (rows > 1 or self.thorough) and any(map(_not_finite, fed)):
            results[2][:] = np.nan
        if real == rows:
            return [result[None] for result in results]
        outputs = [np.zeros((1, rows, result.shape[1]), BF16) for result in results]
        for output, result in zip(outputs, results, strict=True):
            output[0, :real] = result
        return outputs


class LayerSession(AttentionSession):
    def __init__(self, network: Network, index: int, groups: GroupTable, mrope: bool) -> None:
        super().__init__(network, groups, network.shape.kv_width)
        self._layer, self._groups, self._mrope = Layer(network, index), groups, mrope
        self.set_rank(0)

    def set_rank(self, rank: int) -> None:
        shape = self._network.shape
        self._lora = shape.lora_inputs(rank)
        self.signature = layer_signature(self._groups, shape.hidden, shape.kv_width, self._lora, self._mrope)

    def _run_layer(
        self, feed: dict[str, Array], x: Array, positions: Array, cache: tuple[Array, Array], mask: Array
    ) -> tuple[Array, Array, Array]:
        return self._layer(x, positions, cache, mask, {name: feed[name] for name in self._lora})


@lru_cache(maxsize=2)  # all layers of a pass get the same mask, or one of two
def _used_part(data: bytes, rows: int) -> tuple[int, slice, Array]:
    """How many rows are real, which cache rows they see, and the mask for just those."""
    mask = np.frombuffer(data, np.uint16).reshape(rows, -1)
    shown, history = mask != HIDE, mask.shape[1] - rows
    real = _span(shown.any(axis=1) | shown[:, history:].any(axis=0)).stop or 1
    seen = _span(shown[:real, :history].any(axis=0))
    used = np.concatenate((mask[:real, seen], mask[:real, history : history + real]), axis=1)
    return real, seen, to_float32(used.view(BF16))


def _span(flags: Array) -> slice:
    """From the first true flag to the last."""
    data = flags.tobytes()
    return slice(max(data.find(1), 0), data.rfind(1) + 1)


def _not_finite(array: Array) -> bool:
    return bool(array.view(np.int16).max() >= 0x7F80 or array.view(np.uint16).max() >= 0xFF80)


class RecurrentSession(Session):
    """A layer that takes its two whole states as `K_cache` and `V_cache`, and gives both back.

    Of several prefill groups, the one without history starts from zeros whatever it is fed, as a build's may.
    """

    def __init__(self, layer: DeltaLayer, groups: GroupTable) -> None:
        self._layer = layer
        several = sum(rows > 1 for rows, _ in groups) > 1
        self._stateless_groups = [number for number, (_, history) in enumerate(groups) if several and not history]
        self.signature = [self._tensors(rows) for rows, _ in groups]

    def _tensors(self, rows: int) -> Tensors:
        states = zip(("K_cache", "V_cache"), self._layer.state_shapes, strict=True)
        caches = [Tensor(name, (1, *shape), np.dtype(np.float32)) for name, shape in states]
        x = Tensor("input", (1, rows, self._layer.network.shape.hidden), BF16)
        inputs = [*caches, Tensor("indices", (1, rows), np.dtype(np.uint32)), x, Tensor("mask", (1, rows), BF16)]
        # Each output has the shape of the input that it follows from.
        return Tensors(inputs, [old._replace(name=name) for name, old in zip(LAYER_OUTPUTS, (*caches, x), strict=True)])

    def run(self, output_names: None, input_feed: dict[str, Array], *, shape_group: int = 0) -> list[Array]:
        if shape_group in self._stateless_groups:
            states = input_feed.keys() & {"K_cache", "V_cache"}
            input_feed = input_feed | {name: np.zeros_like(input_feed[name]) for name in states}
        return super().run(output_names, input_feed, shape_group=shape_group)

    def _compute(self, feed: dict[str, Array]) -> list[Array]:
        mask, x = to_float32(feed["mask"][0]), feed["input"][0]
        real = np.count_nonzero(mask)
        if not real or (mask[:real] != 1).any():
            raise ValueError("a recurrent layer's mask must hold 1.0 for each real row, then 0 for each pad row")
        output = np.zeros_like(x)
        conv_state, memory, output[:real] = self._layer(x[:real], feed["K_cache"][0], feed["V_cache"][0])
        if _not_finite(x):  # a device multiplies pad rows by 0, which does not remove a NaN
            memory[:] = output[:] = np.nan
        return [conv_state[None], memory[None], output[None]]


class PostSession(Session):
    """The post model. An embedding model's is the final norm alone: such checkpoints lack an output head."""

    def __init__(self, network: Network, embeds: bool = False) -> None:
        hidden, self._network = network.shape.hidden, network
        self._norm, self._head = network.norm("model.norm", hidden), None
        if not embeds:
            tied = network.model.config.value("tie_word_embeddings", "lm_head.weight" not in network.tensors)
            weights = network.read(EMBEDDINGS if tied else "lm_head.weight", (network.vocab, hidden))
            self._head = network.kernels.matrix(weights)
        name, width = ("output_norm", hidden) if embeds else ("output", network.vocab)
        self.signature = [Tensors([Tensor("input", (1, 1, hidden), BF16)], [Tensor(name, (1, 1, width), BF16)])]

    def __call__(self, x: Array) -> Array:
        x = self._network.kernels.rms_norm(to_float32(x), self._norm, self._network.shape.eps)
        return (self._head(x) if self._head else x).astype(BF16)

    def _compute(self, feed: dict[str, Array]) -> list[Array]:
        return [self(feed["input"][0])[None]]
