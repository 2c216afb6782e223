"""The cache directory: finding entries, adding them, and evicting those that nobody asked for."""

import errno
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from axllm.base.errors import CacheError, InputError
from axllm.base.files import Stamp, file_stamp, user_cache_dir, user_path
from axllm.base.tensors import Array
from axllm.cache.file import Entry, Identity, begins_as_cache, read_entry
from axllm.runtime.slot import common_prefix

SUFFIX = ".safetensors"
IMPLICIT_BYTES = 512 << 20
_LEFTOVER = f".{'[0-9a-f]' * 16}{SUFFIX}.*.tmp"  # of a writer that was killed; see `path_for`
_TICK = 2_000_000_000  # ns; the least difference between two times that FAT can store
_PATIENCE = 1.0  # seconds of waiting for the lock without a word
_LONGEST_NAME = 100
_IN_CLONE = Path(__file__).resolve().parents[2] / "kvcache"  # exists only where axllm runs from its clone

log = logging.getLogger(__name__)


def named_directory(chosen: str | os.PathLike[str] | None) -> str | os.PathLike[str] | None:
    """The one that the caller or the environment asks for, if any."""
    return chosen or os.environ.get("AXLLM_CACHE_DIR")


def open_store(chosen: str | os.PathLike[str] | None) -> "Store":
    """The clone's directory and the user's are read as one, so a cache is found from any working directory."""
    if named := named_directory(chosen):
        return Store(user_path(named))
    here, users = user_path("kvcache"), user_cache_dir() / "kvcache"
    if not os.path.isdir(here):
        return Store(users, also=_IN_CLONE)
    return Store(here, also=users if here.resolve() == _IN_CLONE.resolve() != users.resolve() else None)


def check_name(name: object) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= _LONGEST_NAME):
        raise InputError(f"A cache's name is one line of 1 to {_LONGEST_NAME} characters, not {name!r:.60}.")


@dataclass(frozen=True)
class StoredCache:
    """A prompt cache on disk. One that is not `built` was stored by `axllm chat`, and may be evicted."""

    id: str
    name: str | None
    path: Path
    model: str
    system: str
    tokens: int
    built: bool
    created: str
    metadata: dict[str, Any]

    @classmethod
    def _of(cls, entry: Entry) -> "StoredCache":
        return cls(
            id=entry.path.stem,
            name=entry.name,
            path=entry.path,
            model=entry.fields["model"],
            system=entry.system,
            tokens=len(entry.tokens),
            built=entry.pinned,
            created=entry.fields["created"],
            metadata=entry.metadata,
        )


class StoreBusyError(CacheError):
    """Another writer holds the directory's lock."""


class Store:
    """Any thread may look into it."""

    def __init__(self, directory: Path, also: Path | None = None) -> None:
        """New files go into `directory`. Those in `also` are found too."""
        self.directory = directory
        self._directories = [directory, also] if also else [directory]
        self._known: dict[str, tuple[Stamp, Entry | CacheError]] = {}
        self._warned: set[tuple[str, Stamp]] = set()  # damaged files

    def scan(self) -> dict[Path, Entry | CacheError]:
        """Every file's entry, or what is wrong with it."""
        return {Path(path): found for path, found in self._scan().items()}

    def _scan(self) -> dict[str, Entry | CacheError]:
        """Only new and changed files are opened. Paths stay text, which is quicker to make and to hash."""
        known = {}
        for path, stamp in self._files():
            before = self._known.get(path)
            known[path] = before if before and before[0] == stamp else (stamp, _open(Path(path)))
        self._known = known
        return {path: found for path, (_, found) in known.items()}

    def _files(self) -> Iterator[tuple[str, Stamp]]:
        for directory in self._directories:
            with suppress(OSError), os.scandir(directory) as files:
                for file in files:
                    with suppress(OSError):  # another process removed it
                        if file.name.endswith(SUFFIX) and file.is_file() and (stamp := file_stamp(file)):
                            yield file.path, stamp

    def problem(self) -> str | None:
        """Why `scan` sees nothing of the directory."""
        if not os.path.isdir(self.directory):
            return f"The cache directory {self.directory} does not exist"
        if not os.access(self.directory, os.R_OK | os.X_OK):
            return f"This user may not read the cache directory {self.directory}"
        return None

    def entries(self) -> list[Entry]:
        return [found for found in self._scan().values() if isinstance(found, Entry)]

    def cache_files(self) -> list[Path]:
        """Also the damaged ones. Any other file in the directory may be somebody's weights."""
        return [path for path, found in self.scan().items() if isinstance(found, Entry) or begins_as_cache(path)]

    def listing(self) -> list[StoredCache]:
        return sorted(map(StoredCache._of, self.entries()), key=lambda cache: (cache.created, cache.id))

    def named(self, name: str) -> list[Path]:
        """There is more than one only if a file was copied."""
        return sorted(entry.path for entry in self.entries() if entry.name == name)

    def matches(self, keys: Sequence[int] | Array) -> list[tuple[int, Entry]]:
        """Each entry with the number of tokens of `keys` that it can supply, longest first."""
        entries = self.entries()
        for path, (stamp, found) in self._known.items():
            if isinstance(found, CacheError) and (path, stamp) not in self._warned:
                self._warned.add((path, stamp))
                log.warning("%s Prompts are computed without it.", found)
        wanted = np.asarray(keys)  # once, and not for each entry
        return sorted(((x.usable(common_prefix(x.tokens, wanted)), x) for x in entries), key=lambda match: -match[0])

    def reject(self, entry: Entry, error: CacheError) -> None:
        """Do not offer this file again until it changes. The caller has reported the error."""
        path = os.path.join(entry.path.parent, entry.path.name)  # as scandir spells it
        if known := self._known.get(path):
            self._warned.add((path, known[0]))
            self._known = self._known | {path: (known[0], error)}

    def mark_used(self, entry: Entry) -> None:
        """Eviction goes by modification time, which is set from the other files' here: a board's clock may go back."""
        if not entry.pinned:
            with suppress(OSError):
                others = [stat.st_mtime_ns for stat, other in self._implicit() if other != entry.path]
                if others and entry.path.stat().st_mtime_ns <= max(others):
                    os.utime(entry.path, ns=(max(others) + _TICK,) * 2)
                entry.path.chmod(0o600)  # it holds the user's own prompt, and a stored file may be readable by all

    def _implicit(self) -> list[tuple[os.stat_result, Path]]:
        return [(entry.path.stat(), entry.path) for entry in self.entries() if not entry.pinned]

    def find(self, name: str, by_start: bool = True) -> list[Path]:
        """The files of the cache with this name or id, or of the only one whose id starts so."""
        files, file_name = self.cache_files(), Path(name).name
        found = self.named(name) or [x for x in files if file_name in (x.name, x.stem) or x == self._hashed_path(name)]
        if not found and by_start and file_name:
            found = [x for x in files if x.name.startswith(file_name)]
            if len({x.name for x in found}) > 1:
                raise InputError(f"More than one cache in {self.directory} is named {name!r}. See 'axllm cache list'.")
        if not found:
            raise InputError(f"No cache in {self.directory} is named {name!r}. See 'axllm cache list'.")
        return found

    def remove(self, paths: Sequence[Path]) -> None:
        for path in paths:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise CacheError(f"The cache {path} was not removed: {error.strerror}.") from error

    def path_for(self, identity: Identity, tokens: Sequence[int], name: str | None = None) -> Path:
        """A name keeps its file, so that one rename replaces the old cache, and so does copying it to a device."""
        if name:
            return next(iter(self.named(name)), self._hashed_path(name))
        return self._hashed_path([identity, list(tokens)])

    def _hashed_path(self, content: object) -> Path:
        return self.directory / (xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode()) + SUFFIX)

    @contextmanager
    def writing(self, path: Path, private: bool) -> Iterator[None]:
        """One writer at a time, so that an eviction cannot remove what another process has just pinned.

        This never waits. It raises StoreBusyError instead.
        """
        with self._locked(timeout=0, private=private):
            for leftover in self.directory.glob(_LEFTOVER):
                leftover.unlink(missing_ok=True)
            yield
            if isinstance(written := self.scan().get(path), Entry):
                self.mark_used(written)
            self._evict()

    def wait_for_writer(self) -> None:
        with suppress(StoreBusyError), self._locked(_PATIENCE):
            return
        log.warning("Waiting for another process, which is writing a cache in %s.", self.directory)
        with self._locked(timeout=-1):
            return

    @contextmanager
    def _locked(self, timeout: float, private: bool = False) -> Iterator[None]:
        import filelock

        try:
            self.directory.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
            if private:
                (self.directory / ".lock").touch(0o600)
            with filelock.FileLock(self.directory / ".lock", timeout):
                if not os.access(self.directory, os.W_OK):  # a lock file that was shipped may still be writable
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
                yield
        except filelock.Timeout as error:
            raise StoreBusyError(f"Another process is writing a cache in {self.directory}.") from error
        except OSError as error:
            raise CacheError(f"The cache was not saved in {self.directory}: {error.strerror or error}.") from error

    def _evict(self) -> None:
        total = 0
        for place, (stat, path) in enumerate(sorted(self._implicit(), key=lambda item: -item[0].st_mtime_ns)):
            total += stat.st_size
            if place and total > IMPLICIT_BYTES:
                path.unlink(missing_ok=True)


def _open(path: Path) -> Entry | CacheError:
    try:
        return read_entry(path)
    except CacheError as error:
        return CacheError(str(error))  # without the traceback, which would keep its frames alive
