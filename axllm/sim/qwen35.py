"""Qwen3.5: gated attention in every few layers, and a recurrent gated delta net in the others."""

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import BF16, Array, to_float32
from axllm.model.config import Config
from axllm.sim.kernels import rms_norm, sigmoid
from axllm.sim.network import Architecture, Mlp, Network, interleaved_axes


class Qwen35Architecture(Architecture):
    gated_attention = partial_rope = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.projections["q"] = (2 * self.heads * self.head_size, self.hidden)

        self.key_heads = config.size("linear_num_key_heads", 16)
        self.value_heads = config.size("linear_num_value_heads", 32)
        self.key_size = config.size("linear_key_head_dim", 128)
        self.value_size = config.size("linear_value_head_dim", 128)
        self.conv_taps = config.size("linear_conv_kernel_dim", 4)
        self.conv_width = 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

        if self.value_heads % self.key_heads or self.conv_taps < 2:
            raise ModelError(f"The simulator cannot run {config.path}: it has uneven linear heads or no convolution.")

        self.mrope_axes = interleaved_axes(config, self.rotary_size // 2, [11, 11, 10])


class DeltaLayer:
    """A layer whose past is two states: its convolution's last inputs, and a matrix per head from keys to values."""

    def __init__(self, network: Network, index: int) -> None:
        shape, name = network.shape, f"model.layers.{index}"
        assert isinstance(shape, Qwen35Architecture)
        self.network, self._shape = network, shape
        heads, value_width = shape.value_heads, shape.value_heads * shape.value_size
        self.state_shapes = (shape.conv_taps - 1, shape.conv_width), (heads, shape.key_size, shape.value_size)

        def read(key: str, *size: int) -> Array:
            return to_float32(network.read(f"{name}.linear_attn.{key}", size))

        widths = {"qkv": shape.conv_width, "z": value_width, "b": heads, "a": heads}
        parts = [read(f"in_proj_{key}.weight", width, shape.hidden) for key, width in widths.items()]
        self._in = network.kernels.matrix(np.concatenate(parts))
        self._splits = np.cumsum(list(widths.values()))[:-1]
        self._taps = read("conv1d.weight", shape.conv_width, 1, shape.conv_taps)[:, 0].T.copy()
        self._decay_rate = np.exp(read("A_log", heads))
        self._step_bias = read("dt_bias", heads)
        self._head_norm = read("norm.weight", shape.value_size)  # the only norm that is stored without an offset
        self._out = network.kernels.matrix(read("out_proj.weight", shape.hidden, value_width))
        self._input_norm = network.norm(f"{name}.input_layernorm", shape.hidden)
        self._mlp_norm = network.norm(f"{name}.post_attention_layernorm", shape.hidden)
        self._mlp = Mlp(network, name)

    def __call__(self, x: Array, conv_state: Array, memory: Array) -> tuple[Array, Array, Array]:
        """From bf16 rows and the float32 states before them, to the states after them and the output rows."""
        eps, x = self._shape.eps, to_float32(x)
        inputs, gate, strength, step = np.split(self._in(rms_norm(x, self._input_norm, eps)), self._splits, axis=1)
        window = np.concatenate((conv_state, inputs))
        convolved = np.sum([tap * window[offset : offset + len(x)] for offset, tap in enumerate(self._taps)], axis=0)
        decay = np.exp(-self._decay_rate * np.logaddexp(0, step + self._step_bias))
        recalled, memory = _delta_rule(*self._heads(_silu(convolved)), decay, sigmoid(strength), memory)
        x = x + self._out(rms_norm(recalled, self._head_norm, eps).reshape(len(x), -1) * _silu(gate))
        x += self._mlp(rms_norm(x, self._mlp_norm, eps), {})
        return window[len(x) :], memory, x.astype(BF16)

    def _heads(self, rows: Array) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each (rows, value heads, size). Neighbouring heads share a query and a key."""
        shape = self._shape
        split = 2 * shape.key_heads * shape.key_size
        pairs = rows[:, :split].reshape(len(rows), 2, shape.key_heads, shape.key_size)
        pairs = pairs / np.sqrt((pairs * pairs).sum(axis=-1, keepdims=True) + 1e-6)
        pairs = np.repeat(pairs, shape.value_heads // shape.key_heads, axis=2)
        values = rows[:, split:].reshape(len(rows), shape.value_heads, shape.value_size)
        return pairs[:, 0] * shape.key_size**-0.5, pairs[:, 1], values


def _delta_rule(
    queries: Array, keys: Array, values: Array, decay: Array, strength: Array, memory: Array
) -> tuple[Array, Array]:
    """Each row fades the memory, moves what its key recalls towards its value, and then reads with its query."""
    memory, recalled = memory.copy(), np.empty(values.shape, np.float32)
    for row in range(len(values)):
        memory *= decay[row, :, None, None]
        error = values[row, :, None] - keys[row, :, None] @ memory
        memory += keys[row, :, :, None] * (error * strength[row, :, None, None])
        recalled[row] = (queries[row, :, None] @ memory)[:, 0]
    return recalled, memory


def _silu(x: Array) -> Array:
    return x * sigmoid(x)
