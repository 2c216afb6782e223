"""Which builds a list of file names holds, in a folder or on the hub, and why a file is not one that we can use."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath

from axllm.base.errors import ModelError

_LAYER = re.compile(r"(?P<prefix>.+?)(?P<chunk>_p\d+)?_l(?P<index>\d+)(?P<tail>(_together)?\.axmodel)")
_CHIPS = {"ax650": "ax650|ax8850|axcl", "ax630c": r"ax630|ax620|-20e\b", "ax637": "ax637"}
_USUAL_CHIP = "ax650"  # of a published build whose name mentions none
_EMBEDDING_FORMS = (".bfloat16.bin", ".float32.bin", ".npy")  # the smallest first


@dataclass
class Build:
    folder: PurePosixPath
    prefix: str
    pattern: str  # a layer's file name, with %d. Whisper has no layers, and gives its size
    layers: dict[int, PurePosixPath] = field(default_factory=dict)
    label: str = ""  # what --build matches

    @property
    def post(self) -> PurePosixPath:
        return self.folder / f"{self.prefix}_post.axmodel"


def list_files(folder: Path, depth: int = 2) -> list[PurePosixPath]:
    files = []
    for entry in os.scandir(folder):
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            files.append(PurePosixPath(entry.name))
        elif depth and os.access(entry.path, os.R_OK | os.X_OK):
            files += [entry.name / file for file in list_files(Path(entry.path), depth - 1)]
    return files


def is_text_model(file: PurePath) -> bool:
    """Whether it is a layer or a post model."""
    return file.stem.endswith("_post") or bool(_LAYER.fullmatch(file.name))


def find_builds(files: Iterable[PurePosixPath]) -> list[Build]:
    builds: dict[tuple[PurePosixPath, str], Build] = {}
    parallel = None
    for file in sorted(files):
        if re.search(r"_l\d+.*\.tar$", file.name):
            parallel = file
        elif match := _LAYER.fullmatch(file.name):
            pattern = f"{match['prefix']}{match['chunk'] or ''}_l%d{match['tail']}"
            build = builds.setdefault((file.parent, pattern), Build(file.parent, match["prefix"], pattern))
            build.layers[int(match["index"])] = file
    if parallel and not builds:
        raise ModelError(f"{parallel} is a tensor-parallel build, which is not supported. Use a plain build.")
    return label_builds(list(builds.values()))


def label_builds(builds: list[Build]) -> list[Build]:
    """A build goes by its folder's name, and by its files' too where it shares the folder."""
    for build in builds:
        alone = sum(other.folder == build.folder for other in builds) == 1
        build.label = str(
            build.folder if alone and build.folder.name else build.folder / build.pattern.partition("_l%d")[0]
        )
    return builds


def chip_family(text: str) -> str | None:
    """'ax650', 'ax630c' or 'ax637', if a chip's or a folder's name tells."""
    return next((chip for chip, names in _CHIPS.items() if re.search(names, text.lower())), None)


def for_chip(names: Sequence[str], chip: str | None) -> list[str]:
    """The names that mention this chip, else those that mention none, else all."""
    ours = [name for name in names if chip and chip_family(name) == chip]
    return ours or [name for name in names if chip and not chip_family(name)] or list(names)


def choose_build(builds: list[Build], wanted: str | None, chip: str | None, declared: str = "") -> Build:
    """`declared` is the layer template in the vendor's config.json. That build is preferred, if it suits the chip."""
    candidates = _matching(builds, wanted) if wanted else builds
    named = [build for build in candidates if build.folder / build.pattern == PurePosixPath(declared)]
    if named and chip in (None, chip_family(named[0].label) or _USUAL_CHIP):
        return named[0]
    labels = for_chip([build.label for build in candidates], chip)
    if chip and not wanted and all(chip_family(label) not in (None, chip) for label in labels):
        raise ModelError(
            f"This machine runs {chip} builds, but these are for another chip: {', '.join(labels)}. "
            f"Get the model's {chip} build, or name one of these with --build if its name misleads."
        )
    if named and named[0].label in labels:
        return named[0]
    if len(labels) > 1:
        raise ModelError(f"There are several builds: {', '.join(labels)}. Choose one with --build NAME.")
    return next(build for build in candidates if build.label == labels[0])


def _matching(builds: list[Build], wanted: str) -> list[Build]:
    """The builds that --build means: by their whole name, else by part of a folder's name, else of a file's."""
    part = wanted.lower()
    found = (
        [build for build in builds if wanted in (build.label, str(build.folder))]
        or [build for build in builds if part in str(build.folder).lower()]
        or [build for build in builds if part in str(build.folder / build.pattern).lower()]
    )
    if not found:
        raise ModelError(f"No build matches --build {wanted}. There are: {', '.join(x.label for x in builds)}.")
    return found


def find_embeddings(files: Sequence[PurePosixPath], build: Build) -> PurePosixPath | None:
    """The build's own table, else the one in the nearest folder above it, else one that the builds share."""
    places = [build.folder, *build.folder.parents]
    for folder in (*places, *(place / "embeds" for place in places)):
        for form in _EMBEDDING_FORMS:
            name = f"model.embed_tokens.weight{form}"
            found = [file for file in files if file.parent == folder and file.name.endswith(name)]
            ours = [file for file in found if file.name in (name, f"{build.prefix}.{name}")]
            if ours or len(found) == 1:
                return (ours or found)[-1]
    return None


_SPEAKS = "It turns text into speech, which axllm does not do."
# Their layers would load, as a chat model's do. By a pattern of a path in lower case.
_OTHER_STACKS = {
    r"cosy.?voice|llm\.speech_embedding": f"CosyVoice. {_SPEAKS}",
    r"qwen3.?tts": f"Qwen3-TTS. {_SPEAKS}",
    r"t3_speech_head": f"Chatterbox. {_SPEAKS}",
    r"lm_s8/qwen3_p8_l": f"Hojo-TTS. {_SPEAKS}",
    r"(base|residual)_lm-axmodels/": f"VoxCPM. {_SPEAKS}",
    r"whisper_encoder_vq_adaptor": "MOSS-Transcribe. Of speech models, axllm runs Whisper and Qwen3-ASR.",
    r"qwen2_5_omni": "Qwen2.5-Omni, whose encoders and voice axllm does not run.",
    r"janus_pro": "Janus-Pro, whose picture models axllm does not run.",
    r"locateanything": "LocateAnything, whose image encoder axllm does not run.",
    r"jina_(embeddings_)?v5_omni": "Jina's multimodal embedding model, whose tasks and encoders axllm does not know.",
    r"text_encoder_axmodel/": "a model that draws pictures, such as Z-Image. Its layers only read the prompt.",
}


def refuse_other_stacks(name: str, paths: Iterable[str]) -> None:
    """The models that are made of a language model's layers, but for a job that we do not do."""
    text = "\n".join(paths).lower()
    for pattern, what in _OTHER_STACKS.items():
        if re.search(pattern, text):
            raise ModelError(f"{name} is {what} Run it with the vendor's program.")


_WHAT_RUNS = "axllm runs models compiled to .axmodel files, and simulates safetensors checkpoints."
_GGUF = f"a GGUF file, which is for llama.cpp. {_WHAT_RUNS}"
# By a pattern of the name in lower case. A repository often has several formats, so the likeliest cause comes first.
_FORMATS = {
    ("adapter_model.*",): "a LoRA adapter, not a whole model. Name its base model, and pass the adapter to --adapter.",
    ("*.axmodel",): "compiled for an Axera chip, but is no language model's layer. Run it with its own program.",
    ("pytorch_model*.bin", "*.pth", "*.pt"): "a file of pickled PyTorch weights. Convert them to safetensors.",
    ("*.gguf",): _GGUF,
    ("*.rkllm", "*.rknn"): f"compiled for a Rockchip NPU. {_WHAT_RUNS}",
    ("*.onnx",): f"an ONNX model. {_WHAT_RUNS}",
    ("*.zip", "*.7z", "*.tar", "*.tar.*", "*.tgz", "*.deb"): "an archive. Unpack it, and name the folder.",
}


def other_format(files: Iterable[PurePath]) -> str | None:
    """A sentence on what these files are instead, if their names tell."""
    names = {file: PurePath(file.name.lower()) for file in sorted(files) if not is_text_model(file)}
    for patterns, what in _FORMATS.items():
        for file, name in names.items():
            if any(map(name.match, patterns)):
                return f"{file} is {what}"
    return None


def refuse_file(path: Path) -> None:
    """For what the user named. Ollama keeps its GGUF files under their hashes, so the first bytes count too."""
    if not path.is_file() or path.suffix == ".axmodel":
        return
    if problem := other_format([path]):
        raise ModelError(problem)
    with open(path, "rb") as file:
        if file.read(4) == b"GGUF":
            raise ModelError(f"{path} is {_GGUF}")


def check_file(path: Path) -> None:
    try:
        with open(path, "rb") as file:
            start = file.read(40)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Download or copy it again.") from error
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file. Run 'git lfs pull' there, or use 'axllm pull'.")
    if not start:
        raise ModelError(f"{path} is truncated at 0 bytes. Download or copy it again.")
