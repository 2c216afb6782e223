"""Reading the text files that people save."""

import codecs
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

from axllm.errors import AxllmError, InputError

MAX_TEXT_BYTES = 8 << 20

UNDECODED = re.compile("[\udc80-\udcff]")  # the bytes that "surrogateescape" could not read
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def _encoding(head: bytes, named: str | None) -> str:
    if named and not head.startswith(_MARKS):
        return named
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # In UTF-16 without a mark, zeros are the high bytes of ASCII characters. A stray one in UTF-8 is not that.
    if b"\0" in head and (4 * head.count(0) > len(head) or "\ufffd" in head.decode(errors="replace")[:-1]):
        return "utf-16-le" if head[1::2].count(0) >= head[::2].count(0) else "utf-16-be"
    return "utf-8-sig"


@contextmanager
def _decoding(raw: Any, encoding: str | None, errors: str = "strict") -> Iterator[IO[str]]:
    """A buffered binary file as text, with any line ends. A byte-order mark overrules `encoding`. It stays open."""
    text = io.TextIOWrapper(raw, encoding=_encoding(raw.peek(256)[:256], encoding), errors=errors)
    try:
        yield text
    finally:
        if not raw.closed:
            text.detach()


@contextmanager
def open_text(path: Path, encoding: str | None = None, errors: str = "strict") -> Iterator[IO[str]]:
    """Without an `encoding`, the file is UTF-8 or UTF-16."""
    with open(path, "rb") as raw, _decoding(raw, encoding, errors) as text:
        yield text


def _not_text(name: object, encoding: str | None, line: int | None = None) -> InputError:
    where = f" (see line {line})" if line else ""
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
            while text := file.read(1 << 16):
                if bad := UNDECODED.search(text):
                    raise _not_text(name, encoding, line + text.count("\n", 0, bad.start()))
                line += text.count("\n")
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
    return text


def read_text(
    path: Path, error: type[AxllmError] = InputError, limit: int = MAX_TEXT_BYTES, encoding: str | None = None
) -> str:
    """`encoding` is for a file that is not UTF-8, since a prompt and a spreadsheet are often saved differently."""
    can_read_twice = os.path.isfile(path)  # a pipe would have lost its start
    for attempt in (None, encoding) if encoding and can_read_twice else (encoding,):
        try:
            with open_text(path, attempt) as file:
                text = file.read(limit + 1)
        except OSError as cause:
            raise error(f"Cannot read {path}: {cause.strerror}.") from cause
        except UnicodeError:
            continue
        if len(text) > limit:
            raise error(f"{path} is larger than the limit of {limit >> 20} MiB.")
        if "\0" not in text:
            return text
    if error is InputError:
        raise _not_text(path, encoding)
    raise error(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.")  # no flag applies to a model's files


def read_prompt(path: Path, encoding: str | None = None) -> str:
    """A prompt file's text. Editors disagree about final newlines, so they do not count."""
    text = read_text(path, encoding=encoding).strip("\n")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text
