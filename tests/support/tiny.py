"""Small random checkpoints, made the same way for the tests and for recording their references."""

import base64
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from axllm.base.tensors import BF16
from axllm.model.families import BYTE_CHARS

WORDS = "the user assistant system red green blue good morning Hello Hel old ferry river and name arguments".split()  # noqa: SIM905
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TOKENS, VOCAB = 335, 448  # the model has more than the tokenizer, as in real builds
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NO_THINK_TEMPLATE = TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n\n</think>\n\n{% endif")

BASE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCAB,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "llama": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "qwen2": {"sliding_window": 8, "use_sliding_window": False},
    "qwen3": {"head_dim": 24, "tie_word_embeddings": True},
    "gemma3_text": {
        "sliding_window": 12,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 20,
        "rope_local_base_freq": 500.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "tie_word_embeddings": True,
    },
}
HYBRID = {  # Qwen3.5. Layers 2 and 5 have attention.
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 6,
    "full_attention_interval": 3,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [6, 1, 1],
        "mrope_interleaved": True,
    },
}


def tokenizer():
    """Byte-level BPE with a few merges and Qwen's rules."""
    tokens, merges = list(BYTE_CHARS), []
    for word in [*WORDS, *("Ġ" + word for word in WORDS[:7]), "ĊĊ"]:
        while len(parts := _split(word, merges)) > 1:
            merges.append((parts[0], parts[1]))
            tokens.append(parts[0] + parts[1])
    made = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    made.normalizer = normalizers.NFC()
    made.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(SPECIAL)
    made.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    return made


def _split(word, merges):
    parts = list(word)
    for left, right in merges:
        for at in range(len(parts) - 1):
            if parts[at : at + 2] == [left, right]:
                parts[at : at + 2] = [left + right]
    return parts


def write_tokenizer(folder, template=TEMPLATE, made=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (made or tokenizer()).save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": template,
    } | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def rounded(weights):
    """Through float32, since versions of ml_dtypes round float64 to bf16 differently."""
    return weights.astype(np.float32).astype(BF16)


def projections(config):
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    heads, kv = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    return {
        "self_attn.q_proj": (heads, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, heads),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }


def write_checkpoint(folder, family="qwen2", seed=0, shards=1, **overrides):
    folder, config = Path(folder), BASE | {"model_type": family} | FAMILIES[family] | overrides
    random = np.random.RandomState(seed)  # the legacy generator, whose stream never changes
    gemma, hidden = family == "gemma3_text", config["hidden_size"]

    def matrix(shape, scale=1.0):
        return random.normal(0, scale / shape[-1] ** 0.5, shape)

    def norm(size):
        return random.normal(0 if gemma else 1, 0.1, size)

    tensors = {
        "model.embed_tokens.weight": matrix((config["vocab_size"], hidden), 2),
        "model.norm.weight": norm(hidden),
    }
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = matrix((config["vocab_size"], hidden), 2)
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}"
        for key, shape in projections(config).items():
            tensors[f"{name}.{key}.weight"] = matrix(shape, 1.3 if key[-6] in "qk" else 1)
            if family == "qwen2" and key[-6] in "qkv":
                tensors[f"{name}.{key}.bias"] = random.normal(0, 0.2, shape[0])
        for key in ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * gemma:
            tensors[f"{name}.{key}_layernorm.weight"] = norm(hidden)
        for key in "qk" * (gemma or family == "qwen3"):
            tensors[f"{name}.self_attn.{key}_norm.weight"] = norm(config["head_dim"])
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    names = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {key: names[i % shards] for i, key in enumerate(tensors)}
    for file in names:
        save_file({key: rounded(x) for key, x in tensors.items() if places[key] == file}, str(folder / file))
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def write_hybrid(folder, seed=0, nested=False, **overrides):
    """A Qwen3.5 checkpoint. `nested` lays it out as the published ones are, which have vision too."""
    folder, config, random = Path(folder), BASE | HYBRID | overrides, np.random.RandomState(seed)
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    value_width = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + value_width

    def matrix(*shape, scale=1.0):
        return random.normal(0, scale / shape[-1] ** 0.5, shape)

    def attention():
        shapes = {key: shape for key, shape in projections(config).items() if key.startswith("self_attn")}
        shapes["self_attn.q_proj"] = (2 * shapes["self_attn.q_proj"][0], hidden)  # with the gates
        norms = {f"self_attn.{side}_norm.weight": random.normal(0.2, 0.1, config["head_dim"]) for side in "qk"}
        return norms | {f"{key}.weight": matrix(*shape, scale=1.5) for key, shape in shapes.items()}

    def delta_net():
        widths = {"qkv": channels, "z": value_width, "b": heads, "a": heads}
        return {f"linear_attn.in_proj_{key}.weight": matrix(width, hidden) for key, width in widths.items()} | {
            "linear_attn.conv1d.weight": matrix(channels, 1, config["linear_conv_kernel_dim"]),
            "linear_attn.A_log": np.log(np.geomspace(0.005, 0.3, heads)),  # slow decay, so that a lost state shows
            "linear_attn.dt_bias": random.normal(0, 0.5, heads),
            "linear_attn.norm.weight": random.normal(1, 0.1, config["linear_value_head_dim"]),
            "linear_attn.out_proj.weight": matrix(hidden, value_width, scale=0.7),
        }

    root = "model.language_model" if nested else "model"
    tensors = {
        f"{root}.embed_tokens.weight": random.normal(0, 1, (config["vocab_size"], hidden)),
        f"{root}.norm.weight": random.normal(0, 0.1, hidden),
        "lm_head.weight": matrix(config["vocab_size"], hidden, scale=2),
    }
    for layer in range(config["num_hidden_layers"]):
        parts = delta_net() if (layer + 1) % config["full_attention_interval"] else attention()
        parts |= {f"{key}.weight": matrix(*shape) for key, shape in projections(config).items() if "mlp" in key}
        parts |= {f"{key}_layernorm.weight": random.normal(0, 0.1, hidden) for key in ("input", "post_attention")}
        tensors |= {f"{root}.layers.{layer}.{key}": x for key, x in parts.items()}
    if nested:
        tensors["model.visual.pos_embed.weight"] = matrix(4, 8)
        config = {"model_type": "qwen3_5", "text_config": config}
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: rounded(x) for key, x in tensors.items()}, str(folder / "model.safetensors"))
    return folder


def image_positions():
    """Time, height and width of 16 tokens: two of text, an image of 3 by 4, and two more of text."""
    image = [(2, 2 + row, 2 + column) for row in range(3) for column in range(4)]
    return np.array([(0, 0, 0), (1, 1, 1), *image, (6, 6, 6), (7, 7, 7)]).T.copy()


def write_adapter(folder, seed, rank=4, targets=("q", "k", "v", "o", "gate", "up", "down")):
    """A PEFT LoRA adapter for the default checkpoint."""
    folder, random, tensors = Path(folder), np.random.RandomState(seed), {}
    folder.mkdir(parents=True, exist_ok=True)
    for layer in range(BASE["num_hidden_layers"]):
        for key, (outputs, inputs) in projections(BASE).items():
            if key.split(".")[1].removesuffix("_proj") in targets:
                name = f"base_model.model.model.layers.{layer}.{key}"
                tensors[f"{name}.lora_A.weight"] = random.normal(0, inputs**-0.5, (rank, inputs)).astype(np.float32)
                tensors[f"{name}.lora_B.weight"] = random.normal(0, 0.1, (outputs, rank)).astype(np.float32)
    save_file(tensors, str(folder / "adapter_model.safetensors"))
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": [f"{x}_proj" for x in targets]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def prompt(count, seed=0):
    """Random ids of ordinary tokens."""
    return np.random.RandomState(seed).randint(0, 300, count).tolist()


def write_vendor_tokenizer(path, kind, made=None, stop="<|im_end|>"):
    """A tokenizer in the vendor's text format."""
    made = made or tokenizer()
    tokens, added = sorted(made.get_vocab(), key=made.get_vocab().get), sorted(made.get_added_tokens_decoder())
    ids = " ".join(map(str, [*added, made.token_to_id(stop)]))
    lines = [f"430 {kind}", f"{len(added)} 1 0", ids + " "]
    if kind == 1:
        byte_of = {char: byte for byte, char in enumerate(BYTE_CHARS)}
        pieces = [x.encode() if n in added else bytes(map(byte_of.get, x)) for n, x in enumerate(tokens)]
        lines += [str(len(tokens)), *(base64.b64encode(piece).decode() for piece in pieces)]
    else:
        merges = [x if isinstance(x, str) else " ".join(x) for x in json.loads(made.to_str())["model"]["merges"]]
        tokens[40] = "b64:" + base64.b64encode(tokens[40].encode()).decode()
        lines += [f"{len(tokens)} {len(merges) + 1}", *tokens, "#version: 0.2", *merges]
    path.write_bytes(("\n".join(lines) + "\n").encode())
    return path
