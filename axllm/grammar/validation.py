"""Check a reply or a call's arguments against the whole schema, also the keywords that no grammar can enforce."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from time import thread_time
from typing import Any

import jsonschema
import referencing
import regex

from axllm.base.errors import InputError, InvalidReplyError
from axllm.base.files import parse_json
from axllm.grammar.limits import longest_run, pattern_pieces
from axllm.grammar.rules import FORMATS
from axllm.grammar.schema import Schema, all_parts, normalised, within_bounds

MAX_SECONDS = 1.0  # for one value; it is checked in the scheduler's thread, where every other reply waits
_LARGEST_PATTERN = 500_000  # its length times that of the text it demands, since compiling writes out each repeat
_STANDARD = jsonschema.Draft202012Validator
# The library needs further packages for any other format.
_LIBRARY_FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])

_Errors = Iterator[jsonschema.ValidationError]


@lru_cache(maxsize=128)  # it is slow, and clients send the same tools with every request
def require_checkable(schema_json: str) -> None:
    """Raise InputError if `fits` could not judge by this schema."""
    whole = normalised(json.loads(schema_json))
    if None in whole.get("$defs", {}).values():
        raise _refusal("a '$ref' leads to no part of it, or a '$dynamicRef' to none or several")
    parts = all_parts(whole)
    keywords = {keyword for part in parts for keyword in part}
    if "$recursiveRef" in keywords:
        raise _refusal("the keyword '$recursiveRef' is not supported. Use '$ref'")
    if keywords >= {"patternProperties", "unevaluatedProperties"}:  # the library would match with no time limit
        raise _refusal("it has both 'patternProperties' and 'unevaluatedProperties'")
    if error := next(_STANDARD(_STANDARD.META_SCHEMA).iter_errors(whole), None):
        raise _refusal(f"{error.message:.100}, at {error.json_path:.100}")
    for part in parts:
        for pattern in (part.get("pattern", ""), *part.get("patternProperties", ())):
            _compiled(pattern)


def fits(schema: Schema, value: Any) -> bool:
    """Keywords mean what they do in a grammar. Raises InputError if the check takes too long."""
    return _first_error(schema, value) is None


def check_reply(schema: Schema, text: str) -> None:
    """Raise InvalidReplyError unless the text is JSON that fits the schema."""
    try:
        value = parse_json(text)
    except ValueError as cause:
        raise InvalidReplyError(f"The reply ended before it was JSON ({cause}). Check `stop`.", text) from cause
    if error := _first_error(schema, value):
        raise InvalidReplyError(
            f"The model's reply breaks the schema at {error.json_path:.100}: {error.message:.200}. "
            "This rule can only be checked afterwards. Say it in the prompt, or ask again with a temperature.",
            text,
        )


def _first_error(schema: Schema, value: Any) -> jsonschema.ValidationError | None:
    validator = jsonschema.validators.extend(_STANDARD, _Keywords().all())
    try:
        # With a registry of its own, the library fetches no reference.
        return next(validator(normalised(schema), registry=referencing.Registry()).iter_errors(value), None)
    except BaseException as error:
        # The library's Rust parts turn a RecursionError into a PanicException, a class that cannot be imported.
        if not isinstance(error, TimeoutError | RecursionError) and type(error).__name__ != "PanicException":
            raise
        raise _refusal(f"a value takes more than {MAX_SECONDS:g} s, or its '$ref's never end") from error


def _refusal(reason: str) -> InputError:
    return InputError(f"The schema cannot be checked: {reason}.")


def _compiled(pattern: str) -> regex.Pattern[str]:
    if len(pattern) * longest_run(pattern) > _LARGEST_PATTERN:
        raise _refusal(f"the 'pattern' {pattern!r:.60} is too large")
    # In a schema, `$` does not match before a last newline, and a character's number may stand in braces.
    ours = "".join(r"\Z" if piece == "$" else piece for piece in pattern_pieces(pattern))
    ours = regex.sub(r"\\[ux]\{(\w+)\}|\\.", lambda x: rf"\U{x[1]:0>8}" if x[1] else x[0], ours)
    try:
        return regex.compile(ours, cache_pattern=False)
    except regex.error as error:
        raise _refusal(f"the 'pattern' {pattern!r:.60} is not a valid regular expression") from error


class _Keywords:
    """The library's keywords with a time limit. Those with patterns are ours, since Python's `re` cannot be stopped."""

    def __init__(self) -> None:
        self._deadline = thread_time() + MAX_SECONDS

    def all(self) -> dict[str, Callable[..., _Errors]]:
        keywords = dict(_STANDARD.VALIDATORS) | {
            "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
            "multipleOf": _multiple_of,
            "format": self._format,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
        }
        return {name: partial(self._in_time, keyword) for name, keyword in keywords.items()}

    def _in_time(self, keyword: Callable[..., _Errors], *arguments: Any) -> _Errors:
        self._seconds_left()
        return keyword(*arguments)

    def _seconds_left(self) -> float:
        if (seconds := self._deadline - thread_time()) <= 0:
            raise TimeoutError
        return seconds

    def _matches(self, pattern: str, text: str) -> bool:
        return bool(_compiled(pattern).search(text, timeout=self._seconds_left()))

    def _format(self, validator: Any, name: str, value: Any, schema: Schema) -> _Errors:
        if name in _LIBRARY_FORMATS.checkers:
            if not _LIBRARY_FORMATS.conforms(value, name):
                yield jsonschema.ValidationError(f"not of the format {name}")
        elif name in FORMATS:
            yield from self._pattern(validator, rf"(?i)^({FORMATS[name]})\Z", value, schema)

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: Schema) -> _Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield jsonschema.ValidationError(f"does not match {pattern}")

    def _pattern_properties(self, validator: Any, by_pattern: Schema, value: Any, schema: Schema) -> _Errors:
        for key in value if isinstance(value, dict) else ():
            for pattern, part in by_pattern.items():
                if self._matches(pattern, key):
                    yield from validator.descend(value[key], part)

    def _additional_properties(self, validator: Any, part: Any, value: Any, schema: Schema) -> _Errors:
        declared, by_pattern = schema.get("properties", ()), schema.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            if key not in declared and not any(self._matches(pattern, key) for pattern in by_pattern):
                yield from validator.descend(value[key], part)


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> _Errors:
    """In decimal. The library divides floats, by which 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and not within_bounds(value, {"multipleOf": step}):
        yield jsonschema.ValidationError(f"not a multiple of {step}")
