"""The shortest route for a decode step: all layers are on one device, and the inputs are updated in place."""

from collections.abc import Callable
from time import perf_counter

from axllm.backends.block import Block
from axllm.backends.prepared_run import PreparedRun, RunError
from axllm.backends.stack import Call
from axllm.errors import DeviceError


class RepeatedStep:
    def __init__(self, block: Block, call: Call, queued: bool) -> None:
        self._block, self._call, self._queued = block, call, queued
        self._writers: list[Callable[[], None]] = []
        self._layers: PreparedRun | None = None

    def run(self, row: int) -> float | None:
        """K and V go to this cache row. Returns the seconds that the layers took, or None if it cannot run."""
        block = self._block
        with block.device.borrowed():
            if not block.can_prepare_steps:  # at any step, since another thread's image encoder can unload layers
                return None
            if self._layers is None:
                self._writers = block.writers(self._call)
                self._layers = block.decode_step(self._call, {}, self._queued)
            try:
                for write in self._writers:
                    write()
            except DeviceError as error:
                raise RunError.at(0, error) from error
            start = perf_counter()
            self._layers.run(row)
            return perf_counter() - start
