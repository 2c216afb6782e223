"""Record what float32 transformers and its processors give for small MiniCPM-V 4.6, PaddleOCR-VL and FastVLM models.

pip install torch torchvision timm transformers pillow && python -m tools.record_vlms
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from safetensors.torch import load_file

from tests.support import tiny_vlms as tiny

OUTPUT = Path(__file__).parent.parent / "tests/data/vlms.npz"
SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": tiny.PATCH,
}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def make_tokenizer(name, **names):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.tokenizer(name), extra_special_tokens=names)


def minicpm(name, text_config):
    pairs = ("image", "slice", "image_id")
    names = {f"{key}_start_token": f"<{key}>" for key in pairs} | {f"{key}_end_token": f"</{key}>" for key in pairs}
    tokenizer = make_tokenizer(name, image_token="<|image_pad|>", video_token="<|video_pad|>", **names)
    settings = HALVES | {"patch_size": tiny.PATCH, "slice_mode": False, "scale_resolution": 39}  # keeps 48 x 32
    images = transformers.MiniCPMV4_6ImageProcessorPil(**settings)
    videos = transformers.MiniCPMV4_6VideoProcessor(**settings, do_sample_frames=False)
    config = transformers.MiniCPMV4_6Config(
        text_config=text_config,
        vision_config=SIGLIP,
        insert_layer_id=1,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
    )
    return config, transformers.MiniCPMV4_6Processor(images, videos, tokenizer)


def paddleocr(name, text_config):
    tokenizer = make_tokenizer(name, image_token="<|IMAGE_PLACEHOLDER|>")
    images = transformers.PaddleOCRVLImageProcessorPil(**HALVES, patch_size=tiny.PATCH, do_resize=False)
    config = transformers.PaddleOCRVLConfig(
        text_config=text_config,
        vision_config=SIGLIP,
        tie_word_embeddings=False,
        image_token_id=tokenizer.image_token_id,
        vision_start_token_id=tokenizer.convert_tokens_to_ids("<|IMAGE_START|>"),
    )
    return config, transformers.PaddleOCRVLProcessor(images, tokenizer)


def fastvlm(name, text_config):
    tokenizer = make_tokenizer(name, image_token="<image>")
    images = transformers.CLIPImageProcessorPil(do_resize=False, do_center_crop=False, do_normalize=False)
    sizes = {"inference_mode": True, "layers": [1] * 5, "embed_dims": [8, 16, 32, 64, 128]}
    vision = {"model_type": "timm_wrapper", "architecture": "fastvit_mci3", "hidden_size": 256, "model_args": sizes}
    config = transformers.FastVlmConfig(
        text_config=text_config,
        vision_config=vision | {"do_pooling": True, "global_pool": "avg"},
        image_token_index=tokenizer.image_token_id,
    )
    return config, transformers.LlavaProcessor(images, tokenizer, patch_size=64, vision_feature_select_strategy="full")


MAKERS = {"MiniCPMV46VL": minicpm, "PaddleOCRVL": paddleocr, "FastVLM": fastvlm}


def make_model(config, folder):
    """The tests' language half, and an encoder whose weights are large enough for a picture to matter."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).float().eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(0, 1.3 * weight[0].numel() ** -0.5)
    weights = load_file(folder / "model.safetensors")
    model.lm_head.load_state_dict({"weight": weights.pop("lm_head.weight")})
    model.model.language_model.load_state_dict({key.removeprefix("model."): x for key, x in weights.items()})
    return model


def process(name, processor, messages):
    """Each picture is stretched or padded first, since a compiled encoder has one size."""

    def fitted(picture):
        if name == "FastVLM":  # its config's image_aspect_ratio is "pad"
            return ImageOps.pad(Image.fromarray(picture), tiny.VLMS[name].size, Image.BICUBIC, color="black")
        return Image.fromarray(picture).resize(tiny.VLMS[name].size, Image.BICUBIC)

    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    media = {}
    for part in parts:
        if part["type"] == "image":
            media.setdefault("images", []).append(fitted(part["image"]))
        elif part["type"] == "video":
            media["videos"] = [np.stack([fitted(frame) for frame in part["video"]])]
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=tiny.VLMS[name].template, add_generation_prompt=True, tokenize=False
    )
    return processor(text=[text], return_tensors="pt", padding=False, **media)


def record_chat(model, tokenizer, inputs):
    """The prompt's ids, and the likeliest tokens at each step of the forced reply."""
    reply = tokenizer.encode(tiny.REPLY)
    output = model.generate(
        **inputs,
        max_new_tokens=len(reply),
        prefix_allowed_tokens_fn=lambda batch, ids: reply[:1],
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(output.logits)[:, : len(tokenizer)].log_softmax(-1).topk(8)
    return {"prompt": inputs["input_ids"][0], "ids": best.indices, "logprobs": best.values}


def record_encoder(name, model, processor, picture):
    """Its input as the vendor compiles it, and its rows."""
    inputs = process(name, processor, [{"role": "user", "content": [{"type": "image", "image": picture}]}])
    given = {key: inputs[key] for key in ("pixel_values", "target_sizes", "image_grid_thw") if key in inputs}
    rows = torch.cat(list(model.model.get_image_features(**given).pooler_output))
    pixels = inputs["pixel_values"].numpy()
    if name == "FastVLM":  # the division by 255 is compiled in
        pixels = (255 * pixels).round().astype(np.uint8).transpose(0, 2, 3, 1)
    return pixels[None] if name == "PaddleOCRVL" else pixels, rows.reshape(-1, model.lm_head.in_features).numpy()


def record(name, folder):
    tiny.write_language_half(folder, name)
    config, processor = MAKERS[name](name, json.loads((folder / "config.json").read_text()))
    model = make_model(config, folder)
    pixels, rows = zip(*(record_encoder(name, model, processor, picture) for picture in tiny.PICTURES), strict=True)
    recorded = {f"{name}/pixels": np.stack(pixels), f"{name}/rows": np.stack(rows)}
    for title, messages in tiny.chats(name).items():
        found = record_chat(model, processor.tokenizer, process(name, processor, messages))
        recorded |= {f"{name}/{title}/{key}": values.numpy() for key, values in found.items()}
    return recorded


@torch.no_grad()
def main():
    recorded = {"made_with": f"transformers {transformers.__version__}"}
    with tempfile.TemporaryDirectory() as folder:
        for name in tiny.VLMS:
            recorded |= record(name, Path(folder, name))
    np.savez_compressed(OUTPUT, **recorded)


if __name__ == "__main__":
    main()
