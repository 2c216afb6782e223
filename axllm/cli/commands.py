"""Every command with its flags. Help and completion need only this file, so it imports nothing slow.

The work is done by a function that takes the parsed `Flags`. Its module is imported when the command runs.
"""

from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click
from click import Argument, Option

import axllm

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class _ModelName(click.types.StringParamType):
    def __init__(self, otherwise: str = "dir") -> None:
        self._otherwise = otherwise

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list["CompletionItem"]:
        """The models on this machine that begin like this. If there are none, the shell offers folders or files."""
        from click.shell_completion import CompletionItem

        from axllm.model.store import stored_models

        names = {name for model in stored_models() for name in model.names}
        matches = sorted(name for name in names if name.startswith(incomplete) and name.isprintable())
        return [CompletionItem(name) for name in matches] or [CompletionItem(incomplete, type=self._otherwise)]


class _File(click.Path):
    def coerce_path_result(self, value: Any) -> Any:
        from pathlib import Path

        return Path(value)


_FILE = _File()
_COUNT = click.IntRange(1)
_MODEL_NAME = _ModelName()


def _library_flags(wanted: str) -> list[Option]:
    """Flags for a set of the library's settings and options, or for one. Unset, they leave the library's default."""
    from pathlib import Path

    from axllm.api.settings import EMBEDDER_SETTINGS, SETTINGS
    from axllm.base.options import OPTIONS

    sets = {
        _OPTIONS: list(OPTIONS),
        _LOADING: [name for name in SETTINGS if name != "parallel"],  # which needs several requests at once
        _EMBEDDING: [name for name in EMBEDDER_SETTINGS if name != "parallel"],
    }
    flags = []
    for name in sets.get(wanted, [wanted]):
        entry, word = SETTINGS.get(name) or OPTIONS[name], name.replace("_", "-")
        if entry.kind is bool:
            flags.append(Option([*entry.other_flags, f"--{word}/--no-{word}", name], default=None, help=entry.help))
        else:
            kind = click.Choice(entry.choices) if entry.choices else _FILE if entry.kind is Path else entry.kind
            names = [f"--{word}", *entry.other_flags, name]
            flags.append(Option(names, type=kind, multiple=entry.repeats, metavar=entry.metavar, help=entry.help))
    return [flag for flag in flags if flag.help]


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
_OPTIONS, _LOADING, _EMBEDDING = "all options", "all settings", "an embedder's settings"
_SYSTEM = [
    Option(["--system"], help="The system prompt."),
    Option(["--system-file"], type=_FILE, help="A file with the system prompt."),
    _ENCODING,
]
_ANSWERING: list[Option | str] = [*_SYSTEM, _IMAGE, _OPTIONS, _LOADING]  # for every command that writes replies
_LOGS = [
    Option(["--log-level"], type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)),
    Option(["--log-json"], is_flag=True, help="Log JSON lines."),
    Option(["--log-file"], type=_FILE, help="Log to this file, which rotates, and not to stderr."),
    Option(["--log-error-text"], is_flag=True, help="Log errors' messages, which can quote a prompt."),
]


class _Command(click.Command):
    """`function` is `module.name` in this package, and may return the exit status. A string is a library flag."""

    def __init__(self, name: str, function: str, description: str, *parameters: click.Parameter | str) -> None:
        super().__init__(name, help=description)
        self._function, self._parameters = function, parameters
        del self.params  # made on first use, since the library's tables are slow to import

    @cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        return [flag for x in self._parameters for flag in (_library_flags(x) if isinstance(x, str) else [x])]

    def invoke(self, ctx: click.Context) -> Any:
        from axllm.cli.flags import Flags
        from axllm.cli.terminal import showing_messages

        module, function = self._function.split(".")
        with showing_messages(may_download="build" in ctx.params):
            return getattr(import_module(f"axllm.cli.{module}"), function)(Flags(**ctx.params))


_CHAT = """Chat in the terminal. When input is piped, each line is one turn or command.

Without MODEL, SmolLM2-360M-Instruct is downloaded and runs on the simulator; with --image, SmolVLM-256M-Instruct."""

_CACHE_CONTENT: list[click.Parameter | str] = [
    Option(["--system"], multiple=True, help="A system prompt. Can be repeated."),
    Option(["--system-file"], multiple=True, type=_FILE, help="A file with one. Can be repeated."),
    Option(["--messages"], type=_FILE, help="A JSON file with example turns that follow the system prompt."),
    Option(["--name"], help="The cache's name. A build replaces the cache that had this name."),
    Option(["--metadata"], multiple=True, metavar="KEY=VALUE", help="Your own notes, kept in the file."),
    _ENCODING,
    _IMAGE,
    *("tools", "enable_thinking", "adapter", "cache_salt"),  # those that a cache must match
    _LOADING,
]
_CACHE_COMMANDS: list[click.Command] = [
    _Command(
        "build",
        "cache.build",
        "Compute system prompts and store them; without any, the model's own. Prints each file's path.",
        _MODEL,
        *_CACHE_CONTENT,
    ),
    _Command(
        "check",
        "cache.check",
        "Say whether a built cache holds all of this prompt. The status is 1 if none does.\n\n"
        "It takes the flags of build, and needs a device only for pictures.",
        _MODEL,
        *_CACHE_CONTENT,
    ),
    _Command("list", "cache.list_caches", "List the stored caches.", "cache_dir", _JSON),
    _Command(
        "verify",
        "cache.verify",
        "Check every cache's checksums, and with MODEL say why one would miss.\n\n"
        "With a system prompt, show where each cache parts from it. The status is 1 if a cache is damaged, "
        "if there are caches and none suits, or if the named directory cannot be read.",
        _OPTIONAL_MODEL,
        _JSON,
        "adapter",
        *_SYSTEM,
        _LOADING,
    ),
    _Command(
        "rm",
        "cache.rm",
        "Remove caches by name, by id, or by the start of an id.",
        Argument(["ids"], nargs=-1),
        Option(["--all"], is_flag=True, help="Remove every cache."),
        "cache_dir",
        _JSON,
    ),
    _Command(
        "import",
        "cache.import_folder",
        "Store one of the vendor's cache folders, once it is proven to be MODEL's.",
        _MODEL,
        _FOLDER,
        _LOADING,
    ),
    _Command(
        "export",
        "cache.export_folder",
        "Write a system prompt's cache as a folder for the vendor's programs.",
        _MODEL,
        _FOLDER,
        Option(["--format"], type=click.Choice(["cpp", "python"]), required=True, help="Which program reads it."),
        Option(["--id"], help="The stored cache to export, if there are several."),
        *_SYSTEM,
        _LOADING,
    ),
]

_COMMANDS = [
    _Command("chat", "chat.chat", _CHAT, _OPTIONAL_MODEL, *_ANSWERING, *_LOGS),
    _Command("run", "chat.chat", "The same as chat.", _OPTIONAL_MODEL, *_ANSWERING, *_LOGS),
    _Command(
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
    _Command(
        "batch",
        "batch.batch",
        "Answer each row of a file. IN is JSON Lines, a JSON array or CSV, and - is standard input.",
        _MODEL,
        _SOURCE,
        Option(["-o", "--output"], required=True, type=_FILE, help="The results. An unfinished file is resumed."),
        Option(["--restart"], is_flag=True, help="Overwrite the output instead of resuming."),
        Option(["--resume-anyway"], is_flag=True, help="Resume although the model or flags may have changed."),
        "parallel",
        _RAW,
        *_ANSWERING,
        *_LOGS,
    ),
    _Command(
        "embed",
        "embed.embed",
        "Turn a file of texts or pictures into vectors.\n\n"
        'IN has one text on each line. If its name ends in .jsonl, .json, .csv or .tsv, each row has a "text", '
        'an "image" or both.',
        _MODEL,
        _SOURCE,
        Option(["-o", "--output"], required=True, type=_FILE, help="The vectors, as a .jsonl or .npy file."),
        Option(["--restart"], is_flag=True, help="Begin again instead of resuming an interrupted run."),
        Option(["--instruction"], help="The task that the texts are queries for. Leave it out for documents."),
        Option(["--dimensions"], type=_COUNT, metavar="N", help="Keep the first N numbers of each vector."),
        Option(["--truncate"], is_flag=True, help="Cut a text that is too long, instead of refusing it."),
        _ENCODING,
        _EMBEDDING,
    ),
    _Command(
        "transcribe",
        "transcribe.transcribe",
        "Write down what is said in recordings.\n\nWithout MODEL, whisper-tiny is fetched and runs on the simulator.",
        Argument(["arguments"], metavar="[MODEL] FILE...", type=_ModelName("file"), nargs=-1, required=True),
        Option(["--format"], type=click.Choice(["text", "json", "srt", "vtt"]), default="text", show_default=True),
        Option(["-o", "--output-dir"], type=_FILE, help="Write a file for each recording into this folder."),
        Option(["--language"], metavar="CODE", help="Such as en or zh. Without it, the language is detected."),
        Option(["--prompt"], help="Names and other words to expect."),
        Option(["--translate"], is_flag=True, help="Write English, whatever is spoken."),
        *("backend", "build", "devices", "device_memory", "weights", "skip_check"),
    ),
    _Command(
        "serve",
        "serve.serve",
        "Serve models over HTTP. Several take turns on a full device. Sampling flags set the defaults.",
        Argument(["sources"], metavar="[MODEL]...", type=_MODEL_NAME, nargs=-1),
        Option(["--models"], type=_FILE, metavar="FILE", help="A TOML file with each model's name, flags and prompt."),
        Option(["--host"], default="127.0.0.1", show_default=True, help="0.0.0.0 lets the whole network in."),
        Option(["--port"], type=click.IntRange(0, 65535), default=8000, show_default=True),
        Option(["--api-key"], help="Require this bearer token. Also AXLLM_API_KEY."),
        Option(["--allow-host"], multiple=True, metavar="NAME", help="Answer to this host name. Can be repeated."),
        Option(["--allow-origin"], multiple=True, metavar="URL", help="Let this site's pages in. Can be repeated."),
        Option(["--wyoming"], type=click.IntRange(0, 65535), metavar="PORT", help="Transcribe for Home Assistant too."),
        Option(["--wyoming-allow"], multiple=True, metavar="ADDRESS", help="Who may use that port. Can be repeated."),
        "parallel",
        Option(["--max-queue"], type=click.IntRange(0), default=32, show_default=True, help="How many more may wait."),
        Option(["--lora"], multiple=True, metavar="NAME=FOLDER", help="Offer clients an adapter. Can be repeated."),
        *_LOGS,
        *_ANSWERING,
    ),
    click.Group("cache", _CACHE_COMMANDS, help="Build, list, verify and convert stored prompt caches."),
    _Command(
        "pull",
        "downloads.pull",
        "Download a model. One build is fetched, into ./models if that exists, and its folder is printed.",
        Argument(["repo"]),
        *("build", "encoder", "final_norm"),
    ),
    _Command("list", "downloads.list_models", "List the models on this machine.", _JSON),
    _Command(
        "rm",
        "downloads.rm",
        "Delete downloaded models, after asking. Your own files stay.",
        _MODELS,
        Option(["-y", "--yes"], is_flag=True, help="Do not ask."),
    ),
    _Command(
        "inspect",
        "describe.inspect",
        "Describe a model: files, tokenizer, groups, limits and memory.",
        _MODEL,
        _JSON,
        _LOADING,
    ),
    _Command(
        "doctor",
        "doctor.doctor",
        "Test the driver, and MODEL on it. Send us this report when something is wrong.",
        _OPTIONAL_MODEL,
        Option(["--reference"], metavar="CHECKPOINT", help="Compare each compiled layer with this checkpoint."),
        _JSON,
        _LOADING,
    ),
    _Command(
        "bench",
        "bench.bench",
        "Measure load time, first token, decode speed and memory.",
        _MODEL,
        Option(["--prompt-tokens"], metavar="N,N", default="", help="Prompt lengths (32,128,512,1024)."),
        Option(["--output-tokens"], type=_COUNT, default=32, show_default=True, help="The reply's length."),
        Option(["--dataset"], type=_FILE, help="Measure the requests in a batch file instead."),
        Option(["--audio"], type=_FILE, help="For a speech model: the recording to transcribe."),
        Option(["--runs"], type=_COUNT, default=5, show_default=True),
        Option(["--warmup"], type=click.IntRange(0), default=1, show_default=True),
        Option(["--concurrency"], type=_COUNT, default=1, show_default=True, help="How many clients send requests."),
        "parallel",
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
