"""Writing files that survive a power cut."""

import errno
import fcntl
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_RANDOM_BYTES = 6  # in a temporary file's name


@contextmanager
def naming_full_disk(path: str | Path) -> Iterator[None]:
    """The system's error for a write that finds no room names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = error.filename or str(path)
        raise


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Replace `path` with what is written, or on any failure leave it as it was.

    What we write unasked is `private`: only its owner may read it.
    """
    path = Path(os.path.realpath(path))  # through a link, not over it
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    _remove_abandoned(path)
    mode = 0o600 if private or path.exists() else 0o666
    with naming_full_disk(path), _temporary_file(path, mode) as file:
        if not private:
            with suppress(OSError):
                os.chmod(file.name, path.stat().st_mode)  # a file that is replaced keeps its mode
        yield file
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, path)
    with suppress(OSError):  # not every file system can sync a directory
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


@contextmanager
def _temporary_file(path: Path, mode: int) -> Iterator[BinaryIO]:
    """A hidden file beside `path`. It is locked for as long as its writer lives."""
    while True:
        temporary = path.with_name(f".{path.name}.{os.urandom(_RANDOM_BYTES).hex()}.tmp")
        try:
            with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                with suppress(OSError):  # where a file system has no locks, nothing counts as abandoned either
                    fcntl.flock(file, fcntl.LOCK_EX)
                if temporary.exists():  # else another writer took it for abandoned, just before the lock
                    yield file
                    return
        finally:
            with suppress(OSError):
                temporary.unlink()


def _remove_abandoned(path: Path) -> None:
    """Delete the temporary files that writers of `path` left when they were killed."""
    pattern = f".{glob.escape(path.name)}.{'[0-9a-f]' * 2 * _RANDOM_BYTES}.tmp"
    for temporary in path.parent.glob(pattern):
        with suppress(OSError), open(temporary, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            temporary.unlink()
