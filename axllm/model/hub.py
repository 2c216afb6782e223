"""Download from the Hugging Face hub only what one build needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from axllm.errors import AxllmError, ModelError
from axllm.model import encoder_names, store
from axllm.model.builds import Build, choose_build, find_builds, find_embeddings
from axllm.model.config import Config
from axllm.model.description import Progress
from axllm.model.folder import DetectChip
from axllm.model.host_steps import PER_LAYER_KEYS, per_layer_candidates
from axllm.model.other_formats import other_format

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
) -> Path:
    """Download into a models folder if there is one, else into the hub's cache. Finished files are kept.

    A tokenizer without its `weights` is no model, so it always goes to the cache.
    """
    with _quiet_hub(repo):
        import huggingface_hub

        files = [PurePosixPath(name) for name in huggingface_hub.list_repo_files(repo)]
        local = store.download_dir(repo) if weights else None
        cached = store.hub_cache_dir(repo)
        cached_before = set(store.files_under(cached))

        def fetch(file: PurePosixPath) -> Path:
            path = Path(huggingface_hub.hf_hub_download(repo, str(file), local_dir=local))
            if path.is_relative_to(cached) and path not in cached_before:
                with open(cached / store.FETCHED, "a", encoding="utf-8") as record:
                    print(path.relative_to(cached), file=record)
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
        if progress:
            progress(len(wanted), len(wanted))
        return folder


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
    shards = [file for file in files if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", str(file))]
    if not shards:
        advice = other_format(files) or "Name a model that is compiled for Axera chips."
        raise ModelError(f"{repo} holds neither compiled Axera layers nor safetensors weights. {advice}")
    return _settings(files, PurePosixPath()) + shards


@contextmanager
def _quiet_hub(repo: str) -> Iterator[None]:
    """Turn the hub's many errors into ours, and hide its progress bars unless they are wanted."""
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    hide = not show_bars and not are_progress_bars_disabled()
    if hide:
        disable_progress_bars()
    try:
        yield
    except AxllmError:
        raise
    except Exception as error:  # the types depend on the hub client's version and HTTP library
        raise ModelError(_explain(repo, error)) from error
    finally:
        if hide:
            enable_progress_bars()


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
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return (
        f"'{repo}' is not a folder, and downloading it from the hub failed: {cause}. "
        "Running again resumes. If you cannot reach the hub, set HF_ENDPOINT to a mirror."
    )
