"""Answer a file of requests, many rows at once. The output follows the input's order, so it is its own checkpoint."""

import fcntl
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any, BinaryIO, NamedTuple

from axllm.api.llm import LLM
from axllm.api.loaded import engine_of
from axllm.api.stream import Stream
from axllm.api.task_stream import start_together
from axllm.decoding.results import Choice, Reply
from axllm.decoding.stats import Totals
from axllm.errors import InputError, ModelError
from axllm.files import json_line, naming_full_disk
from axllm.inputs.pictures import Picture
from axllm.jobs.batch_lines import is_from, origin_of
from axllm.jobs.batch_record import Record, check_record, describe_run, describe_settings, read_record, replacing_record
from axllm.jobs.reply_log import log_reply
from axllm.jobs.row_files import RowFile
from axllm.jobs.rows import Row

# Rows in flight for each that may run, so that the device has work while one long reply holds up the output.
_ROWS_PER_PLACE = 4
_ERROR_LINE_END = re.compile(rb'", "line": \d+}\s*$')
_ROW_ERRORS = (InputError, ModelError)  # these fail one row; any other stops the batch


def _outcome(choice: Choice) -> dict[str, Any]:
    fields = asdict(choice)
    extras = {key: fields[key] for key in ("reasoning", "tool_calls", "logprobs", "cumulative_logprob") if fields[key]}
    return {"predict": choice.text, "finish_reason": choice.finish_reason} | extras


class _InFlight(NamedTuple):
    origin: dict[str, Any]
    line: int
    stream: Stream | str  # or why the row has none

    def result(self) -> Reply:
        if isinstance(self.stream, str):
            raise InputError(self.stream)
        return self.stream.result()


def _prepare(origin: dict[str, Any], row: Row, open_stream: Callable[[Row], Stream]) -> _InFlight:
    try:
        return _InFlight(origin, row.line, open_stream(row))
    except _ROW_ERRORS as error:
        return _InFlight(origin, row.line, str(error))
    except MemoryError:  # pictures are decoded here, and resuming would only stop at the same one
        return _InFlight(origin, row.line, "The row or its pictures are too large for the memory that is free.")


def _run_ahead(rows: Iterator[_InFlight], size: int) -> Generator[_InFlight, None, None]:
    """Yields the rows in order, with `size` of them started. Closing it cancels those."""
    window: deque[_InFlight] = deque()
    try:
        while True:
            new = list(islice(rows, size - len(window)))
            window.extend(new)
            start_together([row.stream for row in new if isinstance(row.stream, Stream)])
            if not window:
                return
            yield window[0]
            window.popleft()
    finally:
        for row in window:
            if isinstance(row.stream, Stream):
                row.stream.cancel()


class Batch:
    def __init__(
        self, source: Path, target: Path, restart: bool, encoding: str | None = None, resume_anyway: bool = False
    ) -> None:
        """Checks both files before any model is loaded, and changes neither."""
        self._source = RowFile(source, encoding)
        self._source.check_output(target)
        self._target, self._restart, self._resume_anyway = target, restart, resume_anyway
        self.total = sum(1 for _ in self._source.rows())
        self.first_error: str | None = None  # of this run
        self.totals = Totals()
        self._seconds = 0.0
        self._find_resume_point()
        if self.done and not resume_anyway:
            read_record(target)

    @property
    def tokens_per_second(self) -> float:
        """Of this run's replies together, by the clock."""
        return self.totals.sums["completion_tokens"] / self._seconds if self._seconds else 0.0

    def _find_resume_point(self) -> None:
        self.done = self.errors = self._good_bytes = 0
        if self._restart or not self._target.is_file():
            return
        rows = self._source.rows()
        with open(self._target, "rb") as file:
            for line in file:
                row = next(rows, None)
                if not (row and is_from(line, self.done, row)):
                    raise InputError(
                        f"{self._target} exists, and its line {self.done + 1} is not from {self._source.name}. "
                        "Name another output, or pass --restart to overwrite it."
                    )
                if line.endswith(b"\n"):  # else an interruption cut it, and the row is run again
                    self.done, self._good_bytes = self.done + 1, self._good_bytes + len(line)
                    self.errors += bool(_ERROR_LINE_END.search(line[-40:]))

    def run(
        self,
        llm: LLM,
        options: Mapping[str, Any],
        system: str | None,
        raw: bool,
        pictures: Sequence[Picture] = (),
        settings: Mapping[str, Any] | None = None,
    ) -> Iterator[int]:
        """Yields the number of rows that are done. A device error stops it, so that resuming tries that row again."""
        engine = engine_of(llm)
        engine.requests.check(options)  # a bad flag is the command's error, not every row's
        record = describe_run(engine, options, system, raw, pictures) | describe_settings(settings or {})

        def open_stream(row: Row) -> Stream:
            return row.stream(llm, options, system, raw, pictures)

        with self._open_output(record) as file:
            began = perf_counter()
            remaining = islice(enumerate(self._source.rows()), self.done, None)
            prepared = (_prepare(origin_of(place, row), row, open_stream) for place, row in remaining)
            with closing(_run_ahead(prepared, _ROWS_PER_PLACE * engine.parallel)) as rows:
                for row in rows:
                    file.write(json_line(row.origin | self._answer(row)))
                    file.flush()
                    self.done += 1
                    self._seconds = perf_counter() - began
                    yield self.done

    @contextmanager
    def _open_output(self, record: Record) -> Iterator[BinaryIO]:
        """Locked, and cut back to its last whole line."""
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with naming_full_disk(self._target), open(self._target, "ab") as file:
            if self._target.is_file():
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError as error:
                    raise InputError(f"Another batch is writing {self._target}. Name another output.") from error
                self._find_resume_point()  # again: another batch may have ended while the model loaded
                if self.done and not self._resume_anyway:
                    check_record(self._target, record)
                with replacing_record(self._target, record):
                    file.truncate(self._good_bytes)
            yield file

    def _answer(self, row: _InFlight) -> dict[str, Any]:
        """Wait for a row, and count it. Returns what its output line adds to its origin."""
        try:
            reply = row.result()
        except _ROW_ERRORS as error:
            self.errors += 1
            problem = f"Line {row.line}: {error}"
            self.first_error = self.first_error or problem
            return {"error": problem, "line": row.line}
        self.totals.add(reply.usage, reply.stats)
        log_reply(reply)
        answer = _outcome(reply.choices[0]) | {"usage": asdict(reply.usage)}
        if len(reply.choices) > 1:
            answer["choices"] = list(map(_outcome, reply.choices))
        return answer
