"""The parts that vision transformers share, in float32."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import Array, StoredTensor, to_float32
from axllm.model.checkpoint import checked_tensor
from axllm.model.config import Config

Step = Callable[[Array], Array]


class Weights:
    """The tensors of a checkpoint whose names start with `prefix`."""

    def __init__(self, tensors: Mapping[str, StoredTensor], folder: Path, prefix: str) -> None:
        self._tensors, self._folder, self._prefix = tensors, folder, prefix

    def read(self, name: str, shape: tuple[int, ...]) -> Array:
        return to_float32(checked_tensor(self._tensors, f"{self._prefix}.{name}", shape, self._folder).read())

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = True) -> Step:
        matrix = self.read(f"{name}.weight", (outputs, inputs)).T
        offset = self.read(f"{name}.bias", (outputs,)) if bias else np.float32(0)
        return lambda x: x @ matrix + offset

    def layer_norm(self, name: str, size: int, eps: float) -> Step:
        weight, bias = self.read(f"{name}.weight", (size,)), self.read(f"{name}.bias", (size,))
        return lambda x: (
            (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + eps) * weight + bias
        )


def pixel_normaliser(folder: Path, default_mean: Sequence[float], default_std: Sequence[float]) -> Step:
    """From RGB bytes to what a checkpoint's encoder was trained on. A compiled encoder does this itself."""
    settings = Config.read(folder / "preprocessor_config.json")
    mean = np.array(settings.items("image_mean", float) or default_mean, np.float32)
    std = np.array(settings.items("image_std", float) or default_std, np.float32)
    if len(mean) != 3 or len(std) != 3 or std.min() <= 0:
        raise ModelError(f"image_mean and image_std in {settings.path} must be three numbers each, for RGB.")
    return lambda pixels: (pixels / np.float32(255) - mean) / std


def gelu_tanh(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def gelu(x: Array) -> Array:
    """The exact one. numpy has no erf, so this is slow, and suits few rows."""
    return 0.5 * x * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2)))


def attend_all(queries: Array, keys: Array, values: Array) -> Array:
    """Every row attends to every row. From (rows, heads, size) each, to (rows, heads * size)."""
    rows, heads, size = queries.shape
    y = np.empty(queries.shape, np.float32)
    for head in range(heads):  # one at a time, so that the scores stay small
        scores = (queries[:, head] * size**-0.5) @ keys[:, head].T
        scores -= scores.max(axis=1, keepdims=True)
        np.exp(scores, out=scores)
        y[:, head] = scores @ values[:, head] / scores.sum(axis=1, keepdims=True)
    return y.reshape(rows, -1)
