"""The model families that the simulator runs, and which code runs each."""

from collections.abc import Callable
from typing import NamedTuple

from axllm.base.errors import ModelError
from axllm.model.config import Config
from axllm.model.description import Model
from axllm.sim.gemma4 import Gemma4Architecture, Gemma4Session
from axllm.sim.network import Architecture, Layer, Network, Qwen3VLArchitecture, Qwen25VLArchitecture
from axllm.sim.qwen35 import DeltaLayer, Qwen35Architecture
from axllm.sim.sessions import GroupTable, LayerSession, RecurrentSession, Session


class Family(NamedTuple):
    architecture: Callable[[Config], Architecture]
    layer_session: Callable[[Network, int, GroupTable, bool, bool], Session]  # as `open_layer`


def _plain_session(network: Network, index: int, groups: GroupTable, mrope: bool, thorough: bool) -> Session:
    return LayerSession(Layer(network, index), groups, mrope, thorough)


def _qwen35_session(network: Network, index: int, groups: GroupTable, mrope: bool, thorough: bool) -> Session:
    if network.model.layer_kinds[index].recurrent:
        return RecurrentSession(DeltaLayer(network, index), groups)
    return _plain_session(network, index, groups, mrope, thorough)


_PLAIN = Family(Architecture, _plain_session)
_FAMILIES = {  # by model_type
    "llama": _PLAIN,
    "qwen2": _PLAIN,
    "qwen2_5_vl": Family(Qwen25VLArchitecture, _plain_session),  # as published, without a text_config
    "qwen2_5_vl_text": Family(Qwen25VLArchitecture, _plain_session),
    "qwen3": _PLAIN,
    "qwen3_vl_text": Family(Qwen3VLArchitecture, _plain_session),
    "qwen3_5_text": Family(Qwen35Architecture, _qwen35_session),
    "gemma3_text": _PLAIN,
    "gemma4_text": Family(Gemma4Architecture, Gemma4Session),
}


def open_network(model: Model, weights: str = "f32") -> Network:
    return Network(model, _family(model).architecture(model.config), weights)


def open_layer(
    network: Network, index: int, groups: GroupTable, mrope: bool = False, thorough: bool = False
) -> Session:
    """One layer as a compiled file. With `mrope`, its prefill groups take three rows of positions."""
    return _family(network.model).layer_session(network, index, groups, mrope, thorough)


def _family(model: Model) -> Family:
    name = model.config.value("model_type", "unknown")
    if name not in _FAMILIES:
        raise ModelError(f"The simulator runs the model types {', '.join(_FAMILIES)}, but this is '{name}'.")
    return _FAMILIES[name]
