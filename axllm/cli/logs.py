"""The commands' log. The library and the server write to standard loggers, and loguru writes out their records.

A record may carry `fields`, a dict that goes into its line, and `error_text`, which can quote a prompt.
"""

import json
import logging
import os
import re
import select
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from axllm.base.errors import DeviceError, InputError
from axllm.base.results import Reply
from axllm.base.stats import log_fields

FILE_SIZE = 2 << 20
OLD_FILES = 3
BURST = 100  # lines that report no model's work; after so many, one a second is kept
MAX_VALUE = 2000  # characters

_ROTATED = re.compile(r"\.\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_\d{6}")  # what loguru adds to an old file's name
_WORD = re.compile(r"[\w./:@+-]+")


def log_reply(reply: Reply) -> None:
    total = reply.stats.queue_time + reply.stats.total_time
    fields = log_fields(reply.usage, reply.stats) | {"total_seconds": total}
    logging.getLogger(__name__).info("Reply", extra={"fields": fields})


@contextmanager
def writing(level: str, as_json: bool, file: Path | None, error_text: bool) -> Iterator[None]:
    from loguru import logger as output

    output.remove()
    plain: dict[str, Any] = {"format": "{message}", "level": 0, "colorize": False, "catch": False}
    stderr = _Stderr()
    if file is None:
        output.add(stderr.write, **plain)
    elif file.exists() and not file.is_file():
        raise InputError(f"--log-file must be an ordinary file, since it is renamed when full. {file} is not.")
    else:
        name = str(file).replace("{", "{{").replace("}", "}}")  # loguru takes it as a template
        output.add(name, rotation=FILE_SIZE, retention=_delete_old_files, encoding="utf-8", **plain)
    disk = _InBackground(output.log)
    handler = _Handler(disk.write if file else output.log, as_json, error_text, stderr)
    handler.setLevel(level.upper())
    logging.getLogger("axllm").setLevel(level.upper())
    logging.captureWarnings(True)
    loggers = [logging.getLogger(name) for name in ("axllm", "uvicorn", "asyncio", "py.warnings")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        logging.captureWarnings(False)
        handler.report_left_out()
        disk.thread.shutdown()
        with suppress(OSError):  # the warning has been given
            output.remove()


class _InBackground:
    """So that no request waits for a slow disk. loguru's `enqueue` would print a traceback for each line that fails."""

    def __init__(self, write: Callable[[str, str], None]) -> None:
        self.thread = ThreadPoolExecutor(1, "axllm-log")
        self._write, self._has_failed = write, False

    def write(self, level: str, line: str) -> None:
        self.thread.submit(self._try_write, level, line)

    def _try_write(self, level: str, line: str) -> None:
        try:
            self._write(level, line)
        except (OSError, ValueError) as error:  # such as a full disk; later lines may get through again
            if not self._has_failed:
                print(f"Warning: The log cannot be written: {error}.", file=sys.stderr)
            self._has_failed = True


class _Stderr:
    """Never waits, since stderr may be a pipe that nobody reads."""

    def __init__(self) -> None:
        self._unwritten = b""

    def write(self, text: str) -> None:
        self._unwritten += text.encode()
        self.flush()

    def flush(self) -> bool:
        """Returns whether the reader has taken everything."""
        with suppress(OSError):  # such as a full disk; later lines may get through again
            while self._unwritten and select.select([], [sys.stderr], [], 0)[1]:
                written = os.write(sys.stderr.fileno(), self._unwritten[: select.PIPE_BUF])
                self._unwritten = self._unwritten[written:]
        return not self._unwritten


def _delete_old_files(similar: list[str]) -> None:
    """loguru offers every file with a similar name. For a log named `axllm`, that includes `axllm.env`."""
    rotated = [path for path in similar if _ROTATED.search(os.path.basename(path))]
    for path in sorted(rotated, key=os.path.getmtime)[:-OLD_FILES]:
        os.remove(path)


class _Allowance:
    """A token bucket of lines."""

    def __init__(self) -> None:
        self._lines, self._last_time = float(BURST), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._lines = min(BURST, self._lines + now - self._last_time)
        self._last_time = now
        if self._lines < 1:
            return False
        self._lines -= 1
        return True


class _Handler(logging.Handler):
    """Turns a record into one line, and leaves lines out while they come too fast."""

    def __init__(self, write: Callable[[str, str], None], as_json: bool, error_text: bool, stderr: _Stderr) -> None:
        super().__init__()
        self._write, self._as_json, self._error_text, self._stderr = write, as_json, error_text, stderr
        # One for each level, so that a flood of refusals cannot hide a failure.
        self._allowances: defaultdict[int, _Allowance] = defaultdict(_Allowance)
        self._left_out = 0

    def emit(self, record: logging.LogRecord) -> None:
        fields = getattr(record, "fields", {})
        allowed = "prompt_tokens" in fields or self._allowances[record.levelno].take()
        if not allowed or not self._stderr.flush():
            self._left_out += 1
            return
        self.report_left_out()
        message = record.getMessage().strip()
        if not record.name.startswith("axllm"):
            message = message.partition("\n")[0]  # asyncio goes on to print objects, which can hold a prompt
        self._put(record.levelname, message, fields | self._error_fields(record))

    def _error_fields(self, record: logging.LogRecord) -> dict[str, Any]:
        error = record.exc_info[1] if record.exc_info else None
        text = str(error) if error else getattr(record, "error_text", None)
        fields = {}
        if error:
            fields["exception"] = type(error).__name__
        if text and (self._error_text or isinstance(error, DeviceError)):  # a driver never sees a prompt's text
            fields["error_text"] = text
        if error and not isinstance(error, DeviceError):
            frames = traceback.extract_tb(error.__traceback__)[-12:]
            places = (f"{Path(frame.filename).name}:{frame.lineno} {frame.name}" for frame in frames)
            fields["stack"] = "Traceback: " + " > ".join(places)
        return fields

    def report_left_out(self) -> None:
        if self._left_out:
            self._put("WARNING", "Lines came too fast, and some were left out", {"lines": self._left_out})
            self._left_out = 0

    def _put(self, level: str, message: str, fields: dict[str, Any]) -> None:
        now = datetime.now().astimezone().isoformat(timespec="milliseconds")
        entry = {"time": now, "level": level, "message": message} | fields
        entry = {name: _shorten(value) for name, value in entry.items() if value is not None}
        self._write(level, _escape(json.dumps(entry, ensure_ascii=False) if self._as_json else _text_line(entry)))


def _shorten(value: Any) -> Any:
    if isinstance(value, str):
        return value[:MAX_VALUE]
    return round(value, 4) if isinstance(value, float) else value


def _escape(line: str) -> str:
    """Line breaks of every kind, terminal codes and direction marks become JSON's escapes."""
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in line)


def _text_line(entry: dict[str, Any]) -> str:
    words = [entry.pop("time"), entry.pop("level"), entry.pop("message")]
    for name, value in entry.items():
        words.append(f"{name}={value if _WORD.fullmatch(str(value)) else json.dumps(value, ensure_ascii=False)}")
    return " ".join(words)
