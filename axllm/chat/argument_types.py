"""Give a call's arguments the types that the tool's schema asks for."""

import ast
import json
from contextlib import suppress
from typing import Any

from axllm.base.errors import InputError
from axllm.base.files import parse_json
from axllm.grammar.limits import MALFORMED
from axllm.grammar.schema import Merger, Schema, has_type, normalised, single_types, within_bounds

_BLANKS = " \t\r\n"  # as in JSON
_ANY_VALUE = list(single_types({}))


class Bare(str):
    """A value written without quotes, so that only the schema tells whether it is a string."""


class ArgumentTypes:
    """Of one tool. Its schema may be malformed, or one that could not be enforced."""

    def __init__(self, schema: Schema, *, enforced: bool) -> None:
        """Arguments that a grammar has `enforced` are valid as they are written, so only bare text is given a type."""
        self._root: Schema = {}
        with suppress(*MALFORMED):
            self._root = normalised(schema)
        self._enforced, self._merger = enforced, Merger(exact=False)
        self._known: dict[int, list[Schema]] = {}  # by the id() of the root, or of a part of a choice in here

    def __deepcopy__(self, memo: object) -> "ArgumentTypes":
        """Beams share it. In a copy, the keys of `_known` would mean other objects."""
        return self

    def convert(self, arguments: dict[str, Any]) -> Any:
        """A value that cannot have its schema's type stays as the model wrote it."""
        return self._typed(arguments, [self._root])

    def _typed(self, value: Any, schemas: list[Any]) -> Any:
        choices = [choice for schema in schemas for choice in self._choices(schema)] or _ANY_VALUE
        if isinstance(value, Bare) or not self._enforced:
            value = _converted(value, choices)
        if isinstance(value, dict):
            objects = [choice for choice in choices if choice["type"] == "object"]
            given = {key: item for key, item in value.items() if not self._is_left_blank(key, item, objects)}
            return {key: self._typed(item, _members(objects, key)) for key, item in given.items()}
        if isinstance(value, list):
            arrays = [choice for choice in choices if choice["type"] == "array"]
            return [self._typed(item, [_item(x, index) for x in arrays]) for index, item in enumerate(value)]
        return value

    def _is_left_blank(self, key: str, value: Any, objects: list[Schema]) -> bool:
        """Models fill in a call like a form, and leave blank an optional argument that cannot be an empty text."""
        if self._enforced or not isinstance(value, str) or value.strip():
            return False
        required = any(key in x["required"] for x in objects if isinstance(x.get("required"), list))
        choices = [choice for schema in _members(objects, key) for choice in self._choices(schema)]
        return bool(choices) and not required and not _fitting(value, choices)

    def _choices(self, schema: Any) -> list[Schema]:
        """Each has one type."""
        if id(schema) not in self._known:
            self._known[id(schema)] = _ANY_VALUE
            with suppress(InputError, *MALFORMED):
                merged = self._merger.choices(schema, self._root)
                self._known[id(schema)] = [single for choice in merged for single in single_types(choice)]
        return self._known[id(schema)]


def _members(objects: list[Schema], key: str) -> list[Any]:
    """The schemas that this key's value may have. An object that takes any value for it says nothing."""
    schemas = []
    for choice in objects:
        declared, by_pattern = choice.get("properties"), choice.get("patternProperties")
        if isinstance(declared, dict) and key in declared:
            schemas.append(declared[key])
        elif isinstance(by_pattern, dict):
            schemas += [*by_pattern.values(), choice.get("additionalProperties", True)]
        elif isinstance(choice.get("additionalProperties"), dict):
            schemas.append(choice["additionalProperties"])
    return schemas


def _item(array: Schema, index: int) -> Any:
    first = array.get("prefixItems")
    return first[index] if isinstance(first, list) and index < len(first) else array.get("items", True)


def _converted(value: Any, choices: list[Schema]) -> Any:
    if isinstance(value, str):
        value = _from_text(value, choices)
    elif type(value) in (int, float, bool) and not _fitting(value, choices) and _fitting(json.dumps(value), choices):
        return json.dumps(value)
    if isinstance(value, float) and {choice["type"] for choice in _fitting(value, choices)} == {"integer"}:
        return int(value)
    return value


def _fitting(value: Any, choices: list[Schema]) -> list[Schema]:
    """The choices that have this value's type, and no other constant."""
    return [x for x in choices if has_type(value, x["type"]) and ("const" not in x or x["const"] == value)]


def _from_text(written: str, choices: list[Schema]) -> Any:
    text = str(written)
    as_text = _fitting(text, choices)
    if as_text and (not isinstance(written, Bare) or any("const" in choice for choice in as_text)):
        return text
    if (value := other_reading(text)) is text:
        return text
    as_value = _fitting(value, choices)
    if as_text:  # text that is valid must not become a number that is not
        as_value = [choice for choice in as_value if within_bounds(value, choice)]
    return value if as_value else text


def other_reading(text: str) -> Any:
    """The value that the text spells, if that is not a string. Otherwise the text itself."""
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        value = _literal(text.strip(_BLANKS))
        if not isinstance(value, str | tuple):
            return parse_json(json.dumps(value, allow_nan=False))  # no infinity, and none of Python's other types
    return text


def _literal(text: str) -> Any:
    """JSON, or Python's spelling, which is how templates print a value that they do not pass to `tojson`."""
    try:
        return parse_json(text)
    except ValueError:
        if text not in ("True", "False", "None") and not text.startswith(("[", "{")):
            raise
    return ast.literal_eval(text)
