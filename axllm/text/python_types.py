"""From a Python type to its JSON schema, and from a model's JSON to a value of that type."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from axllm.errors import InputError
from axllm.text.schema_forms import JSON_TYPES
from axllm.text.schema_references import Schema


class WrongValue(ValueError):
    """The model gave a value that does not have the type. The message is for the model."""


class JsonType(NamedTuple):
    schema: Schema
    convert: Callable[[Any, str], Any]  # takes a JSON value, and its name for an error


class Member(NamedTuple):
    """A function's parameter, or a class's field."""

    type: JsonType
    required: bool
    default: Any = inspect.Parameter.empty


def json_type(annotation: Any, where: str, within: tuple[type, ...] = ()) -> JsonType:
    """`where` names the annotation's owner in an error. `within` are the classes that it is a field of."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)

    def inner(annotation: Any) -> JsonType:
        return json_type(annotation, where, within)

    if annotation is Any:
        return JsonType({}, lambda value, name: value)
    if origin is Annotated:
        return described(inner(arguments[0]), " ".join(x for x in arguments[1:] if isinstance(x, str)))
    if _qualifier(annotation):
        return inner(arguments[0])
    if hasattr(annotation, "__supertype__"):  # a NewType
        return inner(annotation.__supertype__)
    if origin in (str, int, float, bool, NoneType):
        return _scalar(origin)
    if origin is Literal:
        return _choice(arguments, where)
    if origin in (Union, UnionType):
        return _union([inner(argument) for argument in arguments])
    if origin in (list, Sequence) or (origin is tuple and arguments[1:] == (...,)):
        return _array(inner(arguments[0] if arguments else Any), tuple if origin is tuple else list)
    if origin in (dict, Mapping) and arguments[:1] in ((), (str,)):
        return _mapping(inner(arguments[1] if arguments else Any))
    if isinstance(annotation, type) and not arguments:
        if issubclass(annotation, Enum):
            return _choice(list(annotation), where)
        if dataclasses.is_dataclass(annotation) or hasattr(annotation, "__required_keys__"):
            return _class(annotation, where, within)
    raise InputError(
        f"{where} has the type {inspect.formatannotation(annotation)}, which cannot be described to a model. "
        "Use str, int, float, bool, Literal, an Enum, a union, a list, a dict with str keys, "
        "a dataclass or a TypedDict."
    )


def described(kind: JsonType, description: str | None) -> JsonType:
    return JsonType(kind.schema | {"description": description}, kind.convert) if description else kind


def resolved_hints(owner: Any, where: str, namespace: dict[str, Any] | None = None) -> dict[str, Any]:
    try:
        return get_type_hints(owner, namespace, include_extras=True)
    except Exception as error:  # an annotation in quotes is any expression
        raise InputError(f"{where} has a type that cannot be found in its module: {error}.") from error


def object_type(members: Mapping[str, Member], build: Callable[..., Any] = dict) -> JsonType:
    """An object with these members and no others. `build` gets them as keyword arguments."""
    required = [key for key, member in members.items() if member.required]

    def convert(value: Any, name: str) -> Any:
        _expect(isinstance(value, dict), name, "an object", value)
        prefix = f"{name}." if name else ""
        if unknown := [key for key in value if key not in members]:
            raise WrongValue(f"{prefix}{unknown[0]} does not exist. There are: {', '.join(members) or 'none'}.")
        if missing := [key for key in required if key not in value]:
            raise WrongValue(f"{prefix}{missing[0]} is missing.")
        return build(**{key: members[key].type.convert(item, prefix + key) for key, item in value.items()})

    properties = {key: _member_schema(member) for key, member in members.items()}
    return JsonType({"type": "object", "properties": properties, "required": required}, convert)


def _member_schema(member: Member) -> Schema:
    if member.default is None:
        return _without_null(member.type.schema)
    try:
        default = json.loads(json.dumps(_json_value(member.default), allow_nan=False))
    except (TypeError, ValueError):  # there is none, or it is not JSON and applies unseen
        return member.type.schema
    return member.type.schema | {"default": default}


def _without_null(schema: Schema) -> Schema:
    """For a member that is None when left out. Gemma's template shows choices and fields only under a single type."""
    types = schema.get("type")
    if not isinstance(types, list) or types[1:] != ["null"]:
        return schema
    choices = {"enum": [value for value in schema["enum"] if value is not None]} if "enum" in schema else {}
    return schema | {"type": types[0]} | choices


def _json_value(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


def _expect(holds: bool, name: str, wanted: str, value: Any) -> None:
    if not holds:
        raise WrongValue(f"{name} must be {wanted}, not {json.dumps(value, ensure_ascii=False, default=str):.60}.")


def _scalar(kind: type) -> JsonType:
    def convert(value: Any, name: str) -> Any:
        if kind is float and type(value) is int:
            return float(value)
        _expect(type(value) is kind, name, f"of the type {JSON_TYPES[kind]}", value)
        return value

    return JsonType({"type": JSON_TYPES[kind]}, convert)


def _choice(choices: Sequence[Any], where: str) -> JsonType:
    values = [_json_value(choice) for choice in choices]
    if not values or any(type(value) not in (str, int, float, bool, NoneType) for value in values):
        raise InputError(f"{where} needs choices whose values are strings, numbers, booleans or None.")

    def convert(value: Any, name: str) -> Any:
        found = [
            choice
            for choice, known in zip(choices, values, strict=True)
            if known == value and isinstance(known, bool) == isinstance(value, bool)  # to Python, True is 1
        ]
        _expect(bool(found), name, f"one of {json.dumps(values, ensure_ascii=False)}", value)
        return found[0]

    types = list(dict.fromkeys(JSON_TYPES[type(value)] for value in values))
    return JsonType({"type": types[0] if len(types) == 1 else types, "enum": values}, convert)


def _union(kinds: list[JsonType]) -> JsonType:
    def convert(value: Any, name: str) -> Any:
        problems = []
        for kind in kinds:
            try:
                return kind.convert(value, name)
            except WrongValue as problem:
                problems.append(str(problem))
        raise WrongValue(" Or: ".join(problems))

    schemas = [kind.schema for kind in kinds]
    others = [schema for schema in schemas if schema != {"type": "null"}]
    if len(others) > 1 or not isinstance(others[0].get("type"), str):
        return JsonType({"anyOf": schemas}, convert)
    # An optional value. Some templates print only the type, and would lose what is inside an anyOf.
    schema = others[0] | {"type": [others[0]["type"], "null"]}
    if "enum" in schema:
        schema["enum"] = [*schema["enum"], None]
    return JsonType(schema, convert)


def _array(items: JsonType, build: type) -> JsonType:
    def convert(value: Any, name: str) -> Any:
        _expect(isinstance(value, list), name, "an array", value)
        return build(items.convert(item, f"{name}[{at}]") for at, item in enumerate(value))

    return JsonType({"type": "array", "items": items.schema}, convert)


def _mapping(values: JsonType) -> JsonType:
    def convert(value: Any, name: str) -> Any:
        _expect(isinstance(value, dict), name, "an object", value)
        return {key: values.convert(item, f"{name}.{key}") for key, item in value.items()}

    # Without "properties", Gemma's template would show "additionalProperties" as one.
    return JsonType({"type": "object", "properties": {}, "additionalProperties": values.schema}, convert)


def _qualifier(annotation: Any) -> str | None:
    """Required or NotRequired, known by name because Python 3.10 has them only in typing_extensions."""
    name = getattr(get_origin(annotation), "_name", None)
    return name if name in ("Required", "NotRequired") else None


def _class(kind: Any, where: str, within: tuple[type, ...]) -> JsonType:
    """A dataclass or a TypedDict."""
    if kind in within:
        raise InputError(f"{where} has the type {kind.__name__}, which holds itself and so cannot be described.")
    hints = resolved_hints(kind, where)

    def type_of(key: str) -> JsonType:
        return json_type(hints.get(key, Any), f"{where}, in its field {kind.__name__}.{key},", (*within, kind))

    members = {}
    if dataclasses.is_dataclass(kind):
        for key, parameter in inspect.signature(kind).parameters.items():  # type: ignore[arg-type]
            members[key] = Member(type_of(key), parameter.default is parameter.empty, parameter.default)
    else:
        for key, hint in hints.items():
            # __required_keys__ does not see a qualifier in a postponed annotation.
            qualifier = _qualifier(hint)
            members[key] = Member(type_of(key), qualifier == "Required" if qualifier else key in kind.__required_keys__)
    closed = object_type(members, kind)
    return JsonType(closed.schema | {"additionalProperties": False}, closed.convert)
