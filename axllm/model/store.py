"""The models on this machine: where they are, where a download goes, and how to remove one.

Shell completion reads this, so it imports little.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from axllm.base.errors import InputError, ModelError
from axllm.base.files import atomic_write, user_cache_dir, user_path

ORIGIN = ".axllm-repo"  # in a folder that axllm downloaded: its repository's id
FETCHED = ".axllm-files"  # in a repository of the hub's cache, which other programs share: the files that axllm added
NORM_EXCERPT = "final_norm.safetensors"  # what a download keeps of an embedding model's original checkpoint
_CLIENT_DIR = ".cache/huggingface"  # the hub client's records and unfinished files, inside a downloaded folder

_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    repo: str | None  # None for a folder that the user put there
    in_hub_cache: bool = False

    @property
    def name(self) -> str:
        return self.repo or self.folder.name

    @property
    def names(self) -> set[str]:
        """All that the user may call it."""
        names = {self.name, self.name.rpartition("/")[2]}
        return names if self.in_hub_cache else names | {self.folder.name}

    @property
    def kind(self) -> str | None:
        """'compiled' or 'checkpoint'. None is a tokenizer alone, or a download that has only begun."""
        for pattern in ("*.axmodel", "*/*.axmodel", "*/*/*.axmodel"):
            if any(self.folder.glob(pattern)):
                return "compiled"
        return "checkpoint" if any(self.folder.glob("model*.safetensors")) else None


def is_repo_id(name: str) -> bool:
    return bool(_REPO.fullmatch(name))


def models_dirs() -> list[Path]:
    """The folders whose sub-folders can be named without a path, the preferred one first."""
    folders = [Path("models").absolute()] if os.path.isdir("models") else []
    if configured := os.environ.get("AXLLM_MODELS_DIR"):
        folders.append(user_path(configured))
    return folders


def hub_cache_dir(repo: str) -> Path:
    return _hub_cache() / f"models--{repo.replace('/', '--')}"


def files_under(folder: Path) -> list[Path]:
    """Every file and symbolic link at any depth. Links are not followed."""
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def stored_models() -> list[StoredModel]:
    """The models in the models folders, those downloaded from other directories, and those in the hub's cache."""
    folders = [path for parent in models_dirs() for path in visible(parent) if os.path.isdir(path)]
    folders += [path for path in _remembered() if _origin(path)]
    distinct: dict[str, Path] = {}
    for folder in sorted(folders, key=os.path.islink):  # real folders first, so that links to them are skipped
        distinct.setdefault(os.path.realpath(folder), folder)
    models = [StoredModel(folder, _origin(folder)) for folder in distinct.values()]
    for cached in visible(_hub_cache()):
        repo = cached.name.removeprefix("models--").replace("--", "/")
        if cached.name.startswith("models--") and (snapshot := _snapshot(repo)):
            model = StoredModel(snapshot, repo, in_hub_cache=True)
            if model.kind or os.path.exists(cached / FETCHED):
                models.append(model)
    return models


def downloaded(repo: str) -> Iterator[Path]:
    """The folders that may hold this repository already. Needs no network."""
    for parent in models_dirs():
        if (folder := _folder_in(parent, repo)).is_dir():
            yield folder
    yield from (folder for folder in _remembered() if _holds(folder, repo))
    if snapshot := _snapshot(repo):
        yield snapshot


def repo_called(name: str) -> str | None:
    """The id of the downloaded model that has this short name."""
    models = [model for model in stored_models() if model.repo and name in model.names and model.kind]
    repos = sorted({model.name for model in models})
    if len(repos) > 1:
        raise ModelError(f"Several models are called '{name}': {', '.join(repos)}. Give the whole id.")
    return repos[0] if repos else None


def download_dir(repo: str) -> Path | None:
    """Where to download a model, marked as ours. None means the hub's cache."""
    parents = models_dirs()
    earlier = next((folder for folder in _remembered() if _holds(folder, repo)), None)
    if earlier and not os.path.isdir("models"):
        return earlier
    if not parents:
        return None
    folder = _folder_in(parents[0], repo)
    if os.path.lexists(folder) and not _holds(folder, repo):
        return None  # both possible folder names are taken by the user's own
    with atomic_write(folder / ORIGIN) as origin:
        origin.write(repo.encode())
    remember(folder)
    return folder


def remember(folder: Path) -> None:
    """Note where a downloaded folder is, so that it is found from other directories."""
    note = _note_for(folder)
    if _origin(folder) and not os.path.exists(note):
        with suppress(OSError), atomic_write(note, private=True) as file:  # a model loads when home is read-only too
            file.write(os.fsencode(folder))


def _notes_dir() -> Path:
    return user_cache_dir() / "downloads"


def _note_for(folder: Path) -> Path:
    """One file for each folder, so that two downloads at once need no lock."""
    return _notes_dir() / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]


def _remembered() -> list[Path]:
    paths = (Path(os.fsdecode(_read(note))) for note in visible(_notes_dir()))
    return sorted(path for path in paths if path.is_absolute())


def _folder_in(parent: Path, repo: str) -> Path:
    """NAME, unless something else is there: a compiled model and its checkpoint often share a name."""
    short, long = parent / repo.partition("/")[2], parent / repo.replace("/", "--")
    return short if _holds(short, repo) or not (os.path.lexists(short) or long.exists()) else long


def _origin(folder: Path) -> str | None:
    repo = _read(folder / ORIGIN).decode(errors="replace")
    return repo if is_repo_id(repo) else None


def _holds(folder: Path, repo: str) -> bool:
    return (_origin(folder) or "").lower() == repo.lower()


def _hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def _snapshot(repo: str) -> Path | None:
    revision = _read(hub_cache_dir(repo) / "refs/main").decode(errors="replace").strip()
    snapshot = hub_cache_dir(repo) / "snapshots" / revision
    return snapshot if revision and os.path.isdir(snapshot) else None


def _read(path: Path) -> bytes:
    """The start of a small file, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read(4096)
    except (OSError, ValueError):  # ValueError: a damaged note gave a path with a zero byte
        return b""


def visible(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []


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
    files = set(files_under(model.folder))
    ours = {file for file in files if _was_downloaded(file, model.folder)}
    return Removal(model, model.folder, sorted(ours), sorted(files - ours))


def remove(removal: Removal) -> None:
    if removal.model.in_hub_cache:
        _remove_from_hub_cache(removal.folder)
        return
    # The weights go first and the records last, so an interrupted removal can be run again.
    client_dir, origin = removal.folder / _CLIENT_DIR, removal.folder / ORIGIN
    for file in sorted(removal.files, key=lambda file: (file == origin, file.is_relative_to(client_dir))):
        file.unlink(missing_ok=True)
    for folder, _, _ in os.walk(removal.folder, topdown=False):
        with suppress(OSError):  # it still holds the user's files
            os.rmdir(folder)
    _note_for(removal.folder).unlink(missing_ok=True)


def _find(name: str) -> StoredModel:
    models = stored_models()
    path = Path(os.path.abspath(os.path.expanduser(name)))
    found = [model for model in models if model.folder == path] or [model for model in models if name in model.names]
    if len(found) > 1:
        places = ", ".join(str(model.folder) for model in found)
        raise InputError(f"Several models are called '{name}': {places}. Give the folder of the one to delete.")
    if found:
        return found[0]
    for place in (path, *(parent / name for parent in models_dirs())):
        _refuse_link(place)
    raise InputError(f"axllm has downloaded no model '{name}'. See 'axllm list'.")


def _refuse_link(folder: Path) -> None:
    if folder.is_symlink():
        raise InputError(f"{folder} is a symbolic link, and axllm deletes nothing behind one.")


def _was_downloaded(file: Path, folder: Path) -> bool:
    """The hub client keeps a record for each file that it writes: the commit, the file's hash, and the time."""
    if file.is_symlink():
        return False
    if file == folder / ORIGIN or file.name == NORM_EXCERPT or file.is_relative_to(folder / _CLIENT_DIR):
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
    folder = hub_cache_dir(model.name)
    _refuse_link(folder)
    record = folder / FETCHED
    fetched = {folder / line for line in record.read_text("utf-8").splitlines()} if record.is_file() else set()
    files = files_under(folder / "snapshots")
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
