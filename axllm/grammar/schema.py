"""Read a JSON schema: follow its references, normalise it, and merge it into a choice of plain schemas.

Grammars are written from these forms, and a call's arguments are read by them.
"""

import json
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, product
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from axllm.base.errors import InputError

Schema = dict[str, Any]

JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
KEYWORDS_OF_TYPE = {
    "integer": _OF_NUMBERS,
    "number": _OF_NUMBERS,
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
}
COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_REFERRING = {"$ref", "$dynamicRef"}
DEFINED = "#/$defs/"
_ONLY_CHECKED = {
    *("not", "if", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
# Any other key, such as `description` or a client's own, has no say in what is valid.
_KEYWORDS = {"type", "enum", "const", *COMBINING, *chain(*KEYWORDS_OF_TYPE.values()), *_ONLY_CHECKED}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ONLY_BESIDE = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
_NESTING = (
    *("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"),
    *("not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)
_NAMING = ("properties", "patternProperties", "dependencies", "dependentSchemas")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # their keys are names, not keywords
_DATA = ("const", "enum", "default", "examples")
_INDEX = re.compile("[0-9]{1,9}")
_MOST_ADDRESSES, _LONGEST_ADDRESS = 1_000, 300  # joining addresses is slow


def refusal(reason: str) -> InputError:
    return InputError(f"The schema cannot be enforced: {reason}.")


class _Document(NamedTuple):
    """The root, or a part that has an `$id` of its own. To the references inside it, `#` is its `top`."""

    address: str | None
    top: Schema
    anchors: dict[str, Schema]


class References:
    """Finds what each `$ref` of one schema points to."""

    def __init__(self, root: Schema) -> None:
        draft = str(root.get("$schema"))
        self._id_keyword = "id" if "draft-04" in draft else "$id"
        self._ref_hides_id = "draft-0" in draft  # up to draft 7
        self._root = _Document("", root, {})
        self._by_address = {"": self._root}
        self._around: dict[int, _Document] = {}  # by the id() of each schema that holds a reference
        self._dynamic_anchors: list[Any] = []
        self._index(root, self._root)

    def follow(self, holder: Schema, keyword: str = "$ref") -> Any:
        """The target of this part's reference, or None if the schema does not have exactly one."""
        address, _, fragment = holder[keyword].partition("#")
        if keyword == "$dynamicRef" and self._dynamic_anchors.count(fragment) > 1:
            return None
        document = self._around.get(id(holder), self._root)
        if address:
            if (absolute := _join(document.address, address)) not in self._by_address:
                return None
            document = self._by_address[absolute]
        if fragment and not fragment.startswith("/"):
            return document.anchors.get(fragment)
        return _descend(document.top, fragment)

    def _index(self, value: Any, document: _Document) -> None:
        if isinstance(value, list):
            for item in value:
                self._index(item, document)
        elif isinstance(value, dict):
            document = self._enter(value, document)
            if "$dynamicAnchor" in value:
                self._dynamic_anchors.append(value["$dynamicAnchor"])
            if value.keys() & _REFERRING:
                self._around[id(value)] = document
            for keyword, inner in value.items():
                if keyword not in _DATA:
                    named = keyword in _BY_NAME and isinstance(inner, dict)
                    self._index(list(inner.values()) if named else inner, document)

    def _enter(self, schema: Schema, document: _Document) -> _Document:
        """Note the schema's names, and return the document that it is in."""
        name = None if self._ref_hides_id and "$ref" in schema else schema.get(self._id_keyword)
        address, _, older_anchor = name.partition("#") if isinstance(name, str) else ("", "", "")
        if address:
            has_room = len(self._by_address) <= _MOST_ADDRESSES
            document = _Document(_join(document.address, address) if has_room else None, schema, {})
            if document.address:
                self._by_address.setdefault(document.address, document)
        for anchor in (older_anchor, schema.get("$anchor"), schema.get("$dynamicAnchor")):
            if anchor and isinstance(anchor, str):
                document.anchors.setdefault(anchor, schema)
        return document


def _join(base: str | None, address: str) -> str | None:
    if base is not None and len(base) + len(address) <= _LONGEST_ADDRESS:
        with suppress(ValueError):
            return urljoin(base, address)
    return None


def _descend(target: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and _INDEX.fullmatch(step) and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def map_parts(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy in which `change` is applied to each schema directly inside this one."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMING and isinstance(value, dict):
            changed[keyword] = {name: change(part) for name, part in value.items()}
        elif keyword in _NESTING:
            changed[keyword] = list(map(change, value)) if isinstance(value, list) else change(value)
    return changed


def parts(schema: Any) -> list[Schema]:
    """This schema and all inside it. References are not followed."""
    if not isinstance(schema, dict):
        return []
    found = [schema]
    map_parts(schema, lambda part: found.extend(parts(part)))
    return found


def normalised(root: Schema) -> Schema:
    """The schema with only the keywords that matter, and with each reference's target in `$defs`.

    Any part of it can then stand alone, and its top can be changed without changing what `#` means.
    """
    references = References(root)
    targets: list[Any] = []
    names: dict[int, str] = {}  # in `$defs`, by the id() of the target

    def rewrite(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        kept = _simplified(schema)
        for keyword in kept.keys() & _REFERRING:
            target = references.follow(schema, keyword)
            if id(target) not in names:
                names[id(target)] = str(len(targets))
                targets.append(target)
            kept[keyword] = DEFINED + names[id(target)]
        return map_parts(kept, rewrite)

    top: Schema = rewrite(root)
    # The list grows as the targets' own references are found.
    definitions = {names[id(target)]: rewrite(target) for target in targets}
    return top | {"$defs": definitions} if definitions else top


def all_parts(whole: Schema) -> list[Schema]:
    """The parts of a normalised schema and of its definitions."""
    return [part for top in (whole, *whole.get("$defs", {}).values()) for part in parts(top)]


def _simplified(schema: Schema) -> Schema:
    """The keywords that have an effect, with those of older drafts in today's spelling."""
    kept = {key: x for key, x in schema.items() if key in _KEYWORDS}
    kept |= {key: schema[key] for key, leader in _ONLY_BESIDE.items() if key in schema and leader in kept}
    kept |= {key: int(x) for key, x in kept.items() if key in _COUNTS and has_type(x, "integer")}  # 2.0 is 2
    if isinstance(kept.get("items"), list) and "prefixItems" not in kept:
        kept |= {"prefixItems": kept["items"], "items": schema.get("additionalItems", True)}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(kept.get(exclusive), bool) and kept.pop(exclusive) and bound in kept:
            kept[exclusive] = kept.pop(bound)
    return kept


def standing_alone(part: Schema, root: Schema) -> Schema:
    """A part of a normalised schema, with the definitions that it needs."""
    needed: Schema = {}
    waiting = [part]
    for schema in waiting:
        for name in (x["$ref"].removeprefix(DEFINED) for x in parts(schema) if "$ref" in x):
            if name not in needed:
                needed[name] = root["$defs"][name]
                waiting.append(needed[name])
    return part | {"$defs": needed} if needed else part


ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_MERGED, _CHARACTERS_PER_STEP = 5_000_000, 100  # characters of JSON; a step costs as much as 100 more
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_CHECKS: dict[str, Callable[[Any, Any], bool]] = {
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
_CONFLICT = object()


class Merger:
    """Resolves `$ref`, `allOf` and `anyOf` in one request's schemas. Merging can multiply, so its work has a limit."""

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
    names = type_names({"type": types})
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
