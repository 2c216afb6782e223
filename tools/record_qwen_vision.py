"""Record what float32 transformers and its processors give for the tests' small Qwen vision models.

pip install torch torchvision transformers pillow && python -m tools.record_qwen_vision
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import tiny_qwen_vl as tiny

OUTPUT = Path(__file__).parent.parent / "tests/data/qwen_vision.json"
USUAL_SIDES = {"qwen3_vl": 384, "qwen3_5": 384, "qwen2_5_vl": 448}


def make_processor(folder, model_type):
    """With the published checkpoints' settings, but without resizing, since a compiled encoder has one size."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if model_type == "qwen2_5_vl":
        images = transformers.Qwen2VLImageProcessor(do_resize=False)
        videos = transformers.Qwen2VLVideoProcessor(do_resize=False)
        return transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template=tiny.TEMPLATE)
    settings = {"do_resize": False, "patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images, videos = transformers.Qwen2VLImageProcessor(**settings), transformers.Qwen3VLVideoProcessor(**settings)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=tiny.TEMPLATE)


def process(processor, messages, size):
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    media = {}
    for part in parts:
        if part["type"] == "image":
            media.setdefault("images", []).append(Image.fromarray(part["image"]).resize(size, Image.BICUBIC))
        elif part["type"] == "video":
            count = len(part["video"])
            metadata = {"fps": part["fps"], "total_num_frames": count, "frames_indices": list(range(count))}
            media |= {"videos": [np.stack(part["video"])], "video_metadata": [metadata], "do_sample_frames": False}
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], return_tensors="pt", **media)


def record_chat(model, processor, messages, size):
    """The prompt's ids, and the likeliest tokens at each step of the forced reply."""
    inputs = process(processor, messages, size)
    reply = processor.tokenizer.encode(tiny.REPLY)
    output = model.generate(
        **inputs,
        max_new_tokens=len(reply),
        prefix_allowed_tokens_fn=lambda batch, ids: reply[:1],
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    steps = [logits[0, : tiny.TOKENS].log_softmax(-1).topk(8) for logits in output.logits]
    return {
        "prompt": inputs["input_ids"][0].tolist(),
        "ids": [best.indices.tolist() for best in steps],
        "logprobs": [[round(x, 3) for x in best.values.tolist()] for best in steps],
    }


def record_encoder(model, processor, model_type):
    """The first columns of each output."""
    images, (width, height) = processor.image_processor, tiny.SIZES[model_type]
    pixels = (tiny.patches(model_type)[0] / 255 - images.image_mean) / images.image_std
    grid = torch.tensor([[1, height // images.patch_size, width // images.patch_size]])
    output = model.model.visual(torch.tensor(pixels).float().transpose(1, 2).flatten(1), grid)
    features = [output.pooler_output, *getattr(output, "deepstack_features", [])]
    return [rows[:, :4].double().round(decimals=5).tolist() for rows in features]


def record(folder, model_type):
    tiny.write_checkpoint(folder, model_type)
    model, found = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    processor, size = make_processor(folder, model_type), tiny.SIZES[model_type]
    chats = {name: record_chat(model, processor, chat, size) for name, chat in tiny.chats(model_type).items()}
    chats["the usual size"] = record_chat(model, processor, tiny.usual_size_chat(), (USUAL_SIDES[model_type],) * 2)
    return {"encoder": record_encoder(model, processor, model_type), "chats": chats}


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as folder:
        recorded = {model_type: record(Path(folder, model_type), model_type) for model_type in tiny.VISION}
    recorded["made_with"] = f"transformers {transformers.__version__}"
    OUTPUT.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
