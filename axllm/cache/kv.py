"""The device's KV cache as sequences share it: it finds them the longest known prefix, and rows for the rest."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from axllm.base.errors import CacheError
from axllm.base.tensors import BF16, Array
from axllm.cache.disk import LEAST_GAIN, DiskCache
from axllm.device.stack import Stack
from axllm.model.adapters import Adapter
from axllm.runtime.runner import Runner, compact, find_free_rows, read_rows, write_rows
from axllm.runtime.slot import Slot, common_prefix, same_adapter

WORTH_KEEPING = 32  # rows; fewer are quicker to compute again than to copy out and back
_YOUNG = 4  # newer arrivals that an entry outlasts, so that a chat survives its client's side requests
_SAME_TURN = 4  # a follow-up may render the last prompt's final tokens differently: an empty think block
_MOST_IDLE = 32
_SLICE = 128  # rows that go to the host at a time, so that the next pass does not wait for a whole chat

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _HostEntry:
    keys: Array
    start: int  # the rows before this were shared with another sequence, so they are kept elsewhere
    layers: list[Array]
    adapter: Adapter | None
    arrival: int
    on_device: dict[int, Array]  # the cache rows of each slice that is still to be copied, by its place in `layers`

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self.layers)

    def rows(self, start: int, stop: int) -> list[Array]:
        return [rows[:, start - self.start : stop - self.start] for rows in self.layers]


class HostCache:
    """Rows that had to leave the device, kept in host memory. They are copied slice by slice."""

    def __init__(self, stack: Stack, budget: int) -> None:
        self._stack, self._budget = stack, budget
        self._entries: list[_HostEntry] = []  # oldest first
        self._arrivals = 0

    @property
    def free_bytes(self) -> int:
        return self._budget - sum(entry.nbytes for entry in self._entries)

    def clear(self) -> None:
        self._entries.clear()

    def add(self, slot: Slot, kept: int) -> None:
        """Take on the slot's rows after the first `kept`, which stay on the device, as far as the budget allows."""
        if len(slot) - kept < WORTH_KEEPING:
            return
        start = max(0, kept - WORTH_KEEPING)  # with a margin, since shorter losses are not offloaded
        self._arrivals += 1
        for old in self._with_adapter(slot.adapter):
            shared = common_prefix(old.keys, slot.keys)
            if shared == len(slot) and old.start <= start:
                return
            if start <= old.start and shared > len(old.keys) - WORTH_KEEPING:  # the new entry supersedes it
                self._entries.remove(old)
        row_bytes = self._stack.layout.row_bytes
        self._make_room((len(slot) - start) * row_bytes)
        stop = min(len(slot), start + self.free_bytes // row_bytes)
        if stop - kept >= WORTH_KEEPING:
            layout, rows, keys = self._stack.layout, slot.rows[start:stop].copy(), slot.keys[:stop].copy()
            layers = [np.empty((2, len(rows), layout.specs[layer].kv_width), BF16) for layer in layout.kv_layers]
            slices = {at: rows[at : at + _SLICE] for at in range(0, len(rows), _SLICE)}
            self._entries.append(_HostEntry(keys, start, layers, slot.adapter, self._arrivals, slices))

    def copy_before_writing(self, start: int, stop: int) -> None:
        """Copy the slices that have any of these cache rows, or else one other, so that all get done."""
        waiting = [(entry, at) for entry in self._entries for at in entry.on_device]
        in_the_way = [(entry, at) for entry, at in waiting if _overlaps(entry.on_device[at], start, stop)]
        for entry, at in in_the_way or waiting[:1]:
            self._copy(entry, at)

    def _copy(self, entry: _HostEntry, at: int) -> None:
        for target, rows in zip(entry.layers, read_rows(self._stack, entry.on_device[at]), strict=True):
            target.view(np.uint16)[:, at : at + _SLICE] = rows.view(np.uint16)
        del entry.on_device[at]

    def _make_room(self, wanted: int) -> None:
        while self.free_bytes < wanted and self._entries and self._arrivals - self._entries[0].arrival >= _YOUNG:
            del self._entries[0]

    def take(self, slot: Slot, keys: Array, least: int) -> tuple[int, list[Array]] | None:
        """Rows that bring the slot at least `least` tokens further towards `keys`, and the length they reach."""
        held = len(slot)
        usable = [entry for entry in self._with_adapter(slot.adapter) if entry.start <= held]
        best = max(usable, key=lambda entry: common_prefix(entry.keys, keys), default=None)
        if best is None or (shared := common_prefix(best.keys, keys)) - held < least:
            return None
        for at in list(best.on_device):
            if best.start + at < shared:
                self._copy(best, at)
        if len(best.keys) - shared < WORTH_KEEPING:  # the device is about to have nearly all of it
            self._entries.remove(best)
        return shared, best.rows(held, shared)

    def _with_adapter(self, adapter: Adapter | None) -> list[_HostEntry]:
        return [entry for entry in self._entries if same_adapter(entry.adapter, adapter)]


def _overlaps(rows: Array, start: int, stop: int) -> bool:
    return bool(((rows >= start) & (rows < stop)).any())


class _Idle(NamedTuple):
    slot: Slot
    prompt_length: int  # the rest is a reply


class KVCache:
    """A live slot belongs to a sequence in progress, and its rows are never overwritten.

    The slots of other sequences are idle. Their rows count as free, and move to the host just before reuse.
    """

    def __init__(self, runner: Runner, disk: DiskCache, host_bytes: int) -> None:
        self.disk = disk
        self.host = HostCache(runner.stack, host_bytes)
        self.compactions = 0
        self._runner = runner
        self._idle: list[_Idle] = []  # oldest first
        self._needs_zeroing = False

    def match(self, keys: Array, adapter: Adapter | None, live: Iterable[Slot]) -> Slot:
        """A new slot with the longest prefix of `keys` that is on the device. Nothing else changes."""
        best, best_rank = self._runner.new_slot(adapter), (0, 0)
        for slot in (*live, *(idle.slot for idle in self._idle)):
            if same_adapter(slot.adapter, adapter) and (shared := common_prefix(slot.keys, keys)):
                rank = (shared, -int(slot.rows[:shared].max()))  # among equals, the one with the lowest rows
                if rank > best_rank:
                    best, best_rank = slot, rank
        fork = best.fork()
        fork.truncate(best_rank[0])
        return fork

    def restore(self, slot: Slot, keys: Array, allocate: Callable[[int], int]) -> Counter[str]:
        """Extend a matched slot towards `keys` from host memory and disk. Returns its tokens by where they were."""
        self._drop_answered(slot)
        on_device = len(slot)
        self._load_from_host(slot, keys, allocate)
        usable = self._runner.states.reachable(slot.keys, slot.adapter)
        from_disk = self._load_from_disk(slot, keys, usable, allocate) if usable < len(keys) else 0
        if from_disk:
            self._load_from_host(slot, keys, allocate)
        length = self._runner.states.settle(slot)
        in_context = min(on_device, length - from_disk)
        return Counter(context=in_context, memory=length - from_disk - in_context, disk=from_disk)

    def _drop_answered(self, slot: Slot) -> None:
        """A prompt that goes on from an earlier one has taken all of that one's reply that it can use."""

        def is_continued(idle: _Idle) -> bool:
            shared = common_prefix(idle.slot.keys, slot.keys) if same_adapter(idle.slot.adapter, slot.adapter) else 0
            return shared > 0 and shared >= idle.prompt_length - _SAME_TURN

        self._idle = [idle for idle in self._idle if not is_continued(idle)]

    def _load_from_host(self, slot: Slot, keys: Array, allocate: Callable[[int], int]) -> None:
        states = self._runner.states
        keys = keys[: states.reachable(keys, slot.adapter)]
        least = 1 if states.in_use else LEAST_GAIN  # one more row may be all that a snapshot lacks
        while found := self.host.take(slot, keys, least):
            length, layers = found
            self._append(slot, keys[len(slot) : length], layers, allocate(length - len(slot)))

    def _load_from_disk(self, slot: Slot, keys: Array, usable: int, allocate: Callable[[int], int]) -> int:
        """Go on from the slot's first `usable` tokens with a stored prefix. Returns how many it adds."""
        states = self._runner.states
        slot.truncate(usable)
        for length, entry in self.disk.matches(slot, keys):
            try:
                state = entry.snapshot(length) if states.in_use else None
                self._append(slot, keys[usable:length], entry.rows(usable, length), allocate(length - usable))
            except CacheError as error:
                log.warning("%s The prompt is computed without it.", error)
                self.disk.store.reject(entry, error)
            else:
                states.keep(slot, state)
                self.disk.store.mark_used(entry)
                break
        return len(slot) - usable

    def _append(self, slot: Slot, keys: Array, layers: Iterable[Array], first_row: int) -> None:
        """Append rows that were computed earlier: per layer, (2, len(keys), D)."""
        write_rows(self._runner.stack, first_row, layers)
        slot.append(keys, first_row)

    def retain(self, slot: Slot, prompt_length: int) -> None:
        """The slot is no longer live, but a later prompt may begin with its tokens."""
        if len(slot):
            self._idle.append(_Idle(slot, prompt_length))
            del self._idle[:-_MOST_IDLE]

    def allocate(self, count: int, running: Sequence[Slot], waiting: Sequence[Slot]) -> int:
        """The start of a run of `count` rows. The live slots, running or waiting, must leave that many free."""
        live, limit = [*running, *waiting], self._runner.layout.limit
        start = find_free_rows(live, limit, count)
        if start is None:
            self.compact(running, waiting)
            start = find_free_rows(live, limit, count)
        assert start is not None, "admission keeps the sequences within the cache"
        for idle in self._idle.copy():
            if idle.slot.history > start and _overlaps(idle.slot.rows, start, start + count):
                self._offload(idle, live)
        self.host.copy_before_writing(start, start + count)
        return start

    def compact(self, low: Sequence[Slot], high: Sequence[Slot]) -> None:
        """Move the live slots' rows to the two ends of the cache."""
        self._runner.before_device_call()
        self.offload_idle([*low, *high])
        compact(self._runner.stack, low, high)
        self.compactions += 1

    def offload_idle(self, live: Sequence[Slot]) -> None:
        for idle in list(self._idle):
            self._offload(idle, live)
        self.host.copy_before_writing(0, self._runner.layout.limit)

    def _offload(self, idle: _Idle, live: Sequence[Slot]) -> None:
        self._idle.remove(idle)
        slot, reply_rows = idle.slot, idle.slot.rows[idle.prompt_length :]
        # Shared passes scatter a reply among other rows. Reading them all costs more than computing it again.
        if len(reply_rows) and reply_rows.max() - reply_rows.min() > 4 * len(reply_rows):
            slot.truncate(idle.prompt_length)
        self.host.add(slot, kept=len(self.match(slot.keys, slot.adapter, live)))

    def forget(self) -> None:
        self._idle.clear()
        self.host.clear()
        self._runner.states.forget()

    def mark_corrupt(self) -> None:
        self.forget()
        self._needs_zeroing = True

    def repair(self) -> None:
        """Even a hidden NaN poisons attention, so a corrupt cache is zeroed before its next use."""
        if self._needs_zeroing:
            self._runner.stack.zero_rows()
            self._needs_zeroing = False
