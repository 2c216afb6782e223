"""JSON with bounded nesting, and with any text that can come in."""

import json
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from axllm.errors import AxllmError, InputError
from axllm.files.text import MAX_TEXT_BYTES, read_text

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
