"""The heavy arithmetic on int8 weights, compiled by numba. Activations stay float32.

Decode is bound by reading the weights, so a quarter of the bytes is most of the gain. Few rows run on
numba's threads and many rows on BLAS's, never both in one pass: each pool spins while it waits.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numba import njit, prange

from axllm.base.tensors import Array, to_float32
from axllm.sim import kernels

CHUNK_COST = (1.2, 0.45)  # in decode steps: per chunk, and per real row
_FEW = 12  # rows
_BAND = 32  # weight rows that share their column scales
_SLAB = 1024  # weight rows that are widened at a time
_FAST = {"reassoc", "contract", "arcp", "nsz"}  # not 'nnan': a NaN must come out again
_pool = threading.Lock()  # without OpenMP, numba's threads take one caller at a time

F = TypeVar("F")
_serial: Callable[[F], F] = njit(cache=True, fastmath=_FAST, nogil=True, error_model="numpy")
_parallel: Callable[[F], F] = njit(cache=True, fastmath=_FAST, nogil=True, error_model="numpy", parallel=True)


@_parallel
def _product(x: Array, weights: Array, row_scales: Array, column_scales: Array) -> Array:
    inputs = weights.shape[1]
    y = np.empty((len(x), len(weights)), np.float32)
    for band in prange(len(column_scales)):
        values = np.empty(inputs, np.float32)
        for row in range(len(x)):
            for i in range(inputs):
                values[i] = x[row, i] * column_scales[band, i]
            # Four rows share each load of x. Rows that lie apart make four streams for the prefetcher.
            for j in range(band * _BAND, band * _BAND + 8):
                w0, w1, w2, w3 = weights[j], weights[j + 8], weights[j + 16], weights[j + 24]
                a = b = c = d = np.float32(0)
                for i in range(inputs):
                    a += values[i] * np.float32(w0[i])
                    b += values[i] * np.float32(w1[i])
                    c += values[i] * np.float32(w2[i])
                    d += values[i] * np.float32(w3[i])
                y[row, j], y[row, j + 8] = a * row_scales[j], b * row_scales[j + 8]
                y[row, j + 16], y[row, j + 24] = c * row_scales[j + 16], d * row_scales[j + 24]
    return y


@_serial
def _widen(weights: Array, row_scales: Array, column_scales: Array, start: int, out: Array) -> None:
    for j in range(len(out)):
        source, scale, scales = weights[start + j], row_scales[start + j], column_scales[(start + j) // _BAND]
        for i in range(len(source)):
            out[j, i] = np.float32(source[i]) * scale * scales[i]


class Matrix:
    """weight = int8 * its row's scale * its column's scale within a band of rows.

    That is as fine as block quantisation, but the column scales fold into x and leave a plain dot product.
    """

    def __init__(self, weights: Array) -> None:
        self._outputs, inputs = weights.shape
        bands = -(-self._outputs // _BAND)
        self._weights = np.zeros((bands * _BAND, inputs), np.int8)
        self._rows, self._columns = np.zeros(bands * _BAND, np.float32), np.zeros((bands, inputs), np.float32)
        for band in range(bands):
            rows = slice(band * _BAND, min((band + 1) * _BAND, self._outputs))
            part = to_float32(weights[rows])
            self._rows[rows] = np.sqrt(np.einsum("ij,ij->i", part, part)) + 1e-12
            part = part / self._rows[rows, None]
            self._columns[band] = np.abs(part).max(axis=0) / 127 + 1e-12
            self._weights[rows] = np.rint(part / self._columns[band])

    def __call__(self, x: Array) -> Array:
        if len(x) <= _FEW:
            with _pool:
                return _product(x, self._weights, self._rows, self._columns)[:, : self._outputs]
        y, wide = np.empty((len(x), self._outputs), np.float32), np.empty((_SLAB, x.shape[1]), np.float32)
        for start in range(0, self._outputs, _SLAB):
            slab = wide[: self._outputs - start]
            _widen(self._weights, self._rows, self._columns, start, slab)
            np.matmul(x, slab.T, out=y[:, start : start + _SLAB])
        return y


def matrix(weights: Array) -> kernels.Step:
    return Matrix(weights)


@_serial
def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    y = np.empty_like(x)
    for row in range(len(x)):
        squares = np.float32(0)
        for i in range(x.shape[1]):
            squares += x[row, i] * x[row, i]
        scale = np.float32((squares / x.shape[1] + eps) ** -0.5)
        for i in range(x.shape[1]):
            y[row, i] = x[row, i] * scale * weight[i]
    return y


@_serial
def rotate(x: Array, turns: Array) -> Array:
    y, half = np.empty(x.shape, np.float32), x.shape[2] // 2
    for row in range(len(x)):
        for head in range(x.shape[1]):
            for i in range(half):
                a, b, cos, sin = (x[row, head, i], x[row, head, half + i], turns[row, 0, i], turns[row, 1, half + i])
                y[row, head, i], y[row, head, half + i] = a * cos - b * sin, b * cos + a * sin
    return y


gated = kernels.gated  # numpy's tanh is vectorised; numba's is not


@_serial
def _from_bf16(bits: int) -> np.float32:
    return np.uint32(np.uint32(bits) << np.uint32(16)).view(np.float32)


@_parallel
def _attend(queries: Array, keys: Array, values: Array, new_keys: Array, new_values: Array, mask: Array) -> Array:
    rows, heads, size = queries.shape
    history, columns, kv_heads = len(keys), mask.shape[1], keys.shape[1] // size
    keys, values = keys.reshape(history, kv_heads, size), values.reshape(history, kv_heads, size)
    new_keys, new_values = new_keys.reshape(rows, kv_heads, size), new_values.reshape(rows, kv_heads, size)
    y = np.empty((rows, heads, size), np.float32)
    for task in prange(rows * heads):
        row, head = np.int64(task) // heads, np.int64(task) % heads
        shared, scores, mixed = head * kv_heads // heads, np.empty(columns, np.float32), np.zeros(size, np.float32)
        for column in range(columns):
            score = mask[row, column]
            if column < history:
                for i in range(size):
                    score += queries[row, head, i] * _from_bf16(keys[column, shared, i])
            else:
                for i in range(size):
                    score += queries[row, head, i] * _from_bf16(new_keys[column - history, shared, i])
            scores[column] = score
        best, total = scores.max(), np.float32(0)
        for column in range(columns):
            weight = np.exp(max(scores[column] - best, np.float32(-60)))
            total += weight
            if column < history:
                for i in range(size):
                    mixed[i] += weight * _from_bf16(values[column, shared, i])
            else:
                for i in range(size):
                    mixed[i] += weight * _from_bf16(new_values[column - history, shared, i])
        for i in range(size):
            y[row, head, i] = mixed[i] / total
    return y.reshape(rows, heads * size)


def attend(queries: Array, cache: tuple[Array, Array], new: tuple[Array, Array], mask: Array) -> Array:
    if len(queries) > _FEW:
        return kernels.attend(queries, cache, new, mask)
    keys, values, new_keys, new_values = (array.view(np.uint16) for array in cache + new)
    with _pool:
        return _attend(queries, keys, values, new_keys, new_values, mask)
