"""The commands' log. The library and the server write to standard loggers, whose records become lines here.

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
    output = _File(file) if file else _Stderr()
    handler = _Handler(output.write, as_json, error_text)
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
        output.close()


class _File:
    """Written in a thread, so that no request waits for a slow disk. loguru's `enqueue` prints a traceback a line."""

    def __init__(self, path: Path) -> None:
        from loguru import logger

        if path.exists() and not path.is_file():
            raise InputError(f"--log-file must be an ordinary file, since it is renamed when full. {path} is not.")
        name = str(path).replace("{", "{{").replace("}", "}}")  # loguru takes it as a template
        logger.remove()
        logger.add(name, format="{message}", catch=False, rotation=FILE_SIZE, retention=_delete_old, encoding="utf-8")
        self._logger, self._has_failed = logger, False
        self._thread = ThreadPoolExecutor(1, "axllm-log")

    def write(self, line: str) -> bool:
        self._thread.submit(self._try_write, line)
        return True

    def _try_write(self, line: str) -> None:
        try:
            self._logger.info(line)
        except (OSError, ValueError) as error:  # such as a full disk; later lines may get through again
            if not self._has_failed:
                print(f"Warning: The log cannot be written: {error}.", file=sys.stderr)
            self._has_failed = True

    def close(self) -> None:
        self._thread.shutdown()
        with suppress(OSError):  # the warning has been given
            self._logger.remove()


def _delete_old(similar: list[str]) -> None:
    """loguru offers every file with a similar name. For a log named `axllm`, that includes `axllm.env`."""
    rotated = [path for path in similar if _ROTATED.search(os.path.basename(path))]
    for path in sorted(rotated, key=os.path.getmtime)[:-OLD_FILES]:
        os.remove(path)


class _Stderr:
    """Never waits, since stderr may be a pipe that nobody reads."""

    _unwritten = b""

    def write(self, line: str) -> bool:
        """Takes no line until the reader has had the one before."""
        if self._unwritten and not self.flush():
            return False
        self._unwritten = f"{line}\n".encode()
        self.flush()
        return True

    def flush(self) -> bool:
        with suppress(OSError):  # such as a full disk; later lines may get through again
            while self._unwritten and select.select([], [sys.stderr], [], 0)[1]:
                written = os.write(sys.stderr.fileno(), self._unwritten[: select.PIPE_BUF])
                self._unwritten = self._unwritten[written:]
        return not self._unwritten

    close = flush


class _Handler(logging.Handler):
    """Turns a record into one line, and leaves lines out while they come too fast."""

    def __init__(self, write: Callable[[str], bool], as_json: bool, error_text: bool) -> None:
        super().__init__()
        self._write, self._as_json, self._error_text = write, as_json, error_text
        # Each level has a token bucket, as (lines, time), so that a flood of refusals cannot hide a failure.
        self._buckets: dict[int, tuple[float, float]] = {}
        self._left_out = 0

    def emit(self, record: logging.LogRecord) -> None:
        fields = getattr(record, "fields", {})
        if not fields.keys() & {"prompt_tokens", "audio_seconds"} and not self._take_token(record.levelno):
            self._left_out += 1
            return
        self.report_left_out()
        message = record.getMessage().strip()
        if not record.name.startswith("axllm"):
            message = message.partition("\n")[0]  # asyncio goes on to print objects, which can hold a prompt
        if not self._put(record.levelname, message, fields | self._error_fields(record)):
            self._left_out += 1

    def _take_token(self, level: int) -> bool:
        now = time.monotonic()
        lines, then = self._buckets.get(level, (BURST, now))
        lines = min(BURST, lines + now - then)
        self._buckets[level] = (lines - 1 if lines >= 1 else lines, now)
        return lines >= 1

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
        message = "Lines came too fast, and some were left out"
        if self._left_out and self._put("WARNING", message, {"lines": self._left_out}):
            self._left_out = 0

    def _put(self, level: str, message: str, fields: dict[str, Any]) -> bool:
        now = datetime.now().astimezone().isoformat(timespec="milliseconds")
        entry = {"time": now, "level": level, "message": message[:MAX_VALUE]}
        words = list(entry.values())
        for name, value in fields.items():
            if isinstance(value, str | float):
                value = value[:MAX_VALUE] if isinstance(value, str) else round(value, 4)
            if value is not None:
                entry[name] = value
                shown = value if _WORD.fullmatch(str(value)) else json.dumps(value, ensure_ascii=False)
                words.append(f"{name}={shown}")
        line = json.dumps(entry, ensure_ascii=False) if self._as_json else " ".join(words)
        if not line.isprintable():  # line breaks of every kind, terminal codes and direction marks
            line = "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in line)
        return self._write(line)
