"""The image encoders that the simulator runs, and which code runs each."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import Array
from axllm.device.encoder import Encoder
from axllm.model.axmodel import Tensors
from axllm.model.config import Config
from axllm.model.description import Model
from axllm.sim.qwen_vision import Qwen3Encoder, Qwen25Encoder
from axllm.sim.smolvlm import SmolVlmEncoder


class SimEncoder(Protocol):
    """A checkpoint's vision tower, with the tensors that it has once it is compiled. Making one reads no weights."""

    @property
    def tensors(self) -> Tensors: ...

    def load(self) -> Callable[[Array], list[Array]]:
        """Read the weights. Returns the function from the input to the outputs."""


# By `VisionFiles.family`.
ENCODERS: dict[str, Callable[[Model], SimEncoder]] = {
    "SmolVLM": SmolVlmEncoder,
    "SmolVLM2": SmolVlmEncoder,
    "Qwen2.5-VL": Qwen25Encoder,
    "Qwen3-VL": Qwen3Encoder,
    "Qwen3.5": Qwen3Encoder,
}


def why_not_simulated(model: Model) -> str | None:
    family = model.vision.family if model.vision else "a text model"
    if family in ENCODERS:
        return None
    return f"The simulator runs the image encoders of {', '.join(ENCODERS)}, but not that of {family}."


def open_sim_encoder(model: Model) -> SimEncoder:
    if problem := why_not_simulated(model):
        raise ModelError(problem)
    assert model.vision
    return ENCODERS[model.vision.family](model)


class SimulatedEncoder(Encoder):
    _encode: Callable[[Array], list[Array]] | None = None

    @cached_property
    def _tower(self) -> SimEncoder:
        return open_sim_encoder(self._model)

    @cached_property
    def identity(self) -> str:
        """The settings. The weights are among the model's own."""
        vision = self._model.vision
        assert vision
        preprocessor = Config.read(vision.folder / "preprocessor_config.json")
        return json.dumps([vision.size, vision.config.values["vision_config"], preprocessor.values], sort_keys=True)

    def _declared_tensors(self) -> Tensors:
        return self._tower.tensors

    def _load(self) -> Tensors:
        self._encode = self._tower.load()
        return self._tower.tensors

    def _run(self, pixels: Array) -> list[Array]:
        assert self._encode
        with np.errstate(all="ignore"):  # like a device, pass NaN on without a word
            return self._encode(pixels)

    def _unload(self) -> None:
        self._encode = None
