"""Release the devices when a signal is about to end the process. Else their memory leaks until a reboot.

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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from axllm.device.drivers.library import share, stop_drivers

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
            stop_drivers(_releases)
        finally:
            _die_of(number)


def _die_of(number: int) -> None:
    faulthandler.unregister(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container survives a signal that it does not handle


# A child that inherited the handlers would write to its parent's pipes, and so end the parent.
os.register_at_fork(before=_remove_handlers, after_in_parent=_install_handlers, after_in_child=_pipes.clear)
