"""Delete what axllm downloaded, and nothing else."""

import hashlib
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from axllm.errors import InputError
from axllm.model import store
from axllm.model.checkpoint import NORM_EXCERPT
from axllm.model.store import StoredModel

_CLIENT_DIR = ".cache/huggingface"  # the hub client's records and unfinished files, inside a downloaded folder


@dataclass(frozen=True)
class Removal:
    model: StoredModel
    folder: Path
    files: list[Path]
    kept: list[Path]  # what the user added or changed


def plan_removal(name: str) -> Removal:
    """What removing this model would delete. Raises InputError if it is not ours to delete."""
    model = _find(name)
    if model.in_hub_cache:
        return _plan_in_hub_cache(model)
    _refuse_link(model.folder)
    if not model.repo:
        raise InputError(f"axllm did not download {model.folder}, so it does not delete it.")
    files = set(store.files_under(model.folder))
    ours = {file for file in files if _was_downloaded(file, model.folder)}
    return Removal(model, model.folder, sorted(ours), sorted(files - ours))


def remove(removal: Removal) -> None:
    if removal.model.in_hub_cache:
        _remove_from_hub_cache(removal.folder)
        return
    # The weights go first and the records last, so an interrupted removal can be run again.
    client_dir, origin = removal.folder / _CLIENT_DIR, removal.folder / store.ORIGIN
    for file in sorted(removal.files, key=lambda file: (file == origin, file.is_relative_to(client_dir))):
        file.unlink(missing_ok=True)
    for folder, _, _ in os.walk(removal.folder, topdown=False):
        with suppress(OSError):  # it still holds the user's files
            os.rmdir(folder)
    store.forget(removal.folder)


def _find(name: str) -> StoredModel:
    models = store.stored_models()
    path = Path(os.path.abspath(os.path.expanduser(name)))
    found = [model for model in models if model.folder == path] or [model for model in models if name in model.names]
    if len(found) > 1:
        places = ", ".join(str(model.folder) for model in found)
        raise InputError(f"Several models are called '{name}': {places}. Give the folder of the one to delete.")
    if found:
        return found[0]
    for place in (path, *(parent / name for parent in store.models_dirs())):
        _refuse_link(place)
    raise InputError(f"axllm has downloaded no model '{name}'. See 'axllm list'.")


def _refuse_link(folder: Path) -> None:
    if folder.is_symlink():
        raise InputError(f"{folder} is a symbolic link, and axllm deletes nothing behind one.")


def _was_downloaded(file: Path, folder: Path) -> bool:
    """The hub client keeps a record for each file that it writes: the commit, the file's hash, and the time."""
    if file.is_symlink():
        return False
    if file == folder / store.ORIGIN or file.name == NORM_EXCERPT or file.is_relative_to(folder / _CLIENT_DIR):
        return True
    record = folder / _CLIENT_DIR / "download" / f"{file.relative_to(folder)}.metadata"
    try:
        _, etag, written = record.read_text().splitlines()[:3]
        is_untouched = abs(file.stat().st_mtime - float(written)) <= 2  # FAT rounds file times to two seconds
        return is_untouched or _hub_hash(file, is_large=len(etag) == 64) == etag
    except (OSError, ValueError):
        return False


def _hub_hash(file: Path, is_large: bool) -> str:
    """The hub names a large file by its SHA-256, and any other as git does."""
    state = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % file.stat().st_size)
    with open(file, "rb") as content:
        while block := content.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def _plan_in_hub_cache(model: StoredModel) -> Removal:
    """A repository there goes whole or not at all, since its files share their storage."""
    folder = store.hub_cache_dir(model.name)
    _refuse_link(folder)
    record = folder / store.FETCHED
    fetched = {folder / line for line in record.read_text("utf-8").splitlines()} if record.is_file() else set()
    files = store.files_under(folder / "snapshots")
    if not fetched.issuperset(files):
        raise InputError(
            f"{model.name} is in the hub's cache, and has files that axllm has no record of downloading. "
            f"Another program may use them. To delete it anyway: hf cache rm model/{model.name}"
        )
    return Removal(model, folder, files, [])


def _remove_from_hub_cache(folder: Path) -> None:
    from huggingface_hub import scan_cache_dir

    # The client knows which stored files other repositories share. It deletes by commit, which a fork can have too.
    cache = scan_cache_dir(folder.parent)
    ours: set[str] = set()
    others: set[str] = set()
    for repo in cache.repos:
        commits = ours if repo.repo_path.name == folder.name else others
        commits.update(revision.commit_hash for revision in repo.revisions)
    if ours.isdisjoint(others):
        cache.delete_revisions(*ours).execute()
    if folder.exists():
        shutil.rmtree(folder)
