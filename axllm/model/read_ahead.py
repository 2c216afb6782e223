"""Have storage deliver the next model file while a driver loads this one."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from queue import SimpleQueue

_STEP = 16 << 20


def reading_ahead(paths: Sequence[Path]) -> Iterator[Path]:
    """The paths, each while the one after it is read into the page cache. Only one, since memory may be short."""
    wanted: SimpleQueue[Path | None] = SimpleQueue()

    def read_in_turn() -> None:  # an SD card is slower with two streams
        while path := wanted.get():
            _read(path)

    # A daemon, so that Ctrl-C during a load does not wait for a large file.
    threading.Thread(target=read_in_turn, name="axllm-read-ahead", daemon=True).start()
    try:
        wanted.put(paths[0])
        for path, following in zip_longest(paths, paths[1:]):
            wanted.put(following)
            yield path
    finally:
        wanted.put(None)


def _read(path: Path) -> None:
    """Sending a file to the null device copies nothing. POSIX_FADV_WILLNEED would read only its start."""
    # The load itself reports a file that cannot be read, and only Linux can send to a device.
    with suppress(OSError, AttributeError), open(path, "rb", 0) as file, open(os.devnull, "wb", 0) as nowhere:
        offset = 0
        while sent := os.sendfile(nowhere.fileno(), file.fileno(), offset, _STEP):
            offset += sent
