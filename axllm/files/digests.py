"""Telling whether a file is still the same one."""

import os
from pathlib import Path
from typing import NamedTuple

import xxhash

_SAMPLES, _SAMPLE_BYTES = 256, 1 << 14


class Stamp(NamedTuple):
    """Changes whenever the file does. Tools can set mtime back, but not ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


def file_stamp(path: Path | os.DirEntry[str]) -> Stamp | None:
    """None for a missing file."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def file_digest(path: Path) -> bytes:
    """A hash of the whole file."""
    state = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.digest()


def sample_digest(path: Path) -> str:
    """A hash of evenly spread blocks of a file that is too large to read. Training changes nearly every block."""
    size = path.stat().st_size
    state = xxhash.xxh3_128(str(size).encode())
    with open(path, "rb", buffering=0) as file:
        for sample in range(_SAMPLES):
            file.seek(sample * size // _SAMPLES)
            state.update(file.read(_SAMPLE_BYTES))
    return state.hexdigest()
