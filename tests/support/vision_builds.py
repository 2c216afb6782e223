"""Small builds of each vision family for the emulated driver. Their encoder gives noise that depends on every pixel."""

import json

import numpy as np
from tokenizers import AddedToken

from tests.support import tiny
from tests.support.emulator.encoders import write_encoder
from tests.support.emulator.models import compile_model
from tests.support.emulator.tables import Group, Tensor

GROUPS = "64:511:0,64,128,192"
SIDE, TOKENS = 32, 4
_QWEN = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_SMOL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_CELLS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_INTERN = ["<img>", "</img>", "<IMG_CONTEXT>"]
BYTES, FLOATS = ((1, SIDE, SIDE, 3), "uint8"), ((1, 3, SIDE, SIDE), "float32")
PATCHES = ((1, 4 * TOKENS, 2 * 8 * 8, 3), "uint8")
FAMILIES = {  # by tokenizer_type: the vlm_type, the added tokens and the encoder's input
    "SmolVLM": ("SmolVLM", _SMOL, BYTES),
    "SmolVLM2": ("SmolVLM2", _SMOL + _CELLS, BYTES),
    "Qwen3VL": ("Qwen3VL", _QWEN, PATCHES),
    "InternVL3": ("InternVL3", _INTERN, FLOATS),
    "InternVL3_5": ("InternVL3", _INTERN[::-1], BYTES),
}


def vision_build(checkpoint, folder, family, *, template=None, groups=GROUPS, mrope=None, pixels=None, **config):
    """Without a `template`, the built-in one is used."""
    vlm_type, added, usual_pixels = FAMILIES[family]
    compile_model(checkpoint, folder, groups, tokenizer=False, mrope=family == "Qwen3VL" if mrope is None else mrope)
    made = tiny.tokenizer()
    made.add_tokens([AddedToken(token, normalized=False) for token in added])  # not special: the harder case
    tiny.write_tokenizer(folder, template, made)
    replace_encoder(folder, pixels or usual_pixels)
    vendor = {"tokenizer_type": family, "vlm_type": vlm_type, "filename_image_encoder_axmodel": "encoder.axmodel"}
    (folder / "config.json").write_text(json.dumps(vendor | config))
    return folder


def replace_encoder(folder, pixels, hidden=tiny.BASE["hidden_size"], **options):
    shape, dtype = pixels
    rows = Tensor("rows", (1, TOKENS, hidden), np.dtype("float32"))
    write_encoder(folder / "encoder.axmodel", Group([Tensor("pixels", shape, np.dtype(dtype))], [rows]), **options)
