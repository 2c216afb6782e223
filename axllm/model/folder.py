"""Describe the model in a folder, whichever of the layouts in docs/models.md it has."""

import filecmp
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from axllm.base.errors import ModelError
from axllm.base.files import read_json
from axllm.model import config as configs
from axllm.model import speech
from axllm.model.axmodel import Header, read_axmodel
from axllm.model.builds import (
    Build,
    check_file,
    chip_family,
    choose_build,
    find_builds,
    find_embeddings,
    for_chip,
    list_files,
    other_format,
    refuse_file,
)
from axllm.model.checkpoint import EMBEDDINGS, embedding_tensors, is_headless, weight_files
from axllm.model.config import QWEN3_ASR, Config, host_steps, layer_kinds
from axllm.model.description import Model
from axllm.model.encoder_files import build_audio, build_vision, checkpoint_audio, checkpoint_vision
from axllm.model.families import Family, find_family, tokenizer_advice
from axllm.model.store import visible

TOKENIZER_KEYS = ("url_tokenizer_model", "filename_tokenizer_model")  # the vendor's and M5Stack's
_MARKERS = ("tokenizer.json", "vocab.json", "tokenizer.model")
_CONTENT = (*_MARKERS, "merges.txt", "tokenizer_config.json", "chat_template.jinja")
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")  # of sentence-transformers

DetectChip = Callable[[], str | None]  # called late: a checkpoint needs no driver


def describe_any(
    folder: Path, name: str, tokenizer: Path | None, build: str | None, chip: DetectChip
) -> Model | speech.WhisperFiles:
    files, config = list_files(folder), Config.read(folder / "config.json")
    speech.refuse_other_models(name, files, config)
    if speech.kind_of_files(files, config) != "whisper":
        return describe(folder, name, tokenizer, build, chip)
    if tokenizer:
        raise ModelError(f"{name} is a Whisper, which has its own tokens. Leave out --tokenizer.")
    if builds := speech.find_whisper_builds(files):
        machine = chip()
        whisper = speech.describe_whisper_build(folder, name, choose_build(builds, build, machine))
        if machine:
            _check_chip(read_axmodel(whisper.compiled[-1]), [whisper.folder, whisper.folder.parent], machine)
        return whisper
    if build:
        raise ModelError(f"{folder} is a checkpoint, and has no compiled build for --build {build} to choose.")
    return speech.describe_whisper_checkpoint(folder, name)


def describe(folder: Path, name: str, tokenizer: Path | None, build: str | None, chip: DetectChip) -> Model:
    """A model that is a stack of layers: any but Whisper."""
    files = list_files(folder)
    builds = find_builds(files)
    weights, twin = weight_files(folder), folder.with_name(f"{folder.name or '.'}_axmodel")
    if twin.is_dir() and not any(path.exists() for path in weights):
        weights = []  # the vendor's examples keep an index without its shards
    if weights and not build and not any(found.folder == PurePosixPath() for found in builds):
        return _describe_checkpoint(folder, name, tokenizer or folder, weights)
    vendor = configs.vendor_config(folder)
    builds = builds or _declared_build(vendor, folder)
    if builds:
        machine = chip()
        chosen = choose_build(builds, build, machine, vendor.value("template_filename_axmodel", ""))
        return _describe_build(BuildFiles(folder, chosen), name, tokenizer, machine)
    if twin.is_dir():
        return describe(twin, name, tokenizer, build, chip)
    if weights:
        raise ModelError(f"{folder} is a checkpoint, and has no compiled build for --build {build} to choose.")
    advice = other_format(files) or "Name the model's own folder."
    raise ModelError(
        f"{folder} holds neither compiled layers (*_l0_together.axmodel) nor a checkpoint (model.safetensors). {advice}"
    )


def _declared_build(vendor: Config, folder: Path) -> list[Build]:
    """Layers that only the vendor's config can find: outside the folder, or under unusual names."""
    if "template_filename_axmodel" not in vendor:
        return []
    paths = vendor.numbered("template_filename_axmodel", min(vendor.size("axmodel_num"), 1024))
    layers = {i: PurePosixPath(os.path.relpath(path, folder)) for i, path in enumerate(paths) if path.exists()}
    template = PurePosixPath(vendor.need("template_filename_axmodel", str))
    prefix = re.sub(r"(_p\d+)?_?l?%.*", "", template.name)
    return [Build(template.parent, prefix, template.name, layers, str(template.parent))]


def _describe_checkpoint(folder: Path, name: str, tokenizer: Path, weights: list[Path]) -> Model:
    config = Config.read(folder / "config.json")
    if not config:
        raise ModelError(f"{folder} has weights but no config.json. Download the whole checkpoint.")
    configs.refuse_unsupported(config)
    text, generation = configs.text_config(config), Config.read(folder / "generation_config.json")
    model_type = text.value("model_type", "")
    family, audio, vision = find_family(model_type), checkpoint_audio(config), checkpoint_vision(config, folder)
    # Qwen3-VL-Embedding is saved like a chat model, so its weights do not tell.
    is_named_embedder = is_embedding_build(name) or (folder / "modules.json").is_file()
    return Model(
        name,
        folder,
        tokenizer,
        tokenizer_family=QWEN3_ASR if audio else model_type,
        config=text,
        layer_kinds=layer_kinds([text], text.size("num_hidden_layers"), family),
        sampling=configs.sampling_from_generation_config(generation),
        stop_ids=configs.stop_ids(config, text, generation),
        host_steps=host_steps(text, Config(), family),
        weights=weights,
        embeds=is_headless(weights) or bool(vision and is_named_embedder),
        vision=vision,
        audio=audio,
    )


class BuildFiles:
    """A build on disk."""

    def __init__(self, folder: Path, build: Build) -> None:
        """`folder` is the one that the user named. The build's paths are relative to it."""
        self.folder, self.build = folder, build
        self.places = self._places()  # the build's folder first, its repository last
        self.vendor = next(filter(None, map(configs.vendor_config, self.places)), Config())
        # A config for another build in the same repository still tells the family, but not the files.
        template = self.vendor.file("template_filename_axmodel")
        names_this_build = template is None or os.path.normpath(template) == str(self.places[0] / self.build.pattern)
        self.declared = self.vendor if names_this_build else Config()

    def _places(self) -> list[Path]:
        own = Path(os.path.normpath(self.folder / self.build.folder))
        if own == self.folder:
            return [own, own.parent] if _is_repository(own.parent) else [own]
        between = [parent for parent in own.parents if self.folder in parent.parents]
        return [own, *between, self.folder]

    def embeddings(self, checkpoint: Path) -> Path:
        if declared := _existing(self.declared.file("filename_tokens_embed")):
            return declared
        depth = max(len(self.build.folder.parts), 1)
        for folder in (self.folder, self.places[-1]):
            if found := find_embeddings(list_files(folder, depth), self.build):
                return folder / found
        if table := embedding_tensors(filter(Path.exists, weight_files(checkpoint))).get(EMBEDDINGS):
            return table.path
        raise ModelError(
            f"The embedding file model.embed_tokens.weight.bfloat16.bin (or .npy) is missing from "
            f"{self.places[0]}. Download it, or point --tokenizer at the whole checkpoint's folder."
        )

    def layers(self, at_least: int) -> list[Path]:
        expected = self.declared.size("axmodel_num", max(self._layers_in_scripts(), at_least))
        count = max(expected, max(self.build.layers, default=0) + 1)
        for layer in range(count):
            if layer not in self.build.layers:
                path = self.places[0] / self.build.pattern.replace("%d", str(layer))
                raise ModelError(f"The file of layer {layer} of {count} is missing: {path}. Download or copy it again.")
        return [self.folder / self.build.layers[layer] for layer in range(count)]

    def _layers_in_scripts(self) -> int:
        """Older repositories tell the number of layers only in their run scripts."""
        counts = []
        for path in filter(Path.is_file, self.places[-1].glob("run*.sh")):
            with open(path, errors="replace", encoding="utf-8") as file:
                script = re.sub(r"#.*", "", file.read(1 << 16))
            if self.build.pattern in script or "template_filename_axmodel" not in script:
                counts += re.findall(r"--axmodel_num[ =]+(\d{1,3})\b", script)
        return min(map(int, counts), default=0)

    def post(self, required: bool) -> Path | None:
        post = _existing(self.declared.file("filename_post_axmodel")) or self.folder / self.build.post
        if required and not post.exists():
            raise ModelError(f"The post model {post} is missing. Download or copy it again.")
        return _existing(post)

    def sampling(self, generation: Config) -> dict[str, Any]:
        """The vendor's sampler settings, else the checkpoint's."""
        paths = [self.vendor.file("post_config_path"), *(place / "post_config.json" for place in self.places)]
        if post_config := next((Config.read(path) for path in paths if path and path.is_file()), None):
            return configs.sampling_from_post_config(post_config)
        if "enable_temperature" in self.vendor:
            return configs.sampling_from_post_config(self.vendor)
        return configs.sampling_from_generation_config(generation)

    def adapters(self, layers: int) -> dict[str, list[Path]]:
        if self.declared.get("lora_mode", str) != "matrix_input":
            return {}
        tasks = [Config(task, self.declared.path) for task in self.declared.items("shared_weight_adapters", dict)]
        return {task.need("task_id", str): task.numbered("lora_adapter_template_filename", layers) for task in tasks}


def _describe_build(files: BuildFiles, name: str, tokenizer: Path | None, chip: str | None) -> Model:
    vendor, prefix = files.vendor, files.build.prefix
    configs.refuse_unsupported(vendor, prefix)

    audio = build_audio(files.places[0]) if speech.is_qwen3_asr(files.build, list_files(files.folder)) else None
    tokenizer_type = QWEN3_ASR if audio else str(vendor.values.get("tokenizer_type") or "")
    tokenizer = tokenizer or _find_tokenizer(files.places, vendor, chip, find_family(tokenizer_type, prefix))
    if tokenizer.suffix == ".tiktoken":  # such a file does not name its family
        tokenizer_type = tokenizer_type or prefix

    checkpoint = tokenizer if tokenizer.is_dir() else tokenizer.parent
    config = _checkpoint_config([checkpoint, *files.places])
    text_config, generation = configs.text_config(config), Config.read(checkpoint / "generation_config.json")

    embeddings = files.embeddings(checkpoint)
    check_file(embeddings)
    embeds = is_embedding_build(name, vendor, config)
    layers, post = files.layers(_layers_in_config(text_config, embeddings)), files.post(required=not embeds)
    headers = {path: header for path in (*layers, post) if path and (header := read_axmodel(path))}
    if chip:
        _check_chip(headers.get(layers[0]), files.places, chip)

    family = find_family(tokenizer_type, text_config.value("model_type", ""), prefix)
    adapters = files.adapters(len(layers))
    return Model(
        name,
        files.places[0],
        tokenizer,
        tokenizer_type,
        config=text_config,
        layer_kinds=layer_kinds([vendor, text_config], len(layers), family),
        sampling=files.sampling(generation),
        stop_ids=configs.stop_ids(config, text_config, generation),
        layers=layers,
        post=post,
        headers=headers,
        embeddings=embeddings,
        host_steps=host_steps(text_config, vendor, family, files.places),
        embeds=embeds,
        end_token=family.embedding_end if embeds and family else "",
        chip=chip,
        system_prompt=vendor.get("system_prompt", str) or None,
        thinking=configs.thinking_default(vendor),
        devices=vendor.items("devices", int),
        adapters=adapters,
        default_adapter=(files.declared.get("shared_weight_task_id", str) or None) if adapters else None,
        vision=build_vision(
            files.places, prefix, name, vendor=vendor, declared=files.declared, config=config, chip=chip
        ),
        audio=audio,
    )


def _is_repository(folder: Path) -> bool:
    return (folder / "post_config.json").exists() or any(map(is_tokenizer_folder, folder.glob("*_tokenizer*")))


def _existing(path: Path | None) -> Path | None:
    return path if path and path.is_file() else None


def _check_chip(header: Header | None, places: list[Path], chip: str) -> None:
    """Refuse a build for another chip. A folder's name may mislead, so it counts only where the file does not tell."""
    if header and header.chip:
        built_for, advice = header.chip, ""
        claim = f"{places[0]} is compiled"
    else:
        built_for = next(filter(None, (chip_family(place.name) for place in places)), chip)
        claim, advice = f"By its name, {places[0]} is built", ", or rename the folder if its name misleads"
    if built_for != chip:
        raise ModelError(
            f"{claim} for an {built_for}, but this machine runs {chip} builds. Get the model's {chip} build{advice}."
        )


def _checkpoint_config(folders: list[Path]) -> Config:
    """The first Hugging Face config in these folders."""
    found = (Config.read(folder / "config.json") for folder in folders)
    config = next((config for config in found if "model_type" in config), Config())
    configs.refuse_unsupported(config)
    return config


def _layers_in_config(config: Config, embeddings: Path) -> int:
    """The config came with the tokenizer, so it may be for another size. Trust it only if it fits the embeddings."""
    cells = config.value("vocab_size", 0) * config.value("hidden_size", 0)
    fits = any(0 <= embeddings.stat().st_size - width * cells <= 4096 for width in (2, 4))
    is_own_checkpoint = embeddings.suffix == ".safetensors"
    return config.value("num_hidden_layers", 1) if fits or not cells or is_own_checkpoint else 1


def is_tokenizer_folder(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MARKERS)


def named_tokenizer(path: Path) -> Path:
    """What --tokenizer means. Any file of a Hugging Face checkpoint stands for its folder."""
    if path.is_dir():
        return path
    refuse_file(path)
    if path.name in (*_CONTENT, "config.json") or path.suffix == ".safetensors":
        return path.parent
    if path.suffix in (".json", ".model"):
        raise ModelError(
            f"{path} is not read under that name. If it is a tokenizer, call it tokenizer{path.suffix}, "
            "and give --tokenizer its folder."
        )
    return path


def _find_tokenizer(places: list[Path], vendor: Config, chip: str | None, family: Family | None) -> Path:
    """The nearest tokenizer: Hugging Face's if it is as near, since that has the true template.

    `places` are the build's folder and those above it in its repository.
    """
    build, *above = places
    twin = build.parent / build.name.removesuffix("_axmodel")
    for folder in (build, twin, *above):
        if is_tokenizer_folder(folder):
            return folder
    if named := _named_in_config(vendor):
        if named.is_dir() or (family and family.text_file_verified):
            return named
        folders = [path for path in visible(named.parent) if is_tokenizer_folder(path)]
        return folders[0] if len(folders) == 1 else named
    for folder in places:
        contents = visible(folder)
        found = [path for path in contents if is_tokenizer_folder(path)]
        named_so = [path for path in contents if "tokenizer" in path.name or path.suffix == ".tiktoken"]
        found = found or list(filter(_is_vocabulary_file, named_so))
        if found:
            return _choose(found, chip)
    raise ModelError(f"No tokenizer was found in {places[-1]}. {tokenizer_advice(family)}")


def _named_in_config(vendor: Config) -> Path | None:
    paths = (vendor.file(key) for key in TOKENIZER_KEYS)
    return next((path for path in paths if path and (is_tokenizer_folder(path) or _is_vocabulary_file(path))), None)


def _is_vocabulary_file(path: Path) -> bool:
    return path.suffix in (".txt", ".tiktoken") and path.is_file()


def _choose(found: list[Path], chip: str | None) -> Path:
    names = for_chip([path.name for path in found], chip)
    first, *others = [path for path in found if path.name in names]
    if not all(_same(first, other) for other in others):
        raise ModelError(
            f"There are several tokenizers in {first.parent}: {', '.join(names)}. Choose one with --tokenizer."
        )
    return first


def _same(one: Path, other: Path) -> bool:
    if one.is_file():
        return filecmp.cmp(one, other, shallow=False)
    present = [name for name in _CONTENT if (one / name).exists() or (other / name).exists()]
    return filecmp.cmpfiles(one, other, present, shallow=False)[0] == present


def is_embedding_build(name: str, *configs: Config) -> bool:
    """The vendor's older repositories have no config, so there only the name tells."""
    is_declared = any(config.values.get(key) is True for config in configs for key in ("is_embedding", "embedding"))
    return is_declared or bool(re.search(r"qwen3.(vl.)?embedding", name.lower()))


def check_last_token_pooling(model: Model) -> None:
    pooling = Config.read(model.folder / "1_Pooling" / "config.json").values
    modes = {key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on}
    modes.add(str(pooling.get("pooling_mode", "lasttoken")))
    needs = [f"{mode} pooling" for mode in sorted(modes - {"lasttoken"})]
    if model.config.values.get("use_bidirectional_attention") in (True, "all"):
        needs.append("attention in both directions")
    needs += [f"a {module} module" for module in _modules(model) if module not in _PLAIN_MODULES]
    if needs:
        raise ModelError(
            f"{model.name} needs {' and '.join(needs)}. "
            "axllm embeds only with causal models that pool the last token, such as Qwen3-Embedding."
        )


def _modules(model: Model) -> list[str]:
    path = model.folder / "modules.json"
    listed = Config({"modules": read_json(path, ModelError)} if path.is_file() else None, path).items("modules", dict)
    return [str(module.get("type")).rpartition(".")[2] for module in listed]
