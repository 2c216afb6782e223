"""Calling a vendor library through ctypes: at once, or from a list that is recorded and then replayed."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from ctypes import c_void_p
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import Array

_WORD = 8  # bytes. Both drivers are for 64-bit systems, which pass integers and pointers alike.
_MOST_ARGUMENTS = 5


@dataclass(frozen=True, slots=True)
class Varying:
    """An address or a size that depends on a pass's first cache row, or on its number of real rows."""

    base: int = 0
    per_start: int = 0
    per_real: int = 0

    def __radd__(self, address: int) -> "Varying":
        return Varying(address + self.base, self.per_start, self.per_real)


Word = int | Varying
Argument = Word | list["Argument"]  # a list stands for a pointer to a struct of these words


class Function(NamedTuple):
    pointer: Any  # from ctypes, without `argtypes`, so that converted arguments are passed as they are
    failure: Callable[[int], DeviceError] | None  # explains a result other than 0. None if it cannot fail.


class DriverCall(NamedTuple):
    function: Function
    arguments: tuple[Argument, ...]


class RunError(DeviceError):
    """An error that already says where in the model it happened."""

    @classmethod
    def at(cls, place: str, error: Exception) -> "RunError":
        return cls(f"Running {place} failed: {error}")


class CallList:
    """Driver calls that are recorded once and replayed for every pass.

    `table` has a row for each call: the function's address, whether it can fail, and five arguments.
    The structs that arguments point at follow it in the same array, so one addition updates all that vary.
    """

    def __init__(self, calls: Mapping[str, Sequence[DriverCall]]) -> None:
        """`calls` are by what an error should name, such as 'layer 3'."""
        self._calls = [(place, call) for place, of_place in calls.items() for call in of_place]
        rows = [_table_row(call) for _, call in self._calls]
        self._words, self._per_start, self._per_real = _lay_out([word for row in rows for word in row])
        self._start = self._real = 0
        self.table = self._words[: sum(map(len, rows))].reshape(len(rows), -1)
        self._ready = [_with_arguments(call, row) for (_, call), row in zip(self._calls, self.table, strict=True)]

    def run(self, start: int = 0, real: int = 0) -> None:
        """Stops at the first call that fails."""
        if distance := start - self._start:
            self._words += self._per_start if distance == 1 else distance * self._per_start
        if more := real - self._real:
            self._words += more * self._per_real
        self._start, self._real = start, real
        for call in self._ready:
            if code := call():
                raise self._failure(self._ready.index(call), code)

    def _failure(self, number: int, code: int) -> RunError:
        place, call = self._calls[number]
        assert call.function.failure
        return RunError.at(place, call.function.failure(code))


def _table_row(call: DriverCall) -> list[Argument]:
    address = c_void_p.from_buffer(call.function.pointer).value or 0
    unused = [0] * (_MOST_ARGUMENTS - len(call.arguments))
    return [address, bool(call.function.failure), *call.arguments, *unused]


def _lay_out(words: list[Argument]) -> Array:
    """Three arrays: the words and then their structs; and what each gains per first row, and per real row."""
    structs: dict[int, int] = {}  # where each begins, by the place of its pointer
    varying: dict[int, Varying] = {}
    for place, word in enumerate(words):  # this also visits the words that it appends
        if isinstance(word, int):
            continue
        words[place] = 0
        if isinstance(word, Varying):
            varying[place] = word
        else:
            structs[place] = len(words)
            words += word
    arrays = np.zeros((3, len(words)), np.int64)
    arrays[0] = np.array(words, np.int64)
    arrays[0, list(structs)] = arrays.ctypes.data + _WORD * np.array(list(structs.values()), np.int64)
    for place, word in varying.items():
        arrays[:, place] = word.base, word.per_start, word.per_real
    return arrays


def _with_arguments(call: DriverCall, row: Array) -> Callable[[], int]:
    """Converting arguments takes most of a ctypes call's time. So that is done once, except for those that vary."""
    converted = [
        c_void_p.from_buffer(row.data, _WORD * place)
        if isinstance(word, Varying)
        else c_void_p.from_param(row.item(place))
        for place, word in enumerate(call.arguments, 2)
    ]
    return partial(call.function.pointer, *converted)


Prototypes = dict[str, tuple[Any, ...]]  # by name: the result's type, then the arguments'


class Library:
    """Symbols are resolved on first use, since the libraries differ by version."""

    def __init__(self, path: Path, prototypes: Prototypes, siblings: Sequence[str] = (), advice: str = "") -> None:
        """The vendor's libraries have no RPATH, so the `siblings` (patterns) that lie beside one are loaded first.

        `advice` follows the message of every call that fails.
        """
        self._path, self._prototypes, self._advice = path, prototypes, advice
        self._functions: dict[str, Function] = {}
        for pattern in siblings:
            for sibling in sorted(path.parent.glob(pattern)):
                Library(sibling, {})
        try:
            self._dll = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
            self._dll_keeping_gil = ctypes.PyDLL(str(path))
        except OSError as error:
            raise DeviceError(f"Cannot load the driver library {path}: {error}") from error

    def has(self, name: str) -> bool:
        return hasattr(self._dll, name)

    def __getattr__(self, name: str) -> Any:
        if not self.has(name):
            raise DeviceError(f"{self._path} lacks {name}. Update the driver, or try --backend axengine.")
        function = getattr(self._dll, name)
        function.restype, *function.argtypes = self._prototypes[name]
        setattr(self, name, function)
        return function

    def call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self, name)(*arguments):
            raise self.failure(name, code)

    def record(self, name: str, *arguments: Argument, waits: bool = True) -> DriverCall:
        """A call for a `CallList`. Other threads run during it only if it `waits`."""
        if name not in self._functions:
            getattr(self, name)  # raises if the library lacks it
            pointer = (self._dll if waits else self._dll_keeping_gil)[name]
            self._functions[name] = Function(pointer, partial(self.failure, name))
        return DriverCall(self._functions[name], arguments)

    def acquire(self, cleanup: ExitStack, release: Callable[[], Any], name: str, *arguments: Any) -> None:
        """Call `name`, and have `cleanup` call `release` unless it failed.

        The release is registered first: a signal's exception surfaces just as the call returns.
        """
        function, code = getattr(self, name), 0
        cleanup.callback(lambda: code or release())
        if code := function(*arguments):
            raise self.failure(name, code)

    def failure(self, name: str, code: int) -> DeviceError:
        return DeviceError(f"{name} returned 0x{code & 0xFFFFFFFF:08x}. {self._advice}".rstrip())
