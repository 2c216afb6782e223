"""The transformer itself: one layer, and the head. Rows are float32; `kernels` does the heavy parts."""

from typing import Any

import numpy as np

from axllm.backends.sim import kernels as float32_kernels
from axllm.backends.sim.architecture import Architecture
from axllm.errors import import_extra
from axllm.model.checkpoint import EMBEDDINGS, checked_tensor, read_tensors
from axllm.model.description import Model
from axllm.tensors import BF16, Array, to_float32


class Network:
    """A checkpoint, from which layers are read one at a time."""

    def __init__(self, model: Model, shape: Architecture, weights: str = "f32") -> None:
        self.kernels: Any = float32_kernels
        if weights == "s8":
            import_extra("numba", "fast", "--weights s8")
            from axllm.backends.sim import int8

            self.kernels = int8
        self.model, self.shape = model, shape
        self.tensors = read_tensors(model.weights)
        self.vocab = self.tensors[EMBEDDINGS].shape[0] if EMBEDDINGS in self.tensors else 0
        checked_tensor(self.tensors, EMBEDDINGS, (self.vocab, shape.hidden), model.folder)
        self._frequencies = {sliding: self.shape.frequencies(sliding) for sliding in (False, True)}
        self._turns: dict[bool, tuple[object, Array]] = {}

    def read(self, name: str, shape: tuple[int, ...]) -> Array:
        return checked_tensor(self.tensors, name, shape, self.model.folder).read()

    def norm(self, name: str, size: int) -> Array:
        weight = to_float32(self.read(f"{name}.weight", (size,)))
        return weight + self.shape.norm_offset

    def turns(self, positions: Array, sliding: bool) -> Array:
        """RoPE's table at these positions, in the form that `rotate` takes. For mRoPE they are (3, rows)."""
        key, table = self._turns.get(sliding, (None, positions))
        if key != (positions.shape, positions.tobytes()):  # all layers of a pass ask for the same
            by_frequency = positions[:, None] if positions.ndim == 1 else positions[self.shape.mrope_axes].T
            table = float32_kernels.rotation_table(by_frequency.astype(np.float32) * self._frequencies[sliding])
            self._turns[sliding] = (positions.shape, positions.tobytes()), table
        return table


class Projections:
    """Projections of one input, fused into one matrix product."""

    def __init__(self, network: Network, prefix: str, *names: str) -> None:
        shapes = {f"{prefix}.{name}_proj": network.shape.projections[name] for name in names}
        self._names = names
        parts = [network.read(f"{key}.weight", shape) for key, shape in shapes.items()]
        self._matrix = network.kernels.Matrix(np.concatenate(parts))
        self._bias = None
        if f"{prefix}.{names[0]}_proj.bias" in network.tensors:
            parts = [network.read(f"{key}.bias", shape[:1]) for key, shape in shapes.items()]
            self._bias = to_float32(np.concatenate(parts))

    def __call__(self, x: Array, lora: dict[str, Array]) -> Array:
        y = self._matrix(x)
        if self._bias is not None:
            y += self._bias
        if lora:
            pairs = ((lora[f"lora_{name}_proj_a"], lora[f"lora_{name}_proj_b"]) for name in self._names)
            y += np.hstack([x @ to_float32(a).T @ to_float32(b).T for a, b in pairs])
        return y


class Mlp:
    def __init__(self, network: Network, layer_name: str) -> None:
        self._network = network
        self._gate_up = Projections(network, f"{layer_name}.mlp", "gate", "up")
        self._down = Projections(network, f"{layer_name}.mlp", "down")

    def __call__(self, x: Array, lora: dict[str, Array]) -> Array:
        return self._down(self._network.kernels.gated(self._gate_up(x, lora), self._network.shape.gemma), lora)


class Layer:
    def __init__(self, network: Network, index: int) -> None:
        shape, name = network.shape, f"model.layers.{index}"
        self.network, self._sliding = network, bool(network.model.windows[index])
        # The embedding file is unscaled, so Gemma's scale belongs to the first layer.
        self._input_scale = shape.hidden**0.5 if shape.gemma and index == 0 else None
        self._qkv = Projections(network, f"{name}.self_attn", "q", "k", "v")
        self._out = Projections(network, f"{name}.self_attn", "o")
        self._mlp = Mlp(network, name)
        places = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if shape.gemma else [])]
        self._norms = {place: network.norm(f"{name}.{place}_layernorm", shape.hidden) for place in places}
        self._head_norm = None
        if f"{name}.self_attn.q_norm.weight" in network.tensors:
            pair = [network.norm(f"{name}.self_attn.{side}_norm", shape.head_size) for side in "qk"]
            self._head_norm = np.repeat(pair, (shape.heads, shape.kv_heads), axis=0)

    def __call__(
        self, x: Array, positions: Array, cache: tuple[Array, Array], mask: Array, lora: dict[str, Array]
    ) -> tuple[Array, Array, Array]:
        """From bf16 rows to their K, V and output rows. `mask` is float32 (rows, cache rows + rows)."""
        x = to_float32(x)
        if self._input_scale:
            x = x * self._input_scale
        keys, values, attended = self._attention(self._norm(x, "input"), positions, cache, mask, lora)
        if self.network.shape.gemma:  # it has a norm after each half too
            x = x + self._norm(attended, "post_attention")
            x += self._norm(self._mlp(self._norm(x, "pre_feedforward"), lora), "post_feedforward")
        else:
            x = x + attended
            x += self._mlp(self._norm(x, "post_attention"), lora)
        return keys, values, x.astype(BF16)

    def _norm(self, x: Array, place: str) -> Array:
        return self.network.kernels.rms_norm(x, self._norms[place], self.network.shape.eps)

    def _attention(
        self, x: Array, positions: Array, cache: tuple[Array, Array], mask: Array, lora: dict[str, Array]
    ) -> tuple[Array, Array, Array]:
        shape, rows = self.network.shape, len(x)
        heads = self._qkv(x, lora).reshape(rows, -1, shape.head_size)
        gates = None
        if shape.gated_attention:  # each query head is followed by its gate
            gate_heads = slice(1, 2 * shape.heads, 2)
            gates, heads = heads[:, gate_heads].reshape(rows, -1), np.delete(heads, gate_heads, axis=1)
        turned = heads[:, : -shape.kv_heads]  # queries, then keys
        if self._head_norm is not None:
            turned = float32_kernels.rms_norm(turned, self._head_norm, shape.eps)
        turned = self._rotate(turned, positions)
        keys = turned[:, shape.heads :].reshape(rows, -1).astype(BF16)
        values = heads[:, -shape.kv_heads :].reshape(rows, -1).astype(BF16)
        y = self.network.kernels.attend(turned[:, : shape.heads] * shape.score_scale, cache, (keys, values), mask)
        return keys, values, self._out(y if gates is None else y * float32_kernels.sigmoid(gates), lora)

    def _rotate(self, heads: Array, positions: Array) -> Array:
        turns = self.network.turns(positions, self._sliding)
        size = turns.shape[2]  # a partial RoPE leaves the rest of each head alone
        turned = self.network.kernels.rotate(heads[:, :, :size], turns)
        return turned if size == heads.shape[2] else np.concatenate((turned, heads[:, :, size:]), axis=2)


class FinalNorm:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._weights = network.norm("model.norm", network.shape.hidden)

    def __call__(self, x: Array) -> Array:
        return self.network.kernels.rms_norm(to_float32(x), self._weights, self.network.shape.eps)


class Head:
    """The final norm and the logits."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._norm = FinalNorm(network)
        tied = network.model.config.value("tie_word_embeddings", "lm_head.weight" not in network.tensors)
        weights = network.read(EMBEDDINGS if tied else "lm_head.weight", (network.vocab, network.shape.hidden))
        self._matrix = network.kernels.Matrix(weights)

    def __call__(self, x: Array) -> Array:
        return self._matrix(self._norm(x)).astype(BF16)
