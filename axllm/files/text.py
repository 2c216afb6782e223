"""Reading the text files that people save."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

from axllm.errors import AxllmError, InputError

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
    if error is not InputError:  # no flag applies to a model's files
        return error(f"{name} is not UTF-8 or UTF-16 text{where}. Save it as UTF-8.")
    if encoding:
        return InputError(f"{name} is not {encoding} text{where}. Name another --encoding, or save it as UTF-8.")
    return InputError(
        f"{name} is not UTF-8 or UTF-16 text{where}. Save it as UTF-8, or name its encoding: "
        "--encoding gb18030 for Chinese, --encoding windows-1252 for Western European languages."
    )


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
