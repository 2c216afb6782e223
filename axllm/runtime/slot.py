"""One sequence's place in the KV cache, and its part of a pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from axllm.model.adapters import Adapter
from axllm.runtime.logits import Logits
from axllm.runtime.prompt import Prompt
from axllm.tensors import Array


class PromptLogits(NamedTuple):
    length: int  # of the prompt
    logits: Logits  # after it


class Slot:
    """The keys of the tokens that a sequence has in the cache, and the cache row of each.

    Stored K is rotated by position, not by row. So the rows may lie anywhere, and slots may share them.
    A slot grows only after a pass has gone through all layers, so a pass that fails leaves it right.
    """

    def __init__(self, capacity: int, adapter: Adapter | None = None) -> None:
        self.adapter = adapter
        self.history = 0  # the cache rows that a group must have to see all of this slot's
        self.prompt_logits: PromptLogits | None = None
        self._keys = np.empty(capacity, np.int64)
        self._rows = np.empty(capacity, np.intp)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def keys(self) -> Array:
        return self._keys[: self._length]

    @property
    def rows(self) -> Array:
        return self._rows[: self._length]

    @property
    def has_gaps(self) -> bool:
        """Whether a mask must hide other rows among this slot's."""
        return self.history > self._length

    @property
    def row_index(self) -> Array | slice:
        """Selects its rows, in any order. A slice is much quicker than an array."""
        return self.rows if self.has_gaps else slice(self._length)

    def append(self, keys: Sequence[int] | Array, first_row: int) -> None:
        start, count = self._length, len(keys)
        if count == 1:  # several times quicker
            self._keys[start], self._rows[start] = keys[0], first_row
        else:
            self._keys[start : start + count] = keys
            self._rows[start : start + count] = np.arange(first_row, first_row + count)
        self._length += count
        self.history = max(self.history, first_row + count)

    def truncate(self, length: int) -> int:
        """Keep at most `length` tokens. Returns how many are left."""
        if length < self._length:
            self._length = length
            self._measure_history()
            if self.prompt_logits and self.prompt_logits.length > length:
                self.prompt_logits = None
        return self._length

    def fork(self) -> "Slot":
        """Another slot with the same rows. Nothing is copied on the device."""
        twin = Slot(len(self._keys), self.adapter)
        twin._length, twin.history, twin.prompt_logits = self._length, self.history, self.prompt_logits
        twin.keys[:] = self.keys
        twin.rows[:] = self.rows
        return twin

    def renumber(self, new_rows: Array) -> None:
        """The rows have moved: row r is now `new_rows[r]`."""
        self.rows[:] = new_rows[self.rows]
        self._measure_history()

    def _measure_history(self) -> None:
        self.history = int(self.rows.max(initial=-1)) + 1


@dataclass(slots=True)
class Segment:
    """The tokens that one pass adds to a slot. A pass is a list of segments."""

    slot: Slot
    ids: list[int]
    prompt: Prompt | None = None  # what the slot begins with, if its keys may differ from its ids
    encoder_time: float = 0.0  # the seconds that its spans took to compute
    start: int = field(init=False)  # the place of the first new token in its sequence

    def __post_init__(self) -> None:
        self.start = len(self.slot)

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def positions(self) -> Array:
        """(1 or 3, tokens)"""
        if self.prompt is None:
            return np.arange(self.start, self.stop)[None]
        return self.prompt.positions_of(self.start, self.stop)

    @property
    def keys(self) -> list[int]:
        if self.prompt is None:
            return self.ids
        keys = self.prompt.keys[self.start : self.stop].tolist()
        return keys + self.ids[len(keys) :]


def same_adapter(one: Adapter | None, other: Adapter | None) -> bool:
    return (one and one.key) == (other and other.key)
