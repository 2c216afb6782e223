"""Where a chat's lines come from: a terminal or a pipe."""

import re
import sys
import termios
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from axllm.base.errors import AxllmError, InputError
from axllm.base.files import user_cache_dir
from axllm.cli.terminal import note

QUOTES = '"""'
_BLOCK = re.compile(r'\s*(/(?:set\s+)?system\s+)?"""(.*)', re.DOTALL)
_PASTE_ON, _PASTE_OFF = "\x1b[?2004h", "\x1b[?2004l"  # while it is on, the terminal marks what is pasted


@contextmanager
def holding_keys() -> Iterator[None]:
    """Keys that are typed while the model works wait for the next prompt, unseen and unchanged. Ctrl-C still works."""
    if not sys.stdin.isatty():
        yield
        return
    usual = termios.tcgetattr(sys.stdin)
    input_modes, output_modes, control_modes, local_modes, *rest = usual
    input_modes &= ~termios.ICRNL
    local_modes &= ~(termios.ECHO | termios.ICANON)
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, [input_modes, output_modes, control_modes, local_modes, *rest])
        _tell_terminal(_PASTE_ON)
        yield
    finally:
        with suppress(termios.error, OSError):  # the terminal may have hung up
            termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)
            _tell_terminal(_PASTE_OFF)


def _tell_terminal(code: str) -> None:
    if sys.stderr.isatty():
        print(code, end="", file=sys.stderr, flush=True)


class Keyboard:
    """A line editor with history. `on_change` gets the first line of a message as it grows, and None at its end."""

    def __init__(self, commands: Iterable[str], on_change: Callable[[str | None], None]) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.completion import WordCompleter
        from prompt_toolkit.history import FileHistory
        from prompt_toolkit.output import create_output

        history, path = None, user_cache_dir() / "history"
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            history = FileHistory(str(path))
        self._session: PromptSession[str] = PromptSession(
            history=history,
            completer=WordCompleter([f"/{name}" for name in commands], sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            output=create_output(sys.stderr),
        )
        self._on_change, self._in_block = on_change, False
        self._session.default_buffer.on_text_changed += lambda buffer: self._changed(buffer.text)

    def _changed(self, text: str) -> None:
        self._on_change(None if self._in_block or _BLOCK.match(text) else text)

    def _read_line(self, in_block: bool) -> str | None:
        """None at Ctrl-D."""
        self._in_block = in_block
        try:
            return self._session.prompt("... " if in_block else "> ")
        except EOFError:
            return None
        finally:
            self._on_change(None)
            _tell_terminal(_PASTE_ON)  # the editor switches it off

    def entries(self) -> Iterator[tuple[str, bool]]:
        while True:
            try:
                yield from read_entries(self._read_line, is_typed=True)
                return
            except KeyboardInterrupt:
                note("Ctrl-D or /quit leaves.")


def read_entries(read_line: Callable[[bool], str | None], is_typed: bool) -> Iterator[tuple[str, bool]]:
    """Each line, or the lines between triple quotes as one. With it comes whether it may be a command."""
    while (line := read_line(False)) is not None:
        block = _BLOCK.fullmatch(line)
        if not block or (QUOTES in block[2] and not _is_closed(block[2])):  # as in: """Hi""" is a docstring?
            yield line, True
            continue
        command, lines = block[1] or "", [block[2]]
        while not _is_closed(lines[-1]) and (more := read_line(True)) is not None:
            lines.append(more)
        if _is_closed(lines[-1]):
            yield command + "\n".join(lines).rstrip().removesuffix(QUOTES).strip("\n"), bool(command)
        elif is_typed:
            note(f"There was no closing {QUOTES}, so the message was not sent.")
        else:
            raise InputError(f"The input ended with no closing {QUOTES}, so that message was not sent.")


def _is_closed(text: str) -> bool:
    return text.rstrip().endswith(QUOTES)


_PAUSE = 0.3  # seconds without a key; a pass at every key would only be in the way when Enter comes


class ReadAhead:
    """All the work is in a thread of its own, so a key never waits for the tokenizer or the device."""

    def __init__(self, prefill: Callable[[str, threading.Event], object]) -> None:
        self._prefill = prefill
        self._thread = ThreadPoolExecutor(1, "axllm-read-ahead")
        self._outdated = threading.Event()

    def update(self, text: str | None) -> None:
        """Drop the work on the earlier text. What has been read of it stays in the cache."""
        self._outdated.set()
        if text:
            self._outdated = threading.Event()
            self._thread.submit(self._read, text, self._outdated)

    def _read(self, text: str, outdated: threading.Event) -> None:
        if not outdated.wait(_PAUSE):
            with suppress(AxllmError):  # sending the message will report it
                self._prefill(text, outdated)
