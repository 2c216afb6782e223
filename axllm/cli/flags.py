"""From a command's parsed flags to settings, options, a log and a loaded model.

Every command imports this file, so what only a model needs is imported late.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

import axllm
from axllm.base.errors import InputError
from axllm.base.files import parse_json, read_json, read_prompt
from axllm.cli import terminal

if TYPE_CHECKING:
    from axllm.api.engine import Engine
    from axllm.base.pictures import Picture
    from axllm.scheduler.task import Request

_Loaded = TypeVar("_Loaded")


@dataclass(frozen=True)
class Prompting:
    """What the flags add to each request of a command."""

    options: dict[str, Any]
    system: str | None = None
    pictures: Sequence[Picture] = ()
    raw: bool = False

    def __post_init__(self) -> None:
        if self.raw and (self.system is not None or self.pictures):
            raise InputError("--raw has no chat template, so it takes no system prompt and no pictures.")

    def prepare(self, engine: Engine, prompt: object) -> Request:
        """The prompt is the user's turn, or if `raw` the text to continue."""
        if self.raw:
            return engine.prepare_text(prompt, engine.options(self.options))
        return self.prepare_chat(engine, [{"role": "user", "content": prompt}])

    def prepare_chat(self, engine: Engine, messages: object, folder: Path | None = None) -> Request:
        """A picture's relative path starts at `folder`."""
        from axllm.base.messages import parse_messages, with_pictures, with_system

        chat = with_pictures(parse_messages(messages, folder=folder), self.pictures)
        return engine.prepare_chat(with_system(chat, self.system), engine.options(self.options))


class Flags(SimpleNamespace):
    """Each of the command's arguments and flags is an attribute."""

    def given(self) -> set[str]:
        """The names of those that the user typed."""
        context = click.get_current_context()
        return {name for name in vars(self) if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}

    def settings(self) -> dict[str, Any]:
        from axllm.api.settings import SETTINGS

        return {name: value for name, value in vars(self).items() if name in SETTINGS and value is not None}

    def options(self) -> dict[str, Any]:
        """The request options that were given, checked as far as that needs no model."""
        from axllm.base.options import OPTIONS, check_options

        given = {name: value for name, value in vars(self).items() if name in OPTIONS and value not in (None, ())}
        for name in given.keys() & {"tools", "json_schema", "logit_bias"}:
            text = given[name]
            try:
                is_inline = text.lstrip().startswith(("{", "["))
                given[name] = parse_json(text) if is_inline else read_json(Path(text), encoding=self.encoding)
            except ValueError as error:
                raise InputError(f"--{name.replace('_', '-')}: {error}") from error
        check_options(given, {})
        return given

    def system_prompt(self) -> str | None:
        if self.system is not None and self.system_file:
            raise InputError("Give --system or --system-file, not both.")
        return read_prompt(self.system_file, self.encoding) if self.system_file else self.system

    def pictures(self) -> list[Picture]:
        from axllm.base.pictures import open_picture

        return [open_picture(path) for path in self.image]

    def prompting(self) -> Prompting:
        return Prompting(self.options(), self.system_prompt(), self.pictures(), getattr(self, "raw", False))

    def log(self) -> AbstractContextManager[None]:
        """Writes the log that the flags describe, in place of the printed warnings."""
        from axllm.cli.logs import writing

        terminal.hide_warnings()
        return writing(self.log_level or "info", self.log_json, self.log_file, self.log_error_text)

    def open_model(self, kind: Callable[..., _Loaded]) -> _Loaded:
        """An LLM, an Embedder or a Transcriber, loaded with a progress bar."""
        with terminal.progress_bar("Loading") as progress:
            return kind(self.model, progress=progress, **self.settings())

    @contextmanager
    def load(self, pictures: Sequence[Picture] = ()) -> Iterator[axllm.LLM]:
        """The LLM, and a log if any flag asks for one. Raises at once if the model cannot take the `pictures`."""
        wants_log = any(value for name, value in vars(self).items() if name.startswith("log_"))
        with self.log() if wants_log else nullcontext(), self.open_model(axllm.LLM) as llm:
            llm.engine.check_pictures(pictures)
            yield llm
