"""`axllm cache`: build, list, verify and convert stored prompt caches."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from axllm.api.engine import Engine
from axllm.api.precompute import export_vendor, import_vendor
from axllm.api.settings import Settings
from axllm.base.errors import CacheError, InputError
from axllm.base.files import read_prompt
from axllm.base.messages import Message, parse_tools, with_pictures, with_system
from axllm.base.options import Options
from axllm.cache.disk import tidy_system_prompt
from axllm.cache.file import Entry, read_entry
from axllm.cache.identity import Identifier, why_foreign
from axllm.cache.store import Store, named_directory, open_store
from axllm.cache.vendor import VendorCache, check_format_holds
from axllm.chat.loading import load_text
from axllm.chat.template import ChatTemplate
from axllm.cli import terminal
from axllm.cli.chat import load_chat
from axllm.cli.flags import Flags
from axllm.model.adapters import open_adapter
from axllm.runtime.backends import computed_by
from axllm.runtime.slot import common_prefix
from axllm.tokenizer.tokenizer import Tokenizer

_EXCERPT = 40  # characters


def build(flags: Flags) -> None:
    prompts: list[str | None] = [*flags.system, *(read_prompt(path, flags.encoding) for path in flags.system_file)]
    options, pictures = flags.options(), flags.pictures()
    examples = load_chat(flags.messages, flags.encoding) if flags.messages else []
    if pictures and not examples:  # they begin the user's first turn
        examples = [Message("user", "")]
    examples = with_pictures(examples, pictures)
    notes = dict(item.split("=", 1) for item in flags.metadata if "=" in item)
    if len(notes) != len(flags.metadata):
        raise InputError("--metadata takes KEY=VALUE, and each KEY once.")
    if flags.name is not None and len(prompts) > 1:
        raise InputError("--name names one cache. Give one system prompt with it.")
    with flags.load() as llm:
        if not (prompts or examples or "tools" in options or llm.engine.model.system_prompt):
            raise InputError("Give --system-file, --system, --tools, --messages or --image: there is nothing to store.")
        for prompt in prompts or [None]:
            with terminal.progress_bar("Reading") as progress:
                path = llm.precompute(
                    prompt, name=flags.name, messages=examples, metadata=notes, progress=progress, **options
                )
            terminal.say(f"{path}\n")


def rm(flags: Flags) -> None:
    if bool(flags.ids) == flags.all:
        raise InputError("Name the caches to remove, or pass --all.")
    store = open_store(flags.cache_dir)
    paths = store.cache_files() if flags.all else [path for name in flags.ids for path in store.find(name)]
    store.remove(paths)
    if flags.json:
        terminal.print_json({"removed": [path.stem for path in paths]})
    else:
        terminal.note(f"Removed {len(paths)} from {store.directory}.")


def list_caches(flags: Flags) -> None:
    store = open_store(flags.cache_dir)
    entries = [_facts(path, found) for path, found in sorted(store.scan().items())]
    if flags.json:
        terminal.print_json(entries)
    elif not entries:
        terminal.note(_why_empty(store))
    else:
        headings = ("id", "name", "model", "tokens", "snapshots", "MiB", "kind", "created (UTC)", "metadata", "prompt")
        terminal.print_table(headings, (_table_row(entry, entries) for entry in entries))


def _why_empty(store: Store) -> str:
    return f"{store.problem() or f'There are no caches in {store.directory}'}."


def _table_row(entry: dict[str, Any], entries: list[dict[str, Any]]) -> tuple[object, ...]:
    if "problem" in entry:
        return (entry["id"], "", "", "", "", "", "damaged", "", "", entry["problem"])
    return (
        entry["id"],
        entry["name"] or "",
        entry["model"],
        entry["tokens"],
        len(entry["snapshots"]),
        f"{entry['bytes'] / 2**20:.1f}",
        "built" if entry["pinned"] else "implicit",
        entry["created"][:16].replace("T", " "),
        json.dumps(entry["metadata"], ensure_ascii=False) if entry["metadata"] else "",
        _excerpt(entry, entries),
    )


def _facts(path: Path, found: Entry | CacheError) -> dict[str, Any]:
    facts: dict[str, Any] = {"id": path.stem, "path": str(path)}
    if isinstance(found, CacheError):
        return facts | {"problem": str(found)}
    facts |= {key: found.fields[key] for key in ("model", "created", "text")}
    facts |= {key: getattr(found, key) for key in ("name", "pinned", "system", "identity", "metadata")}
    facts |= {"version": int(found.fields["version"]), "bytes": path.stat().st_size}
    return facts | {"tokens": len(found.tokens), "snapshots": list(found.states)}


def _excerpt(entry: dict[str, Any], entries: list[dict[str, Any]]) -> str:
    """A listed prompt's first words. If another prompt begins with the same, also the place where the two part."""
    start, text = _first_words(entry), entry["text"]
    alike = [other["text"] for other in entries if "text" in other and _first_words(other) == start]
    partings = [_common_length(text, other) for other in alike if other != text]
    return f"{start} ... {_around(text, max(partings))}" if partings else start


def _first_words(entry: dict[str, Any]) -> str:
    return " ".join((entry["system"] or entry["text"])[: 10 * _EXCERPT].split())[:_EXCERPT]


def _common_length(one: str, other: str) -> int:
    return common_prefix([*map(ord, one)], [*map(ord, other)])


def _around(text: str, at: int) -> str:
    return text[max(0, at - _EXCERPT // 4) :][:_EXCERPT].replace("\n", "\\n")


def verify(flags: Flags) -> int:
    store = open_store(flags.cache_dir)
    results = verify_entries(store, flags.model, Settings(**flags.settings()), flags.adapter, flags.system_prompt())
    if flags.json:
        terminal.print_json(results)
    elif not results:
        terminal.note(_why_empty(store))
    else:
        terminal.print_table(("id", "status", "reason"), ((x["id"], x["status"], x["reason"] or "") for x in results))
    statuses = {result["status"] for result in results}
    is_unusable = bool(named_directory(flags.cache_dir) and store.problem())
    return int("damaged" in statuses or statuses == {"miss"} or is_unusable)


def verify_entries(
    store: Store, name: str | None, settings: Settings, adapter: str | None, system: str | None = None
) -> list[dict[str, Any]]:
    """Needs only the model's files, so it also works where there is no device. `system` is the prompt to serve."""
    identity = text = None
    if name:
        model = settings.locate(name)
        adapter = adapter or model.default_adapter
        opened = open_adapter(adapter, model.adapters, len(model.windows)) if adapter else None
        identity = Identifier(model, computed_by(model, settings.weights)).identity(opened)
        text = (*load_text(model, settings.today(), settings.trust_remote_code)[:2], model.thinking)
    elif adapter:
        raise InputError("--adapter can be checked only with a MODEL.")

    def judge(found: Entry | CacheError) -> tuple[str, str | None]:
        if isinstance(found, CacheError):
            return "damaged", str(found)
        try:
            found.verify()
        except CacheError as error:
            return "damaged", str(error)
        reason = (identity and why_foreign(found.identity, identity)) or (text and _why_stale(found, *text))
        if not reason and system is not None:
            reason = _why_other_prompt(found, system, text[0] if text else None)
        return ("miss", reason) if reason else ("ok", None)

    results = ((path.stem, *judge(found)) for path, found in sorted(store.scan().items()))
    return [dict(zip(("id", "status", "reason"), result, strict=True)) for result in results]


def _why_other_prompt(entry: Entry, system: str, tokenizer: Tokenizer | None) -> str | None:
    """Where `system` parts from the entry's system prompt, and what that costs."""
    text, stored = entry.fields["text"], entry.system
    if not stored:  # a template that trims the prompt hides its place
        return None if system.strip() and system.strip() in text else "it does not hold this system prompt"
    if stored == system or (entry.pinned and tidy_system_prompt(stored) == tidy_system_prompt(system)):
        return None
    at = _common_length(stored, system)
    line, column = stored.count("\n", 0, at) + 1, at - stored.rfind("\n", 0, at)
    reason = (
        f"the system prompts part at line {line}, column {column}: "
        f'it has "{_around(stored, at)}", and yours has "{_around(system, at)}"'
    )
    if tokenizer:
        before, _, after = text.partition(stored)
        shared = common_prefix(tokenizer.encode(before + tokenizer.escape(system) + after), entry.tokens)
        reason += f". {entry.usable(shared)} of its {len(entry.tokens)} tokens are reused"
        if entry.usable(shared) < shared:
            reason += (
                f": {shared} match, but this model has recurrent layers and can go on only from a snapshot, "
                f"which this cache has after {' and '.join(map(str, entry.states))} tokens"
            )
    return reason


def _why_stale(entry: Entry, tokenizer: Tokenizer, template: ChatTemplate, thinking: bool | None) -> str | None:
    """Whether chats with its system prompt still begin with its tokens. It may have been built with any tools."""

    def render(system: str, tool: str) -> list[int]:
        messages = with_system([Message("user", "Ask")], system)
        tools = parse_tools([{"name": tool, "description": tool, "parameters": {}}]) if tool else None
        return tokenizer.encode(template.render(messages, tools, thinking))

    if not entry.system:
        return None
    matched, tokens = 0, entry.tokens.copy()
    for tools in (("", ""), ("a", "b")):
        with suppress(InputError):  # a template may refuse these tools
            ids = render(entry.system, tools[0])
            if entry.salt_hash:  # which has replaced its first token
                tokens[0] = ids[0]
            certain = min(common_prefix(ids, render(f"{entry.system}7", tools[1])), len(entry.tokens))
            if (shared := common_prefix(ids, tokens)) >= certain:
                return None
            matched = max(matched, shared)
    return (
        f"chats now begin with only {matched} of its {len(entry.tokens)} tokens: "
        "the template, the tokenizer or the date (see --date) differs"
    )


def import_folder(flags: Flags) -> None:
    source = VendorCache(flags.folder)
    with flags.load() as llm:
        terminal.say(f"{import_vendor(llm.engine, source)}\n")


def export_folder(flags: Flags) -> None:
    system = flags.system_prompt()
    if system is not None and flags.id:
        raise InputError("Give --id or a system prompt, not both.")
    with flags.load() as llm:
        if system is None:
            system = _stored_system_prompt(llm.engine, flags.id)
        export_vendor(llm.engine, system, flags.folder, flags.format)
    terminal.say(f"{flags.folder}\n")


def _stored_system_prompt(engine: Engine, name: str | None) -> str:
    """That of the named cache, or of the only one that this model has, for export."""
    check_format_holds(engine.layout)
    store = engine.store
    entries = [read_entry(store.find(name)[0])] if name else store.entries()
    if name and (reason := engine.why_miss(entries[0])):
        raise InputError(f"The cache {name} does not suit this model: {reason}.")
    entries = [entry for entry in entries if entry.system and not engine.why_miss(entry)]
    prompts = {entry.system for entry in entries}
    if len(prompts) != 1:
        way = "Choose with --id or --system-file" if prompts else "Give one with --system-file"
        raise InputError(f"{len(prompts)} stored system prompts suit this model. {way}.")
    system = prompts.pop()
    alone = engine.requests.opening(with_system([], system), Options()).ids
    if min(len(entry.tokens) for entry in entries) > len(alone):
        raise InputError(
            "This cache has tools or example turns, and the vendor's folders hold only a system prompt. "
            "To export that alone, give it with --system-file."
        )
    return system
