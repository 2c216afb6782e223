"""The commands that keep models: pull, list and rm."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from axllm.base.errors import InputError
from axllm.cli import flags


@click.command()
@click.argument("repo")
@flags.build
@flags.encoder
@flags.final_norm
def pull(repo: str, build: str | None, encoder: str | None, final_norm: bool | None) -> None:
    """Download one build of a model, into ./models if that exists. Prints its folder."""
    from axllm.cli import terminal
    from axllm.device.drivers import detect_chip
    from axllm.model import downloads as hub
    from axllm.model import store

    if not store.is_repo_id(repo):
        raise InputError(f"'{repo}' is not a hub id such as AXERA-TECH/Qwen3-0.6B.")
    terminal.show_messages()
    with terminal.progress_bar("Files") as progress:
        folder = hub.pull(repo, build, detect_chip, progress, encoder=encoder, final_norm=final_norm is not False)
    terminal.say(f"{folder}\n")


@click.command("list")
@flags.as_json
def list_models(as_json: bool) -> None:
    """List the models on this machine."""
    from axllm.cli import terminal
    from axllm.model import store

    models: list[dict[str, Any]] = []
    for model in store.stored_models():
        store.remember(model.folder)
        size = _total_bytes(store.files_under(model.folder))
        models.append({"name": model.name, "kind": model.kind, "bytes": size, "folder": str(model.folder)})
    if as_json:
        terminal.print_json(models)
    elif models:
        rows = ((x["name"], x["kind"] or "no weights", _mib(x["bytes"]), x["folder"]) for x in models)
        terminal.print_table(("name", "kind", "size", "folder"), rows)
    else:
        terminal.note("There are no models yet. Download one with: axllm pull AXERA-TECH/Qwen3-0.6B")


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=flags.MODEL)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def rm(models: tuple[str, ...], yes: bool) -> int:
    """Delete downloaded models, after asking. Your own files stay."""
    from axllm.cli import terminal
    from axllm.model.store import plan_removal, remove

    removals = {removal.folder: removal for removal in map(plan_removal, models)}
    if not yes and not sys.stdin.isatty():
        raise InputError("There is no terminal to ask on. Pass --yes to delete without asking.")
    declined = False
    for removal in removals.values():
        what = f"{removal.model.name} ({_mib(_total_bytes(removal.files))}) from {removal.folder}"
        if not yes and not click.confirm(terminal.printable(f"Delete {what}?"), err=True):
            declined = True
            continue
        remove(removal)
        terminal.note(f"Deleted {what}.")
        for file in removal.kept:
            terminal.note(f"Kept {file}, which was added or changed after the download.")
    return int(declined)


def _total_bytes(files: Iterable[Path]) -> int:
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
