"""Writing to a terminal. Answers go to stdout and all else to stderr; neither passes on escape sequences."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without control characters, what is left of an escape sequence is plain text."""
    return text if text.isprintable() else _CONTROLS.sub("", text)


def say(text: str) -> None:
    try:
        sys.stdout.write(printable(text))
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(0) from None


def note(text: str, end: str = "\n") -> None:
    """On stderr, dimmed."""
    text = printable(text)
    sys.stderr.write((f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text) + end)
    sys.stderr.flush()


def print_json(value: Any) -> None:
    text = json.dumps(value, ensure_ascii=False)
    say(_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(x, overflow="fold") for x in headings), box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 1000, color_system=None)
    with console.capture() as captured:
        console.print(table)
    say("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"Warning: {printable(record.getMessage())}", file=sys.stderr)


_WARNINGS = _Warnings(logging.WARNING)


@contextmanager
def showing_messages(may_download: bool) -> Iterator[None]:
    """Warnings and download bars, which the library keeps to itself."""
    if may_download:
        from axllm.model import downloads

        downloads.show_bars = sys.stderr.isatty()
    logging.getLogger("axllm").addHandler(_WARNINGS)
    try:
        yield
    finally:
        hide_warnings()


def hide_warnings() -> None:
    logging.getLogger("axllm").removeHandler(_WARNINGS)


@contextmanager
def progress_bar(label: str, note_every: int = 0) -> Iterator[Callable[[int, int], None] | None]:
    """Gives a function of (done, total). Without a terminal it writes a line for each `note_every`, or is None."""
    noted, is_drawn = 0, False

    def write_line(done: int, total: int) -> None:
        nonlocal noted
        if done // note_every > noted:
            noted = done // note_every
            note(f"{done}/{total} {label.lower()}")

    def draw(done: int, total: int) -> None:
        nonlocal is_drawn
        is_drawn = done < total
        filled = 24 * done // max(total, 1)
        bar = f"\x1b[2m{label} {'━' * filled}{'·' * (24 - filled)} {done}/{total}\x1b[0m" if is_drawn else ""
        # The cursor stays at the line's start, so that a warning overwrites the bar.
        print(f"\r\x1b[K{bar}", end="\r", file=sys.stderr, flush=True)

    if not sys.stderr.isatty():
        yield write_line if note_every else None
        return
    try:
        yield draw
    finally:
        if is_drawn:
            draw(1, 1)
