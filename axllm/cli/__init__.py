"""The `axllm` command. Its modules import little at the top, so that help and completion are quick."""

import io
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from types import FrameType

import click

import axllm

# Each command's module and function, and its line in `axllm --help`.
_COMMANDS = {
    "chat": ("run.chat", "Chat in the terminal."),
    "run": ("run.run", "The same as chat."),
    "generate": ("run.generate", "Answer one prompt."),
    "batch": ("run.batch", "Answer each row of a file."),
    "embed": ("embed.embed", "Turn a file of texts into vectors."),
    "serve": ("serve.serve", "Serve models over HTTP."),
    "cache": ("cache.cache", "Build, list, verify and convert stored prompt caches."),
    "pull": ("downloads.pull", "Download a model."),
    "list": ("downloads.list_models", "List the models on this machine."),
    "rm": ("downloads.rm", "Delete downloaded models."),
    "inspect": ("models.inspect", "Describe a model."),
    "doctor": ("models.doctor", "Test the driver, and a model on it."),
    "bench": ("bench.bench", "Measure speed and memory."),
}


class _LazyCommands(Mapping[str, click.Command]):
    """A command's module is imported only when the command is used."""

    def __getitem__(self, name: str) -> click.Command:
        location, _ = _COMMANDS[name]
        module, function = location.split(".")
        command: click.Command = getattr(import_module(f"axllm.cli.{module}"), function)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


class _LazyGroup(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(
    cls=_LazyGroup,
    commands=_LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(axllm.__version__, prog_name="axllm (pyaxllm)")
def cli() -> None:
    """Run language models on Axera NPUs, or on a CPU simulator.

    MODEL is a folder, a name that `axllm list` shows, or a Hugging Face id.
    """


def _terminate(number: int, frame: FrameType | None) -> None:
    # Unwinding releases the device. Python runs this between driver calls, never in the middle of a load.
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _fail(message: str, status: int) -> int:
    from axllm.cli.terminal import printable

    print(f"Error: {printable(message)}", file=sys.stderr)
    return status


def _run() -> int:
    try:
        return cli.main(prog_name="axllm", standalone_mode=False) or 0
    except click.UsageError as error:
        if error.ctx and error.format_message().startswith("Usage:"):  # a group without a command
            print(error.format_message(), file=sys.stderr)
            return 2
        return _fail(f"{error.format_message()} See '{error.ctx.command_path if error.ctx else 'axllm'} --help'.", 2)
    except (click.Abort, KeyboardInterrupt):
        return 130
    except axllm.AxllmError as error:
        return _fail(str(error), 1)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)


def main() -> None:
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace"), (sys.stderr, "replace")):
        if isinstance(stream, io.TextIOWrapper):  # boards often run with LANG=C
            stream.reconfigure(encoding="utf-8", errors=errors)
    for name in ("SIGTERM", "SIGHUP"):
        with suppress(AttributeError):
            if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # as under nohup
                signal.signal(getattr(signal, name), _terminate)
    # After each layer the scheduler needs the GIL back, and by default a busy thread keeps it for 5 ms.
    sys.setswitchinterval(0.0002)
    sys.exit(_run())
