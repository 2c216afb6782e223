"""A model folder as the vendor publishes it."""

import json

from tests.support import tiny
from tests.support.emulator.models import EMBEDDINGS, compile_model

IDS = tiny.prompt(20)

VENDOR = {
    "system_prompt": "the system",
    "url_tokenizer_model": "qwen3_tokenizer.txt",
    "tokenizer_type": "Qwen3",
    "post_config_path": "post_config.json",
    "template_filename_axmodel": "qwen3_p16_l%d_together.axmodel",
    "axmodel_num": 3,
    "filename_post_axmodel": "qwen3_post.axmodel",
    "filename_tokens_embed": EMBEDDINGS,
    "devices": [0],
}

SAMPLER = {"temperature": 0.9, "repetition_penalty": 1.44, "penalty_window": 20, "top_p": 0.8, "top_k": 10}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding="utf-8")


def current_repository(source, root):
    compile_model(source, root, prefix="qwen3", tokenizer=False)
    compile_model(source, root / "short-context", "16:100:0", prefix="qwen3", tokenizer=False)
    tiny.write_vendor_tokenizer(root / "qwen3_tokenizer.txt", 1)
    write_json(root / "config.json", VENDOR)
    write_json(root / "post_config.json", SAMPLER)
    return root, {}
