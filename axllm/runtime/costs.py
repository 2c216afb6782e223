"""What passes cost. The unit is one decode step, since the ratio of the two differs tenfold between builds."""

from bisect import bisect_left
from collections import defaultdict, deque
from operator import attrgetter

from axllm.device.layout import Layout, PassShape

# Published builds spend 2 to 25 decode steps on a chunk. The ceiling also keeps one slow measurement
# from ruling a group out for good, as it would never be measured again.
_CHEAPEST, _DEAREST = 2.0, 25.0
_DOUBLES_AT = 500  # history rows that double a chunk's time; published builds: 350 to 1,200

# Moving rows is too rare to measure, so it is estimated for the slowest link: a card on a Raspberry Pi.
_COPY_SECONDS = 1e-4
_BYTES_PER_SECOND = 400e6
_USUAL_STEP_SECONDS = 0.04

_HISTORY = attrgetter("history")


def _smallest(shapes: list[PassShape], history: int) -> PassShape | None:
    """The first of these, which ascend, that can see this history."""
    place = bisect_left(shapes, history, key=_HISTORY)
    return shapes[place] if place < len(shapes) else None


class Costs:
    def __init__(self, layout: Layout, fixed: tuple[float, float] | None = None) -> None:
        """`fixed` replaces measurements by decode steps per chunk and per real row."""
        self.fixed = fixed
        self._layout = layout
        shapes = layout.shapes()
        self._decodes = [shape for shape in shapes if shape.rows == 1]
        self._chunks = {rows: [shape for shape in shapes if shape.rows == rows] for rows in layout.chunks}
        # Of the chunk size that reaches furthest into the context
        self._furthest = max(self._chunks.values(), key=lambda same: same[-1].history + same[-1].rows, default=[])
        self._times: dict[PassShape | None, deque[float]] = defaultdict(lambda: deque(maxlen=8))

    def record(self, shape: PassShape | None, seconds: float) -> None:
        """None is the post model."""
        self._times[shape].append(seconds)

    def measured(self, shape: PassShape | None) -> float | None:
        """The best recent time: noise only ever adds."""
        return min(self._times[shape]) if shape in self._times else None

    def decode(self, history: int) -> PassShape:
        """The smallest decode step on this history."""
        shape = _smallest(self._decodes, history)
        assert shape, "the caller keeps within the context limit"
        return shape

    def chunks(self, history: int) -> list[PassShape]:
        """Every prefill pass that can see this history, smallest first."""
        return [shape for shapes in self._chunks.values() for shape in shapes if shape.history >= history]

    def smallest_chunks(self, history: int) -> list[PassShape]:
        """The first of those for each chunk size."""
        return [shape for shapes in self._chunks.values() if (shape := _smallest(shapes, history))]

    def chunk(self, history: int) -> PassShape | None:
        for shapes in self._chunks.values():
            if shape := _smallest(shapes, history):
                return shape
        return None

    def steps(self, shape: PassShape, real: int, *, optional: bool = False) -> float:
        """What a pass with this many real rows costs.

        A group that was never run counts as cheap, so that a prompt tries it. For work that is `optional`,
        such as a draft or sharing, it counts as dear instead.
        """
        if shape.rows == 1:
            return 1.0
        if self.fixed:
            return self.fixed[0] + self.fixed[1] * real
        step_shape = self.decode(min(shape.history, self._layout.limit))
        chunk, step = self._seconds(shape, optional), self._seconds(step_shape, False)
        if not chunk or not step:
            return _DEAREST / 2 if optional else _CHEAPEST
        return chunk / step if optional else min(chunk / step, _DEAREST)

    def _seconds(self, shape: PassShape, extrapolate: bool) -> float | None:
        if seconds := self.measured(shape):
            return seconds
        known = sorted((x.history, min(times)) for x, times in self._times.items() if x and x.rows == shape.rows)
        if not known:
            return None
        (low, first), (high, last) = known[0], known[-1]
        if not extrapolate:
            return max((seconds for history, seconds in known if history <= shape.history), default=first)
        if high > low and last > first:
            return max(first + (last - first) * (shape.history - low) / (high - low), first / 2)
        return last * (_DOUBLES_AT + shape.history) / (_DOUBLES_AT + high)

    def next_pass(self, history: int, remaining: int) -> tuple[PassShape, int]:
        """The cheapest pass for one sequence alone, and how many of its remaining tokens that takes."""
        best, count, per_token = self.decode(history), 1, 1.0
        if remaining == 1:
            return best, count
        for rows, shapes in self._chunks.items():
            shape = _smallest(shapes, history)
            if shape is None:
                continue
            real = min(rows, remaining)
            cost = self.steps(shape, real)
            # Stopping short, at the last group's edge, leaves room for one more whole chunk.
            short = shapes[-1].history - history
            if short < real and min(short, remaining - real) > cost:
                return shape, short
            if cost / real < per_token:
                best, count, per_token = shape, real, cost / real
        return best, count

    @property
    def last_prefill_start(self) -> int:
        """The greatest length at which a prefill pass can begin."""
        return self._furthest[-1].history if self._furthest else 0

    def next_prefill(self, history: int, held: int, remaining: int, required: int) -> tuple[PassShape, int] | None:
        """`next_pass` for a sequence of `held` tokens whose next `required` ones decode cannot read.

        None if its rows lie too high for any prefill group.
        """
        shape = _smallest(self._furthest, history)
        if shape is None:
            return None
        count = min(shape.rows, remaining)
        if count < required and held + count > self.last_prefill_start:
            count = self.last_prefill_start - held or required
        return shape, count

    def prompt(self, history: int, remaining: int, first_row: int) -> float:
        """What it costs one sequence alone to read so many tokens into the cache rows from `first_row` on."""
        total = 0.0
        while remaining:
            shape, count = self.next_pass(min(history, self._layout.limit), remaining)
            if shape.rows == 1:
                return total + remaining
            total += self.steps(shape, count, optional=True)
            remaining -= count
            first_row += count
            history = max(history, first_row)
        return total

    def one_token_each(self, history: int, sequences: int) -> float:
        """What it costs to advance so many sequences by one token each, together or in turn."""
        shape = self.chunk(history)
        if shape is None:
            return sequences
        real = min(sequences, shape.rows)
        return min(sequences, self.steps(shape, real, optional=True) * sequences / real)

    def move(self, rows: int) -> float:
        """What it costs to move so many cache rows, out to the host and back."""
        copies = 4 * len(self._layout.kv_layers)
        seconds = copies * _COPY_SECONDS + 2 * rows * self._layout.row_bytes / _BYTES_PER_SECOND
        step = None if self.fixed else self._seconds(self.decode(0), False)
        return seconds / (step or _USUAL_STEP_SECONDS)
