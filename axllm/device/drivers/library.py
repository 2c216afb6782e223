"""Calling a vendor library through ctypes, and undoing each call that acquired something.

A forked child inherits this state but not the driver's threads, and its parent still uses the device.
So a child neither uses nor stops what its parent has started.

Redirecting file descriptor 1 would also catch what Python prints, on every thread. So we point C's `stdout`
variable at stderr instead, which glibc allows. Python writes to the descriptor, and does not notice.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_void_p
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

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
    arrays[0] = words
    arrays[0, list(structs)] = arrays.ctypes.data + _WORD * np.array(list(structs.values()), np.int64)
    for place, word in varying.items():
        arrays[:, place] = word.base, word.per_start, word.per_real
    return arrays


def _with_arguments(call: DriverCall, row: Array) -> Callable[[], int]:
    """Converting arguments takes most of a ctypes call's time. So that is done once, except for those that vary."""
    converted = [
        c_void_p.from_buffer(row, _WORD * place) if isinstance(word, Varying) else c_void_p.from_param(row.item(place))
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


T = TypeVar("T")


@dataclass
class _Shared:
    cleanup: ExitStack
    pid: int
    users: int = 0
    value: Any = None


_shared: dict[Hashable, _Shared] = {}
_device_locks: dict[Hashable, Any] = {}
process_lock = threading.RLock()  # a thread that needs a device's lock too takes that one first

# Held during a fork, so that the child finds no start-up half done and no lock that nobody will release.
os.register_at_fork(
    before=process_lock.acquire, after_in_parent=process_lock.release, after_in_child=process_lock.release
)
os.register_at_fork(after_in_child=_device_locks.clear)


def device_lock(device: Hashable) -> Any:
    return _device_locks.setdefault(device, threading.RLock())


def inside_driver() -> bool:
    """Whether this thread holds one of the locks, and so must not wait for another thread that uses a device.

    A finalizer or a signal handler has to ask: it can run at any point.
    """
    locks: list[Any] = [process_lock, *_device_locks.values()]
    return any(lock._is_owned() for lock in locks)


def check_not_inherited(started_by: int) -> None:
    if started_by != os.getpid():
        raise DeviceError(
            "The NPU's driver was started before this process forked, so only the parent can use it. "
            "Fork before loading any model, or start the child with multiprocessing's 'spawn' method."
        )


def share(cleanup: ExitStack, key: Hashable, start: Callable[[ExitStack], T]) -> T:
    """Call `start` for the first user of `key`, and undo it after the last user's `cleanup` has closed."""

    def leave() -> None:
        if entry.pid != os.getpid():
            return
        with process_lock:
            entry.users -= 1
            if not entry.users:
                _shared.pop(key).cleanup.close()

    with process_lock:
        entry = _shared.setdefault(key, _Shared(ExitStack(), os.getpid()))
        check_not_inherited(entry.pid)
        entry.users += 1
        cleanup.callback(leave)
        if entry.users == 1:
            entry.value = start(entry.cleanup)
        return cast(T, entry.value)


def stop_drivers(releases: Sequence[Callable[[], None]]) -> None:
    """For a process that is about to die. The locks are never given back, so no other thread gets at a device."""
    for lock in [*_device_locks.values(), process_lock]:
        lock.acquire()
    with ExitStack() as cleanup:  # it goes on after a failure, from last to first
        for entry in _shared.values():
            cleanup.callback(entry.cleanup.close)
        for release in releases:
            cleanup.callback(release)


@contextmanager
def c_prints_to_stderr() -> Iterator[None]:
    """The card's logger keeps the stream that it finds when it starts, so it stays on stderr afterwards.

    The variable is put back at the end, because `input` edits lines only if it names the real stdout.
    """
    with ExitStack() as cleanup:
        share(cleanup, ("stdout", os.getpid()), _divert)  # a forked child has a variable of its own
        yield


def _divert(cleanup: ExitStack) -> None:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version"):  # elsewhere the variable may be read-only
        return
    stdout, stderr = (ctypes.c_void_p.in_dll(libc, name) for name in ("stdout", "stderr"))
    cleanup.callback(setattr, stdout, "value", stdout.value)
    stdout.value = stderr.value
