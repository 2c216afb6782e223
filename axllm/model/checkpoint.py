"""The weights of a Hugging Face checkpoint or PEFT adapter, without torch."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from axllm.base.errors import ModelError
from axllm.base.tensors import StoredTensor, UnsupportedType, read_header
from axllm.model.builds import check_file
from axllm.model.config import Config
from axllm.model.families import find_family

EMBEDDINGS = "model.embed_tokens.weight"
COMPARED_ROWS = 8  # of the embedding table, to tell whether a build was compiled from a checkpoint
_TEXT_MODEL = re.compile(r"language_model\.|text_model\.|^thinker\.")
_WITHOUT_HEAD = re.compile(r"^(?=embed_tokens|layers\.|norm\.)")  # the start of a name that lacks `model.`


def weight_files(folder: Path) -> list[Path]:
    for whole in (folder / "model.safetensors", *sorted(folder.glob("gptq_model-*[0-9]g.safetensors"))):
        if whole.exists():  # the second name is AutoGPTQ's
            return [whole]
    shards = Config.read(folder / "model.safetensors.index.json").section("weight_map")
    return sorted({path for name in shards.values if (path := shards.file(name))})


def embedding_tensors(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """Works on a quantised checkpoint too, whose other tensors we cannot read."""
    tensors = read_tensors(files, "embed_tokens.weight")
    if EMBEDDINGS in tensors:
        _refuse_quantised(EMBEDDINGS, tensors[EMBEDDINGS])
    return tensors


def checked_tensor(
    tensors: Mapping[str, StoredTensor], name: str, shape: tuple[int, ...], folder: Path
) -> StoredTensor:
    """A weight of the checkpoint in `folder`, with the `shape` that its config implies."""
    if name in tensors:
        _refuse_quantised(name, tensors[name])
    found = tensors[name].shape if name in tensors else "missing"
    if found != shape:
        raise ModelError(f"In {folder}, {name} is {found}, but config.json implies {shape}.")
    return tensors[name]


def _refuse_quantised(name: str, tensor: StoredTensor) -> None:
    if tensor.dtype.kind in "iu":
        raise ModelError(f"Cannot use {tensor.path}: {name} is quantised. Use the original weights.")


def is_headless(files: Iterable[Path]) -> bool:
    """Whether the model was saved without its output head, as embedding models are."""
    return "embed_tokens.weight" in _stored_tensors(files, "embed_tokens.weight")


def norm_offset(config: Config) -> int:
    """What a family adds to the stored weights of its norms."""
    family = find_family(config.value("model_type", ""))
    return family.norm_offset if family else 0


def read_tensors(files: Iterable[Path], ending: str = "") -> dict[str, StoredTensor]:
    """By their names in a text model with a head. One with vision keeps them a level down, one without a level up."""
    stored = _stored_tensors(files, ending)
    return {_WITHOUT_HEAD.sub("model.", _TEXT_MODEL.sub("", name)): tensor for name, tensor in stored.items()}


def _stored_tensors(files: Iterable[Path], ending: str) -> dict[str, StoredTensor]:
    tensors = {}
    for path in files:
        check_file(path)
        try:
            with open(path, "rb") as file:
                tensors.update(read_header(file, path, ending)[0])
        except UnsupportedType as error:
            raise ModelError(f"Cannot use {path}: {error}. If it is quantised, use the original weights.") from error
        except ValueError as error:
            raise ModelError(f"Cannot use {path}: {error}. Download or copy it again.") from error
    return tensors
