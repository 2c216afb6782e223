"""Which masks a device obeys. Only a board can tell, so each kind is tried before its first use."""

import logging
from collections.abc import Callable
from functools import cached_property

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import Array, to_float32
from axllm.device.layout import PassShape
from axllm.runtime.checks import layer_outputs
from axllm.runtime.runner import CorruptCacheError, Runner
from axllm.runtime.slot import Segment, Slot

_ROWS = 8  # the checks overwrite the cache's first rows, this many at most

log = logging.getLogger(__name__)


class MaskSupport:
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
