"""A spreadsheet's rows. Every cell is text, so its column's name says what it stands for."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, NamedTuple

from axllm.errors import InputError
from axllm.files import MAX_TEXT_BYTES
from axllm.jobs.rows import Columns, Row, meant_key, plain_key, value_of_text

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas a spreadsheet may leave unquoted
_TEXT_COLUMNS = ("id", "prompt", "system", "text")


class Header(NamedTuple):
    lines_above: int
    separator: str
    is_padded: bool  # as in `id, prompt`; otherwise the spaces that begin a cell belong to its text


def find_header(lines: Sequence[str], columns: Columns, name: str) -> Header | None:
    """The first line that names a main column. Raises if the lines above it may be rows, and not a title."""
    for at, line in enumerate(lines):
        if line.lstrip().startswith("{"):  # JSON Lines, whose first line was bad
            return None
        for separator in _NO_SEPARATOR + _SEPARATORS:
            keys = {plain_key(cell) for cell in _filled_cells(line, separator)}
            if keys.isdisjoint(columns.main):
                continue
            is_surely_header = len(keys.intersection(columns.known)) > 1
            below = next(filter(str.strip, lines[at + 1 :]), separator)
            width = len(keys) if separator in below else 1  # else this line may be a text with a comma
            if not (is_surely_header or _is_title(lines[:at], separator, width)):
                raise InputError(
                    f"{name}, line {at + 1} looks like the header, but the lines above it look like rows. "
                    f"If they are rows, add a first line that names the columns, with '{columns.main[0]}' among them. "
                    "If they are a title, delete them."
                )
            return Header(at, separator, f"{separator} " in line)
    return None


def _filled_cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        return [cell for cell in cells if cell.strip()]
    return []


def _is_title(lines: Sequence[str], separator: str, header_width: int) -> bool:
    """A title is narrower than the table, or else begins with a lone cell and has an empty row below it."""
    widths = [len(_filled_cells(line, separator)) for line in lines if not line.lower().startswith("sep=")]
    filled = [width for width in widths if width]
    if not filled:
        return True
    if widths[-1] == 0:
        return filled[0] == 1 or max(filled) < header_width
    return max(filled) == 1 < header_width


def read_table(file: IO[str], header: Header, columns: Columns, name: str) -> Iterator[Row]:
    """Empty cells are absent, and empty rows are skipped."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    lines = islice(file, header.lines_above, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_padded, strict=True)
    line = header.lines_above + 1
    try:
        keys = _keys(next(reader), columns.known, name)
        while True:
            line = header.lines_above + reader.line_num + 1
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(keys) :]):
                problem = f"The row has more cells than the header. Put a text with {header.separator!r} in quotes."
                yield Row(line, {}, problem)
            elif filled := {key: cell for key, cell in zip(keys, cells, strict=False) if cell.strip()}:
                typed = [key for key in filled if meant_key(key) in columns.known and key not in _TEXT_COLUMNS]
                yield Row(line, filled | {key: value_of_text(meant_key(key), filled[key]) for key in typed})
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: not valid CSV ({error}). Check the row's quotes.") from error


def _keys(cells: list[str], known: Collection[str], name: str) -> list[str]:
    """Columns that we do not know keep their spelling, and those without a name get their number."""
    columns = [plain_key(cell) if plain_key(cell) in known else cell.strip() for cell in cells]
    columns = [column or f"column {number}" for number, column in enumerate(columns, 1)]
    for column, count in Counter(columns).items():
        if count > 1:
            raise InputError(f"{name} has {count} columns named {column!r:.40}. Rename all but one.")
    return columns
