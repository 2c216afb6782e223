"""Rewrite a tool for a chat template that prints only a few keywords of a schema, as Gemma 4's does.

References are replaced by their targets. What the template would still leave out goes into a description, as JSON.
"""

import json
from collections.abc import Collection
from typing import Any

from axllm.chat.chatml import Listing, to_json
from axllm.grammar.schema import JSON_TYPES, References, Schema

_DEFINITIONS = ("$defs", "definitions")
_UNSAID = ("title", "$schema", *_DEFINITIONS)
_DEEPEST, _MOST_GROWTH = 8, 20  # references within references; times the schema's own length


def plain_tool(tool: Listing, hidden_names: Collection[str]) -> Listing:
    """The template takes a property with one of the `hidden_names` for a keyword, and skips it."""
    function = tool["function"]
    if not (schema := function.get("parameters")):
        return tool
    parameters = _Rewriter(schema, hidden_names).plain({"type": "object"} | schema, ())
    # The parameters' own description is not printed, but the function's is.
    notes = [function.get("description"), parameters.pop("description", "")]
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    if definitions and "$ref" in json.dumps([parameters, notes]):
        notes.append(to_json(definitions))
    return tool | {"function": function | {"description": _joined(notes), "parameters": parameters}}


def _joined(texts: list[Any]) -> str:
    return " ".join(str(text) for text in texts if text)


class _Rewriter:
    def __init__(self, root: Schema, hidden_names: Collection[str]) -> None:
        self._references, self._hidden_names = References(root), hidden_names
        self._room = _MOST_GROWTH * len(json.dumps(root))

    def plain(self, schema: Any, inside: tuple[str, ...]) -> Any:
        """`inside` has the references that were followed on the way here."""
        if schema is False:
            return {"type": "null", "description": "Not allowed."}
        if not isinstance(schema, dict):  # `true`, or words in place of a schema
            return {"type": "any", "description": "" if schema is True else to_json(schema)}
        schema, inside = self._unwrapped(schema, inside)
        rest = {key: value for key, value in schema.items() if key not in _UNSAID}
        shown = {key: rest.pop(key) for key in ("description", "nullable") if key in rest}
        shown["type"] = kind = rest.pop("type", None) or self._implied_type(schema)
        if kind == "string" and "enum" in rest:
            shown["enum"] = rest.pop("enum")
        if kind == "array" and isinstance(rest.get("items"), dict):
            shown["items"] = self.plain(rest.pop("items"), inside)
        if kind == "object":
            members = rest.pop("properties") if isinstance(rest.get("properties"), dict) else {}
            shown["properties"] = {name: self.plain(member, inside) for name, member in members.items()}
            if hidden := {name: member for name, member in members.items() if name in self._hidden_names}:
                rest["properties"] = hidden
            if "required" in rest:
                shown["required"] = rest.pop("required")
            if rest.get("additionalProperties") is False:  # a list of properties reads as complete anyway
                del rest["additionalProperties"]
        if rest:
            shown["description"] = _joined([shown.get("description"), to_json(rest)])
        return shown

    def _unwrapped(self, schema: Schema, inside: tuple[str, ...]) -> tuple[Schema, tuple[str, ...]]:
        """Without a `$ref`, an `allOf` of one part or a choice of null around what it describes."""
        inner: Any = None
        added: Schema = {}
        if isinstance(schema.get("$ref"), str) and schema["$ref"] not in inside and len(inside) < _DEEPEST:
            keyword, inner = "$ref", self._target(schema)
            inside = (*inside, schema["$ref"])
        elif len(parts := _listed(schema, "allOf")) == 1:
            keyword, inner = "allOf", parts[0]
        elif len(choices := _listed(schema, "anyOf")) == 2 and choices[1] == {"type": "null"}:
            keyword, inner, added = "anyOf", choices[0], {"nullable": True}
        elif len(types := _listed(schema, "type")) == 2 and types[1] == "null":
            keyword, inner, added = "type", {"type": types[0]}, {"nullable": True}
        if not isinstance(inner, dict):
            return schema, inside
        outer = {key: value for key, value in schema.items() if key != keyword}
        if any(inner[key] != outer[key] for key in inner.keys() & outer.keys() - {"description", *_UNSAID}):
            return schema, inside
        if description := _joined([outer.get("description"), inner.get("description")]):
            outer["description"] = description
        return self._unwrapped(inner | outer | added, inside)

    def _target(self, holder: Schema) -> Any:
        """None once copies have used up the room, which definitions that each use the next twice soon do."""
        if self._room < 0:
            return None
        target = self._references.follow(holder)
        self._room -= len(json.dumps(target))
        return target

    def _implied_type(self, schema: Schema) -> str:
        """For a schema that names none. Several are joined by "or"."""
        values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        names = [JSON_TYPES[type(value)] for value in values]
        for choice in _listed(schema, "anyOf") or _listed(schema, "oneOf") or [schema]:
            if isinstance(choice, dict) and isinstance(choice.get("$ref"), str):
                choice = self._references.follow(choice)
            if isinstance(choice, dict) and not values:
                names.append(str(choice.get("type", "object" if "properties" in choice else "any")))
        return " or ".join(dict.fromkeys(names)) or "any"


def _listed(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []
