"""A sequence's prompt, its place in the KV cache, and its part of a pass."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from axllm.base.tensors import Array
from axllm.model.adapters import Adapter
from axllm.runtime.logits import Logits

NO_ID = -1  # stands for a token that was given as an embedding


@dataclass(frozen=True)
class Span:
    """Tokens whose embeddings are not the table's."""

    start: int
    stop: int
    # (1 + k, stop - start, H): the embeddings, then what is added to the outputs of the first k layers.
    # It is called for each pass that computes some of them, so never for those that are cached.
    embeddings: Callable[[], Array]
    needs_prefill: bool = False  # their three positions differ, and a decode step takes only one


@dataclass(frozen=True)
class Prompt:
    """Caches compare keys. A token's key is its id. The keys within a span, and a salted key, are negative."""

    ids: list[int]
    keys: Array
    spans: tuple[Span, ...] = ()
    checkpoints: tuple[int, ...] = ()  # lengths at which later prompts are likely to part from this one
    positions: Array | None = None  # (3, n): time, height and width. None: each token has its place.

    @classmethod
    def from_ids(cls, ids: Sequence[int]) -> "Prompt":
        return cls(list(ids), np.array(ids, np.int64))

    @classmethod
    def from_embeddings(cls, embeddings: Array) -> "Prompt":
        """Its keys are random, so no other prompt ever matches it."""
        count = len(embeddings)
        keys = span_keys(os.urandom(16), count)
        return cls([NO_ID] * count, keys, (Span(0, count, lambda: embeddings[None]),))

    def __len__(self) -> int:
        return len(self.ids)

    def salted(self, salt: str | None) -> "Prompt":
        """One that shares no prefix with prompts of another salt. Caches compare from the start, so one key does it."""
        if salt is None or not self.ids:
            return self
        keys = self.keys.copy()
        keys[:1] = span_keys(salt_digest(salt) + keys[:1].tobytes(), 1)
        return replace(self, keys=keys)

    def cut(self, length: int) -> "Prompt":
        """Its first tokens. The cut must not fall within a span."""
        spans = tuple(span for span in self.spans if span.start < length)
        positions = None if self.positions is None else self.positions[:, :length]
        return Prompt(self.ids[:length], self.keys[:length], spans, (), positions)

    @cached_property
    def prefill_until(self) -> int:
        """The length up to which it cannot be read by decode steps."""
        return max((span.stop for span in self.spans if span.needs_prefill), default=0)

    @cached_property
    def _lag(self) -> int:
        """How far the positions of the reply are behind its places, since a picture takes few positions."""
        return 0 if self.positions is None else len(self) - 1 - int(self.positions.max())

    def positions_of(self, start: int, stop: int) -> Array:
        """(3, stop - start), for tokens of the prompt or after it."""
        positions = np.tile(np.arange(start - self._lag, stop - self._lag), (3, 1))
        if self.positions is not None:
            known = self.positions[:, start:stop]
            positions[:, : known.shape[1]] = known
        return positions


def salt_digest(salt: str | None) -> bytes:
    """A one-way hash, since what is made from it is stored in cache files."""
    return b"" if salt is None else hashlib.sha256(salt.encode(errors="surrogatepass")).digest()


def span_keys(digest: bytes, count: int) -> Array:
    """The keys of a span whose content has this digest. They are all alike, since a cache compares whole prefixes."""
    return np.full(count, -1 - (xxhash.xxh3_64_intdigest(digest) >> 1), np.int64)


def common_prefix(one: Sequence[int] | Array, other: Sequence[int] | Array) -> int:
    count = min(len(one), len(other))
    if not count:
        return 0
    differs = np.not_equal(one[:count], other[:count])
    first = int(differs.argmax())
    return first if differs[first] else count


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
        self.length = 0
        self.history = 0  # the cache rows that a group must have to see all of this slot's
        self.prompt_logits: PromptLogits | None = None
        self._keys = np.empty(capacity, np.int64)
        self._rows = np.empty(capacity, np.intp)
        self._key_items, self._row_items = self._keys.data, self._rows.data  # for setting one item quickly

    def __len__(self) -> int:
        return self.length

    @property
    def keys(self) -> Array:
        return self._keys[: self.length]

    @property
    def rows(self) -> Array:
        return self._rows[: self.length]

    @property
    def has_gaps(self) -> bool:
        """Whether a mask must hide other rows among this slot's."""
        return self.history > self.length

    @property
    def row_index(self) -> Array | slice:
        """Selects its rows, in any order. A slice is much quicker than an array."""
        return self.rows if self.has_gaps else slice(self.length)

    def append(self, keys: Sequence[int] | Array, first_row: int) -> None:
        start, count = self.length, len(keys)
        if count == 1:
            self._key_items[start], self._row_items[start] = keys[0], first_row
        else:
            self._keys[start : start + count] = keys
            self._rows[start : start + count] = np.arange(first_row, first_row + count)
        self.length += count
        self.history = max(self.history, first_row + count)

    def truncate(self, length: int) -> int:
        """Keep at most `length` tokens. Returns how many are left."""
        if length < self.length:
            self.length = length
            self._measure_history()
            if self.prompt_logits and self.prompt_logits.length > length:
                self.prompt_logits = None
        return self.length

    def fork(self) -> "Slot":
        """Another slot with the same rows. Nothing is copied on the device."""
        twin = Slot(len(self._keys), self.adapter)
        twin.length, twin.history, twin.prompt_logits = self.length, self.history, self.prompt_logits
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
        self.start = self.slot.length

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
        keys: list[int] = self.prompt.keys[self.start : self.stop].tolist()
        return keys + self.ids[len(keys) :]


def same_adapter(one: Adapter | None, other: Adapter | None) -> bool:
    return (one and one.key) == (other and other.key)
