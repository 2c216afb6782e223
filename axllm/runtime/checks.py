"""Short runs that show whether a device keeps the contract: layer kinds, shortcuts, and masks."""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import BF16, Array, to_float32
from axllm.device.layout import Layout, OutputHead, PassShape
from axllm.device.stack import Fault, Shortcut, Stack
from axllm.runtime.runner import CorruptCacheError, Runner
from axllm.runtime.slot import Segment, Slot

log = logging.getLogger(__name__)

AGREES = 0.9  # loose: a quantised build rounds differently in prefill and decode, but a fault gives noise


def similarity(one: Array, other: Array) -> float:
    """The correlation of two arrays: 1 if they are equal, 0 if either is blank or not finite."""
    with np.errstate(all="ignore"):
        a, b = (to_float32(array).ravel().astype(np.float64) for array in (one, other))
        a, b = a - a.mean(), b - b.mean()
        value = float((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()))  # `@` would wait for BLAS's threads
    return value if np.isfinite(value) else 0.0


def read_tokens(runner: Runner, slot: Slot, tokens: list[int], chunk: PassShape | None) -> None:
    """Append the tokens in one pass of `chunk`, or without one, through decode."""
    if chunk:
        runner.run(chunk, [Segment(slot, tokens)], slot.history)
    else:
        for token in tokens:
            runner.run(runner.costs.decode(slot.history), [Segment(slot, [token])], slot.history)


def layer_outputs(stack: Stack, run: Callable[[], object]) -> list[Array]:
    """For each layer that `run` reaches, its output rows from all of the passes."""
    outputs: dict[int, list[Array]] = defaultdict(list)
    stack.tap = lambda layer, rows: outputs[layer].append(rows.copy())
    try:
        run()
    finally:
        stack.tap = None
    return [np.concatenate(parts) for parts in outputs.values()]


_PAD_EFFECT = 0.25  # of the whole state's effect on the next token; rounding stays far below it
_SAME_EFFECT = 0.5  # a group that ignores the state scores 0
_NOISIER = 3  # times the error of the layers with their own rows


class KindCheck(NamedTuple):
    name: str
    fault: Fault
    passes: Callable[[Runner, list[int]], bool]  # given a few tokens, and the cache to itself
    if_passed: str
    if_failed: str


def pad_rows_leave_state(runner: Runner, tokens: list[int]) -> bool:
    """After a padded chunk, the next token must come out as it does after the same tokens through decode."""
    for shape in _recurrent_chunks(runner.layout, history=0):
        *opening, probe = tokens[: shape.rows]
        without_state = _probe(runner, _start(runner, [], None), probe, None)
        after_decode = _probe(runner, _start(runner, opening, None), probe, None)
        after_chunk = _probe(runner, _start(runner, opening, shape), probe, None)
        if not np.linalg.norm(after_chunk - after_decode) < _PAD_EFFECT * np.linalg.norm(without_state - after_decode):
            return False
    return True


def chunks_read_state(runner: Runner, tokens: list[int]) -> bool:
    """The state must change a chunk's output as it changes a decode step's.

    Comparing the changes cancels out how differently the two groups round.
    """
    *opening, probe = tokens
    shapes = [None, *_recurrent_chunks(runner.layout, history=len(opening))]
    slot = _start(runner, opening, None)
    with_state = [_probe(runner, slot, probe, shape) for shape in shapes]
    runner.stack.write_state(None)
    in_decode, *in_chunks = (
        x - _probe(runner, slot, probe, shape) for x, shape in zip(with_state, shapes, strict=True)
    )
    return all(similarity(in_decode, change) >= _SAME_EFFECT for change in in_chunks)


def _recurrent_chunks(layout: Layout, history: int) -> list[PassShape]:
    """The smallest pass for each prefill group that the first recurrent layer runs after so many tokens, or more."""
    layer_type = layout.type_of[layout.recurrent_layers[0]]
    shapes = [shape for shape in layout.shapes() if shape.rows > 1 and shape.history >= history]
    return sorted({shape.groups[layer_type]: shape for shape in reversed(shapes)}.values())


def _advance(runner: Runner, slot: Slot, tokens: list[int], chunk: PassShape | None) -> None:
    """Only as far as the first recurrent layer, so a pass takes a small part of the usual time."""
    depth = runner.layout.recurrent_layers[0] + 1
    runner.run(chunk or runner.costs.decode(slot.history), [Segment(slot, tokens)], slot.history, depth)


def _start(runner: Runner, tokens: list[int], chunk: PassShape | None) -> Slot:
    """Read tokens from a blank state: in one chunk, or else one by one."""
    slot = runner.new_slot()
    runner.states.start_blank()
    for piece in [tokens] if chunk else [[token] for token in tokens]:
        _advance(runner, slot, piece, chunk)
    return slot


def _probe(runner: Runner, slot: Slot, token: int, chunk: PassShape | None) -> Array:
    """What the first recurrent layer makes of one more token. The slot and the state stay as they are."""
    outputs = layer_outputs(runner.stack, lambda: _advance(runner, slot.fork(), [token], chunk))
    runner.stack.undo_state()
    return to_float32(outputs[-1])


def shared_rows_arrive(runner: Runner, tokens: list[int]) -> bool:
    """What a shared layer adds must agree between prefill and decode about as well as the other layers' does.

    A chunk finds earlier tokens among the current rows, and a decode step finds them in the history.
    So this also fails where both misread the current rows. If all rows are misread alike, only a checkpoint can tell.
    """
    chunk = runner.costs.chunk(0)
    if chunk is None:
        return True
    tokens = tokens[: chunk.rows]

    def additions(shape: PassShape | None) -> list[Array]:
        outputs = layer_outputs(runner.stack, lambda: read_tokens(runner, runner.new_slot(), tokens, shape))
        inputs = runner.embeddings[tokens].astype(BF16)
        return [after - before for before, after in pairwise(map(to_float32, [inputs, *outputs]))]

    errors = 1 - np.array(list(map(similarity, additions(None), additions(chunk))))
    is_shared = np.array([spec.kv_source is not None for spec in runner.layout.specs])
    return bool(errors[is_shared].max() <= max(1 - AGREES, _NOISIER * errors[~is_shared].max()))


_RECURRENT = [
    KindCheck(
        "pad rows",
        Fault.RECURRENT_PREFILL,
        pad_rows_leave_state,
        "A chunk's pad rows leave the recurrent state alone.",
        "A padded chunk leaves another recurrent state than its tokens do one by one.",
    ),
    KindCheck(
        "state in chunks",
        Fault.RECURRENT_PREFILL,
        chunks_read_state,
        "Every prefill group that follows other tokens reads the recurrent state.",
        "A prefill group ignores the recurrent state.",
    ),
]
_SHARED = KindCheck(
    "shared KV",
    Fault.SHARED_KV,
    shared_rows_arrive,
    "The layers that read another layer's K and V agree between prefill and decode.",
    "The layers that read another layer's K and V go wrong. The vendor has seen this on cards, but not on chips.",
)


def kind_checks(layout: Layout) -> list[KindCheck]:
    """None for a model whose layers all have rows of their own, or whose context has no room to try."""
    if layout.limit < 2:
        return []
    shares_rows = any(spec.kv_source is not None for spec in layout.specs)
    return (_RECURRENT if layout.recurrent_layers else []) + ([_SHARED] if shares_rows else [])


class Problem(NamedTuple):
    text: str
    fault: Fault | None = None  # None if the cause is not known


def prefill_against_decode(runner: Runner, slot: Slot, tokens: list[int], chunk: PassShape | None) -> float:
    """Run `tokens` after `slot` through decode and then through `chunk`, and compare. The slot stays as it is.

    Without a chunk, decode is run twice, which still shows up blank, stale or NaN results.
    """
    if len(slot):
        runner.states.keep(slot)
    by_decode = _outcome(runner, slot.fork(), tokens, None)
    by_chunk = _outcome(runner, slot.fork(), tokens, chunk)
    return min(map(similarity, by_decode, by_chunk))


def _outcome(runner: Runner, slot: Slot, tokens: list[int], chunk: PassShape | None) -> list[Array]:
    """The last layer's K and V rows for these tokens, and the logits or the hidden row, if either is in use."""
    layout, first_row = runner.layout, slot.history
    last_layer = layout.kv_layers[-1]
    blank = np.zeros((2, len(tokens), layout.specs[last_layer].kv_width), np.uint16)
    runner.stack.write_rows(last_layer, first_row, blank)  # so that a lost copy shows
    read_tokens(runner, slot, tokens, chunk)
    results = []
    if layout.head is OutputHead.LOGITS:
        results = [runner.logits()]
    elif layout.head is OutputHead.HIDDEN_STATE:
        results = [runner.hidden()]
    return [*runner.stack.read_rows(last_layer, first_row, first_row + len(tokens)), *results]


def check_at_load(runner: Runner, tokens: list[int]) -> Problem | None:
    """What is wrong, if prefill and decode disagree on the first tokens of an empty cache."""
    chunk, tokens = runner.costs.chunk(0), tokens[: runner.layout.limit]
    try:
        for check in kind_checks(runner.layout):  # first, since they can name the cause
            if not check.passes(runner, tokens):
                return Problem(check.if_failed, check.fault)
        score = prefill_against_decode(runner, runner.new_slot(), tokens[: chunk.rows] if chunk else tokens, chunk)
    except DeviceError as error:
        return Problem(str(error))
    return None if score >= AGREES else Problem(f"Their results correlate at {score:.2f}, and {AGREES} is needed.")


_WINDOW = 8  # cache rows that are compared, at each end of the context
_MARK = 0x3C00  # small bf16 numbers from here on fill those rows first, so that any write shows


def take_sound_shortcuts(runner: Runner, tokens: list[int]) -> dict[Shortcut, str]:
    """Use each shortcut that gives the same bytes as the usual route. The cache must be empty.

    Returns what was wrong with the one that failed, if any did. Those that build on it are not tried.
    """
    stack = runner.stack
    possible = stack.possible_shortcuts()
    if not possible or runner.layout.limit < _WINDOW:
        return {}
    stack.use_shortcuts(())
    try:
        expected = _rows_after_two_steps(runner, tokens)
    except DeviceError:
        expected = None
    if expected is None or not all(np.isfinite(rows).all() for rows in expected):
        stack.zero_rows()
        return {possible[0]: "The usual route failed, so there was nothing to compare with."}
    for shortcut in possible:
        sound = stack.shortcuts
        stack.use_shortcuts((*sound, shortcut))
        if problem := _difference(runner, tokens, expected):
            stack.use_shortcuts(sound)
            stack.zero_rows()
            return {shortcut: problem}
    return {}


def _difference(runner: Runner, tokens: list[int], expected: list[Array]) -> str | None:
    try:
        found = _rows_after_two_steps(runner, tokens)
    except DeviceError as error:
        return str(error)
    is_same = all(one.tobytes() == other.tobytes() for one, other in zip(found, expected, strict=True))
    return None if is_same else "The cache rows differ from those of the usual route."


def _rows_after_two_steps(runner: Runner, tokens: list[int]) -> list[Array]:
    """Both ends of the cache. Odd rows have the least aligned addresses, and the last one has the highest."""
    stack, layout = runner.stack, runner.layout
    layers, starts = _layers_to_compare(stack), (0, layout.limit - _WINDOW)
    for layer in layers:
        shape = (2, _WINDOW, layout.specs[layer].kv_width)
        marks = np.resize(np.arange(_MARK, _MARK + 251, dtype=np.uint16), shape).view(BF16)
        for start in starts:
            stack.write_rows(layer, start, marks)
    runner.states.start_blank()
    slot, last_odd_row = runner.new_slot(), layout.limit // 2 * 2 - 1
    for token, row in zip(tokens, (3, last_odd_row), strict=False):
        runner.run(runner.costs.decode(slot.history), [Segment(slot, [token])], row, depth=layers[-1] + 1)
    # The newest row first: it is the one that is missing if the driver did not wait.
    return [stack.read_rows(layer, start, start + _WINDOW) for layer in layers[::-1] for start in starts[::-1]]


def _layers_to_compare(stack: Stack) -> list[int]:
    """On each device, the first layer of each KV width. And the second, which shows whether calls keep their order."""
    layout, chosen = stack.layout, set()
    for first, stop in zip(stack.first_layers, (*stack.first_layers[1:], layout.layers), strict=True):
        layers = [layer for layer in layout.kv_layers if first <= layer < stop]
        first_of_width = {layout.specs[layer].kv_width: layer for layer in reversed(layers)}
        chosen |= {*layers[:2], *first_of_width.values()}
    return sorted(chosen)


_ROWS = 8  # the mask checks overwrite the cache's first rows, this many at most


class MaskSupport:
    """Which masks a device obeys. Only a board can tell, so each kind is tried before its first use."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @cached_property
    def gaps(self) -> bool:
        """Whether the cache can hold several sequences at once."""
        return self._check(gaps_stay_hidden, "hide cache rows, so replies run one after the other and rewind")

    @cached_property
    def branches(self) -> bool:
        """Whether a prefill pass can hold several sequences, or one with gaps."""
        return self._check(branches_stay_apart, "keep several sequences apart in one pass, so replies take turns")

    def _check(self, check: Callable[[Runner], bool | None], failure: str) -> bool:
        stack, layout = self._runner.stack, self._runner.layout
        layer = layout.kv_layers[0]
        try:
            saved = stack.read_rows(layer, 0, min(_ROWS, layout.limit))
            works = check(self._runner)
            stack.write_rows(layer, 0, saved)
        except (DeviceError, MemoryError) as error:
            raise CorruptCacheError(f"Checking the device's masks failed: {str(error) or 'out of memory'}") from error
        if works is False:
            log.warning("This device cannot %s.", failure)
        return bool(works)


def gaps_stay_hidden(runner: Runner) -> bool | None:
    """Whether a decode step can hide cache rows that lie before its own. None if there is no room to try."""
    if runner.layout.limit < _ROWS:
        return None
    pair, strangers = _test_tokens(runner)

    def decode(slot: Slot, tokens: list[int], first_row: int) -> Array:
        runner.states.start_blank()  # so that the strangers reach the pair through attention alone
        for row, token in enumerate(tokens, first_row):
            result = _run(runner, runner.costs.decode(slot.history), [Segment(slot, [token])], row)
        return result

    alone = decode(runner.new_slot(runner.adapter), pair, 0)
    crowded = runner.new_slot(runner.adapter)
    decode(crowded, strangers, 0)
    unmasked = decode(crowded, pair, len(strangers))
    masked = decode(runner.new_slot(runner.adapter), pair, len(strangers))
    return _mask_works(alone, masked, unmasked)


def branches_stay_apart(runner: Runner) -> bool | None:
    """Whether a prefill pass keeps several sequences apart. None if the build cannot try."""
    first = runner.costs.chunk(0)
    if not first or first.rows < 4 or runner.layout.limit < _ROWS:
        return None
    pair, strangers = _test_tokens(runner)

    def new(tokens: list[int]) -> Segment:
        runner.states.start_blank()
        return Segment(runner.new_slot(runner.adapter), tokens)

    alone = _run(runner, first, [new(pair)], 0)
    outcomes = []
    if not runner.states.in_use:  # recurrent layers never get two sequences in one pass
        unmasked = _run(runner, first, [new(strangers + pair)], 0)
        masked = _run(runner, first, [new(strangers), new(pair)], 0)
        outcomes.append(_mask_works(alone, masked, unmasked))
    if later := runner.costs.chunk(3):  # again, with the strangers among the cache rows
        _run(runner, first, [crowd := new(strangers)], 0)
        runner.states.start_blank()
        unmasked = _run(runner, later, [Segment(crowd.slot, pair)], 2)
        _run(runner, first, [opening := new(pair[:1])], 2)
        masked = _run(runner, later, [Segment(opening.slot, pair[1:])], 3)
        outcomes.append(_mask_works(alone, masked, unmasked))
    return all(outcomes) if outcomes else None


def _test_tokens(runner: Runner) -> tuple[list[int], list[int]]:
    """Two tokens that belong together, and two strangers."""
    tokens = [runner.vocab * place // 7 for place in range(1, 5)]
    return tokens[:2], tokens[2:]


def _run(runner: Runner, shape: PassShape, segments: list[Segment], first_row: int) -> Array:
    """What the first attention layer makes of the last token. Deeper down, rounding would drown a mask's effect."""
    depth = runner.layout.kv_layers[0] + 1
    outputs = layer_outputs(runner.stack, lambda: runner.run(shape, segments, first_row, depth))
    result = to_float32(outputs[-1][-1])
    if not np.isfinite(result).all():  # another request's NaN, which says nothing about masks
        raise DeviceError("The model computed NaN.")
    return result


def _mask_works(alone: Array, masked: Array, unmasked: Array) -> bool:
    """Among strangers, a masked token must be far closer to itself alone than an unmasked one is.

    That needs no tolerance, so it holds whatever the build's noise.
    """
    return bool(np.linalg.norm(masked - alone) <= 0.5 * np.linalg.norm(unmasked - alone))
