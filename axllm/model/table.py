"""A large table in a file, of which only a few rows are ever needed."""

import os
import weakref
from collections.abc import Sequence

import numpy as np

from axllm.errors import ModelError
from axllm.tensors import Array, StoredTensor


class Table:
    """Rows are read one by one. Mapped, each would cost a page fault and keep its neighbours in memory."""

    def __init__(self, stored: StoredTensor) -> None:
        self.stored, self.shape = stored, stored.shape
        self._row_bytes = stored.shape[1] * stored.dtype.itemsize
        self._offsets = range(stored.offset, stored.offset + stored.nbytes, self._row_bytes)
        self._file = os.open(stored.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file).atexit = False  # a reply may still be running at exit

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | Sequence[int]) -> Array:
        if isinstance(rows, int):
            return np.frombuffer(self.read(rows), self.stored.dtype)
        return np.frombuffer(bytearray().join(map(self.read, rows)), self.stored.dtype).reshape(-1, self.shape[1])

    def read(self, row: int) -> bytes:
        data = os.pread(self._file, self._row_bytes, self._offsets[row])
        if len(data) < self._row_bytes:
            raise ModelError(f"{self.stored.path} has been cut short since it was opened. Download it again.")
        return data
