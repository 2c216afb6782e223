"""A picture that a caller gave: checked at once, known by its content, and decoded only when its pixels are needed."""

import base64
import hashlib
import io
import os
import re
import stat
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from axllm.base.errors import AxllmError, InputError, import_extra
from axllm.base.tensors import Array, return_free_memory

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BICUBIC = 1, 3  # Pillow's numbers, which preprocessor_config.json uses too

_DRAFT_MARGIN = 2  # a JPEG is decoded at no less than this many times the wanted size, so the filter still decides
_LARGEST_ENCODER = 1024  # pixels a side

# One large and one small picture are decoded at a time. That bounds the memory, however many threads ask,
# and a camera's frame never waits for a photo.
_LARGE = 4_000_000  # pixels
_DECODING_LARGE, _DECODING_SMALL = threading.Lock(), threading.Lock()

MAX_FILE_BYTES = 32 << 20

_URL = re.compile(r"([a-z][a-z0-9+.-]{1,15})://", re.IGNORECASE)
_BASE64_HEAD = re.compile(r"[A-Za-z0-9+/]{32}")
_LONGEST_PATH = 4096
_SEND_DATA = "Send the picture itself, as a data URL: data:image/jpeg;base64,..."

FileSource = str | os.PathLike[str] | bytes | bytearray | memoryview

# How each format begins, and Pillow's name for its decoder. No other decoder ever sees a caller's bytes:
# some of them are little used, and one starts Ghostscript.
_DECODERS = {
    rb"\xff\xd8\xff": "Jpeg",
    rb"\x89PNG\r\n\x1a\n": "Png",
    rb"RIFF....WEBP": "WebP",
    rb"GIF8[79]a": "Gif",
    rb"BM": "Bmp",
    rb"II\*\x00|MM\x00\*": "Tiff",
    rb"....ftyp(....){0,7}avi[fs]": "Avif",  # among its first brands, since some begin with HEIC's "mif1"
    rb"....ftyp(he[iv].|m[is]f1)": "Heif",
}
_READABLE = "JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF"
_REFUSALS = {
    rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ": "It is a video file, which cannot be read. Give its frames as a list."
}

# Millions of pixels. Each keeps decoding within about 350 MB, which a board with 1 GB can spare.
# A plain JPEG is decoded at a reduced size, a progressive one is held whole first, and WebP's decoder makes copies.
# So do those of HEIC and AVIF, of up to 16 bits, and transparency adds more.
_MAX_MEGAPIXELS = {
    "JPEG": 65,
    "progressive JPEG": 33,
    "WEBP": 14,
    "transparent HEIF": 14,
    "transparent AVIF": 14,
    "decoded": 65,
}
MAX_DECODED_MEGAPIXELS = 25  # of the other formats, and of a JPEG once it is reduced
MAX_SIDE = 65_535

# The backgrounds for transparent parts, best first, and the brightnesses that would hardly show on each
_BACKGROUNDS = {"white": slice(192, 256), "black": slice(0, 64), "grey": slice(96, 160)}

_ORIENTATION_TAG = 0x0112
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SIDEWAYS = (5, 6, 7, 8)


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
            with _DECODING_LARGE if is_large else _DECODING_SMALL, _naming(self.name), _reporting_damage():
                self._resized[key] = np.asarray(self._decode(width, height).resize((width, height), int(resample)))
                if is_large:  # else each thread's heap would keep what its last picture took
                    return_free_memory()
        return self._resized[key]

    def size_within(self, width: int, height: int) -> tuple[int, int]:
        """The largest size of its own proportions that fits in this one."""
        scale = min(width / self.size[0], height / self.size[1])
        return max(1, round(scale * self.size[0])), max(1, round(scale * self.size[1]))

    def shrunk(self) -> "Picture":
        """The same picture for a history: it holds no more than the pixels that the model asked for."""
        if not self._resized and self._content_bytes > 3 * _LARGEST_ENCODER**2:
            # The model knew it already and asked for nothing, so keep enough for any encoder.
            # A saved chat has only these pixels, so they keep the proportions.
            width, height = self.size
            longest = _LARGEST_ENCODER * min(max(self.size) / min(self.size), 2)
            self.pixels(*self.size_within(min(width, round(longest)), min(height, round(longest))))
        resized = dict(self._resized)
        largest = max(resized.values(), key=np.size, default=None)
        if largest is None or self._content_bytes < largest.nbytes:
            return replace(self, _resized={})
        return replace(self, _content=largest, _resized=resized)

    def file(self) -> bytes:
        """The file as it came, or else the pixels as a PNG."""
        if isinstance(self._content, bytes):
            return self._content
        file = io.BytesIO()
        _from_array(self._content).save(file, "PNG", compress_level=1)
        return file.getvalue()

    def data_url(self) -> str:
        data = self.file()
        return f"data:image/{str(_look_up(_DECODERS, data)).lower()};base64,{base64.b64encode(data).decode()}"

    @property
    def _content_bytes(self) -> int:
        return len(self._content) if isinstance(self._content, bytes) else self._content.nbytes

    def _decode(self, width: int, height: int) -> "Image":
        if not isinstance(self._content, bytes):
            return _from_array(self._content)
        image = _open_file(self._content)
        if _is_sideways(image):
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
            data, path = _read_source(source, allow_paths, folder)
        name = repr(path) if path else name
        with _naming(name):
            image = _open_file(data)
        size = (image.height, image.width) if _is_sideways(image) else image.size
        return Picture(hashlib.sha256(data).digest(), size, name, data)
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


def _copy_array(array: Array) -> Array:
    is_grey = array.ndim == 2
    if array.dtype != np.uint8 or not (is_grey or array.shape[2:] == (3,)):
        raise InputError(f"An array must be RGB uint8 of shape (height, width, 3), not {array.dtype} {array.shape}.")
    _check_size(array.shape[1], array.shape[0])
    return np.dstack([array] * 3).copy(order="C") if is_grey else np.array(array, order="C")


def _copy_image(image: Any) -> Array:
    if not isinstance(image, _pillow().Image):
        raise InputError(
            f"It must be a path, bytes, a data URL, a Pillow image or an RGB uint8 array, not {type(image).__name__}."
        )
    _check_size(*image.size)
    return np.asarray(upright_rgb(image))


def _read_source(source: FileSource, allow_paths: bool, folder: Path | None) -> tuple[bytes, str | None]:
    """The file's bytes, and its path if it has one. Without `allow_paths`, the disk is not touched."""
    if isinstance(source, bytes | bytearray | memoryview):
        _check_length(memoryview(source).nbytes)
        return bytes(source), None
    if isinstance(source, str):
        if source[:5].lower() == "data:":
            return _read_data_url(source), None
        if url := _URL.match(source):
            if url[1].lower() != "file":
                raise InputError(f"{url[1]} URLs are not fetched. {_SEND_DATA}")
            source = unquote(source[url.end() :])
        elif _is_base64(source):
            return _decode_base64(source), None
    if not allow_paths:
        raise InputError(f"It is not a picture in base64, and paths are not opened for a client. {_SEND_DATA}")
    path = os.fspath(source)
    return _read_file(path, folder), path


def _check_length(length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise InputError(f"It has {length:,} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB.")


def _is_base64(text: str) -> bool:
    """Ollama's clients send bare base64. A JPEG's begins with "/9j/", so only decoding tells it from a path."""
    head = _BASE64_HEAD.match(text)
    return len(text) > _LONGEST_PATH or (
        head is not None and bool(_look_up(_DECODERS | _REFUSALS, base64.b64decode(head[0])))
    )


def _read_data_url(url: str) -> bytes:
    """The media type is not trusted: clients call everything image/jpeg."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InputError("A data URL must look like data:image/jpeg;base64,...")
    return _decode_base64(text)


def _decode_base64(text: str) -> bytes:
    for space in "\r\n ":  # the base64 command breaks its lines
        text = text.replace(space, "")
    text = text.rstrip("=")
    _check_length(len(text) * 3 // 4)
    padding = "=" * (-len(text) % 4)
    try:
        return base64.b64decode(text + padding, altchars="-_", validate=True)
    except ValueError as error:
        raise InputError(f"It is not valid base64 ({error}).") from error


def _read_file(name: str, folder: Path | None) -> bytes:
    try:
        path = (folder or Path()) / os.path.expanduser(name)
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device might never end
            raise InputError(f"{name!r} is not a regular file.")
        _check_length(status.st_size)
        return path.read_bytes()
    except InputError:
        raise
    except (OSError, ValueError) as error:  # a name with a NUL is a ValueError
        raise InputError(f"Cannot read {name!r:.200}: {getattr(error, 'strerror', error)}.") from error


def _pillow(module: str = "Image") -> ModuleType:
    return import_extra(f"PIL.{module}", "vision", "Reading a picture")


def _look_up(table: dict[bytes, str], data: bytes) -> str | None:
    return next((value for start, value in table.items() if re.match(start, data, re.DOTALL)), None)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    """Pillow's decoders raise errors of many types on a bad file."""
    try:
        yield
    except AxllmError:
        raise
    except (MemoryError, _pillow().DecompressionBombError) as error:
        raise InputError("It is too large for this machine's memory. Make it smaller.") from error
    except Exception as error:
        raise InputError(f"It is damaged or cut short ({error}).") from error


def _check_size(width: int, height: int, kind: str = "decoded") -> None:
    """`kind` is a file's format. Pixels that the caller has decoded need only be copied."""
    if not width or not height:
        raise InputError("It has no pixels.")
    limit = _MAX_MEGAPIXELS.get(kind, MAX_DECODED_MEGAPIXELS)
    if width * height > limit * 10**6 or max(width, height) > MAX_SIDE:
        raise InputError(
            f"It is too large: it has {width} x {height} pixels, and for {kind} pictures "
            f"the limit is {limit} million, or {MAX_SIDE} a side. Make it smaller."
        )


def _open_file(data: bytes) -> "Image":
    """Read the header only, and check the size. Of an animation, this is the first frame."""
    decoder = _look_up(_DECODERS, data)
    if decoder is None:
        problem = f"It is not a {_READABLE} file." if data else "It is empty."
        raise InputError(_look_up(_REFUSALS, data) or problem)
    image_file = getattr(_plugin(decoder), f"{decoder}ImageFile")
    with _reporting_damage():
        if decoder == "WebP":  # to open one, Pillow already reserves the memory for its pixels
            _check_size(*_webp_size(data), "WEBP")
        image: Image = image_file(io.BytesIO(data))
    _check_size(image.width, image.height, _kind(image))
    return image


def _plugin(decoder: str) -> ModuleType:
    if decoder == "Heif":  # pillow-heif without its encoder, whose licence is the GPL
        return import_extra("pi_heif", "vision", "Reading a HEIC file")
    return _pillow(f"{decoder}ImagePlugin")


def _kind(image: "Image") -> str:
    """Its format, and what else decides how much memory it takes to decode."""
    if image.format == "JPEG" and "progressive" in image.info:
        return "progressive JPEG"
    if image.format in ("HEIF", "AVIF") and image.has_transparency_data:
        return f"transparent {image.format}"
    return str(image.format)


def _webp_size(data: bytes) -> tuple[int, int]:
    """From the first chunk, as RFC 9649 lays it out."""
    if data[12:16] == b"VP8X":  # extended
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if data[12:16] == b"VP8L":  # lossless
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF


def _orientation(image: "Image") -> int:
    try:
        # The base class's method, since PNG's own would decode the picture to look for late EXIF data.
        return int(_pillow().Image.getexif(image).get(_ORIENTATION_TAG, 1))
    except Exception:  # viewers show a picture with broken EXIF data as it is stored
        return 1


def _is_sideways(image: "Image") -> bool:
    """Whether turning it upright swaps its width and height. Pillow turns a TIFF by itself."""
    return image.format != "TIFF" and _orientation(image) in _SIDEWAYS


def upright_rgb(image: "Image") -> "Image":
    """Decode it as a viewer would show it. `image` itself is not changed."""
    with _reporting_damage():
        image.load()
        transpose = _TRANSPOSES.get(_orientation(image))
        rgb = _to_rgb(image)
        return rgb.transpose(_pillow().Transpose[transpose]) if transpose else rgb


def _to_rgb(image: "Image") -> "Image":
    if image.mode == "F":
        raise InputError("Its pixels are floats, whose range is unknown. Convert it to 8 bits.")
    if image.mode.startswith("I"):
        grey = np.asarray(image)  # Pillow's own conversion clips 16 bits at 255, which makes nearly all of it white
        if image.mode != "I" or grey.max() > 255:  # plain "I" holds values of any depth
            grey = grey >> 8
        return _from_array(grey.clip(0, 255).astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        return _on_background(image if image.mode == "RGBA" else image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_background(image: "Image") -> "Image":
    """Of the colour that hides the least of it: white text on a white page would be an empty page."""
    counts = image.convert("L").histogram(mask=image.getchannel("A"))
    colour = min(_BACKGROUNDS, key=lambda name: sum(counts[_BACKGROUNDS[name]]))
    page: Image = _pillow().new("RGB", image.size, colour)
    page.paste(image, mask=image)
    return page


def _from_array(pixels: Array) -> "Image":
    image: Image = _pillow().fromarray(pixels)
    return image
