"""Describe the model in a folder, whichever of the layouts in docs/models.md it has."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from axllm.errors import ModelError
from axllm.model import config as configs
from axllm.model.builds import Build, choose_build, find_builds, list_files
from axllm.model.checkpoint import is_headless, weight_files
from axllm.model.compiled import BuildFiles, describe_build
from axllm.model.config import Config
from axllm.model.description import Model
from axllm.model.families import find_family
from axllm.model.host_steps import host_steps
from axllm.model.integrity import check_file
from axllm.model.layer_kinds import layer_kinds
from axllm.model.other_formats import other_format
from axllm.model.vision_files import checkpoint_vision

DetectChip = Callable[[], str | None]  # called late: a checkpoint needs no driver


def describe(folder: Path, name: str, tokenizer: Path | None, build: str | None, chip: DetectChip) -> Model:
    files = list_files(folder)
    builds = find_builds(files)
    weights, twin = weight_files(folder), folder.with_name(f"{folder.name or '.'}_axmodel")
    if twin.is_dir() and not any(path.exists() for path in weights):
        weights = []  # the vendor's examples keep an index without its shards
    if weights and not build and not any(found.folder == PurePosixPath() for found in builds):
        return _checkpoint(folder, name, tokenizer or folder, weights)
    vendor = configs.vendor_config(folder)
    builds = builds or _declared_build(vendor, folder)
    if builds:
        machine = chip()
        chosen = choose_build(builds, build, machine, vendor.value("template_filename_axmodel", ""))
        return describe_build(BuildFiles(folder, chosen), name, tokenizer, machine)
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


def _checkpoint(folder: Path, name: str, tokenizer: Path, weights: list[Path]) -> Model:
    config = Config.read(folder / "config.json")
    if not config:
        raise ModelError(f"{folder} has weights but no config.json. Download the whole checkpoint.")
    configs.refuse_unsupported(config)
    text, generation = configs.text_config(config), Config.read(folder / "generation_config.json")
    for path in weights:
        check_file(path)
    layers, model_type = text.size("num_hidden_layers"), text.value("model_type", "")
    return Model(
        name,
        folder,
        tokenizer,
        tokenizer_family=model_type,
        config=text,
        layer_kinds=layer_kinds([text], layers, find_family(model_type), model_type),
        sampling=configs.sampling_from_generation_config(generation),
        stop_ids=configs.stop_ids(config, text, generation),
        host_steps=host_steps(text, Config(), model_type),
        weights=weights,
        embeds=is_headless(weights),
        vision=checkpoint_vision(config, folder),
    )
