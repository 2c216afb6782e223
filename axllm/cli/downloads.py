"""`axllm pull`, `list` and `rm`: the models on this machine."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from axllm.base.errors import InputError, ModelError
from axllm.cli import terminal
from axllm.cli.flags import Flags
from axllm.model import store


def pull(flags: Flags) -> None:
    from axllm.device.drivers import detect_chip
    from axllm.model import downloads

    if not store.is_repo_id(flags.repo):
        raise InputError(f"'{flags.repo}' is not a hub id such as AXERA-TECH/Qwen3-0.6B.")
    final_norm = flags.final_norm is not False
    with terminal.progress_bar("Files") as progress:
        folder = downloads.pull(
            flags.repo, flags.build, detect_chip, progress, encoder=flags.encoder, final_norm=final_norm
        )
    terminal.say(f"{folder}\n")


def list_models(flags: Flags) -> None:
    models: list[dict[str, Any]] = []
    for model in store.stored_models():
        store.remember(model.folder)
        size = _total_bytes(store.files_under(model.folder))
        facts = {"name": model.name, "kind": model.kind, "speech": _speech_kind(model.folder)}
        models.append(facts | {"bytes": size, "folder": str(model.folder)})
    if flags.json:
        terminal.print_json(models)
    elif models:
        rows = ((x["name"], _kind_in_words(x), _mib(x["bytes"]), x["folder"]) for x in models)
        terminal.print_table(("name", "kind", "size", "folder"), rows)
    else:
        terminal.note("There are no models yet. Download one with: axllm pull AXERA-TECH/Qwen3-0.6B")


def _speech_kind(folder: Path) -> str | None:
    from axllm.model.speech import speech_kind

    try:
        return speech_kind(folder)
    except (ModelError, OSError):  # a damaged model is still listed, so that it can be removed
        return None


def _kind_in_words(model: dict[str, Any]) -> str:
    kind: str = model["kind"] or "no weights"
    return f"{kind}, speech" if model["speech"] else kind


def rm(flags: Flags) -> int:
    removals = {removal.folder: removal for removal in map(store.plan_removal, flags.models)}
    if not flags.yes and not sys.stdin.isatty():
        raise InputError("There is no terminal to ask on. Pass --yes to delete without asking.")
    declined = False
    for removal in removals.values():
        what = f"{removal.model.name} ({_mib(_total_bytes(removal.files))}) from {removal.folder}"
        if not flags.yes and not click.confirm(terminal.printable(f"Delete {what}?"), err=True):
            declined = True
            continue
        store.remove(removal)
        terminal.note(f"Deleted {what}.")
        for file in removal.kept:
            terminal.note(f"Kept {file}, which was added or changed after the download.")
    return int(declined)


def _total_bytes(files: Iterable[Path]) -> int:
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
