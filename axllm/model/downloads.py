"""Download from the Hugging Face hub only what one build needs."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from axllm.base.errors import AxllmError, ModelError
from axllm.base.files import atomic_write, parse_json
from axllm.base.tensors import MAX_HEADER, encode_header
from axllm.model import encoder_files, speech, store
from axllm.model.axmodel import read_axmodel
from axllm.model.builds import Build, chip_family, choose_build, find_builds, find_embeddings, other_format
from axllm.model.checkpoint import COMPARED_ROWS
from axllm.model.config import PER_LAYER_KEYS, Config, per_layer_candidates
from axllm.model.description import Progress
from axllm.model.folder import TOKENIZER_KEYS, DetectChip, is_embedding_build

_SETTINGS = re.compile(
    r"(post_|generation_|tokenizer_)?config\.json|.*tokenizer.*\.(json|txt|model)|chat_template\.(jinja|json)"
    r"|vocab\.json|merges\.txt|added_tokens\.json|special_tokens_map\.json|model\.safetensors\.index\.json|run.*\.sh"
    r"|.*\.tiktoken|(video_)?(pre)?processor_config\.json|modules\.json|tokenization_\w+\.py"
)
_NORM, _TABLE = "norm.weight", "embed_tokens.weight"
_TOP = PurePosixPath()
_TIMEOUT = 30  # seconds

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
    wants_speech: bool | None = None,
) -> Path:
    """Download into a models folder if there is one, else into the hub's cache. Finished files are kept.

    A tokenizer without its `weights` is no model, so it always goes to the cache.
    With `final_norm`, an embedding model gets that from its original checkpoint, if the files lack it.
    A model that is of no use, or not of the kind that `wants_speech` asks for, is refused before its weights.
    """
    with _hub_client(repo):
        from huggingface_hub import hf_hub_download

        files = _list_files(repo)
        if weights:
            _refuse_by_names(repo, files)
        local = store.download_dir(repo) if weights else None
        cached = store.hub_cache_dir(repo)
        cached_before = set(store.files_under(cached))

        def note_as_ours(path: Path) -> None:
            if path.is_relative_to(cached) and path not in cached_before:
                with open(cached / store.FETCHED, "a", encoding="utf-8") as record:
                    print(path.relative_to(cached), file=record)

        def fetch(file: PurePosixPath) -> Path:
            path = Path(hf_hub_download(repo, str(file), local_dir=local))
            note_as_ours(path)
            return path.parents[len(file.parts) - 1]

        config = PurePosixPath("config.json")
        vendor = Config.read(fetch(config) / config) if config in files else Config()
        if weights:
            speech.refuse_other_models(repo, files, vendor)
            speech.check_use(repo, bool(speech.kind_of_files(files, vendor)), wants_speech)
        wanted = _needed(repo, files, vendor, build, chip, encoder) if weights else _settings(files)
        if not wanted:
            raise ModelError(f"{repo} holds no tokenizer files.")
        for done, file in enumerate(wanted):
            if progress:
                progress(done, len(wanted))
            folder = fetch(file)
        is_embedding = is_embedding_build(repo, vendor) or (not weights and PurePosixPath("modules.json") in files)
        if final_norm and is_embedding and not _holds_norm(folder, wanted):
            beside = wanted[-1].parent if weights else ""  # the last file is one of the build's own
            excerpt = folder / beside / store.NORM_EXCERPT
            if not excerpt.exists() and (original := repo if _shards(files) else _original_of(repo)):
                _fetch_norm(repo, original, excerpt)
                note_as_ours(excerpt)
        if progress:
            progress(len(wanted), len(wanted))
        return folder


def _list_files(repo: str) -> list[PurePosixPath]:
    from huggingface_hub import list_repo_files

    return [PurePosixPath(name) for name in list_repo_files(repo)]


def _shards(files: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    return [file for file in files if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", str(file))]


def _refuse_by_names(repo: str, files: list[PurePosixPath]) -> None:
    """What the names alone rule out, before even the config is fetched."""
    names, builds = set(map(str, files)), find_builds(files)
    if _shards(files) and not builds:
        if "quantize_config.json" in names:
            raise ModelError(
                f"{repo} is a quantised checkpoint, which neither a chip nor the simulator runs. "
                "Name a build that is compiled from it. To compile one, get the checkpoint with 'hf download'."
            )
        return
    speech.refuse_other_models(repo, files, Config())
    if not builds and not speech.find_whisper_builds(files):
        advice = other_format(files) or "Name a model that is compiled for Axera chips."
        raise ModelError(f"{repo} holds neither compiled Axera layers nor safetensors weights. {advice}")
    if "embed_tokens.pth" in names and not any(find_embeddings(files, build) for build in builds):
        raise ModelError(f"{repo} has its embeddings only as pickled PyTorch weights, which axllm does not read.")
    if repo.endswith("/RAG.axera"):
        raise ModelError(f"{repo} is an application. Its models are Qwen2.5-1.5B-Instruct and Qwen3-Embedding-0.6B.")


def _settings(files: list[PurePosixPath], folder: PurePosixPath = _TOP) -> list[PurePosixPath]:
    """Configs and tokenizers where loading looks: in `folder` and above it, and one level below those.

    The folders of other builds and formats are left out.
    """
    places = {folder, *folder.parents}
    others = {parent for file in files if file.suffix == ".axmodel" for parent in file.parents}
    others |= {file.parent for file in files if file.suffix == ".onnx"}
    below = {file.parent for file in files if file.parent.parent in places} - others
    return [file for file in files if file.parent in places | below and _SETTINGS.fullmatch(file.name)]


def _declared_tokenizer(files: list[PurePosixPath], vendor: Config) -> list[PurePosixPath]:
    """The file or the folder that the config names, which may lie anywhere."""
    named = {PurePosixPath(str(vendor.values.get(key))) for key in TOKENIZER_KEYS}
    return [file for file in files if file in named or (file.parent in named and _SETTINGS.fullmatch(file.name))]


def _check_chip(repo: str, build: Build, chip: str | None) -> None:
    """A repository with one flat build tells its chip only in its own name."""
    built_for = chip_family(build.label) or chip_family(repo.rpartition("/")[2])
    if chip and built_for not in (None, chip):
        raise ModelError(
            f"This machine runs {chip} builds, but by its name {repo} is for another chip, the {built_for}. "
            f"Get the model's {chip} build, or pass --build {build.label} if the name misleads."
        )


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
    named = [PurePosixPath(str(vendor.values.get(key))) for key in encoder_files.ENCODER_KEYS if is_this_build]
    declared = [file for file in named if file in files]
    encoders = declared + encoder_files.find_encoders(files, places, chip)
    if wanted:
        return encoder_files.named_encoder(encoders, wanted)
    names = encoder_files.recognise(vendor, build.prefix, encoders, [repo, *build.folder.parts])
    if not names or not names.download:
        return None
    return declared[0] if declared else encoder_files.usual_encoder(encoders, names)


def _needed(
    repo: str, files: list[PurePosixPath], vendor: Config, wanted: str | None, chip: DetectChip, encoder: str | None
) -> list[PurePosixPath]:
    """The files to fetch. The one that makes a folder loadable comes last, so half of one never loads."""
    if builds := find_builds(files):
        machine = chip()
        build = choose_build(builds, wanted, machine, vendor.value("template_filename_axmodel", ""))
        if not wanted:
            _check_chip(repo, build, machine)
        declared = PurePosixPath(vendor.value("filename_tokens_embed", ""))
        table = declared if declared in files and len(builds) == 1 else find_embeddings(files, build)
        adapters = [f for f in files if "lora_mode" in vendor and f.suffix == ".bin" and "embed" not in f.name]
        per_layer = _per_layer_files(files, vendor, build.folder)
        vision = _encoder(repo, files, vendor, build, machine, encoder)
        hears = speech.is_qwen3_asr(build, files)
        audio = [build.folder / name for name in speech.QWEN3_ASR_ENCODERS] if hears else []
        rest = [*adapters, *per_layer, vision, *audio, table, *build.layers.values(), build.post]
        settings = sorted({*_settings(files, build.folder), *_declared_tokenizer(files, vendor)})
        return settings + [file for file in rest if file and file in files]
    if whispers := speech.find_whisper_builds(files):
        return speech.whisper_parts(choose_build(whispers, wanted, chip()))
    return _settings(files) + _shards(files)


def _holds_norm(folder: Path, files: list[PurePosixPath]) -> bool:
    posts = [read_axmodel(folder / file) for file in files if file.name.endswith("_post.axmodel")]
    outputs = [tensor.role for post in posts if post for tensor in post.signature[0].outputs]
    return "output_norm" in outputs or bool(_shards(files))


def _fetch_norm(repo: str, original: str, target: Path) -> None:
    """Get the final norm that an embedding build lacks, without downloading the checkpoint that holds it."""
    try:
        excerpt = _read_excerpt(original)
    except Exception as error:
        raise ModelError(
            f"{repo} is downloaded, but reading its final norm from {original} failed: {_cause(error)}. "
            "Run 'axllm pull' again, or point --tokenizer at the original checkpoint's folder."
        ) from error
    with atomic_write(target) as file:
        file.write(excerpt)


def _original_of(repo: str) -> str | None:
    """The hub id of the checkpoint that a build was compiled from: by its name, else by its model card."""
    from huggingface_hub import model_info

    if size := re.search(r"qwen3.(vl.)?embedding.([\d.]+b)", repo.lower()):
        return f"Qwen/Qwen3-{'VL-' if size[1] else ''}Embedding-{size[2].upper()}"
    card = model_info(repo).card_data
    if not (card and card.base_model):
        return None
    return card.base_model[0] if isinstance(card.base_model, list) else card.base_model


def _read_excerpt(repo: str) -> bytes:
    """A safetensors file with the final norm, and the embedding table's first rows to tell whose norm it is."""
    shapes: dict[str, tuple[str, tuple[int, ...]]] = {}
    data = b""
    for shard in map(str, _shards(_list_files(repo))):
        length = int.from_bytes(_read_range(repo, shard, 0, 8), "little")
        header = parse_json(_read_range(repo, shard, 8, min(length, MAX_HEADER)).decode())
        for name, tensor in header.items():
            if name.removeprefix("model.") not in (_NORM, _TABLE):
                continue
            (begin, end), (rows, *rest) = tensor["data_offsets"], tensor["shape"]
            kept = min(rows, COMPARED_ROWS) if name.endswith(_TABLE) else rows
            shapes[name] = tensor["dtype"], (kept, *rest)
            data += _read_range(repo, shard, 8 + length + begin, (end - begin) // rows * kept)
    if len(shapes) != 2:
        raise ModelError(f"{repo} has no safetensors weights with {_NORM} and {_TABLE}")
    return encode_header(shapes, {"source": repo}) + data


def _read_range(repo: str, file: str, start: int, size: int) -> bytes:
    """The hub's client downloads only whole files."""
    import urllib.request

    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    request = urllib.request.Request(hf_hub_url(repo, file), headers={"Range": f"bytes={start}-{start + size - 1}"})
    for name, value in build_hf_headers().items():
        request.add_unredirected_header(name, value)  # the token is for the hub, and not for its storage
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
        data: bytes = response.read(size)
    if response.status != 206 or len(data) != size:
        raise ModelError(f"the server did not send the part of {file} that was asked for")
    return data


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
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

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
