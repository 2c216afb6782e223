"""JPEG frames, as a camera sends them."""

import io

from PIL import Image

from tests.support.scenes import scene


def jpeg(pixels, quality=90):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    return file.getvalue()


FRAMES = [jpeg(scene(seed, 320, 180)) for seed in range(4)]
