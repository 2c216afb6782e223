"""Describe one compiled build: gather its files, and the settings that lie around it."""

import os
import re
from pathlib import Path
from typing import Any

from axllm.errors import ModelError
from axllm.model import config as configs
from axllm.model.axmodel import Header
from axllm.model.builds import Build, chip_family, find_embeddings, list_files
from axllm.model.checkpoint import EMBEDDINGS, embedding_tensors, weight_files
from axllm.model.config import Config
from axllm.model.description import Model
from axllm.model.embedding_models import is_embedding_build
from axllm.model.families import find_family
from axllm.model.host_steps import host_steps
from axllm.model.integrity import check_axmodel, check_file
from axllm.model.layer_kinds import layer_kinds
from axllm.model.tokenizer_files import find_tokenizer, is_tokenizer_folder
from axllm.model.vision_files import build_vision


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
        depth = len(self.build.folder.parts)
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


def describe_build(files: BuildFiles, name: str, tokenizer: Path | None, chip: str | None) -> Model:
    vendor, prefix = files.vendor, files.build.prefix
    configs.refuse_unsupported(vendor, prefix)

    tokenizer_type = str(vendor.values.get("tokenizer_type") or "")
    tokenizer = tokenizer or find_tokenizer(files.places, vendor, chip, find_family(tokenizer_type, prefix))
    if tokenizer.suffix == ".tiktoken":  # such a file does not name its family
        tokenizer_type = tokenizer_type or prefix

    checkpoint = tokenizer if tokenizer.is_dir() else tokenizer.parent
    config = _checkpoint_config([checkpoint, *files.places])
    text_config, generation = configs.text_config(config), Config.read(checkpoint / "generation_config.json")

    embeddings = files.embeddings(checkpoint)
    check_file(embeddings)
    embeds = is_embedding_build(name, vendor, config)
    layers, post = files.layers(_layers_in_config(text_config, embeddings)), files.post(required=not embeds)
    headers = {path: header for path in (*layers, post) if path and (header := check_axmodel(path))}
    if chip:
        _check_chip(headers.get(layers[0]), files.places, chip)

    family = find_family(tokenizer_type, text_config.value("model_type", ""), prefix)
    names = " ".join((tokenizer_type, text_config.value("model_type", ""), prefix))
    adapters = files.adapters(len(layers))
    return Model(
        name,
        files.places[0],
        tokenizer,
        tokenizer_type,
        config=text_config,
        layer_kinds=layer_kinds([vendor, text_config], len(layers), family, names),
        sampling=files.sampling(generation),
        stop_ids=configs.stop_ids(config, text_config, generation),
        layers=layers,
        post=post,
        headers=headers,
        embeddings=embeddings,
        host_steps=host_steps(text_config, vendor, names, files.places),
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
    )


def _is_repository(folder: Path) -> bool:
    return (folder / "post_config.json").exists() or any(map(is_tokenizer_folder, folder.glob("*_tokenizer*")))


def _existing(path: Path | None) -> Path | None:
    return path if path and path.is_file() else None


def _check_chip(header: Header | None, places: list[Path], chip: str) -> None:
    """Refuse a build for another chip. A folder's name may mislead, so it counts only where the file does not tell."""
    if header and header.chip:
        if header.chip != chip:
            raise ModelError(
                f"{places[0]} is compiled for an {header.chip}, but this machine runs {chip} builds. "
                f"Get the model's {chip} build."
            )
        return
    named = next(filter(None, (chip_family(place.name) for place in places)), chip)
    if named != chip:
        raise ModelError(
            f"By its name, {places[0]} is built for an {named}, but this machine runs {chip} builds. "
            f"Get the model's {chip} build, or rename the folder if its name misleads."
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
