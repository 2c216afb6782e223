"""One decode step after the other, for a slot that has the device to itself."""

from time import perf_counter

from axllm.backends.stack import Call
from axllm.runtime.prompt import Prompt
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Segment, Slot


class Decoder:
    """Most steps only update the tensors of the one before, and repeat its call.

    Any other pass overwrites those tensors or their copies on the device, so make a new decoder after one.
    """

    def __init__(self, runner: Runner, slot: Slot, prompt: Prompt) -> None:
        self._runner, self._slot = runner, slot
        self._prompt = prompt if prompt.spans else None
        self._can_repeat = not (runner.states.in_use or runner.layout.per_layer_width)
        self._call: Call | None = None

    def step(self, token: int) -> None:
        """Read one token. Its K and V go to the cache row just above the slot's, which the caller has vacated."""
        runner, slot, call = self._runner, self._slot, self._call
        row = slot.history
        if call is None or row > call.shape.history or not self._can_repeat:
            self._call = runner.run(runner.costs.decode(row), [Segment(slot, [token], self._prompt)], row)
            return
        began = perf_counter()
        runner.decode_inputs.follow(slot, token)
        runner.before_device_call()
        runner.stack.run(Call(call.shape, call.hidden, call.indices, call.masks, row, 1, repeats=True))
        runner.costs.record(call.shape, perf_counter() - began)
        slot.append((token,), row)
