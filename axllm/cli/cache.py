"""`axllm cache`: build, check, list, verify and convert stored prompt caches."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from axllm.api.engine import Engine
from axllm.api.precompute import export_vendor, import_vendor
from axllm.api.settings import Settings
from axllm.base.errors import CacheError, InputError
from axllm.base.files import read_prompt
from axllm.base.messages import Message, count_instructions, parse_tools, with_pictures, with_system
from axllm.base.options import Options, check_options
from axllm.base.tensors import Array
from axllm.cache.disk import stored_spelling, tidy_system_prompt, why_damaged
from axllm.cache.file import Entry, Identity, read_entry
from axllm.cache.identity import Identifier, why_foreign
from axllm.cache.store import Store, check_name, named_directory, open_store
from axllm.cache.vendor import VendorCache, check_format_holds
from axllm.chat.loading import load_text
from axllm.chat.template import ChatTemplate
from axllm.cli import terminal
from axllm.cli.chat import load_chat
from axllm.cli.flags import Flags
from axllm.model.adapters import open_adapter
from axllm.model.description import Model
from axllm.runtime.backends import computed_by
from axllm.runtime.slot import Prompt, common_prefix, salt_digest
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.vision.reader import family_of

_EXCERPT = 40  # characters


@dataclass(frozen=True)
class _Wanted:
    """The caches that the flags of `build` and `check` describe: one for each system prompt."""

    prompts: list[str | None]
    examples: list[Message]
    options: dict[str, Any]
    metadata: dict[str, str]
    name: str | None

    @classmethod
    def read(cls, flags: Flags) -> "_Wanted":
        prompts = [*flags.system, *(read_prompt(path, flags.encoding) for path in flags.system_file)]
        options, pictures = flags.options(), flags.pictures()
        examples = load_chat(flags.messages, flags.encoding) if flags.messages else []
        if pictures and not examples:  # they begin the user's first turn
            examples = [Message("user", "")]
        if prompts and count_instructions(examples):
            raise InputError("The example messages begin with a system prompt of their own. Give only one.")
        notes = dict(item.split("=", 1) for item in flags.metadata if "=" in item)
        if len(notes) != len(flags.metadata):
            raise InputError("--metadata takes KEY=VALUE, and each KEY once.")
        if flags.name is not None:
            check_name(flags.name)
            if len(prompts) > 1:
                raise InputError("--name names one cache. Give one system prompt with it.")
        return cls(prompts or [None], with_pictures(examples, pictures), options, notes, flags.name)

    def refuse_if_empty(self, model: Model) -> None:
        if self.prompts == [None] and not (self.examples or "tools" in self.options or model.system_prompt):
            raise InputError("Give --system-file, --system, --tools, --messages or --image: there is nothing to store.")


def build(flags: Flags) -> None:
    wanted = _Wanted.read(flags)
    with flags.load() as llm:
        wanted.refuse_if_empty(llm.engine.model)
        store = partial(llm.precompute, name=wanted.name, messages=wanted.examples, metadata=wanted.metadata)
        for prompt in wanted.prompts:
            with terminal.progress_bar("Reading") as progress:
                path = store(prompt, progress=progress, **wanted.options)
            terminal.say(f"{path}\n")


def check(flags: Flags) -> int:
    """Text needs only the model's files, so a PC can check what a board has built."""
    wanted, store, settings = _Wanted.read(flags), open_store(flags.cache_dir), Settings(**flags.settings())
    model = settings.locate(flags.model)
    wanted.refuse_if_empty(model)
    identity = _identity(model, settings, flags.adapter)
    reserved = family.reserved if (family := family_of(model)) else ()
    tokenizer, template, _ = load_text(model, settings.today(), settings.trust_remote_code, reserved)
    options = check_options(wanted.options, {"enable_thinking": model.thinking})
    ours = [entry for entry in store.entries() if not why_foreign(entry.identity, identity)]
    status = 0
    for prompt in wanted.prompts:
        messages = with_system(with_system(wanted.examples, prompt), model.system_prompt)
        system = None
        if messages and messages[0].role == "system":
            system = stored_spelling(messages[0].text, options.cache_salt, ours)
            messages = [replace(messages[0], content=system), *messages[1:]]
        if any(message.media for message in messages):
            keys = _keys_with_pictures(flags, messages)
        else:
            keys = _keys_of_text(tokenizer, template, messages, options)
        reasons = {
            path: _why_no_hit(found, keys, identity, wanted, system, options.cache_salt)
            for path, found in sorted(store.scan().items())
        }
        if hits := [path for path, reason in reasons.items() if not reason]:
            terminal.say(f"hit: all {len(keys)} tokens come from {hits[0]}\n")
            continue
        status = 1
        terminal.say(f"miss: no cache in {store.directory} has all {len(keys)} tokens. Run 'axllm cache build'.\n")
        for line in [f"{path.stem}: {reason}" for path, reason in reasons.items()] or [_why_empty(store)]:
            terminal.say(f"  {line}\n")
    if template.follows_clock:
        terminal.note("This model's template prints the date, so a hit today is a miss tomorrow. --date pins it.")
    return status


def _keys_of_text(tokenizer: Tokenizer, template: ChatTemplate, messages: list[Message], options: Options) -> Array:
    """What two chats that begin with these messages share."""
    chats = ([*messages, Message("user", word)] for word in ("Ask", "7"))
    one, other = (tokenizer.encode(template.render(chat, options.tools, options.enable_thinking)) for chat in chats)
    if not (shared := common_prefix(one, other)):
        raise InputError("With this template, conversations share no opening that could be stored.")
    return Prompt.from_ids(one[:shared]).salted(options.cache_salt).keys


def _keys_with_pictures(flags: Flags, messages: list[Message]) -> Array:
    """Only the loaded encoder knows how many rows a picture takes."""
    with flags.load() as llm:
        requests, options = llm.engine.requests, llm.engine.options(flags.options())
        return requests.prompt(requests.opening(messages, options), options.cache_salt).keys


def _why_no_hit(
    found: Entry | CacheError, keys: Array, identity: Identity, wanted: _Wanted, system: str | None, salt: str | None
) -> str | None:
    if isinstance(found, CacheError):
        return str(found)
    if wanted.name not in (None, found.name):
        return f"its name is not {wanted.name!r}"
    if reason := why_foreign(found.identity, identity):
        return reason
    if not found.pinned:
        return "it was not built, and may be evicted"
    if found.salt_hash != salt_digest(salt).hex():
        return "it has another salt"
    if (reused := found.usable(common_prefix(found.tokens, keys))) < len(keys):
        cause = _why_other_prompt(found, system, None) if system else None
        return f"{cause or 'the tools, the examples, the template or the date differ'}. It supplies {reused} tokens"
    if wanted.metadata not in ({}, found.metadata):
        return "it has other metadata"
    return why_damaged(found)


def _identity(model: Model, settings: Settings, adapter: str | None) -> Identity:
    """What a cache for this model must have. No device is opened."""
    adapter = adapter or model.default_adapter
    opened = open_adapter(adapter, model.adapters, len(model.windows)) if adapter else None
    return Identifier(model, computed_by(model, settings.weights)).identity(opened)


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
        identity = _identity(model, settings, adapter)
        text = (*load_text(model, settings.today(), settings.trust_remote_code)[:2], model.thinking)
    elif adapter:
        raise InputError("--adapter can be checked only with a MODEL.")

    def judge(found: Entry | CacheError) -> tuple[str, str | None]:
        if isinstance(found, CacheError):
            return "damaged", str(found)
        if damage := why_damaged(found):
            return "damaged", damage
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
