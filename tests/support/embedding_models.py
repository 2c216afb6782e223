"""A small random Qwen3 laid out as Qwen3-Embedding is published, and builds of it."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers.processors import TemplateProcessing

from tests.support import tiny
from tests.support.emulator.models import SMALL, compile_model

END = "<|endoftext|>"
INSTRUCTION = "Find the timetable"
SENTENCE = "The old ferry crosses the river at nine, and waits there for two hours. "
# With the small model: within a chunk, over several groups, and past the prefill limit.
TEXTS = ["Hello", "good morning", "A cat is sitting on the mat.", "7", "渡船九点开。", SENTENCE, SENTENCE * 4, "red"]


def write_embedding_checkpoint(folder, seed=0):
    """Its weights have no `model.` prefix and no head, and its tokenizer appends the end token."""
    folder = tiny.write_checkpoint(folder, "qwen3", seed, tie_word_embeddings=False)
    weights = folder / "model.safetensors"
    tensors = {name.removeprefix("model."): x for name, x in load_file(weights).items() if name != "lm_head.weight"}
    tensors["norm.weight"] = tiny.rounded(np.random.RandomState(seed).uniform(0.2, 3, len(tensors["norm.weight"])))
    save_file(tensors, weights)
    made = tiny.tokenizer()
    made.post_processor = TemplateProcessing(single=f"$A {END}", special_tokens=[(END, made.token_to_id(END))])
    return tiny.write_tokenizer(folder, made=made)


def embedding_build(checkpoint, folder, groups=SMALL, norm_output="output_norm"):
    """As the vendor's: a text tokenizer that appends nothing. Without `norm_output` it has no post model."""
    folder = compile_model(checkpoint, folder, groups, prefix="qwen3", tokenizer=False, norm_output=norm_output)
    if not norm_output:
        (folder / "qwen3_post.axmodel").unlink()
    tiny.write_vendor_tokenizer(folder / "tokenizer.txt", 3)
    config = {"is_embedding": True, "tokenizer_type": "Qwen3", "url_tokenizer_model": "tokenizer.txt"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
