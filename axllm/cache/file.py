"""The cache file. docs/caches.md describes the format. Version 2 is written, and versions 1 and 2 are read."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from axllm.base.errors import CacheError
from axllm.base.files import atomic_write, parse_json
from axllm.base.tensors import BF16, Array, StoredTensor, as_bytes, dtype_name, encode_header, read_header

FORMAT, VERSION = "axllm-kv-cache", "2"
_SIGNATURE = b'{"__metadata__":{"format":"%s"' % FORMAT.encode()
BLOCK = 64  # rows per checksum, so that a part can be read and trusted without the rest
_SIGN, _INFINITY = 0x8000, 0x7F80  # bf16 bits; those of a NaN are greater than infinity's

Identity = dict[str, str]
_Table = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's type and shape, in the file's order


def _table(version: str, count: int, widths: Mapping[int, int], states: Mapping[int, Sequence[int]]) -> _Table:
    """The tensors for `count` tokens, given each layer's width and the sizes of each snapshot's parts."""
    blocks = -(-count // BLOCK)
    if version == "1":
        (width,) = set(widths.values())
        return {
            "tokens": ("U32", (count,)),
            "kv": ("BF16", (len(widths), 2, count, width)),
            "checksums": ("U64", (len(widths), 2, blocks)),
        }
    table: _Table = {"tokens": ("I64", (count,))}
    table |= {f"kv.{layer}": ("BF16", (2, count, width)) for layer, width in widths.items()}
    for length, sizes in states.items():
        table |= {f"state.{length}.{part}": ("U8", (size,)) for part, size in enumerate(sizes)}
    table["checksums"] = ("U64", (2 * len(widths) * blocks + sum(map(len, states.values())),))
    return table


def _seal(metadata: dict[str, str], table: _Table, tokens: Array) -> str:
    """Covers everything but the rows and the snapshots."""
    fields = {key: value for key, value in metadata.items() if key != "checksum"}
    shapes = table["kv"][1] if "kv" in table else {name: shape for name, (_, shape) in table.items()}
    return xxhash.xxh3_64_hexdigest(json.dumps([fields, shapes], sort_keys=True).encode() + tokens.tobytes())


def _checksum(data: Array, seal: str, part: int, block: int = 0) -> int:
    """Seeded by the header and by its place, so that data from another file or offset does not pass."""
    return xxhash.xxh3_64_intdigest(as_bytes(data).data, (int(seal, 16) + (part << 32) + block) % 2**64)


def rows_are_finite(rows: Array) -> bool:
    """Judged by the bf16 bits, which is many times quicker than np.isfinite."""
    positive, negative = rows.view(np.int16).max(initial=0), rows.view(np.uint16).max(initial=0)
    return bool(positive < _INFINITY and negative < _SIGN | _INFINITY)


def state_is_finite(data: Array) -> bool:
    """A state is bytes of float32 or of bf16. Either way, the upper half of every four bytes is a bf16 value."""
    words = as_bytes(data)[: data.nbytes // 4 * 4].view(np.uint16)
    return rows_are_finite(words[1::2])


def _row_checksums(rows: Array, seal: str, part: int, first_block: int) -> list[int]:
    return [
        _checksum(rows[at : at + BLOCK], seal, part, first_block + at // BLOCK) for at in range(0, len(rows), BLOCK)
    ]


@dataclass(frozen=True)
class Entry:
    """A cache file whose header and tokens have been checked. Rows and snapshots are checked as they are read."""

    path: Path
    tokens: Array
    identity: Identity
    fields: dict[str, str]
    layers: dict[int, StoredTensor]  # those with rows of their own: (2, tokens, D)
    states: dict[int, list[StoredTensor]]  # the snapshots of recurrent layers, by the tokens that they have read
    checksums: StoredTensor

    @property
    def name(self) -> str | None:
        return self.fields.get("name") or None

    @property
    def pinned(self) -> bool:
        return self.fields["pinned"] == "true"

    @property
    def system(self) -> str:
        """The system prompt within the text, if the template left it as it was."""
        return self.fields["text"][slice(*json.loads(self.fields["system"]))]

    @property
    def salt_hash(self) -> str:
        """Empty if it has no salt."""
        return self.fields.get("salt", "")

    @property
    def metadata(self) -> Any:
        """The builder's own notes."""
        return json.loads(self.fields["metadata"])

    @property
    def widths(self) -> dict[int, int]:
        return {layer: tensor.shape[-1] for layer, tensor in self.layers.items()}

    def usable(self, shared: int) -> int:
        """How many of its first `shared` tokens a prompt can go on from: with snapshots, only up to one of them."""
        return max((length for length in self.states if length <= shared), default=0) if self.states else shared

    def rows(self, start: int, stop: int) -> Iterator[Array]:
        """Per layer, (2, stop - start, D), each valid until the next. Raises CacheError on any damage."""
        count, seal = len(self.tokens), self.fields["checksum"]
        first, last, blocks = start // BLOCK, -(-stop // BLOCK), -(-count // BLOCK)
        low, high = first * BLOCK, min(last * BLOCK, count)
        buffers = {width: np.empty((2, high - low, width), np.uint16) for width in set(self.widths.values())}
        with _reading(self.path) as file:
            checksums = _read(file, self.checksums).ravel().tolist()
            for place, (layer, tensor) in enumerate(self.layers.items()):
                width = tensor.shape[-1]
                for half, rows in enumerate(buffers[width]):
                    part = 2 * place + half
                    expected = checksums[part * blocks + first : part * blocks + last]
                    file.seek(tensor.offset + BF16.itemsize * width * (half * count + low))
                    whole = file.readinto(as_bytes(rows).data) == rows.nbytes
                    if not whole or _row_checksums(rows, seal, part, first) != expected:
                        raise ValueError(f"the rows of layer {layer} fail their checksum")
                    if not rows_are_finite(rows):
                        raise ValueError(f"the rows of layer {layer} hold NaN or infinite values")
                yield buffers[width][:, start - low : stop - low].view(BF16)

    def snapshot(self, length: int) -> list[Array]:
        """The recurrent layers' state after `length` tokens, as bytes. Raises CacheError on any damage."""
        earlier = sum(len(parts) for other, parts in self.states.items() if other < length)
        first_part = 2 * len(self.layers) + earlier
        first_checksum = 2 * len(self.layers) * -(-len(self.tokens) // BLOCK) + earlier
        with _reading(self.path) as file:
            expected = _read(file, self.checksums)[first_checksum:].tolist()
            state = [_read(file, tensor) for tensor in self.states[length]]
            for index, data in enumerate(state):
                if _checksum(data, self.fields["checksum"], first_part + index) != expected[index]:
                    raise ValueError(f"the snapshot at {length} tokens fails its checksum")
                if not state_is_finite(data):
                    raise ValueError(f"the snapshot at {length} tokens holds NaN or infinite values")
            return state

    def verify(self) -> None:
        """Read all of it. Raises CacheError on any damage."""
        for _ in self.rows(0, len(self.tokens)):
            pass
        for length in self.states:
            self.snapshot(length)


def _read(file: BinaryIO, tensor: StoredTensor) -> Array:
    file.seek(tensor.offset)
    return np.frombuffer(file.read(tensor.nbytes), tensor.dtype).reshape(tensor.shape)


@contextmanager
def _reading(path: Path) -> Iterator[FileIO]:
    try:
        with open(path, "rb", buffering=0) as file:
            yield file
    except OSError as error:
        raise CacheError(f"The cache {path} cannot be read: {error.strerror}.") from error
    except (ValueError, KeyError, IndexError) as error:
        raise CacheError(f"The cache {path} is damaged: {error}.") from error


def begins_as_cache(path: Path) -> bool:
    """Whether it begins as every file that we write does. The rest may be damaged, or of a later version."""
    with suppress(OSError), open(path, "rb") as file:
        file.seek(8)  # past the header's length
        return file.read(len(_SIGNATURE)) == _SIGNATURE
    return False


def read_entry(path: Path) -> Entry:
    with _reading(path) as file:
        tensors, fields = read_header(file, path)
        if fields.get("format") != FORMAT:
            raise CacheError(f"{path} is not an axllm cache.")
        if (version := fields.get("version")) not in ("1", VERSION):
            raise CacheError(f"The cache {path} has format version {version!r:.12}, which needs a newer axllm.")
        tokens, checksums = _read(file, tensors["tokens"]), tensors["checksums"]
        layers, states = (_split_layers(tensors["kv"]), {}) if version == "1" else _sort_tensors(tensors)
        widths = {layer: tensor.shape[-1] for layer, tensor in layers.items()}
        sizes = {length: [part.nbytes for part in parts] for length, parts in states.items()}
        table = _table(version, tokens.size, widths, sizes)
        if table != {name: (dtype_name(x.dtype), x.shape) for name, x in tensors.items()} or not tokens.size:
            raise ValueError("its tensors do not fit together")
        if fields.get("checksum") != _seal(fields, table, tokens):
            raise ValueError("its header fails its checksum")
        if os.fstat(file.fileno()).st_size != checksums.offset + checksums.nbytes:
            raise ValueError("its length is wrong")
        return Entry(path, tokens.astype(np.int64), parse_json(fields["identity"]), fields, layers, states, checksums)


def _split_layers(kv: StoredTensor) -> dict[int, StoredTensor]:
    """Version 1 has all layers in one tensor."""
    if not kv.nbytes:
        raise ValueError("it has no rows")
    count, shape = kv.shape[0], kv.shape[1:]
    return {layer: replace(kv, shape=shape, offset=kv.offset + layer * kv.nbytes // count) for layer in range(count)}


def _sort_tensors(tensors: dict[str, StoredTensor]) -> tuple[dict[int, StoredTensor], dict[int, list[StoredTensor]]]:
    """Version 2's layers and snapshots, in the order of their data."""
    layers: dict[int, StoredTensor] = {}
    states: dict[int, list[StoredTensor]] = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        kind, *numbers = name.split(".")
        if kind == "kv":
            layers[int(numbers[0])] = tensor
        elif kind == "state":
            states.setdefault(int(numbers[0]), []).append(tensor)
    return layers, states


def write_entry(
    path: Path,
    tokens: Sequence[int],
    layers: Iterable[Array],
    widths: Sequence[int],
    snapshots: Mapping[int, Sequence[Array]],
    *,
    identity: Identity,
    model: str,
    text: str,
    system: str,
    pinned: bool,
    metadata: dict[str, Any],
    salt_hash: str = "",
    name: str | None = None,
) -> None:
    """`widths` has each layer's D, and `layers` gives (2, tokens, D) for those whose D is not 0. Raises OSError."""
    ids = np.array(tokens, "<i8")
    snapshots = dict(sorted(snapshots.items()))
    sizes = {length: [part.nbytes for part in state] for length, state in snapshots.items()}
    own_widths = {layer: width for layer, width in enumerate(widths) if width}
    table = _table(VERSION, len(ids), own_widths, sizes)
    fields = {
        "format": FORMAT,
        "version": VERSION,
        "identity": json.dumps(identity, sort_keys=True),
        "model": model.encode(errors="replace").decode(),
        "text": text,
        "system": json.dumps([at, at + len(system)] if system and (at := text.find(system)) >= 0 else [0, 0]),
        "pinned": json.dumps(pinned),
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "metadata": json.dumps(metadata),
        "salt": salt_hash,
        "name": name or "",
    }
    seal = fields["checksum"] = _seal(fields, table, ids)
    with atomic_write(path, private=not pinned) as file:
        file.write(encode_header(table, fields) + ids.tobytes())
        checksums = []
        for part, half in enumerate(half for rows in layers for half in rows):
            checksums += _row_checksums(half, seal, part, 0)
            file.write(as_bytes(half).data)
        for part, data in enumerate((data for state in snapshots.values() for data in state), 2 * len(own_widths)):
            checksums.append(_checksum(data, seal, part))
            file.write(as_bytes(data).data)
        file.write(np.array(checksums, "<u8").tobytes())
