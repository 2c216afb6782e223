"""Measure a JSON schema, so that one that would take too much stack, memory or time is refused unread.

llguidance follows references by recursion, and copies whatever it merges. Its own limits cover neither.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from axllm.base.errors import InputError
from axllm.base.messages import Tool
from axllm.grammar.schema import References, Schema, refusal

MAX_PARTS = 20_000  # of all a request's schemas together
MAX_PROPERTIES = 1_000  # of one object
MAX_REFERENCE_DEPTH = 250
MAX_FIXED_TEXT = 2_000  # characters in a key, a constant, or the shortest match of a pattern
MALFORMED = (TypeError, AttributeError, RecursionError)  # what walking a schema of the wrong shape raises

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_LISTED = ("items", "prefixItems")
_NAMED = ("properties", "patternProperties")
_CHOICES = ("anyOf", "oneOf")
_MERGING = ("allOf", *_CHOICES, "$ref", "enum", "const")
_CHARACTERS_PER_PART = 64
_KEYWORDS_PER_PART = 16


@contextmanager
def naming_tool(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{error} It belongs to the tool {name!r:.60}.") from error
    except MALFORMED as error:
        raise InputError(f"The schema of the tool {name!r:.60} is malformed, or nested too deeply.") from error


class SchemaBudget:
    """The limits that a request's schemas share. A schema that is not `enforced` only gives arguments their types."""

    def __init__(self, enforced: bool = True) -> None:
        self._enforced, self._parts = enforced, 0
        self.longest_text = 1

    def spend(self, schema: Schema) -> None:
        measure = _Measure(schema, self._enforced)
        self._parts = _within_limit(self._parts + measure.total())
        self.longest_text = max(self.longest_text, measure.longest_text)


def check_offered(tools: Sequence[Tool]) -> None:
    """Even where no schema is enforced, reading a call walks its tool's."""
    budget = SchemaBudget(enforced=False)
    for tool in tools:
        with naming_tool(tool.name):
            budget.spend(tool.parameters)


def _within_limit(parts: int) -> int:
    if parts > MAX_PARTS:
        raise refusal(
            f"it has more than {MAX_PARTS:,} parts. Use fewer properties, choices and patterns, "
            "and fewer keywords beside 'allOf', 'anyOf', 'oneOf' or '$ref'"
        )
    return parts


class _Measure:
    """One schema. A keyword with a value of the wrong type is skipped, and left for the compiler to refuse."""

    def __init__(self, root: Schema, enforced: bool) -> None:
        self._root, self._enforced, self._references = root, enforced, References(root)
        self._targets: dict[int, Schema] = {}  # by the id of the schema that holds the reference
        self._sizes: dict[tuple[int, bool], int] = {}
        self.longest_text = 0

    def total(self) -> int:
        definitions, total = self._definitions(), 0
        for definition in definitions:
            total = _within_limit(total + self._size(definition, merged=False))
        return total

    def _definitions(self) -> list[Schema]:
        """The root, and all that references lead to.

        A compiler enters each once, in an order of its own. So at worst their depths add up.
        """
        definitions, seen, depth = [self._root], {id(self._root)}, 0
        for definition in definitions:
            references = list(_references(definition, 1))
            depth += max((level for _, level in references), default=0)
            if depth > MAX_REFERENCE_DEPTH:
                raise refusal(f"its '$ref's lead more than {MAX_REFERENCE_DEPTH} levels deep")
            for holder, _ in references:
                target = self._references.follow(holder)
                if target is None and self._enforced:
                    raise refusal(f"the '$ref' {holder['$ref']!r:.80} cannot be followed. Write it like '#/$defs/name'")
                if isinstance(target, dict):
                    self._targets[id(holder)] = target
                    if id(target) not in seen:
                        seen.add(id(target))
                        definitions.append(target)
        return definitions

    def _size(self, schema: Any, merged: bool) -> int:
        """A reference is one part, unless it is `merged` with something. Then its target is copied."""
        if not isinstance(schema, dict):
            return 1
        if (key := (id(schema), merged)) not in self._sizes:
            self._sizes[key] = 1  # for a reference back to it
            sides = sum(map(schema.__contains__, _MERGING)) + _has_own_rules(schema)
            merged = merged or sides > 1 or len(_list(schema, "allOf")) > 1 or "patternProperties" in schema
            size = 1
            for side in self._sides(schema, merged):
                size = _within_limit(size * side)
            members = sum([self._size(member, merged) for member in _list(schema, "allOf")])  # each is walked
            self._sizes[key] = _within_limit(max(size, members))
        return self._sizes[key]

    def _sides(self, schema: Schema, merged: bool) -> Iterator[int]:
        """The sizes of all that a value must fit at once. Merging pairs each part of one with each of another."""
        yield self._own_size(schema, merged)
        for member in _list(schema, "allOf"):
            yield self._size(member, merged)
        for keyword in _CHOICES:
            yield sum([self._size(choice, merged) for choice in _list(schema, keyword)]) or 1
        if "oneOf" in schema:
            yield 1 + len(_list(schema, "oneOf")) // 100  # each pair is checked for overlap
        for keyword in ("enum", "const"):
            yield self._literal_size(schema.get(keyword))
        if merged and id(schema) in self._targets:
            yield self._size(self._targets[id(schema)], merged)

    def _own_size(self, schema: Schema, merged: bool) -> int:
        keys = {*_dict(schema, "properties"), *(key for key in _list(schema, "required") if isinstance(key, str))}
        if len(keys) > MAX_PROPERTIES:
            raise refusal(f"an object has {len(keys):,} 'properties', and the limit is {MAX_PROPERTIES:,}")
        size = 1 + len(schema) // _KEYWORDS_PER_PART + len(keys - _dict(schema, "properties").keys())
        size += sum([self._size(member, merged) for member in _members(schema)])
        if self._enforced:
            size += self._compiling(schema, keys)
        types = _list(schema, "type")
        return size * max(1, types.count("object"), types.count("array"), types.count("string")) + len(types)

    def _compiling(self, schema: Schema, keys: set[str]) -> int:
        """What else the compiler spends time on, in parts."""
        size = sum(map(self._text_size, keys)) + len(keys) ** 2 // 100
        if "minProperties" in schema or "maxProperties" in schema:
            size += len(keys) ** 2  # the object is written out again for each key
        if isinstance(least := schema.get("minLength"), int | float):
            self._note_text(least, "a 'minLength' asks for")
        if isinstance(least := schema.get("minItems"), int | float):
            size += max(int(least), 0)
        if isinstance(pattern := schema.get("pattern"), str):
            size += self._pattern_size(pattern)
        key_patterns = _dict(schema, "patternProperties")  # each is tried against every other, and every key
        return size + sum(map(self._pattern_size, key_patterns)) * (5 * len(key_patterns) + len(keys))

    def _pattern_size(self, pattern: str) -> int:
        """About how long it takes to compile, where a plain character is 1."""
        _within_limit(len(pattern))
        self._note_text(longest_run(pattern), f"the 'pattern' {pattern!r:.60} asks for")
        classes = len(_UNICODE_CLASS.findall(pattern))
        caseless = classes + pattern.count("[") if _IGNORES_CASE.search(pattern) else 0
        return 1 + len(pattern) + classes * _UNICODE_CLASS_COST + caseless * _CASELESS_CLASS_COST

    def _literal_size(self, value: Any) -> int:
        if isinstance(value, dict):
            return 1 + self._literal_size([*value, *value.values()]) + len(value) ** 2 // 100
        if isinstance(value, list):
            return sum(map(self._literal_size, value)) or 1
        return 1 + self._text_size(value) if isinstance(value, str) and self._enforced else 1

    def _text_size(self, text: str) -> int:
        self._note_text(len(text), "a key or a constant has")
        return len(text) // _CHARACTERS_PER_PART

    def _note_text(self, length: float, subject: str) -> None:
        if length > MAX_FIXED_TEXT:
            raise refusal(f"{subject} more than {MAX_FIXED_TEXT:,} characters")
        self.longest_text = max(self.longest_text, math.ceil(length))


def _list(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _dict(schema: Schema, keyword: str) -> Schema:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def _members(schema: Schema) -> list[Any]:
    """The schemas of an object's values and an array's items."""
    return [
        *(schema[keyword] for keyword in _ONE_SCHEMA if isinstance(schema.get(keyword), dict)),
        *(member for keyword in _LISTED for member in _list(schema, keyword)),
        *(member for keyword in _NAMED for member in _dict(schema, keyword).values()),
    ]


def _has_own_rules(schema: Schema) -> bool:
    rules = ("type", "required", "pattern", "format", "multipleOf", *_ONE_SCHEMA, *_LISTED, *_NAMED)
    return any(keyword in rules or keyword.startswith(("min", "max", "exclusive")) for keyword in schema)


def _references(schema: Any, level: int) -> Iterator[tuple[Schema, int]]:
    """The schemas in this one that hold a reference, each with its depth."""
    if isinstance(schema, dict):
        if isinstance(schema.get("$ref"), str):
            yield schema, level
        for inner in _members(schema) + [x for keyword in ("allOf", *_CHOICES) for x in _list(schema, keyword)]:
            yield from _references(inner, level + 1)


# A pattern is measured without compiling it, since Python's own parser does not know Rust's dialect.
# A class that is never closed takes the rest, so that no text is scanned twice.
_PIECE = re.compile(r"\\[pPxuU]\{\w*\}|\\.|\[(?:\\.|[^\]\\])*\]?|\{[\d\s,]+\}|.", re.DOTALL)
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")
_HAS_COMMENTS = re.compile(r"\(\?[a-zA-Z]*x[^#]*#")
_NESTED_CLASS = re.compile(r"\[(\^?\]|(\\.|[^\\])*\[)", re.DOTALL)
_COUNT = re.compile(r"\{\s*(\d+)")
_UNICODE_CLASS = re.compile(r"\\[pP]")
_UNICODE_CLASS_COST, _CASELESS_CLASS_COST = 40, 500  # in plain characters; each walks Unicode's tables


def pattern_pieces(pattern: str) -> list[str]:
    """Escapes, classes, counts, and single characters."""
    return _PIECE.findall(pattern)


def longest_run(pattern: str) -> float:
    """About the most characters that it can demand: its longest branch, with each repeat at its least."""
    if _HAS_COMMENTS.search(pattern) or any(map(_NESTED_CLASS.match, pattern_pieces(pattern))):
        # A comment or a class in a class can hide a bracket from us, so take every repeat to hold all the others.
        return len(pattern) * math.prod(max(float(count), 1) for count in _COUNT.findall(pattern))
    groups: list[list[list[float]]] = [[[]]]  # those that are open, each as branches, each as its pieces' lengths
    for piece in pattern_pieces(pattern):
        branch = groups[-1][-1]
        if piece == "(":
            groups.append([[]])
        elif piece == ")" and len(groups) > 1:
            length = max(map(sum, groups.pop()))
            groups[-1][-1].append(length)
        elif piece == "|":
            groups[-1].append([])
        elif branch and (count := _COUNT.match(piece)):
            branch[-1] = max(branch[-1], 1) * max(float(count[1]), 1)
        elif piece not in "^$*+?:":
            branch.append(1)
    return max(map(sum, groups[0]))
