"""SmolVLM's test models, pictures and chats, made the same way for the tests and for recording their references."""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from safetensors.numpy import load_file, save_file

from axllm.base.tensors import BF16
from tests.support import tiny

HUB_IDS = {"SmolVLM": "HuggingFaceTB/SmolVLM-256M-Instruct", "SmolVLM2": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"}
SIDES = {"SmolVLM": 512, "SmolVLM2": 1024}  # a picture of this size is not resized
VISION = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
PREAMBLE = "The old ferry crosses the river every morning, and it comes back at night. " * 5


def download(family, weights=True):
    patterns = ["*.json", "*.txt"] + ["model.safetensors"] * weights
    return Path(snapshot_download(HUB_IDS[family], allow_patterns=patterns))


def house(side):
    """Nothing in it is symmetric, so a flip, a transposition or a swap of colours changes it."""
    picture = Image.new("RGB", (512, 512), (135, 200, 240))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 390, 511, 511), (50, 160, 60))
    draw.rectangle((90, 240, 310, 420), (205, 40, 35))
    draw.rectangle((180, 320, 230, 420), (90, 55, 25))
    draw.rectangle((110, 270, 160, 315), (255, 255, 255))
    for step in range(110):  # rectangles are drawn alike by every version of Pillow
        draw.rectangle((200 - step * 5 // 4, 130 + step, 200 + step * 5 // 4, 130 + step), (70, 70, 80))
    return _with_disc(picture, 420, 80, 50, (255, 220, 0), side)


def ball(side):
    return _with_disc(Image.new("RGB", (512, 512), "white"), 230, 280, 150, (20, 60, 220), side)


def _with_disc(picture, x, y, radius, colour, side):
    pixels, (rows, columns) = np.array(picture), np.ogrid[:512, :512]
    pixels[(columns - x) ** 2 + (rows - y) ** 2 <= radius**2] = colour
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST)


def turn(role, *parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": role, "content": content}


def chats(family):
    first, second = house(SIDES[family]), ball(SIDES[family])
    question = turn("user", first, "What colour is the house?")
    answered = [question, turn("assistant", "The house is red.")]
    return {
        "one picture": [question],
        "a follow-up": [*answered, turn("user", "Where is the sun?")],
        "a picture in a later turn": [*answered, turn("user", second, "Describe this image.")],
        "two pictures": [turn("user", "First:", second, "Second:", first, "Describe the first image.")],
        "across a chunk edge": [turn("user", PREAMBLE, second, "Describe this image.")],
        "text alone": [turn("system", "Answer in full."), turn("user", "What is the capital of France?")],
    }


def write_checkpoint(folder, family):
    """Small random weights, with the real model's tokenizer, processor and picture size."""
    folder, real = Path(folder), download(family, weights=False)
    config = json.loads((real / "config.json").read_text())
    tiny.write_checkpoint(folder, "llama", vocab_size=config["vocab_size"], rope_scaling=None)
    config["text_config"] = json.loads((folder / "config.json").read_text()) | {"pad_token_id": 2}
    config["vision_config"] |= VISION
    tensors = {
        name.replace("model.", "model.text_model."): weight
        for name, weight in load_file(folder / "model.safetensors").items()
    }
    tensors |= {f"model.{name}": weight.astype(BF16) for name, weight in _encoder_weights(config).items()}
    save_file(tensors, str(folder / "model.safetensors"))
    for file in [*real.glob("*.json"), *real.glob("*.txt")]:
        shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _encoder_weights(config):
    random, weights = np.random.RandomState(2), {}
    vision, shuffle = config["vision_config"], config["scale_factor"]
    hidden, mlp, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]

    def linear(name, *shape):
        weights[f"vision_model.{name}.weight"] = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        weights[f"vision_model.{name}.bias"] = random.normal(0, 0.2, shape[0])

    def norm(name):
        weights[f"vision_model.{name}.weight"] = random.normal(1, 0.2, hidden)
        weights[f"vision_model.{name}.bias"] = random.normal(0, 0.2, hidden)

    linear("embeddings.patch_embedding", hidden, 3, patch, patch)
    patches = (vision["image_size"] // patch) ** 2
    weights["vision_model.embeddings.position_embedding.weight"] = random.normal(0, 0.5, (patches, hidden))
    for layer in range(vision["num_hidden_layers"]):
        name = f"encoder.layers.{layer}"
        for side in ("q", "k", "v", "out"):
            linear(f"{name}.self_attn.{side}_proj", hidden, hidden)
        linear(f"{name}.mlp.fc1", mlp, hidden)
        linear(f"{name}.mlp.fc2", hidden, mlp)
        norm(f"{name}.layer_norm1")
        norm(f"{name}.layer_norm2")
    norm("post_layernorm")
    shape = config["text_config"]["hidden_size"], hidden * shuffle**2
    weights["connector.modality_projection.proj.weight"] = random.normal(0, 0.3 / shape[1] ** 0.5, shape)
    return weights
