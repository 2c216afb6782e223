"""The cache directory: finding entries, adding them, and evicting those that nobody asked for."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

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

log = logging.getLogger(__name__)


def named_directory(chosen: str | os.PathLike[str] | None) -> str | os.PathLike[str] | None:
    """The one that the caller or the environment asks for, if any."""
    return chosen or os.environ.get("AXLLM_CACHE_DIR")


def cache_directory(chosen: str | os.PathLike[str] | None) -> Path:
    chosen = named_directory(chosen) or ("kvcache" if os.path.isdir("kvcache") else None)
    return user_path(chosen) if chosen else user_cache_dir() / "kvcache"


class StoreBusyError(CacheError):
    """Another writer holds the directory's lock."""


class Store:
    """Any thread may look into it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._known: dict[str, tuple[Stamp, Entry | CacheError]] = {}
        self._warned: set[tuple[str, Stamp]] = set()  # the names and stamps of damaged files

    def scan(self) -> dict[str, Entry | CacheError]:
        """Every file's entry, or what is wrong with it. Only new and changed files are opened."""
        known = {}
        with suppress(OSError), os.scandir(self.directory) as files:
            for file in files:
                with suppress(OSError):  # another process removed it
                    if file.name.endswith(SUFFIX) and file.is_file() and (stamp := file_stamp(file)):
                        before = self._known.get(file.name)
                        known[file.name] = before if before and before[0] == stamp else (stamp, _open(file.path))
        self._known = known
        return {name: found for name, (_, found) in known.items()}

    def problem(self) -> str | None:
        """Why `scan` sees nothing of the directory."""
        if not os.path.isdir(self.directory):
            return f"The cache directory {self.directory} does not exist"
        if not os.access(self.directory, os.R_OK | os.X_OK):
            return f"This user may not read the cache directory {self.directory}"
        return None

    def entries(self) -> list[Entry]:
        return [found for found in self.scan().values() if isinstance(found, Entry)]

    def cache_files(self) -> list[Path]:
        """Also the damaged ones. Any other file in the directory may be somebody's weights."""
        files = {self.directory / name: found for name, found in self.scan().items()}
        return [path for path, found in files.items() if isinstance(found, Entry) or begins_as_cache(path)]

    def matches(self, keys: Sequence[int] | Array) -> list[tuple[int, Entry]]:
        """Each entry with the number of tokens of `keys` that it can supply, longest first."""
        entries = self.entries()
        for name, (stamp, found) in self._known.items():
            if isinstance(found, CacheError) and (name, stamp) not in self._warned:
                self._warned.add((name, stamp))
                log.warning("%s Prompts are computed without it.", found)
        wanted = np.asarray(keys)  # once, and not for each entry
        return sorted(((x.usable(common_prefix(x.tokens, wanted)), x) for x in entries), key=lambda match: -match[0])

    def reject(self, entry: Entry, error: CacheError) -> None:
        """Do not offer this file again until it changes. The caller has reported the error."""
        name = entry.path.name
        if known := self._known.get(name):
            self._warned.add((name, known[0]))
            self._known = self._known | {name: (known[0], error)}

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

    def find(self, name: str) -> Path:
        """The cache with this name, or the only one whose name starts so."""
        names = [path.name for path in self.cache_files()]
        name = Path(name).name
        found = [x for x in names if x in (name, name + SUFFIX)] or [x for x in names if name and x.startswith(name)]
        if len(found) != 1:
            problem = "More than one cache" if found else "No cache"
            raise InputError(f"{problem} in {self.directory} is named '{name}'. See 'axllm cache list'.")
        return self.directory / found[0]

    def path_for(self, identity: Identity, tokens: Sequence[int]) -> Path:
        content = json.dumps([identity, list(tokens)], sort_keys=True).encode()
        return self.directory / (xxhash.xxh3_64_hexdigest(content) + SUFFIX)

    @contextmanager
    def writing(self, path: Path, private: bool) -> Iterator[None]:
        """One writer at a time, so that an eviction cannot remove what another process has just pinned.

        This never waits. It raises StoreBusyError instead.
        """
        with self._locked(timeout=0, private=private):
            for leftover in self.directory.glob(_LEFTOVER):
                leftover.unlink(missing_ok=True)
            yield
            if isinstance(written := self.scan().get(path.name), Entry):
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


def _open(path: str) -> Entry | CacheError:
    try:
        return read_entry(Path(path))
    except CacheError as error:
        return CacheError(str(error))  # without the traceback, which would keep its frames alive
