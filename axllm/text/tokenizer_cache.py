"""Keep tokenizers on disk in their packed form. Making one takes seconds on a desktop, and far longer on a board."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import tokenizers
import xxhash

from axllm.errors import ModelError
from axllm.files import atomic_write, file_digest, user_cache_dir
from axllm.memory import return_free_memory
from axllm.text import packing
from axllm.text.conversion import Converted
from axllm.text.vocabulary import Vocabulary

_FORMAT = 3  # change this when the result of a conversion or of packing changes
_CHECKSUM_BYTES = 8

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """A vocabulary, and the other fields of `Converted`."""

    vocabulary: Vocabulary
    stop_ids: list[int]
    bos_token: str
    family: str


def cached(files: Sequence[Path], family: str, convert: Callable[[], Converted]) -> Loaded:
    """Calls `convert` only if no earlier call had files of the same content, and the same family."""
    name = _name(files, family)
    path = user_cache_dir() / "tokenizers" / f"{name}.packed"
    if loaded := _read(path):
        return loaded
    loaded = _take(convert())
    if _name(files, family) == name:  # else a file was replaced meanwhile
        loaded = _pack_and_write(path, loaded)
    return_free_memory()  # parsing a tokenizer frees over 100 MiB in small pieces
    return loaded


def _name(files: Sequence[Path], family: str) -> str:
    digests = [(file.name if len(files) > 1 else "", _digest(file)) for file in files]
    return xxhash.xxh3_128_hexdigest(json.dumps([_FORMAT, tokenizers.__version__, family, digests]).encode())


def _digest(path: Path) -> str:
    try:
        return file_digest(path).hex()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error


def _take(converted: Converted) -> Loaded:
    return Loaded(Vocabulary(converted.tokenizer), converted.stop_ids, converted.bos_token, converted.family)


def _read(path: Path) -> Loaded | None:
    """None if the file is missing or damaged."""
    with suppress(OSError):
        data = path.read_bytes()
        if xxhash.xxh3_64_digest(memoryview(data)[:-_CHECKSUM_BYTES]) == data[-_CHECKSUM_BYTES:]:
            facts = data[data.rindex(b"\n", 0, -_CHECKSUM_BYTES) : -_CHECKSUM_BYTES]
            return Loaded(packing.from_bytes(data), *json.loads(facts))
    return None


def _pack_and_write(path: Path, loaded: Loaded) -> Loaded:
    """The file holds the vocabulary, a line of JSON with the other fields, and a checksum."""
    try:
        with atomic_write(path, private=True) as file:  # first: packing is not worth its time if it cannot be kept
            loaded = loaded._replace(vocabulary=packing.pack(loaded.vocabulary))
            body = packing.to_bytes(loaded.vocabulary) + b"\n" + json.dumps(loaded[1:]).encode()
            file.write(body + xxhash.xxh3_64_digest(body))
    except OSError as error:
        log.warning("The tokenizer cannot be kept in %s, so every start is slower: %s.", path.parent, error.strerror)
    return loaded
