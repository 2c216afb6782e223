"""Bring a JSON schema into the one form that grammars are written from, and arguments are read by."""

from collections.abc import Callable
from itertools import chain, islice
from typing import Any

from axllm.grammar.limits import References, Schema, refusal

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
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
}
COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
DEFINED = "#/$defs/"
_UNSUPPORTED = {
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
# Any other key, such as `description` or a client's own, has no say in what is valid.
_KEYWORDS = {"type", "enum", "const", *COMBINING, *chain(*KEYWORDS_OF_TYPE.values()), *_UNSUPPORTED}
_ONLY_BESIDE = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
_WITHOUT_EFFECT: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),  # zod writes this for every record
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "format": ("password", "path", "binary"),  # pydantic's, for types that take any text
}
_MOST_COMPARED = 64  # keys that may be a tag, and values of an enum; many choices can refer to one large definition
_NESTING = (
    *("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"),
    *("not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)
_NAMING = ("properties", "patternProperties", "dependencies", "dependentSchemas")


def _map_parts(schema: Schema, change: Callable[[Any], Any]) -> Schema:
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
    _map_parts(schema, lambda part: found.extend(parts(part)))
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
        kept = _simplified(_without_one_of(schema, references))
        if "$ref" in kept:
            target = references.follow(schema)
            if id(target) not in names:
                names[id(target)] = str(len(targets))
                targets.append(target)
            kept["$ref"] = DEFINED + names[id(target)]
        return _map_parts(kept, rewrite)

    top = rewrite(root)
    # The list grows as the targets' own references are found.
    definitions = {names[id(target)]: rewrite(target) for target in targets}
    return top | {"$defs": definitions} if definitions else top


def enforceable(root: Schema) -> Schema:
    """The normalised schema, unless it has a keyword that no grammar can keep to."""
    schema = normalised(root)
    for part in all_parts(schema):
        if unsupported := sorted(part.keys() & _UNSUPPORTED):
            raise refusal(f"the keyword '{unsupported[0]}' is not supported")
    return schema


def all_parts(whole: Schema) -> list[Schema]:
    """The parts of a normalised schema and of its definitions."""
    return [part for top in (whole, *whole.get("$defs", {}).values()) for part in parts(top)]


def _simplified(schema: Schema) -> Schema:
    """The keywords that have an effect, with those of older drafts in today's spelling."""
    if schema.get("not") in (True, {}):  # zod's way to say that a value may be left out
        return {"allOf": [False]}
    kept = {key: x for key, x in schema.items() if key in _KEYWORDS and x not in _WITHOUT_EFFECT.get(key, ())}
    kept |= {key: schema[key] for key, leader in _ONLY_BESIDE.items() if key in schema and leader in kept}
    if isinstance(kept.get("items"), list) and "prefixItems" not in kept:
        kept |= {"prefixItems": kept["items"], "items": schema.get("additionalItems", True)}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(kept.get(exclusive), bool) and kept.pop(exclusive) and bound in kept:
            kept[exclusive] = kept.pop(bound)
    return kept


def _without_one_of(schema: Schema, references: References) -> Schema:
    """Choices that exclude each other are an `anyOf`. Objects do so by a tag, once the tag has to be written."""
    options = schema.get("oneOf")
    if not isinstance(options, list) or "anyOf" in schema or not all(isinstance(x, dict) for x in options):
        return schema
    rest = {key: value for key, value in schema.items() if key != "oneOf"}
    targets = [_target(option, references) for option in options]
    if _exclusive(targets):
        return rest | {"anyOf": options}
    objects = [x for x in targets if x.get("type", schema.get("type")) == "object"]
    others = [x for x in targets if x.get("type", schema.get("type")) != "object"]
    if not objects or not _exclusive([*others, {"type": "object"}]):
        return schema
    if not all(isinstance(x.get("properties"), dict) for x in objects):
        return schema
    hint = schema.get("discriminator")
    named = [hint["propertyName"]] if isinstance(hint, dict) and "propertyName" in hint else []
    for tag in islice(chain(named, objects[0]["properties"]), _MOST_COMPARED):
        tags = [_target(x["properties"].get(tag), references) for x in objects]
        if _exclusive(tags):
            tagged = [
                option if tag in target.get("required", []) else {"allOf": [option, {"required": [tag]}]}
                for option, target in zip(options, targets, strict=True)
            ]
            return rest | {"anyOf": tagged}
    return schema


def _target(schema: Any, references: References) -> Schema:
    if isinstance(schema, dict) and "$ref" in schema:
        schema = references.follow(schema)
    return schema if isinstance(schema, dict) else {}


def _exclusive(schemas: list[Schema]) -> bool:
    """Whether their types or constants show that no value fits two of them."""
    taken: dict[str, set[Any] | None] = {}  # by type; None is every value
    for schema in schemas:
        values: Any = [schema["const"]] if "const" in schema else schema.get("enum")
        few = isinstance(values, list) and len(values) <= _MOST_COMPARED
        if few and not any(isinstance(value, dict | list) for value in values):
            for kind, value in {(_kind(JSON_TYPES[type(value)]), value) for value in values}:
                seen = taken.setdefault(kind, set())
                if seen is None or value in seen:
                    return False
                seen.add(value)
        elif isinstance(name := schema.get("type"), str) and _kind(name) not in taken:
            taken[_kind(name)] = None
        else:
            return False
    return True


def _kind(type_name: str) -> str:
    return "number" if type_name == "integer" else type_name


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
