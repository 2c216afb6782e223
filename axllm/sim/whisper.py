"""Whisper in float32, from a Hugging Face checkpoint, cut into an encoder and a decoder as the vendor cuts it.

Keys and values are split into heads: (heads, rows, size), and a cache is (layers, 2, heads, rows, size).
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import Array, to_float32
from axllm.device.whisper import AUDIO_ROWS, WhisperSessions, WhisperShape
from axllm.model.checkpoint import checked_tensor, read_tensors, weight_files
from axllm.model.config import Config
from axllm.sim import kernels
from axllm.sim.kernels import Step, gelu, layer_norm

_QUERIES = 256  # that attend at a time, so that their scores stay in the CPU's cache


class _Weights:
    def __init__(self, folder: Path, width: int) -> None:
        self._folder, self.width = folder, width
        self._tensors = {name.removeprefix("model."): x for name, x in read_tensors(weight_files(folder)).items()}

    def read(self, name: str, *shape: int) -> Array:
        return to_float32(checked_tensor(self._tensors, name, shape, self._folder).read())

    def norm(self, name: str) -> Step:
        weight, bias = self.read(f"{name}.weight", self.width), self.read(f"{name}.bias", self.width)
        return partial(layer_norm, weight=weight, bias=bias, eps=1e-5)

    def linear(self, name: str, outputs: int, inputs: int) -> Step:
        return _affine(self.read(f"{name}.weight", outputs, inputs), self.read(f"{name}.bias", outputs))

    def convolution(self, name: str, inputs: int, stride: int) -> Step:
        """Over three frames, as one product with the frames side by side."""
        kernel = self.read(f"{name}.weight", self.width, inputs, 3).transpose(0, 2, 1).reshape(self.width, -1)
        product = _affine(kernel, self.read(f"{name}.bias", self.width))

        def convolve(x: Array) -> Array:
            padded = np.pad(x, ((1, 1), (0, 0)))
            return product(np.hstack([padded[tap : tap + len(x) : stride] for tap in range(3)]))

        return convolve


def _affine(matrix: Array, bias: Array) -> Step:
    product = kernels.matrix(matrix)

    def apply(x: Array) -> Array:
        y = product(x)
        y += bias
        return y

    return apply


class _Attention:
    def __init__(self, weights: _Weights, name: str, heads: int) -> None:
        width, self._heads = weights.width, heads
        self.norm = weights.norm(f"{name}_layer_norm")
        self._query = weights.linear(f"{name}.q_proj", width, width)
        self._output = weights.linear(f"{name}.out_proj", width, width)
        matrix = np.vstack([weights.read(f"{name}.{part}_proj.weight", width, width) for part in "kv"])
        bias = np.pad(weights.read(f"{name}.v_proj.bias", width), (width, 0))  # keys have none
        self._keys_and_values = _affine(matrix, bias)

    def keys_and_values(self, x: Array) -> Array:
        return self._keys_and_values(x).reshape(len(x), 2, self._heads, -1).transpose(1, 2, 0, 3)

    def __call__(self, x: Array, seen: Array, causal: bool = False) -> Array:
        """`seen` has the keys and the values. If `causal`, its last rows are those of `x`."""
        keys, values = seen
        queries = self._query(x).reshape(len(x), self._heads, -1).transpose(1, 0, 2)
        queries *= queries.shape[2] ** -0.5
        mask = None
        if causal and len(x) > 1:
            mask = np.triu(np.full((len(x), keys.shape[1]), -np.inf, np.float32), keys.shape[1] - len(x) + 1)
        if causal or len(x) <= _QUERIES:
            y = _attend(queries, keys, values, mask)
        else:
            y = np.empty_like(queries)
            for head in range(self._heads):
                for start in range(0, len(x), _QUERIES):
                    strip = head, slice(start, start + _QUERIES)
                    y[strip] = _attend(queries[strip], keys[head], values[head], None)
        return self._output(y.transpose(1, 0, 2).reshape(x.shape))


def _attend(queries: Array, keys: Array, values: Array, mask: Array | None) -> Array:
    scores = queries @ keys.swapaxes(-1, -2)
    if mask is not None:
        scores += mask
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    y: Array = scores @ values
    y /= scores @ np.ones((scores.shape[-1], 1), np.float32)  # BLAS sums faster than numpy
    return y


class _Layer:
    def __init__(self, weights: _Weights, config: Config, side: str, index: int) -> None:
        name = f"{side}.layers.{index}"
        heads, inner = config.size(f"{side}_attention_heads"), config.size(f"{side}_ffn_dim")
        self.attention = _Attention(weights, f"{name}.self_attn", heads)
        if side == "decoder":
            self.cross_attention = _Attention(weights, f"{name}.encoder_attn", heads)
        self._norm = weights.norm(f"{name}.final_layer_norm")
        self._up = weights.linear(f"{name}.fc1", inner, weights.width)
        self._down = weights.linear(f"{name}.fc2", weights.width, inner)

    def mlp(self, x: Array) -> Array:
        return self._down(gelu(self._up(self._norm(x))))


class WhisperNetwork:
    """The arithmetic. It keeps nothing between calls."""

    def __init__(self, folder: Path) -> None:
        config = Config.read(folder / "config.json")
        if config.value("activation_function", "gelu") != "gelu" or not config.value("tie_word_embeddings", True):
            raise ModelError(f"The simulator runs Whisper only with GELU and tied embeddings, unlike {config.path}.")
        names = "num_mel_bins", "decoder_layers", "d_model", "max_target_positions", "vocab_size"
        self.shape = shape = WhisperShape(*map(config.size, names))
        self.heads = config.size("decoder_attention_heads")
        weights = _Weights(folder, shape.width)

        self._first_convolution = weights.convolution("encoder.conv1", shape.bands, stride=1)
        self._second_convolution = weights.convolution("encoder.conv2", shape.width, stride=2)
        self._audio_positions = weights.read("encoder.embed_positions.weight", AUDIO_ROWS, shape.width)
        self._encoder = [_Layer(weights, config, "encoder", index) for index in range(config.size("encoder_layers"))]
        self._encoder_norm = weights.norm("encoder.layer_norm")

        # A column for each token: BLAS multiplies by so narrow a table much faster that way.
        self._embeddings = weights.read("decoder.embed_tokens.weight", shape.vocab, shape.width).T.copy()
        self._text_positions = weights.read("decoder.embed_positions.weight", shape.context, shape.width)
        self._decoder = [_Layer(weights, config, "decoder", index) for index in range(shape.layers)]
        self._decoder_norm = weights.norm("decoder.layer_norm")

    def empty_cache(self, rows: int) -> Array:
        return np.zeros((self.shape.layers, 2, self.heads, rows, self.shape.width // self.heads), np.float32)

    def encode(self, mel: Array) -> Array:
        """From (bands, frames) to the cross cache."""
        x = gelu(self._second_convolution(gelu(self._first_convolution(mel.T))))
        x += self._audio_positions
        for layer in self._encoder:
            normed = layer.attention.norm(x)
            x += layer.attention(normed, np.ascontiguousarray(layer.attention.keys_and_values(normed)))
            x += layer.mlp(x)
        x = self._encoder_norm(x)
        cross = self.empty_cache(AUDIO_ROWS)
        for index, layer in enumerate(self._decoder):
            cross[index] = layer.cross_attention.keys_and_values(x)
        return cross

    def decode(self, tokens: Sequence[int], offset: int, cache: Array, cross: Sequence[Array] | Array) -> Array:
        """The tokens see all of `cache`, and fill its last rows. Returns the last token's hidden state."""
        x: Array = self._text_positions[offset : offset + len(tokens)] + self._embeddings[:, list(tokens)].T
        for layer, own, heard in zip(self._decoder, cache, cross, strict=True):
            normed = layer.attention.norm(x)
            own[:, :, -len(x) :] = layer.attention.keys_and_values(normed)
            x += layer.attention(normed, own, causal=True)
            x += layer.cross_attention(layer.cross_attention.norm(x), heard)
            x += layer.mlp(x)
        return x[-1:]

    def logits(self, hidden: Array) -> Array:
        logits: Array = self._decoder_norm(hidden)[0] @ self._embeddings
        return logits


class SimWhisper(WhisperSessions):
    backend, device = "sim", "the CPU"

    def __init__(self, folder: Path) -> None:
        self._network = WhisperNetwork(folder)
        super().__init__(self._network.shape)
        self._cache = self._network.empty_cache(self.shape.context)
        self._cross = self._network.empty_cache(0)

    def _encode(self, mel: Array) -> None:
        self._cross = self._network.encode(mel)

    def _prefill(self, tokens: Sequence[int], offset: int) -> None:
        self._decode(tokens, offset)

    def _step(self, token: int, offset: int) -> Array:
        return self._network.logits(self._decode([token], offset))

    def _decode(self, tokens: Sequence[int], offset: int) -> Array:
        return self._network.decode(tokens, offset, self._cache[:, :, :, : offset + len(tokens)], self._cross)

    def _release(self) -> None:
        del self._network, self._cache, self._cross
