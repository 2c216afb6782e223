"""Put a conversation's opening on disk, and move such caches to and from the vendor's folders."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from axllm.api.engine import Engine
from axllm.base.errors import CacheError, ContextOverflowError, InputError
from axllm.base.messages import Message, count_instructions, plain_json, with_system
from axllm.base.options import Options
from axllm.base.tensors import Array
from axllm.cache.disk import CHANGING_END
from axllm.cache.store import StoreBusyError
from axllm.cache.vendor import VendorCache, check_format_holds, write_vendor_cache
from axllm.model.adapters import Adapter
from axllm.model.description import Progress
from axllm.runtime.runner import read_rows
from axllm.runtime.slot import Prompt, Slot, common_prefix
from axllm.runtime.states import State
from axllm.scheduler.task import Ended, Output, Prefill, Sequence, Task

T = TypeVar("T")
_NOT_SHIPPED = (
    "No cache there was built for this prompt and model. Build one in a folder that can be written, and copy it there."
)

log = logging.getLogger(__name__)


class _Held(Task[dict[int, State]]):
    """Read a prompt, and then keep its rows, as a reply does whose reader has fallen behind. Cancel it to let go.

    Its result is the recurrent state at its end, by length. That is empty for a model without recurrent layers.
    """

    def __init__(self, prompt: Prompt, adapter: Adapter | None) -> None:
        super().__init__(adapter)
        self.sequence = Sequence(self, prompt, [])
        self.sequences = [self.sequence]

    @property
    def paused(self) -> bool:
        return not self.sequence.wants_pass

    def advance(self, sequence: Sequence, output: Output) -> None:
        output.logits()  # raises on NaN, which must never reach a file
        slot = sequence.live_slot
        self.result = {length: x for length, x in output.runner.states.along(slot).items() if length == len(slot)}
        sequence.wants_pass = False
        self.send(Ended(None))  # its caller goes on. The scheduler sends another when it has let go.


def _with_rows(
    engine: Engine,
    prompt: Prompt,
    adapter: Adapter | None,
    use: Callable[[Iterator[Array], dict[int, State]], T],
    progress: Progress | None = None,
) -> T:
    """Read the tokens, and call `use` with each layer's rows and the snapshot at their end.

    It runs in this thread, so other replies go on while it hashes and writes.
    """
    held = _Held(prompt, adapter)
    try:
        snapshot = engine.run(held, progress)
        result = use(_layer_by_layer(engine, held.sequence), snapshot)
    finally:
        held.cancel_requested = True
        engine.worker.wake()
    held.events.get()
    return result


def _layer_by_layer(engine: Engine, sequence: Sequence) -> Iterator[Array]:
    """Other replies have a pass between any two layers, and the host holds only one layer at a time."""
    stack, layers = engine.runner.stack, engine.layout.kv_layers

    def read(layer: int) -> Array | None:
        return None if sequence.slot is None else next(read_rows(stack, sequence.slot.rows, [layer]))

    def read_at_once(rest: list[int], slot: Slot, output: Output) -> list[Array]:
        output.logits()  # raises on NaN
        return list(read_rows(stack, slot.rows, rest))

    for done, layer in enumerate(layers):
        rows = engine.call(partial(read, layer))
        if rows is None:  # a reply has needed the room, and might again and again
            then = partial(read_at_once, list(layers[done:]))
            yield from engine.run(Prefill(sequence.prompt, sequence.task.adapter, then))
            return
        yield rows


def _in_turn(engine: Engine, attempt: Callable[[], T]) -> T:
    """Wait for other writers in this thread, where it holds up no other request.

    An attempt that finds the store busy leaves its rows on the device, so the next has little to compute.
    """
    while True:
        try:
            return attempt()
        except StoreBusyError:
            engine.store.wait_for_writer()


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
        snapshots |= _with_rows(engine, prompt.cut(length), adapter, lambda _, snapshot: snapshot, report)
    return snapshots


def _already_built(
    engine: Engine, prompt: Prompt, adapter: Adapter | None, metadata: dict[str, Any], name: str | None
) -> Path | None:
    """None means that it is to be built. A directory that cannot take it raises here, before any pass."""
    near_enough = None
    for entry in engine.disk.serving(prompt.keys, adapter, metadata):
        if len(entry.tokens) == len(prompt) and name in (None, entry.name):
            return entry.path
        near_enough = entry.path  # it goes on further, or lacks the name
    try:
        engine.store.wait_for_writer()
    except CacheError as error:
        if not near_enough:
            raise CacheError(f"{error} {_NOT_SHIPPED}") from error
        return near_enough
    return None


def store_opening(
    engine: Engine,
    messages: list[Message],
    options: Options,
    metadata: Any = None,
    pinned: bool = True,
    progress: Progress | None = None,
    name: str | None = None,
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
    if pinned and (path := _already_built(engine, prompt, adapter, metadata, name)):
        return path
    snapshots: dict[int, State] = {}
    if engine.layout.recurrent_layers:
        snapshots = _inner_snapshots(engine, messages, prompt, options, adapter, progress)

    def save(layers: Iterator[Array], at_end: dict[int, State]) -> Path | None:
        if not pinned and engine.disk.mostly_stored(prompt.keys, adapter):  # by now a damaged one has been noticed
            return None
        states = snapshots | at_end
        return engine.disk.save(
            prompt, adapter, layers, states, opening.text, pinned, metadata, system, options.cache_salt, name
        )

    attempt = partial(_with_rows, engine, prompt, adapter, save, progress)
    try:
        return _in_turn(engine, attempt) if pinned else attempt()
    except StoreBusyError:
        return None


def read_opening(engine: Engine, messages: list[Message], options: Options, progress: Progress | None) -> None:
    """Bring onto the device all that comes before the last message's text, from a stored cache if there is one."""
    if reading := engine.prepare_ahead(messages, options):
        engine.run(reading, progress)


def store_tokens(engine: Engine, ids: list[int], options: Options) -> Path:
    """Store tokens that are no conversation's, for a benchmark."""
    adapter = engine.requests.adapter(options.adapter)
    engine.disk.prepare_to_save(adapter)
    prompt = Prompt.from_ids(ids).salted(options.cache_salt)

    def save(layers: Iterator[Array], at_end: dict[int, State]) -> Path:
        return engine.disk.save(prompt, adapter, layers, at_end, "", True, {}, "", options.cache_salt)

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
    """It has the device to itself throughout. Only a command does this, and that runs nothing else."""
    ids, text = _system_turn(engine, cache.system_prompt)
    engine.requests.warn_past_prefill_limit(len(ids), stored=True)
    adapter = engine.requests.adapter(None)
    engine.disk.prepare_to_save(adapter)

    def load_and_save() -> Path:
        engine.scheduler.vacate()
        slot = cache.load(engine.runner, ids, adapter)
        layers = read_rows(engine.runner.stack, slot.rows)
        return engine.disk.save(
            Prompt.from_ids(ids), adapter, layers, {}, text, True, cache.metadata, cache.system_prompt
        )

    return _in_turn(engine, partial(engine.call, load_and_save))


def export_vendor(engine: Engine, system: str, folder: Path, kind: str) -> None:
    ids, _ = _system_turn(engine, system)

    def write(layers: Iterator[Array], _: dict[int, State]) -> None:
        write_vendor_cache(folder, kind, engine.layout, len(ids), layers, system)

    _with_rows(engine, Prompt.from_ids(ids), engine.requests.adapter(None), write)
