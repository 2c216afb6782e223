"""The `axllm` command. commands.py lists the commands, and names the function that does the work of each."""

import gc
import io
import signal
import sys
from collections.abc import Sequence
from types import FrameType

import click

from axllm.base.errors import AxllmError


def main() -> None:
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace"), (sys.stderr, "replace")):
        if isinstance(stream, io.TextIOWrapper):  # boards often run with LANG=C
            stream.reconfigure(encoding="utf-8", errors=errors)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)
    gc.set_threshold(20_000)  # a start makes many objects and little garbage, so collecting often only delays it
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    from axllm.cli.commands import cli

    try:
        return cli.main(arguments, prog_name="axllm", standalone_mode=False) or 0
    except click.UsageError as error:
        if error.ctx and error.format_message().startswith("Usage:"):  # a group without a command
            print(error.format_message(), file=sys.stderr)
            return 2
        return _fail(f"{error.format_message()} See '{error.ctx.command_path if error.ctx else 'axllm'} --help'.", 2)
    except (click.Abort, KeyboardInterrupt):
        return 130
    except AxllmError as error:
        return _fail(str(error), 1)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)


def _terminate(number: int, frame: FrameType | None) -> None:
    # Unwinding releases the device. Python runs this between driver calls, never in the middle of a load.
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _fail(message: str, status: int) -> int:
    from axllm.cli.terminal import printable

    print(f"Error: {printable(message)}", file=sys.stderr)
    return status
