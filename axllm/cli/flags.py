"""The flags that several commands share, and their way into settings and options."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from axllm.api.settings import EMBEDDER_SETTINGS, SETTINGS
from axllm.base.errors import InputError
from axllm.base.options import OPTIONS
from axllm.base.parameters import Parameter

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from axllm.api.llm import LLM
    from axllm.base.pictures import Picture

Flags = dict[str, Any]
_Loaded = TypeVar("_Loaded")
FILE = click.Path(path_type=Path)


class _ModelName(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list["CompletionItem"]:
        """The models on this machine that begin like this. If there are none, the shell offers folders."""
        from click.shell_completion import CompletionItem

        from axllm.model.store import stored_models

        names = {name for model in stored_models() for name in model.names}
        matches = sorted(name for name in names if name.startswith(incomplete) and name.isprintable())
        return [CompletionItem(name) for name in matches] or [CompletionItem(incomplete, type="dir")]


MODEL = _ModelName()


def _group(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _switch(*names: str, help: str) -> Callable[[Any], Any]:
    return click.option(*names, is_flag=True, default=None, help=help)


def _flag(name: str, parameter: Parameter) -> Callable[[Any], Any]:
    """Its default is None, so that the library's own default counts."""
    word = name.replace("_", "-")
    if parameter.kind is bool:
        return click.option(*parameter.other_flags, f"--{word}/--no-{word}", name, default=None, help=parameter.help)
    kind = click.Choice(parameter.choices) if parameter.choices else FILE if parameter.kind is Path else parameter.kind
    shown: Flags = {"metavar": parameter.metavar, "help": parameter.help}
    return click.option(f"--{word}", *parameter.other_flags, name, type=kind, multiple=parameter.repeats, **shown)


def _flags(parameters: Mapping[str, Parameter], names: Iterable[str]) -> Callable[[Any], Any]:
    return _group(*(_flag(name, parameters[name]) for name in names if parameters[name].help))


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
cache_dir = _flags(SETTINGS, ["cache_dir"])
adapter = _flags(OPTIONS, ["adapter"])
build = _flags(SETTINGS, ["build"])
encoder = _flags(SETTINGS, ["encoder"])
final_norm = _flags(SETTINGS, ["final_norm"])
parallel = _flags(SETTINGS, ["parallel"])  # only for commands that make several requests at once
loading = _flags(SETTINGS, [name for name in SETTINGS if name != "parallel"])
loading_any_model = _flags(SETTINGS, [name for name in EMBEDDER_SETTINGS if name != "parallel"])

logs = _group(
    click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)),
    _switch("--log-json", help="Log JSON lines."),
    click.option("--log-file", type=FILE, help="Log to this file, which rotates, and not to stderr."),
    _switch("--log-error-text", help="Log errors' messages, which can quote a prompt."),
)


def _check_encoding(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise click.BadParameter(f"{name!r} is no encoding. Try gb18030 or windows-1252.") from None
    return name


encoding = click.option(
    "--encoding", metavar="NAME", callback=_check_encoding, help="For input that is not UTF-8, such as gb18030."
)

system = _group(
    click.option("--system", help="The system prompt."),
    click.option("--system-file", type=FILE, help="A file with the system prompt."),
    encoding,
)

image = click.option("--image", multiple=True, type=FILE, help="A picture for the first message. Can be repeated.")

prompting = _flags(OPTIONS, ["tools", "enable_thinking", "adapter", "cache_salt"])  # those that a cache must match
answering = _group(system, image, _flags(OPTIONS, OPTIONS), loading)  # for every command that writes replies


def settings(flags: Flags) -> Flags:
    return {name: flags[name] for name in SETTINGS if flags.get(name) is not None}


def options(flags: Flags) -> Flags:
    """The request options that were given, checked as far as that needs no model."""
    from axllm.base.files import parse_json, read_json
    from axllm.base.options import check_options

    given = {name: value for name, value in flags.items() if name in OPTIONS and value not in (None, ())}
    for name in given.keys() & {"tools", "json_schema", "logit_bias"}:
        text = given[name]
        try:
            is_inline = text.lstrip().startswith(("{", "["))
            given[name] = parse_json(text) if is_inline else read_json(Path(text), encoding=flags.get("encoding"))
        except ValueError as error:
            raise InputError(f"--{name.replace('_', '-')}: {error}") from error
    check_options(given, {})
    return given


def system_prompt(flags: Flags, raw: bool = False) -> str | None:
    from axllm.base.files import read_prompt

    if flags["system"] is not None and flags["system_file"]:
        raise InputError("Give --system or --system-file, not both.")
    if raw and (flags["system"] is not None or flags["system_file"]):
        raise InputError("--raw has no chat template, so it takes no system prompt.")
    return read_prompt(flags["system_file"], flags.get("encoding")) if flags["system_file"] else flags["system"]


def pictures(flags: Flags, raw: bool = False) -> list["Picture"]:
    from axllm.base.pictures import open_picture

    if raw and flags["image"]:
        raise InputError("--raw has no chat template, so it takes no pictures.")
    return [open_picture(path) for path in flags["image"]]


def open_model(kind: Callable[..., _Loaded], model: str, flags: Flags) -> _Loaded:
    """An LLM or an Embedder, loaded with a progress bar."""
    from axllm.cli import terminal

    with terminal.progress_bar("Loading") as progress:
        return kind(model, progress=progress, **settings(flags))


@contextmanager
def open_log(flags: Flags, always: bool = False) -> Iterator[None]:
    """Where nobody asks for a log, warnings are only printed, and the command starts without importing loguru."""
    from axllm.cli import terminal

    wanted = always or any(value for name, value in flags.items() if name.startswith("log_"))
    terminal.show_messages(warnings=not wanted)
    if not wanted:
        yield
        return
    from axllm.cli.logs import writing

    with writing(flags["log_level"] or "info", flags["log_json"], flags["log_file"], flags["log_error_text"]):
        yield


@contextmanager
def load(model: str, flags: Flags, pictures: Sequence["Picture"] = ()) -> Iterator["LLM"]:
    """Raises at once if the model cannot take the `pictures`."""
    from axllm.api.llm import LLM
    from axllm.api.pictures import check_pictures

    with open_log(flags), open_model(LLM, model, flags) as llm:
        check_pictures(llm, pictures)
        yield llm
