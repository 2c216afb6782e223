"""A typed Python function as a tool: its description for the model, and the check of the model's arguments."""

import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

from pydantic import Field
from pydantic.fields import FieldInfo
from typing_extensions import NotRequired

from axllm.base.errors import InputError
from axllm.base.function_arguments import Arguments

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
        self._summary, notes = _read_docstring(inspect.getdoc(plain) or "")
        namespace = getattr(inspect.unwrap(plain), "__globals__", {})
        types = {
            name: self._type_of(parameter, notes.get(name), namespace)
            for name, parameter in parameters.items()
            if name not in bound
        }
        try:
            self._arguments = Arguments(types)
        except Exception:  # pydantic raises errors of many kinds, and none names the parameter
            for name, annotation in types.items():
                self._check_alone(parameters[name], annotation)
            raise

    @property
    def description(self) -> dict[str, Any]:
        """As OpenAI's API has it."""
        function = {"name": self.name, "description": self._summary, "parameters": self._arguments.schema}
        return {"type": "function", "function": function}

    def bind(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The call, ready to make. Raises `ToolError` if the model's arguments do not fit."""
        return partial(self.function, **self._arguments.check(arguments))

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
            Arguments({parameter.name: annotation})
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
