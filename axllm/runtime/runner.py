"""Run one pass: give the stack its segments, and read the logits afterwards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import Array, to_float32
from axllm.device.layout import OutputHead, PassShape
from axllm.device.stack import Stack
from axllm.model.adapters import Adapter
from axllm.model.embeddings import Embeddings
from axllm.runtime.costs import Costs
from axllm.runtime.inputs import DecodeInputs, build_call, compute_spans
from axllm.runtime.logits import Logits, SoftCap
from axllm.runtime.slot import Segment, Slot, same_adapter
from axllm.runtime.states import RecurrentStates


class CorruptCacheError(DeviceError):
    """No cache row can be trusted any more: one may hold a NaN, or a move stopped halfway."""


class Runner:
    def __init__(self, stack: Stack, embeddings: Embeddings, vocab: int, snapshot_bytes: int = 0) -> None:
        """`vocab` is the number of real tokens. Logits past it are padding."""
        self.stack, self.layout = stack, stack.layout
        self.costs = Costs(stack.layout, stack.chunk_cost)
        self.states = RecurrentStates(stack, snapshot_bytes)
        self.embeddings, self.vocab = embeddings, vocab
        self.soft_cap: SoftCap | None = None
        self.adapter: Adapter | None = None  # the one on the device
        # Other threads can work while this one waits for the device, so this is the moment to wake them.
        self.before_device_call: Callable[[], None] = lambda: None
        self._decode_inputs = DecodeInputs(stack.layout, embeddings)
        self._adapter_is_whole = True
        self._real_rows = 0  # of the last pass
        self._hidden: Array | None = None  # its output, once that has been read
        self._logits: Logits | None = None  # the last

    def new_slot(self, adapter: Adapter | None = None) -> Slot:
        return Slot(self.layout.limit, adapter)

    def run(
        self,
        shape: PassShape,
        segments: Sequence[Segment],
        first_row: int,
        depth: int | None = None,
        then_post: bool = False,
    ) -> None:
        """The segments' K and V go to the cache rows from `first_row` on, and then join their slots.

        A check may run only the first `depth` layers, and then sees to the recurrent state itself.
        `then_post` says that `post` will follow, so that a decode step can include it.
        """
        spans = compute_spans(segments)
        self._use_adapter(segments[0].slot.adapter)
        tracks_state = self.states.in_use and depth is None
        if tracks_state:
            assert len(segments) == 1, "recurrent layers read one sequence at a time"
            self.states.load(segments[0].slot)
        began = perf_counter()
        if shape.rows == 1 and not spans:
            call = self._decode_inputs.update(shape, segments[0], first_row, depth, then_post)
        else:
            call = build_call(self.layout, self.embeddings, shape, segments, spans, first_row, depth)
        assert first_row + call.real <= self.layout.limit, "the caller has made room"
        self.before_device_call()
        self.stack.run(call)
        if depth is None:
            seconds = perf_counter() - began
            if self.stack.has_posted:  # costs are of the layers alone. One slow post must not make those look free.
                seconds -= min(self.costs.measured(None) or 0, seconds / 2)
            self.costs.record(shape, seconds)
        self._real_rows, self._hidden = call.real, None
        for segment in segments:
            segment.slot.append(segment.keys, first_row)
            first_row += len(segment.ids)
        if tracks_state:
            self.states.note_pass(segments[0].slot)

    def fill(self, slot: Slot, ids: Sequence[int]) -> None:
        """Append tokens just above the slot's rows, for a caller that has the cache to itself."""
        ids = list(ids)
        while ids:
            shape, count = self.costs.next_pass(slot.history, len(ids))
            self.run(shape, [Segment(slot, ids[:count])], slot.history)
            ids = ids[count:]

    def post(self, row: int = -1, for_shortlist: bool = False) -> Logits:
        """For the token after a row of the last pass."""
        self.before_device_call()
        began = perf_counter()
        output = self.stack.post(row % self._real_rows)
        if not self.stack.has_posted:
            self.costs.record(None, perf_counter() - began)
        if self.layout.head is OutputHead.LOGITS:
            logits, problem = self._scan(output, for_shortlist), "NaN or infinite logits"
        else:
            scores = np.full(self.vocab, -np.inf, np.float32)
            scores[output[(output >= 0) & (output < self.vocab)][:1]] = 0
            logits, problem = Logits(scores, self.vocab), "only ids that are not in the vocabulary"
        if not logits.is_finite:
            raise CorruptCacheError(f"The model computed {problem}. 'axllm doctor MODEL' looks for the cause.")
        return logits

    def _scan(self, output: Array, for_shortlist: bool) -> Logits:
        if self._logits is not None and self._logits.output is output:  # setting up costs more than the scan
            self._logits.scan(for_shortlist)
        else:
            self._logits = Logits(output, self.vocab, self.soft_cap, for_shortlist)
        return self._logits

    def logits(self, row: int = -1, *, padded: bool = False) -> Array:
        """`post`, as a float32 array."""
        return self.post(row).dense(padded=padded)

    def hidden(self, row: int = -1) -> Array:
        """A row of the last pass's output, before the final norm. All of its rows are read in one go."""
        if self._hidden is None:
            self._hidden = to_float32(self.stack.read_output(self._real_rows))
        hidden: Array = self._hidden[row]
        if not np.isfinite(hidden).all():
            raise CorruptCacheError("The model computed NaN or infinity. 'axllm doctor MODEL' looks for the cause.")
        return hidden

    def _use_adapter(self, adapter: Adapter | None) -> None:
        if not (self._adapter_is_whole and same_adapter(adapter, self.adapter)):
            self._adapter_is_whole = False  # if the upload fails, the layers hold a mix of two
            self.stack.set_adapter(adapter)
            self.adapter, self._adapter_is_whole = adapter, True


_CHEAP_GAP = 32  # reading this many needless rows costs a card about as much as one more copy


def rows_in_use(slots: Iterable[Slot], limit: int) -> Array:
    """One flag for each cache row."""
    used = np.zeros(limit, bool)
    for slot in slots:
        used[slot.row_index] = True
    return used


def count_rows(slots: Iterable[Slot], limit: int) -> int:
    return int(np.count_nonzero(rows_in_use(slots, limit)))


def find_free_rows(slots: Sequence[Slot], limit: int, count: int) -> int | None:
    """The start of the lowest run of `count` free rows.

    Low rows keep passes in small groups, and one run takes the fewest copies.
    """
    if len(slots) == 1 and not slots[0].has_gaps:
        start = slots[0].history
        return start if start + count <= limit else None
    start = rows_in_use(slots, limit).tobytes().find(bytes(count))
    return start if start >= 0 else None


def read_rows(stack: Stack, rows: Array, layers: Sequence[int] = ()) -> Iterator[Array]:
    """For these layers, or all with a cache, the K and V of these cache rows in their order: (2, rows, D)."""
    ascending = np.sort(rows)
    breaks = np.flatnonzero(np.diff(ascending) > _CHEAP_GAP) + 1
    runs = [(int(run[0]), int(run[-1]) + 1) for run in np.split(ascending, breaks)]
    fetched = np.concatenate([np.arange(start, stop) for start, stop in runs])
    is_one_run = len(runs) == 1 and np.array_equal(fetched, rows)
    places = np.searchsorted(fetched, rows)
    for layer in layers or stack.layout.kv_layers:
        parts = [stack.read_rows(layer, start, stop) for start, stop in runs]
        yield parts[0] if is_one_run else np.concatenate(parts, axis=1).take(places, axis=1)


def write_rows(stack: Stack, start: int, layers: Iterable[Array]) -> None:
    for layer, rows in zip(stack.layout.kv_layers, layers, strict=True):
        stack.write_rows(layer, start, rows)


def compact(stack: Stack, low: Sequence[Slot], high: Sequence[Slot]) -> None:
    """Move the rows of `low` to the start of the cache and those of `high` to its end. The rest is then free."""
    limit = stack.layout.limit
    low_count = count_rows(low, limit)
    sources = _distinct_rows([*low, *high])
    targets = np.concatenate((np.arange(low_count), np.arange(limit - len(sources) + low_count, limit)))
    try:
        _move(stack, sources, targets)
    except (DeviceError, MemoryError) as error:
        raise CorruptCacheError(f"Moving cache rows failed: {str(error) or 'out of memory'}") from error
    new_rows = np.zeros(limit, np.intp)
    new_rows[sources] = targets
    for slot in (*low, *high):
        slot.renumber(new_rows)


def _distinct_rows(slots: Sequence[Slot]) -> Array:
    """Slot after slot, with a shared row only where it first appears."""
    rows = np.concatenate([slot.rows for slot in slots])
    _, first_places = np.unique(rows, return_index=True)
    return rows[np.sort(first_places)]


def _move(stack: Stack, sources: Array, targets: Array) -> None:
    """Through the host, one layer at a time, since sources and targets overlap."""
    moves = sources != targets
    sources, targets = sources[moves], targets[moves]
    if not len(sources):
        return
    runs = np.split(np.arange(len(targets)), np.flatnonzero(np.diff(targets) != 1) + 1)
    for layer, rows in zip(stack.layout.kv_layers, read_rows(stack, sources), strict=True):
        for run in runs:
            stack.write_rows(layer, int(targets[run[0]]), rows[:, run[0] : run[-1] + 1])
