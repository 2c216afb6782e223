"""Running tokens in two ways, and measuring how well the results agree."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from axllm.backends.layout import PassShape
from axllm.backends.stack import Stack
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Segment, Slot
from axllm.tensors import Array, to_float32

AGREES = 0.9  # loose: a quantised build rounds differently in prefill and decode, but a fault gives noise


def similarity(one: Array, other: Array) -> float:
    """The correlation of two arrays: 1 if they are equal, 0 if either is blank or not finite."""
    with np.errstate(all="ignore"):
        a, b = (to_float32(array).ravel().astype(np.float64) for array in (one, other))
        a, b = a - a.mean(), b - b.mean()
        value = float(a @ b / np.sqrt((a @ a) * (b @ b)))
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
