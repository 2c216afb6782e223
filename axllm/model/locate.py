"""From what the user typed (a folder, a model's name, a hub id) to a described model."""

import os
from pathlib import Path

from axllm.base.errors import ModelError
from axllm.model import downloads, store
from axllm.model.builds import refuse_file
from axllm.model.description import Model, Progress
from axllm.model.encoder_files import with_encoder
from axllm.model.folder import DetectChip, describe_any, is_tokenizer_folder, named_tokenizer
from axllm.model.speech import WhisperFiles, check_use, speech_kind


def locate(
    name: str,
    tokenizer: str | None,
    build: str | None,
    chip: DetectChip,
    progress: Progress | None = None,
    encoder: str | None = None,
    final_norm: bool = True,
    wants_speech: bool | None = None,
) -> Model | WhisperFiles:
    """With `wants_speech`, a model of the other kind is refused, and not downloaded."""

    def described(folder: Path, name: str) -> Model | WhisperFiles:
        model = describe_any(folder, name, tokens, build, chip)
        if encoder and isinstance(model, Model):
            model.vision = with_encoder(model.vision, encoder)
        return model

    def suited(model: Model | WhisperFiles) -> Model | WhisperFiles:
        check_use(model.name, isinstance(model, WhisperFiles) or model.hears, wants_speech)
        return model

    def refuse_speech(folder: Path) -> None:
        """At once, so that nobody is asked to choose or repair a build that is of no use."""
        if wants_speech is False:
            check_use(name, bool(speech_kind(folder)), wants_speech)

    try:
        local = _local(name, store.models_dirs())
        tokens = _tokenizer(tokenizer, local, progress, final_norm) if tokenizer else None
        if local:
            refuse_file(local)
            store.remember(local)
            folder = local if local.is_dir() else local.parent
            refuse_speech(folder)
            return suited(described(folder, local.name))
        repo = name if store.is_repo_id(name) else store.repo_called(name)
        if not repo or name.startswith("models/"):
            raise ModelError(f"No model '{name}': it is not a folder, a name that 'axllm list' shows, or a hub id.")
        lacking = ""
        for folder in store.downloaded(repo):
            store.remember(folder)
            refuse_speech(folder)
            try:
                model = described(folder, name)
            except ModelError as error:  # an interrupted download, or another build's: fetch the rest
                lacking = f"\nWhat is here already will not do: {error}"
            else:
                return suited(model)
        try:
            folder = downloads.pull(
                repo, build, chip, progress, encoder=encoder, final_norm=final_norm, wants_speech=wants_speech
            )
        except ModelError as error:
            raise ModelError(f"{error}{lacking}") from error
        return suited(described(folder, name))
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
