"""The input of `batch`, `bench` and `embed`: JSON Lines, a JSON array, a spreadsheet's CSV, or plain lines."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import IO

from axllm.errors import InputError
from axllm.files import MAX_TEXT_BYTES, check_encoding, naming_full_disk, open_text, parse_json
from axllm.jobs.csv_rows import find_header, read_table
from axllm.jobs.rows import REQUEST_COLUMNS, Columns, Row

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip")
_HEAD_LINES = 20  # that tell a file's format; a table's header may stand below a title
_CHUNK = 1 << 16
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_TOO_LONG = f"longer than the limit of {MAX_TEXT_BYTES >> 20} MiB"


class RowFile:
    """It can be read many times, and holds one row in memory. The path `-` is standard input."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        """Raises unless the whole file is text in one encoding."""
        is_stdin = str(path) == "-"
        self.name = "Standard input" if is_stdin else str(path)
        self._path, self._encoding, self._folder = path, encoding, path.absolute().parent
        self.suffix = path.suffix.lower()
        if self.suffix in _BINARY_SUFFIXES:
            raise InputError(f"{path} is not a text file. Unpack it, or save it as CSV or JSON Lines.")
        if is_stdin or path.is_fifo():
            self._copy = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as this object)
            source = nullcontext(sys.stdin.buffer) if is_stdin else open(path, "rb")  # noqa: SIM115
            with source as pipe, naming_full_disk(self._copy.name):
                shutil.copyfileobj(pipe, self._copy)
                self._copy.flush()
            self._path, self._folder = Path(self._copy.name), Path.cwd()
        elif not path.is_file():
            raise InputError(f"{path} is not a file.")
        with open(self._path, "rb") as file:
            check_encoding(file, self.name, encoding)

    def check_output(self, target: Path) -> None:
        if target.exists() and target.samefile(self._path):
            raise InputError(f"The output {target} is the input file. Name another one.")

    def lines(self) -> Iterator[Row]:
        """One row for each line that is not blank, with the line as its 'text'."""
        with self._open() as file:
            yield from _lines(file)

    def rows(self, columns: Columns = REQUEST_COLUMNS) -> Iterator[Row]:
        """A bad row has a `problem`."""
        with self._open() as file:
            head = list(islice(iter(lambda: file.readline(_CHUNK), ""), _HEAD_LINES))
        with self._open() as file:
            for row in self._read(file, head, columns):
                row.folder = self._folder
                yield row

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        with open_text(self._path, self._encoding) as file:
            if file.read(1) != "\ufeff":  # a named encoding leaves the byte-order mark in the text
                file.seek(0)
            yield file

    def _read(self, file: IO[str], head: list[str], columns: Columns) -> Iterator[Row]:
        filled = [line.strip() for line in head if line.strip()]
        is_table = self.suffix in TABLE_SUFFIXES
        if not is_table and _spans_lines(filled):
            return _json_values(file, self.name)
        is_json = bool(filled) and filled[0].startswith("{")
        if not is_json and (header := find_header(head, columns, self.name)):
            return read_table(file, header, columns, self.name)
        if is_table and not is_json:
            names = " or ".join(f"'{name}'" for name in columns.main)
            raise InputError(f"{self.name} needs a header line with a column named {names}.")
        return _json_lines(file)


def _json_lines(file: IO[str]) -> Iterator[Row]:
    return (row if row.problem else _parse(row.line, row.fields["text"]) for row in _lines(file))


def _lines(file: IO[str]) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 1), ""), 1):
        if len(line) > MAX_TEXT_BYTES:
            while line and not line.endswith("\n"):
                line = file.readline(MAX_TEXT_BYTES)
            yield Row(number, {}, f"The line is {_TOO_LONG}.")
        elif line := line.strip().lstrip("\ufeff"):  # files that were joined keep their marks
            yield Row(number, {"text": line})


def _parse(number: int, text: str) -> Row:
    try:
        fields = parse_json(text)
    except ValueError as error:
        return Row(number, {}, f"The line is not valid JSON: {getattr(error, 'msg', error)}.")
    return Row(number, fields) if isinstance(fields, dict) else Row(number, {}, "The line is not a JSON object.")


def _spans_lines(lines: list[str]) -> bool:
    """Whether these first lines begin an array, or indented objects as jq prints them, rather than JSON Lines."""
    first, second, *_ = *lines, "", ""
    if first == "{":
        return second.startswith('"')
    is_bad_first_row = first.endswith("]") and second.startswith("{")
    return first.startswith("[") and not is_bad_first_row


def _json_values(file: IO[str], name: str) -> Iterator[Row]:
    """The items of one array, or objects one after another. A syntax error raises: it hides where the next begins."""
    decoder, text, line = json.JSONDecoder(), "", 1

    def advance(count: int) -> None:
        """Drop so many characters, and the spaces and commas after them. `text` is then empty only at the end."""
        nonlocal text, line
        while True:
            count = _BETWEEN_ROWS.match(text, count).end()  # type: ignore[union-attr]
            line += text.count("\n", 0, count)
            text, count = text[count:], 0
            if text or not (text := file.read(_CHUNK)):
                return

    advance(0)
    if in_array := text.startswith("["):
        advance(1)
    while text and not (in_array and text.startswith("]")):
        try:
            _, end = decoder.raw_decode(text)
        except (ValueError, RecursionError) as error:
            if len(text) <= MAX_TEXT_BYTES and (more := file.read(max(len(text), _CHUNK))):
                text += more
                continue
            where = f"{name}, line {line + getattr(error, 'lineno', 1) - 1}"
            too_long = f", or the row is {_TOO_LONG}" if len(text) > MAX_TEXT_BYTES else ""
            raise InputError(f"{where}: not valid JSON ({getattr(error, 'msg', error)}){too_long}.") from error
        yield _parse(line, text[:end])
        advance(end)
    if in_array:
        if not text:
            raise InputError(f"{name} ends before its array does. The file may be cut short.")
        advance(1)
        if text:
            raise InputError(f"{name}, line {line}: there is more text after the end of the array.")
