"""Attention masks. A group's columns are its cache rows, then the rows of the pass itself."""

from collections.abc import Sequence

import numpy as np

from axllm.backends.layout import HIDE, Group
from axllm.runtime.slot import Segment, Slot
from axllm.tensors import BF16, Array

SHOW = 0


def recurrent_mask(rows: int, real: int) -> Array:
    """A recurrent layer's mask is no attention mask: it is 1 for a real row, and 0 for a pad row."""
    mask = np.zeros((1, rows), BF16)
    mask[0, :real] = 1
    return mask


class DecodeMask:
    """What `build_mask` gives for one token, updated in place."""

    def __init__(self, group: Group, window: int) -> None:
        mask = np.full((1, 1, group.history + 1), HIDE, np.uint16)
        mask[0, 0, -1] = SHOW
        self.array, self._cached, self._window = mask.view(BF16), mask[0, 0, :-1], window
        self._cached_items = self._cached.data  # setting one item is quicker here than in the array
        self._first_rows: int | None = 0  # how many it shows, if they are the cache's first

    def show(self, slot: Slot) -> None:
        length = len(slot)
        outside_window = max(0, length + 1 - self._window) if self._window else 0
        first_rows = None if outside_window or slot.has_gaps else length
        if first_rows and self._first_rows == first_rows - 1:
            self._cached_items[first_rows - 1] = SHOW
        else:
            self._cached.fill(HIDE)
            self._cached[slot.rows[outside_window:] if outside_window else slot.row_index] = SHOW
        self._first_rows = first_rows


def build_mask(group: Group, window: int, segments: Sequence[Segment]) -> Array:
    """Each new token sees its own slot's rows, and its segment up to itself. Pad rows see nothing."""
    mask = np.full((group.rows, group.history + group.rows), HIDE, np.uint16)
    first = 0
    for segment in segments:
        last = first + len(segment.ids)
        cached = mask[first:last, : group.history]
        new = mask[first:last, group.history + first : group.history + last]
        if window and segment.stop > window:
            _show_window(cached, new, segment, window)
        else:
            _show_all(cached, new, segment)
        first = last
    return mask.view(BF16)[None]


def _show_all(cached: Array, new: Array, segment: Segment) -> None:
    cached[:, segment.slot.row_index] = SHOW
    new[np.tri(len(new), dtype=bool)] = SHOW


def _show_window(cached: Array, new: Array, segment: Segment, window: int) -> None:
    distance = np.arange(segment.start, segment.stop)[:, None] - np.arange(segment.stop)
    values = np.where((distance >= 0) & (distance < window), SHOW, HIDE)
    cached[:, segment.slot.rows] = values[:, : segment.start]
    new[:] = values[:, segment.start :]
