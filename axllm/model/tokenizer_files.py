"""Where a compiled model's tokenizer lies."""

import filecmp
from pathlib import Path

from axllm.errors import ModelError
from axllm.model.builds import for_chip
from axllm.model.config import Config
from axllm.model.families import Family, tokenizer_advice
from axllm.model.other_formats import refuse_file

_MARKERS = ("tokenizer.json", "vocab.json", "tokenizer.model")
_CONTENT = (*_MARKERS, "merges.txt", "tokenizer_config.json", "chat_template.jinja")


def is_tokenizer_folder(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MARKERS)


def named_tokenizer(path: Path) -> Path:
    """What --tokenizer means. Any file of a Hugging Face checkpoint stands for its folder."""
    if path.is_dir():
        return path
    refuse_file(path)
    if path.name in (*_CONTENT, "config.json") or path.suffix == ".safetensors":
        return path.parent
    if path.suffix in (".json", ".model"):
        raise ModelError(
            f"{path} is not read under that name. If it is a tokenizer, call it tokenizer{path.suffix}, "
            "and give --tokenizer its folder."
        )
    return path


def find_tokenizer(places: list[Path], vendor: Config, chip: str | None, family: Family | None) -> Path:
    """The nearest tokenizer: Hugging Face's if it is as near, since that has the true template.

    `places` are the build's folder and those above it in its repository.
    """
    build, *above = places
    twin = build.parent / build.name.removesuffix("_axmodel")
    for folder in (build, twin, *above):
        if is_tokenizer_folder(folder):
            return folder
    if named := _named_in_config(vendor):
        if named.is_dir() or (family and family.text_file_verified):
            return named
        folders = [path for path in _contents(named.parent) if is_tokenizer_folder(path)]
        return folders[0] if len(folders) == 1 else named
    for folder in places:
        contents = _contents(folder)
        found = [path for path in contents if is_tokenizer_folder(path)]
        found = found or [path for path in contents if _looks_like_vocabulary(path)]
        if found:
            return _choose(found, chip)
    raise ModelError(f"No tokenizer was found in {places[-1]}. {tokenizer_advice(family)}")


def _named_in_config(vendor: Config) -> Path | None:
    paths = (vendor.file(key) for key in ("url_tokenizer_model", "filename_tokenizer_model"))
    return next((path for path in paths if path and (is_tokenizer_folder(path) or _is_vocabulary_file(path))), None)


def _contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _looks_like_vocabulary(path: Path) -> bool:
    return _is_vocabulary_file(path) and ("tokenizer" in path.name or path.suffix == ".tiktoken")


def _is_vocabulary_file(path: Path) -> bool:
    return path.suffix in (".txt", ".tiktoken") and path.is_file()


def _choose(found: list[Path], chip: str | None) -> Path:
    names = for_chip([path.name for path in found], chip)
    first, *others = [path for path in found if path.name in names]
    if not all(_same(first, other) for other in others):
        raise ModelError(
            f"There are several tokenizers in {first.parent}: {', '.join(names)}. Choose one with --tokenizer."
        )
    return first


def _same(one: Path, other: Path) -> bool:
    if one.is_file():
        return filecmp.cmp(one, other, shallow=False)
    present = [name for name in _CONTENT if (one / name).exists() or (other / name).exists()]
    return filecmp.cmpfiles(one, other, present, shallow=False)[0] == present
