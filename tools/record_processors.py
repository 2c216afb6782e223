"""Record what Hugging Face's InternVL and SmolVLM2 processors make of pictures.

It needs transformers, torch and num2words: python -m tools.record_processors
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.internvl.processing_internvl import InternVLProcessor
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import SmolVLMProcessor
from transformers.video_utils import VideoMetadata

from tests.support.scenes import scene

SIDE, TOKENS = 32, 4  # of the encoder that the tests use
SIZES = [(64, 64), (64, 48), (36, 64), (64, 20), (32, 64)]  # the processor scales these once, as we do


def samples(pixel_values):
    """Every eighth pixel of (tiles, 3, height, width)."""
    return np.round(np.asarray(pixel_values, float)[..., 3::8, 3::8], 3).tolist()


def internvl():
    # The whole processors need torchvision, so their methods run on just the attributes that they read.
    names = SimpleNamespace(
        start_image_token="<img>", end_image_token="</img>", image_token="<IMG_CONTEXT>", image_seq_length=TOKENS
    )
    images = GotOcr2ImageProcessorPil(
        size={"height": SIDE, "width": SIDE},
        crop_to_patches=False,
        image_mean=[0.485, 0.456, 0.406],  # from the checkpoints' preprocessor_config.json
        image_std=[0.229, 0.224, 0.225],
    )
    made = images(Image.fromarray(scene()))
    return {
        "image": InternVLProcessor.replace_image_token(names, made, 0),
        "pixels": samples(made["pixel_values"]),
        "video": InternVLProcessor.replace_video_token(names, {"pixel_values_videos": [np.zeros(3)]}, 0),
    }


def smolvlm2():
    names = SimpleNamespace(
        fake_image_token="<fake_token_around_image>",
        global_image_token="<global-img>",
        image_token="<image>",
        image_seq_len=TOKENS,
    )
    images = SmolVLMImageProcessorPil(
        size={"longest_edge": 2 * SIDE}, max_image_size={"longest_edge": SIDE}, do_rescale=False, do_normalize=False
    )
    recorded = []
    for size in SIZES:
        made = images([[Image.fromarray(scene(0, *size))]], return_row_col_info=True)
        text = SmolVLMProcessor.replace_image_token(names, made, 0)
        recorded.append({"size": size, "text": text, "pixels": samples(made["pixel_values"][0])})
    videos = []
    for frames, fps in [(3, 2.0), (21, 0.25)]:
        metadata = VideoMetadata(total_num_frames=frames, fps=fps, frames_indices=list(range(frames)))
        text = SmolVLMProcessor.replace_video_token(names, {"video_metadata": [metadata]}, 0)
        videos.append({"frames": frames, "fps": fps, "text": text})
    return {"images": recorded, "videos": videos}


if __name__ == "__main__":
    path = Path(__file__).parent.parent / "tests/data/processors.json"
    path.write_text(json.dumps({"internvl": internvl(), "smolvlm2": smolvlm2()}, separators=(",", ":")) + "\n")
