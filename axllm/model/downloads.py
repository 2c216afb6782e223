"""Download from the Hugging Face hub only what one build needs."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from axllm.base.errors import AxllmError, InputError, ModelError
from axllm.base.files import atomic_write
from axllm.model import encoder_files as encoder_names
from axllm.model import store
from axllm.model.axmodel import read_axmodel
from axllm.model.builds import Build, choose_build, find_builds, find_embeddings, other_format
from axllm.model.checkpoint import NORM_EXCERPT
from axllm.model.config import PER_LAYER_KEYS, Config, per_layer_candidates
from axllm.model.description import Progress
from axllm.model.folder import DetectChip, is_embedding_build
from axllm.model.remote_norm import original_of, read_excerpt
from axllm.model.store import StoredModel

_SETTINGS = re.compile(
    r"(post_|generation_|tokenizer_)?config\.json|.*tokenizer.*\.(json|txt|model)|chat_template\.(jinja|json)"
    r"|vocab\.json|merges\.txt|added_tokens\.json|special_tokens_map\.json|model\.safetensors\.index\.json|run.*\.sh"
    r"|.*\.tiktoken|(video_)?(pre)?processor_config\.json|modules\.json|tokenization_\w+\.py"
)

show_bars = False  # the hub client's own, which count bytes; the library prints nothing, so only commands set this


def pull(
    repo: str,
    build: str | None,
    chip: DetectChip,
    progress: Progress | None = None,
    *,
    weights: bool = True,
    encoder: str | None = None,
    final_norm: bool = True,
) -> Path:
    """Download into a models folder if there is one, else into the hub's cache. Finished files are kept.

    A tokenizer without its `weights` is no model, so it always goes to the cache.
    With `final_norm`, an embedding model gets that from its original checkpoint, if the files lack it.
    """
    with _hub_client(repo):
        import huggingface_hub

        files = [PurePosixPath(name) for name in huggingface_hub.list_repo_files(repo)]
        local = store.download_dir(repo) if weights else None
        cached = store.hub_cache_dir(repo)
        cached_before = set(store.files_under(cached))

        def note_as_ours(path: Path) -> None:
            if path.is_relative_to(cached) and path not in cached_before:
                with open(cached / store.FETCHED, "a", encoding="utf-8") as record:
                    print(path.relative_to(cached), file=record)

        def fetch(file: PurePosixPath) -> Path:
            path = Path(huggingface_hub.hf_hub_download(repo, str(file), local_dir=local))
            note_as_ours(path)
            return path.parents[len(file.parts) - 1]

        config = PurePosixPath("config.json")
        vendor = Config.read(fetch(config) / config) if config in files else Config()
        wanted = _needed(repo, files, vendor, build, chip, encoder) if weights else _settings(files, PurePosixPath())
        if not wanted:
            raise ModelError(f"{repo} holds no tokenizer files.")
        for done, file in enumerate(wanted):
            if progress:
                progress(done, len(wanted))
            folder = fetch(file)
        is_embedding = is_embedding_build(repo, vendor) or (not weights and PurePosixPath("modules.json") in files)
        if final_norm and is_embedding and not _holds_norm(folder, wanted):
            beside = wanted[-1].parent if weights else ""  # the last file is one of the build's own
            excerpt = folder / beside / NORM_EXCERPT
            if not excerpt.exists() and _fetch_norm(repo, files, excerpt):
                note_as_ours(excerpt)
        if progress:
            progress(len(wanted), len(wanted))
        return folder


def _shards(files: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    return [file for file in files if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", str(file))]


def _holds_norm(folder: Path, files: list[PurePosixPath]) -> bool:
    posts = [read_axmodel(folder / file) for file in files if file.name.endswith("_post.axmodel")]
    outputs = [tensor.role for post in posts if post for tensor in post.signature[0].outputs]
    return "output_norm" in outputs or bool(_shards(files))


def _fetch_norm(repo: str, files: list[PurePosixPath], target: Path) -> bool:
    """False if nothing tells which checkpoint is the original."""
    import huggingface_hub

    original = repo if _shards(files) else original_of(repo)
    if not original:
        return False
    try:
        shards = _shards(map(PurePosixPath, huggingface_hub.list_repo_files(original)))
        excerpt = read_excerpt(original, map(str, shards))
    except Exception as error:
        raise ModelError(
            f"{repo} is downloaded, but reading its final norm from {original} failed: {_cause(error)}. "
            "Run 'axllm pull' again, or point --tokenizer at the original checkpoint's folder."
        ) from error
    with atomic_write(target) as file:
        file.write(excerpt)
    return True


def _settings(files: list[PurePosixPath], folder: PurePosixPath) -> list[PurePosixPath]:
    """Configs and tokenizers, except those beside the weights of other builds and formats."""
    heavy = {file.parent for file in files if file.suffix in (".axmodel", ".onnx")}
    others = heavy - {folder, *folder.parents}
    return [file for file in files if _SETTINGS.fullmatch(file.name) and file.parent not in others]


def _per_layer_files(files: list[PurePosixPath], vendor: Config, folder: PurePosixPath) -> list[PurePosixPath]:
    """For each of Gemma 4's per-layer weights, the file that the config names, else the one nearest to the build."""
    nearby = [file for place in (folder, *folder.parents) for file in sorted(files) if file.parent == place]
    chosen = []
    for weight, key in PER_LAYER_KEYS.items():
        declared = PurePosixPath(vendor.value(key, ""))
        chosen += [declared] if declared in files else per_layer_candidates(nearby, weight)[:1]
    return chosen


def _encoder(
    repo: str, files: list[PurePosixPath], vendor: Config, build: Build, chip: str | None, wanted: str | None
) -> PurePosixPath | None:
    """The image encoder that loading the build will choose, unless we cannot show its family pictures."""
    places = [build.folder, *build.folder.parents]
    template = vendor.value("template_filename_axmodel", "")
    is_this_build = not template or PurePosixPath(template) == build.folder / build.pattern
    named = [PurePosixPath(str(vendor.values.get(key))) for key in encoder_names.ENCODER_KEYS if is_this_build]
    declared = [file for file in named if file in files]
    encoders = declared + encoder_names.find_encoders(files, places, chip)
    if wanted:
        return encoder_names.named_encoder(encoders, wanted)
    names = encoder_names.recognise(vendor, build.prefix, encoders, [repo, *build.folder.parts])
    if not names or not names.download:
        return None
    return declared[0] if declared else encoder_names.usual_encoder(encoders, names)


def _needed(
    repo: str, files: list[PurePosixPath], vendor: Config, wanted: str | None, chip: DetectChip, encoder: str | None
) -> list[PurePosixPath]:
    """The files to fetch. The one that makes a folder loadable comes last, so half of one never loads."""
    if builds := find_builds(files):
        machine = chip()
        build = choose_build(builds, wanted, machine, vendor.value("template_filename_axmodel", ""))
        declared = PurePosixPath(vendor.value("filename_tokens_embed", ""))
        table = declared if declared in files and len(builds) == 1 else find_embeddings(files, build)
        adapters = [f for f in files if "lora_mode" in vendor and f.suffix == ".bin" and "embed" not in f.name]
        per_layer = _per_layer_files(files, vendor, build.folder)
        vision = _encoder(repo, files, vendor, build, machine, encoder)
        rest = [*adapters, *per_layer, vision, table, *build.layers.values(), build.post]
        return _settings(files, build.folder) + [file for file in rest if file and file in files]
    shards = _shards(files)
    if not shards:
        advice = other_format(files) or "Name a model that is compiled for Axera chips."
        raise ModelError(f"{repo} holds neither compiled Axera layers nor safetensors weights. {advice}")
    return _settings(files, PurePosixPath()) + shards


@contextmanager
def _hub_client(repo: str) -> Iterator[None]:
    """Turn the hub's many errors into ours, and hide its progress bars unless they are wanted."""
    from huggingface_hub import constants
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    hide = not show_bars and not are_progress_bars_disabled()
    if hide:
        disable_progress_bars()
    # With Xet, the client would get large files from the hub's own storage, and not through the mirror.
    xet_was_off = getattr(constants, "HF_HUB_DISABLE_XET", False)
    constants.HF_HUB_DISABLE_XET = xet_was_off or bool(_mirror())
    try:
        yield
    except AxllmError:
        raise
    except Exception as error:  # the types depend on the hub client's version and HTTP library
        raise ModelError(_explain(repo, error)) from error
    finally:
        constants.HF_HUB_DISABLE_XET = xet_was_off
        if hide:
            enable_progress_bars()


def _mirror() -> str | None:
    from huggingface_hub import constants

    return None if constants.ENDPOINT.rstrip("/") == "https://huggingface.co" else constants.ENDPOINT


def _cause(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def _explain(repo: str, error: Exception) -> str:
    from huggingface_hub.utils import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return (
            f"{repo} is gated: its owner must grant you access. Ask for it at https://huggingface.co/{repo}, "
            "then set HF_TOKEN to an access token of that account."
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, RepositoryNotFoundError) or status == 401:  # the hub does not tell missing from private
        return (
            f"'{repo}' is not a folder, and the hub has no such repository, or hides it from you. "
            "Check the name. If it is private, or your token has expired, set HF_TOKEN to a valid access token."
        )
    advice = (
        "Check the mirror that HF_ENDPOINT names."
        if _mirror()
        else "If you cannot reach the hub, set HF_ENDPOINT to a mirror."
    )
    return (
        f"'{repo}' is not a folder, and downloading it from the hub failed: {_cause(error)}. "
        f"Running again keeps the files that are complete. {advice}"
    )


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
