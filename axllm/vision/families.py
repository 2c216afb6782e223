"""How each family takes pictures: their wording in a prompt, as it was trained on, and its encoder's input.

A family is a row of `FAMILIES`, a function for its wording, and an `InputForm` if its encoder orders pixels in a new
way. A row in `model/encoder_files.py` tells how to recognise it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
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
    """It stretches or pads pictures to the encoder's size, and never crops them."""

    width: int
    height: int
    resample: int
    padding: int | None = None  # the brightness around a whole picture that keeps its proportions

    def whole(self, *frames: Picture) -> Tile:
        content, fit = b"".join(frame.digest for frame in frames), self._stretch
        if self.padding is not None:
            content, fit = content + f"on {self.padding}".encode(), self._pad
        return Tile(content, lambda: np.stack([fit(frame) for frame in frames]))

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
        return cells, tile("all", lambda: self._stretch(open_picture(large()))[None])

    def _stretch(self, picture: Picture) -> Array:
        return picture.pixels(self.width, self.height, self.resample)

    def _pad(self, picture: Picture) -> Array:
        width, height = picture.size_within(self.width, self.height)
        left, top = (self.width - width) // 2, (self.height - height) // 2
        padded = np.full((self.height, self.width, 3), self.padding, np.uint8)
        padded[top : top + height, left : left + width] = picture.pixels(width, height, self.resample)
        return padded


Pieces = list[str | Tile]  # what replaces a template's mark: text, and a tile for each run of placeholders


@dataclass(frozen=True)
class Video:
    frames: Sequence[Picture]
    fps: float
    positions_per_second: float  # the model's `tokens_per_second`


Size = tuple[int, int]  # width and height
_MERGE = 2  # the families with mRoPE make one token of 2 x 2 patches


class InputForm(ABC):
    """The order in which an encoder takes a picture's pixels."""

    expected: str  # its tensor, for an error message

    @abstractmethod
    def measure(self, pixels: Tensor, tokens: int, stated_size: Size | None) -> tuple[Size, int] | None:
        """The picture's size and the side of a patch, or None if the tensor is not of this form."""

    @abstractmethod
    def arrange(self, frames: Array, patch: int) -> Array:
        """Put (1 or 2, height, width, 3) in the tensor's order."""


class _WholePicture(InputForm):
    expected = "uint8 (1, height, width, 3) or float (1, 3, height, width)"

    def measure(self, pixels: Tensor, tokens: int, stated_size: Size | None) -> tuple[Size, int] | None:
        match pixels.dtype == np.uint8, pixels.shape:
            case (True, (1, height, width, 3)) | (False, (1, 3, height, width)):
                return (width, height), 0
        return None

    def arrange(self, frames: Array, patch: int) -> Array:
        return frames if frames.dtype == np.uint8 else frames.transpose(0, 3, 1, 2)


class _QwenPatches(InputForm):
    """Token by token, each of its patches as (frame, y, x, colour). A still fills both frames."""

    expected = "uint8 (1, patches, pixels in a patch of two frames, 3), with four patches for each output row"

    def measure(self, pixels: Tensor, tokens: int, stated_size: Size | None) -> tuple[Size, int] | None:
        match pixels.shape:
            case (1, patches, pair_area, 3) if pixels.dtype == np.uint8 and patches == _MERGE**2 * tokens:
                patch = math.isqrt(pair_area // 2)
                if pair_area == 2 * patch**2:
                    return _size_of_grid(tokens, _MERGE * patch, stated_size), patch
        return None

    def arrange(self, frames: Array, patch: int) -> Array:
        both = np.broadcast_to(frames, (2, *frames.shape[1:]))
        split = both.reshape(2, -1, _MERGE, patch, frames.shape[2] // (_MERGE * patch), _MERGE, patch, 3)
        return split.transpose(1, 4, 2, 5, 0, 3, 6, 7)


class _PaddlePatches(InputForm):
    """Patch by patch in reading order, each as (colour, y, x)."""

    expected = "float (1, patches, 3, side, side), with four patches for each output row"
    _VENDORS_SIZE = (756, 588)  # of the file that is named 576x768

    def measure(self, pixels: Tensor, tokens: int, stated_size: Size | None) -> tuple[Size, int] | None:
        if pixels.dtype == np.uint8 or pixels.shape != (1, _MERGE**2 * tokens, 3, *pixels.shape[-1:] * 2):
            return None
        patch = pixels.shape[-1]
        return _size_of_grid(tokens, _MERGE * patch, stated_size, self._VENDORS_SIZE), patch

    def arrange(self, frames: Array, patch: int) -> Array:
        return _patches(frames, patch).transpose(0, 3, 1, 2)


class _MiniCpmStrip(InputForm):
    """One strip, a patch high, of all the patches in reading order."""

    expected = "float (1, 3, side of a patch, patches * side)"

    def measure(self, pixels: Tensor, tokens: int, stated_size: Size | None) -> tuple[Size, int] | None:
        match pixels.shape:
            case (1, 3, patch, length) if pixels.dtype != np.uint8 and 0 < patch < length and length % patch == 0:
                return _size_of_grid(length // patch, patch, stated_size), patch
        return None

    def arrange(self, frames: Array, patch: int) -> Array:
        return _patches(frames, patch).transpose(3, 1, 0, 2)


class _GemmaPatches(InputForm):
    """Patch by patch in reading order, each as (y, x, colour). 3 x 3 of them make a token."""

    expected = "float (1, patches, 768), with nine patches for each output row"
    _PATCH, _POOL = 16, 3

    def measure(self, pixels: Tensor, tokens: int, stated_size: Size | None) -> tuple[Size, int] | None:
        if pixels.dtype == np.uint8 or pixels.shape != (1, self._POOL**2 * tokens, 3 * self._PATCH**2):
            return None
        return _size_of_grid(tokens, self._POOL * self._PATCH, stated_size), self._PATCH

    def arrange(self, frames: Array, patch: int) -> Array:
        return _patches(frames, patch)


def _patches(frames: Array, patch: int) -> Array:
    """One frame as (patches in reading order, y, x, colour)."""
    _, height, width, _ = frames.shape
    split = frames.reshape(height // patch, patch, width // patch, patch, 3)
    return split.swapaxes(1, 2).reshape(-1, patch, patch, 3)


def _size_of_grid(cells: int, cell_side: int, *likely_sizes: Size | None) -> Size:
    """The first of the likely sizes that has so many cells, or else a square."""
    for width, height in filter(None, likely_sizes):
        if width * height == cells * cell_side**2 and width % cell_side == height % cell_side == 0:
            return width, height
    side = math.isqrt(cells)
    if side**2 != cells:
        raise ModelError(
            f"The image encoder takes {cells * cell_side**2} pixels, which is no square. "
            "Give its size as vision_width and vision_height in config.json."
        )
    return side * cell_side, side * cell_side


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
    between_parts: str = ""  # of a message, where the template takes only text
    label: str = ""  # goes before each image or video, with the count of earlier ones in place of {}
    resample: int = BICUBIC
    padding: int | None = None  # as in `Tiler`. With None, pictures are stretched.
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)  # for an encoder that takes floats
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    form: InputForm = field(default_factory=_WholePicture)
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


_PADDLE_START, _PADDLE_END = "<|IMAGE_START|>", "<|IMAGE_END|>"


def _paddle_image(picture: Picture, tiler: Tiler) -> Pieces:
    return [_PADDLE_START, tiler.whole(picture), _PADDLE_END]


def _minicpm_image(picture: Picture, tiler: Tiler) -> Pieces:
    return ["<image>", tiler.whole(picture), "</image>"]


def _fastvlm_image(picture: Picture, tiler: Tiler) -> Pieces:
    return [tiler.whole(picture)]


def _frame_by_frame(image: Callable[[Picture, Tiler], Pieces], between: str, video: Video, tiler: Tiler) -> Pieces:
    return [piece for frame in video.frames for piece in (between, *image(frame, tiler))][1:]


def _gemma_image(picture: Picture, tiler: Tiler) -> Pieces:
    return ["<|image>", tiler.whole(picture), "<image|>"]


def _gemma_video(video: Video, tiler: Tiler) -> Pieces:
    pieces: Pieces = []
    for index, frame in enumerate(video.frames):
        minutes, seconds = divmod(int(index / video.fps), 60)
        pieces += [" ", f"{minutes:02d}:{seconds:02d} ", *_gemma_image(frame, tiler)]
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
    form=_QwenPatches(),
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
    VisionFamily(
        "MiniCPM-V 4.6",
        image=_minicpm_image,
        video=partial(_frame_by_frame, _minicpm_image, ""),
        image_marks=("<|image_pad|>",),
        video_mark="<|video_pad|>",
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        wrappers=("<image>", "</image>", "<image_id>", "</image_id>", "<slice>", "</slice>"),
        between_parts="\n",
        label="<image_id>{}</image_id>",
        form=_MiniCpmStrip(),
    ),
    VisionFamily(
        "PaddleOCR-VL",
        image=_paddle_image,
        video=partial(_frame_by_frame, _paddle_image, ""),
        image_marks=(f"{_PADDLE_START}<|IMAGE_PLACEHOLDER|>{_PADDLE_END}",),
        video_mark=f"{_PADDLE_START}<|video_pad|>{_PADDLE_END}",
        image_token="<|IMAGE_PLACEHOLDER|>",
        video_token="<|IMAGE_PLACEHOLDER|>",
        wrappers=(_PADDLE_START, _PADDLE_END),
        form=_PaddlePatches(),
        mrope=True,
    ),
    VisionFamily(
        "Gemma 4",
        image=_gemma_image,
        video=_gemma_video,
        image_marks=("<|image|>",),
        video_mark="<|video|>",
        image_token="<|image|>",
        video_token="<|video|>",
        wrappers=("<|image>", "<image|>"),
        mean=(0.0, 0.0, 0.0),
        std=(1.0, 1.0, 1.0),
        form=_GemmaPatches(),
    ),
    VisionFamily(
        "FastVLM",
        image=_fastvlm_image,
        video=partial(_frame_by_frame, _fastvlm_image, "\n"),
        image_marks=("<image>",),
        video_mark="<video>",
        image_token="<image>",
        video_token="<image>",
        wrappers=(),
        after_mark="\n",
        padding=0,  # it was trained on pictures centred on black
        mean=(0.0, 0.0, 0.0),
        std=(1.0, 1.0, 1.0),
    ),
)


@dataclass(frozen=True)
class Geometry:
    """What an encoder's own tensors say: the size of its pictures, the form of its input, and the rows it gives."""

    family: VisionFamily
    input: Tensor
    width: int
    height: int
    tokens: int  # from one call
    patch: int  # the side of a patch, or 0 if the picture goes in whole

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of the tokens, for mRoPE."""
        return self.height // (_MERGE * self.patch), self.width // (_MERGE * self.patch)

    def encoder_input(self, frames: Array) -> Array:
        """From (1 or 2, height, width, 3) uint8. An encoder that takes bytes normalises them itself."""
        if self.input.dtype != np.uint8:
            mean, std = np.array(self.family.mean, np.float32), np.array(self.family.std, np.float32)
            frames = (frames.astype(np.float32) / 255 - mean) / std
        return np.ascontiguousarray(self.family.form.arrange(frames, self.patch)).reshape(self.input.shape)


def read_geometry(family: VisionFamily, tensors: Tensors, stated_size: Size | None) -> Geometry:
    """`stated_size` is the config's width and height. An input of patches needs it, since it shows just the area."""
    pixels, tokens = tensors.inputs[0], _count_tokens(tensors.outputs)
    if not (measures := family.form.measure(pixels, tokens, stated_size)):
        raise ModelError(
            f"The image encoder takes {_listed(tensors.inputs)}. For {family.name} it must take {family.form.expected}."
        )
    (width, height), patch = measures
    return Geometry(family, pixels, width, height, tokens, patch)


def _count_tokens(outputs: list[Tensor]) -> int:
    counts = {math.prod(output.shape[:-1]) for output in outputs}
    if len(counts) != 1:
        raise ModelError(f"The image encoder's outputs must all have as many rows, but they are {_listed(outputs)}.")
    return counts.pop()


def _listed(tensors: list[Tensor]) -> str:
    return ", ".join(f"{tensor.dtype} {tensor.shape}" for tensor in tensors) or "nothing"
