"""A small random Gemma 4: sliding, full and shared layers, two KV widths and per-layer inputs."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from axllm.base.tensors import BF16
from tests.support import tiny

SLIDING, FULL = "sliding_attention", "full_attention"
CONFIG = {
    "model_type": "gemma4_text",
    "hidden_size": 48,  # its root is no power of two, so scaling by it rounds
    "intermediate_size": 64,
    "num_hidden_layers": 7,
    "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 3,  # they read layers 2 and 3, not the first of their types
    "use_double_wide_mlp": True,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 12,
    "hidden_size_per_layer_input": 8,
    "vocab_size": tiny.VOCAB,
    "vocab_size_per_layer_input": tiny.VOCAB,
    "final_logit_softcapping": 4.0,  # low, so that it bends ordinary logits
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 500.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 10000.0},
    },
    "tie_word_embeddings": True,
}


def write_checkpoint(folder, nested=False, **overrides):
    """A `nested` one keeps its text model one level down, as the published checkpoints do."""
    folder, config = Path(folder), CONFIG | overrides
    random = np.random.RandomState(4)
    hidden, layers, width = config["hidden_size"], config["num_hidden_layers"], config["hidden_size_per_layer_input"]

    def matrix(outputs, inputs, scale=1.0):
        return random.normal(0, scale / inputs**0.5, (outputs, inputs))

    def norm(size, mean=1.0):
        return random.normal(mean, 0.2 * mean, size)

    weights = {
        "embed_tokens": matrix(tiny.VOCAB, hidden, 2),
        "embed_tokens_per_layer": matrix(tiny.VOCAB * layers, width).reshape(tiny.VOCAB, -1),
        "per_layer_model_projection": matrix(layers * width, hidden),
        "per_layer_projection_norm": norm(width),
        "norm": norm(hidden),
    }
    scalars = {}
    for layer, layer_type in enumerate(config["layer_types"]):
        shared = layer >= layers - config["num_kv_shared_layers"]
        head = config["global_head_dim" if layer_type == FULL else "head_dim"]
        queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
        mlp = config["intermediate_size"] * (2 if shared and config["use_double_wide_mlp"] else 1)
        own = {
            "self_attn.q_proj": matrix(queries, hidden),
            "self_attn.q_norm": norm(head, 1.3 / head**0.5),  # Gemma 4 does not scale its scores
            "self_attn.o_proj": matrix(hidden, queries),
            "mlp.gate_proj": matrix(mlp, hidden),
            "mlp.up_proj": matrix(mlp, hidden),
            "mlp.down_proj": matrix(hidden, mlp),
            "per_layer_input_gate": matrix(width, hidden),
            "per_layer_projection": matrix(hidden, width),
            "post_per_layer_input_norm": norm(hidden, 0.4),
            "input_layernorm": norm(hidden),
            "post_attention_layernorm": norm(hidden, 0.7),
            "pre_feedforward_layernorm": norm(hidden),
            "post_feedforward_layernorm": norm(hidden, 0.5),
        }
        if not shared:
            own |= {f"self_attn.{side}_proj": matrix(keys, hidden) for side in "kv"}
            own["self_attn.k_norm"] = norm(head)
        weights |= {f"layers.{layer}.{name}": weight for name, weight in own.items()}
        scalars[f"layers.{layer}.layer_scalar"] = random.uniform(0.7, 1, 1)
    tensors = {f"{name}.weight": weight for name, weight in weights.items()} | scalars
    prefix = "model.language_model." if nested else "model."
    tiny.write_tokenizer(folder)
    save_file({prefix + name: x.astype(BF16) for name, x in tensors.items()}, str(folder / "model.safetensors"))
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gemma4", "text_config": config} if nested else config)
    )
    return folder
