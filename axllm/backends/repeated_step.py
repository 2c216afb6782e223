"""The shortest route for a decode step: all layers are on one device, and the inputs are updated in place."""

from time import perf_counter

from axllm.backends.block import Block
from axllm.backends.prepared_run import RunError
from axllm.backends.stack import Call
from axllm.errors import DeviceError


class RepeatedStep:
    def __init__(self, block: Block, call: Call, queued: bool) -> None:
        self._device = block.device
        with self._device.borrowed():
            self._writers = block.writers(call)
            self._layers = block.decode_step(call, {}, queued)

    def run(self, row: int) -> float:
        """K and V go to this cache row. Returns the seconds that the layers took."""
        with self._device.borrowed():
            try:
                for write in self._writers:
                    write()
            except DeviceError as error:
                raise RunError(f"Running layer 0 failed: {error}") from error
            start = perf_counter()
            self._layers.run(row)
            return perf_counter() - start
