"""A tokenizer's tokens, and the way from text to their ids.

The `tokenizers` library builds hash maps of every token and merge at each start. That costs more time and memory
than all else in a launch, and no other Python thread runs meanwhile. So the library gets only the alphabet.
It still finds added tokens, normalises, splits words and spells them. The merges are then applied here.
"""

import heapq
from bisect import bisect_left
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import tokenizers

from axllm.base.tensors import Array

_LONG_TEXT = 1 << 16  # characters


def encode_with(inner: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
    """Only a batch lets other Python threads run meanwhile. It starts a pool of threads, so it is for long texts."""
    if len(text) > _LONG_TEXT:
        return inner.encode_batch([text], add_special_tokens=add_special_tokens)[0]
    return inner.encode(text, add_special_tokens=add_special_tokens)


def _remember_no_words(model: tokenizers.models.Model) -> None:
    """In tokenizers 0.23, BPE's word cache outlives its model, so each load would leave megabytes behind."""
    if isinstance(model, tokenizers.models.BPE) and hasattr(model, "_resize_cache"):
        model._resize_cache(0)


class Vocabulary:
    """All of it is held by the `tokenizers` library. `PackedVocabulary` is the quicker and smaller kind."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        inner.no_truncation()
        inner.no_padding()
        _remember_no_words(inner.model)
        self.inner = inner
        self.added = inner.get_added_tokens_decoder()  # by id
        self.base_size = inner.get_vocab_size(with_added_tokens=False)

    def id_to_token(self, number: int) -> str | None:
        return self.inner.id_to_token(number)

    def token_to_id(self, token: str) -> int | None:
        return self.inner.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return encode_with(self.inner, text, add_special_tokens).ids

    def finish(self, inner_ids: list[int], encoding: tokenizers.Encoding) -> list[int]:
        """The model's ids for the ids that `inner` gives a text. The encoding tells where its words begin."""
        return inner_ids


_REMEMBERED_WORDS, _LONGEST_REMEMBERED = 4096, 32


class Tables(NamedTuple):
    """Arrays of unsigned integers. A pair of ids is one number: see `pair_of`."""

    text: Array  # every token's UTF-8, in the order of their ids
    starts: Array  # where each token begins in `text`, and where the last one ends
    alphabetical: Array  # the ids, sorted by their UTF-8
    true_ids: Array  # by the id that the library has for a letter or an added token
    pairs: Array  # those that merge, sorted
    ranks: Array  # for each of `pairs`; the lowest merges first
    results: Array  # for each of `pairs`, the id that it becomes
    neighbours: Array  # the pairs of letters that some merge joins, sorted


class Traits(NamedTuple):
    base_size: int
    before: list[int]  # the special tokens around a raw prompt
    after: list[int]
    whole_words: bool  # the library's `ignore_merges`: a word that is a token needs no merges


def pair_of(left: Array, right: Array) -> Array:
    pairs: Array = left.astype(np.uint64) << np.uint64(32) | right.astype(np.uint64)
    return pairs


class PackedVocabulary(Vocabulary):
    def __init__(self, speller: tokenizers.Tokenizer, tables: Tables, traits: Traits) -> None:
        """`speller` is the tokenizer without merges, and without the tokens that only merges make."""
        super().__init__(speller)
        self.tables, self.traits = tables, traits
        self.added = {int(tables.true_ids[number]): token for number, token in self.added.items()}
        self.base_size = traits.base_size
        # One item of a memoryview is read several times as quickly as one of an array.
        self._text, self._starts = tables.text.data, tables.starts.data
        self._pairs, self._ranks, self._results = tables.pairs.data, tables.ranks.data, tables.results.data
        self._remembered_word = lru_cache(_REMEMBERED_WORDS)(self._word)

    def id_to_token(self, number: int) -> str | None:
        return (self._utf8(number).decode() or None) if 0 <= number < len(self._starts) - 1 else None

    def token_to_id(self, token: str) -> int | None:
        if (number := self.inner.token_to_id(token)) is not None:
            return int(self.tables.true_ids[number])
        return self._find(token.encode())

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        encoding = encode_with(self.inner, text)
        ids = self.finish(encoding.ids, encoding)
        return [*self.traits.before, *ids, *self.traits.after] if add_special_tokens else ids

    def finish(self, inner_ids: list[int], encoding: tokenizers.Encoding) -> list[int]:
        if not inner_ids:
            return []
        letters = self.tables.true_ids[inner_ids]
        ends_word = np.diff(np.array(encoding.word_ids)) != 0
        if not self.traits.whole_words:  # some tokenizers take a whole text for one word, so cut it where we can
            ends_word |= ~_contains(self.tables.neighbours, pair_of(letters[:-1], letters[1:]))
        spelled, ids = tuple(letters.tolist()), []
        for start, end in pairwise([0, *(np.flatnonzero(ends_word) + 1).tolist(), len(spelled)]):
            word = spelled[start:end]
            ids += self._remembered_word(word) if len(word) <= _LONGEST_REMEMBERED else self._word(word)
        return ids

    def _utf8(self, number: int) -> bytes:
        return bytes(self._text[self._starts[number] : self._starts[number + 1]])

    def _find(self, token: bytes) -> int | None:
        ids = self.tables.alphabetical.data
        at = bisect_left(ids, token, key=self._utf8)
        return ids[at] if at < len(ids) and self._utf8(ids[at]) == token else None

    def _word(self, letters: tuple[int, ...]) -> list[int]:
        if self.traits.whole_words and len(letters) > 1:
            token = self._find(b"".join(map(self._utf8, letters)))
            if token is not None:
                return [token]
        return self._merge(letters)

    def _merge(self, letters: tuple[int, ...]) -> list[int]:
        """Byte-pair encoding: join the pair of the lowest rank, the leftmost first, until none is left."""
        gone, count = -1, len(letters)
        tokens = list(letters)  # a merge's result takes the place of its left part
        following, preceding = list(range(1, count + 1)), list(range(-1, count - 1))
        queue: list[tuple[int, int, int, int]] = []

        def consider(left: int, right: int) -> None:
            pair = tokens[left] << 32 | tokens[right]
            at = bisect_left(self._pairs, pair)
            if at < len(self._pairs) and self._pairs[at] == pair:
                heapq.heappush(queue, (self._ranks[at], left, pair, self._results[at]))

        for left in range(count - 1):
            consider(left, left + 1)
        while queue:
            _, left, pair, result = heapq.heappop(queue)
            right = following[left]
            if right == count or tokens[left] << 32 | tokens[right] != pair:
                continue  # another merge has taken one of the two
            tokens[left], tokens[right] = result, gone
            following[left] = following[right]
            if following[left] < count:
                preceding[following[left]] = left
                consider(left, following[left])
            if preceding[left] >= 0:
                consider(preceding[left], left)
        return [token for token in tokens if token != gone]


def _contains(ordered: Array, values: Array) -> Array:
    """`np.isin` would sort the table again each time."""
    return np.searchsorted(ordered, values, "left") < np.searchsorted(ordered, values, "right")
