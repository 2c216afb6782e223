"""What a model reads before it replies: tokens, and spans whose embeddings come from elsewhere."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xxhash

from axllm.tensors import Array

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
