"""The picture formats that we read, and the way from each of them to upright RGB."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from axllm.errors import AxllmError, InputError, import_extra

if TYPE_CHECKING:
    from PIL.Image import Image

# How each format begins, and Pillow's name for its decoder. No other decoder ever sees a caller's bytes:
# some of them are little used, and one starts Ghostscript.
_DECODERS = {
    rb"\xff\xd8\xff": "Jpeg",
    rb"\x89PNG\r\n\x1a\n": "Png",
    rb"RIFF....WEBP": "WebP",
    rb"GIF8[79]a": "Gif",
    rb"BM": "Bmp",
    rb"II\*\x00|MM\x00\*": "Tiff",
}
_READABLE = "JPEG, PNG, WebP, GIF, BMP or TIFF"
_REFUSALS = {
    rb"....ftypavi[fs]": f"It is an AVIF file, which cannot be read. Convert it to {_READABLE}.",
    rb"....ftyp(he[iv].|m[is]f1)": (
        "It is a HEIC file, which cannot be read. Convert it to JPEG, or set the phone's camera to save JPEG."
    ),
    rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ": "It is a video file, which cannot be read. Give its frames as a list.",
}

# Millions of pixels. Each keeps decoding within about 350 MB, which a board with 1 GB can spare.
# A plain JPEG is decoded at a reduced size, a progressive one is held whole first, and WebP's decoder makes copies.
_MAX_MEGAPIXELS = {"JPEG": 65, "progressive JPEG": 33, "WEBP": 14, "decoded": 65}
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


def pillow(module: str = "Image") -> ModuleType:
    return import_extra(f"PIL.{module}", "vision", "Reading a picture")


def _look_up(table: dict[bytes, str], data: bytes) -> str | None:
    return next((value for start, value in table.items() if re.match(start, data, re.DOTALL)), None)


def is_known_format(head: bytes) -> bool:
    """Whether a file that begins so is one that we read, or refuse by name."""
    return _look_up(_DECODERS | _REFUSALS, head) is not None


def media_type(data: bytes) -> str:
    return f"image/{_look_up(_DECODERS, data)}".lower()


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Pillow's decoders raise errors of many types on a bad file."""
    try:
        yield
    except AxllmError:
        raise
    except (MemoryError, pillow().DecompressionBombError) as error:
        raise InputError("It is too large for this machine's memory. Make it smaller.") from error
    except Exception as error:
        raise InputError(f"It is damaged or cut short ({error}).") from error


def check_size(width: int, height: int, kind: str = "decoded") -> None:
    """`kind` is a file's format. Pixels that the caller has decoded need only be copied."""
    if not width or not height:
        raise InputError("It has no pixels.")
    limit = _MAX_MEGAPIXELS.get(kind, MAX_DECODED_MEGAPIXELS)
    if width * height > limit * 10**6 or max(width, height) > MAX_SIDE:
        raise InputError(
            f"It is too large: it has {width} x {height} pixels, and for a {kind} picture "
            f"the limit is {limit} million, or {MAX_SIDE} a side. Make it smaller."
        )


def open_file(data: bytes) -> "Image":
    """Read the header only, and check the size. Of an animation, this is the first frame."""
    decoder = _look_up(_DECODERS, data)
    if decoder is None:
        problem = f"It is not a {_READABLE} file." if data else "It is empty."
        raise InputError(_look_up(_REFUSALS, data) or problem)
    image_file = getattr(pillow(f"{decoder}ImagePlugin"), f"{decoder}ImageFile")
    with reporting_damage():
        if decoder == "WebP":  # to open one, Pillow already reserves the memory for its pixels
            check_size(*_webp_size(data), "WEBP")
        image = image_file(io.BytesIO(data))
    is_progressive = image.format == "JPEG" and "progressive" in image.info
    check_size(image.width, image.height, "progressive JPEG" if is_progressive else image.format)
    return image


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
        return int(pillow().Image.getexif(image).get(_ORIENTATION_TAG, 1))
    except Exception:  # viewers show a picture with broken EXIF data as it is stored
        return 1


def is_sideways(image: "Image") -> bool:
    """Whether turning it upright swaps its width and height. Pillow turns a TIFF by itself."""
    return image.format != "TIFF" and _orientation(image) in _SIDEWAYS


def upright_rgb(image: "Image") -> "Image":
    """Decode it as a viewer would show it. `image` itself is not changed."""
    with reporting_damage():
        image.load()
        transpose = _TRANSPOSES.get(_orientation(image))
        rgb = _to_rgb(image)
        return rgb.transpose(pillow().Transpose[transpose]) if transpose else rgb


def _to_rgb(image: "Image") -> "Image":
    if image.mode == "F":
        raise InputError("Its pixels are floats, whose range is unknown. Convert it to 8 bits.")
    if image.mode.startswith("I"):
        return _to_8_bits(image).convert("RGB")
    if image.has_transparency_data:
        return _on_background(image if image.mode == "RGBA" else image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_background(image: "Image") -> "Image":
    """Of the colour that hides the least of it: white text on a white page would be an empty page."""
    counts = image.convert("L").histogram(mask=image.getchannel("A"))
    colour = min(_BACKGROUNDS, key=lambda name: sum(counts[_BACKGROUNDS[name]]))
    page = pillow().new("RGB", image.size, colour)
    page.paste(image, mask=image)
    return page


def _to_8_bits(image: "Image") -> "Image":
    """Pillow's own conversion clips 16-bit grey at 255, which makes nearly all of it white."""
    grey = np.asarray(image)
    if image.mode != "I" or grey.max() > 255:  # plain "I" holds values of any depth
        grey = grey >> 8
    return pillow().fromarray(grey.clip(0, 255).astype(np.uint8))
