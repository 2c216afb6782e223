"""Have storage deliver the next model file while a driver loads this one."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

_STEP = 16 << 20


def reading_ahead(paths: Sequence[Path]) -> Iterator[Path]:
    """The paths, each while the one after it is read into the page cache. Only one, since memory may be short."""
    reader = ThreadPoolExecutor(1, "axllm-read-ahead")  # an SD card is slower with two streams
    reader.submit(_read, paths[0])
    for path, following in pairwise(paths):
        reader.submit(_read, following)
        yield path
    reader.shutdown(wait=False)
    yield paths[-1]


def _read(path: Path) -> None:
    """Sending a file to the null device copies nothing. POSIX_FADV_WILLNEED would read only its start."""
    # The load itself reports a file that cannot be read, and only Linux can send to a device.
    with suppress(OSError, AttributeError), open(path, "rb", 0) as file, open(os.devnull, "wb", 0) as nowhere:
        offset = 0
        while sent := os.sendfile(nowhere.fileno(), file.fileno(), offset, _STEP):
            offset += sent
