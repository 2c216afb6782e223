"""The vision encoders of Qwen2.5-VL, Qwen3-VL and Qwen3.5, at one fixed size, as the vendor compiles them.

The input is uint8 (1, patches, frames * patch * patch, RGB). The patches come block by block, and each block
of 2 by 2 is merged into one output row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np

from axllm.base.errors import InputError, ModelError
from axllm.base.tensors import Array
from axllm.model.axmodel import Tensor, Tensors
from axllm.model.checkpoint import read_tensors
from axllm.model.description import Model
from axllm.sim.kernels import gated, rms_norm, rotate, rotation_table
from axllm.sim.vit import Step, Weights, attend_all, gelu, gelu_tanh, pixel_normaliser

Encode = Callable[[Array], list[Array]]
_EPS = 1e-6


class _QwenEncoder(ABC):
    # What the published checkpoints have, and the size of the vendor's usual build.
    activation: str
    default_side: int
    default_patch: int
    default_mean: tuple[float, float, float]
    default_std: tuple[float, float, float]

    def __init__(self, model: Model) -> None:
        assert model.vision
        self._model, self._folder = model, model.vision.folder
        self.config = config = model.vision.config.section("vision_config")
        self.hidden, self.heads = config.size("hidden_size"), config.size("num_heads")
        self.depth, self.intermediate = config.size("depth"), config.size("intermediate_size")
        self.patch, self.merge = config.size("patch_size", self.default_patch), model.vision.merge_size
        self.frames, self.output_width = model.vision.temporal_patch_size, config.size("out_hidden_size")
        self.block_width = self.hidden * self.merge**2
        self.deepstack_layers = sorted(config.items("deepstack_visual_indexes", int))
        if config.value("hidden_act", self.activation) != self.activation or self.hidden % (4 * self.heads):
            raise ModelError(f"The simulator cannot run the encoder in {config.path}: its activation or heads differ.")

        width, height = model.vision.size or (self.default_side, self.default_side)
        side = self.patch * self.merge
        if width % side or height % side:
            raise InputError(f"This encoder's width and height must be multiples of {side}, not {width}x{height}.")
        blocks = np.indices((height // side, width // side)).reshape(2, -1, 1)
        within_block = np.indices((self.merge, self.merge)).reshape(2, 1, -1)
        self.places = (blocks * self.merge + within_block).reshape(2, -1)  # each patch's row and column

        pixels = (1, self.places.shape[1], self.frames * self.patch**2, 3)
        names = ["hidden_states_out", *(f"deepstack_feature_{i}" for i in range(len(self.deepstack_layers)))]
        self.tensors = Tensors(
            [Tensor("hidden_states", pixels, np.dtype(np.uint8))],
            [Tensor(name, (blocks.shape[1], self.output_width), np.dtype(np.float32)) for name in names],
        )

    def load(self) -> Encode:
        tensors = read_tensors(self._model.weights)
        prefix = "visual" if "visual.patch_embed.proj.weight" in tensors else "model.visual"
        return self._build(Weights(tensors, self._model.folder, prefix))

    @abstractmethod
    def _build(self, weights: Weights) -> Encode: ...

    def _patch_embedding(self, weights: Weights) -> Step:
        normalise = pixel_normaliser(self._folder, self.default_mean, self.default_std)
        kernel = weights.read("patch_embed.proj.weight", (self.hidden, 3, self.frames, self.patch, self.patch))
        matrix = np.moveaxis(kernel, 1, -1).reshape(self.hidden, -1).T
        return lambda pixels: normalise(pixels[0]).reshape(-1, len(matrix)) @ matrix

    def _turns(self) -> Array:
        """Half of a head's frequencies follow the patch's row, and half its column."""
        count = self.hidden // self.heads // 4
        base = self.config.section("rope_parameters").value("rope_theta", 1e4)
        frequencies = base ** -(np.arange(count) / count)
        return rotation_table(np.hstack([np.outer(place, frequencies) for place in self.places]).astype(np.float32))

    def _attention(self, weights: Weights, name: str, turns: Array, windows: Array) -> Step:
        """`windows` gives each patch a number. It sees the patches that have the same."""
        qkv = weights.linear(f"{name}.attn.qkv", 3 * self.hidden, self.hidden)
        project = weights.linear(f"{name}.attn.proj", self.hidden, self.hidden)
        groups = [np.flatnonzero(windows == number) for number in np.unique(windows)]

        def attend(x: Array) -> Array:
            queries, keys, values = qkv(x).reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)
            queries, keys, y = rotate(queries, turns), rotate(keys, turns), np.empty_like(x)
            for group in groups:
                y[group] = attend_all(queries[group], keys[group], values[group])
            return project(y)

        return attend

    def _merger(self, weights: Weights, first: str, second: str) -> Step:
        """From each block's patches to one row of the language model."""
        inner = weights.linear(first, self.block_width, self.block_width)
        outer = weights.linear(second, self.output_width, self.block_width)
        return lambda x: outer(gelu(inner(x.reshape(-1, self.block_width))))


def _residual_block(norm1: Step, attention: Step, norm2: Step, mlp: Step) -> Step:
    def block(x: Array) -> Array:
        x = x + attention(norm1(x))
        return x + mlp(norm2(x))

    return block


class Qwen3Encoder(_QwenEncoder):
    """Qwen3-VL's, which also gives deepstack features from some of its layers, and Qwen3.5's, which gives none."""

    activation = "gelu_pytorch_tanh"
    default_side, default_patch = 384, 16
    default_mean = default_std = (0.5, 0.5, 0.5)

    def _build(self, weights: Weights) -> Encode:
        embed, turns = self._patch_embedding(weights), self._turns()
        offsets = self._position_embeddings(weights) + weights.read("patch_embed.proj.bias", (self.hidden,))
        blocks = [self._block(weights, f"blocks.{layer}", turns) for layer in range(self.depth)]
        merger = self._normed_merger(weights, "merger", self.hidden)
        deepstack_mergers = {
            layer: self._normed_merger(weights, f"deepstack_merger_list.{number}", self.block_width)
            for number, layer in enumerate(self.deepstack_layers)
        }

        def encode(pixels: Array) -> list[Array]:
            x, features = embed(pixels) + offsets, []
            for layer, block in enumerate(blocks):
                x = block(x)
                if layer in deepstack_mergers:
                    features.append(deepstack_mergers[layer](x))
            return [merger(x), *features]

        return encode

    def _position_embeddings(self, weights: Weights) -> Array:
        """The learned square table, stretched bilinearly so that its corners lie on the corner patches."""
        count = self.config.size("num_position_embeddings", 2304)
        side = int(count**0.5)
        table = weights.read("pos_embed.weight", (count, self.hidden))[: side * side].reshape(side, side, -1)
        down, across = (
            np.maximum(0, 1 - np.abs(np.linspace(0, side - 1, last + 1)[:, None] - np.arange(side)))
            for last in self.places.max(axis=1)
        )
        stretched = np.einsum("ry,cx,yxh->rch", down, across, table, optimize=True)
        return stretched[self.places[0], self.places[1]].astype(np.float32)

    def _block(self, weights: Weights, name: str, turns: Array) -> Step:
        up = weights.linear(f"{name}.mlp.linear_fc1", self.intermediate, self.hidden)
        down = weights.linear(f"{name}.mlp.linear_fc2", self.hidden, self.intermediate)
        return _residual_block(
            weights.layer_norm(f"{name}.norm1", self.hidden, _EPS),
            self._attention(weights, name, turns, windows=np.zeros(len(turns), int)),
            weights.layer_norm(f"{name}.norm2", self.hidden, _EPS),
            lambda x: down(gelu_tanh(up(x))),
        )

    def _normed_merger(self, weights: Weights, name: str, norm_width: int) -> Step:
        norm = weights.layer_norm(f"{name}.norm", norm_width, _EPS)
        merge = self._merger(weights, f"{name}.linear_fc1", f"{name}.linear_fc2")
        return lambda x: merge(norm(x.reshape(-1, norm_width)))


class Qwen25Encoder(_QwenEncoder):
    """Most of its layers attend only within square windows."""

    activation = "silu"
    default_side, default_patch = 448, 14
    default_mean, default_std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

    def _build(self, weights: Weights) -> Encode:
        embed, turns = self._patch_embedding(weights), self._turns()
        window_side = max(self.config.size("window_size", 112) // self.patch // self.merge, 1) * self.merge
        rows, columns = self.places // window_side
        windows = rows * (columns.max() + 1) + columns
        full_layers = self.config.items("fullatt_block_indexes", int)
        blocks = [
            self._block(weights, f"blocks.{layer}", turns, np.zeros_like(windows) if layer in full_layers else windows)
            for layer in range(self.depth)
        ]
        norm, merge = self._norm(weights, "merger.ln_q"), self._merger(weights, "merger.mlp.0", "merger.mlp.2")

        def encode(pixels: Array) -> list[Array]:
            x = embed(pixels)
            for block in blocks:
                x = block(x)
            return [merge(norm(x))]

        return encode

    def _block(self, weights: Weights, name: str, turns: Array, windows: Array) -> Step:
        gate = weights.linear(f"{name}.mlp.gate_proj", self.intermediate, self.hidden)
        up = weights.linear(f"{name}.mlp.up_proj", self.intermediate, self.hidden)
        down = weights.linear(f"{name}.mlp.down_proj", self.hidden, self.intermediate)
        return _residual_block(
            self._norm(weights, f"{name}.norm1"),
            self._attention(weights, name, turns, windows),
            self._norm(weights, f"{name}.norm2"),
            lambda x: down(gated(np.hstack((gate(x), up(x))), gelu=False)),
        )

    def _norm(self, weights: Weights, name: str) -> Step:
        return partial(rms_norm, weight=weights.read(f"{name}.weight", (self.hidden,)), eps=_EPS)
