"""Pictures that keep their proportions."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from axllm.base.pictures import BICUBIC, open_picture
from axllm.vision.families import Tiler
from tests.support.scenes import scene

PADS, STRETCHES = Tiler(64, 64, BICUBIC, padding=0), Tiler(64, 64, BICUBIC)


@pytest.mark.parametrize("size", [(320, 180), (100, 400), (32, 16), (90, 90)])
def test_a_picture_is_centred_as_pillow_does_it_and_the_same_after_a_chat_is_saved(size):
    pixels = scene(0, *size)
    picture, expected = open_picture(pixels), ImageOps.pad(Image.fromarray(pixels), (64, 64), BICUBIC, color="black")
    assert np.array_equal(PADS.whole(picture).frames()[0], expected)
    assert np.array_equal(PADS.whole(open_picture(picture.shrunk().data_url())).frames()[0], expected)


def test_a_line_of_pixels_does_not_vanish():
    assert PADS.whole(open_picture(np.full((1, 500), 255, np.uint8))).frames().max() == 255


def test_the_rows_of_a_stretched_picture_are_not_taken_for_those_of_a_padded_one():
    picture = open_picture(scene())
    assert PADS.whole(picture).content != STRETCHES.whole(picture).content
