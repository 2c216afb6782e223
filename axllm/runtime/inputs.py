"""From a pass's segments to the tensors that the layers take."""

from collections.abc import Iterator, Sequence
from time import perf_counter

import numpy as np

from axllm.base.tensors import BF16, Array, as_bytes
from axllm.device.layout import HIDE, Group, Layout, PassShape
from axllm.device.stack import Call
from axllm.model.embeddings import ENCODED, Embeddings
from axllm.runtime.slot import NO_ID, Segment, Slot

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
        length = slot.length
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
    return np.expand_dims(mask.view(BF16), 0)


def _show_all(cached: Array, new: Array, segment: Segment) -> None:
    cached[:, segment.slot.row_index] = SHOW
    new[np.tri(len(new), dtype=bool)] = SHOW


def _show_window(cached: Array, new: Array, segment: Segment, window: int) -> None:
    oldest = max(segment.start + 1 - window, 0)  # that the first new token sees
    distance = np.arange(segment.start, segment.stop)[:, None] - np.arange(oldest, segment.stop)
    values = np.where((distance >= 0) & (distance < window), SHOW, HIDE)
    cached[:, segment.slot.rows[oldest:]] = values[:, : segment.start - oldest]
    new[:] = values[:, segment.start - oldest :]


SpanRows = list[tuple[slice, Array]]  # rows of the pass, and (1 + k, rows, H) for them


class DecodeInputs:
    """A decode step's tensors. They are kept, and each step changes only what differs."""

    def __init__(self, layout: Layout, embeddings: Embeddings) -> None:
        self._layout, self._embeddings = layout, embeddings
        self._hidden = np.zeros((1, 1, layout.hidden), BF16)
        self._hidden_bytes = as_bytes(self._hidden).data
        self._positions = np.zeros((layout.position_rows[1], 1), np.uint32)
        self._position_items = self._positions.reshape(-1).data
        self._shape: PassShape | None = None  # that the masks are for
        self._masks: list[Array] = []
        self._attention_masks: list[DecodeMask] = []

    def update(self, shape: PassShape, segment: Segment, first_row: int, depth: int | None, then_post: bool) -> Call:
        """The call is valid until the next one."""
        if shape is not self._shape:
            self._make_masks(shape)
        for mask in self._attention_masks:
            mask.show(segment.slot)
        hidden, positions = self._hidden, self._positions
        self._hidden_bytes[:] = self._embeddings.bf16_row(segment.ids[0])
        if segment.prompt is None:
            for axis in range(len(positions)):
                self._position_items[axis] = segment.start
        else:
            positions[:] = segment.positions[: len(positions)]
        per_layer = self._embeddings.per_layer(segment.ids, hidden[0]) if self._layout.per_layer_width else None
        return Call(shape, hidden, positions, self._masks, first_row, 1, depth, per_layer, None, then_post)

    def _make_masks(self, shape: PassShape) -> None:
        self._shape, self._masks, self._attention_masks = shape, [], []
        for group, layer_type in zip(shape.groups, self._layout.layer_types, strict=True):
            if layer_type.recurrent:
                self._masks.append(recurrent_mask(1, 1))
            else:
                self._attention_masks.append(DecodeMask(group, layer_type.window))
                self._masks.append(self._attention_masks[-1].array)


def compute_spans(segments: Sequence[Segment]) -> SpanRows:
    """The parts of spans that lie in this pass. An encoder may run for them."""
    parts: SpanRows = []
    if len(segments) == 1 and segments[0].prompt is None:
        return parts
    for segment, rows in _with_rows(segments):
        for span in segment.prompt.spans if segment.prompt else ():
            start, stop = max(span.start, segment.start), min(span.stop, segment.stop)
            if start < stop:
                began = perf_counter()
                values = span.embeddings()[:, start - span.start : stop - span.start]
                segment.encoder_time += perf_counter() - began
                first = rows.start + start - segment.start
                parts.append((slice(first, first + stop - start), values))
    return parts


def build_call(
    layout: Layout,
    embeddings: Embeddings,
    shape: PassShape,
    segments: Sequence[Segment],
    spans: SpanRows,
    first_row: int,
    depth: int | None,
) -> Call:
    ids = [token for segment in segments for token in segment.ids]
    real = len(ids)
    hidden = np.zeros((1, shape.rows, layout.hidden), BF16)
    hidden[0, :real] = embeddings[ids]
    for rows, values in spans:
        hidden[0, rows] = values[0]
        ids[rows] = [NO_ID if token == NO_ID else ENCODED for token in ids[rows]]

    positions = np.zeros((layout.position_rows[shape.rows], shape.rows), np.uint32)
    for segment, rows in _with_rows(segments):
        positions[:, rows] = segment.positions[: len(positions)]

    masks = [
        recurrent_mask(shape.rows, real) if layer_type.recurrent else build_mask(group, layer_type.window, segments)
        for group, layer_type in zip(shape.groups, layout.layer_types, strict=True)
    ]
    per_layer = embeddings.per_layer(ids, hidden[0, :real])
    if per_layer is not None:
        per_layer = np.pad(per_layer, ((0, 0), (0, shape.rows - real), (0, 0)))
    return Call(shape, hidden, positions, masks, first_row, real, depth, per_layer, _deepstack(spans, hidden))


def _deepstack(spans: SpanRows, hidden: Array) -> Array | None:
    layers = max((len(values) - 1 for _, values in spans), default=0)
    if not layers:
        return None
    features = np.zeros((layers, *hidden.shape[1:]), BF16)
    for rows, values in spans:
        features[: len(values) - 1, rows] = values[1:]
    return features


def _with_rows(segments: Sequence[Segment]) -> Iterator[tuple[Segment, slice]]:
    first = 0
    for segment in segments:
        yield segment, slice(first, first + len(segment.ids))
        first += len(segment.ids)
