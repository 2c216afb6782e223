"""The tensors of the vendor's compiled files, written down here so that no test takes them from the product."""

from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

BF16, UINT32, INT32 = np.dtype(bfloat16), np.dtype(np.uint32), np.dtype(np.int32)
SHOWN, HIDDEN = 0x0000, 0xC780  # a mask's two values in bf16: 0 and -65536


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


class Group(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]


def parse_groups(text):
    """(rows, history) of each group in `chunk:decode histories:prefill histories`."""
    chunk, decode, prefill = [*text.split(":"), ""][:3]
    groups = [(1, int(history)) for history in decode.split(",")]
    return groups + [(int(chunk), int(history)) for history in prefill.split(",") if history]


def layer_group(rows, history, hidden, kv_width, mrope=False, extra_inputs=()):
    # Without history the caches are unused placeholders, as wide as the hidden state.
    cache = (1, history, kv_width) if history else (1, 1, hidden)
    inputs = [
        Tensor("K_cache", cache, BF16),
        Tensor("V_cache", cache, BF16),
        Tensor("indices", (3 if mrope and rows > 1 else 1, rows), UINT32),
        Tensor("input", (1, rows, hidden), BF16),
        Tensor("mask", (1, rows, history + rows), BF16),
        *extra_inputs,
    ]
    outputs = [
        Tensor("K_cache_out", (1, rows, kv_width), BF16),
        Tensor("V_cache_out", (1, rows, kv_width), BF16),
        Tensor("output", (1, rows, hidden), BF16),
    ]
    return Group(inputs, outputs)


def lora_inputs(rank, hidden, query_width, kv_width, intermediate):
    widths = {  # of each projection's input and output
        "q": (hidden, query_width),
        "k": (hidden, kv_width),
        "v": (hidden, kv_width),
        "o": (query_width, hidden),
        "gate": (hidden, intermediate),
        "up": (hidden, intermediate),
        "down": (intermediate, hidden),
    }
    tensors = []
    for name, (into, out) in widths.items():
        tensors.append(Tensor(f"lora_{name}_proj_a", (rank, into), BF16))
        tensors.append(Tensor(f"lora_{name}_proj_b", (out, rank), BF16))
    return tensors


def attention_widths(config):
    """Of the queries, and of the keys or values."""
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    return heads * head_size, config.get("num_key_value_heads", heads) * head_size


def attention_layer(config, layer, table, flags):
    """A layer's signature, and what it changes in the usual recipe for compute.py."""
    hidden, rank = config["hidden_size"], flags.get("rank", 0)
    query_width, kv_width = attention_widths(config)
    lora = lora_inputs(rank, hidden, query_width, kv_width, config["intermediate_size"]) if rank else []
    return [layer_group(rows, history, hidden, kv_width, flags.get("mrope"), lora) for rows, history in table], {}


def post_group(hidden, vocab, top_k=None, norm_output=None):
    output = Tensor("indices", (1, 1, top_k), INT32) if top_k else Tensor("output", (1, 1, vocab), BF16)
    outputs = {output.name: output}
    if norm_output:  # named `output`, it takes the place of the logits
        outputs[norm_output] = Tensor(norm_output, (1, 1, hidden), BF16)
    return Group([Tensor("input", (1, 1, hidden), BF16)], list(outputs.values()))
