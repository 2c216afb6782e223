"""LoRA adapters, from the vendor's packed files or a PEFT folder, as the matrices that layers take."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from axllm.base.errors import InputError, ModelError
from axllm.base.files import Stamp, file_stamp, user_path
from axllm.base.tensors import BF16, Array, StoredTensor, to_float32
from axllm.model.builds import check_file
from axllm.model.checkpoint import read_tensors
from axllm.model.config import Config

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
# A is (rank, in). B is (out, rank), already times alpha/rank. Packed files keep this order.
LORA_INPUTS = tuple(f"lora_{projection}_proj_{half}" for projection in PROJECTIONS for half in "ab")

_NOT_PLAIN = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
)

Shapes = Mapping[str, tuple[int, ...]]
FileStamps = tuple[tuple[Path, Stamp | None], ...]


class Adapter(ABC):
    def __init__(self, files: list[Path]) -> None:
        for path in files:
            check_file(path)
        self.files = files
        # Rows computed before a file was retrained in place must not be reused.
        self.key: FileStamps = tuple((path, file_stamp(path)) for path in files)

    @abstractmethod
    def rank(self, width: int) -> int:
        """`width` is the sum of all projections' inputs and outputs."""

    @abstractmethod
    def matrices(self, layer: int, shapes: Shapes) -> dict[str, Array]:
        """One layer's 14 inputs in bf16."""


class PackedAdapter(Adapter):
    def rank(self, width: int) -> int:
        return max(1, self.files[0].stat().st_size // (2 * width))

    def matrices(self, layer: int, shapes: Shapes) -> dict[str, Array]:
        path, offset, matrices = self.files[layer], 0, {}
        needed = 2 * sum(map(math.prod, shapes.values()))
        if path.stat().st_size != needed:
            raise ModelError(
                f"The adapter file {path} has {path.stat().st_size} bytes, but this build takes {needed}. "
                "It is truncated, or packed for another model or rank."
            )
        for name in LORA_INPUTS:
            matrices[name] = StoredTensor(path, BF16, shapes[name], offset).read()
            offset += matrices[name].nbytes
        return matrices


class PeftAdapter(Adapter):
    def __init__(self, folder: Path, layers: int) -> None:
        super().__init__([folder / "adapter_config.json", folder / "adapter_model.safetensors"])
        config = Config.read(self.files[0])
        for key in _NOT_PLAIN:
            if config.values.get(key):
                raise ModelError(f"The adapter in {folder} uses {key}. Only plain LoRA is supported.")
        if re.match("pissa|olora|corda|loftq", start := str(config.values.get("init_lora_weights"))):
            raise ModelError(
                f"The adapter in {folder} began with {start}, which changes the base weights. Convert it to LoRA."
            )
        self._rank = config.size("r")
        divisor = math.sqrt(self._rank) if config.get("use_rslora", bool) else self._rank
        self._scale = config.value("lora_alpha", 8.0) / divisor
        self._tensors: dict[tuple[int, str], StoredTensor] = {}
        for key, tensor in read_tensors(self.files[1:]).items():
            match = re.fullmatch(r".*layers\.(\d+)\.\w+\.(\w+)\.lora_([AB])(\.\w+)?\.weight", key)
            name = f"lora_{match[2]}_{match[3].lower()}" if match else ""
            if not match or name not in LORA_INPUTS or int(match[1]) >= layers:
                raise ModelError(f"The adapter in {folder} changes {key}, which this model cannot take.")
            self._tensors[int(match[1]), name] = tensor
        covered = len({layer for layer, _ in self._tensors})
        if covered < layers and _targets_every_layer(config):
            raise ModelError(f"The adapter in {folder} has {covered} layers, but this model has {layers}.")

    def rank(self, width: int) -> int:
        return self._rank

    def matrices(self, layer: int, shapes: Shapes) -> dict[str, Array]:
        matrices = {}
        for name, shape in shapes.items():
            matrices[name] = np.zeros(shape, BF16)  # zeros add nothing, so they can pad a lower rank
            if stored := self._tensors.get((layer, name)):
                source, target = to_float32(stored.read()), matrices[name].reshape(shape[-2:])
                if name.endswith("_b"):
                    source, target = source.T * self._scale, target.T
                if source.shape[1:] != target.shape[1:] or len(source) > len(target):
                    raise ModelError(
                        f"The adapter's {name} is {stored.shape}, but this build takes {shape}. "
                        "It is for another model, or its rank is too high."
                    )
                target[: len(source)] = source
        return matrices


def _targets_every_layer(config: Config) -> bool:
    targets = config.values.get("target_modules")  # a string is a regular expression, which may pick layers
    picked = "layers_to_transform" in config or config.values.get("exclude_modules")
    return isinstance(targets, list) and not picked and not re.search(r"\d", str(targets))


def open_adapter(name: str, declared: Mapping[str, list[Path] | Path], layers: int) -> Adapter:
    """`name` is one that the model or the caller declared, or a folder."""
    source = declared.get(name, user_path(name))
    if isinstance(source, list):
        return PackedAdapter(source)
    if os.path.isfile(source / "adapter_config.json"):
        return PeftAdapter(source, layers)
    files = source.glob("*.bin") if os.path.isdir(source) else ()
    packed = sorted(files, key=lambda path: [*map(int, re.findall(r"\d+", path.name))])
    if len(packed) == layers:
        return PackedAdapter(packed)
    known = f" The named ones are: {', '.join(declared)}." if declared and name not in declared else ""
    error = ModelError if name in declared else InputError  # a request that names a declared one is not at fault
    raise error(f"No adapter '{name}': {source} holds neither PEFT's files nor a packed .bin per layer.{known}")
