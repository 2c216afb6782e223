"""Find a model's image or audio encoder. A fault in an image encoder never keeps the model from reading text.

A picture family is a row of `_NAMES` here, and a row in `vision/families.py` for how it takes them.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import NamedTuple, TypeVar

from axllm.base.errors import InputError, ModelError
from axllm.model.builds import for_chip, is_text_model
from axllm.model.config import QWEN3_ASR, Config, thinker_config
from axllm.model.speech import QWEN3_ASR_ENCODERS

P = TypeVar("P", bound=PurePath)

# The vendor's key, its earlier spelling, and M5Stack's.
ENCODER_KEYS = ("filename_image_encoder_axmodel", "filename_image_encoder_axmodedl", "filename_vpm_resampler_axmodedl")
_ENCODER = re.compile(r"vision|visual|image|vpm|resampler|(?<![a-z])vit(?![a-z])", re.IGNORECASE)


class VisionNames(NamedTuple):
    """What one vision-language family is called in each place."""

    family: str
    vlm_types: tuple[str, ...] = ()  # the vendor's name and number, in lower case and without punctuation
    model_types: tuple[str, ...] = ()  # Hugging Face's
    pattern: str = ""  # finds it in the name of a file, a folder or a tokenizer
    usual_encoder: str = ""  # part of the file name to prefer among several
    download: bool = False  # only where we can show it pictures: any other encoder would be of no use


_QWEN3 = VisionNames("Qwen3-VL", ("qwen3vl", "2"), ("qwen3_vl",), r"qwen3.?vl", download=True)
_QWEN3_5 = VisionNames("Qwen3.5", ("qwen35vl", "11"), ("qwen3_5",), r"qwen3[._]5(?![\db])", download=True)
_INTERNVL3 = VisionNames("InternVL3", ("internvl3", "internvl35", "3"), ("internvl",), r"internvl.?3", download=True)
_NAMES = (
    VisionNames(
        "Qwen2.5-VL", ("qwen25vl", "1"), ("qwen2_5_vl",), r"qwen2.?5.?vl", usual_encoder="nchw448", download=True
    ),
    _QWEN3,
    _QWEN3_5,
    _INTERNVL3,
    # Its other encoder takes patch embeddings that only torch can make.
    VisionNames("SmolVLM2", ("smolvlm2", "5"), ("smolvlm",), r"smolvlm2(?!\d)", usual_encoder="nhwc", download=True),
    VisionNames("SmolVLM", ("smolvlm",), ("idefics3",), r"smolvlm", usual_encoder="nhwc", download=True),
    VisionNames("InternVL2.5", (), (), r"internvl.?2"),
    VisionNames("FastVLM", ("fastvlm", "4"), ("llava_qwen2", "fast_vlm"), r"fastvlm|llava_qwen2", download=True),
    VisionNames("PaddleOCR-VL", ("paddleocrvl", "6"), ("paddleocr_vl",), r"paddleocr", download=True),
    VisionNames("Gemma 4", ("gemma4vl", "7"), ("gemma4",), r"gemma.?4(?!b)", usual_encoder="_t70", download=True),
    VisionNames("MiniCPM-V 4.6", ("minicpmv46vl", "8"), ("minicpmv4_6",), r"minicpm.?v.?4.?6", download=True),
    VisionNames("Qwen3-Omni", ("qwen3omni", "9"), ("qwen3_omni_moe",), r"qwen3.?omni"),
    VisionNames("LocateAnything", ("locateanythingvl", "10"), (), r"locateanything"),
)


def _by_model_type(model_type: str) -> VisionNames | None:
    return next((names for names in _NAMES if model_type in names.model_types), None)


def recognise(
    vendor: Config, prefix: str, encoders: Sequence[PurePath], folders: Sequence[str], model_type: str = ""
) -> VisionNames | None:
    """A compiled build's family, or None for a text model. `prefix` starts the names of its layers' files."""
    tokenizer_type = str(vendor.values.get("tokenizer_type") or "")
    if declared := _by_vlm_type(vendor):
        # The vendor runs Qwen3.5's pictures as Qwen3-VL's, and its folders may say so.
        return _QWEN3_5 if declared is _QWEN3 and _mentioned([prefix, tokenizer_type]) is _QWEN3_5 else declared
    files = [encoder.name for encoder in encoders]
    # Several families share a tokenizer, so the files' own names come first.
    found = _mentioned([*files, prefix]) or _by_model_type(model_type) or _mentioned([tokenizer_type])
    if found or not encoders:
        return found
    is_internvl = any("internvl" in name.lower() for name in (*files, *folders, model_type))
    return _mentioned(folders) or (_INTERNVL3 if is_internvl else None)


def _by_vlm_type(vendor: Config) -> VisionNames | None:
    given = str(vendor.values.get("vlm_type") or "")
    plain = re.sub(r"[\W_]", "", given.lower())
    if plain in ("", "0", "none"):
        return None
    return next((names for names in _NAMES if plain in names.vlm_types), VisionNames(f"vlm_type {given!r:.40}"))


def _mentioned(texts: Iterable[str]) -> VisionNames | None:
    return next((names for text in texts for names in _NAMES if re.search(names.pattern, text.lower())), None)


def find_encoders(files: Iterable[P], places: Sequence[P], chip: str | None) -> list[P]:
    """The encoders in `places`, which are the build's folder and those above it, or in a sub-folder like vit-models."""
    compiled = sorted(file for file in files if file.suffix == ".axmodel" and not is_text_model(file))
    found: dict[P, str] = {}
    for place in places:
        for file in compiled:
            beside = file.parent == place and _ENCODER.search(file.stem)
            below = file.parent != place == file.parent.parent and _ENCODER.search(file.parent.name)
            if beside or below:
                found.setdefault(file, str(file.relative_to(place)))
    suitable = for_chip(list(found.values()), chip)
    return [file for file, name in found.items() if name in suitable]


def usual_encoder(encoders: Sequence[P], names: VisionNames) -> P | None:
    """In the nearest folder, the family's usual one, else the shortest name: variants add a suffix."""
    nearest = [file for file in encoders if file.parent == encoders[0].parent]
    return min(nearest, key=lambda file: (names.usual_encoder not in file.name.lower(), len(file.name)), default=None)


def named_encoder(encoders: Sequence[P], wanted: str) -> P:
    """The encoder that --encoder means: by its whole name, else by a part."""
    found = [file for file in encoders if wanted in (file.name, file.stem)][:1]
    found = found or [file for file in encoders if wanted.lower() in file.name.lower()]
    if len({file.name for file in found}) != 1:
        there = ", ".join(file.name for file in found or encoders) or "none"
        problem = "Several image encoders match" if found else "No image encoder matches"
        raise ModelError(f"{problem} --encoder {wanted}. There are: {there}.")
    return found[0]


@dataclass(frozen=True)
class VisionFiles:
    family: str  # as `VisionNames` has it
    config: Config  # the whole of Hugging Face's, where there is one
    folder: Path  # where Hugging Face's other files are, such as preprocessor_config.json
    encoder: Path | None = None  # a checkpoint has none: its weights hold the encoder
    encoders: list[Path] = field(default_factory=list)  # all that the build has
    problem: str | None = None  # why pictures cannot be read
    size: tuple[int, int] | None = None  # width and height; the encoder's own tensors overrule it
    size_is_required: bool = False  # the user gave it, so an encoder of another size is refused
    tokens_per_second: float | None = None


def checkpoint_vision(config: Config, folder: Path) -> VisionFiles | None:
    if "vision_config" not in config:
        return None
    model_type = config.value("model_type", "unknown")
    names = _by_model_type(model_type) or VisionNames(f"model_type {model_type!r:.40}")
    return _with_settings(VisionFiles(names.family, config, folder), Config())


def build_vision(
    places: Sequence[Path],
    prefix: str,
    name: str,
    *,
    vendor: Config,
    declared: Config,
    config: Config,
    chip: str | None,
) -> VisionFiles | None:
    """`places` are the build's folder and those above it. `declared` is `vendor`, if that is about this build."""
    files = [file for place in places for depth in ("*.axmodel", "*/*.axmodel") for file in place.glob(depth)]
    named = _declared_encoder(declared)
    present = [named] if named and named.is_file() else []
    encoders = list(dict.fromkeys(present + find_encoders(files, places, chip)))
    folders = [name, *(place.name for place in places)]
    model_type = config.value("model_type", "") if "vision_config" in config or encoders else ""
    names = recognise(vendor, prefix, encoders, folders, model_type)
    if not names and not named:
        return None
    names = names or VisionNames("an unknown family")
    encoder = present[0] if present else usual_encoder(encoders, names)
    problem = None
    if not encoder:
        missing = f"The image encoder {named} is missing" if named else f"{places[0]} holds no image encoder"
        problem = f"{missing}, so this model reads only text. Copy the file there, or run 'axllm pull' again."
    folder = config.path.parent if config else places[0]
    return _with_settings(VisionFiles(names.family, config, folder, encoder, encoders, problem), vendor)


def with_encoder(vision: VisionFiles | None, wanted: str) -> VisionFiles:
    """With the encoder that --encoder names."""
    encoder = named_encoder(vision.encoders if vision else [], wanted)
    assert vision
    # The size in the folder's config is that of its usual encoder.
    return vision if encoder == vision.encoder else replace(vision, encoder=encoder, size=_size_in_name(encoder))


def with_size(vision: VisionFiles | None, size: tuple[int, int]) -> VisionFiles:
    """With the size that --image-size gives. The other families' weights or tensors leave no choice."""
    if not vision or not vision.family.startswith("Qwen"):
        raise InputError("--image-size is only for Qwen's vision models.")
    return replace(vision, size=size, size_is_required=True)


def _size_in_name(encoder: Path | None) -> tuple[int, int] | None:
    """The width and height of one like gemma4_vision_h336_w480_t70, whose tensors show only the area."""
    found = re.search(r"_h(\d+)_w(\d+)", encoder.name) if encoder else None
    return (int(found[2]), int(found[1])) if found else None


def _declared_encoder(vendor: Config) -> Path | None:
    try:
        return next(filter(None, map(vendor.file, ENCODER_KEYS)), None)
    except ModelError:  # not a file name, so look for the file instead
        return None


def _with_settings(vision: VisionFiles, vendor: Config) -> VisionFiles:
    try:
        sources = [source for config in (vendor, vision.config) for source in _settings_in(config)]
        width, height = (next((x.size(key) for x in sources if key in x), None) for key in ("width", "height"))
        rate = next((x.need("tokens_per_second", float) for x in sources if "tokens_per_second" in x), 0)
        size = _size_in_name(vision.encoder) or ((width, height) if width and height else None)
        return replace(vision, size=size, tokens_per_second=rate if rate > 0 else None)
    except ModelError as error:
        return replace(vision, problem=f"The vision settings cannot be used: {error}")


def _settings_in(config: Config) -> list[Config]:
    """A width may be the vendor's `vision_width`, M5Stack's `vision_config.width`, or in Hugging Face's section."""
    flat = {
        key.removeprefix("vision_config.").removeprefix("vision_"): value
        for key, value in config.values.items()
        if key.startswith("vision_")
    }
    return [Config(flat, config.path), config.section("vision_config")]


@dataclass(frozen=True)
class AudioFiles:
    """The two models that make rows of a recording: a build's files, or a checkpoint's `audio_config`."""

    encoders: list[Path] = field(default_factory=list)
    config: Config = field(default_factory=Config)


def checkpoint_audio(config: Config) -> AudioFiles | None:
    if config.values.get("model_type") != QWEN3_ASR:
        return None
    return AudioFiles(config=thinker_config(config).section("audio_config"))


def build_audio(folder: Path) -> AudioFiles:
    encoders = [folder / name for name in QWEN3_ASR_ENCODERS]
    for path in encoders:
        if not path.is_file():
            raise ModelError(f"The audio encoder {path} is missing. Download or copy it again.")
    return AudioFiles(encoders)
