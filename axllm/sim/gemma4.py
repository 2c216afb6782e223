"""Gemma 4's text layers, as the vendor compiles them. The host scales the embeddings and caps the logits."""

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import BF16, Array, to_float32
from axllm.model.axmodel import Tensor
from axllm.model.config import Config
from axllm.sim.kernels import Step, rms_norm
from axllm.sim.network import Architecture, Network
from axllm.sim.sessions import AttentionSession, GroupTable, layer_signature

_DEFAULT_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


class Gemma4Architecture(Architecture):
    """The inherited sizes are those of a sliding layer with its own K and V."""

    activation = "gelu_pytorch_tanh"

    def __init__(self, config: Config) -> None:
        _refuse_variants(config)
        super().__init__(Config(config.values | {"final_logit_softcapping": None}, config.path))
        self.full_head_size = _full_head_size(config)
        self.per_layer_width = config.value("hidden_size_per_layer_input", 256)
        self.mlp = config.size("intermediate_size")
        self.shared_mlp = self.mlp * (2 if config.value("use_double_wide_mlp", False) else 1)

    def frequencies(self, sliding: bool) -> Array:
        """A 'proportional' RoPE turns only the fastest pairs of a head."""
        config = self._config
        ropes = config.section("rope_parameters") or Config(_DEFAULT_ROPE)
        rope = ropes.section("sliding_attention" if sliding else "full_attention")
        rope_type, base = rope.value("rope_type", "default"), rope.need("rope_theta", float)
        if rope_type not in ("default", "proportional") or base <= 0 or rope.value("factor", 1.0) != 1:
            raise ModelError(f"The simulator does not have the RoPE that {config.path} gives Gemma 4 ('{rope_type}').")
        size = self.head_size if sliding else self.full_head_size
        angles = base ** -(np.arange(0, size, 2) / size)
        if rope_type == "proportional":
            angles[int(rope.value("partial_rotary_factor", 1.0) * size // 2) :] = 0
        return angles.astype(np.float32)


def _refuse_variants(config: Config) -> None:
    variants = {
        "a mixture of experts (enable_moe_block)": config.value("enable_moe_block", False),
        "keys that serve as values (attention_k_eq_v)": config.value("attention_k_eq_v", False),
        "biases (attention_bias)": config.value("attention_bias", False),
        "bidirectional attention": config.value("use_bidirectional_attention", "") == "all",
        "a config without layer_types or sliding_window": "layer_types" not in config or "sliding_window" not in config,
    }
    for name, found in variants.items():
        if found:
            raise ModelError(f"The simulator cannot run Gemma 4 with {name}.")


def _full_head_size(config: Config) -> int:
    """Newer versions of transformers save it for each full layer."""
    layers = config.section("per_layer_config")
    if layers:
        return layers.section(next(iter(layers.values))).size("head_dim")
    return config.size("global_head_dim", 512)


class Gemma4Layer:
    def __init__(self, network: Network, index: int) -> None:
        shape = network.shape
        assert isinstance(shape, Gemma4Architecture)
        self.network, self._name = network, f"model.layers.{index}"
        kind = network.model.layer_kinds[index]
        self._sliding, self.shared = bool(kind.window), kind.kv_source is not None
        self._head_size = shape.head_size if self._sliding else shape.full_head_size
        self.kv_width, self.per_layer_width = shape.kv_heads * self._head_size, shape.per_layer_width
        hidden, queries = shape.hidden, shape.heads * self._head_size
        mlp = shape.shared_mlp if self.shared else shape.mlp

        self._query = self._matrix((queries, hidden), "self_attn.q_proj")
        self._out = self._matrix((hidden, queries), "self_attn.o_proj")
        self._gate_up = self._matrix((mlp, hidden), "mlp.gate_proj", "mlp.up_proj")
        self._down = self._matrix((hidden, mlp), "mlp.down_proj")
        places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        norm_sizes = {f"{place}_layernorm": hidden for place in places} | {"self_attn.q_norm": self._head_size}
        if not self.shared:
            self._key_value = self._matrix((self.kv_width, hidden), "self_attn.k_proj", "self_attn.v_proj")
            norm_sizes["self_attn.k_norm"] = self._head_size
        if self.per_layer_width:
            self._input_gate = self._matrix((self.per_layer_width, hidden), "per_layer_input_gate")
            self._input_projection = self._matrix((hidden, self.per_layer_width), "per_layer_projection")
            norm_sizes["post_per_layer_input_norm"] = hidden
        self._norms = {name: network.norm(f"{self._name}.{name}", size) for name, size in norm_sizes.items()}
        self._norms["self_attn.v_norm"] = np.ones(self._head_size, np.float32)  # it has no weights
        self._scalar = to_float32(network.read(f"{self._name}.layer_scalar", (1,)))

    def _matrix(self, shape: tuple[int, int], *names: str) -> Step:
        parts = [self.network.read(f"{self._name}.{name}.weight", shape) for name in names]
        return self.network.kernels.matrix(np.concatenate(parts))

    def _norm(self, x: Array, name: str) -> Array:
        return rms_norm(x, self._norms[name], self.network.shape.eps)

    def __call__(
        self,
        x: Array,
        positions: Array,
        cache: tuple[Array, Array],
        mask: Array,
        per_layer: Array | None,
        current: tuple[Array, Array] | None = None,
    ) -> tuple[Array, Array, Array]:
        """From bf16 rows to their K, V and output rows. A shared layer is given its source's `current` K and V."""
        kernels, rows = self.network.kernels, len(x)
        x, turns = to_float32(x), self.network.turns(positions, self._sliding)
        normed = self._norm(x, "input_layernorm")
        queries = self._norm(self._query(normed).reshape(rows, -1, self._head_size), "self_attn.q_norm")
        keys, values = current or self._keys_and_values(normed, turns)
        attended = kernels.attend(kernels.rotate(queries, turns), cache, (keys, values), mask)  # with unscaled scores
        x = x + self._norm(self._out(attended), "post_attention_layernorm")

        gate_up = self._gate_up(self._norm(x, "pre_feedforward_layernorm"))
        x += self._norm(self._down(kernels.gated(gate_up, True)), "post_feedforward_layernorm")

        if per_layer is not None:
            gated = kernels.gated(np.hstack((self._input_gate(x), to_float32(per_layer))), True)
            x += self._norm(self._input_projection(gated), "post_per_layer_input_norm")
        return keys, values, (x * self._scalar).astype(BF16)

    def _keys_and_values(self, normed: Array, turns: Array) -> tuple[Array, Array]:
        rows = len(normed)
        both = self._key_value(normed).reshape(rows, 2, -1, self._head_size)
        keys = self.network.kernels.rotate(self._norm(both[:, 0], "self_attn.k_norm"), turns)
        values = self._norm(both[:, 1], "self_attn.v_norm")
        return keys.reshape(rows, -1).astype(BF16), values.reshape(rows, -1).astype(BF16)


class Gemma4Session(AttentionSession):
    """A shared layer's caches hold the current rows too, straight after the group's history."""

    def __init__(self, network: Network, index: int, groups: GroupTable, mrope: bool) -> None:
        self._layer = layer = Gemma4Layer(network, index)
        super().__init__(network, groups, layer.kv_width)
        self.signature = layer_signature(groups, network.shape.hidden, layer.kv_width, {}, mrope)
        for (rows, history), (inputs, _) in zip(groups, self.signature, strict=True):
            if layer.shared:
                inputs[:2] = [Tensor(cache.name, (1, history + rows, layer.kv_width), BF16) for cache in inputs[:2]]
            if layer.per_layer_width:
                inputs.append(Tensor("per_layer_input", (1, rows, layer.per_layer_width), BF16))

    def _run_layer(
        self, feed: dict[str, Array], x: Array, positions: Array, cache: tuple[Array, Array], mask: Array
    ) -> tuple[Array, Array, Array]:
        real = len(x)
        per_layer = feed["per_layer_input"][0, :real] if self._layer.per_layer_width else None
        if not self._layer.shared:
            return self._layer(x, positions, cache, mask, per_layer)
        chunk = feed["input"].shape[1]
        keys, values = (feed[name][0, -chunk:][:real] for name in ("K_cache", "V_cache"))
        _, _, output = self._layer(x, positions, cache, mask, per_layer, (keys, values))
        unusable = np.full_like(keys, np.nan)  # nothing is known of these outputs on a device
        return unusable, unusable, output
