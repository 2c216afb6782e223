"""What a line of a batch's output repeats of its row. That is how resuming tells whose line it is."""

import difflib
from collections.abc import Iterator
from typing import Any

from axllm.decoding.options import OPTION_NAMES
from axllm.errors import InputError
from axllm.files import encode_json, json_line
from axllm.jobs.rows import OPTION_KEYS, PICTURE_KEYS, Row

_REPEATED = ("prompt", "messages", "system")
_RELEASED_OPTIONS = OPTION_KEYS - {"cache_salt", "continue_final_message"}
_ANSWER_KEYS = frozenset(
    {"predict", "finish_reason", "reasoning", "tool_calls", "cumulative_logprob", "usage", "choices", "error", "line"}
)


def origin_of(place: int, row: Row) -> dict[str, Any]:
    """The start of a row's line. Without an id of its own, a row has its place from 0."""
    try:
        fields, options, own = row.request()
    except InputError:
        return {"id": row.fields.get("id", place)}
    origin = _origin(place, fields, options, _REPEATED + PICTURE_KEYS)
    for key, value in own.items():
        name = key
        while name in _ANSWER_KEYS or (name != key and name in own):  # a user's 'error' must not pass for ours
            name = f"input_{name}"
        origin[name] = value
    return origin


def is_from(line: bytes, place: int, row: Row) -> bool:
    """Whether an output line, which may be cut short, is this row's."""
    return _begins_with(line, json_line(origin_of(place, row))) or any(
        _begins_with(line, encode_json(origin)) for origin in _released_origins(place, row.fields)
    )


def _origin(place: int, fields: dict[str, Any], options: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    origin = {"id": fields.get("id", place)} | {key: fields[key] for key in keys if fields.get(key) is not None}
    options = {key: value for key, value in options.items() if value is not None}
    return origin | ({"options": options} if options else {})


def _released_origins(place: int, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """As stored outputs have them: without the user's own keys, and with each key taken as it was spelled."""
    nested = fields["options"] if isinstance(fields.get("options"), dict) else {}
    options = {key: value for key, value in fields.items() if key in _RELEASED_OPTIONS}
    yield _origin(place, fields, options | nested, _REPEATED + PICTURE_KEYS)
    yield _origin(place, fields, options | nested, _REPEATED)  # on a text model
    # The first release knew fewer options, and listed the keys that only look like one as options too.
    known = _RELEASED_OPTIONS - {"thinking_budget", "parallel_tool_calls"}
    options = {
        key: value
        for key, value in fields.items()
        if key in known or difflib.get_close_matches(key, known & OPTION_NAMES, 1, 0.8)
    }
    yield _origin(place, fields, options | nested, _REPEATED)


def _begins_with(line: bytes, origin: bytes) -> bool:
    """A line that a power cut ended may be shorter than its origin, and be followed by zeros."""
    starts = [origin.rstrip().removesuffix(b"}") + answer for answer in (b', "predict": ', b', "error": ')]
    is_cut = not line.endswith(b"\n")
    return any(line.startswith(start) or (is_cut and start.startswith(line.rstrip(b"\0"))) for start in starts)
