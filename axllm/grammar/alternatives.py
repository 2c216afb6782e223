"""Turn a normalised schema into a choice of plain schemas, which hold no `$ref`, `allOf` or `anyOf` on top."""

import json
import operator
from collections.abc import Iterator
from fractions import Fraction
from itertools import product
from typing import Any

from axllm.grammar.limits import Schema, refusal
from axllm.grammar.schema import DEFINED, JSON_TYPES, KEYWORDS_OF_TYPE

ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_MERGED, _CHARACTERS_PER_STEP = 5_000_000, 100  # characters of JSON; a step costs as much as 100 more
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_CHECKS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda number, step: step > 0 and Fraction(str(number)) % Fraction(str(step)) == 0,
    "minLength": lambda text, least: len(text) >= least,
    "maxLength": lambda text, most: len(text) <= most,
}
# The first of each pair applies to what the other leaves over, so it cannot move into a schema that holds that one.
_LEFTOVERS = {"additionalProperties": "patternProperties", "items": "prefixItems"}


class Merger:
    """Resolves the combining keywords of one request's schemas. Merging can multiply, so its work has a limit."""

    def __init__(self, exact: bool = True) -> None:
        """Unless it is `exact`, what cannot be merged is left out, and the choices may then allow too much."""
        self._exact, self._characters = exact, 0
        self._keywords = ("$ref", "allOf", "anyOf") if exact else ("$ref", "allOf", "anyOf", "oneOf")

    def choices(self, schema: Any, root: Schema) -> list[Schema]:
        """Schemas that together allow just what this one does. A combining keyword stays if it cannot be merged."""
        return list(self._choices(schema, root, set()))

    def _choices(self, schema: Any, root: Schema, seen: set[str]) -> Iterator[Schema]:
        if (key := self._counted(schema)) in seen or schema is False:
            return
        seen.add(key)
        schema = {} if schema is True else {key: value for key, value in schema.items() if key != "$defs"}
        keyword = next((keyword for keyword in self._keywords if keyword in schema), None)
        rest = {key: value for key, value in schema.items() if key != keyword}
        merged: list[Any] = [None]
        if keyword == "$ref":
            merged = self._pairs([rest], [root["$defs"][schema["$ref"].removeprefix(DEFINED)]])
        elif keyword == "allOf":
            merged = [rest]
            for member in schema["allOf"]:
                merged = self._pairs(merged, list(self._choices(member, root, set(seen))))
        elif keyword:
            merged = self._pairs([rest], schema[keyword])
        if None in merged:
            yield schema
        else:
            for option in merged:
                yield from self._choices(option, root, seen)

    def _pairs(self, lefts: list[Any], rights: list[Any]) -> list[Any]:
        merged = []
        for left, right in product([x for x in lefts if x is not False], rights):
            self._counted([left, right])
            merged.append(self._both(left, right))
        return merged

    def _both(self, left: Schema | None, right: Any) -> Any:
        """One schema for what fits both: False if nothing does, and None if their keywords are in each other's way."""
        if left is None or not isinstance(right, dict):
            return left if right is True or left is None else right
        if self._exact and (_is_in_the_way(left, right) or _is_in_the_way(right, left)):
            return None
        merged = left | right
        for keyword in left.keys() & right.keys() - {"properties"}:
            if (value := _stricter(keyword, left[keyword], right[keyword])) is not _CONFLICT:
                merged[keyword] = value
            elif self._exact:
                return None
        if "properties" in merged:
            merged["properties"] = self._properties(left, right)
        return False if [] in (merged.get("type"), merged.get("enum")) else merged

    def _properties(self, *sides: Schema) -> Schema:
        """To a side that does not declare a key, it is an additional one."""
        merged = {}
        for key in {key: None for side in sides for key in side.get("properties", ())}:
            merged[key] = _all_of(*(member_schema(side, key) for side in sides))
            self._counted(merged[key], step=0)
        return merged

    def _counted(self, schema: Any, step: int = _CHARACTERS_PER_STEP) -> str:
        text = json.dumps(schema)
        self._characters += len(text) + step
        if self._characters > _MOST_MERGED:
            raise refusal("its 'allOf', 'anyOf' and '$ref' make too many combinations")
        return text


_CONFLICT = object()


def _stricter(keyword: str, left: Any, right: Any) -> Any:
    """The value of a keyword that both sides set."""
    if keyword in ("items", "additionalProperties"):
        return _all_of(left, right)
    if json.dumps(left) == json.dumps(right):
        return left
    if keyword in (*_LOWER_BOUNDS, *_UPPER_BOUNDS):
        return max(left, right) if keyword in _LOWER_BOUNDS else min(left, right)
    if keyword == "required":
        return list(dict.fromkeys(left + right))
    if keyword == "enum":
        allowed = set(map(json.dumps, right))
        return [value for value in left if json.dumps(value) in allowed]
    if keyword == "type":
        lefts, rights = _with_integer(left), _with_integer(right)
        shared = [name for name in lefts if name in rights]
        return [name for name in shared if name != "integer" or "number" not in shared]
    return _CONFLICT


def _is_in_the_way(one: Schema, other: Schema) -> bool:
    if "patternProperties" in one and "additionalProperties" in one and "properties" in other:
        return True
    return any(keyword in one and claiming in other for keyword, claiming in _LEFTOVERS.items())


def _all_of(left: Any, right: Any) -> Any:
    if left is False or right is False:
        return False
    return right if left is True else left if right is True else {"allOf": [left, right]}


def _with_integer(types: Any) -> list[str]:
    names = [types] if isinstance(types, str) else types
    return list(dict.fromkeys([*names, "integer"] if "number" in names else names))


def member_schema(schema: Schema, key: str) -> Any:
    """What an object's schema demands of this key's value, apart from its `patternProperties`."""
    if key in schema.get("properties", ()):
        return schema["properties"][key]
    return True if "patternProperties" in schema else schema.get("additionalProperties", True)


def type_names(schema: Schema) -> list[str]:
    types = schema.get("type", ALL_TYPES)
    return [types] if isinstance(types, str) else list(types)


def single_types(choice: Schema) -> Iterator[Schema]:
    """A plain schema as choices that each have one type, only that type's keywords, and a `const` for any `enum`."""

    def of_type(name: str) -> Schema:
        return {"type": name} | {key: choice[key] for key in KEYWORDS_OF_TYPE.get(name, ()) if key in choice}

    if "const" not in choice and "enum" not in choice:
        means_an_object = "properties" in choice and "type" not in choice
        yield from map(of_type, ["object"] if means_an_object else type_names(choice))
        return
    values = choice["enum"] if "enum" in choice else [choice["const"]]
    if "const" in choice:
        values = _stricter("enum", values, [choice["const"]])
    for value in values:
        single = of_type(JSON_TYPES[type(value)])
        if any(has_type(value, name) for name in type_names(choice)) and within_bounds(value, single):
            yield {key: x for key, x in single.items() if key not in _CHECKS} | {"const": value}


def has_type(value: Any, name: str) -> bool:
    if type(value) in (int, float):
        return name == "number" or (name == "integer" and value % 1 == 0)
    return JSON_TYPES.get(type(value)) == name


def within_bounds(value: Any, single: Schema) -> bool:
    """Whether a value of this choice's type has the size or length that it asks for."""
    bounds = {key: bound for key, bound in single.items() if key in _CHECKS and type(bound) in (int, float)}
    return all(_CHECKS[key](value, bound) for key, bound in bounds.items())
