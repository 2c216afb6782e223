"""How `batch` and `embed` resume: a hidden record beside an unfinished file tells which model and flags began it."""

import fcntl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from axllm.base.errors import InputError
from axllm.base.files import atomic_write, encode_json, read_json, sample_digest
from axllm.model.description import Model

_SETTINGS = ("tokenizer", "max_context", "weights", "date", "encoder", "image_size")  # those that change results

Record = dict[str, Any]


def describe_run(model: Model, settings: Mapping[str, Any], others: Mapping[str, Any]) -> Record:
    """All that changes results. A model counts by its content, so it may move between two runs."""
    digests = [sample_digest(path) for path in (*model.compiled, *model.weights, model.embeddings) if path]
    record = {**others, "model": digests} | {name: str(settings[name]) for name in _SETTINGS if name in settings}
    return {name: _short(value) for name, value in record.items() if value is not None}


def _short(value: Any) -> Any:
    return value if isinstance(value, int | float) else xxhash.xxh3_64_hexdigest(encode_json(value))


def record_path(output: Path) -> Path:
    output = output.resolve()
    return output.with_name(f".{output.name}.axllm")


def read_record(output: Path, ways_out: str) -> Record:
    try:
        return dict(read_json(record_path(output)))
    except (InputError, TypeError, ValueError) as error:
        raise InputError(
            f"Nothing tells which model and flags began {output}: its record {record_path(output).name} "
            f"is missing or damaged. {ways_out}"
        ) from error


def check_record(output: Path, record: Record, ways_out: str) -> None:
    """Raises unless the output was begun in the same way."""
    earlier = {"template": record.get("template")} | read_record(output, ways_out)  # older records have none
    names = sorted(name for name in earlier.keys() | record.keys() if earlier.get(name) != record.get(name))
    if names:
        changes = ", ".join(_change(name, earlier.get(name)) for name in names)
        raise InputError(f"{output} was begun with another {changes}. {ways_out}")


def _change(name: str, earlier: Any) -> str:
    words = {"model": "model", "system": "system prompt", "template": "chat template"}
    flag = words.get(name, f"--{name.replace('_', '-')}")
    return f"{flag} ({earlier})" if isinstance(earlier, int | float) else flag


def lock(file: BinaryIO, command: str) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise InputError(f"Another {command} is writing {file.name}. Name another output.") from error


def go_on_after(file: BinaryIO, good_bytes: int, record: Record) -> None:
    """The output is cut only if the record can be written, and the record counts only once it is cut."""
    with atomic_write(record_path(Path(file.name)), private=True) as record_file:
        record_file.write(encode_json(record, indent=1))
        record_file.flush()
        file.truncate(good_bytes)
