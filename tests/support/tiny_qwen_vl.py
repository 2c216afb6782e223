"""Small random Qwen2.5-VL, Qwen3-VL and Qwen3.5 checkpoints with their encoders, and the chats to show them.

Their pictures are not square, and RoPE's base is low, so that every row of positions counts.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import tiny

TOKEN_NAMES = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TOKENS = tiny.TOKENS + len(TOKEN_NAMES)
TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}",
)
_VISION = {
    "depth": 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": tiny.BASE["hidden_size"],
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_QWEN3_VISION = _VISION | {"patch_size": 16, "num_position_embeddings": 25, "hidden_act": "gelu_pytorch_tanh"}
VISION = {  # by model_type
    "qwen3_vl": _QWEN3_VISION | {"deepstack_visual_indexes": [0, 1, 2]},
    "qwen3_5": _QWEN3_VISION | {"deepstack_visual_indexes": []},
    "qwen2_5_vl": _VISION
    | {"patch_size": 14, "window_size": 56, "fullatt_block_indexes": [1, 3], "tokens_per_second": 2},
}
SIZES = {"qwen3_vl": (128, 96), "qwen3_5": (128, 96), "qwen2_5_vl": (140, 84)}  # the last has partial windows
# Every reply is forced to this, so that a near tie cannot lead it away from the recorded one.
REPLY = "77777"


def tokenizer():
    made = tiny.tokenizer()
    made.add_special_tokens(list(TOKEN_NAMES.values()))
    return made


def write_checkpoint(folder, model_type, sized=True):
    """Laid out as the published ones are. Unless it is `sized`, the encoder has the simulator's usual size."""
    folder = Path(folder)
    config, tensors = _text_half(folder, model_type)
    prefix = "visual" if model_type == "qwen2_5_vl" else "model.visual"
    tensors |= {f"{prefix}.{name}": tiny.rounded(x) for name, x in _encoder(model_type).items()}
    save_file(tensors, str(folder / "model.safetensors"))

    made = tokenizer()
    tiny.write_tokenizer(folder, TEMPLATE, made)
    config |= {key: made.token_to_id(token) for key, token in TOKEN_NAMES.items()}
    config |= {"model_type": model_type, "vision_config": VISION[model_type]}
    if sized:
        config["vision_width"], config["vision_height"] = SIZES[model_type]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _text_half(folder, model_type):
    if model_type == "qwen3_5":
        tiny.write_hybrid(folder)
    elif model_type == "qwen3_vl":
        rope = {"rope_type": "default", "mrope_section": [6, 3, 3], "mrope_interleaved": True}
        sizes = {"num_hidden_layers": 4, "tie_word_embeddings": False}  # a layer follows the last deepstack feature
        tiny.write_checkpoint(folder, "qwen3", model_type="qwen3_vl_text", rope_theta=20.0, rope_scaling=rope, **sizes)
    else:
        rope = {"type": "mrope", "mrope_section": [2, 3, 3]}
        tiny.write_checkpoint(folder, "qwen2", rope_theta=20.0, rope_scaling=rope)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if model_type == "qwen2_5_vl":
        return config, tensors
    return {"text_config": config}, {name.replace("model.", "model.language_model."): x for name, x in tensors.items()}


def _encoder(model_type):
    config, random, older = VISION[model_type], np.random.RandomState(7), model_type == "qwen2_5_vl"
    hidden, mlp, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    tensors = {"patch_embed.proj.weight": random.normal(0, (6 * patch**2) ** -0.5, (hidden, 3, 2, patch, patch))}

    def linear(name, outputs, inputs, scale=1.0):
        tensors[f"{name}.weight"] = random.normal(0, scale / inputs**0.5, (outputs, inputs))
        tensors[f"{name}.bias"] = random.normal(0, 0.1, outputs)

    def norm(name, size):
        tensors[f"{name}.weight"] = random.normal(1, 0.1, size)
        if not older:
            tensors[f"{name}.bias"] = random.normal(0, 0.1, size)

    def merger(name, parts, norm_size):
        norm(f"{name}.{parts[0]}", norm_size)
        linear(f"{name}.{parts[1]}", 4 * hidden, 4 * hidden)
        linear(f"{name}.{parts[2]}", config["out_hidden_size"], 4 * hidden)

    for layer in range(config["depth"]):
        name = f"blocks.{layer}"
        norm(f"{name}.norm1", hidden)
        norm(f"{name}.norm2", hidden)
        linear(f"{name}.attn.qkv", 3 * hidden, hidden, 1.5)
        linear(f"{name}.attn.proj", hidden, hidden, 0.4)
        for part in ("gate_proj", "up_proj") if older else ("linear_fc1",):
            linear(f"{name}.mlp.{part}", mlp, hidden)
        linear(f"{name}.mlp.{'down_proj' if older else 'linear_fc2'}", hidden, mlp, 0.5)
    if older:
        merger("merger", ("ln_q", "mlp.0", "mlp.2"), hidden)
        return tensors
    tensors["patch_embed.proj.bias"] = random.normal(0, 0.1, hidden)
    tensors["pos_embed.weight"] = random.normal(0, 0.5, (config["num_position_embeddings"], hidden))
    merger("merger", ("norm", "linear_fc1", "linear_fc2"), hidden)
    for number in range(len(config["deepstack_visual_indexes"])):
        merger(f"deepstack_merger_list.{number}", ("norm", "linear_fc1", "linear_fc2"), 4 * hidden)
    return tensors


def picture(seed, width, height):
    return np.random.RandomState(seed).randint(0, 256, (height, width, 3)).astype(np.uint8)


def patches(model_type):
    """An input for the encoder, as a compiled one takes it."""
    (width, height), patch = SIZES[model_type], VISION[model_type]["patch_size"]
    return picture(0, 2 * patch**2, width * height // patch**2)[None]


def chats(model_type):
    """Messages, by name."""
    width, height = SIZES[model_type]
    frames = [picture(seed, width, height) for seed in range(1, 6)]
    first, second = ({"type": "image", "image": frame} for frame in frames[:2])
    larger = {"type": "image", "image": picture(6, 150, 170)}
    video = {"type": "video", "video": frames, "fps": 0.8}  # an odd count, and times that are no whole numbers

    def user(*parts):
        content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
        return {"role": "user", "content": content}

    opening = [user("Look: ", first, "red?")]
    answered = [*opening, {"role": "assistant", "content": REPLY}]
    return {
        "text": [{"role": "user", "content": "good morning"}],
        "one picture": opening,
        "another picture": [user("Look: ", second, "red?")],
        "two pictures": [user("Is ", first, " as blue as ", second, "?")],
        "two pictures in a row": [user("Look: ", second, first)],
        "a picture in a short last chunk": [user("My window, at six: ", second)],  # where other requests find room
        "a picture of another size": [user("Look: ", larger, "red?")],
        "a video": [user("Look: ", video, "green?")],
        "a picture after a video": [user("Look: ", video, second)],
        "a follow-up": [*answered, {"role": "user", "content": "and blue?"}],
        "a picture in a later turn": [*answered, user(second, "and?")],
    }


def usual_size_chat():
    """For a checkpoint that is not `sized`."""
    return [{"role": "user", "content": [{"type": "image", "image": picture(8, 640, 360)}]}]
