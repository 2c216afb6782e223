"""Trying the faster routes for decode steps. A driver that mishandles one gives fluent nonsense, not an error."""

import numpy as np

from axllm.backends.stack import Shortcut, Stack
from axllm.errors import DeviceError
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Segment
from axllm.tensors import BF16, Array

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
