"""The tensors of the vendor's Qwen3.5 builds. The states' shapes are not published, so ours are arbitrary."""

import numpy as np

from tests.support.emulator.tables import BF16, UINT32, Group, Tensor, attention_layer

STATE_TYPES = {"bf16": BF16, "fp16": np.dtype(np.float16), "f32": np.dtype(np.float32)}


def compile_layer(config, layer, table, flags):
    """These flags of `compile_model` apply:

    state              a key of STATE_TYPES; bf16 by default
    linear_groups      how many prefill groups a linear layer has; by default one per history
    mrope              False: attention layers take one row of positions, not three
    linear_mrope       True: linear layers take three rows too
    ignores_state      whether the first prefill group starts from zeros; by default only if there are several
    pad_rows_count     True: pad rows move the state as real rows do
    """
    if (layer + 1) % config["full_attention_interval"] == 0:
        mrope = flags.get("mrope", True)
        signature, _ = attention_layer(config, layer, table, {"mrope": mrope})
        return signature, {"mrope": mrope}
    chunks = [rows for rows, _ in table if rows > 1][: flags.get("linear_groups")]
    state, sizes = flags.get("state", "bf16"), [1, *chunks]
    signature = [linear_group(config, rows, STATE_TYPES[state], flags.get("linear_mrope")) for rows in sizes]
    return signature, {
        "program": "linear layer",
        "groups": [(rows, table[0][1]) for rows in sizes],
        "ignores_state": flags.get("ignores_state", len(chunks) > 1),
        "pad_rows_count": flags.get("pad_rows_count", False),
    }


def linear_group(config, rows, state_type, mrope=False):
    key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
    value_heads = config["linear_num_value_heads"]
    channels = 2 * config["linear_num_key_heads"] * key_size + value_heads * value_size
    conv_state = (1, config["linear_conv_kernel_dim"] - 1, channels)
    recurrent_state = (1, value_heads, key_size, value_size)
    inputs = [
        Tensor("K_cache", conv_state, state_type),
        Tensor("V_cache", recurrent_state, state_type),
        Tensor("indices", (3 if mrope and rows > 1 else 1, rows), UINT32),
        Tensor("input", (1, rows, config["hidden_size"]), BF16),
        Tensor("mask", (1, rows), BF16),
    ]
    outputs = [
        Tensor("K_cache_out", conv_state, state_type),
        Tensor("V_cache_out", recurrent_state, state_type),
        Tensor("output", (1, rows, config["hidden_size"]), BF16),
    ]
    return Group(inputs, outputs)
