"""Answer a file of requests, many rows at once. The output follows the input's order, so it is its own checkpoint."""

import difflib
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

import xxhash

from axllm.api.engine import Engine
from axllm.api.llm import LLM
from axllm.api.reply_log import log_reply
from axllm.api.stream import Stream
from axllm.base.errors import InputError, ModelError
from axllm.base.files import (
    atomic_write,
    encode_json,
    file_digest,
    json_line,
    naming_full_disk,
    read_json,
    sample_digest,
)
from axllm.base.options import OPTION_NAMES
from axllm.base.pictures import Picture
from axllm.base.results import Choice, Reply
from axllm.base.stats import Totals
from axllm.cli.rows import OPTION_KEYS, PICTURE_KEYS, Row, RowFile

_REPEATED = ("prompt", "messages", "system")
_RELEASED_OPTIONS = OPTION_KEYS - {"cache_salt", "continue_final_message"}
_ANSWER_KEYS = frozenset(
    {"predict", "finish_reason", "reasoning", "tool_calls", "cumulative_logprob", "usage", "choices", "error", "line"}
)


def origin_of(place: int, row: Row) -> dict[str, Any]:
    """The start of a row's line. Without an id of its own, a row has its place from 0."""
    try:
        fields, options, own = row.request()
    except InputError:
        return {"id": row.fields.get("id", place)}
    origin = _origin(place, fields, options, _REPEATED + PICTURE_KEYS)
    for key, value in own.items():
        name = key
        while name in _ANSWER_KEYS or (name != key and name in own):  # a user's 'error' must not pass for ours
            name = f"input_{name}"
        origin[name] = value
    return origin


def is_from(line: bytes, place: int, row: Row) -> bool:
    """Whether an output line, which may be cut short, is this row's."""
    return _begins_with(line, json_line(origin_of(place, row))) or any(
        _begins_with(line, encode_json(origin)) for origin in _released_origins(place, row.fields)
    )


def _origin(place: int, fields: dict[str, Any], options: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    origin = {"id": fields.get("id", place)} | {key: fields[key] for key in keys if fields.get(key) is not None}
    options = {key: value for key, value in options.items() if value is not None}
    return origin | ({"options": options} if options else {})


def _released_origins(place: int, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """As stored outputs have them: without the user's own keys, and with each key taken as it was spelled."""
    nested = fields["options"] if isinstance(fields.get("options"), dict) else {}
    options = {key: value for key, value in fields.items() if key in _RELEASED_OPTIONS}
    yield _origin(place, fields, options | nested, _REPEATED + PICTURE_KEYS)
    yield _origin(place, fields, options | nested, _REPEATED)  # on a text model
    # The first release knew fewer options, and listed the keys that only look like one as options too.
    known = _RELEASED_OPTIONS - {"thinking_budget", "parallel_tool_calls"}
    options = {
        key: value
        for key, value in fields.items()
        if key in known or difflib.get_close_matches(key, known & OPTION_NAMES, 1, 0.8)
    }
    yield _origin(place, fields, options | nested, _REPEATED)


def _begins_with(line: bytes, origin: bytes) -> bool:
    """A line that a power cut ended may be shorter than its origin, and be followed by zeros."""
    starts = [origin.rstrip().removesuffix(b"}") + answer for answer in (b', "predict": ', b', "error": ')]
    is_cut = not line.endswith(b"\n")
    return any(line.startswith(start) or (is_cut and start.startswith(line.rstrip(b"\0"))) for start in starts)


_SETTINGS = ("tokenizer", "max_context", "weights", "date", "encoder", "image_size")  # those that change answers
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
_WAYS_OUT = "Name another output, pass --restart to overwrite it, or pass --resume-anyway to keep its rows."
Record = dict[str, Any]


def describe_run(
    engine: Engine, given: Mapping[str, Any], system: str | None, raw: bool, pictures: Sequence[Picture]
) -> Record:
    """`given` has the options. A model counts by its content, so it may move between two runs."""
    model, adapter = engine.model, engine.requests.adapter(given.get("adapter"))
    templates = [model.tokenizer / name for name in _TEMPLATE_FILES]
    record = {**engine.defaults, **given, "speculate": None}  # drafts change only the speed
    record |= {
        "model": [sample_digest(path) for path in (*model.compiled, *model.weights, model.embeddings) if path],
        "template": [file_digest(path).hex() for path in templates if path.is_file()],
        "adapter": adapter and [sample_digest(path) for path in adapter.files],
        "system": model.system_prompt if system is None else system,
        "raw": raw or None,
        "image": [picture.digest.hex() for picture in pictures] or None,
    }
    return {name: _short(value) for name, value in record.items() if value is not None}


def describe_settings(settings: Mapping[str, Any]) -> Record:
    return {name: _short(str(settings[name])) for name in _SETTINGS if name in settings}


def _short(value: Any) -> Any:
    return value if isinstance(value, int | float) else xxhash.xxh3_64_hexdigest(encode_json(value))


def _path(output: Path) -> Path:
    output = output.resolve()
    return output.with_name(f".{output.name}.axllm")


def read_record(output: Path) -> Record:
    try:
        return dict(read_json(_path(output)))
    except (InputError, TypeError, ValueError) as error:
        raise InputError(
            f"Nothing tells which model and flags began {output}: its record {_path(output).name} "
            f"is missing or damaged. {_WAYS_OUT}"
        ) from error


def check_record(output: Path, record: Record) -> None:
    """Raises unless the output's rows were answered in the same way."""
    earlier = {"template": record["template"]} | read_record(output)  # older records have none
    names = sorted(name for name in earlier.keys() | record.keys() if earlier.get(name) != record.get(name))
    if names:
        changes = ", ".join(_change(name, earlier.get(name)) for name in names)
        raise InputError(f"{output} was begun with another {changes}. {_WAYS_OUT}")


def _change(name: str, earlier: Any) -> str:
    flag = {"model": "model", "system": "system prompt", "template": "chat template"}.get(
        name, f"--{name.replace('_', '-')}"
    )
    return f"{flag} ({earlier})" if isinstance(earlier, int | float) else flag


@contextmanager
def replacing_record(output: Path, record: Record) -> Iterator[None]:
    """The block runs only if the record could be written, and the record counts only once the block has run."""
    with atomic_write(_path(output), private=True) as file:
        file.write(encode_json(record, indent=1))
        file.flush()
        yield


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


def _run_ahead(engine: Engine, rows: Iterator[_InFlight], size: int) -> Generator[_InFlight, None, None]:
    """Yields the rows in order, with `size` of them started. Closing it cancels those."""
    window: deque[_InFlight] = deque()
    try:
        while True:
            new = list(islice(rows, size - len(window)))
            window.extend(new)
            engine.start([row.stream for row in new if isinstance(row.stream, Stream)])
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
        engine = llm.engine
        engine.check(options)  # a bad flag is the command's error, not every row's
        record = describe_run(engine, options, system, raw, pictures) | describe_settings(settings or {})

        def open_stream(row: Row) -> Stream:
            return row.stream(llm, options, system, raw, pictures)

        with self._open_output(record) as file:
            began = perf_counter()
            remaining = islice(enumerate(self._source.rows()), self.done, None)
            prepared = (_prepare(origin_of(place, row), row, open_stream) for place, row in remaining)
            with closing(_run_ahead(engine, prepared, _ROWS_PER_PLACE * engine.parallel)) as rows:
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
