"""A spreadsheet's rows. Every cell is text, so its column's name says what it stands for."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any, NamedTuple, get_args, get_type_hints

from axllm.decoding.options import Options
from axllm.errors import InputError
from axllm.files import MAX_TEXT_BYTES, parse_json
from axllm.jobs.rows import Columns, Row, plain_key

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas a spreadsheet may leave unquoted
_OPTION_TYPES = {name: {hint, *get_args(hint)} for name, hint in get_type_hints(Options).items()}
_TEXT_COLUMNS = ("id", "prompt", "system", "text")


class Header(NamedTuple):
    lines_above: int
    separator: str
    is_padded: bool  # as in `id, prompt`; otherwise the spaces that begin a cell belong to its text


def find_header(lines: Sequence[str], main_columns: Sequence[str]) -> Header | None:
    for lines_above, line in enumerate(lines):
        if line.lstrip().startswith("{"):  # JSON Lines, whose first line was bad
            return None
        for separator in _NO_SEPARATOR + _SEPARATORS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                if any(plain_key(cell) in main_columns for cell in cells):
                    return Header(lines_above, separator, f"{separator} " in line)
    return None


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
            elif filled := {key: cell for key, cell in zip(keys, cells, strict=False) if key and cell.strip()}:
                values = {key: _value(key, cell) for key, cell in filled.items() if key in columns.known}
                yield Row(line, filled | values)
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: not valid CSV ({error}). Check the row's quotes.") from error


def _keys(cells: list[str], known: Collection[str], name: str) -> list[str]:
    """Columns that we do not know keep their spelling."""
    columns = [plain_key(cell) if plain_key(cell) in known else cell.strip() for cell in cells]
    for column, count in Counter(filter(None, columns)).items():
        if count > 1:
            raise InputError(f"{name} has {count} columns named {column!r:.40}. Rename all but one.")
    return columns


def _value(column: str, cell: str) -> Any:
    """A cell that does not fit its option stays text, and the check of the options then names it."""
    if column in _TEXT_COLUMNS:
        return cell
    word, types = cell.strip(), _OPTION_TYPES.get(column, set())
    if word.lower() in ("true", "false") and column != "stop":
        return word.lower() == "true"
    if int in types and re.fullmatch(r"-?\d{1,30}(\.0)?", word):  # not 1.000, which may mean a thousand
        return int(word.removesuffix(".0"))
    if bool in types and word in ("0", "1"):
        return word == "1"
    with suppress(ValueError):
        if float in types:
            return float(word.replace(",", "."))
        if word.startswith(("[", "{")):
            return parse_json(word)
    return cell if column == "stop" else word
