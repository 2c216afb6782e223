"""The transformer itself: one layer, and the head. Rows are float32; `kernels` does the heavy parts."""

import math

import numpy as np

from axllm.base.errors import ModelError, import_extra
from axllm.base.tensors import BF16, Array, to_float32
from axllm.model.checkpoint import EMBEDDINGS, checked_tensor, norm_offset, read_tensors
from axllm.model.config import Config
from axllm.model.description import Model
from axllm.sim import kernels as float32_kernels
from axllm.sim.kernels import Kernels


def rope_settings(config: Config) -> Config:
    """Newer versions of transformers use the first name."""
    return config.section("rope_parameters") or config.section("rope_scaling")


class Architecture:
    """The sizes and settings of a Llama. Other families are subclasses."""

    activation = "silu"
    sandwich_norms = False  # if so, attention and the MLP each have a norm after them too
    scales_input = False  # by the root of its width, in the first layer: the embedding file is unscaled
    gated_attention = False  # if so, the query projection gives each head a gate for its output too
    partial_rope = False  # if so, RoPE may turn only the start of each head
    mrope_axes: Array | None = None  # for each RoPE frequency, which of three rows of positions it follows

    def __init__(self, config: Config) -> None:
        if "quantization_config" in config:
            raise ModelError("The simulator cannot run a quantised checkpoint. Use the unquantised one.")
        self._config = config
        self.norm_offset = norm_offset(config)
        self.hidden = config.size("hidden_size")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", self.hidden // self.heads)
        self.kv_width = self.kv_heads * self.head_size
        self.eps = config.value("rms_norm_eps", 1e-6)
        self.score_scale = config.value("query_pre_attn_scalar", float(self.head_size)) ** -0.5
        share = rope_settings(config).value("partial_rotary_factor", config.value("partial_rotary_factor", 1.0))
        self.rotary_size = int(self.head_size * share)
        activation = config.value("hidden_act" if self.activation == "silu" else "hidden_activation", self.activation)
        if activation != self.activation:
            raise ModelError(f"The simulator does not have the activation '{activation}'.")
        if "final_logit_softcapping" in config or self.heads % self.kv_heads or self.head_size % 2:
            raise ModelError(f"The simulator cannot run {config.path}: it has soft-capping or uneven heads.")
        if self.rotary_size not in range(2, self.head_size + 1, 2) or (share != 1 and not self.partial_rope):
            raise ModelError(f"The simulator does not have a RoPE with the partial_rotary_factor in {config.path}.")
        attention, mlp = self.heads * self.head_size, config.size("intermediate_size")
        self.projections = {  # (out, in)
            "q": (attention, self.hidden),
            "k": (self.kv_width, self.hidden),
            "v": (self.kv_width, self.hidden),
            "o": (self.hidden, attention),
            "gate": (mlp, self.hidden),
            "up": (mlp, self.hidden),
            "down": (self.hidden, mlp),
        }

    def lora_inputs(self, rank: int) -> dict[str, tuple[int, int]]:
        shapes: dict[str, tuple[int, int]] = {}
        for name, (outputs, inputs) in self.projections.items() if rank else ():
            shapes |= {f"lora_{name}_proj_a": (rank, inputs), f"lora_{name}_proj_b": (outputs, rank)}
        return shapes

    def frequencies(self, sliding: bool) -> Array:
        """RoPE's angle per position, (rotary size / 2,)."""
        config = self._config
        rope = rope_settings(config)
        base = config.value("rope_theta", 1e4)
        if "full_attention" in rope:
            rope = rope.section("sliding_attention" if sliding else "full_attention")
        elif sliding and "rope_local_base_freq" in config:
            rope, base = Config(), config.need("rope_local_base_freq", float)
        base = rope.value("rope_theta", base)
        if min(base, rope.value("factor", 1.0)) <= 0:
            raise ModelError(f"RoPE's base and factor in {config.path} must be positive.")
        angles = base ** -(np.arange(0, self.rotary_size, 2) / self.rotary_size)
        rope_type = rope.value("rope_type", rope.value("type", "default"))
        if rope_type == "linear":
            angles /= rope.need("factor", float)
        elif rope_type == "llama3":
            low, high = rope.need("low_freq_factor", float), rope.need("high_freq_factor", float)
            turns = rope.size("original_max_position_embeddings") * angles / (2 * math.pi)
            kept = np.clip((turns - low) / (high - low), 0, 1)
            angles *= kept + (1 - kept) / rope.need("factor", float)
        elif rope_type not in ("default", "mrope") or (
            rope.value("partial_rotary_factor", 1.0) != 1 and not self.partial_rope
        ):
            raise ModelError(f"The simulator does not have this RoPE ('{rope_type}', or a partial one).")
        return angles.astype(np.float32)


class Gemma3Architecture(Architecture):
    activation = "gelu_pytorch_tanh"
    sandwich_norms = scales_input = True


class Qwen25VLArchitecture(Architecture):
    """Qwen2.5, with one run of frequencies for each row."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        sections = _sections(config, [16, 24, 24])
        if sum(sections) != self.head_size // 2:
            raise ModelError(f"mrope_section in {config.path} must add up to {self.head_size // 2}, half a head.")
        self.mrope_axes = np.repeat(np.arange(3), sections)


class Qwen3VLArchitecture(Architecture):
    """Qwen3, with interleaved frequencies."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.mrope_axes = interleaved_axes(config, self.head_size // 2, [24, 20, 20])


def interleaved_axes(config: Config, frequencies: int, default_sections: list[int]) -> Array:
    """The frequencies take turns between the rows. Time gets those that are left over."""
    sections, axes = _sections(config, default_sections), np.zeros(frequencies, int)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


def _sections(config: Config, default: list[int]) -> list[int]:
    sections = rope_settings(config).items("mrope_section", int) or default
    if len(sections) != 3 or min(sections) < 0:
        raise ModelError(f"mrope_section in {config.path} must hold three counts, not {sections}.")
    return sections


class Network:
    """A checkpoint, from which layers are read one at a time."""

    def __init__(self, model: Model, shape: Architecture, weights: str = "f32") -> None:
        self.kernels: Kernels = float32_kernels
        if weights == "s8":
            import_extra("numba", "fast", "--weights s8")
            from axllm.sim import int8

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
        self._matrix = network.kernels.matrix(np.concatenate(parts))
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
        self._gated, self._gelu = network.kernels.gated, network.shape.activation != "silu"
        self._gate_up = Projections(network, f"{layer_name}.mlp", "gate", "up")
        self._down = Projections(network, f"{layer_name}.mlp", "down")

    def __call__(self, x: Array, lora: dict[str, Array]) -> Array:
        return self._down(self._gated(self._gate_up(x, lora), self._gelu), lora)


class Layer:
    def __init__(self, network: Network, index: int) -> None:
        shape, name = network.shape, f"model.layers.{index}"
        self.network, self._sliding = network, bool(network.model.windows[index])
        self._input_scale = shape.hidden**0.5 if shape.scales_input and index == 0 else None
        self._qkv = Projections(network, f"{name}.self_attn", "q", "k", "v")
        self._out = Projections(network, f"{name}.self_attn", "o")
        self._mlp = Mlp(network, name)
        places = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if shape.sandwich_norms else [])]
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
        if self.network.shape.sandwich_norms:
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
