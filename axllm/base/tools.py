"""A typed Python function as a tool: its description for the model, and the check of the model's arguments."""

import dataclasses
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import NotRequired, Required, TypedDict, get_type_hints, is_typeddict

from axllm.base.errors import InputError, ToolError

Schema = dict[str, Any]

# A pydantic model keeps its own settings. These apply to all else.
_CONFIG = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
# Models are trained on schemas that begin with the type. The order is also part of a stored prompt cache's text.
_FIRST_KEYS = ("type", "enum", "anyOf", "items", "properties", "required", "additionalProperties")
_LAST_KEYS = ("description", "default")
_MOST_PROBLEMS = 5  # that a model is told of at once

_HEADINGS = "Args|Arguments|Parameters|Keyword Args|Returns?|Yields|Raises|Examples?"
# Google's "Args:", NumPy's underlined "Parameters", or Sphinx's first ":param room:"
_SECTION = re.compile(rf"^(?:({_HEADINGS})(?::[ \t]*$|\n-+$)|(?=:\w+[^:\n]*:\s))", re.MULTILINE)
_ENTRIES = {
    "google": r"^( *)(\w+)(?: *\(.*?\))?:(.*(?:\n\1 +.*)*)",
    "numpy": r"^()(\w+)(?: *:.*)?((?:\n +.*)+)",
    "sphinx": r"^():param (?:[^:\n]* )?(\w+):(.*(?:\n +.*)*)",
}


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        # What a partial has bound is the program's business, and the model can neither see nor change it.
        plain, bound = (function.func, function.keywords) if isinstance(function, partial) else (function, {})
        self.name: str = getattr(plain, "__name__", "")
        if not inspect.isroutine(inspect.unwrap(plain)) or not self.name.isidentifier():
            raise InputError(f"A tool must be a function with a name, or a dict, and {function!r:.80} is neither.")
        if inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain):
            raise InputError(f"The tool {self.name} is a generator. It must return its result.")
        try:
            parameters = inspect.signature(function).parameters
        except ValueError as error:
            raise InputError(f"The tool {self.name} has no signature to describe.") from error
        summary, notes = _read_docstring(inspect.getdoc(plain) or "")
        namespace = getattr(inspect.unwrap(plain), "__globals__", {})
        types = {
            name: self._type_of(parameter, notes.get(name), namespace)
            for name, parameter in parameters.items()
            if name not in bound
        }
        try:
            self._adapter, schema = _describe(types)
        except Exception:  # pydantic raises errors of many kinds, and none names the parameter
            for name, annotation in types.items():
                self._check_alone(parameters[name], annotation)
            raise
        described = {"name": self.name, "description": summary, "parameters": schema}
        self.description = {"type": "function", "function": described}  # as OpenAI's API has it

    def bind(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The call, ready to make. Raises `ToolError` if the model's arguments do not fit."""
        try:
            return partial(self.function, **self._adapter.validate_json(json.dumps(arguments)))
        except ValidationError as error:
            raise ToolError(" ".join(map(_in_words, error.errors()[:_MOST_PROBLEMS]))) from error

    def _where(self, parameter: inspect.Parameter) -> str:
        return f"The parameter '{parameter.name}' of the tool {self.name}"

    def _type_of(self, parameter: inspect.Parameter, note: str | None, namespace: dict[str, Any]) -> Any:
        """The parameter's annotation, with its description and its default."""
        where = self._where(parameter)
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InputError(f"{where} is {parameter.kind.description}. A model gives each argument by its name.")
        if parameter.annotation is parameter.empty:
            raise InputError(f"{where} needs a type annotation.")
        # One at a time, so that an error names the parameter, and the return type does not matter.
        owner = SimpleNamespace(__annotations__={"value": parameter.annotation})
        try:
            annotation: Any = get_type_hints(owner, namespace, include_extras=True)["value"]
        except Exception as error:  # an annotation in quotes is any expression
            raise InputError(f"{where} has a type that cannot be found in its module: {error}.") from error
        if note:
            annotation = Annotated[annotation, Field(description=note)]
        default = parameter.default
        if default is parameter.empty:
            return annotation
        if isinstance(default, FieldInfo):  # level: int = Field(5, le=10)
            return Annotated[annotation, default]
        with suppress(TypeError, ValueError):  # a default that is not JSON applies unseen
            shown = json.loads(json.dumps(default.value if isinstance(default, Enum) else default, allow_nan=False))
            annotation = Annotated[annotation, Field(json_schema_extra={"default": shown})]
        return NotRequired[annotation]

    def _check_alone(self, parameter: inspect.Parameter, annotation: Any) -> None:
        try:
            _describe({parameter.name: annotation})
        except Exception as error:
            cause = re.split(r"\. |\n", str(error))[0]  # the rest is advice on pydantic's own settings
            raise InputError(
                f"{self._where(parameter)} has the type {inspect.formatannotation(parameter.annotation)}, "
                f"which cannot be described to a model: {cause}."
            ) from error


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """What the function does, and what each parameter means."""
    summary, *sections = _SECTION.split(text)
    notes: dict[str, str] = {}
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        if heading is None:
            style = "sphinx"
        elif heading.endswith(("Args", "Arguments", "Parameters")):
            style = "numpy" if re.search(rf"^{heading}\n-", text, re.MULTILINE) else "google"
        else:
            continue
        notes |= {name: " ".join(note.split()) for _, name, note in re.findall(_ENTRIES[style], body, re.MULTILINE)}
    return summary.strip(), notes


def _describe(types: Mapping[str, Any]) -> tuple[TypeAdapter[dict[str, Any]], Schema]:
    """What checks arguments of these types, and their schema. One that may be left out is in `NotRequired`."""
    whole = _typed_dict("Arguments", types)
    _admit_typed_dicts(whole, set())
    adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(whole)
    schema = adapter.json_schema(schema_generator=_SchemaGenerator)
    definitions = schema.pop("$defs", {})
    del schema["additionalProperties"]  # it goes without saying for a tool
    return adapter, _for_templates({"required": []} | schema, definitions)


def _in_words(problem: Mapping[str, Any]) -> str:
    where = ".".join(map(str, problem["loc"])) or "The arguments"
    # These two quote an exception from the program's own validator, which is not meant for the model.
    is_private = problem["type"] in ("value_error", "assertion_error")
    return f"{where}: {'Input is not valid' if is_private else problem['msg']}."


def _typed_dict(name: str, types: Mapping[str, Any]) -> Any:
    make: Any = TypedDict  # mypy takes only a literal name and fields
    kind = make(name, dict(types))
    kind.__pydantic_config__ = _CONFIG
    return kind


def _admit_typed_dicts(annotation: Any, seen: set[type]) -> None:
    """Before Python 3.12, pydantic refuses a `typing.TypedDict`. Point each at its twin from typing_extensions."""
    if sys.version_info >= (3, 12):
        return
    for argument in get_args(annotation):
        _admit_typed_dicts(argument, seen)
    has_fields = isinstance(annotation, type) and (is_typeddict(annotation) or dataclasses.is_dataclass(annotation))
    if not has_fields or annotation in seen:
        return
    seen.add(annotation)
    hints = get_type_hints(annotation, include_extras=True)
    for hint in hints.values():
        _admit_typed_dicts(hint, seen)
    if typing.is_typeddict(annotation):
        for key in annotation.__optional_keys__:
            origin: object = get_origin(hints[key])
            if origin not in (Required, NotRequired):
                hints[key] = NotRequired[hints[key]]
        twin = _typed_dict(annotation.__name__, hints)
        annotation.__get_pydantic_core_schema__ = lambda source, handler: handler.generate_schema(twin)


class _SchemaGenerator(GenerateJsonSchema):
    """Also takes the text in `Annotated[int, "text"]` as a field's description."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def dataclass_schema(self, schema: Any) -> Schema:
        described = super().dataclass_schema(schema)
        described.setdefault("additionalProperties", False)  # pydantic 2.11 checks this, but leaves it out
        for field in dataclasses.fields(schema["cls"]):
            if not field.init:  # pydantic lists it, and then refuses it
                described.get("properties", {}).pop(field.name, None)
        return _with_notes(described, schema["cls"])

    def typed_dict_schema(self, schema: Any) -> Schema:
        return _with_notes(super().typed_dict_schema(schema), schema["cls"])


def _with_notes(schema: Schema, owner: type) -> Schema:
    for name, hint in get_type_hints(owner, include_extras=True).items():
        if (note := _note_in(hint)) and name in schema.get("properties", {}):
            schema["properties"][name].setdefault("description", note)
    return schema


def _note_in(hint: Any) -> str:
    own = [x for x in hint.__metadata__ if isinstance(x, str)] if get_origin(hint) is Annotated else []
    return " ".join(own or filter(None, map(_note_in, get_args(hint))))


def _for_templates(schema: Any, definitions: Schema, within: tuple[str, ...] = ()) -> Any:
    """The same schema in the plain form that chat templates can show. Gemma's knows no `$ref`, `anyOf` or `const`."""
    if isinstance(schema, list):
        return [_for_templates(part, definitions, within) for part in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: value for key, value in schema.items() if key not in ("title", "discriminator")}
    if "$ref" in schema:
        name = schema.pop("$ref").rpartition("/")[2]
        if name in within:
            raise TypeError(f"{name} holds itself")
        return _for_templates(definitions[name] | schema, definitions, (*within, name))

    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf"}:
        schema[key] = _for_templates(schema[key], definitions, within)
    for key in schema.keys() & {"properties", "patternProperties"}:
        schema[key] = {name: _for_templates(part, definitions, within) for name, part in schema[key].items()}
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if schema.get("type") == "object":
        schema.setdefault("properties", {})  # else Gemma's template would show "additionalProperties" as one
    schema = _optional_as_one_type(schema)
    middle = [key for key in schema if key not in _FIRST_KEYS + _LAST_KEYS]
    return {key: schema[key] for key in (*_FIRST_KEYS, *middle, *_LAST_KEYS) if key in schema}


def _optional_as_one_type(schema: Schema) -> Schema:
    """A value that is None when left out needs no null at all."""
    none_by_default = schema.get("default", ...) is None
    if none_by_default:
        del schema["default"]
    choices = schema.get("anyOf", [])
    others = [choice for choice in choices if choice != {"type": "null"}]
    if len(choices) != 2 or len(others) != 1 or not isinstance(others[0].get("type"), str):
        return schema
    del schema["anyOf"]
    schema = {**others[0], **schema}
    if not none_by_default:
        schema["type"] = [schema["type"], "null"]
        if "enum" in schema:
            schema["enum"] = [*schema["enum"], None]
    return schema
