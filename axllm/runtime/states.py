"""The state of recurrent layers. It cannot be rewound, so a sequence can go back only to a snapshot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from axllm.base.tensors import Array
from axllm.device.stack import Stack
from axllm.model.adapters import Adapter
from axllm.runtime.slot import Slot, common_prefix, same_adapter

State = list[Array]


@dataclass(slots=True, eq=False)
class _Prefix:
    """A state depends on nothing but the tokens that it has read, so they are its name."""

    keys: bytes  # every decode step compares them, and bytes compare quicker than arrays
    length: int
    adapter: Adapter | None

    @classmethod
    def of(cls, slot: Slot) -> "_Prefix":
        return cls(slot.keys.tobytes(), slot.length, slot.adapter)

    def shared_with(self, keys: Array, adapter: Adapter | None) -> int:
        return common_prefix(np.frombuffer(self.keys, np.int64), keys) if same_adapter(self.adapter, adapter) else 0

    def begins(self, keys: Array, adapter: Adapter | None) -> bool:
        return self.length <= len(keys) and self.shared_with(keys, adapter) == self.length

    def is_all_of(self, slot: Slot) -> bool:
        if self.length != slot.length:
            return False
        return not self.length or (self.keys == slot.keys.tobytes() and same_adapter(self.adapter, slot.adapter))


@dataclass(eq=False)
class _Snapshot:
    prefix: _Prefix
    state: State
    is_checkpoint: bool  # kept for later prompts; else only until its sequence has the device again


_is_checkpoint = attrgetter("is_checkpoint")


class RecurrentStates:
    """The device holds one state, and the host holds snapshots. Without recurrent layers this does nothing."""

    def __init__(self, stack: Stack, budget: int) -> None:
        size = stack.layout.state_bytes
        self.in_use = size > 0
        self.capacity = max(1, budget // size) if size else 0  # in snapshots
        self.live_slots: Callable[[], Sequence[Slot]] = tuple  # those whose states must not be lost
        self._stack = stack
        self._on_device: _Prefix | None = None  # None: nothing that we can use
        self._snapshots: list[_Snapshot] = []  # least recently used first

    def reachable(self, keys: Array, adapter: Adapter | None) -> int:
        """The longest prefix of `keys` that a sequence can go on from."""
        if not self.in_use:
            return len(keys)
        return max((prefix.length for prefix in self._known() if prefix.begins(keys, adapter)), default=0)

    def parting_point(self, keys: Array, adapter: Adapter | None) -> int:
        """How far `keys` agree with any sequence seen lately. Where one prompt has parted, others will."""
        return max((prefix.shared_with(keys, adapter) for prefix in self._known()), default=0)

    def settle(self, slot: Slot) -> int:
        """Rewind the slot to where its state is known. Returns its length."""
        return slot.length if self.is_loaded(slot) else slot.truncate(self.reachable(slot.keys, slot.adapter))

    def is_loaded(self, slot: Slot) -> bool:
        return not self.in_use or (self._on_device is not None and self._on_device.is_all_of(slot))

    def load(self, slot: Slot) -> None:
        """Put a settled slot's state on the device, for a pass."""
        self._save_for_others(slot)
        if self.is_loaded(slot):
            return
        snapshot = self._find(slot)
        assert snapshot or not len(slot), "the slot was settled"
        self._on_device = None  # if the upload fails, it is part of one state and part of another
        self._stack.write_state(snapshot.state if snapshot else None)
        self._on_device = _Prefix.of(slot)
        if snapshot:
            self._snapshots.remove(snapshot)
            self._snapshots.append(snapshot)

    def note_pass(self, slot: Slot) -> None:
        self._on_device = _Prefix.of(slot)

    def undo_pass(self, slot: Slot, length_before: int) -> None:
        """Take back the last pass, whose draft was not all right. The other buffer still has the state before it."""
        slot.truncate(length_before)
        self._on_device = None
        self._stack.undo_state()
        self._on_device = _Prefix.of(slot)

    def start_blank(self) -> None:
        """Give the device the state before any token, for a check whose passes belong to no slot."""
        if self.in_use:
            self._save_for_others(None)
            self._on_device = None
            self._stack.write_state(None)

    def keep(self, slot: Slot, state: State | None = None) -> None:
        """Snapshot the slot's end for later prompts. `state` is its state, if that is not on the device."""
        if not self.in_use:
            return
        if snapshot := self._find(slot):
            snapshot.is_checkpoint = True
        else:
            assert state or self.is_loaded(slot), "the slot was in the last pass"
            self._add(_Snapshot(_Prefix.of(slot), state or self._stack.read_state(), is_checkpoint=True))

    def along(self, slot: Slot) -> dict[int, State]:
        """The known states within a slot, by length. Just after its pass, they include its end."""
        states = {x.prefix.length: x.state for x in self._snapshots if x.prefix.begins(slot.keys, slot.adapter)}
        if self.in_use and self.is_loaded(slot) and len(slot) not in states:
            states[len(slot)] = self._stack.read_state()
        return dict(sorted(states.items()))

    def trim(self, spare_live: bool = False) -> None:
        """Come back within the budget. A sequence that loses its snapshot is computed again from an earlier one."""
        if not self._snapshots or (len(self._snapshots) <= self.capacity and all(map(_is_checkpoint, self._snapshots))):
            return
        live = self.live_slots()
        needed = [x for x in self._snapshots if any(map(x.prefix.is_all_of, live))]
        spare = [x for x in self._snapshots if x.is_checkpoint and x not in needed]
        excess = max(0, len(needed) + len(spare) - self.capacity)
        kept = spare[excess:] + needed if spare_live else (spare + needed)[excess:]
        self._snapshots = [snapshot for snapshot in self._snapshots if snapshot in kept]

    def forget(self) -> None:
        """Keep only what the sequences in progress need."""
        for snapshot in self._snapshots:
            snapshot.is_checkpoint = False
        if self._on_device and not any(map(self._on_device.is_all_of, self.live_slots())):
            self._on_device = None
        self.trim()

    def _known(self) -> list[_Prefix]:
        return [snapshot.prefix for snapshot in self._snapshots] + ([self._on_device] if self._on_device else [])

    def _find(self, slot: Slot) -> _Snapshot | None:
        return next((snapshot for snapshot in self._snapshots if snapshot.prefix.is_all_of(slot)), None)

    def _save_for_others(self, next_slot: Slot | None) -> None:
        for slot in self.live_slots() if self.in_use else ():
            if slot is not next_slot and len(slot) and self.is_loaded(slot) and not self._find(slot):
                self._add(_Snapshot(_Prefix.of(slot), self._stack.read_state(), is_checkpoint=False))

    def _add(self, snapshot: _Snapshot) -> None:
        self._snapshots.append(snapshot)
        self.trim(spare_live=True)  # the pass in hand has been planned on theirs
