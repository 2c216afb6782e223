"""Jinja's sandbox with what transformers adds to it, since chat templates rely on all of that."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar

import jinja2.ext
from jinja2 import nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from axllm.base.errors import InputError, ModelError


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks text for training; for us it is only its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def _raise_exception(message: str) -> None:
    raise InputError(f"The model's chat template refuses these messages: {message}")


@lru_cache(maxsize=16)
def compile_template(source: str) -> Callable[..., str]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    try:
        return environment.from_string(source).render
    except jinja2.TemplateError as error:
        raise ModelError(f"The model's chat template is not valid Jinja: {error}") from error
