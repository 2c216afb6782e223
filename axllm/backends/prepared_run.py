"""Compiled files that run in a row on one device, so that the host does nothing between them but call the driver."""

from collections.abc import Mapping, Sequence

from axllm.backends.drivers.card_stream import CardStream
from axllm.backends.drivers.prepared import DriverCall, RowAddresses
from axllm.backends.stack import model_name
from axllm.errors import DeviceError


class RunError(DeviceError):
    """An error that already says where in the model it happened."""

    @classmethod
    def at(cls, layer: int, error: Exception) -> "RunError":
        return cls(f"Running {model_name(layer)} failed: {error}")


class PreparedRun:
    def __init__(
        self, calls: Mapping[int, Sequence[DriverCall]], addresses: RowAddresses | None, stream: CardStream | None
    ) -> None:
        """`calls` are by layer. With `addresses` K and V go in place, and with a `stream` the calls are queued."""
        self._layers = list(calls)
        self._calls = [call.run for of_layer in calls.values() for call in of_layer]
        self._origins = {call.run: (layer, call) for layer, of_layer in calls.items() for call in of_layer}
        self._addresses, self._stream = addresses, stream

    def run(self, row: int = 0) -> None:
        """K and V that go in place go to this cache row. No call is still running afterwards, even if this raises."""
        if self._addresses:
            self._addresses.point_at(row)
        if self._stream:
            self._stream.open()
        try:
            for run in self._calls:
                if code := run():
                    layer, call = self._origins[run]
                    raise RunError.at(layer, call.failure(code))
        finally:
            if self._stream:
                self._wait(self._stream)

    def _wait(self, stream: CardStream) -> None:
        try:
            stream.wait()
        except DeviceError as error:  # the driver does not say which call it was
            raise RunError(f"Running layers {self._layers[0]} to {self._layers[-1]} failed: {error}") from error
