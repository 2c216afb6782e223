"""From a 12-megapixel JPEG's bytes to an encoder's pixels, beside Hugging Face's image processors.

pip install torch transformers && python -m tools.bench_pictures [PHOTO]

Each processor is set to make one tile of about our size, and neither side normalises: a compiled encoder does that.
"""

import io
import sys
from functools import partial
from pathlib import Path
from statistics import median
from time import process_time

import numpy as np
from PIL import Image, ImageOps
from transformers import Idefics3ImageProcessorPil, Qwen2VLImageProcessorPil

from axllm.base.pictures import BICUBIC, LANCZOS, open_picture

ROUNDS = 9
RAW = {"do_rescale": False, "do_normalize": False}
SMOL = Idefics3ImageProcessorPil(
    do_image_splitting=False, size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}, **RAW
)
QWEN = Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 32 * 32, "longest_edge": 384 * 384}, **RAW)
CASES = {"SmolVLM": (SMOL, 512, LANCZOS), "Qwen3-VL": (QWEN, 384, BICUBIC)}


def made_up_photo():
    """Detail at every scale, and a sensor's noise, so that the file is as large as a phone's."""
    random, size = np.random.default_rng(0), (4032, 3024)
    pixels = 128 + 4 * random.standard_normal((size[1], size[0], 1), np.float32)
    for side, strength in ((8, 0.5), (64, 0.2), (512, 0.1)):
        layer = Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)).resize(size, BICUBIC)
        pixels = pixels + strength * (np.asarray(layer, np.float32) - 128)
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()


def theirs(data, processor):
    image = Image.open(io.BytesIO(data))
    ImageOps.exif_transpose(image, in_place=True)
    return processor(images=[image], return_tensors="np")["pixel_values"]


def ours(data, side, resample):
    return open_picture(data).pixels(side, side, resample)


def median_times(*functions):
    """Processor time in ms. The functions take turns, so that a busy machine slows them alike."""
    times = [[] for _ in functions]
    for _ in range(ROUNDS):
        for function, taken in zip(functions, times, strict=True):
            start = process_time()
            function()
            taken.append(1000 * (process_time() - start))
    return [median(taken) for taken in times]


def main():
    data = Path(sys.argv[1]).read_bytes() if sys.argv[1:] else made_up_photo()
    width, height = open_picture(data).size
    print(f"{width} x {height}, {len(data) / 1e6:.1f} MB, median of {ROUNDS} rounds")
    for name, (processor, side, resample) in CASES.items():
        our_time, their_time = median_times(partial(ours, data, side, resample), partial(theirs, data, processor))
        print(f"{name}: {our_time:.0f} ms, Hugging Face {their_time:.0f} ms, ratio {our_time / their_time:.2f}")

    their_pixels = theirs(data, SMOL)[0, 0].transpose(1, 2, 0).astype(float)
    difference = np.abs(ours(data, 512, LANCZOS) - their_pixels)
    print(f"SmolVLM's pixels differ by {difference.mean():.2f} of 255 on average, and {difference.max():.0f} at most")


if __name__ == "__main__":
    main()
