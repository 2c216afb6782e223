"""The image encoder of SmolVLM and SmolVLM2: a SigLIP transformer, a pixel shuffle, and a projection to text rows."""

from collections.abc import Callable

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import Array
from axllm.model.axmodel import Tensor, Tensors
from axllm.model.checkpoint import read_tensors
from axllm.model.config import Config
from axllm.model.description import Model
from axllm.sim.vit import Weights, attend_all, gelu_tanh, pixel_normaliser


class SiglipShape:
    """The sizes in a checkpoint's config. The defaults are those of transformers."""

    def __init__(self, config: Config) -> None:
        vision = config.section("vision_config")
        self.hidden = vision.size("hidden_size", 1152)
        self.mlp = vision.size("intermediate_size", 3072)
        self.layers = vision.size("num_hidden_layers", 12)
        self.heads = vision.size("num_attention_heads", 16)
        self.eps = vision.value("layer_norm_eps", 1e-6)
        self.side = vision.size("image_size", 224)  # in pixels
        self.patch = vision.size("patch_size", 32)
        self.grid = self.side // self.patch  # patches along a side
        self.shuffle = config.size("scale_factor", 2)  # patches along a side of the square that becomes one row
        activation = vision.value("hidden_act", "gelu_pytorch_tanh")
        if activation != "gelu_pytorch_tanh":
            raise ModelError(f"The simulator's image encoder does not have the activation '{activation}'.")
        if self.side % (self.patch * self.shuffle) or self.hidden % self.heads:
            raise ModelError(f"The simulator cannot run the image encoder in {config.path}: uneven patches or heads.")


class SmolVlmEncoder:
    """One square tile of RGB bytes goes in. As in the compiled file, the normalisation is inside."""

    def __init__(self, model: Model) -> None:
        assert model.vision
        self._model, self._folder = model, model.vision.folder
        self._shape = shape = SiglipShape(model.vision.config)
        self._text_hidden = model.config.size("hidden_size")
        rows = (shape.grid // shape.shuffle) ** 2
        self.tensors = Tensors(
            [Tensor("pixel_values", (1, shape.side, shape.side, 3), np.dtype(np.uint8))],
            [Tensor("last_hidden_state", (1, rows, self._text_hidden), np.dtype(np.float32))],
        )

    def load(self) -> Callable[[Array], list[Array]]:
        shape, hidden = self._shape, self._shape.hidden
        tensors, folder = read_tensors(self._model.weights), self._model.folder
        tower, connector = (Weights(tensors, folder, f"model.{name}") for name in ("vision_model", "connector"))
        normalise = pixel_normaliser(self._folder, [0.5] * 3, [0.5] * 3)
        kernel = tower.read("embeddings.patch_embedding.weight", (hidden, 3, shape.patch, shape.patch))
        kernel = kernel.transpose(2, 3, 1, 0).reshape(-1, hidden)  # from (y, x, colour), as a patch is laid out
        offsets = tower.read("embeddings.position_embedding.weight", (shape.grid**2, hidden))
        offsets = offsets + tower.read("embeddings.patch_embedding.bias", (hidden,))
        blocks = [_Block(tower, f"encoder.layers.{index}", shape) for index in range(shape.layers)]
        norm = tower.layer_norm("post_layernorm", hidden, shape.eps)
        project = connector.linear("modality_projection.proj", self._text_hidden, hidden * shape.shuffle**2, bias=False)

        def encode(pixels: Array) -> list[Array]:
            x = _squares(normalise(pixels[0]), shape.patch) @ kernel + offsets
            for block in blocks:
                x = block(x)
            return [project(_squares(norm(x).reshape(shape.grid, shape.grid, hidden), shape.shuffle))[None]]

        return encode


class _Block:
    def __init__(self, weights: Weights, name: str, shape: SiglipShape) -> None:
        hidden, self._heads = shape.hidden, shape.heads
        self._attention_norm = weights.layer_norm(f"{name}.layer_norm1", hidden, shape.eps)
        self._qkv = [weights.linear(f"{name}.self_attn.{side}_proj", hidden, hidden) for side in "qkv"]
        self._out = weights.linear(f"{name}.self_attn.out_proj", hidden, hidden)
        self._mlp_norm = weights.layer_norm(f"{name}.layer_norm2", hidden, shape.eps)
        self._up = weights.linear(f"{name}.mlp.fc1", shape.mlp, hidden)
        self._down = weights.linear(f"{name}.mlp.fc2", hidden, shape.mlp)

    def __call__(self, x: Array) -> Array:
        normed = self._attention_norm(x)
        queries, keys, values = (project(normed).reshape(len(x), self._heads, -1) for project in self._qkv)
        x = x + self._out(attend_all(queries, keys, values))
        return x + self._down(gelu_tanh(self._up(self._mlp_norm(x))))


def _squares(grid: Array, side: int) -> Array:
    """Cut (height, width, channels) into squares, in reading order, and give each as one row.

    That makes patches of pixels, and is also all that the pixel shuffle does to patches.
    """
    height, width, channels = grid.shape
    squares = grid.reshape(height // side, side, width // side, side, channels).swapaxes(1, 2)
    return squares.reshape(-1, side * side * channels)
