"""A small Gemma 4 that sees and a small Qwen3-VL-Embedding, with what tools/record_picture_models.py shows them."""

import json

import numpy as np
from tokenizers import processors

from tests.support import tiny, tiny_qwen_vl
from tests.support.tiny_qwen_vl import picture

GEMMA_TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "video_token": "<|video|>",
}
GEMMA_TEMPLATE = tiny_qwen_vl.TEMPLATE.replace("<|vision_start|>", "").replace("_pad|><|vision_end|>", "|>")
GEMMA_SIZE, GEMMA_ROWS = (144, 96), 6
GEMMA_FRAMES = [picture(seed, *GEMMA_SIZE) for seed in (1, 2)]


def write_gemma_tokenizer(folder):
    made = tiny.tokenizer()
    made.add_special_tokens(list(GEMMA_TOKENS.values()))
    tiny.write_tokenizer(folder, GEMMA_TEMPLATE, made)
    return made


def gemma_chats():
    first, second = ({"type": "image", "image": frame} for frame in GEMMA_FRAMES)

    def user(*parts):
        return [{"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}]

    return {
        "across a chunk edge": user("Look: ", first, "?"),
        "another picture": user("Look: ", second, "?"),
        "two pictures": user(second, " or ", first),
        "a video": user({"type": "video", "video": GEMMA_FRAMES, "fps": 0.015}, "?"),
        "past the prefill limit": user("1234567890" * 15, first),
    }


def gemma_patches(frame):
    """Cut by hand. The recording checks it against transformers' processor."""
    height, width, _ = frame.shape
    squares = [frame[y : y + 16, x : x + 16].ravel() for y in range(0, height, 16) for x in range(0, width, 16)]
    return np.array([squares], np.float32) / 255


def write_picture_embedder(folder):
    """As the published one, it has a head, and its tokenizer ends every text with <|endoftext|>."""
    folder = tiny_qwen_vl.write_checkpoint(folder, "qwen3_vl")
    made, end = tiny_qwen_vl.tokenizer(), "<|endoftext|>"
    made.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, made.token_to_id(end))])
    tiny.write_tokenizer(folder, tiny_qwen_vl.TEMPLATE, made)
    (folder / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Transformer"}]))
    return folder


PHOTOS = [picture(seed, *tiny_qwen_vl.SIZES["qwen3_vl"]) for seed in (1, 2)]
INPUTS = [
    {"text": "\nred green"},
    {"image": [PHOTOS[0]]},
    {"image": [PHOTOS[1]]},
    {"image": [PHOTOS[0]], "text": "is it red?"},
    {"image": PHOTOS},
]
INSTRUCTION = "Find the photo"
