"""Pictures as cameras and phones save them, and the ways in which a message may carry them."""

import base64
import io
import json
import os
import pickle
import struct
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageOps, JpegImagePlugin

from axllm import Conversation, InputError
from axllm.base.messages import parse_messages
from axllm.base.options import Options
from axllm.base.pictures import BICUBIC, LANCZOS, Picture, open_picture
from tests.support import slow

RED, GREEN, BLUE, WHITE = (200, 30, 30), (30, 200, 30), (30, 30, 200), (255, 255, 255)


def noise(width=48, height=32, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def saved(image, kind="PNG", **options):
    file, image = io.BytesIO(), Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if kind == "HEIF":  # as a Pillow plugin, it would be there for our code too
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def in_base64(data):
    return base64.b64encode(data).decode()


def whole(source):
    picture = open_picture(source)
    return picture.pixels(*picture.size)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def png_claiming(width, height):
    data = bytearray(saved(noise()))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def jpeg_claiming(width, height, **options):
    return saved(noise(), "JPEG", **options).replace(struct.pack(">HH", 32, 48), struct.pack(">HH", height, width), 1)


def phone_file_claiming(kind, width, height, mode="RGB"):
    data = saved(Image.new(mode, (64, 64)), kind)
    return data.replace(b"ispe" + struct.pack(">III", 0, 64, 64), b"ispe" + struct.pack(">III", 0, width, height))


def webp_claiming(kind, header):
    return b"RIFF" + struct.pack("<I", 32) + b"WEBP" + kind + struct.pack("<I", 20) + header.ljust(20, b"\0")


def user(*parts, **keys):
    return [{"role": "user", "content": list(parts), **keys}]


def test_every_source_gives_the_same_pixels():
    pixels = noise()
    data = saved(pixels)
    path = Path("my door.png").absolute()
    path.write_bytes(data)
    files = [path, path.name, path.as_uri(), data, bytearray(data), memoryview(data), in_base64(data)]
    files += [f"data:image/jpeg;base64,{text}" for text in (in_base64(data), base64.encodebytes(data).decode())]
    files += [f"data:;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}"]
    for source in [*files, pixels, np.asfortranarray(pixels), Image.open(io.BytesIO(data))]:
        assert np.array_equal(whole(source), pixels)
    assert len({open_picture(source).digest for source in files}) == 1


def test_other_content_has_another_digest():
    pixels, changed = noise(), noise()
    changed[-1, -1, -1] ^= 1
    sources = [pixels, changed, pixels.reshape(48, 32, 3), saved(pixels), saved(changed)]
    assert len({open_picture(source).digest for source in sources}) == len(sources)


def test_a_source_may_change_afterwards():
    buffer, image, path = noise(), Image.fromarray(noise()), Path("frame.png")
    data = bytearray(saved(buffer))
    path.write_bytes(data)
    pictures = [open_picture(source) for source in (buffer, image, path, data)]
    buffer[:] = 0
    image.paste(RED, (0, 0, 48, 32))
    path.unlink()
    data[:] = bytes(len(data))
    for picture in pictures:
        assert np.array_equal(picture.pixels(48, 32), noise())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(kind, orientation):
    data = saved(noise(), kind, exif=exif(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape == ((48, 32, 3) if orientation > 4 else (32, 48, 3))
    assert np.array_equal(whole(data), expected)
    assert np.array_equal(whole(Image.open(io.BytesIO(data))), expected)


def quarters():
    return np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8).repeat(32, axis=0).repeat(48, axis=1)


@pytest.mark.parametrize("kind", ["HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_phones_file_is_turned_once_though_its_container_and_its_exif_both_say_so(kind, orientation):
    data = saved(quarters(), kind, exif=exif(orientation).tobytes())
    assert (b"irot" in data or b"imir" in data) == (orientation > 1)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(saved(quarters(), exif=exif(orientation))))))
    for source in (data, in_base64(data), open_picture(data).data_url()):
        assert np.abs(whole(source) - expected.astype(int)).mean() < 4


def test_a_transparent_heic_file():
    assert np.abs(whole(saved(plain((0, 0, 0, 128), "RGBA"), "HEIF", quality=-1)).astype(int) - 127).max() <= 2


@pytest.mark.parametrize("mode", ["RGB;16", "I;16"])
def test_a_heic_file_of_ten_bits(mode):
    expected = quarters() if mode == "RGB;16" else quarters()[:, :, :1]
    pillow_heif.from_bytes(mode, (96, 64), (expected.astype("<u2") * 257).tobytes()).save("deep.heic")
    assert pillow_heif.open_heif("deep.heic").info["bit_depth"] == 10
    assert np.abs(whole("deep.heic") - expected.astype(int)).mean() < 4


def test_an_avif_file_of_ten_bits_whichever_brand_comes_first():
    with av.open("deep.avif", "w") as file:
        stream = file.add_stream("libsvtav1", width=96, height=64, pix_fmt="yuv420p10le")
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(quarters())), *stream.encode()])
    data = Path("deep.avif").read_bytes()
    for source in (data, data.replace(b"ftypavif", b"ftypmif1")):
        assert np.abs(whole(source) - quarters().astype(int)).mean() < 6


def test_broken_exif_is_ignored():
    assert whole(saved(noise(), "JPEG", exif=b"Exif\0\0nonsense")).shape == (32, 48, 3)


def plain(colour, mode="RGB"):
    return Image.new(mode, (16, 16), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(plain(RED).convert("CMYK"), "JPEG"), RED),
        (saved(plain(90, "L"), "JPEG", progressive=True), (90, 90, 90)),
        (saved(plain(RED), "MPO", save_all=True, append_images=[plain(BLUE)]), RED),
        (saved(plain(90 * 257, "I;16")), (90, 90, 90)),
        (saved(plain(90 * 257, "I;16"), "TIFF"), (90, 90, 90)),
        (saved(plain(90 * 257, "I;16"), transparency=90), (90, 90, 90)),
        (saved(plain(1, "1")), WHITE),
        (saved(plain((*RED, 0), "RGBA")), WHITE),
        (saved(plain((0, 128), "LA")), (127, 127, 127)),
        (saved(plain((0, 0, 0, 128), "RGBA"), "WEBP", lossless=True), (127, 127, 127)),
        (saved(plain((0, 0, 0, 128), "RGBA"), "AVIF", quality=100), (127, 127, 127)),
        (saved(plain(GREEN).quantize()), GREEN),
        (saved(plain(GREEN).quantize(), transparency=0), WHITE),
        (saved(plain(BLUE), "GIF", save_all=True, append_images=[plain(RED)]), BLUE),
        (saved(plain(BLUE), "BMP"), BLUE),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_colour_modes(data, colour):
    for source in (data, Image.open(io.BytesIO(data))):
        assert np.abs(whole(source).astype(int) - colour).max() <= 2


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("P", "GIF")])
@pytest.mark.parametrize(("inks", "background"), [(["black"], 255), (["white"], 0), (["white", "black"], 128)])
def test_text_shows_on_the_background_of_a_transparent_picture(mode, kind, inks, background):
    image = Image.new("RGBA", (64, 48), (255, 255, 255, 0))
    for line, ink in enumerate(inks):
        ImageDraw.Draw(image).text((4, 4 + 20 * line), "EXIT", ink)
    pixels = whole(saved(image if mode == "P" else image.convert(mode), kind, lossless=True)).astype(int)
    assert (pixels[0, 0] == background).all()
    for line in range(len(inks)):
        assert np.abs(pixels[20 * line : 20 * line + 20] - background).max() > 100


PEAK = """import re, sys
from concurrent.futures import ThreadPoolExecutor
from axllm.base.pictures import Picture, open_picture
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
list(ThreadPoolExecutor(6).map(lambda path: open_picture(path).pixels(512, 512), [sys.argv[1]] * 6))
print(peak() - before)"""


@pytest.mark.parametrize(
    ("kind", "mode", "size", "options"),
    [
        ("JPEG", "L", (9248, 6936), {}),  # a phone's "64 megapixels"
        pytest.param("WEBP", "RGBA", (4300, 3250), {"lossless": True, "method": 0}, marks=slow),
        pytest.param("JPEG", "CMYK", (65_000, 1000), {}, marks=slow),
        pytest.param("JPEG", "CMYK", (6600, 5000), {"progressive": True}, marks=slow),
        pytest.param("HEIF", "RGB", (5712, 4284), {"chroma": 444}, marks=slow),  # a phone's "24 megapixels"
        pytest.param("AVIF", "RGB", (5712, 4284), {"subsampling": "4:4:4", "speed": 10}, marks=slow),
        pytest.param("AVIF", "RGBA", (4300, 3250), {"subsampling": "4:4:4", "speed": 10}, marks=slow),
        pytest.param("PNG", "LA", (5000, 5000), {}, marks=slow),
        pytest.param("TIFF", "I", (5000, 5000), {"compression": "tiff_lzw"}, marks=slow),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pictures_at_the_limit_fit_a_small_board_also_from_several_threads(kind, mode, size, options):
    Path("large").write_bytes(saved(Image.new(mode, size), kind, exif=exif(6).tobytes(), **options))
    assert int(subprocess.check_output([sys.executable, "-c", PEAK, "large"])) < 400e6


def test_a_picture_for_which_memory_runs_out_is_bad_input(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", Mock(side_effect=MemoryError))
    with pytest.raises(InputError, match="too large for this machine's memory"):
        whole(saved(noise()))


@pytest.mark.parametrize("resample", [BICUBIC, LANCZOS])
def test_resizing_is_pillows_as_in_hugging_faces_processors(resample):
    data = saved(noise(200, 120), "JPEG", exif=exif(6))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).resize((64, 56), resample)
    assert np.array_equal(open_picture(data).pixels(64, 56, resample), expected)


def test_a_large_jpeg_is_decoded_small_and_once(monkeypatch):
    large = Image.fromarray(noise(16, 8)).resize((2048, 1024), BICUBIC)
    expected = np.asarray(large.rotate(-90, expand=True).resize((64, 128), BICUBIC), int)
    picture = open_picture(saved(large, "JPEG", exif=exif(6)))
    decoded = []
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load_end", lambda image: decoded.append(image.size))
    for _ in range(2):
        assert np.abs(picture.pixels(64, 128) - expected).mean() < 2
    assert decoded == [(256, 128)]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "damaged"),
        (phone_file_claiming("HEIF", 8064, 6048), "too large.*HEIF.*25 million"),
        (phone_file_claiming("AVIF", 8064, 6048), "too large.*AVIF.*25 million"),
        (phone_file_claiming("HEIF", 4000, 4000, "RGBA"), "transparent HEIF.*14 million"),
        (phone_file_claiming("AVIF", 4000, 4000, "RGBA"), "transparent AVIF.*14 million"),
        (in_base64(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"), "damaged"),
        (b"\0\0\0\x18ftypisom\0\0\0\0", "video file"),
        (saved(noise(), "EPS"), "not a JPEG, PNG"),
        (saved(noise(), "JPEG")[:30], "damaged"),
        (png_claiming(9000, 8000), "9000 x 8000 pixels"),
        (png_claiming(5001, 5000), "too large.*limit is 25 million"),
        (jpeg_claiming(9000, 8000), "too large.*limit is 65 million"),
        (jpeg_claiming(8000, 6000, progressive=True), "too large.*progressive JPEG.*33 million"),
        (webp_claiming(b"VP8L", b"/" + struct.pack("<I", 7999 | 7999 << 14)), "too large.*8000 x 8000.*14 million"),
        (webp_claiming(b"VP8 ", b"\0\0\0\x9d\x01*" + struct.pack("<HH", 16383, 16382)), "too large.*16383 x 16382"),
        (webp_claiming(b"VP8X", bytes(4) + b"\xfe\x3f\0\xfd\x3f\0"), "too large.*16383 x 16382"),
        (b"RIFF\0\0\0\0WEBPVP8L", "damaged"),
        (png_claiming(1_000_000, 1), "65535 a side"),
        (np.broadcast_to(np.uint8(0), (9000, 8000, 3)), "limit is 65 million"),
        (np.zeros((0, 4, 3), np.uint8), "no pixels"),
        (noise() / 255, "float64"),
        (noise().transpose(2, 0, 1), r"\(3, 32, 48\)"),
        ("https://camera.invalid/door.jpg", "https URLs are not fetched"),
        ("data:image/png,abc", "must look like"),
        ("data:image/png;base64,ab!d", "not valid base64"),
        ("data:image/png;base64,äbcd", "not valid base64"),
        ("missing.jpg", "missing.jpg.*No such file"),
        ("nul\0.jpg", "Cannot read"),
        (".", "not a regular file"),
        (7, "not int"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else type(value).__name__,
)
def test_refusals_come_before_decoding(source, cause, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("decoded"))
    with pytest.raises(InputError, match=rf"messages\[0\].images\[1\].*{cause}"):
        parse_messages(user(images=[saved(noise()), source]))


def test_limits_of_bytes_and_count():
    Path("large.jpg").touch()
    os.truncate("large.jpg", (32 << 20) + 1)
    for source in ("large.jpg", bytes((32 << 20) + 1), "data:;base64," + "A" * (43 << 20)):
        with pytest.raises(InputError, match="limit is 32 MiB"):
            open_picture(source)
    first = user(images=[noise()] * 100)
    assert len(parse_messages(first + user({"type": "video", "video": [noise()] * 28}))) == 2
    with pytest.raises(InputError, match=r"129 pictures.*128"):
        parse_messages(first + user({"type": "video", "video": ["missing.jpg"] * 29}))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "BMP", "TIFF"])
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_pixels_or_our_error(kind):
    data, random = saved(noise(), kind), np.random.default_rng(1)
    with pytest.raises(InputError, match="damaged or cut short"):
        whole(data[: len(data) // 2])
    for _ in range(40):
        damaged = bytearray(data)
        damaged[random.integers(120)] = random.integers(256)
        try:
            assert open_picture(damaged).pixels(8, 8).shape == (8, 8, 3)
        except InputError as error:
            assert str(error).startswith("Cannot use the picture.")


def test_without_allow_paths_a_file_is_as_good_as_missing():
    path = Path("door.jpg").absolute()
    data = saved(noise(), "JPEG")
    path.write_bytes(data)
    errors = set()
    for source in (path, str(path), path.name, path.as_uri(), "missing.jpg"):
        for part in ({"type": "image", "path": source}, {"type": "video", "video": [source]}):
            with pytest.raises(InputError, match="data URL") as caught:
                parse_messages(user(part), allow_paths=False)
            errors.add(str(caught.value).partition(". ")[2])
    assert len(errors) == 1
    assert parse_messages(user(images=[in_base64(data)]), allow_paths=False)[0].pictures == [open_picture(data)]


def test_parts_keep_their_order_through_checking_and_saving():
    one, two, three = (noise(seed=seed) for seed in range(3))
    Path("rows").mkdir()
    Path("rows/one.png").write_bytes(saved(one))
    parts = [
        {"type": "text", "text": "Door:"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(saved(two))}", "detail": "low"}},
        {"type": "text", "text": "Yard:"},
        {"type": "video", "video": np.stack([three, one]), "fps": 5},
    ]
    checked = parse_messages(user(*parts, images=["one.png"]), folder=Path("rows"))
    assert parse_messages(checked, allow_paths=False) == checked
    for [message] in (
        checked,
        parse_messages(json.loads(json.dumps([checked[0].as_dict(Picture.data_url)])), allow_paths=False),
    ):
        assert [part["type"] for part in message.as_dict()["content"]] == ["image", "text", "image", "text", "video"]
        assert (message.text, message.content[-1].fps) == ("Door:\nYard:", 5)
        assert np.array_equal([whole(picture) for picture in message.pictures], [one, two, three, one])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (user({"type": "input_audio", "input_audio": {}}), "input_audio"),
        (user({"type": "file", "file": {}}), "'file'"),
        (user({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}), "video_url"),
        (user({"type": "video", "video": "clip.mp4"}), "list of frames"),
        (user({"type": "video", "video": []}), "list of frames"),
        (user({"type": "video", "video": [noise()], "fps": float("nan")}), "fps"),
        (user({"type": "image"}), "needs one picture"),
        (user({"type": "image", "image": noise(), "text": "Who?"}), "part of its own"),
        (user({"type": "text", "image": noise(), "text": "Who?"}), "part of its own"),
        (user({"type": "text", "image_url": {"url": "door.jpg"}, "text": ""}), "part of its own"),
        (user({"type": "text", "images": [noise()], "text": "Who?"}), "part of its own"),
        (user(images="door.jpg"), "list of pictures"),
        (user(images=noise()), "list of pictures"),
        (user(audio={"id": "1"}), "'audio'"),
        (user(role="system", images=[noise()]), "only a user's"),
    ],
)
def test_no_media_is_dropped(messages, cause):
    with pytest.raises(InputError, match=cause):
        parse_messages(messages)


@pytest.mark.parametrize("asks_for_pixels", [True, False])
def test_a_history_keeps_only_what_the_model_saw(asks_for_pixels):
    def submit(request, progress, cancel, turn):
        if asks_for_pixels:
            request[-1].pictures[0].pixels(64, 64)
        turn.record(SimpleNamespace(token_ids=[], tool_calls=[]))

    frame = noise(2560, 1440)
    engine = Mock(options=lambda given: Options(), prepare_chat=lambda messages, _: messages, submit=submit)
    talk = Conversation(engine, None, {})
    talk.send("Who is it?", images=[frame], stream=True)
    [kept] = parse_messages(talk.messages)[0].pictures
    assert len(pickle.dumps(talk.messages)) < (20_000 if asks_for_pixels else frame.nbytes / 1.9)
    assert kept == open_picture(frame)
    assert open_picture(kept.data_url()).size == ((64, 64) if asks_for_pixels else (1820, 1024))
    difference = np.abs(kept.pixels(64, 64).astype(int) - open_picture(frame).pixels(64, 64))
    assert difference.max() <= (0 if asks_for_pixels else 2)


def test_text_needs_no_pillow_and_a_picture_says_how_to_get_it():
    code = """import sys
sys.modules["PIL"] = None
from axllm.base.messages import parse_messages
print(parse_messages([{"role": "user", "content": "Hello", "images": []}]))
parse_messages([{"role": "user", "images": [b"GIF89a"]}])"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "content='Hello'" in done.stdout
    assert "pip install pillow" in done.stderr
