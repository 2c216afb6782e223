"""Files that are made for other programs. They are refused by name, so that nobody downloads one again in vain."""

from collections.abc import Iterable
from pathlib import Path, PurePath

from axllm.errors import ModelError

_WHAT_RUNS = "axllm runs models compiled to .axmodel files, and simulates safetensors checkpoints."
_GGUF = f"a GGUF file, which is for llama.cpp. {_WHAT_RUNS}"
# By a pattern of the name in lower case. A repository often has several formats, so the likeliest cause comes first.
_FORMATS = {
    ("adapter_model.*",): "a LoRA adapter, not a whole model. Name its base model, and pass the adapter to --adapter.",
    ("pytorch_model*.bin", "*.pth", "*.pt"): "a file of pickled PyTorch weights. Convert them to safetensors.",
    ("*.gguf",): _GGUF,
    ("*.rkllm", "*.rknn"): f"compiled for a Rockchip NPU. {_WHAT_RUNS}",
    ("*.onnx",): f"an ONNX model. {_WHAT_RUNS}",
    ("*.zip", "*.7z", "*.tar", "*.tar.*", "*.tgz", "*.deb"): "an archive. Unpack it, and name the folder.",
}


def other_format(files: Iterable[PurePath]) -> str | None:
    """A sentence on what these files are instead, if their names tell."""
    names = {file: PurePath(file.name.lower()) for file in sorted(files)}
    for patterns, what in _FORMATS.items():
        for file, name in names.items():
            if any(map(name.match, patterns)):
                return f"{file} is {what}"
    return None


def refuse_file(path: Path) -> None:
    """For what the user named. Ollama keeps its GGUF files under their hashes, so the first bytes count too."""
    if not path.is_file():
        return
    if problem := other_format([path]):
        raise ModelError(problem)
    with open(path, "rb") as file:
        if file.read(4) == b"GGUF":
            raise ModelError(f"{path} is {_GGUF}")
