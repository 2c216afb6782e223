"""Calling a vendor library through ctypes, and undoing each call that acquired something."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from axllm.backends.drivers.prepared import DriverCall
from axllm.errors import DeviceError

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
