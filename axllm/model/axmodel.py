"""What an .axmodel says about itself. It is an ONNX model, so its tensors can be read without a driver."""

import base64
import math
import mmap
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import BF16
from axllm.model.builds import check_file

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # bytes, by wire type
_MOST_FIELDS = 1 << 16  # so that a damaged file cannot keep us busy


class Message:
    """A range of bytes, split into fields on demand. A field that nobody asks for is never read."""

    def __init__(self, data: bytes | mmap.mmap, start: int = 0, end: int | None = None) -> None:
        self._data, self._start = data, start
        self._end = len(data) if end is None else end

    def fields(self, limit: int = _MOST_FIELDS) -> Iterator[tuple[int, "int | Message"]]:
        """Each field's number and value. A float is given as its range of bytes."""
        position = self._start
        for _ in range(limit):
            if position == self._end:
                return
            tag, position = self._varint(position)
            number, wire_type = tag >> 3, tag & 7
            if number == 0:
                raise ValueError("a field has no number")
            if wire_type == _VARINT:
                value, position = self._varint(position)
                yield number, value
            elif wire_type == _LENGTH_DELIMITED:
                length, start = self._varint(position)
                position = self._within(start + length)
                yield number, Message(self._data, start, position)
            elif wire_type in _FIXED_SIZES:
                start, position = position, self._within(position + _FIXED_SIZES[wire_type])
                yield number, Message(self._data, start, position)
            else:
                raise ValueError("a field has an unknown encoding")
        raise ValueError("it has too many fields")

    def children(self, number: int) -> list["Message"]:
        return [value for found, value in self.fields() if found == number and isinstance(value, Message)]

    def child(self, number: int) -> "Message":
        """A nested message or a string, which is empty if the field is absent."""
        children = self.children(number)
        return children[-1] if children else Message(b"")

    def integer(self, number: int) -> int:
        """0 if the field is absent."""
        values = [value for found, value in self.fields() if found == number and isinstance(value, int)]
        return values[-1] if values else 0

    def read(self, limit: int) -> bytes:
        if self._end - self._start > limit:
            raise ValueError("a field is far too long")
        return self._data[self._start : self._end]

    def _varint(self, position: int) -> tuple[int, int]:
        if position < self._end and (byte := self._data[position]) < 0x80:  # most numbers take one byte
            return byte, position + 1
        value = 0
        for shift in range(0, 70, 7):
            position = self._within(position + 1)
            byte = self._data[position - 1]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, position
        raise ValueError("a number is too long")

    def _within(self, position: int) -> int:
        if position > self._end:
            raise ValueError("it ends in the middle of a field")
        return position


@lru_cache(maxsize=1 << 13)  # a load asks thousands of times for the same few names
def _without_group(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None  # None: not reported, or a type that we do not handle
    size: int | None = None  # in bytes, where a driver tells

    @property
    def role(self) -> str:
        """The name without the `_N` that it may carry in group N."""
        return _without_group(self.name)

    @property
    def nbytes(self) -> int:
        if self.dtype is None:
            return self.size or 4 * math.prod(self.shape)
        return self.dtype.itemsize * math.prod(self.shape)


class Tensors(NamedTuple):
    """One shape group of one file."""

    inputs: list[Tensor]
    outputs: list[Tensor]


Signature = list[Tensors]


# Field numbers in onnx.proto.
_MODEL_DOC_STRING, _MODEL_GRAPH, _MODEL_METADATA = 6, 7, 14
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_GRAPH_INPUT, _GRAPH_OUTPUT = 11, 12
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR = 1
_TENSOR_ELEMENT_TYPE, _TENSOR_SHAPE = 1, 2
_SHAPE_DIM = 1
_DIM_VALUE = 1
_DTYPES = {
    1: np.dtype(np.float32),
    2: np.dtype(np.uint8),
    3: np.dtype(np.int8),
    4: np.dtype(np.uint16),
    5: np.dtype(np.int16),
    6: np.dtype(np.int32),
    7: np.dtype(np.int64),
    9: np.dtype(np.bool_),
    10: np.dtype(np.float16),
    11: np.dtype(np.float64),
    12: np.dtype(np.uint32),
    13: np.dtype(np.uint64),
    16: BF16,
}

# Field numbers in the compiler's own metadata, "extra_data", as the sample models of the vendor's SDKs have them.
_EXTRA_BUILD_INFO, _EXTRA_HARDWARE_TYPE = 4, 5
_BUILD_NPU_MODE = 3
_CHIPS = {0: "ax650", 1: "ax630c"}

_ONNX_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a]")  # ir_version, then another field's tag
# Far beyond any real file. They bound the work and the memory that a damaged one can cost.
_MOST_TENSORS = 1 << 13  # 32,768 rows in chunks of 64 have about 4,200
_LONGEST_TENSOR = 1024
_LONGEST_TEXT = 1 << 20


@dataclass(frozen=True)
class Header:
    signature: Signature  # a tensor of group N keeps the `_N` of its name
    compiler: str | None  # Pulsar2's version
    chip: str | None  # the family that it was compiled for, as `builds.chip_family` names it
    npu_cores: int | None  # the N of the compiler's --npu_mode NPUN: a whole AX650 has 3, a whole AX630C 2


def read_axmodel(path: Path) -> Header | None:
    """None if the file is not plain ONNX, as an encrypted one is not. Only a driver can read such a file."""
    check_file(path)
    with open(path, "rb") as file:
        if not _ONNX_START.match(file.read(3)):
            return None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _header(Message(data))
            except ValueError as error:
                raise ModelError(f"{path} is truncated or damaged: {error}. Download or copy it again.") from error


def _header(model: Message) -> Header:
    signature = _signature(model.child(_MODEL_GRAPH))
    version = re.search(rb"Pulsar2 Version: +([\w.+-]{1,40})", model.child(_MODEL_DOC_STRING).read(_LONGEST_TEXT))
    chip, npu_cores = _target(model)
    return Header(signature, version[1].decode() if version else None, chip, npu_cores)


def _target(model: Message) -> tuple[str | None, int | None]:
    """The chip and the number of NPU cores. Their format is not published, so a surprise only makes them unknown."""
    with suppress(ValueError):
        for entry in model.children(_MODEL_METADATA)[:16]:
            if entry.child(_ENTRY_KEY).read(_LONGEST_TEXT) == b"extra_data":
                extra = Message(base64.b64decode(entry.child(_ENTRY_VALUE).read(_LONGEST_TEXT), validate=True))
                mode = extra.child(_EXTRA_BUILD_INFO).integer(_BUILD_NPU_MODE)
                return _CHIPS.get(extra.integer(_EXTRA_HARDWARE_TYPE)), mode + 1 if mode < 3 else None
    return None, None


def _signature(graph: Message) -> Signature:
    values = []
    for number, value in graph.fields():
        if number in (_GRAPH_INPUT, _GRAPH_OUTPUT) and isinstance(value, Message):
            values.append((number, value.read(_LONGEST_TENSOR)))
            if len(values) > _MOST_TENSORS:
                raise ValueError("it has too many tensors")
    return _parse_signature(tuple(values))


@lru_cache(maxsize=8)  # the layers of a model describe their tensors with the same bytes
def _parse_signature(values: tuple[tuple[int, bytes], ...]) -> Signature:
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    sides = {_GRAPH_INPUT: inputs, _GRAPH_OUTPUT: outputs}
    for number, value_info in values:
        tensor = _tensor(value_info)
        if tensor.name in sides[number]:
            raise ValueError(f"two tensors are named '{tensor.name}'")
        sides[number][tensor.name] = tensor
    if not inputs or not outputs:
        raise ValueError("its graph lacks inputs or outputs")
    return _split_into_groups(inputs, outputs)


def _tensor(value_info: bytes) -> Tensor:
    message = Message(value_info)
    name = message.child(_VALUE_NAME).read(_LONGEST_TENSOR).decode()
    tensor_type = message.child(_VALUE_TYPE).child(_TYPE_TENSOR)
    if not name or not name.isprintable():
        raise ValueError("a tensor has no proper name")
    shape = tuple(dim.integer(_DIM_VALUE) for dim in tensor_type.child(_TENSOR_SHAPE).children(_SHAPE_DIM))
    if not all(size < 1 << 31 for size in shape):
        raise ValueError(f"'{name}' has an impossible shape")
    return Tensor(name, shape, _DTYPES.get(tensor_type.integer(_TENSOR_ELEMENT_TYPE)))


def _split_into_groups(inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> Signature:
    """Group N repeats group 0's names with `_N`, and N may skip numbers. An input that is not repeated is shared."""
    input_names, output_names = _first_group(inputs), _first_group(outputs)
    first = output_names[0]
    suffixes = [name.removeprefix(first) for name in outputs if first in (name, _without_group(name))]
    suffixes.sort(key=lambda suffix: (len(suffix), suffix))  # by number
    if len(suffixes) * max(len(input_names), len(output_names)) <= _MOST_TENSORS:
        used_inputs = [[name + end if name + end in inputs else name for name in input_names] for end in suffixes]
        used_outputs = [[name + end for name in output_names] for end in suffixes]
        if set().union(*used_inputs) == set(inputs) and set().union(*used_outputs) == set(outputs):
            return [
                Tensors([inputs[name] for name in ins], [outputs[name] for name in outs])
                for ins, outs in zip(used_inputs, used_outputs, strict=True)
            ]
    # The numbers are simply part of the names.
    return [Tensors(list(inputs.values()), list(outputs.values()))]


def _first_group(names: Collection[str]) -> list[str]:
    """The names that are not another name with a number appended."""
    stems = {name: _without_group(name) for name in names}
    return [name for name, stem in stems.items() if stem == name or stem not in names]
