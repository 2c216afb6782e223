"""What computed a cache's rows, by content: a moved or copied model is the same model."""

import json
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import xxhash

from axllm.base.errors import CacheError
from axllm.base.files import atomic_write, file_digest, file_stamp, sample_digest, user_cache_dir
from axllm.cache.file import Identity
from axllm.model.adapters import Adapter, FileStamps
from axllm.model.config import TABLE, HostSteps, LayerKind
from axllm.model.description import Model

_DIFFERENCES = {
    "computed_by": "it was computed by {theirs}, and this is {ours}",
    "weights": "the model files differ",
    "embeddings": "the embeddings differ",
    "settings": "the model's config differs",
    "config": "the model's config differs",
    "adapter": "the adapter differs",
}
# Every other key of a checkpoint's config counts, whether or not the simulator is known to read it.
_NO_EFFECT_ON_ROWS = ("_name_or_path", "transformers_version", "use_cache", "bos_token_id", "eos_token_id")
# The keys that `settings` covers. It is all that caches without `config` have, so this must never change.
_SETTINGS = ("rope_", "rms_norm_eps", "query_pre_attn_scalar", "model_type", "num_attention_heads", "head_dim")
_TIMESTAMP_GRAIN = 20_000_000  # ns; a file this fresh could change again and keep its time stamps


def why_foreign(theirs: Identity, ours: Identity) -> str | None:
    theirs = {"config": ours["config"]} | theirs  # a stored file may lack it
    for key, reason in _DIFFERENCES.items():
        if theirs.get(key) != ours[key]:
            return reason.format(theirs=theirs.get(key), ours=ours[key])
    return None


class Identifier:
    """Hashes nothing until it is asked, and then only files that it has not hashed before.

    Create it before the model's files are read, so that it notices any that change from then on.
    """

    def __init__(self, model: Model, computed_by: str) -> None:
        self._model, self._computed_by = model, computed_by
        per_layer = dict(model.host_steps.per_layer_files)
        self._per_layer_table = per_layer.pop(TABLE, None)
        self._weights = [*model.compiled, *model.weights]
        self._embeddings = [path for path in (model.embeddings, *per_layer.values()) if path]
        # An encoder's hash is part of each picture's keys.
        files = (*self._weights, *self._embeddings, self._per_layer_table, *model.encoders)
        self._as_loaded = tuple((path, file_stamp(path)) for path in files if path)
        self._adapters_as_loaded: dict[tuple[Path, ...], FileStamps] = {}
        self._base: Identity | None = None
        self._known: dict[object, Identity] = {}  # by the adapter's key
        self._hashing = threading.RLock()

    def note_use(self, adapter: Adapter) -> FileStamps:
        """Returns the stamps that its files had when they were loaded.

        Files with another size or mtime count as loaded anew, so an adapter may be trained again in place.
        """
        files = tuple(adapter.files)
        loaded = self._adapters_as_loaded.get(files)
        if loaded is None or _sizes_and_mtimes(loaded) != _sizes_and_mtimes(adapter.key):
            loaded = self._adapters_as_loaded[files] = adapter.key
        return loaded

    def known(self, adapter: Adapter | None) -> Identity | None:
        """What `identity` has returned before. This never reads a file, and never waits."""
        return self._known.get(adapter and adapter.key)

    def identity(self, adapter: Adapter | None) -> Identity:
        """The first call may read gigabytes, so it does not belong in the scheduler's thread."""
        if known := self.known(adapter):
            return known
        with self._hashing:
            self._check_unchanged(adapter)
            try:
                base = self._base or self._model_identity()
                identity = base | {"adapter": _digest(adapter.files if adapter else [])}
            except OSError as error:
                raise CacheError(f"Cannot read {error.filename} to identify the model: {error.strerror}.") from error
            self._check_unchanged(adapter)
            self._base = base
            self._known[adapter and adapter.key] = identity
        return identity

    def _check_unchanged(self, adapter: Adapter | None) -> None:
        """The hash of a file that has changed would not describe what is running."""
        if path := _first_changed(self._as_loaded):
            raise CacheError(f"{path} has changed since the model was loaded. Load the model again.")
        if adapter and (path := _first_changed(adapter.key)):
            raise CacheError(f"{path} has changed since this request began. Try again.")

    def check_may_store(self, adapter: Adapter | None) -> None:
        """Raises if a file is not the one that was loaded."""
        self._check_unchanged(adapter)
        if adapter and (path := _first_changed(self.note_use(adapter))):
            raise CacheError(f"{path} has changed since the adapter was loaded. Load the model again.")

    def _model_identity(self) -> Identity:
        model = self._model
        config = {k: v for k, v in model.config.values.items() if model.weights and k.startswith(_SETTINGS)}
        table = self._per_layer_table
        return {
            "computed_by": self._computed_by,
            "weights": _digest(self._weights),
            "embeddings": _digest(self._embeddings) + (sample_digest(table) if table else ""),
            "settings": _json_digest([model.windows, config]),
            "config": _json_digest(_whole_config(model)),
        }


def _whole_config(model: Model) -> Any:
    """All but the files that the rows are computed from.

    The simulator reads a checkpoint's config. A build has its own compiled in, but for its layers' kinds and the
    steps that it leaves to the host. Defaults are left out, so that a new field does not outdate stored caches.
    """
    if model.weights:
        return {key: value for key, value in model.config.values.items() if key not in _NO_EFFECT_ON_ROWS}
    steps = replace(model.host_steps, per_layer_files={})  # they count by their content
    kinds = [_changed(kind._asdict(), LayerKind()._asdict()) for kind in model.layer_kinds]
    return [kinds, _changed(asdict(steps), asdict(HostSteps()))]


def _changed(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value != defaults[name]}


def _json_digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _sizes_and_mtimes(stamps: FileStamps) -> list[tuple[int, int]]:
    return [(stamp.size, stamp.mtime_ns) for _, stamp in stamps if stamp]


def _first_changed(stamps: FileStamps) -> Path | None:
    return next((path for path, stamp in stamps if file_stamp(path) != stamp), None)


def _digest(files: Sequence[Path]) -> str:
    """One hash for these files' contents in this order. It is remembered until one of them changes."""
    if not files:
        return ""
    name = xxhash.xxh3_64_hexdigest(b"\0".join(os.fsencode(path.resolve()) for path in files))
    memo = user_cache_dir() / "hashes" / f"{name}.json"
    stamps = [file_stamp(path) for path in files]
    with suppress(OSError, ValueError, TypeError):
        known_stamps, known = json.loads(memo.read_bytes())
        if list(map(tuple, known_stamps)) == stamps:
            return str(known)
    settled = all(stamp and abs(time.time_ns() - stamp.ctime_ns) > _TIMESTAMP_GRAIN for stamp in stamps)
    digest = xxhash.xxh3_128_hexdigest(b"".join(map(file_digest, files)))
    if settled:
        with suppress(OSError), atomic_write(memo, private=True) as file:  # a read-only home only costs time
            file.write(json.dumps([stamps, digest]).encode())
    return digest
