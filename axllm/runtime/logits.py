"""The post model's output, and ways to find its best tokens without converting all of it to float32.

Positive bf16 numbers have the same order as their bits do, read as int16, and numpy scans integers very quickly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import BF16, Array, to_float32
from axllm.device.drivers.library import compiled, pointer
from axllm.device.layout import OutputHead
from axllm.device.stack import Stack
from axllm.model.description import Model
from axllm.model.embeddings import Embeddings

HOST, POST_MODEL = "host", "post model"
_PROBES, _VOTES_NEEDED = 8, 6
_CLEARLY = 3  # how many times better one explanation of a probe must fit than the other
_ROUNDING = 0.02  # how far from the limit a capped logit may come out


@dataclass(frozen=True)
class SoftCap:
    limit: float
    applied_by: str = HOST

    def apply(self, logits: Array) -> Array:
        if self.applied_by == POST_MODEL:
            return logits
        # An infinite logit must stay a fault, and not pass for the limit.
        return np.where(np.isfinite(logits), self.limit * np.tanh(logits / self.limit), logits)


def settle_soft_cap(model: Model, stack: Stack, embeddings: Embeddings) -> SoftCap | None:
    """Feed the post model some embedding rows. The output head is the same table, so each gives one large logit."""
    limit = model.host_steps.soft_cap
    if not limit or stack.layout.head is not OutputHead.LOGITS:
        return None
    if not model.compiled:  # the simulator's post model never caps
        return SoftCap(limit, HOST)
    votes = []
    for probe in range(1, _PROBES + 1):
        row = embeddings[probe * len(embeddings) // (_PROBES + 1)].astype(BF16)
        logits = np.abs(to_float32(stack.post_of(row)))
        if logits.max() > limit * (1 + _ROUNDING):  # no capped logit can be
            return SoftCap(limit, HOST)
        stops_at_limit = logits.max() >= limit * (1 - _ROUNDING)
        votes.append(POST_MODEL if stops_at_limit else _vote_by_halves(stack, row, int(logits.argmax()), limit))
    for applied_by in (HOST, POST_MODEL):
        if votes.count(applied_by) >= _VOTES_NEEDED:
            return SoftCap(limit, applied_by)
    raise ModelError(
        f"The logits of {model.name} need a soft cap of {limit:g}, but its post model does not show whether it applies "
        "the cap. The cap or the embedding file may be another model's. "
        "Point --tokenizer at the original checkpoint, whose config.json gives the cap."
    )


def _vote_by_halves(stack: Stack, row: Array, token: int, limit: float) -> str | None:
    """Who must cap, judged by a logit below the limit.

    Without a cap, a logit times its row's length is linear in the row. So the row's two halves add up to the whole.
    With a cap, they do so only once it is undone.
    """
    first, second = row.copy(), row.copy()
    first[len(row) // 2 :] = second[: len(row) // 2] = 0
    parts = (row, first, second)
    logits = np.array([float(stack.post_of(part)[token]) for part in parts])
    uncapped = limit * np.arctanh(np.clip(logits / limit, -0.999, 0.999))
    weights = np.linalg.norm(to_float32(np.stack(parts)), axis=1) * [1, -1, -1]
    error_as_given, error_uncapped = abs(weights @ logits), abs(weights @ uncapped)
    if _CLEARLY * error_as_given < error_uncapped:
        return HOST
    return POST_MODEL if _CLEARLY * error_uncapped < error_as_given else None


_INFINITY, _MINUS_INFINITY = 0x7F80, 0xFF80  # in bf16. The bits just above each are NaNs.
_DEPTH = 32  # rows that the logits are folded into
_BLOCK = 4096
_FEW = 500  # numpy keeps the GIL for arithmetic on so few, but never for argmin
_MOST_IN_C = 1 << 20  # tokens; logits.c keeps a row on its stack
_REFERENCE_STEP = 32  # in units of the temperature; the best weight is then within e^16 of 1


class Logits:
    """For one position. Like the stack's output, it is valid until the stack's next use, unless it is copied."""

    def __init__(self, output: Array, vocab: int, soft_cap: SoftCap | None = None, for_shortlist: bool = False) -> None:
        """`vocab` is the number of real tokens. Logits past it are padding."""
        self.output, self._real, self._soft_cap = output, output[:vocab], soft_cap
        suits_c = output.dtype == BF16 and output.flags.c_contiguous and _DEPTH <= vocab <= _MOST_IN_C
        self._in_c = _FoldedInC(self._real.view(np.int16)) if suits_c and compiled("axllm_fold") else None
        self.scan(for_shortlist)

    def scan(self, for_shortlist: bool) -> None:
        """Look at what the output holds now. A device writes every token's logits to the same array.

        The scan for NaN also finds the best token. With `for_shortlist` it prepares `shortlist` instead.
        That only changes the speed: either result is worked out later if it is needed.
        """
        self._bits: Array | None = None  # where their order finds the best
        self._folded: _Folded | _FoldedInC | None = self._in_c
        if self._in_c:
            self.best = self._in_c.fold()
            if self.best >= 0:
                self._bits, self.is_finite = self._in_c.bits, True
                return
        elif self.output.dtype == BF16:
            vars(self).pop("best", None)  # that of the scan before
            bits = self._real.view(np.int16)
            if for_shortlist and len(bits) >= _DEPTH:
                self._folded = _Folded(bits)
                highest = self._folded.highest
            else:
                self.best = _first_highest(bits)
                highest = bits.item(self.best)
            if 0 < highest < _INFINITY and int(np.maximum.reduce(bits.view(np.uint16))) <= _MINUS_INFINITY:
                self._bits, self.is_finite = bits, True
                return
        values = self._real.astype(np.float32)
        self.best = int(values.argmax())  # a NaN, if there is one
        self.is_finite = bool(np.isfinite(values[self.best]))

    @cached_property
    def best(self) -> int:
        """The first id with the highest logit."""
        return _first_highest(self._real.view(np.int16))

    def __len__(self) -> int:
        return len(self._real)

    def copy(self) -> "Logits":
        return Logits(self.output.copy(), len(self), self._soft_cap)

    def dense(self, *, padded: bool = False) -> Array:
        """A new float32 array, with one value for each real token unless `padded`."""
        return self._convert(self.output if padded else self._real)

    def of(self, ids: Array) -> Array:
        return self._convert(self._real[ids])

    def _convert(self, raw: Array) -> Array:
        values = raw.astype(np.float32)
        return self._soft_cap.apply(values) if self._soft_cap else values

    def shortlist(self, count: int, changed: Array | None, may_rise: bool = True) -> Array | None:
        """A few ids, ascending, among which the best `count` lie whatever becomes of the `changed` ones.

        Those are all listed if they `may_rise`. None if the bits cannot tell, as when too few logits are positive.
        """
        if self._bits is None or len(self._bits) < count * _DEPTH:
            return None
        if changed is None and count == 1:
            return np.array([self.best])
        high = (self._folded or _Folded(self._bits)).shortlist(count, changed)
        return _union(high, changed) if may_rise and high is not None and changed is not None else high

    def weights(self, best: float, temperature: float) -> tuple[Array, float]:
        """Every token's weight beside a reference score near `best`, and that reference. Only for bf16 logits.

        There are just 65,536 bf16 numbers, so their weights are looked up. The table lasts while `best` changes little.
        """
        step = _REFERENCE_STEP * min(temperature, 1)
        reference = round(best / step) * step
        table = _weight_table(reference, temperature, self._soft_cap)
        bits, weights = np.ascontiguousarray(self._real).view(np.uint16), np.empty(len(self), np.float32)
        if look_up := compiled("axllm_look_up", keeps_gil=True):
            look_up(pointer(bits), len(bits), pointer(table), pointer(weights))
        else:
            table.take(bits, out=weights, mode="wrap")  # that mode checks no bounds
        return weights, reference


def _first_highest(bits: Array) -> int:
    """By blocks, since argmax first copies an array that is read-only, as a driver's is."""
    start = _BLOCK * int(np.maximum.reduceat(bits, _block_starts(len(bits))).argmax())
    return start + int(bits[start : start + _BLOCK].argmax())


@lru_cache(maxsize=4)
def _block_starts(length: int) -> Array:
    return np.arange(0, length, _BLOCK)


class _Folded:
    """The bits, folded into rows, with a few left over at the end. A column's peak is its maximum.

    The best logits lie in the columns with the highest peaks, or among those left over.
    """

    def __init__(self, bits: Array) -> None:
        self._bits, self._width = bits, len(bits) // _DEPTH
        self._end = _DEPTH * self._width  # of the rows
        self._peaks = np.maximum.reduce(bits[: self._end].reshape(_DEPTH, self._width))
        self._highest_left_over = max(bits.data[self._end :], default=0)
        self.highest: int = max(self._peaks.item(self._peaks.argmax()), self._highest_left_over)

    def shortlist(self, count: int, changed: Array | None) -> Array | None:
        ranked = self._peaks.astype(np.int32)  # numpy partitions these several times quicker than int16
        if changed is not None:
            ranked[changed % self._width] = 0  # these columns set no floor: a penalty may lower their peaks
        ranked.partition(-count)
        floor = ranked.item(-count)
        if floor <= 0:
            return None
        places = (_row_starts(self._width) + (self._peaks >= floor).nonzero()[0]).ravel()
        if self._highest_left_over >= floor:
            places = np.concatenate((places, np.arange(self._end, len(self._bits))))
        high: Array = places[self._bits.take(places) >= floor]
        return high


class _FoldedInC:
    """The same by logits.c, which keeps the GIL. A busy thread would take that for 5 ms at each of numpy's scans."""

    def __init__(self, bits: Array) -> None:
        self.bits, self._peaks = bits, np.empty(len(bits) // _DEPTH, np.int16)
        self._ids = np.empty(len(bits), np.intp)  # only the pages that are written take memory
        folded = pointer(bits), len(bits), pointer(self._peaks), len(self._peaks)
        self.fold = _bind("axllm_fold", *folded)  # returns the best token, or -1 if the bits cannot tell
        self._shortlist = _bind("axllm_shortlist", *folded, pointer(self._ids))

    def shortlist(self, count: int, changed: Array | None) -> Array | None:
        lowered = b"" if changed is None else changed.astype(np.intp, copy=False).tobytes()
        found = self._shortlist(count, lowered, len(lowered) // self._ids.itemsize)
        return self._ids[:found].copy() if found else None


def _bind(name: str, *arguments: object) -> Callable[..., int]:
    function = compiled(name, keeps_gil=True)
    assert function
    return partial(function, *arguments)


@lru_cache(maxsize=4)
def _row_starts(width: int) -> Array:
    return width * np.arange(_DEPTH)[:, None]


def _union(one: Array, other: Array) -> Array:
    """Like np.union1d, which is several times slower."""
    both = np.concatenate((one, other))
    both.sort()
    return both[np.concatenate(([True], both[1:] != both[:-1]))]


def weigh(scores: Array, reference: float, temperature: float) -> Array:
    """Probabilities up to a factor. Those under e^-80 become zero, as denormal numbers are very slow."""
    weights = scores - float(reference)
    if temperature != 1:
        weights *= np.float32(1 / temperature)
    if len(weights) <= _FEW or weights.item(weights.argmin()) < -80:
        weights[weights < -80] = -np.inf
    return np.exp(weights, out=weights)


@lru_cache(maxsize=4)
def _weight_table(reference: float, temperature: float, soft_cap: SoftCap | None) -> Array:
    with np.errstate(all="ignore"):  # it includes numbers that no logit is
        values = np.arange(1 << 16, dtype=np.uint16).view(BF16).astype(np.float32)
        values[np.isnan(values)] = -np.inf
        return weigh(soft_cap.apply(values) if soft_cap else values, reference, temperature)
