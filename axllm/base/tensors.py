"""bf16, and where the tensors of a safetensors file lie.

The safetensors package hides offsets. We need them to map one table, read part of a tensor, and
write a cache layer by layer without holding all of it in a small board's memory.
"""

import ctypes
import json
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from axllm.base.files import parse_json

Array = NDArray[Any]
BF16 = np.dtype(ml_dtypes.bfloat16)

_DTYPES = {"BF16": BF16, "F16": "<f2", "F32": "<f4", "U8": "u1", "U32": "<u4", "U64": "<u8", "I64": "<i8"}
MAX_HEADER = 16 << 20


def to_float32(array: Array) -> Array:
    return array.astype(np.float32, copy=False)


def as_bytes(array: Array) -> Array:
    """A flat byte view of a contiguous array: bf16 has no buffer protocol of its own."""
    return array.reshape(-1).view(np.uint8)


def dtype_name(dtype: np.dtype[Any]) -> str:
    """What safetensors calls it."""
    return next(name for name, known in _DTYPES.items() if dtype == known)


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int
    order: Literal["C", "F"] = "C"  # an .npy file may go column by column

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        return data.view(self.dtype).reshape(self.shape, order=self.order)

    def map(self) -> Array:
        data = np.memmap(self.path, np.uint8, "r", self.offset, (self.nbytes,))
        return np.asarray(data).view(self.dtype).reshape(self.shape, order=self.order)


class UnsupportedType(ValueError):
    """The file is sound, but holds a tensor of a type that we do not read."""


def read_header(file: BinaryIO, path: Path, ending: str = "") -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors and metadata of a safetensors file. Raises ValueError unless all lie within it.

    Only tensors whose names have this `ending` are looked at.
    """
    size = os.fstat(file.fileno()).st_size
    length = int.from_bytes(file.read(8), "little")
    if not 2 <= length <= min(size - 8, MAX_HEADER):
        raise ValueError("it is cut short or not a safetensors file")
    try:
        header = parse_json(file.read(length).decode())
        metadata = dict(header.pop("__metadata__", None) or {})
        tensors = {}
        for name, spec in header.items():
            if not name.endswith(ending):
                continue
            if spec["dtype"] not in _DTYPES:
                raise UnsupportedType(f"tensor {name!r} has the unsupported type {spec['dtype']!r}")
            (begin, end), shape = spec["data_offsets"], tuple(spec["shape"])
            if not all(type(number) is int and number >= 0 for number in (begin, end, *shape)):
                raise ValueError(f"tensor {name!r} has an impossible shape or place")
            tensor = StoredTensor(path, np.dtype(_DTYPES[spec["dtype"]]), shape, 8 + length + begin)
            if tensor.nbytes != end - begin or tensor.offset + tensor.nbytes > size:
                raise ValueError("it is cut short")
            tensors[name] = tensor
    except (KeyError, TypeError, AttributeError, UnicodeError, json.JSONDecodeError) as error:
        raise ValueError("its header is malformed") from error
    return tensors, metadata


def encode_header(tensors: dict[str, tuple[str, tuple[int, ...]]], metadata: dict[str, str]) -> bytes:
    """The start of a safetensors file whose tensors, given as (type, shape), follow in this order."""
    header: dict[str, Any] = {"__metadata__": metadata}
    begin = 0
    for name, (dtype, shape) in tensors.items():
        end = begin + math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
        begin = end
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def return_free_memory() -> None:
    """For after a burst: glibc would keep what has been freed for this process, and a board has little."""
    with suppress(AttributeError, OSError, TypeError):  # on other systems
        ctypes.CDLL(None).malloc_trim(0)
