"""Calling a vendor library through ctypes, and undoing each call that acquired something.

A forked child inherits this state but not the driver's threads, and its parent still uses the device.
So a child neither uses nor stops what its parent has started.

Redirecting file descriptor 1 would also catch what Python prints, on every thread. So we point C's `stdout`
variable at stderr instead, which glibc allows. Python writes to the descriptor, and does not notice.
"""

import ctypes
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from axllm.base.errors import DeviceError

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


Prototypes = dict[str, tuple[Any, ...]]  # by name: the result's type, then the arguments'


class Library:
    """Symbols are resolved on first use, since the libraries differ by version."""

    def __init__(self, path: Path, prototypes: Prototypes, siblings: Sequence[str] = (), advice: str = "") -> None:
        """The vendor's libraries have no RPATH, so the `siblings` (patterns) that lie beside one are loaded first.

        `advice` follows the message of every call that fails.
        """
        self._path, self._prototypes, self._advice = path, prototypes, advice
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

    def prepare(self, name: str, *arguments: Any, waits: bool = True) -> DriverCall:
        """A call that will be made often. Converting its arguments takes most of its time, so that is done once.

        An argument that is a ctypes object may be changed later. Other threads run during the call only if it `waits`.
        """
        checked, unchecked = getattr(self, name), (self._dll if waits else self._dll_keeping_gil)[name]
        unchecked.restype = checked.restype  # without `argtypes`, ctypes passes the converted arguments as they are
        converted = (kind.from_param(x) for kind, x in zip(checked.argtypes, arguments, strict=True))
        return DriverCall(partial(unchecked, *converted), partial(self.failure, name))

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
        return entry.value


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
