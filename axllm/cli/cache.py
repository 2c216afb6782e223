"""`axllm cache`: stored prompt caches."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from axllm.base.errors import InputError
from axllm.cli import flags

if TYPE_CHECKING:
    from axllm.base.messages import Message
    from axllm.base.pictures import Picture
    from axllm.cache.store import Store


@click.group()
def cache() -> None:
    """Build, list, verify and convert stored prompt caches."""


@cache.command()
@click.argument("model", type=flags.MODEL)
@click.option("--system", multiple=True, help="A system prompt. Can be repeated.")
@click.option("--system-file", multiple=True, type=flags.FILE, help="A file with one. Can be repeated.")
@click.option("--messages", type=flags.FILE, help="A JSON file with example turns that follow the system prompt.")
@click.option("--metadata", multiple=True, metavar="KEY=VALUE", help="Your own notes, kept in the file.")
@flags.encoding
@flags.image
@flags.prompting
@flags.loading
def build(
    model: str,
    system: tuple[str, ...],
    system_file: tuple[Path, ...],
    messages: Path | None,
    metadata: tuple[str, ...],
    **given: Any,
) -> None:
    """Compute system prompts and store them; without any, the model's own. Prints each file's path."""
    from axllm.base.files import read_prompt
    from axllm.cli.terminal import progress_bar, say

    prompts: list[str | None] = [*system, *(read_prompt(path, given["encoding"]) for path in system_file)]
    options, examples = flags.options(given), _examples(messages, flags.pictures(given), given["encoding"])
    notes = dict(item.split("=", 1) for item in metadata if "=" in item)
    if len(notes) != len(metadata):
        raise InputError("--metadata takes KEY=VALUE, and each KEY once.")
    with flags.load(model, given) as llm:
        if not (prompts or examples or "tools" in options or llm.engine.model.system_prompt):
            raise InputError("Give --system-file, --system, --tools, --messages or --image: there is nothing to store.")
        for prompt in prompts or [None]:
            with progress_bar("Reading") as progress:
                path = llm.precompute(prompt, messages=examples, metadata=notes, progress=progress, **options)
            say(f"{path}\n")


def _examples(path: Path | None, pictures: list["Picture"], encoding: str | None) -> list["Message"]:
    """The turns that follow the system prompt. Pictures without any begin the user's first."""
    from axllm.api.pictures import with_pictures
    from axllm.base.messages import Message
    from axllm.cli.repl import load_chat

    examples = load_chat(path, encoding) if path else []
    if pictures and not examples:
        examples = [Message("user", "")]
    return with_pictures(examples, pictures)


@cache.command("list")
@flags.cache_dir
@flags.as_json
def list_(cache_dir: Path | None, as_json: bool) -> None:
    """List the stored caches."""
    from axllm.cache.store import Store, cache_directory
    from axllm.cli import terminal
    from axllm.cli.cache_reports import excerpt, list_entries

    store = Store(cache_directory(cache_dir))
    entries = list_entries(store)
    if as_json:
        terminal.print_json(entries)
    elif not entries:
        terminal.note(_why_empty(store))
    else:
        rows = (
            (
                x["id"],
                x["model"],
                x["tokens"],
                len(x["snapshots"]),
                f"{x['bytes'] / 2**20:.1f}",
                "built" if x["pinned"] else "implicit",
                x["created"][:16].replace("T", " "),
                json.dumps(x["metadata"], ensure_ascii=False) if x["metadata"] else "",
                excerpt(x, entries),
            )
            if "problem" not in x
            else (x["id"], "", "", "", "", "damaged", "", "", x["problem"])
            for x in entries
        )
        headings = ("id", "model", "tokens", "snapshots", "MiB", "kind", "created (UTC)", "metadata", "prompt")
        terminal.print_table(headings, rows)


def _why_empty(store: "Store") -> str:
    return f"{store.problem() or f'There are no caches in {store.directory}'}."


@cache.command()
@click.argument("model", type=flags.MODEL, required=False)
@flags.as_json
@flags.adapter
@flags.system
@flags.loading
def verify(model: str | None, as_json: bool, adapter: str | None, **given: Any) -> int:
    """Check every cache's checksums, and with MODEL say why one would miss.

    With a system prompt, show where each cache parts from it.
    The status is 1 if a cache is damaged, if there are caches and none suits, or if the named directory cannot be read.
    """
    from axllm.api.settings import Settings
    from axllm.cache.store import Store, cache_directory, named_directory
    from axllm.cli import terminal
    from axllm.cli.cache_reports import verify_entries

    terminal.show_messages()
    store = Store(cache_directory(given["cache_dir"]))
    results = verify_entries(store, model, Settings(**flags.settings(given)), adapter, flags.system_prompt(given))
    if as_json:
        terminal.print_json(results)
    elif not results:
        terminal.note(_why_empty(store))
    else:
        terminal.print_table(("id", "status", "reason"), ((x["id"], x["status"], x["reason"] or "") for x in results))
    statuses = {result["status"] for result in results}
    is_unusable = bool(named_directory(given["cache_dir"]) and store.problem())
    return int("damaged" in statuses or statuses == {"miss"} or is_unusable)


@cache.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Remove every cache.")
@flags.cache_dir
@flags.as_json
def rm(ids: tuple[str, ...], everything: bool, cache_dir: Path | None, as_json: bool) -> None:
    """Remove caches by id, or by the start of one."""
    from axllm.cache.store import Store, cache_directory
    from axllm.cli import terminal

    if bool(ids) == everything:
        raise InputError("Name the caches to remove, or pass --all.")
    store = Store(cache_directory(cache_dir))
    paths = store.cache_files() if everything else [store.find(name) for name in ids]
    for path in paths:
        path.unlink(missing_ok=True)
    if as_json:
        terminal.print_json({"removed": [path.stem for path in paths]})
    else:
        terminal.note(f"Removed {len(paths)} from {store.directory}.")


@cache.command("import")
@click.argument("model", type=flags.MODEL)
@click.argument("folder", type=flags.FILE)
@flags.loading
def import_(model: str, folder: Path, **given: Any) -> None:
    """Store one of the vendor's cache folders, once it is proven to be MODEL's."""
    from axllm.api.precompute import import_vendor
    from axllm.cache.vendor import VendorCache
    from axllm.cli.terminal import say

    source = VendorCache(folder)
    with flags.load(model, given) as llm:
        say(f"{import_vendor(llm.engine, source)}\n")


@cache.command()
@click.argument("model", type=flags.MODEL)
@click.argument("folder", type=flags.FILE)
@click.option("--format", "kind", type=click.Choice(["cpp", "python"]), required=True, help="Which program reads it.")
@click.option("--id", "entry", help="The stored cache to export, if there are several.")
@flags.system
@flags.loading
def export(model: str, folder: Path, kind: str, entry: str | None, **given: Any) -> None:
    """Write a system prompt's cache as a folder for the vendor's programs."""
    from axllm.api.precompute import export_vendor
    from axllm.cli import terminal
    from axllm.cli.cache_reports import stored_system_prompt

    system = flags.system_prompt(given)
    if system is not None and entry:
        raise InputError("Give --id or a system prompt, not both.")
    with flags.load(model, given) as llm:
        engine = llm.engine
        export_vendor(engine, stored_system_prompt(engine, entry) if system is None else system, folder, kind)
    terminal.say(f"{folder}\n")
