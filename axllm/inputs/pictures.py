"""A picture that a caller gave: checked at once, known by its content, and decoded only when its pixels are needed."""

import base64
import hashlib
import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from axllm.errors import InputError
from axllm.inputs.formats import (
    MAX_DECODED_MEGAPIXELS,
    check_size,
    is_sideways,
    media_type,
    open_file,
    pillow,
    reporting_damage,
    upright_rgb,
)
from axllm.inputs.sources import read_source
from axllm.memory import return_free_memory
from axllm.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BICUBIC = 1, 3  # Pillow's numbers, which preprocessor_config.json uses too

_DRAFT_MARGIN = 2  # a JPEG is decoded at no less than this many times the wanted size, so the filter still decides
_LARGEST_ENCODER = 1024  # pixels a side

# One large and one small picture are decoded at a time. That bounds the memory, however many threads ask,
# and a camera's frame never waits for a photo.
_LARGE = 4_000_000  # pixels
_DECODING_LARGE, _DECODING_SMALL = threading.Lock(), threading.Lock()


@dataclass(frozen=True)
class Picture:
    """Made by `open_picture`. It owns its content, so the caller may reuse a buffer or overwrite a file."""

    digest: bytes = field(repr=False)
    size: tuple[int, int]  # width and height, once upright
    name: str = field(compare=False)  # for error messages
    _content: bytes | Array = field(compare=False, repr=False)  # a file, or upright RGB pixels
    _resized: dict[tuple[int, int, int], Array] = field(compare=False, repr=False, default_factory=dict)

    def pixels(self, width: int, height: int, resample: int = BICUBIC) -> Array:
        """Stretched to this size: read-only RGB, (height, width, 3) uint8. A damaged file raises InputError."""
        key = (width, height, int(resample))
        if key not in self._resized:
            is_large = self.size[0] * self.size[1] > _LARGE
            with _DECODING_LARGE if is_large else _DECODING_SMALL, _naming(self.name), reporting_damage():
                self._resized[key] = np.asarray(self._decode(width, height).resize((width, height), int(resample)))
                if is_large:  # else each thread's heap would keep what its last picture took
                    return_free_memory()
        return self._resized[key]

    def shrunk(self) -> "Picture":
        """The same picture for a history: it holds no more than the pixels that the model asked for."""
        if not self._resized and self._content_bytes > 3 * _LARGEST_ENCODER**2:
            # The model knew it already and asked for nothing, so keep enough for any encoder.
            width, height = self.size
            self.pixels(min(width, _LARGEST_ENCODER), min(height, _LARGEST_ENCODER))
        resized = dict(self._resized)
        largest = max(resized.values(), key=np.size, default=None)
        if largest is None or self._content_bytes < largest.nbytes:
            return replace(self, _resized={})
        return replace(self, _content=largest, _resized=resized)

    def data_url(self) -> str:
        """The file as it came, or else the pixels as a PNG."""
        if isinstance(self._content, bytes):
            data = self._content
        else:
            file = io.BytesIO()
            pillow().fromarray(self._content).save(file, "PNG", compress_level=1)
            data = file.getvalue()
        return f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}"

    @property
    def _content_bytes(self) -> int:
        return len(self._content) if isinstance(self._content, bytes) else self._content.nbytes

    def _decode(self, width: int, height: int) -> "Image":
        if not isinstance(self._content, bytes):
            return pillow().fromarray(self._content)
        image = open_file(self._content)
        if is_sideways(image):
            width, height = height, width
        width, height = width * _DRAFT_MARGIN, height * _DRAFT_MARGIN
        if image.width * image.height > MAX_DECODED_MEGAPIXELS * 10**6:  # halve even a narrow panorama
            width, height = min(width, image.width // 2), min(height, image.height // 2)
        image.draft(None, (width, height))  # only a JPEG can; others ignore it
        return upright_rgb(image)


def open_picture(
    source: Any, *, allow_paths: bool = True, folder: Path | None = None, name: str = "the picture"
) -> Picture:
    """From a path, a file's bytes, a data URL, base64, a Pillow image or an RGB uint8 array.

    Of a file, only the header is checked. A relative path starts at `folder`. Errors call the picture `name`.
    """
    if isinstance(source, Picture):
        return source
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        with _naming(name):
            data, path = read_source(source, allow_paths, folder)
        return _from_file(data, repr(path) if path else name)
    with _naming(name):
        pixels = _copy_array(source) if isinstance(source, np.ndarray) else _copy_image(source)
    height, width, _ = pixels.shape
    digest = hashlib.sha256(f"pixels {width} {height} ".encode())
    digest.update(pixels.data)
    return Picture(digest.digest(), (width, height), name, pixels)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use {name}. {error}") from error


def _from_file(data: bytes, name: str) -> Picture:
    with _naming(name):
        image = open_file(data)
    width, height = image.size
    size = (height, width) if is_sideways(image) else (width, height)
    return Picture(hashlib.sha256(data).digest(), size, name, data)


def _copy_array(array: Array) -> Array:
    is_grey = array.ndim == 2
    if array.dtype != np.uint8 or not (is_grey or array.shape[2:] == (3,)):
        raise InputError(f"An array must be RGB uint8 of shape (height, width, 3), not {array.dtype} {array.shape}.")
    check_size(array.shape[1], array.shape[0])
    return np.dstack([array] * 3).copy(order="C") if is_grey else np.array(array, order="C")


def _copy_image(image: Any) -> Array:
    if not isinstance(image, pillow().Image):
        raise InputError(
            f"It must be a path, bytes, a data URL, a Pillow image or an RGB uint8 array, not {type(image).__name__}."
        )
    check_size(*image.size)
    with reporting_damage():
        return np.asarray(upright_rgb(image))
