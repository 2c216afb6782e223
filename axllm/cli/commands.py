"""Every command with its flags. Help and completion need only this file, so it imports nothing slow.

The work is done by a function that takes the parsed `Flags`. Its module is imported when the command runs.
"""

from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import Argument, Option

import axllm
from axllm.api.settings import EMBEDDER_SETTINGS, SETTINGS
from axllm.base.options import OPTIONS, Parameter

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class _ModelName(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list["CompletionItem"]:
        """The models on this machine that begin like this. If there are none, the shell offers folders."""
        from click.shell_completion import CompletionItem

        from axllm.model.store import stored_models

        names = {name for model in stored_models() for name in model.names}
        matches = sorted(name for name in names if name.startswith(incomplete) and name.isprintable())
        return [CompletionItem(name) for name in matches] or [CompletionItem(incomplete, type="dir")]


_FILE = click.Path(path_type=Path)
_MODEL_NAME = _ModelName()


def _flag(name: str, parameter: Parameter) -> Option:
    """The flag for one of the library's settings or options. Its default is None, so that the library's counts."""
    word = name.replace("_", "-")
    if parameter.kind is bool:
        return Option([*parameter.other_flags, f"--{word}/--no-{word}", name], default=None, help=parameter.help)
    kind = click.Choice(parameter.choices) if parameter.choices else _FILE if parameter.kind is Path else parameter.kind
    names = [f"--{word}", *parameter.other_flags, name]
    return Option(names, type=kind, multiple=parameter.repeats, metavar=parameter.metavar, help=parameter.help)


def _flags(parameters: Mapping[str, Parameter], names: Iterable[str]) -> list[Option]:
    return [_flag(name, parameters[name]) for name in names if parameters[name].help]


def _check_encoding(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise click.BadParameter(f"{name!r} is no encoding. Try gb18030 or windows-1252.") from None
    return name


_MODEL = Argument(["model"], type=_MODEL_NAME)
_OPTIONAL_MODEL = Argument(["model"], type=_MODEL_NAME, required=False)
_MODELS = Argument(["models"], metavar="MODEL...", type=_MODEL_NAME, nargs=-1, required=True)
_SOURCE = Argument(["source"], metavar="IN", type=_FILE)
_FOLDER = Argument(["folder"], type=_FILE)
_JSON = Option(["--json"], is_flag=True, help="Print JSON.")
_RAW = Option(["--raw"], is_flag=True, help="Continue the prompt as it is, without the chat template.")
_IMAGE = Option(["--image"], multiple=True, type=_FILE, help="A picture for the first message. Can be repeated.")
_ENCODING = Option(
    ["--encoding"], metavar="NAME", callback=_check_encoding, help="For input that is not UTF-8, such as gb18030."
)
_CACHE_DIR = _flag("cache_dir", SETTINGS["cache_dir"])
_PARALLEL = _flag("parallel", SETTINGS["parallel"])  # only for commands that make several requests at once
_LOADING = _flags(SETTINGS, [name for name in SETTINGS if name != "parallel"])
_SYSTEM = [
    Option(["--system"], help="The system prompt."),
    Option(["--system-file"], type=_FILE, help="A file with the system prompt."),
    _ENCODING,
]
_ANSWERING = [*_SYSTEM, _IMAGE, *_flags(OPTIONS, OPTIONS), *_LOADING]  # for every command that writes replies
_LOGS = [
    Option(["--log-level"], type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)),
    Option(["--log-json"], is_flag=True, help="Log JSON lines."),
    Option(["--log-file"], type=_FILE, help="Log to this file, which rotates, and not to stderr."),
    Option(["--log-error-text"], is_flag=True, help="Log errors' messages, which can quote a prompt."),
]


def _command(name: str, function: str, description: str, *parameters: click.Parameter) -> click.Command:
    """`function` is `module.name` in this package. It may return the exit status."""
    module, attribute = function.split(".")

    def run(**values: Any) -> Any:
        from axllm.cli.flags import Flags
        from axllm.cli.terminal import showing_messages

        with showing_messages(may_download="build" in values):
            return getattr(import_module(f"axllm.cli.{module}"), attribute)(Flags(**values))

    return click.Command(name, callback=run, params=list(parameters), help=description)


_CHAT = """Chat in the terminal. When input is piped, each line is one turn or command.

Without MODEL, SmolLM2-360M-Instruct is downloaded and runs on the simulator; with --image, SmolVLM-256M-Instruct."""

_CACHE_COMMANDS = [
    _command(
        "build",
        "cache.build",
        "Compute system prompts and store them; without any, the model's own. Prints each file's path.",
        _MODEL,
        Option(["--system"], multiple=True, help="A system prompt. Can be repeated."),
        Option(["--system-file"], multiple=True, type=_FILE, help="A file with one. Can be repeated."),
        Option(["--messages"], type=_FILE, help="A JSON file with example turns that follow the system prompt."),
        Option(["--metadata"], multiple=True, metavar="KEY=VALUE", help="Your own notes, kept in the file."),
        _ENCODING,
        _IMAGE,
        *_flags(OPTIONS, ["tools", "enable_thinking", "adapter", "cache_salt"]),  # those that a cache must match
        *_LOADING,
    ),
    _command("list", "cache.list_caches", "List the stored caches.", _CACHE_DIR, _JSON),
    _command(
        "verify",
        "cache.verify",
        "Check every cache's checksums, and with MODEL say why one would miss.\n\n"
        "With a system prompt, show where each cache parts from it. The status is 1 if a cache is damaged, "
        "if there are caches and none suits, or if the named directory cannot be read.",
        _OPTIONAL_MODEL,
        _JSON,
        _flag("adapter", OPTIONS["adapter"]),
        *_SYSTEM,
        *_LOADING,
    ),
    _command(
        "rm",
        "cache.rm",
        "Remove caches by id, or by the start of one.",
        Argument(["ids"], nargs=-1),
        Option(["--all"], is_flag=True, help="Remove every cache."),
        _CACHE_DIR,
        _JSON,
    ),
    _command(
        "import",
        "cache.import_folder",
        "Store one of the vendor's cache folders, once it is proven to be MODEL's.",
        _MODEL,
        _FOLDER,
        *_LOADING,
    ),
    _command(
        "export",
        "cache.export_folder",
        "Write a system prompt's cache as a folder for the vendor's programs.",
        _MODEL,
        _FOLDER,
        Option(["--format"], type=click.Choice(["cpp", "python"]), required=True, help="Which program reads it."),
        Option(["--id"], help="The stored cache to export, if there are several."),
        *_SYSTEM,
        *_LOADING,
    ),
]

_COMMANDS = [
    _command("chat", "chat.chat", _CHAT, _OPTIONAL_MODEL, *_ANSWERING, *_LOGS),
    _command("run", "chat.chat", "The same as chat.", _OPTIONAL_MODEL, *_ANSWERING, *_LOGS),
    _command(
        "generate",
        "chat.generate",
        "Answer one prompt. A PROMPT of - is read from standard input.",
        _MODEL,
        Argument(["prompt"]),
        _RAW,
        _JSON,
        *_ANSWERING,
        *_LOGS,
    ),
    _command(
        "batch",
        "batch.batch",
        "Answer each row of a file. IN is JSON Lines, a JSON array or CSV, and - is standard input.",
        _MODEL,
        _SOURCE,
        Option(["-o", "--output"], required=True, type=_FILE, help="The results. An unfinished file is resumed."),
        Option(["--restart"], is_flag=True, help="Overwrite the output instead of resuming."),
        Option(["--resume-anyway"], is_flag=True, help="Resume although the model or flags may have changed."),
        _PARALLEL,
        _RAW,
        *_ANSWERING,
        *_LOGS,
    ),
    _command(
        "embed",
        "embed.embed",
        "Turn a file of texts into vectors.\n\n"
        'IN has one text on each line. If its name ends in .jsonl, .json, .csv or .tsv, each row has a "text".',
        _MODEL,
        _SOURCE,
        Option(["-o", "--output"], required=True, type=_FILE, help="The vectors, as a .jsonl or .npy file."),
        Option(["--instruction"], help="The task that the texts are queries for. Leave it out for documents."),
        Option(["--dimensions"], type=click.IntRange(1), metavar="N", help="Keep the first N numbers of each vector."),
        Option(["--truncate"], is_flag=True, help="Cut a text that is too long, instead of refusing it."),
        _ENCODING,
        *_flags(SETTINGS, [name for name in EMBEDDER_SETTINGS if name != "parallel"]),
    ),
    _command(
        "serve",
        "serve.serve",
        "Serve models over HTTP. Several are loaded when asked for. Sampling flags set the defaults.",
        _MODELS,
        Option(["--host"], default="127.0.0.1", show_default=True, help="0.0.0.0 lets the whole network in."),
        Option(["--port"], type=click.IntRange(0, 65535), default=8000, show_default=True),
        Option(["--api-key"], help="Require this bearer token. Also AXLLM_API_KEY."),
        Option(["--allow-host"], multiple=True, metavar="NAME", help="Answer to this host name. Can be repeated."),
        Option(["--allow-origin"], multiple=True, metavar="URL", help="Let this site's pages in. Can be repeated."),
        _PARALLEL,
        Option(["--max-queue"], type=click.IntRange(0), default=32, show_default=True, help="How many more may wait."),
        Option(["--lora"], multiple=True, metavar="NAME=FOLDER", help="Offer clients an adapter. Can be repeated."),
        *_LOGS,
        *_ANSWERING,
    ),
    click.Group("cache", _CACHE_COMMANDS, help="Build, list, verify and convert stored prompt caches."),
    _command(
        "pull",
        "downloads.pull",
        "Download a model. One build is fetched, into ./models if that exists, and its folder is printed.",
        Argument(["repo"]),
        *_flags(SETTINGS, ["build", "encoder", "final_norm"]),
    ),
    _command("list", "downloads.list_models", "List the models on this machine.", _JSON),
    _command(
        "rm",
        "downloads.rm",
        "Delete downloaded models, after asking. Your own files stay.",
        _MODELS,
        Option(["-y", "--yes"], is_flag=True, help="Do not ask."),
    ),
    _command(
        "inspect",
        "describe.inspect",
        "Describe a model: files, tokenizer, groups, limits and memory.",
        _MODEL,
        _JSON,
        *_LOADING,
    ),
    _command(
        "doctor",
        "doctor.doctor",
        "Test the driver, and MODEL on it. Send us this report when something is wrong.",
        _OPTIONAL_MODEL,
        Option(["--reference"], metavar="CHECKPOINT", help="Compare each compiled layer with this checkpoint."),
        _JSON,
        *_LOADING,
    ),
    _command(
        "bench",
        "bench.bench",
        "Measure load time, first token, decode speed and memory.",
        _MODEL,
        Option(["--prompt-tokens"], metavar="N,N", default="", help="Prompt lengths (32,128,512,1024)."),
        Option(["--output-tokens"], type=int, default=32, show_default=True, help="The reply's length."),
        Option(["--dataset"], type=_FILE, help="Measure the requests in a batch file instead."),
        Option(["--runs"], type=int, default=5, show_default=True),
        Option(["--warmup"], type=int, default=1, show_default=True),
        Option(["--concurrency"], type=int, default=1, show_default=True, help="How many clients send requests."),
        _PARALLEL,
        Option(["--trace"], type=_FILE, help="Write one request's per-layer timeline, for Perfetto."),
        Option(["--plot"], type=_FILE, help="Draw time to first token against prompt length."),
        _JSON,
        *_ANSWERING,
    ),
]


class _OrderedGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_OrderedGroup,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(axllm.__version__, prog_name="axllm (pyaxllm)")
def cli() -> None:
    """Run language models on Axera NPUs, or on a CPU simulator.

    MODEL is a folder, a name that `axllm list` shows, or a Hugging Face id.
    """
