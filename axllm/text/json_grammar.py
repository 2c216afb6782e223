"""The grammar of a JSON value.

llguidance keeps keys in their declared order, so a model that begins with a later key can never write an earlier,
optional one. Objects with optional keys, and whatever leads to them, are therefore written here.
All else is left to llguidance.
"""

import json
from typing import Any

from axllm.text.grammar_rules import Rules, none_of, quoted
from axllm.text.schema_choices import type_names
from axllm.text.schema_forms import all_parts, parts, standing_alone
from axllm.text.schema_references import Schema

_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items", "prefixItems", "minItems", "maxItems"}
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # without \u, by which a declared key could be spelled another way
_COMMA = '", "'


def json_value(rules: Rules, schema: Schema, root: Schema) -> str:
    """`schema` is `root`, which is normalised, or a part of it."""
    whole = standing_alone(schema, root)
    if rules.reorders_json and any(map(_has_optional_keys, all_parts(whole))):
        return _Writer(rules, root).value(schema)
    return rules.json(whole)


def _has_optional_keys(schema: Schema) -> bool:
    required = schema.get("required", [])
    return isinstance(required, list) and not set(schema.get("properties", ())) <= set(required)


def member_schemas(schema: Schema) -> Schema:
    """Of each key that an object declares or requires."""
    declared, others = schema.get("properties", {}), schema.get("additionalProperties", True)
    return declared | {key: others for key in schema.get("required", []) if key not in declared}


class _Writer:
    """Its terminals end where llguidance's do, since the lexer is greedy and both can be possible at once."""

    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules, self._root = rules, root

    def value(self, schema: Any) -> str:
        def write() -> str:
            return self._rules.either(map(self._choice, self._rules.merger.choices(schema, self._root)))

        return self._rules.once((self, json.dumps(schema)), write)

    def _choice(self, schema: Schema) -> str:
        leads_on = any("$ref" in part or _has_optional_keys(part) for part in parts(schema))
        if not (leads_on and schema.keys() <= _STRUCTURE):
            return self._rules.json(standing_alone(schema, self._root))
        writers = {"object": self._object, "array": self._array}
        return self._rules.either(
            writers[name](schema) if name in writers else self._rules.json({"type": name})
            for name in type_names(schema)
        )

    def _object(self, schema: Schema) -> str:
        declared, others = member_schemas(schema), schema.get("additionalProperties", True)
        members = {key: f'{quoted(quoted(key))} ": " {self.value(x)}' for key, x in declared.items() if x is not False}
        other = ""
        if others is not False:
            key = self._rules.add(none_of(_KEY, map(quoted, declared)), "KEY")
            other = f'{key} ": " {self.value(others)}'
        # With only required keys nothing can be lost, and a fixed order spares the model a pass for each.
        required, any_order = schema.get("required", []), _has_optional_keys(schema)
        return f'"{{" {self._rules.members(members, required, other, _COMMA, any_order)} "}}"'

    def _array(self, schema: Schema) -> str:
        return f'"[" {self._rules.items(schema, self.value, _COMMA)} "]"'
