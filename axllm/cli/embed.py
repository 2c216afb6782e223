"""`axllm embed`: turn texts or pictures into vectors, a block at a time. The output appears only once it is whole.

Until then the vectors also go to a partial file, from which an interrupted run resumes. Each block there begins with
a digest of its inputs and its vectors, so one that is cut, damaged or from other inputs is computed again.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from axllm.api.embedder import PICTURE_BLOCK, Embedder, Input, parse_input
from axllm.base.errors import InputError
from axllm.base.files import atomic_write, encode_json, json_line, naming_full_disk, sample_digest
from axllm.base.messages import Message
from axllm.base.tensors import Array
from axllm.cli import terminal
from axllm.cli.flags import Flags
from axllm.cli.resuming import Record, check_record, describe_run, go_on_after, lock, record_path
from axllm.cli.rows import JSON_SUFFIXES, PICTURE_KEYS, TABLE_SUFFIXES, Columns, Row, RowFile, is_absent, plain_key
from axllm.model.description import Progress

COLUMNS = Columns(main=("text", *PICTURE_KEYS), known=("id", "text"))
_BLOCK = 512  # texts in memory at once: enough that a block's last, partly filled pass hardly counts
_DECIMALS = 8  # all that a float32 component of a unit vector has to say
_DIGEST_BYTES = 16
_WAYS_OUT = "Name another output, or pass --restart to begin again."


def embed(flags: Flags) -> None:
    job = EmbedJob(flags.source, flags.output, flags.encoding, flags.restart)
    with flags.open_model(Embedder) as embedder, terminal.progress_bar("Texts", note_every=1000) as progress:
        width = job.run(embedder, flags.instruction, flags.dimensions, flags.truncate, progress, flags.settings())
    if job.resumed:
        terminal.note(f"Resumed with {job.resumed} vectors from an earlier run.")
    terminal.note(f"{job.total} vectors of {width} numbers in {flags.output}")


def _pictures_in(row: Row) -> list[Any]:
    values = [value for key, value in row.fields.items() if plain_key(key) in PICTURE_KEYS and value]
    return [source for value in values for source in (value if isinstance(value, list) else [value])]


class PartialFile:
    """Blocks of vectors, asked for in the input's order."""

    def __init__(self, file: BinaryIO, width: int) -> None:
        self._file, self._width = file, width

    def next_block(self, inputs: bytes, count: int) -> Array | None:
        """None unless it holds the vectors of these inputs next. Then it is cut there, for `append`."""
        start = self._file.tell()
        digest, data = self._file.read(_DIGEST_BYTES), self._file.read(count * self._width * 4)
        if digest == xxhash.xxh3_128_digest(inputs + data):
            return np.frombuffer(data, "<f4").reshape(count, self._width)
        self._file.seek(start)
        self._file.truncate()
        return None

    def append(self, inputs: bytes, vectors: Array) -> None:
        data = vectors.astype("<f4").tobytes()
        self._file.write(xxhash.xxh3_128_digest(inputs + data) + data)
        self._file.flush()


def _describe_run(embedder: Embedder, settings: Mapping[str, Any], flags: dict[str, Any]) -> Record:
    model, adapter = embedder.engine.model, embedder.engine.requests.adapter(None)
    others = {
        "backend": embedder.backend,
        "no_final_norm": "given" if settings.get("final_norm") is False else None,
        "encoder": [sample_digest(path) for path in model.encoders] or None,
        "adapter": adapter and [sample_digest(path) for path in adapter.files],
    }
    # Each block's token ids tell what these two have changed, if anything.
    counted = {name: value for name, value in settings.items() if name not in ("tokenizer", "max_context")}
    return describe_run(model, counted, flags | others)


class EmbedJob:
    def __init__(self, source: Path, target: Path, encoding: str | None = None, restart: bool = False) -> None:
        """Checks both names and every row before any model is loaded."""
        self._source, self._target = RowFile(source, encoding), target
        self._source.check_output(target)
        self._is_plain = self._source.suffix not in JSON_SUFFIXES + TABLE_SUFFIXES
        self._as_array = target.suffix.lower() == ".npy"
        if not self._as_array and target.suffix.lower() not in JSON_SUFFIXES:
            raise InputError(f"The output must be a .jsonl or .npy file, not {target}.")
        self._partial, self._restart = Path(f"{target}.partial"), restart
        self._source.check_output(self._partial)
        self.total = self.resumed = 0
        for row in self._rows():
            self.total += 1
            if self._is_plain and self._as_array and row.line != self.total:
                raise InputError(
                    f"{self._source.name}, line {self.total} is blank, so the later rows of {target} would not match "
                    "their lines. Delete the blank lines, or write a .jsonl file, whose rows have ids."
                )

    def run(
        self,
        embedder: Embedder,
        task: str | None,
        dimensions: int | None,
        truncate: bool,
        progress: Progress | None,
        settings: Mapping[str, Any] | None = None,
    ) -> int:
        """Writes the output, and returns the length of its vectors."""

        def encode(inputs: list[Input]) -> Array:
            return embedder.encode(
                inputs,
                instruction=task,
                dimensions=dimensions,
                truncate=truncate,
                progress=(lambda ready, _: progress(done + ready, self.total)) if progress else None,
            )

        def identify(one: Input) -> bytes:
            """By what the model reads, so a picture counts by its content and not by its name."""
            pictures = [picture.digest.hex() for picture in one.pictures] if isinstance(one, Message) else []
            return encode_json([embedder.render(one, instruction=task, truncate=truncate), pictures])

        done, takes_pictures = 0, embedder.engine.model.embeds_pictures
        width = int(encode([]).shape[1])  # a bad flag is the command's error, not the first row's
        for row in self._rows():  # so that a refused text is found before hours of passes, not after them
            try:
                embedder.render(self._input(row, takes_pictures), instruction=task, truncate=truncate)
            except InputError as error:
                raise self._bad_row(row, str(error)) from error
        record = _describe_run(embedder, settings or {}, {"instruction": task, "dimensions": width})
        with self._open_partial(record, width) as partial, atomic_write(self._target) as file:
            if self._as_array:
                header = {"descr": "<f4", "fortran_order": False, "shape": (self.total, width)}
                np.lib.format.write_array_header_1_0(file, header)
            rows = self._rows()
            while block := list(islice(rows, PICTURE_BLOCK if takes_pictures else _BLOCK)):
                inputs = [self._input(row, takes_pictures) for row in block]
                identity = b"".join(map(identify, inputs))
                if (vectors := partial.next_block(identity, len(block))) is None:
                    vectors = encode(inputs)
                    partial.append(identity, vectors)
                else:
                    self.resumed += len(block)
                self._write(file, block, vectors, done)
                done += len(block)
                if progress:
                    progress(done, self.total)
            if done != self.total:
                raise InputError(f"{self._source.name} changed while it was read. Run the command again.")
        return width

    @contextmanager
    def _open_partial(self, record: Record, width: int) -> Iterator[PartialFile]:
        """Locked, and removed once the output is whole."""
        path = self._partial
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)  # the output may be private
        with naming_full_disk(path), open(path, "a+b") as file:
            lock(file, "embed")
            kept = 0 if self._restart else path.stat().st_size
            if kept:
                check_record(path, record, _WAYS_OUT)
            go_on_after(file, kept, record)
            file.seek(0)
            yield PartialFile(file, width)
            record_file = record_path(path)
            path.unlink()  # first, since a partial file without its record would stop the next run
            record_file.unlink()

    def _rows(self) -> Iterator[Row]:
        """Rows that have a text or a picture. A bad one raises, since leaving it out would shift every later vector."""
        for row in self._source.lines() if self._is_plain else self._source.rows(COLUMNS):
            for key in list(row.fields):
                if plain_key(key) in COLUMNS.known and plain_key(key) not in row.fields:
                    row.fields[plain_key(key)] = row.fields.pop(key)
            text = row.fields.get("text")
            if row.problem or not (isinstance(text, str) or (text is None and _pictures_in(row))):
                raise self._bad_row(row, row.problem or "A row needs a 'text' that is a string, or an 'image'.")
            yield row

    def _input(self, row: Row, takes_pictures: bool) -> Input:
        """To a model for text alone, an 'image' beside a text is one more key that is passed on."""
        text, pictures = row.fields.get("text"), _pictures_in(row)
        if isinstance(text, str) and not (takes_pictures and pictures):
            return text
        return parse_input({"image": pictures, "text": text}, folder=row.folder)

    def _bad_row(self, row: Row, problem: str) -> InputError:
        return InputError(f"{self._source.name}, line {row.line}: {problem}")

    def _write(self, file: BinaryIO, rows: list[Row], vectors: Array, first_place: int) -> None:
        if self._as_array:
            file.write(vectors.astype("<f4").tobytes())
            return
        for place, (row, vector) in enumerate(zip(rows, vectors, strict=True), first_place):
            numbers = vector.astype(float).round(_DECIMALS).tolist()
            fields = {"id": None} | row.fields | {"embedding": numbers}
            if is_absent(fields["id"]):
                fields["id"] = row.line - 1 if self._is_plain else place
            file.write(json_line(fields))
