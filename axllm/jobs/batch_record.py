"""What a batch was run with. It is kept in a hidden file beside the output, whose lines are for other programs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from axllm.api.engine import Engine
from axllm.errors import InputError
from axllm.files import atomic_write, encode_json, file_digest, read_json, sample_digest
from axllm.inputs.pictures import Picture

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
