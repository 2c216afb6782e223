"""The process's own memory."""

import ctypes
from contextlib import suppress


def return_free_memory() -> None:
    """For after a burst: glibc would keep what has been freed for this process, and a board has little."""
    with suppress(AttributeError, OSError, TypeError):  # on other systems
        ctypes.CDLL(None).malloc_trim(0)
