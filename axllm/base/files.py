"""Files: reading text and JSON, writing safely, and telling whether one has changed."""

import errno
import fcntl
import glob
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import xxhash

from axllm.base.errors import AxllmError, InputError


def user_path(name: str | os.PathLike[str]) -> Path:
    """An absolute path. A `~` that is nobody's home stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(name)).absolute()


def user_cache_dir() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("axllm")


MAX_TEXT_BYTES = 8 << 20

_UNDECODED = re.compile("[\udc80-\udcff]")  # the bytes that "surrogateescape" could not read


@contextmanager
def _decoding(raw: Any, encoding: str | None, errors: str = "strict") -> Iterator[IO[str]]:
    """A buffered binary file as text, with any line ends. It stays open."""
    text = io.TextIOWrapper(raw, encoding or json.detect_encoding(raw.peek(4)), errors)
    try:
        yield text
    finally:
        if not raw.closed:
            text.detach()


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """Without an `encoding`, the file is UTF-8 or UTF-16."""
    with open(path, "rb") as raw, _decoding(raw, encoding) as text:
        yield text


def _not_text(name: object, encoding: str | None, detail: str = "", error: type[AxllmError] = InputError) -> AxllmError:
    where = f" ({detail})" if detail else ""
    advice = "Save it as UTF-8"
    if encoding:
        advice += ", or name another --encoding"
    elif error is InputError:  # no flag applies to a model's files
        advice += ", or name its encoding: --encoding gb18030 for Chinese, --encoding windows-1252 for Western Europe"
    return error(f"{name} is not {encoding or 'UTF-8 or UTF-16'} text{where}. {advice}.")


def check_encoding(raw: BinaryIO, name: str, encoding: str | None) -> None:
    """Judge the whole file at once: single lines of another encoding can pass for UTF-8 by chance."""
    line = 1
    try:
        with _decoding(raw, encoding, "surrogateescape") as file:
            while text := file.readline(1 << 16):
                if _UNDECODED.search(text):
                    raise _not_text(name, encoding, f"see line {line}")
                if "\0" in text and not encoding:
                    raise _not_text(name, encoding, f"line {line} has a zero byte")
                line += text.endswith("\n")
    except UnicodeError as error:
        raise _not_text(name, encoding) from error


@contextmanager
def _open_stdin(encoding: str | None) -> Iterator[IO[str]]:
    """A redirected file is judged whole before its first line. A pipe can only be judged as it arrives."""
    raw, name = sys.stdin.buffer, "Standard input"
    if raw.seekable():
        start = raw.tell()
        check_encoding(raw, name, encoding)
        raw.seek(start)
    try:
        with _decoding(raw, encoding) as file:
            yield file
    except UnicodeError as error:
        raise _not_text(name, encoding) from error


def stdin_lines(encoding: str | None) -> Iterator[str]:
    with _open_stdin(encoding) as file:
        for line in file:
            yield line.removeprefix("\ufeff").removesuffix("\n")  # files that were joined keep their marks


def read_stdin(encoding: str | None) -> str:
    with _open_stdin(encoding) as file:
        text = file.read(MAX_TEXT_BYTES + 1)
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"Standard input is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    return text.removeprefix("\ufeff")


def read_text(
    path: Path, error: type[AxllmError] = InputError, limit: int = MAX_TEXT_BYTES, encoding: str | None = None
) -> str:
    """A whole file. Without an `encoding`, it is UTF-8 or UTF-16."""
    try:
        with open_text(path, encoding) as file:
            text = file.read(limit + 1)
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from cause
    except UnicodeError as cause:
        raise _not_text(path, encoding, error=error) from cause
    if len(text) > limit:
        raise error(f"{path} is larger than the limit of {limit >> 20} MiB.")
    if "\0" in text:
        raise _not_text(path, encoding, "it has a zero byte", error)
    return text.removeprefix("\ufeff")


def read_prompt(path: Path, encoding: str | None = None) -> str:
    """A prompt file's text. Editors disagree about final newlines, so they do not count."""
    text = read_text(path, encoding=encoding).strip("\n")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text


MAX_DEPTH = 64

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: one level in, one level out
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[{]}")


def parse_json(text: str) -> Any:
    """`json.loads` with bounded nesting. Raises ValueError."""
    if text.count("[") + text.count("{") > MAX_DEPTH and _depth(text) > MAX_DEPTH:
        raise ValueError(f"nested deeper than the limit of {MAX_DEPTH} levels")
    return json.loads(text)


def _depth(text: str) -> int:
    """Without a loop in Python, which a body of a million brackets would keep busy for a second."""
    steps = _STRING.sub("", text).encode("ascii", "ignore").translate(_STEPS, _NOT_BRACKETS)
    return max(accumulate(memoryview(steps).cast("b")), default=0)


def encode_json(value: Any, indent: int | None = None) -> bytes:
    """UTF-8 without escapes, except for a lone surrogate, which can only be written as the escape it came in as."""
    return json.dumps(value, ensure_ascii=False, indent=indent).encode(errors="backslashreplace")


def json_line(value: Any) -> bytes:
    """A line of JSON Lines. NaN and infinity, which JSON does not have, become null."""
    return encode_json(json.loads(json.dumps(value), parse_constant=lambda _: None)) + b"\n"


def read_json(
    path: Path, error: type[AxllmError] = InputError, limit: int = MAX_TEXT_BYTES, encoding: str | None = None
) -> Any:
    try:
        return parse_json(read_text(path, error, limit, encoding))
    except AxllmError:
        raise
    except ValueError as cause:
        raise error(f"{path} is not valid JSON: {cause}.") from cause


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
