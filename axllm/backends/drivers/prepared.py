"""Driver calls that are made for every token, with their arguments converted once."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from axllm.errors import DeviceError

_WORD = 8
_WORDS_PER_OUTPUT = 16  # the chip's driver describes a buffer in 128 bytes


class DriverCall(NamedTuple):
    run: Callable[[], int]  # returns 0, or the driver's error code
    failure: Callable[[int], DeviceError]  # for that code

    def make(self) -> None:
        if code := self.run():
            raise self.failure(code)


class RowAddresses:
    """The memory for arguments that point at a cache row. It is one array, so one addition moves them all."""

    def __init__(self, outputs: int) -> None:
        """`outputs` counts those of all the calls that will keep arguments here."""
        self._words = np.zeros(_WORDS_PER_OUTPUT * outputs, np.int64)
        self._row_bytes = np.zeros_like(self._words)  # 0 for a word that never changes
        self._used = 0  # words
        self._row = 0

    def new(self, kind: Any) -> Any:
        """An instance of this ctypes type that lives in the array, and keeps it alive."""
        instance = kind.from_buffer(self._words, _WORD * self._used)
        self._used += math.ceil(ctypes.sizeof(kind) / _WORD)
        return instance

    def follow(self, instance: Any, offset: int, row_bytes: int) -> None:
        """This field, within something made by `new`, holds the address of row 0."""
        start = ctypes.addressof(instance) + offset - self._words.ctypes.data
        self._row_bytes[start // _WORD] = row_bytes

    def point_at(self, row: int) -> None:
        """Move every followed address to this cache row."""
        distance, self._row = row - self._row, row
        self._words += self._row_bytes if distance == 1 else distance * self._row_bytes
