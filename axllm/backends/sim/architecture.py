"""A checkpoint's config, as the numbers that the arithmetic needs."""

import math

import numpy as np

from axllm.errors import ModelError
from axllm.model.checkpoint import norm_offset
from axllm.model.config import Config
from axllm.tensors import Array

_HEAD_SIZES = {"gemma3_text": 256, "qwen3": 128, "qwen3_vl_text": 128, "qwen3_5_text": 256}  # where a config has none


def rope_settings(config: Config) -> Config:
    """Newer versions of transformers use the first name."""
    return config.section("rope_parameters") or config.section("rope_scaling")


class Architecture:
    gated_attention = False  # if so, the query projection gives each head a gate for its output too
    mrope_axes: Array | None = None  # for each RoPE frequency, which of three rows of positions it follows

    def __init__(self, config: Config) -> None:
        family = config.value("model_type", "unknown")
        if "quantization_config" in config:
            raise ModelError("The simulator cannot run a quantised checkpoint. Use the unquantised one.")
        self._config = config
        self.gemma = family == "gemma3_text"
        self.norm_offset = norm_offset(config)
        self.hidden = config.size("hidden_size")
        self.heads = config.size("num_attention_heads", 8 if self.gemma else None)
        self.kv_heads = config.size("num_key_value_heads", 4 if self.gemma else self.heads)
        self.head_size = config.size("head_dim", _HEAD_SIZES.get(family, self.hidden // self.heads))
        self.kv_width = self.kv_heads * self.head_size
        self.eps = config.value("rms_norm_eps", 1e-6)
        self.score_scale = (config.value("query_pre_attn_scalar", 256.0) if self.gemma else self.head_size) ** -0.5
        activation = config.get("hidden_activation" if self.gemma else "hidden_act", str)
        if activation not in (None, "gelu_pytorch_tanh" if self.gemma else "silu"):
            raise ModelError(f"The simulator does not have the activation '{activation}'.")
        if "final_logit_softcapping" in config or self.heads % self.kv_heads or self.head_size % 2:
            raise ModelError(f"The simulator cannot run {config.path}: it has soft-capping or uneven heads.")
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
        """RoPE's angle per position, (head size / 2,)."""
        config = self._config
        rope = rope_settings(config)
        base = config.value("rope_theta", 1e6 if self.gemma else 1e4)
        if "full_attention" in rope:
            rope = rope.section("sliding_attention" if sliding else "full_attention")
        elif self.gemma and sliding:
            rope, base = Config(), config.value("rope_local_base_freq", 1e4)
        base = rope.value("rope_theta", base)
        if min(base, rope.value("factor", 1.0)) <= 0:
            raise ModelError(f"RoPE's base and factor in {config.path} must be positive.")
        angles = base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        rope_type = rope.value("rope_type", rope.value("type", "default"))
        if rope_type == "linear":
            angles /= rope.need("factor", float)
        elif rope_type == "llama3":
            low, high = rope.need("low_freq_factor", float), rope.need("high_freq_factor", float)
            turns = rope.size("original_max_position_embeddings") * angles / (2 * math.pi)
            kept = np.clip((turns - low) / (high - low), 0, 1)
            angles *= kept + (1 - kept) / rope.need("factor", float)
        elif (
            rope_type not in ("default", "mrope")
            or rope.value("partial_rotary_factor", config.value("partial_rotary_factor", 1.0)) != 1
        ):
            raise ModelError(f"The simulator does not have this RoPE ('{rope_type}', or a partial one).")
        return angles.astype(np.float32)
