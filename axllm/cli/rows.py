"""The input of `batch`, `bench` and `embed`: a file of rows in JSON or CSV, and the request that a row stands for."""

import csv
import json
import math
import re
import shutil
import sys
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, get_args

from axllm.api.engine import Engine
from axllm.base.errors import InputError
from axllm.base.files import MAX_TEXT_BYTES, check_encoding, naming_full_disk, open_text, parse_json
from axllm.base.messages import parse_messages
from axllm.base.options import OPTION_NAMES, Options, with_defaults
from axllm.base.pictures import Picture
from axllm.cli.flags import Prompting
from axllm.scheduler.task import Request

PICTURE_KEYS = ("image", "images")
# The last two are OpenAI's. They would change the answer, so a row that has them is refused.
# A column named timeout is a data set's own. The option goes under 'options'.
OPTION_KEYS = (OPTION_NAMES - {"timeout"}) | {"response_format", "max_completion_tokens"}
_OPTION_TYPES = {name: {hint, *get_args(hint)} for name, hint in Options.__annotations__.items()}


class Columns(NamedTuple):
    """The keys that a command reads from a table, where they may be written in any letter case."""

    main: tuple[str, ...]  # the header is the line that names one of these
    known: Collection[str]


REQUEST_COLUMNS = Columns(
    ("prompt", "messages"), {"id", "prompt", "messages", "system", "options", *PICTURE_KEYS, *OPTION_KEYS}
)


class RowKeys(NamedTuple):
    """A row's keys, sorted by what they are for."""

    fields: dict[str, Any]  # its id, prompt, messages, system prompt and pictures
    options: dict[str, Any]
    own: dict[str, Any]  # the user's keys, which mean nothing to us


@dataclass
class Row:
    line: int
    fields: dict[str, Any]
    problem: str | None = None
    folder: Path | None = None  # where its relative paths start

    def sorted_keys(self) -> RowKeys:
        """Options stand at the top level or under 'options', which wins. A bad row raises InputError."""
        if self.problem:
            raise InputError(self.problem)
        own = {key: value for key, value in self.fields.items() if meant_key(key) not in REQUEST_COLUMNS.known}
        fields = _respelled({key: value for key, value in self.fields.items() if key not in own})
        nested = fields.pop("options", None) or {}
        if not isinstance(nested, dict):
            raise InputError("A row's 'options' must be an object.")
        options = {key: fields.pop(key) for key in list(fields) if key in OPTION_KEYS}
        return RowKeys(fields, options | _respelled(nested), own)

    def prepare(self, engine: Engine, prompting: Prompting) -> Request:
        """The row's own keys win over the flags. A bad row raises InputError."""
        fields, options, _ = self.sorted_keys()
        if ("messages" in fields) == ("prompt" in fields):
            raise InputError("A row needs either 'messages' or 'prompt'.")
        own = Prompting(
            with_defaults(options, prompting.options),
            fields.get("system", prompting.system),
            [*prompting.pictures, *self._pictures(fields, engine)],
            prompting.raw and "prompt" in fields,
        )
        if "prompt" in fields:
            return own.prepare(engine, fields["prompt"])
        return own.prepare_chat(engine, fields["messages"], self.folder)

    def _pictures(self, fields: dict[str, Any], engine: Engine) -> list[Picture]:
        """Those under 'image' and 'images', each of which may hold one or a list."""
        sources: list[Any] = []
        for key in filter(fields.get, PICTURE_KEYS):
            if "image" not in engine.input_modalities:
                raise InputError(
                    f"The row has {key!r}, but {engine.model.name} takes no images. "
                    "Use a vision-language model, or rename the key if it holds something else."
                )
            sources += fields[key] if isinstance(fields[key], list) else [fields[key]]
        return parse_messages([{"role": "user", "content": "", "images": sources}], folder=self.folder)[0].pictures


def is_absent(value: Any) -> bool:
    """Data frames write null or NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def plain_key(key: str) -> str:
    """`Max tokens` is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _stem(key: str) -> str:
    """Without letter case, spacing or a plural's ending."""
    return re.sub("ies$", "y", plain_key(key).replace("_", "")).removesuffix("s")


_OPTIONS_BY_STEM = {_stem(name): name for name in OPTION_KEYS}


@lru_cache(maxsize=256)
def meant_key(key: str) -> str:
    """`maxToken` is `max_tokens`. Other keys than options keep their number: 'message' is not 'messages'."""
    plain = plain_key(key)
    return plain if plain in REQUEST_COLUMNS.known else _OPTIONS_BY_STEM.get(_stem(key), key)


def _respelled(given: dict[str, Any]) -> dict[str, Any]:
    """With our names for the keys, and each option in its own type."""
    found: dict[str, Any] = {}
    for key, value in given.items():
        name = meant_key(key)
        if name in OPTION_KEYS and name != "stop" and isinstance(value, str):  # any text can be a stop
            if _OPTION_TYPES.get(name, set()) & {int, float}:  # full-width digits, and spaces between thousands
                value = re.sub(r"(?<=\d) (?=\d{3}\b)", "", unicodedata.normalize("NFKC", value))
            value = value_of_text(name, value) if value.strip() else None
        if not is_absent(value) and found.setdefault(name, value) != value:
            raise InputError(f"The row gives {name!r} twice, the second time as {key!r:.40}. Keep one.")
    return found


def value_of_text(key: str, text: str) -> Any:
    """The number, switch or list that a cell or a string spells. Other text stays, for its check to refuse."""
    word, types = text.strip(), _OPTION_TYPES.get(key, set())
    if word.lower() in ("true", "false") and key != "stop":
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
    return text if key == "stop" else word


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
