"""What only a device can tell about recurrent layers, and about layers that read another's K and V."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from axllm.backends.layout import Layout, PassShape
from axllm.backends.stack import Fault
from axllm.runtime.compare import AGREES, layer_outputs, read_tokens, similarity
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Segment, Slot
from axllm.tensors import BF16, Array, to_float32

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
    """One pass for each prefill group that the first recurrent layer would run after so many tokens, or more."""
    layer_type = layout.type_of[layout.recurrent_layers[0]]
    shapes = (shape for shape in layout.shapes() if shape.rows > 1 and shape.history >= history)
    return list({shape.groups[layer_type]: shape for shape in shapes}.values())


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
