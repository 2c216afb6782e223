"""Put a conversation's opening on disk, and move such caches to and from the vendor's folders."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from axllm.api.engine import Engine
from axllm.base.errors import ContextOverflowError, InputError
from axllm.base.messages import Message, count_instructions, plain_json, with_system
from axllm.base.options import Options
from axllm.cache.disk import CHANGING_END
from axllm.cache.store import StoreBusyError
from axllm.cache.vendor import VendorCache, check_format_holds, write_vendor_cache
from axllm.model.adapters import Adapter
from axllm.model.description import Progress
from axllm.runtime.slot import Prompt, Slot, common_prefix
from axllm.runtime.states import State
from axllm.scheduler.task import Output, Prefill

T = TypeVar("T")

log = logging.getLogger(__name__)


def _with_rows(
    engine: Engine, prompt: Prompt, adapter: Adapter | None, use: Callable[[Slot], T], progress: Progress | None = None
) -> T:
    """Read the tokens, and call `use` with their slot before anything else runs."""

    def check_and_use(slot: Slot, output: Output) -> T:
        output.logits()  # raises on NaN, which must never reach a file
        return use(slot)

    return engine.run(Prefill(prompt, adapter, check_and_use), progress)


def _in_turn(engine: Engine, attempt: Callable[[], T]) -> T:
    """Wait for other writers in this thread, where it holds up no other request.

    An attempt that finds the store busy leaves its rows on the device, so the next has little to compute.
    """
    while True:
        try:
            return attempt()
        except StoreBusyError:
            engine.store.wait_for_writer()


def _end_snapshot(engine: Engine, slot: Slot) -> dict[int, State]:
    """Empty for a model without recurrent layers."""
    return {length: state for length, state in engine.runner.states.along(slot).items() if length == len(slot)}


def _inner_snapshots(
    engine: Engine,
    messages: list[Message],
    prompt: Prompt,
    options: Options,
    adapter: Adapter | None,
    progress: Progress | None,
) -> dict[int, State]:
    """Rows can be used only up to a snapshot.

    So take one before a changing end, one before the example turns, and one after the last picture.
    """
    instructions = engine.requests.opening(messages[: count_instructions(messages)], options)
    end = common_prefix(instructions.ids, prompt.ids)
    lengths = {length for length in (end - CHANGING_END, end) if CHANGING_END <= length < len(prompt)}
    lengths |= {span.stop for span in prompt.spans[-1:]}
    report = progress and (lambda done, _: progress(done, len(prompt)))
    snapshots: dict[int, State] = {}
    for length in sorted(lengths):
        snapshots |= _with_rows(engine, prompt.cut(length), adapter, partial(_end_snapshot, engine), report)
    return snapshots


def store_opening(
    engine: Engine,
    messages: list[Message],
    options: Options,
    metadata: Any = None,
    pinned: bool = True,
    progress: Progress | None = None,
) -> Path | None:
    """An entry that is not `pinned` may be evicted, and is skipped if one much like it exists or the store is busy."""
    metadata = plain_json(metadata or {}, "metadata")
    messages = engine.requests.with_system(messages, options.cache_salt)
    system = messages[0].text if messages and messages[0].role == "system" else ""
    opening = engine.requests.opening(messages, options)
    if system not in opening.text:  # some templates trim it
        system = system.strip()
    if not opening.ids:
        raise InputError("With this template, conversations share no opening that could be stored.")
    if pinned and engine.template.follows_clock:
        log.warning(
            "This model's template prints the date, so tomorrow only part of the cache will match. --date pins it."
        )
    prompt = engine.requests.prompt(opening, options.cache_salt)
    engine.requests.warn_past_prefill_limit(len(prompt), stored=True)
    adapter = engine.requests.adapter(options.adapter)
    engine.runner.stack.check_adapter(adapter)
    if not pinned:
        engine.disk.prepare(prompt.keys, adapter, explain=True)
        if engine.layout.recurrent_layers and engine.disk.mostly_stored(prompt.keys, adapter):
            return None  # before any pass: reading the last token again would mean going back to a snapshot
    engine.disk.prepare_to_save(adapter)
    if pinned:
        if path := engine.disk.find_built(prompt.keys, adapter, metadata):
            return path
        engine.store.wait_for_writer()  # a directory that cannot be written fails here, before any pass
    snapshots: dict[int, State] = {}
    if engine.layout.recurrent_layers:
        snapshots = _inner_snapshots(engine, messages, prompt, options, adapter, progress)

    def save(slot: Slot) -> Path | None:
        if not pinned and engine.disk.mostly_stored(prompt.keys, adapter):  # by now a damaged one has been noticed
            return None
        states = snapshots | _end_snapshot(engine, slot)
        return engine.disk.save(slot, states, opening.text, pinned, metadata, system, options.cache_salt)

    attempt = partial(_with_rows, engine, prompt, adapter, save, progress)
    try:
        return _in_turn(engine, attempt) if pinned else attempt()
    except StoreBusyError:
        return None


def store_tokens(engine: Engine, ids: list[int], options: Options) -> Path:
    """Store tokens that are no conversation's, for a benchmark."""
    adapter = engine.requests.adapter(options.adapter)
    engine.disk.prepare_to_save(adapter)

    def save(slot: Slot) -> Path:
        return engine.disk.save(slot, _end_snapshot(engine, slot), "", True, {}, "", options.cache_salt)

    prompt = Prompt.from_ids(ids).salted(options.cache_salt)
    return _in_turn(engine, partial(_with_rows, engine, prompt, adapter, save))


def _system_turn(engine: Engine, system: str) -> tuple[list[int], str]:
    """What the vendor's caches cover: the templated system turn alone."""
    check_format_holds(engine.layout)
    text = engine.template.render(with_system([], system), open_reply=False)
    ids = engine.tokenizer.encode(text)
    if len(ids) > engine.layout.limit:
        raise ContextOverflowError(len(ids), engine.layout.limit)
    return ids, engine.tokenizer.unescape(text)


def import_vendor(engine: Engine, cache: VendorCache) -> Path:
    ids, text = _system_turn(engine, cache.system_prompt)
    engine.requests.warn_past_prefill_limit(len(ids), stored=True)
    adapter = engine.requests.adapter(None)
    engine.disk.prepare_to_save(adapter)

    def load_and_save() -> Path:
        engine.scheduler.vacate()
        slot = cache.load(engine.runner, ids, adapter)
        return engine.disk.save(slot, {}, text, True, cache.metadata, cache.system_prompt)

    return _in_turn(engine, partial(engine.call, load_and_save))


def export_vendor(engine: Engine, system: str, folder: Path, kind: str) -> None:
    ids, _ = _system_turn(engine, system)
    stack, adapter = engine.runner.stack, engine.requests.adapter(None)
    _with_rows(engine, Prompt.from_ids(ids), adapter, lambda x: write_vendor_cache(folder, kind, stack, x, system))
