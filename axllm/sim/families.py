"""The model families that the simulator runs. Each is one row of `FAMILIES`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from axllm.base.errors import ModelError
from axllm.model.description import Model
from axllm.sim.gemma4 import Gemma4Architecture, Gemma4Session
from axllm.sim.network import Architecture, Gemma3Architecture, Network, Qwen3VLArchitecture, Qwen25VLArchitecture
from axllm.sim.qwen35 import DeltaLayer, Qwen35Architecture
from axllm.sim.sessions import GroupTable, LayerSession, RecurrentSession, Session


class Family(NamedTuple):
    architecture: type[Architecture] = Architecture
    defaults: Mapping[str, float] = {}  # those of transformers, where they are not a Llama's
    attention: Callable[[Network, int, GroupTable, bool], Session] = LayerSession  # called as `open_layer` is


_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_GEMMA_3 = _GEMMA | {"query_pre_attn_scalar": 256.0, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
_PADDLE_OCR = {"head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 5e5}

FAMILIES = {  # by model_type
    "llama": Family(),
    "qwen2": Family(),
    "qwen2_5_vl": Family(Qwen25VLArchitecture),  # as published, without a text_config
    "qwen2_5_vl_text": Family(Qwen25VLArchitecture),
    "paddleocr_vl": Family(Qwen25VLArchitecture, _PADDLE_OCR),  # as published, without a text_config
    "paddleocr_vl_text": Family(Qwen25VLArchitecture, _PADDLE_OCR),
    "qwen3": Family(defaults={"head_dim": 128}),
    "qwen3_vl_text": Family(Qwen3VLArchitecture, {"head_dim": 128}),
    "qwen3_5_text": Family(Qwen35Architecture, {"head_dim": 256, "partial_rotary_factor": 0.25}),
    "gemma3_text": Family(Gemma3Architecture, _GEMMA_3),
    "gemma4_text": Family(Gemma4Architecture, _GEMMA, Gemma4Session),
}


def open_network(model: Model, weights: str = "f32") -> Network:
    name = model.config.value("model_type", "unknown")
    if not (family := FAMILIES.get(name)):
        raise ModelError(f"The simulator runs the model types {', '.join(FAMILIES)}, but this is '{name}'.")
    return Network(model, family.architecture(model.config.with_defaults(family.defaults)), weights)


def open_layer(network: Network, index: int, groups: GroupTable, mrope: bool = False) -> Session:
    """One layer as a compiled file. With `mrope`, its prefill groups take three rows of positions."""
    if network.model.layer_kinds[index].recurrent and isinstance(network.shape, Qwen35Architecture):
        return RecurrentSession(DeltaLayer(network, index), groups)
    return FAMILIES[network.model.config.need("model_type", str)].attention(network, index, groups, mrope)
