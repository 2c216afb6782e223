"""`axllm batch`: answer a file of requests, many rows at once.

The output follows the input's order, and each line begins by repeating its row. So the output itself tells where to
resume. A hidden record beside it tells which model and flags wrote it.
"""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any, BinaryIO

from axllm.api.engine import Engine
from axllm.api.stream import Stream
from axllm.base.errors import InputError, ModelError
from axllm.base.files import encode_json, file_digest, json_line, naming_full_disk, sample_digest
from axllm.base.results import Choice
from axllm.base.stats import Totals
from axllm.cli import terminal
from axllm.cli.flags import Flags, Prompting
from axllm.cli.logs import log_reply
from axllm.cli.resuming import Record, check_record, describe_run, go_on_after, lock, read_record, record_path
from axllm.cli.rows import OPTION_KEYS, PICTURE_KEYS, Row, RowFile

_REPEATED = ("prompt", "messages", "system")
_STORED_OPTIONS = OPTION_KEYS - {"cache_salt", "continue_final_message"}
_ANSWER_KEYS = frozenset(
    {"predict", "finish_reason", "reasoning", "tool_calls", "cumulative_logprob", "usage", "choices", "error", "line"}
)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
_WAYS_OUT = "Name another output, pass --restart to overwrite it, or pass --resume-anyway to keep its rows."
# Rows in flight for each that may run, so that the device has work while one long reply holds up the output.
_ROWS_PER_PLACE = 4
_ERROR_LINE_END = re.compile(rb'", "line": \d+}\s*$')
_ROW_ERRORS = (InputError, ModelError)  # these fail one row; any other stops the batch


def batch(flags: Flags) -> None:
    prompting = flags.prompting()
    job = Batch(flags.source, flags.output, flags.restart, flags.encoding, flags.resume_anyway)
    if job.done:
        terminal.note(f"Resuming after {job.done} of {job.total} rows.")
    with flags.load(prompting.pictures) as llm, terminal.progress_bar("Rows", note_every=100) as progress:
        began = perf_counter()
        for done in job.run(llm.engine, prompting, flags.settings()):
            if progress:
                progress(done, job.total)
        sums = job.totals.sums
        speed = sums["completion_tokens"] / (perf_counter() - began)
    terminal.note(
        f"{job.done}/{job.total} rows in {flags.output}, {job.errors} with errors · {speed:.1f} tokens/s"
        f" · {sums['cached_tokens']} of {sums['prompt_tokens']} prompt tokens reused"
    )
    if job.errors and job.errors == job.total:
        raise InputError(f"No row succeeded. {job.first_error or f'The errors are in {flags.output}.'}")
    if job.first_error:
        terminal.note(f"The first error: {job.first_error}")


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
        self._find_resume_point()
        if self.done and not resume_anyway:
            read_record(target, _WAYS_OUT)

    def _find_resume_point(self) -> None:
        self.done = self.errors = self._good_bytes = 0
        if self._restart or not self._target.is_file():
            return
        rows, has_record = self._source.rows(), record_path(self._target).exists()
        with open(self._target, "rb") as file:
            for line in file:
                row = next(rows, None)
                if not (row and is_from(line, self.done, row, has_record)):
                    raise InputError(
                        f"{self._target} exists, and its line {self.done + 1} is not from {self._source.name}. "
                        "Name another output, or pass --restart to overwrite it."
                    )
                if line.endswith(b"\n"):  # else an interruption cut it, and the row is run again
                    self.done, self._good_bytes = self.done + 1, self._good_bytes + len(line)
                    self.errors += bool(_ERROR_LINE_END.search(line[-40:]))

    def run(self, engine: Engine, prompting: Prompting, settings: Mapping[str, Any] | None = None) -> Iterator[int]:
        """Yields the number of rows that are done. A device error stops it, so that resuming tries that row again."""
        engine.check(prompting.options)  # a bad flag is the command's error, not every row's
        window: deque[tuple[Row, Stream | str]] = deque()  # each with its reply, or why it has none
        # A row's time must not run out in a queue of our own making.
        in_flight = engine.parallel * (1 if prompting.options.get("timeout") else _ROWS_PER_PLACE)
        with self._open_output(_describe_run(engine, prompting, settings or {})) as file:
            remaining = islice(self._source.rows(), self.done, None)
            try:
                while True:
                    room = in_flight - len(window)
                    new = [(row, _submit(engine, prompting, row)) for row in islice(remaining, room)]
                    window.extend(new)
                    engine.start([stream for _, stream in new if isinstance(stream, Stream)])
                    if not window:
                        return
                    row, stream = window[0]
                    file.write(json_line(origin_of(self.done, row) | self._answer(row, stream)))
                    file.flush()
                    window.popleft()
                    self.done += 1
                    yield self.done
            finally:
                for _, stream in window:
                    if isinstance(stream, Stream):
                        stream.cancel()

    @contextmanager
    def _open_output(self, record: Record) -> Iterator[BinaryIO]:
        """Locked, and cut back to its last whole line."""
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with naming_full_disk(self._target), open(self._target, "ab") as file:
            if self._target.is_file():
                lock(file, "batch")
                self._find_resume_point()  # again: another batch may have ended while the model loaded
                if self.done and not self._resume_anyway:
                    check_record(self._target, record, _WAYS_OUT)
                go_on_after(file, self._good_bytes, record)
            yield file

    def _answer(self, row: Row, stream: Stream | str) -> dict[str, Any]:
        """Wait for a row, and count it. Returns what its output line adds to its origin."""
        try:
            if isinstance(stream, str):
                raise InputError(stream)
            reply = stream.result()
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


def _submit(engine: Engine, prompting: Prompting, row: Row) -> Stream | str:
    """The row's reply, or why it has none."""
    try:
        return engine.submit(row.prepare(engine, prompting))
    except _ROW_ERRORS as error:
        return str(error)
    except MemoryError:  # pictures are decoded here, and resuming would only stop at the same one
        return "The row or its pictures are too large for the memory that is free."


def _outcome(choice: Choice) -> dict[str, Any]:
    fields = asdict(choice)
    extras = {key: fields[key] for key in ("reasoning", "tool_calls", "logprobs", "cumulative_logprob") if fields[key]}
    return {"predict": choice.text, "finish_reason": choice.finish_reason} | extras


def origin_of(place: int, row: Row) -> dict[str, Any]:
    """The start of a row's line. Without an id of its own, a row has its place from 0."""
    try:
        fields, options, own = row.sorted_keys()
    except InputError:
        return {"id": row.fields.get("id", place)}
    origin = _origin(place, fields, options, _REPEATED + PICTURE_KEYS)
    for key, value in own.items():
        name = key
        while name in _ANSWER_KEYS or (name != key and name in own):  # a user's 'error' must not pass for ours
            name = f"input_{name}"
        origin[name] = value
    return origin


def is_from(line: bytes, place: int, row: Row, has_record: bool) -> bool:
    """Whether an output line is this row's. Without a record only --resume-anyway goes on, so options do not count."""
    fields = row.fields
    nested = fields["options"] if isinstance(fields.get("options"), dict) else {}
    options = {key: value for key, value in fields.items() if key in _STORED_OPTIONS} | nested
    origins = [
        json_line(origin_of(place, row)),
        # Stored outputs may lack the user's own keys and the pictures, and have each key as it was spelled.
        encode_json(_origin(place, fields, options, _REPEATED + PICTURE_KEYS)),
        encode_json(_origin(place, fields, options, _REPEATED)),
    ]
    starts = [origin.rstrip()[:-1] + answer for origin in origins for answer in (b', "predict": ', b', "error": ')]
    if not has_record and fields.keys() & _REPEATED:
        starts.append(encode_json(_origin(place, fields, {}, _REPEATED))[:-1] + b", ")
    is_cut = not line.endswith(b"\n")  # a power cut may leave less than the origin, and zeros after it
    return any(line.startswith(start) or (is_cut and start.startswith(line.rstrip(b"\0"))) for start in starts)


def _origin(place: int, fields: dict[str, Any], options: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    origin = {"id": fields.get("id", place)} | {key: fields[key] for key in keys if fields.get(key) is not None}
    options = {key: value for key, value in options.items() if value is not None}
    return origin | ({"options": options} if options else {})


def _describe_run(engine: Engine, prompting: Prompting, settings: Mapping[str, Any]) -> Record:
    model, adapter = engine.model, engine.requests.adapter(prompting.options.get("adapter"))
    templates = [model.tokenizer / name for name in _TEMPLATE_FILES]
    record = {**engine.defaults, **prompting.options, "speculate": None, "timeout": None}  # both are about time
    record |= {
        "template": [file_digest(path).hex() for path in templates if path.is_file()],
        "adapter": adapter and [sample_digest(path) for path in adapter.files],
        "system": model.system_prompt if prompting.system is None else prompting.system,
        "raw": prompting.raw or None,
        "image": [picture.digest.hex() for picture in prompting.pictures] or None,
    }
    return describe_run(model, settings, record)
