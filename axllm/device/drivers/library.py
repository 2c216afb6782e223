"""Calling a vendor library through ctypes: at once, or from a list that is recorded and then replayed."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from ctypes import c_void_p
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from axllm.base.errors import DeviceError
from axllm.base.tensors import Array

COMPILED = Path(__file__).parents[2] / "libaxllm.so"  # by hatch_build.py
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


class _Header(ctypes.Structure):
    """replay.c's `struct call_list`."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("words", "calls", "varying", "varyings", "start", "real", "failed")
    )


def compiled(name: str, keeps_gil: bool = False) -> Callable[..., int] | None:
    """A function from the package's C files, if the install compiled them."""
    return _load_compiled(COMPILED, name, keeps_gil)


def pointer(array: Array) -> c_void_p:
    return c_void_p(array.ctypes.data)


@cache
def _load_compiled(path: Path, name: str, keeps_gil: bool) -> Callable[..., int] | None:
    try:
        return (ctypes.PyDLL if keeps_gil else ctypes.CDLL)(str(path))[name]
    except (OSError, AttributeError):
        return None


class CallList:
    """Driver calls that are recorded once and replayed for every pass: by replay.c, or else by a loop in Python.

    A table has a row for each call: the function's address, whether it can fail, and five arguments.
    The structs that arguments point at follow it in the same array of words.
    """

    def __init__(self, calls: Mapping[str, Sequence[DriverCall]]) -> None:
        """`calls` are by what an error should name, such as 'layer 3'."""
        self._calls = [(place, call) for place, of_place in calls.items() for call in of_place]
        rows = [_table_row(call) for _, call in self._calls]
        self._words, self._varying = _lay_out([word for row in rows for word in row])
        self._in_c: Callable[[], int] | None = None
        if replay := compiled("axllm_replay"):
            self._header = _Header(self._words.ctypes.data, len(rows), self._varying.ctypes.data, len(self._varying))
            self._in_c = partial(replay, ctypes.byref(self._header))
        else:
            table = self._words[: sum(map(len, rows))].reshape(len(rows), -1)
            self._ready = [_with_arguments(call, row) for (_, call), row in zip(self._calls, table, strict=True)]

    def run(self, start: int = 0, real: int = 0) -> None:
        """Stops at the first call that fails."""
        if self._in_c:
            self._header.start, self._header.real = start, real
            if code := self._in_c():
                raise self._failure(self._header.failed, code)
            return
        self._words[self._varying[:, 0]] = self._varying[:, 1:].dot((1, start, real))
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


def _lay_out(words: list[Argument]) -> tuple[Array, Array]:
    """The words and then their structs; and for each word that varies, a row of its place and its three terms."""
    structs: dict[int, int] = {}  # where each begins, by the place of its pointer
    varying = []
    for place, word in enumerate(words):  # this also visits the words that it appends
        if isinstance(word, int):
            continue
        words[place] = 0
        if isinstance(word, Varying):
            varying.append((place, word.base, word.per_start, word.per_real))
        else:
            structs[place] = len(words)
            words += word
    array = np.array(words, np.int64)
    array[list(structs)] = array.ctypes.data + _WORD * np.array(list(structs.values()), np.int64)
    return array, np.array(varying, np.int64).reshape(-1, 4)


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
        if ctypes.sizeof(c_void_p) != _WORD:
            raise DeviceError("The native backend needs a 64-bit Python. Install one, or try --backend axengine.")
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

    def call_briefly(self, name: str, *arguments: Any) -> None:
        """For a function that never waits. It keeps the GIL, which a busy thread would give back only after 5 ms."""
        if code := getattr(self._dll_keeping_gil, name)(*arguments):
            raise self.failure(name, code)

    def record(self, name: str, *arguments: Argument, waits: bool = True) -> DriverCall:
        """A call for a `CallList`. In the Python loop, other threads run during it only if it `waits`."""
        if name not in self._functions:
            getattr(self, name)  # raises if the library lacks it
            function = (self._dll if waits else self._dll_keeping_gil)[name]
            self._functions[name] = Function(function, partial(self.failure, name))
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
