"""The heavy arithmetic in float32, with numpy alone. This is the reference."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from axllm.base.tensors import Array, to_float32

Step = Callable[[Array], Array]
Pair = tuple[Array, Array]  # K and V

CHUNK_COST = (3.0, 0.1)  # in decode steps: per chunk, and per real row
_HALF = np.float32(0.5)
# Of x, x³, x⁵ and so on, fitted so that GELU errs by under 1e-7.
_ERF = (0.797884269, 0.036334147, -3.30251224e-05, -5.52738579e-05, 3.97413502e-06, -1.33787163e-07, 1.81401601e-09)
_STRIP = 32  # rows that are worked on at a time, so that they stay in the CPU's cache


class Kernels(Protocol):
    """What this module and `int8` both offer."""

    CHUNK_COST: tuple[float, float]

    def matrix(self, weights: Array) -> Step: ...
    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array: ...
    def rotate(self, x: Array, turns: Array) -> Array: ...
    def gated(self, x: Array, gelu: bool) -> Array: ...
    def attend(self, queries: Array, cache: Pair, new: Pair, mask: Array) -> Array: ...


def matrix(weights: Array) -> Step:
    """The product with `weights`, which are (out, in)."""
    if len(weights) > 16 * weights.shape[1]:  # the output head only gets one row, which is faster as (out, in)
        stored = to_float32(weights).T
    else:  # as (in, out), BLAS multiplies a chunk about 1.5 times as fast
        stored = np.empty(weights.shape[::-1], np.float32)
        for start in range(0, len(weights), _STRIP):
            stored[:, start : start + _STRIP] = to_float32(weights[start : start + _STRIP]).T
    return lambda x: x @ stored


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    squares = float(np.vdot(x, x)) if x.size == x.shape[-1] else np.einsum("...i,...i->...", x, x)[..., None]
    y = x * weight
    y *= (squares / x.shape[-1] + eps) ** -0.5
    return y


def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    return rms_norm(x - x.mean(axis=1, keepdims=True), weight, eps) + bias


def rotation_table(angles: Array) -> Array:
    """The `turns` that `rotate` takes, from angles (rows, size / 2)."""
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack((np.hstack((cos, cos)), np.hstack((-sin, sin))), axis=1)


def rotate(x: Array, turns: Array) -> Array:
    """RoPE. x is (rows, heads, size); `turns` is (rows, 2, size): cos, and sin with its first half negated."""
    half = x.shape[2] // 2
    y = np.concatenate((x[:, :, half:], x[:, :, :half]), axis=2)
    y *= turns[:, 1:]
    y += x * turns[:, :1]
    return y


def gated(x: Array, gelu: bool) -> Array:
    """activation(gate) * up, for x = [gate | up]. Both activations are gate/2 * (1 + tanh(something))."""
    if len(x) > _STRIP:
        return np.concatenate([gated(x[start : start + _STRIP], gelu) for start in range(0, len(x), _STRIP)])
    width = x.shape[1] // 2
    half = x[:, :width] * _HALF
    y = np.tanh(half * (1.5957691216 + 0.2854192651 * half * half) if gelu else half)
    y *= half
    y += half
    y *= x[:, width:]
    return y


def attend(queries: Array, cache: Pair, new: Pair, mask: Array) -> Array:
    """`queries` (rows, heads, size) over the bf16 K and V rows of `cache`, then `new`. The float32 `mask` is added."""
    rows, heads, size = queries.shape
    history, columns, kv_heads = len(cache[0]), mask.shape[1], new[0].shape[1] // size
    both = np.empty((2, columns, kv_heads * size), np.float32)
    (both[0, :history], both[1, :history]), (both[0, history:], both[1, history:]) = cache, new
    keys, values = both.reshape(2, columns, kv_heads, size).transpose(0, 2, 1, 3)
    if rows == 1:
        scores = queries.reshape(kv_heads, -1, size) @ keys.transpose(0, 2, 1)
        scores += mask
        scores -= np.maximum.reduce(scores, 2, keepdims=True)
        np.exp(scores, out=scores)
        return np.reshape(scores @ values / np.add.reduce(scores, 2, keepdims=True), (1, -1))
    # A head at a time stays in the CPU's cache, and with the columns first, sums run along whole vectors.
    y, mask, ones = np.empty(queries.shape, np.float32), mask.T.copy(), np.ones(columns, np.float32)
    for head in range(heads):
        scores = keys[head * kv_heads // heads] @ queries[:, head].T
        scores += mask
        scores -= scores.max(axis=0)
        np.exp(scores, out=scores)
        np.divide(scores.T @ values[head * kv_heads // heads], (ones @ scores)[:, None], out=y[:, head])
    return y.reshape(rows, -1)


def sigmoid(x: Array) -> Array:
    return _HALF + _HALF * np.tanh(x * _HALF)  # unlike exp, tanh cannot overflow


def gelu_tanh(x: Array) -> Array:
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def gelu(x: Array) -> Array:
    """The exact one, to float32's precision. numpy has no erf, so erf(x / √2) is tanh of an odd polynomial."""
    y = np.empty(x.shape, np.float32)
    for start in range(0, len(x), _STRIP):
        rows, out = x[start : start + _STRIP], y[start : start + _STRIP]
        squares = np.minimum(rows * rows, 36)  # beyond 6, erf is 1
        np.multiply(squares, _ERF[-1], out=out)
        for coefficient in _ERF[-2:0:-1]:
            out += coefficient
            out *= squares
        out += _ERF[0]
        out *= rows
        np.tanh(out, out=out)
        out += 1
        out *= rows
        out *= _HALF
    return y


def attend_all(queries: Array, keys: Array, values: Array) -> Array:
    """Every row attends to every row. From (rows, heads, size) each, to (rows, heads * size)."""
    rows, _, size = queries.shape
    keys, values = keys.reshape(rows, -1), values.reshape(rows, -1)
    return attend(queries * size**-0.5, (keys[:0], values[:0]), (keys, values), np.zeros((1, rows), np.float32))
