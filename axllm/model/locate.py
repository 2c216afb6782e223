"""From what the user typed (a folder, a model's name, a hub id) to a described model."""

import os
from pathlib import Path

from axllm.base.errors import ModelError
from axllm.model import downloads, store
from axllm.model.builds import refuse_file
from axllm.model.description import Model, Progress
from axllm.model.encoder_files import with_encoder
from axllm.model.folder import DetectChip, describe_any, is_tokenizer_folder, named_tokenizer
from axllm.model.speech import WhisperFiles


def locate(
    name: str,
    tokenizer: str | None,
    build: str | None,
    chip: DetectChip,
    progress: Progress | None = None,
    encoder: str | None = None,
    final_norm: bool = True,
) -> Model | WhisperFiles:
    def described(folder: Path, name: str) -> Model | WhisperFiles:
        model = describe_any(folder, name, tokens, build, chip)
        if encoder and isinstance(model, Model):
            model.vision = with_encoder(model.vision, encoder)
        return model

    try:
        local = _local(name, store.models_dirs())
        tokens = _tokenizer(tokenizer, local, progress, final_norm) if tokenizer else None
        if local:
            refuse_file(local)
            store.remember(local)
            return described(local if local.is_dir() else local.parent, local.name)
        repo = name if store.is_repo_id(name) else store.repo_called(name)
        if not repo or name.startswith("models/"):
            raise ModelError(f"No model '{name}': it is not a folder, a name that 'axllm list' shows, or a hub id.")
        lacking = ""
        for folder in store.downloaded(repo):
            store.remember(folder)
            try:
                return described(folder, name)
            except ModelError as error:  # an interrupted download, or another build's: fetch the rest
                lacking = f"\nWhat is here already will not do: {error}"
        try:
            folder = downloads.pull(repo, build, chip, progress, encoder=encoder, final_norm=final_norm)
        except ModelError as error:
            raise ModelError(f"{error}{lacking}") from error
        return described(folder, name)
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or name}: {error.strerror}.") from error


def _local(name: str, parents: list[Path]) -> Path | None:
    # Not resolve(): the hub's cache names its files only in the symbolic links.
    paths = (Path(os.path.expanduser(name)), *(parent / name for parent in parents)) if name else ()
    return next((Path(os.path.abspath(path)) for path in paths if os.path.exists(path)), None)


def _tokenizer(name: str, model: Path | None, progress: Progress | None, final_norm: bool) -> Path:
    if path := _local(name, store.models_dirs() + ([model] if model else [])):
        return named_tokenizer(path)
    if not store.is_repo_id(name):
        raise ModelError(f"--tokenizer {name} is not a folder, a file or a hub id.")
    found = next(filter(is_tokenizer_folder, store.downloaded(name)), None)
    return found or downloads.pull(name, None, lambda: None, progress, weights=False, final_norm=final_norm)
