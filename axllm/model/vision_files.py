"""A model's image encoder and its settings. Nothing that is wrong with them keeps the model from reading text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from axllm.errors import InputError, ModelError
from axllm.model import encoder_names
from axllm.model.config import Config


@dataclass(frozen=True)
class VisionFiles:
    family: str  # as `encoder_names` has it
    config: Config  # the whole of Hugging Face's, where there is one
    folder: Path  # where Hugging Face's other files are, such as preprocessor_config.json
    encoder: Path | None = None  # a checkpoint has none: its weights hold the encoder
    encoders: list[Path] = field(default_factory=list)  # all that the build has
    problem: str | None = None  # why pictures cannot be read
    size: tuple[int, int] | None = None  # width and height; the encoder's own tensors overrule it
    size_is_required: bool = False  # the user gave it, so an encoder of another size is refused
    merge_size: int = 2
    temporal_patch_size: int = 2
    tokens_per_second: float | None = None


def checkpoint_vision(config: Config, folder: Path) -> VisionFiles | None:
    if "vision_config" not in config:
        return None
    model_type = config.value("model_type", "unknown")
    names = encoder_names.by_model_type(model_type) or encoder_names.unknown_family(f"model_type {model_type!r:.40}")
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
    encoders = list(dict.fromkeys(present + encoder_names.find_encoders(files, places, chip)))
    folders = [name, *(place.name for place in places)]
    model_type = config.value("model_type", "") if "vision_config" in config or encoders else ""
    names = encoder_names.recognise(vendor, prefix, encoders, folders, model_type)
    if not names and not named:
        return None
    names = names or encoder_names.unknown_family("an unknown family")
    encoder = present[0] if present else encoder_names.usual_encoder(encoders, names)
    problem = None
    if not encoder:
        missing = f"The image encoder {named} is missing" if named else f"{places[0]} holds no image encoder"
        problem = f"{missing}, so this model reads only text. Copy the file there, or run 'axllm pull' again."
    folder = config.path.parent if config else places[0]
    return _with_settings(VisionFiles(names.family, config, folder, encoder, encoders, problem), vendor)


def with_encoder(vision: VisionFiles | None, wanted: str) -> VisionFiles:
    """With the encoder that --encoder names."""
    encoder = encoder_names.named_encoder(vision.encoders if vision else [], wanted)
    assert vision
    # The size in the folder's config is that of its usual encoder.
    return vision if encoder == vision.encoder else replace(vision, encoder=encoder, size=None)


def with_size(vision: VisionFiles | None, size: tuple[int, int]) -> VisionFiles:
    """With the size that --image-size gives. The other families' weights or tensors leave no choice."""
    if not vision or not vision.family.startswith("Qwen"):
        raise InputError("--image-size is only for Qwen's vision models.")
    return replace(vision, size=size, size_is_required=True)


def _declared_encoder(vendor: Config) -> Path | None:
    try:
        return next(filter(None, map(vendor.file, encoder_names.ENCODER_KEYS)), None)
    except ModelError:  # not a file name, so look for the file instead
        return None


def _with_settings(vision: VisionFiles, vendor: Config) -> VisionFiles:
    try:
        sources = [source for config in (vendor, vision.config) for source in _settings_in(config)]

        def size(key: str) -> int | None:
            return next((source.size(key) for source in sources if key in source), None)

        width, height = size("width"), size("height")
        rate = next((x.get("tokens_per_second", float) for x in sources if "tokens_per_second" in x), None)
        return replace(
            vision,
            size=(width, height) if width and height else None,
            merge_size=size("spatial_merge_size") or 2,
            temporal_patch_size=size("temporal_patch_size") or 2,
            tokens_per_second=rate if rate and rate > 0 else None,
        )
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
