"""Check one layer file's tensors against the contract, and tell which kind of layer it holds."""

import math
from typing import NamedTuple

import numpy as np

from axllm.backends.layout import CACHE_OUTPUTS, CACHES, LAYER_INPUTS, LAYER_OUTPUTS, PER_LAYER_INPUT, Group
from axllm.errors import ModelError
from axllm.model.adapters import LORA_INPUTS
from axllm.model.signature import Signature, Tensor, Tensors
from axllm.tensors import BF16

_OPTIONAL_INPUTS = (*LORA_INPUTS, PER_LAYER_INPUT)

Roles = dict[str, Tensor]


class CommonSizes(NamedTuple):
    """What all layers of a build have alike."""

    hidden: int
    per_layer_width: int
    lora: dict[str, tuple[int, ...]]


class LayerFile(NamedTuple):
    groups: list[Group]  # in the file's order. A recurrent layer's have no history.
    position_rows: list[int]  # per group
    width: int  # of the cache rows that it reads; 0 if it is recurrent
    shares_kv: bool
    state_bytes: tuple[int, int] | None


def common_sizes(first_layer: Signature) -> CommonSizes:
    roles = _roles(0, first_layer[0])
    lora = {name: roles[name].shape for name in LORA_INPUTS if name in roles}
    per_layer_width = roles[PER_LAYER_INPUT].shape[-1] if PER_LAYER_INPUT in roles else 0
    return CommonSizes(roles["input"].shape[-1], per_layer_width, lora)


def read_layer(layer: int, signature: Signature, sizes: CommonSizes) -> LayerFile:
    """Its decode group tells a layer's kind."""
    groups = [_roles(layer, tensors) for tensors in signature]
    decode = next((roles for roles in groups if _rows(roles) == 1 and (_history(roles) or _is_recurrent(roles))), None)
    if decode is None:
        raise ModelError(f"Layer {layer} has no decode group, so this model cannot generate text.")
    recurrent = _is_recurrent(decode)
    state_bytes = (decode["K_cache"].nbytes, decode["V_cache"].nbytes) if recurrent else None
    width = 0 if recurrent else decode["K_cache"].shape[-1]
    shares_kv = not recurrent and decode["K_cache"].shape == (1, decode["mask"].shape[-1], width)
    for number, roles in enumerate(groups):
        where = f"Layer {layer}, group {number}"
        _check_common(where, roles, sizes)
        if state_bytes:
            _check_recurrent(where, roles, state_bytes)
        else:
            _check_attention(where, roles, width, shares_kv)
    return LayerFile(
        [Group(number, _rows(roles), _history(roles)) for number, roles in enumerate(groups)],
        [_cells(roles["indices"]) // _rows(roles) for roles in groups],
        width,
        shares_kv,
        state_bytes,
    )


def read_groups(layer: int, signature: Signature, first_layer: Signature) -> list[Group]:
    """One layer's groups, in the file's order. Its sizes must be those of the first layer."""
    return read_layer(layer, signature, common_sizes(first_layer)).groups


def last_size(tensor: Tensor) -> int:
    """0 for a scalar, and for a size that is not fixed."""
    return tensor.shape[-1] if tensor.shape else 0


def _cells(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def _rows(roles: Roles) -> int:
    return roles["indices"].shape[-1]


def _history(roles: Roles) -> int:
    return max(roles["mask"].shape[-1] - _rows(roles), 0)


def _is_recurrent(decode: Roles) -> bool:
    """Such a layer gives its whole state back, and its mask shows no history."""
    new_state = decode.get("K_cache_out")
    return new_state is not None and _cells(new_state) == _cells(decode["K_cache"]) and _cells(decode["mask"]) == 1


def _roles(layer: int, tensors: Tensors) -> Roles:
    for tensor in tensors.inputs:
        if tensor.role not in LAYER_INPUTS + _OPTIONAL_INPUTS:
            raise ModelError(f"Layer {layer} has the input '{tensor.name}', which is not supported.")
    roles = {tensor.role: tensor for tensor in tensors.inputs}
    roles |= {tensor.role: tensor for tensor in tensors.outputs if tensor.role in LAYER_OUTPUTS}
    present = tuple(role for role in _OPTIONAL_INPUTS if role in roles)
    for role in (*LAYER_INPUTS, "output", *present):
        _need(f"Layer {layer}", roles, role)
        if role not in CACHES:  # a recurrent layer's state may have any type
            _check_type(f"Layer {layer}", roles[role])
    return roles


def _need(where: str, roles: Roles, role: str) -> Tensor:
    if role not in roles or not last_size(roles[role]):
        raise ModelError(f"{where} has no '{role}', so it is not a language model's layer that axllm knows.")
    return roles[role]


def _check_type(where: str, tensor: Tensor) -> None:
    dtype = tensor.dtype
    if dtype is None:
        raise ModelError(
            f"{where}: neither the file nor the driver tells the type of '{tensor.role}', and only bf16 is supported. "
            "Use a build that is not encrypted, or a driver that names bf16 (SDK 2.18 for the AX650, 3.12 for the "
            "AX630C)."
        )
    if dtype not in ((np.uint32, np.int32) if tensor.role == "indices" else (BF16,)):
        found = "fp16" if dtype == np.float16 else dtype
        raise ModelError(
            f"{where}: '{tensor.role}' is {found}, but only bf16 hidden states are supported. "
            "Compile with --hidden_state_type bf16."
        )


def _check_size(where: str, role: str, found: object, expected: object) -> None:
    if found != expected:
        raise ModelError(f"{where}: '{role}' is {found}, not {expected}. Files of two builds are mixed.")


def _check_common(where: str, roles: Roles, sizes: CommonSizes) -> None:
    rows = _rows(roles)
    expected = sizes.lora | dict.fromkeys(("input", "output"), (1, rows, sizes.hidden))
    if sizes.per_layer_width:
        expected[PER_LAYER_INPUT] = (1, rows, sizes.per_layer_width)
    for role in ("input", "output", *_OPTIONAL_INPUTS):
        _check_size(where, role, roles[role].shape if role in roles else None, expected.get(role))


def _check_recurrent(where: str, roles: Roles, state_bytes: tuple[int, int]) -> None:
    _check_size(where, "mask", f"{_cells(roles['mask'])} values", f"{_rows(roles)} values")
    for role, size in zip(CACHES + CACHE_OUTPUTS, state_bytes * 2, strict=True):
        _check_size(where, role, f"{_need(where, roles, role).nbytes} bytes", f"{size} bytes")


def _check_attention(where: str, roles: Roles, width: int, shares_kv: bool) -> None:
    rows, history = _rows(roles), _history(roles)
    _check_size(where, "mask", roles["mask"].shape, (1, rows, history + rows))
    if shares_kv:  # its caches hold the current rows too, and its own K and V are of no use
        expected = dict.fromkeys(CACHES, (1, history + rows, width))
    else:
        expected = dict.fromkeys(CACHE_OUTPUTS, (1, rows, width))
        expected |= dict.fromkeys(CACHES if history else (), (1, history, width))
    for role, shape in expected.items():
        _check_type(where, _need(where, roles, role))
        _check_size(where, role, roles[role].shape, shape)
