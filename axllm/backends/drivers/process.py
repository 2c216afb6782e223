"""What all users of a driver in one process share: its start-up, and a lock for each device.

A forked child inherits this state but not the driver's threads, and its parent still uses the device.
So a child neither uses nor stops what its parent has started.
"""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from axllm.errors import DeviceError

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
