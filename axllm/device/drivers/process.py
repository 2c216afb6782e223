"""What all users of a driver in one process share: its start and stop, its locks, C's stdout, and signals.

A forked child inherits this state but not the driver's threads, and its parent still uses the device.
So a child neither uses nor stops what its parent has started.

A signal that ends the process must release the devices first, or their memory leaks until a reboot.
Only signals that the program leaves at their default are watched, and only while a device is open.
`signal.signal` will not do: it works only in the main thread, and its handlers wait for that thread to run Python,
which it may never do in a GUI's event loop. `faulthandler` has neither limit. Its handler writes a traceback to
a file, so we give it a pipe, and a thread waits at the other end.
"""

import ctypes
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from axllm.base.errors import DeviceError

T = TypeVar("T")


@dataclass
class _Shared:
    cleanup: ExitStack
    pid: int
    users: int = 0
    value: Any = None


_shared: dict[Hashable, _Shared] = {}
_device_locks: dict[Hashable, AbstractContextManager[object]] = {}
_turnstiles: dict[object, AbstractContextManager[object]] = {}  # by device lock
process_lock = threading.RLock()  # a thread that needs a device's lock too takes that one first

# Held during a fork, so that the child finds no start-up half done and no lock that nobody will release.
os.register_at_fork(
    before=process_lock.acquire, after_in_parent=process_lock.release, after_in_child=process_lock.release
)
os.register_at_fork(after_in_child=_device_locks.clear)
os.register_at_fork(after_in_child=_turnstiles.clear)


def device_lock(device: Hashable) -> AbstractContextManager[object]:
    return _device_locks.setdefault(device, threading.RLock())


def wait_for_turn(lock: Any) -> None:
    """Let a thread that already waits for this device lock go first.

    Python's locks are not fair: a thread that lets go and asks again at once nearly always wins. So a waiter holds
    a turnstile, which the other must pass. Both are plain locks in `with`, so that Ctrl-C cannot leave one held.
    """
    if not lock._is_owned():
        with _turnstiles.setdefault(lock, threading.RLock()), lock:
            pass


def inside_driver() -> bool:
    """Whether this thread holds one of the locks, and so must not wait for another thread that uses a device.

    A finalizer or a signal handler has to ask: it can run at any point.
    """
    locks: list[Any] = [process_lock, *_device_locks.values(), *_turnstiles.values()]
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


def _stop_drivers(releases: Sequence[Callable[[], None]]) -> None:
    """For a process that is about to die. The locks are never given back, so no other thread gets at a device."""
    locks: list[Any] = [*_device_locks.values(), process_lock]
    for lock in locks:
        lock.acquire()
    with ExitStack() as cleanup:  # it goes on after a failure, from last to first
        for entry in _shared.values():
            cleanup.callback(entry.cleanup.close)
        for release in releases:
            cleanup.callback(release)


@contextmanager
def c_prints_to_stderr() -> Iterator[None]:
    """The card's logger keeps the stream that it finds when it starts, so it stays on stderr afterwards.

    Redirecting file descriptor 1 would also catch what Python prints, so this changes C's `stdout` variable.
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


_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_DEADLINE = 30  # seconds, after which a driver that hangs no longer keeps the process alive
_DISMISS = b"\0"  # no traceback begins with it

# `signal.getsignal` does not see the handlers that C libraries install. This gives None for the default.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))

_pipes: dict[int, int] = {}  # their writing ends, by signal
_our_handlers: dict[int, int] = {}  # their addresses, by signal
_releases: list[Callable[[], None]] = []
_postponers: set[object] = set()
_dying = threading.Event()


def release_on_signal(cleanup: ExitStack, release: Callable[[], None]) -> None:
    """Until `cleanup` closes."""
    share(cleanup, "signals", _start_watching)
    _releases.append(release)
    cleanup.callback(_releases.remove, release)


@contextmanager
def release_postponed() -> Iterator[None]:
    """For code that reads a device's buffers in place, such as the logits. It is not entered after a signal."""
    token = object()
    try:
        _postponers.add(token)
        if _dying.is_set():
            _postponers.discard(token)
            threading.Event().wait()  # for the end of the process
        yield
    finally:
        _postponers.discard(token)


def _start_watching(cleanup: ExitStack) -> None:
    cleanup.callback(_stop_watching)
    for number in _SIGNALS:
        if _handler_of(number) is None:
            reading_end, _pipes[number] = os.pipe()
            threading.Thread(target=_watch, args=(number, reading_end), name="axllm-signal", daemon=True).start()
    _install_handlers()


def _stop_watching() -> None:
    if _dying.is_set():
        return  # a second signal must not cut the release short
    _remove_handlers()
    while _pipes:
        _, pipe = _pipes.popitem()
        os.write(pipe, _DISMISS)
        os.close(pipe)


def _install_handlers() -> None:
    for number, pipe in _pipes.items():
        if _handler_of(number) is None:
            faulthandler.unregister(number)  # it still counts as registered if the program replaced it for a while
            faulthandler.register(number, pipe, all_threads=False)
            _our_handlers[number] = _handler_of(number)


def _remove_handlers() -> None:
    while _our_handlers:
        number, ours = _our_handlers.popitem()
        if _handler_of(number) == ours:  # else the program has set its own since
            faulthandler.unregister(number)


def _watch(number: int, reading_end: int) -> None:
    with open(reading_end, "rb", buffering=0) as pipe:
        if pipe.read(1) in (_DISMISS, b""):
            return
        try:
            _dying.set()
            threading.Timer(_DEADLINE, _die_of, [number]).start()
            while _postponers:
                time.sleep(0.005)
            _stop_drivers(_releases)
        finally:
            _die_of(number)


def _die_of(number: int) -> None:
    faulthandler.unregister(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container survives a signal that it does not handle


# A child that inherited the handlers would write to its parent's pipes, and so end the parent.
os.register_at_fork(before=_remove_handlers, after_in_parent=_install_handlers, after_in_child=_pipes.clear)
