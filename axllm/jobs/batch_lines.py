"""Which row a line of a batch's output belongs to. Lines that the first release wrote must still be recognised."""

import difflib
from typing import Any

from axllm.decoding.options import OPTION_NAMES
from axllm.files import encode_json
from axllm.jobs.row_files import NOT_UTF8
from axllm.jobs.rows import OPENAI_OPTIONS, PICTURE_KEYS, Row

_REPEATED = ("prompt", "messages", "system")
_FIRST_RELEASE_OPTIONS = OPTION_NAMES - {"thinking_budget", "parallel_tool_calls"}


def origin_of(place: int, row: Row, with_pictures: bool) -> dict[str, Any]:
    """What an output line repeats of its row. Without an id of its own, a row has its place from 0."""
    origin = {"id": row.fields.get("id", place)}
    keys = _REPEATED + PICTURE_KEYS if with_pictures else _REPEATED
    origin |= {key: row.fields[key] for key in keys if row.fields.get(key) is not None}
    return origin | ({"options": options} if (options := row.options) else {})


def is_from(line: bytes, place: int, row: Row) -> bool:
    """Whether an output line, which may be cut short, is this row's."""
    return (
        _repeats(line, origin_of(place, row, with_pictures=True))
        or _repeats(line, origin_of(place, row, with_pictures=False))
        or _repeats(line, _first_release_origin(place, row))
    )


def was_misread(line: bytes, place: int, row: Row, encoding: str | None) -> bool:
    """Whether the first release, which read each row as UTF-8, wrote this line for a row in another encoding."""
    refusal = {"id": place, "error": f"Line {row.line}: {NOT_UTF8}", "line": row.line}
    if _begins_with(line, encode_json(refusal)):
        return True
    if not encoding:
        return False
    # A row that passed for UTF-8 by chance was copied to the output byte for byte.
    return _repeats(line, _first_release_origin(place, row), encoding)


def _first_release_origin(place: int, row: Row) -> dict[str, Any]:
    """The first release knew fewer options, and listed the keys that only look like one as options too."""
    nested = row.fields.get("options")
    options = {
        key: value
        for key, value in row.fields.items()
        if key in OPENAI_OPTIONS or difflib.get_close_matches(key, _FIRST_RELEASE_OPTIONS, 1, 0.8)
    }
    options |= nested if isinstance(nested, dict) else {}
    fields = {key: row.fields[key] for key in ("id", *_REPEATED) if key in row.fields}
    return origin_of(place, Row(row.line, fields | {"options": options}), with_pictures=False)


def _repeats(line: bytes, origin: dict[str, Any], encoding: str | None = None) -> bool:
    start = encode_json(origin).removesuffix(b"}")
    if encoding:
        start = start.decode().encode(encoding, errors="replace")
    return _begins_with(line, start + b', "predict": ') or _begins_with(line, start + b', "error": ')


def _begins_with(line: bytes, start: bytes) -> bool:
    """A line that a power cut ended may be shorter than `start`, and be followed by zeros."""
    is_cut = not line.endswith(b"\n")
    return line.startswith(start) or (is_cut and start.startswith(line.rstrip(b"\0")))
