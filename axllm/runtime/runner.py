"""Run one pass: give the stack its segments, and read the logits afterwards."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from axllm.backends.layout import OutputHead, PassShape
from axllm.backends.stack import Call, Stack
from axllm.errors import DeviceError
from axllm.model.adapters import Adapter
from axllm.model.embeddings import Embeddings
from axllm.runtime.costs import Costs
from axllm.runtime.inputs import DecodeInputs, build_call, compute_spans
from axllm.runtime.logits import Logits
from axllm.runtime.slot import Segment, Slot, same_adapter
from axllm.runtime.soft_cap import SoftCap
from axllm.runtime.states import RecurrentStates
from axllm.tensors import Array, to_float32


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
        self.decode_inputs = DecodeInputs(stack.layout, embeddings)
        self._adapter_is_whole = True
        self._real_rows = 0  # of the last pass
        self._hidden: Array | None = None  # its output, once that has been read

    def new_slot(self, adapter: Adapter | None = None) -> Slot:
        return Slot(self.layout.limit, adapter)

    def run(self, shape: PassShape, segments: Sequence[Segment], first_row: int, depth: int | None = None) -> Call:
        """The segments' K and V go to the cache rows from `first_row` on, and then join their slots.

        A check may run only the first `depth` layers, and then sees to the recurrent state itself.
        """
        spans = compute_spans(segments)
        self._use_adapter(segments[0].slot.adapter)
        tracks_state = self.states.in_use and depth is None
        if tracks_state:
            assert len(segments) == 1, "recurrent layers read one sequence at a time"
            self.states.load(segments[0].slot)
        began = perf_counter()
        if shape.rows == 1 and not spans:
            call = self.decode_inputs.update(shape, segments[0], first_row, depth)
        else:
            call = build_call(self.layout, self.embeddings, shape, segments, spans, first_row, depth)
        assert first_row + call.real <= self.layout.limit, "the caller has made room"
        self.before_device_call()
        self.stack.run(call)
        if depth is None:
            self.costs.record(shape, perf_counter() - began)
        self._real_rows, self._hidden = call.real, None
        for segment in segments:
            segment.slot.append(segment.keys, first_row)
            first_row += len(segment.ids)
        if tracks_state:
            self.states.note_pass(segments[0].slot)
        return call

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
        self.costs.record(None, perf_counter() - began)
        if self.layout.head is OutputHead.LOGITS:
            logits, problem = Logits(output, self.vocab, self.soft_cap, for_shortlist), "NaN or infinite logits"
        else:
            scores = np.full(self.vocab, -np.inf, np.float32)
            scores[output[(output >= 0) & (output < self.vocab)][:1]] = 0
            logits, problem = Logits(scores, self.vocab), "only ids that are not in the vocabulary"
        if not logits.is_finite:
            raise CorruptCacheError(f"The model computed {problem}. 'axllm doctor MODEL' looks for the cause.")
        return logits

    def logits(self, row: int = -1, *, padded: bool = False) -> Array:
        """`post`, as a float32 array."""
        return self.post(row).dense(padded=padded)

    def hidden(self, row: int = -1) -> Array:
        """A row of the last pass's output, before the final norm. All of its rows are read in one go."""
        if self._hidden is None:
            self._hidden = to_float32(self.stack.read_output(self._real_rows))
        if not np.isfinite(self._hidden[row]).all():
            raise CorruptCacheError("The model computed NaN or infinity. 'axllm doctor MODEL' looks for the cause.")
        return self._hidden[row]

    def _use_adapter(self, adapter: Adapter | None) -> None:
        if not (self._adapter_is_whole and same_adapter(adapter, self.adapter)):
            self._adapter_is_whole = False  # if the upload fails, the layers hold a mix of two
            self.stack.set_adapter(adapter)
            self.adapter, self._adapter_is_whole = adapter, True
