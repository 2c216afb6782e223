"""What the layers get for a token. Of the tables, only the rows in use are read."""

import ctypes
import math
import os
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import BF16, Array, StoredTensor, to_float32
from axllm.model.builds import check_file
from axllm.model.checkpoint import EMBEDDINGS, embedding_tensors, read_tensors
from axllm.model.config import NORM, PROJECTION, TABLE
from axllm.model.description import Model

# os.pread gives up the GIL, and a busy thread would then keep it for 5 ms, for every token.
_LIBC = ctypes.PyDLL(None, use_errno=True)
_pread = _LIBC["pread64" if hasattr(_LIBC, "pread64") else "pread"]
_pread.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64


class Table:
    """Rows are read one by one. Mapped, each would cost a page fault and keep its neighbours in memory."""

    def __init__(self, stored: StoredTensor) -> None:
        self.stored, self.shape = stored, stored.shape
        self._row_bytes = stored.shape[1] * stored.dtype.itemsize
        self._buffer_type = ctypes.c_char * self._row_bytes
        self._offsets = range(stored.offset, stored.offset + stored.nbytes, self._row_bytes)
        self._columns = stored.map() if stored.order == "F" else None  # such a file has no rows to read
        self._file = os.open(stored.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file).atexit = False  # a reply may still be running at exit

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | Sequence[int]) -> Array:
        if isinstance(rows, int):
            return np.frombuffer(self.read(rows), self.stored.dtype)
        return np.frombuffer(bytearray().join(map(self.read, rows)), self.stored.dtype).reshape(-1, self.shape[1])

    def read(self, row: int) -> bytes:
        if self._columns is not None:
            return bytes(self._columns[row].tobytes())
        buffer = self._buffer_type()
        size = _pread(self._file, buffer, self._row_bytes, self._offsets[row])
        if size < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self.stored.path))
        if size < self._row_bytes:
            raise ModelError(f"{self.stored.path} has been cut short since it was opened. Download it again.")
        return buffer.raw


_CACHE_BYTES = 16 << 20  # about 900 tokens of Gemma 4 E2B


class PerLayerInputs:
    """The mix of a token's row in `table` and a projection of its embedding.

    `table` is (vocabulary, layers * width), `projection` (layers * width, hidden) and `norm` (width,).
    """

    def __init__(self, table: Table, projection: Array, norm: Array, eps: float) -> None:
        self._table, self._eps = table, eps
        self._projection, self._norm = to_float32(projection), to_float32(norm)
        self.shape = (table.shape[1] // len(norm), len(norm))  # of one token's inputs
        self._recent: OrderedDict[int, Array] = OrderedDict()
        self._capacity = _CACHE_BYTES // (table.shape[1] * BF16.itemsize)

    def of_tokens(self, ids: Sequence[int], embeddings: Array) -> Array:
        """Like `compute`, for the tokens' own embeddings. Recent tokens are remembered: the projection is large."""
        recent = self._recent
        if len(ids) == 1 and ids[0] in recent:  # most decode steps
            recent.move_to_end(ids[0])
            return recent[ids[0]][None]
        new = {token: row for row, token in enumerate(ids) if token not in recent}
        if new:
            computed = self.compute(list(new), embeddings[list(new.values())])
            recent.update(zip(new, map(np.copy, computed), strict=True))
        inputs = np.stack([recent[token] for token in ids])
        for token in ids:
            recent.move_to_end(token)
        while len(recent) > self._capacity:
            recent.popitem(last=False)
        return inputs

    def compute(self, ids: Sequence[int], embeddings: Array) -> Array:
        """The bf16 inputs, (tokens, layers, width), from scaled embeddings."""
        shape = (len(ids), *self.shape)
        projected = (to_float32(embeddings) @ self._projection.T).reshape(shape) * embeddings.shape[1] ** -0.5
        mean_square = np.square(projected).mean(axis=2, keepdims=True)
        normed = projected * (mean_square + self._eps) ** -0.5 * self._norm
        looked_up = to_float32(self._table[list(ids)]).reshape(shape) * shape[2] ** 0.5
        return np.asarray((normed + looked_up) * 0.5**0.5, BF16)


ENCODED = -2  # in place of an id, for an encoder's row: it is no token's, so the table need not be searched for it
_OPENING = 4  # bf16 values, which make one uint64


class Embeddings:
    def __init__(self, table: Table, scale: float | None, per_layer: PerLayerInputs | None, pad_id: int) -> None:
        self.table = table  # (vocabulary, hidden), as stored
        self._scale, self._per_layer, self._pad_id = scale, per_layer, pad_id
        self._is_ready = table.stored.dtype == BF16 and not scale

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int | Sequence[int]) -> Array:
        """The rows that the first layer takes."""
        return self._scaled(self.table[index])

    def bf16_row(self, token: int) -> bytes:
        """One such row as the device takes it. Most tables store just that."""
        return self.table.read(token) if self._is_ready else self[token].astype(BF16).tobytes()

    def _scaled(self, rows: Array) -> Array:
        return to_float32(rows) * self._scale if self._scale else rows

    def per_layer(self, ids: Sequence[int], rows: Array) -> Array | None:
        """The per-layer inputs (layers, tokens, width) for these bf16 rows, if the model takes any.

        A negative id marks a row that was given as an embedding. If it is a token's row, it gets that token's
        inputs. Any other is paired with the pad token, as transformers pairs an image's rows.
        """
        if self._per_layer is None:
            return None
        if min(ids) >= 0:
            inputs = self._per_layer.of_tokens(ids, rows)
        else:
            ids = [self._pad_id if token == ENCODED else token for token in ids]
            tokens = [token if token >= 0 else self._token_of(row) for token, row in zip(ids, rows, strict=True)]
            inputs = self._per_layer.compute(tokens, rows)
        return np.ascontiguousarray(inputs.transpose(1, 0, 2))

    def _token_of(self, row: Array) -> int:
        for token in np.flatnonzero(self._openings == row[:_OPENING].view(np.uint64)).tolist():
            if self.bf16_row(token) == row.tobytes():
                return int(token)
        return self._pad_id

    @cached_property
    def _openings(self) -> Array:
        """Every row's first values, to find a row quickly. Reading them is one pass over the embedding file."""
        table = self.table.stored.map()
        return np.ascontiguousarray(self._scaled(table[:, :_OPENING]), BF16).view(np.uint64).ravel()


def open_embeddings(model: Model, hidden: int, vocab: int | None, per_layer_width: int = 0) -> Embeddings:
    """The sizes are the compiled models'; `vocab` is None for a top-k build."""
    steps = model.host_steps
    if model.embeddings is None:
        table = Table(embedding_tensors(model.weights)[EMBEDDINGS])
    else:
        table = _open_table(model.embeddings, hidden, vocab)
    per_layer = _open_per_layer(model, len(table), hidden, per_layer_width) if per_layer_width else None
    if not 0 <= steps.pad_id < len(table):
        raise ModelError(f"'pad_token_id' is {steps.pad_id} in the config of {model.folder}, which is no token.")
    return Embeddings(table, math.sqrt(hidden) if steps.scales_embeddings else None, per_layer, steps.pad_id)


def _open_per_layer(model: Model, vocab: int, hidden: int, width: int) -> PerLayerInputs:
    all_layers = len(model.windows) * width
    shapes = {TABLE: (vocab, all_layers), PROJECTION: (all_layers, hidden), NORM: (width,)}
    table, projection, norm = (_per_layer_weight(model, weight, shape) for weight, shape in shapes.items())
    return PerLayerInputs(Table(table), projection.map(), norm.map(), model.host_steps.eps)


def _per_layer_weight(model: Model, weight: str, shape: tuple[int, ...]) -> StoredTensor:
    name = f"{weight}.weight"
    stored = read_tensors(model.weights, name).get(f"model.{name}")
    if path := model.host_steps.per_layer_files.get(weight):
        check_file(path)
        if path.suffix != ".npy":
            return replace(_open_raw(path, shape[-1], math.prod(shape[:-1])), shape=shape)
        stored = _open_npy(path)
    if not stored:
        missing = name if model.weights else f"{name}.npy"
        raise ModelError(f"{missing} is missing from {model.folder}, and the layers need it. Download it.")
    if stored.shape != shape:
        raise ModelError(f"{name} in {stored.path} has the shape {stored.shape}, but the model needs {shape}.")
    return stored


def _open_table(path: Path, hidden: int, vocab: int | None) -> Table:
    if path.suffix not in (".npy", ".safetensors"):
        return Table(_open_raw(path, hidden, vocab))
    table = _open_npy(path) if path.suffix == ".npy" else embedding_tensors([path])[EMBEDDINGS]
    if len(table.shape) != 2 or table.shape[1] != hidden or vocab not in (None, table.shape[0]):
        raise _misfit(path, f"has the shape {table.shape}", hidden, vocab)
    return Table(table)


def _open_raw(path: Path, width: int, wanted_rows: int | None) -> StoredTensor:
    dtype = np.dtype(np.float32) if "float32" in path.name else BF16
    size = path.stat().st_size
    rows, rest = divmod(size, width * dtype.itemsize)
    if rest or wanted_rows not in (None, rows):
        raise _misfit(path, f"has {size} bytes of {dtype.name}", width, wanted_rows)
    return StoredTensor(path, dtype, (rows, width), 0)


def _misfit(path: Path, found: str, width: int, rows: int | None) -> ModelError:
    return ModelError(
        f"The embedding file {path} {found}, but the model needs {rows or 'a number of'} rows of {width}. "
        "It is truncated or another model's: download it again."
    )


def _open_npy(path: Path) -> StoredTensor:
    try:
        mapped = np.load(path, mmap_mode="r")
    except (ValueError, OSError, EOFError) as error:
        raise ModelError(f"The embedding file {path} is truncated or damaged. Download it again.") from error
    if mapped.dtype != np.uint16 and mapped.dtype.kind != "f":
        raise ModelError(f"The embedding file {path} holds {mapped.dtype}. Export it as float32.")
    dtype = BF16 if mapped.dtype == np.uint16 else mapped.dtype  # .npy has no bf16, so the vendor stores its bits
    return StoredTensor(path, dtype, mapped.shape, mapped.offset, "C" if mapped.flags.c_contiguous else "F")
