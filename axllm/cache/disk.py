"""One model's prefixes on disk: finding those that fit a prompt, and storing new ones."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from axllm.base.errors import CacheError
from axllm.base.tensors import Array
from axllm.cache.file import Entry, rows_are_finite, state_is_finite, write_entry
from axllm.cache.identity import Identifier, why_foreign
from axllm.cache.store import Store
from axllm.device.stack import Stack
from axllm.model.adapters import Adapter
from axllm.runtime.runner import CorruptCacheError
from axllm.runtime.slot import Prompt, Slot, common_prefix, salt_digest

CHANGING_END = 64  # tokens of a system prompt, such as a line with the time, that may differ from the stored ones
_NOTICEABLE = 32  # tokens; losing fewer is not worth a warning
_CANDIDATES = 8  # entries that are looked at for one prompt
_SAMPLES, _SAMPLE_TOKENS = 16, 6
LEAST_GAIN = 8  # all chats share their first few tokens, and those are not worth copying or waiting for
_NOT_FINITE = "The model computed NaN or infinity, so nothing was stored. 'axllm doctor MODEL' looks for the cause."

log = logging.getLogger(__name__)


class DiskCache:
    """`matches` runs in the scheduler's thread, so it never hashes the model. The rest runs in callers' threads."""

    def __init__(self, stack: Stack, model_name: str, identifier: Identifier, store: Store, is_named: bool) -> None:
        """`is_named` says that the caller chose the store's directory, and so expects it to exist."""
        self.store, self.identifier = store, identifier
        self._stack, self._model_name, self._is_named = stack, model_name, is_named
        self._reported: set[str | Path] = set()

    def prepare(self, keys: Array, adapter: Adapter | None, explain: bool = False) -> None:
        """Before a request, in its caller's thread: hash the model if an entry may fit.

        With `explain`, warn of what keeps the request from a cache that was meant for it.
        """
        if adapter:
            self.identifier.note_use(adapter)
        if not explain and self.identifier.known(adapter):
            return
        if explain and (self._is_named or os.path.exists(self.store.directory)) and (problem := self.store.problem()):
            self._report(f"{problem}, so no stored cache is used.")
        matches = self.store.matches(keys)
        try:
            if any(_is_worth_reading(entry, length, 0) and self._has_our_size(entry) for length, entry in matches):
                self.identifier.identity(adapter)
            if explain:
                self._warn_of_near_miss(matches, keys, adapter)
        except CacheError as error:
            self._report(str(error))

    def _warn_of_near_miss(self, matches: list[tuple[int, Entry]], keys: Array, adapter: Adapter | None) -> None:
        near = find_near_miss(matches, keys)
        if near and near.entry.path not in self._reported and not self.why_miss(near.entry, adapter):
            self._reported.add(near.entry.path)
            log.warning(
                "This prompt resembles the cache %s, but differs after %d of its %d tokens, so only %d are reused. "
                "Build the cache again. 'axllm cache check MODEL --system-file FILE' shows the difference.",
                *(near.entry.path, near.shared, len(near.entry.tokens), near.entry.usable(near.shared)),
            )

    def matches(self, slot: Slot, keys: Array) -> Iterator[tuple[int, Entry]]:
        """The usable entries that take the slot further towards `keys`, each with the length it reaches. Best first.

        With recurrent layers, the entry has a snapshot at that length.
        """
        misses = []
        for length, entry in self.store.matches(keys):
            if not _is_worth_reading(entry, length, len(slot)):
                continue
            if self._has_our_size(entry) and not self.identifier.known(slot.adapter):
                continue  # it was stored after `prepare`, and will serve the next request
            if reason := self.why_miss(entry, slot.adapter):
                misses.append(f"The cache {entry.path} fits this prompt but is not used: {reason}.")
            else:
                yield length, entry
        if misses:
            self._report(misses[0])

    def _report(self, problem: str) -> None:
        if problem not in self._reported:
            self._reported.add(problem)
            log.warning("%s", problem)

    def _has_our_size(self, entry: Entry) -> bool:
        layout = self._stack.layout
        widths = {layer: layout.specs[layer].kv_width for layer in layout.kv_layers}
        stored_sizes = [part.nbytes for part in next(iter(entry.states.values()), [])]
        return (entry.widths, stored_sizes) == (widths, layout.state_sizes)

    def why_miss(self, entry: Entry, adapter: Adapter | None) -> str | None:
        if not self._has_our_size(entry):  # known without hashing
            return "it is for a model of another size"
        return why_foreign(entry.identity, self.identifier.identity(adapter))

    def mostly_stored(self, keys: Sequence[int] | Array, adapter: Adapter | None) -> bool:
        """Then another file would buy little, as when only a clock line at the end has changed."""
        return any(
            4 * shared >= 3 * len(keys) and not self.why_miss(entry, adapter)
            for shared, entry in self.store.matches(keys)
        )

    def serving(self, keys: Array, adapter: Adapter | None, metadata: dict[str, Any]) -> Iterator[Entry]:
        """The sound, built caches that supply all these tokens, with this metadata if any is asked for."""
        for length, entry in self.store.matches(keys):
            fits = entry.pinned and length == len(keys) and metadata in ({}, entry.metadata)
            if fits and not self.why_miss(entry, adapter) and not why_damaged(entry):
                yield entry

    def spelling(self, system: str, salt: str | None) -> str:
        return stored_spelling(system, salt, filter(self._has_our_size, self.store.entries()))

    def prepare_to_save(self, adapter: Adapter | None) -> None:
        """Hash the model, and refuse a replaced file before any pass."""
        self.identifier.check_may_store(adapter)
        self.identifier.identity(adapter)

    def save(
        self,
        prompt: Prompt,
        adapter: Adapter | None,
        layers: Iterable[Array],
        snapshots: Mapping[int, list[Array]],
        text: str,
        pinned: bool,
        metadata: dict[str, Any],
        system: str,
        salt: str | None = None,
        name: str | None = None,
    ) -> Path:
        """`layers` gives the prompt's rows, `snapshots` its recurrent states by length. May raise StoreBusyError."""
        layout, keys = self._stack.layout, prompt.keys.tolist()
        self.identifier.check_may_store(adapter)
        identity = self.identifier.identity(adapter)
        if not all(state_is_finite(part) for state in snapshots.values() for part in state):
            raise CorruptCacheError(_NOT_FINITE)
        path = self.store.path_for(identity, keys, name)
        with self.store.writing(path, private=not pinned):
            if isinstance(older := self.store.scan().get(path), Entry):
                if not pinned:
                    return path  # another process was quicker, and may have pinned it
                if not older.pinned:
                    path.unlink()  # else the new file would inherit a mode that other users cannot read
            write_entry(
                path,
                keys,
                checked_rows(layers),
                [spec.kv_width for spec in layout.specs],
                snapshots,
                identity=identity,
                model=self._model_name,
                text=text,
                system=system,
                pinned=pinned,
                metadata=metadata,
                salt_hash=salt_digest(salt).hex(),
                name=name,
            )
            if name:
                self.store.remove([copy for copy in self.store.named(name) if not copy.samefile(path)])
        return path


def why_damaged(entry: Entry) -> str | None:
    """This reads all of it."""
    try:
        entry.verify()
    except CacheError as error:
        return str(error)
    return None


def stored_spelling(system: str, salt: str | None, entries: Iterable[Entry]) -> str:
    """The system prompt as a built cache has it, if one holds the same file, read in another way."""
    salt_hash, tidy = salt_digest(salt).hex(), tidy_system_prompt(system)
    built = [x for x in entries if x.pinned and x.salt_hash == salt_hash]
    alike = sorted(x.system for x in built if x.system and tidy_system_prompt(x.system) == tidy)
    return alike[0] if alike and system not in alike else system


def tidy_system_prompt(text: str) -> str:
    """Without what depends on the editor that saved a file and on the program that read it."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").strip("\n")


def _is_worth_reading(entry: Entry, length: int, held: int) -> bool:
    """A small gain counts only if it is the entry's end."""
    return length - held >= LEAST_GAIN or held < length == len(entry.tokens)


def checked_rows(layers: Iterable[Array]) -> Iterator[Array]:
    """Finite logits prove little: a sliding window hides earlier rows from the last token."""
    for rows in layers:
        if not rows_are_finite(rows):
            raise CorruptCacheError(_NOT_FINITE)
        yield rows


class NearMiss(NamedTuple):
    entry: Entry
    shared: int  # the tokens before the first difference


def find_near_miss(matches: list[tuple[int, Entry]], keys: Array) -> NearMiss | None:
    """A built entry of which the prompt has most, but cannot reuse it. `matches` come from `Store.matches`."""
    if any(length == len(entry.tokens) for length, entry in matches):
        return None  # it has a cache of its own, beside which an older revision may lie
    for usable, entry in [match for match in matches if match[1].pinned][:_CANDIDATES]:
        if entry.tokens[0] != keys[0] and min(entry.tokens[0], keys[0]) < 0:
            continue  # it has another salt, and so is not meant for this prompt
        shared = common_prefix(entry.tokens, keys)
        loses_much = len(entry.tokens) - shared >= _NOTICEABLE or shared - usable > CHANGING_END
        if loses_much and shared < len(keys) and _mostly_occurs(entry.tokens[usable:], keys[usable:]):
            return NearMiss(entry, shared)
    return None


def _mostly_occurs(stored: Array, keys: Array) -> bool:
    """Judged by short runs of tokens, which an edit elsewhere moves but does not change."""
    prompt = keys.astype(stored.dtype).tobytes()
    starts = np.linspace(0, len(stored) - _SAMPLE_TOKENS, _SAMPLES, dtype=int)
    found = sum(stored[start : start + _SAMPLE_TOKENS].tobytes() in prompt for start in starts)
    return 2 * found > _SAMPLES
