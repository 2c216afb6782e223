"""`axllm embed`: turn texts or pictures into vectors, a block at a time. The output appears only once it is whole."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from axllm.api.embedder import PICTURE_BLOCK, Embedder, Input, parse_input
from axllm.base.errors import InputError
from axllm.base.files import atomic_write, json_line
from axllm.base.tensors import Array
from axllm.cli import terminal
from axllm.cli.flags import Flags
from axllm.cli.rows import JSON_SUFFIXES, PICTURE_KEYS, TABLE_SUFFIXES, Columns, Row, RowFile, is_absent, plain_key
from axllm.model.description import Progress

COLUMNS = Columns(main=("text", *PICTURE_KEYS), known=("id", "text"))
_BLOCK = 512  # texts in memory at once: enough that a block's last, partly filled pass hardly counts
_DECIMALS = 8  # all that a float32 component of a unit vector has to say


def embed(flags: Flags) -> None:
    job = EmbedJob(flags.source, flags.output, flags.encoding)
    with flags.open_model(Embedder) as embedder, terminal.progress_bar("Texts", note_every=1000) as progress:
        width = job.run(embedder, flags.instruction, flags.dimensions, flags.truncate, progress)
    terminal.note(f"{job.total} vectors of {width} numbers in {flags.output}")


def _pictures_in(row: Row) -> list[Any]:
    values = [value for key, value in row.fields.items() if plain_key(key) in PICTURE_KEYS and value]
    return [source for value in values for source in (value if isinstance(value, list) else [value])]


class EmbedJob:
    def __init__(self, source: Path, target: Path, encoding: str | None = None) -> None:
        """Checks both names and every row before any model is loaded."""
        self._source, self._target = RowFile(source, encoding), target
        self._source.check_output(target)
        self._is_plain = self._source.suffix not in JSON_SUFFIXES + TABLE_SUFFIXES
        self._as_array = target.suffix.lower() == ".npy"
        if not self._as_array and target.suffix.lower() not in JSON_SUFFIXES:
            raise InputError(f"The output must be a .jsonl or .npy file, not {target}.")
        self.total = 0
        for row in self._rows():
            self.total += 1
            if self._is_plain and self._as_array and row.line != self.total:
                raise InputError(
                    f"{self._source.name}, line {self.total} is blank, so the later rows of {target} would not match "
                    "their lines. Delete the blank lines, or write a .jsonl file, whose rows have ids."
                )

    def run(
        self, embedder: Embedder, task: str | None, dimensions: int | None, truncate: bool, progress: Progress | None
    ) -> int:
        """Writes the output, and returns the length of its vectors."""

        def encode(rows: list[Row]) -> Array:
            return embedder.encode(
                [self._input(row, takes_pictures) for row in rows],
                instruction=task,
                dimensions=dimensions,
                truncate=truncate,
                progress=(lambda ready, _: progress(done + ready, self.total)) if progress else None,
            )

        done, takes_pictures = 0, embedder.engine.model.embeds_pictures
        width = int(encode([]).shape[1])  # a bad flag is the command's error, not the first row's
        with atomic_write(self._target) as file:
            for row in self._rows():  # so that a refused text is found before hours of passes, not after them
                try:
                    embedder.render(self._input(row, takes_pictures), instruction=task, truncate=truncate)
                except InputError as error:
                    raise self._bad_row(row, str(error)) from error
            if self._as_array:
                header = {"descr": "<f4", "fortran_order": False, "shape": (self.total, width)}
                np.lib.format.write_array_header_1_0(file, header)
            rows = self._rows()
            while block := list(islice(rows, PICTURE_BLOCK if takes_pictures else _BLOCK)):
                self._write(file, block, encode(block), done)
                done += len(block)
            if done != self.total:
                raise InputError(f"{self._source.name} changed while it was read. Run the command again.")
        return width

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
