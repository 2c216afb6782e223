"""Leave out of a schema what no grammar can keep to. The rest is enforced, and the whole is checked afterwards."""

import json
from collections.abc import Callable
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from axllm.base.errors import import_extra
from axllm.grammar.schema import COMBINING, DEFINED, KEYWORDS_OF_TYPE, Schema, all_parts, map_parts, normalised

_ENFORCED = {"type", "enum", "const", *COMBINING, *chain(*KEYWORDS_OF_TYPE.values())}
_FRAGILE = {"patternProperties", "minProperties", "maxProperties", "multipleOf"}  # llguidance takes only some uses
_EXACT = 2**53 - 1  # llguidance holds numbers as doubles, and rounds larger integers
_MOST_COMPARED = 64  # keys that may be a tag, and values of one; many choices can refer to one large definition


def enforceable(root: Schema) -> Schema:
    """The normalised schema, with only the keywords that a grammar can enforce."""
    whole = normalised(root)
    definitions = whole.get("$defs", {})

    def loosen(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") in (True, {}):  # zod's way to say that a value may be left out
            return {"allOf": [False]}
        kept = {key: x for key, x in _narrowed(schema).items() if key in _ENFORCED and _can_enforce(key, x)}
        if "oneOf" in kept:
            choices = {"anyOf": _with_tag(kept.pop("oneOf"), definitions)}
            kept |= {"allOf": [*kept.get("allOf", ()), choices]} if "anyOf" in kept else choices
        return map_parts(kept, loosen)

    return _throughout(whole, loosen)


def for_llguidance(schema: Schema) -> Schema:
    """An enforceable schema without `uniqueItems`, and without the fragile keywords if llguidance refuses them."""
    schema = _without(schema, {"uniqueItems"})
    is_fragile = any(part.keys() & _FRAGILE for part in all_parts(schema))
    return _without(schema, _FRAGILE) if is_fragile and not _compiles(schema) else schema


def _without(whole: Schema, keywords: set[str]) -> Schema:
    def drop(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        dropped = schema.keys() & keywords
        if "patternProperties" in dropped:  # or this would apply to their keys too
            dropped.add("additionalProperties")
        return map_parts({key: x for key, x in schema.items() if key not in dropped}, drop)

    return _throughout(whole, drop)


def _throughout(whole: Schema, change: Callable[[Any], Any]) -> Schema:
    """Change a normalised schema's top, and each of its definitions."""
    top: Schema = change(whole)
    return top | {"$defs": {name: change(x) for name, x in whole["$defs"].items()}} if "$defs" in whole else top


def _can_enforce(keyword: str, value: Any) -> bool:
    if keyword in ("pattern", "format"):
        return _compiles_string(keyword, value)
    return keyword not in ("const", "enum", *KEYWORDS_OF_TYPE["number"]) or _is_exact(value)


@lru_cache(maxsize=256)
def _compiles_string(keyword: str, value: str) -> bool:
    return _compiles({"type": "string", keyword: value})


def _compiles(schema: Schema) -> bool:
    llguidance = import_extra("llguidance", "schema", "Enforcing JSON or a tool call")
    return not llguidance.LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) <= _EXACT


def _narrowed(schema: Schema) -> Schema:
    """With wide bounds, such as int64's, brought within what is exact."""
    upper = {key: min(schema[key], _EXACT) for key in ("maximum", "exclusiveMaximum") if key in schema}
    lower = {key: max(schema[key], -_EXACT) for key in ("minimum", "exclusiveMinimum") if key in schema}
    return schema | upper | lower


def _with_tag(choices: list[Any], definitions: Schema) -> list[Any]:
    """If a key has other constants in each object of a `oneOf`, it must be written, or the value might fit them all."""

    def target(schema: Any) -> Schema:
        if isinstance(schema, dict) and "$ref" in schema:
            schema = definitions[schema["$ref"].removeprefix(DEFINED)]
        return schema if isinstance(schema, dict) else {}

    def constants(schema: Schema) -> list[Any]:
        return [schema["const"]] if "const" in schema else schema.get("enum", [])[:_MOST_COMPARED]

    objects = [target(choice)["properties"] for choice in choices if "properties" in target(choice)]
    for key in islice(objects[0], _MOST_COMPARED) if len(objects) > 1 else ():
        of_each = [constants(target(properties.get(key))) for properties in objects]
        values = list(map(json.dumps, chain(*of_each)))
        if all(of_each) and len(set(values)) == len(values):
            tag = {"required": [key]}
            return [x if key in target(x).get("required", ()) else {"allOf": [x, tag]} for x in choices]
    return choices
