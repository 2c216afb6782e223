"""What the vendor's compiler makes of Gemma 4: its tensors, and the files that lie beside the layers."""

import json

import numpy as np

from tests.support.emulator.tables import BF16, Tensor, layer_group

PER_LAYER_FILES = {  # by the key in the vendor's config
    "filename_tokens_embed_per_layer": ("embed_tokens_per_layer.weight", np.float16),
    "filename_per_layer_model_projection": ("per_layer_model_projection.weight", np.float32),
    "filename_per_layer_projection_norm": ("per_layer_projection_norm.weight", np.float32),
}


def gemma4_layer(config, layer, table, flags):
    """The flag `shared_fault` spoils the shared layers.

    With 'decode', 'prefill' or 'both', those groups misread their K and V, and no route helps.
    With 'overwrites', a layer uses the current rows in its buffers as scratch space, so it cannot share them.
    """
    hidden, width = config["hidden_size"], config["hidden_size_per_layer_input"]
    full = config["layer_types"][layer] == "full_attention"
    kv_width = config["num_key_value_heads"] * config["global_head_dim" if full else "head_dim"]
    shared = layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    signature = []
    for rows, history in table:
        per_layer = [Tensor("per_layer_input", (1, rows, width), BF16)] if width else []
        group = layer_group(rows, history, hidden, kv_width, extra_inputs=per_layer)
        if shared:  # the caches hold the current rows too
            group.inputs[:2] = [Tensor(name, (1, history + rows, kv_width), BF16) for name in ("K_cache", "V_cache")]
        signature.append(group)
    fault = shared and flags.get("shared_fault")
    return signature, {"program": "faulty shared layer", "shared_fault": fault} if fault else {}


def write_per_layer_files(folder, tensors):
    for name, dtype in PER_LAYER_FILES.values():
        if f"model.{name}" in tensors:
            np.save(folder / f"{name}.npy", tensors[f"model.{name}"].read().astype(dtype))


def write_vendor_config(folder, config, **settings):
    """Replaces a compiled folder's Hugging Face config with the vendor's, which names no soft cap."""
    known = ("hidden_size_per_layer_input", "rms_norm_eps", "num_kv_shared_layers", "layer_types", "sliding_window")
    vendor = {"tokenizer_type": "Gemma4", "axmodel_num": config["num_hidden_layers"]}
    vendor |= {key: config[key] for key in known}
    vendor |= {key: f"{name}.npy" for key, (name, _) in PER_LAYER_FILES.items()}
    (folder / "config.json").write_text(json.dumps(vendor | settings))
