"""How each family takes pictures: their wording in a prompt, as it was trained on, and its encoder's input.

A family is a row of `FAMILIES` and a function for each of images and videos. A row in `model/encoder_files.py`
tells how to recognise it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.pictures import BICUBIC, LANCZOS, Picture, open_picture
from axllm.base.tensors import Array
from axllm.model.axmodel import Tensor, Tensors


@dataclass(frozen=True)
class Tile:
    """What one call of the encoder reads."""

    content: bytes  # equal only for tiles with the same pixels
    frames: Callable[[], Array]  # (1 or 2, height, width, 3) uint8
    time: int = 0  # its mRoPE time, counted from the start of its video


@dataclass(frozen=True)
class Tiler:
    """It stretches pictures, without padding or cropping."""

    width: int
    height: int
    resample: int

    def whole(self, *frames: Picture) -> Tile:
        return Tile(b"".join(frame.digest for frame in frames), lambda: np.stack([self._fit(x) for x in frames]))

    def split(self, picture: Picture, rows: int, columns: int) -> tuple[list[list[Tile]], Tile]:
        """A grid of tiles, and the whole picture as one more. They share one decoding."""
        width, height = self.width, self.height
        large = cache(lambda: picture.pixels(columns * width, rows * height, self.resample))

        def cell(row: int, column: int) -> Array:
            return large()[None, row * height : (row + 1) * height, column * width : (column + 1) * width]

        def tile(place: str, frames: Callable[[], Array]) -> Tile:
            return Tile(picture.digest + f"{place} of {rows}x{columns}".encode(), frames)

        cells = [
            [tile(f"{row},{column}", partial(cell, row, column)) for column in range(columns)] for row in range(rows)
        ]
        return cells, tile("all", lambda: self._fit(open_picture(large()))[None])

    def _fit(self, picture: Picture) -> Array:
        return picture.pixels(self.width, self.height, self.resample)


Pieces = list[str | Tile]  # what replaces a template's mark: text, and a tile for each run of placeholders


@dataclass(frozen=True)
class Video:
    frames: Sequence[Picture]
    fps: float
    positions_per_second: float  # the model's `tokens_per_second`


@dataclass(frozen=True)
class VisionFamily:
    name: str  # as `VisionFiles.family` has it
    image: Callable[[Picture, Tiler], Pieces]
    video: Callable[[Video, Tiler], Pieces]
    image_marks: tuple[str, ...]  # what templates write for an image; the built-in ones write the first
    video_mark: str
    image_token: str  # the placeholders, whose rows the encoder makes
    video_token: str
    wrappers: tuple[str, ...]  # the other tokens that only a picture may bring into a prompt
    after_mark: str = ""
    resample: int = BICUBIC
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)  # for an encoder that takes floats
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    takes_patches: bool = False  # Qwen's order of patches, two frames at a time
    mrope: bool = False

    @property
    def reserved(self) -> tuple[str, ...]:
        """What must stay plain text when a user types it."""
        return (*self.image_marks, self.video_mark, self.image_token, self.video_token, *self.wrappers)


_QWEN_START, _QWEN_END = "<|vision_start|>", "<|vision_end|>"


def _qwen_image(picture: Picture, tiler: Tiler) -> Pieces:
    return [_QWEN_START, tiler.whole(picture), _QWEN_END]


def _pairs(count: int) -> list[tuple[int, int]]:
    """Consecutive frames, with an odd last one repeated."""
    return [(first, min(first + 1, count - 1)) for first in range(0, count, 2)]


def _qwen3_video(video: Video, tiler: Tiler) -> Pieces:
    pieces: Pieces = []
    for first, second in _pairs(len(video.frames)):
        seconds = (first / video.fps + second / video.fps) / 2
        tile = tiler.whole(video.frames[first], video.frames[second])
        pieces += [f"<{seconds:.1f} seconds>{_QWEN_START}", tile, _QWEN_END]
    return pieces


def _qwen2_5_video(video: Video, tiler: Tiler) -> Pieces:
    """The time is in the positions, not in the text."""
    tiles = []
    for first, second in _pairs(len(video.frames)):
        tile = tiler.whole(video.frames[first], video.frames[second])
        tiles.append(replace(tile, time=int(first * video.positions_per_second / video.fps)))
    return [_QWEN_START, *tiles, _QWEN_END]


def _internvl_image(picture: Picture, tiler: Tiler) -> Pieces:
    return ["<img>", tiler.whole(picture), "</img>"]


def _internvl_video(video: Video, tiler: Tiler) -> Pieces:
    pieces: Pieces = []
    for number, frame in enumerate(video.frames, 1):
        pieces += ["\n", f"Frame{number}: ", *_internvl_image(frame, tiler)]
    return pieces[1:]


_SMOL_AROUND, _SMOL_GLOBAL = "<fake_token_around_image>", "<global-img>"


def _smol_cell(row: int, column: int) -> str:
    return f"<row_{row}_col_{column}>"


def _smol_whole(tile: Tile) -> Pieces:
    return [_SMOL_AROUND + _SMOL_GLOBAL, tile, _SMOL_AROUND]


def _smolvlm_image(picture: Picture, tiler: Tiler) -> Pieces:
    return _smol_whole(tiler.whole(picture))


def _smolvlm2_image(picture: Picture, tiler: Tiler) -> Pieces:
    """Two tiles along the longer side, as many as it takes along the other, and then the whole picture."""
    width, height = picture.size
    scaled_short_side = int(2 * tiler.width / (max(width, height) / min(width, height)))
    across = 2 if scaled_short_side > tiler.width else 1
    rows, columns = (across, 2) if width >= height else (2, across)
    cells, whole = tiler.split(picture, rows, columns)
    pieces: Pieces = []
    for row, tiles in enumerate(cells, 1):
        for column, tile in enumerate(tiles, 1):
            pieces += [_SMOL_AROUND + _smol_cell(row, column), tile]
        pieces.append("\n")
    return [*pieces, "\n", *_smol_whole(whole)]


def _smolvlm_video(video: Video, tiler: Tiler) -> Pieces:
    count = len(video.frames)
    duration = timedelta(seconds=int((count - 1) / video.fps))
    pieces: Pieces = [
        f"You are provided the following series of {_in_words(count)} frames from a {duration} [H:MM:SS] video.\n"
    ]
    for index, frame in enumerate(video.frames):
        minutes, seconds = divmod(int(index / video.fps), 60)
        pieces += [f"\nFrame from {minutes:02d}:{seconds:02d}:", *_smolvlm_image(frame, tiler)]
    return [*pieces, "\n\n"]


_UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


def _in_words(number: int) -> str:
    if number < 20:
        return _UNITS[number]
    if number < 100:
        tens, units = divmod(number, 10)
        return _TENS[tens - 2] + (f"-{_UNITS[units]}" if units else "")
    hundreds, rest = divmod(number, 100)
    return f"{_in_words(hundreds)} hundred" + (f" and {_in_words(rest)}" if rest else "")


_SMOLVLM = VisionFamily(
    "SmolVLM",
    image=_smolvlm_image,
    video=_smolvlm_video,
    image_marks=("<image>",),
    video_mark="<video>",
    image_token="<image>",
    video_token="<image>",
    wrappers=(_SMOL_AROUND, _SMOL_GLOBAL, *(_smol_cell(row, column) for row in range(1, 7) for column in range(1, 7))),
    resample=LANCZOS,
)
_QWEN3_VL = VisionFamily(
    "Qwen3-VL",
    image=_qwen_image,
    video=_qwen3_video,
    image_marks=(f"{_QWEN_START}<|image_pad|>{_QWEN_END}",),
    video_mark=f"{_QWEN_START}<|video_pad|>{_QWEN_END}",
    image_token="<|image_pad|>",
    video_token="<|video_pad|>",
    wrappers=(_QWEN_START, _QWEN_END),
    takes_patches=True,
    mrope=True,
)
FAMILIES = (
    _SMOLVLM,
    replace(_SMOLVLM, name="SmolVLM2", image=_smolvlm2_image),
    _QWEN3_VL,
    replace(_QWEN3_VL, name="Qwen3.5"),
    replace(_QWEN3_VL, name="Qwen2.5-VL", video=_qwen2_5_video),
    VisionFamily(
        "InternVL3",
        image=_internvl_image,
        video=_internvl_video,
        image_marks=("<IMG_CONTEXT>", "<image>"),
        video_mark="<video>",
        image_token="<IMG_CONTEXT>",
        video_token="<IMG_CONTEXT>",
        wrappers=("<img>", "</img>"),
        after_mark="\n",
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    ),
)


_MERGE = 2  # Qwen makes one token of 2 x 2 patches


@dataclass(frozen=True)
class Geometry:
    """What an encoder's own tensors say: the size of its pictures, the form of its input, and the rows it gives."""

    family: VisionFamily
    input: Tensor
    width: int
    height: int
    tokens: int  # from one call
    patch: int = 0  # the side of Qwen's patches

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of Qwen's tokens."""
        return self.height // (_MERGE * self.patch), self.width // (_MERGE * self.patch)

    def encoder_input(self, frames: Array) -> Array:
        """From (1 or 2, height, width, 3) uint8."""
        if self.patch:
            return self._patches(frames)
        if self.input.shape[1] != 3:
            return np.ascontiguousarray(frames)
        mean, std = np.array(self.family.mean, np.float32), np.array(self.family.std, np.float32)
        normalised = (frames.astype(np.float32) / 255 - mean) / std
        return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2))

    def _patches(self, frames: Array) -> Array:
        """Token by token, each of its patches as (frame, y, x, colour). A still fills both frames."""
        (rows, columns), patch = self.grid, self.patch
        both = np.broadcast_to(frames, (2, self.height, self.width, 3))
        split = both.reshape(2, rows, _MERGE, patch, columns, _MERGE, patch, 3)
        return split.transpose(1, 4, 2, 5, 0, 3, 6, 7).reshape(self.input.shape)


def read_geometry(family: VisionFamily, tensors: Tensors, stated_size: tuple[int, int] | None) -> Geometry:
    """`stated_size` is the config's width and height. Only Qwen needs it, whose input shows just the area."""
    if len(tensors.inputs[0].shape) != 4 or tensors.inputs[0].shape[0] != 1:
        raise _unknown_input(family, tensors)
    pixels = tensors.inputs[0]
    tokens = _count_tokens(tensors.outputs)
    is_bytes = pixels.dtype == np.uint8
    if family.takes_patches:
        _, patches, pair_area, colours = pixels.shape
        patch = math.isqrt(pair_area // 2)
        if not is_bytes or (patches, pair_area, colours) != (_MERGE**2 * tokens, 2 * patch**2, 3):
            raise _unknown_input(family, tensors)
        return Geometry(family, pixels, *_size_of_grid(tokens, _MERGE * patch, stated_size), tokens, patch)
    if pixels.shape[1] == 3 and not is_bytes:
        height, width = pixels.shape[2:]
    elif pixels.shape[3] == 3 and is_bytes:
        height, width = pixels.shape[1:3]
    else:
        raise _unknown_input(family, tensors)
    return Geometry(family, pixels, width, height, tokens)


def _count_tokens(outputs: list[Tensor]) -> int:
    counts = {math.prod(output.shape[:-1]) for output in outputs}
    if len(counts) != 1:
        raise ModelError(f"The image encoder's outputs must all have as many rows, but they are {_listed(outputs)}.")
    return counts.pop()


def _size_of_grid(tokens: int, token_side: int, stated_size: tuple[int, int] | None) -> tuple[int, int]:
    width, height = stated_size or (0, 0)
    if width * height == tokens * token_side**2 and width % token_side == height % token_side == 0:
        return width, height
    side = math.isqrt(tokens)
    if side**2 != tokens:
        raise ModelError(
            f"The image encoder takes {tokens * token_side**2} pixels, which is no square. "
            "Give its size as vision_width and vision_height in config.json."
        )
    return side * token_side, side * token_side


def _unknown_input(family: VisionFamily, tensors: Tensors) -> ModelError:
    expected = "uint8 (1, height, width, 3) or float (1, 3, height, width)"
    if family.takes_patches:
        expected = "uint8 (1, patches, pixels in a patch of two frames, 3), with four patches for each output row"
    return ModelError(f"The image encoder takes {_listed(tensors.inputs)}. For {family.name} it must take {expected}.")


def _listed(tensors: list[Tensor]) -> str:
    return ", ".join(f"{tensor.dtype} {tensor.shape}" for tensor in tensors) or "nothing"
