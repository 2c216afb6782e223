"""Check a build's tensors against the contract, and work out its layout from them."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import BF16
from axllm.device.layout import (
    CACHE_OUTPUTS,
    CACHES,
    LAYER_INPUTS,
    LAYER_OUTPUTS,
    PER_LAYER_INPUT,
    Group,
    LayerSpec,
    LayerType,
    Layout,
    OutputHead,
)
from axllm.device.stack import POST
from axllm.model.adapters import LORA_INPUTS
from axllm.model.axmodel import Header, Signature, Tensor, Tensors
from axllm.model.config import LayerKind
from axllm.model.description import Model
from axllm.model.embeddings import open_embeddings

_OPTIONAL_INPUTS = (*LORA_INPUTS, PER_LAYER_INPUT)

Roles = dict[str, Tensor]
T = TypeVar("T")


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


def read_layout(
    layers: Sequence[Signature],
    post: Signature | None,
    kinds: Sequence[LayerKind],
    max_context: int | None,
    embeds: bool = False,
) -> Layout:
    """Check every group of every layer against the contract. Groups past `max_context` are left out."""
    sizes = common_sizes(layers[0])
    files = _once_for_alike(layers, lambda layer: read_layer(layer, layers[layer], sizes))
    specs = tuple(_spec(layer, files, kinds) for layer in range(len(files)))
    limit = _context_limit(files)
    limit = min(limit, max_context or limit)
    each = [_layer_type(file, kind, limit) for file, kind in zip(files, kinds, strict=True)]
    types = tuple(dict.fromkeys(each))
    head, output = _head(post, sizes.hidden, embeds)
    return Layout(
        hidden=sizes.hidden,
        specs=specs,
        head=head,
        post_output=output,
        limit=limit,
        position_rows=_position_rows(files),
        layer_types=types,
        type_of=tuple(map(types.index, each)),
        lora=sizes.lora,
        per_layer_width=sizes.per_layer_width,
    )


def _once_for_alike(items: Sequence[object], compute: Callable[[int], T]) -> list[T]:
    """`compute` for each item's place. Equal items share one result, as most layers have the same tensors."""
    results: list[T] = []
    for place, item in enumerate(items):
        first_alike = items.index(item)
        results.append(results[first_alike] if first_alike < place else compute(place))
    return results


def _spec(layer: int, files: list[LayerFile], kinds: Sequence[LayerKind]) -> LayerSpec:
    """The shapes decide, so no config is needed. But a config that contradicts them is another model's."""
    file, kind = files[layer], kinds[layer]
    if (kind.recurrent and not file.state_bytes) or (kind.kv_source is not None and not file.shares_kv):
        claim = "has linear attention" if kind.recurrent else "reads another layer's K and V"
        raise ModelError(
            f"The config says that layer {layer} {claim}, but its file has other shapes. "
            "The config is another model's, or files of two builds are mixed."
        )
    if file.shares_kv:
        return LayerSpec(0, kv_source=_kv_source(layer, files, kinds))
    return LayerSpec(file.width, state_bytes=file.state_bytes)


def _kv_source(layer: int, files: list[LayerFile], kinds: Sequence[LayerKind]) -> int:
    """The last earlier layer of the same kind that has cache rows of its own."""
    for source in reversed(range(layer)):
        alike = files[source].width == files[layer].width and kinds[source].window == kinds[layer].window
        if alike and not files[source].shares_kv:
            return source
    raise ModelError(f"Layer {layer} reads another layer's K and V, but no earlier layer fits: two builds are mixed.")


def _context_limit(files: list[LayerFile]) -> int:
    attention = [file for file in files if not file.state_bytes]
    if not attention:
        raise ModelError("All layers of this build are recurrent, so none tells the length of its context.")
    return min(max(group.history for group in file.groups if group.rows == 1) for file in attention)


def _position_rows(files: list[LayerFile]) -> dict[int, int]:
    """A recurrent layer may take only the first of mRoPE's three rows."""
    counts: dict[int, int] = {}
    attention_first = sorted(enumerate(files), key=lambda item: bool(item[1].state_bytes))
    for layer, file in attention_first:
        for group, count in zip(file.groups, file.position_rows, strict=True):
            if counts.setdefault(group.rows, count) != count and not (file.state_bytes and count == 1):
                raise ModelError(f"Layer {layer} takes other positions than the others: two builds are mixed.")
    return counts


def _layer_type(file: LayerFile, kind: LayerKind, limit: int) -> LayerType:
    groups = _recurrent_groups(file.groups, limit) if file.state_bytes else file.groups
    needed = _needed(sorted(groups, key=lambda group: (group.history, group.rows)), limit)
    return LayerType(needed, 0, recurrent=True) if file.state_bytes else LayerType(needed, kind.window)


def _recurrent_groups(groups: list[Group], limit: int) -> list[Group]:
    """The last group of each size serves any history. The first of several prefill groups may ignore the state."""
    last = {group.rows: group for group in groups}
    first = {group.rows: group for group in reversed(groups)}
    from_nothing = [group for rows, group in first.items() if rows > 1 and group != last[rows]]
    return from_nothing + [group._replace(history=limit) for group in last.values()]


def _needed(groups: list[Group], limit: int) -> tuple[Group, ...]:
    """Leave out a group if one with the same rows and a shorter history covers the context. They ascend by history."""
    enough = {group.rows: group.history for group in reversed(groups) if group.history >= limit}
    return tuple(group for group in groups if group.history <= enough.get(group.rows, group.history))


def norm_output(post: Signature) -> Tensor | None:
    """The post model's row after the final norm. A build with --ret_postnorm has it beside the logits."""
    inputs, outputs = post[0]
    rows = {x.role: x for x in outputs if inputs and math.prod(x.shape) == math.prod(inputs[0].shape)}
    return rows.get("output_norm") or rows.get("output")


def _head(post: Signature | None, hidden: int, embeds: bool) -> tuple[OutputHead, Tensor | None]:
    if post is None:
        return OutputHead.HIDDEN_STATE, None
    inputs, outputs = post[0]
    if [(tensor.role, tensor.shape, tensor.dtype) for tensor in inputs] != [("input", (1, 1, hidden), BF16)]:
        found = ", ".join(f"{tensor.name} {tensor.shape} {tensor.dtype}" for tensor in inputs)
        raise ModelError(f"The post model takes {found}, not one bf16 row of {hidden}: it is another model's.")
    if embeds:
        normed = norm_output(post)
        return OutputHead.HIDDEN_STATE, normed if normed and normed.dtype in (BF16, np.float32) else None
    roles = {tensor.role: tensor for tensor in outputs if last_size(tensor)}
    logits, best = roles.get("output"), roles.get("indices")
    # A top-k build may give its k best values as `output`, beside their indices.
    if best and best.dtype and best.dtype.kind in "iu" and not (logits and logits.shape[-1] > best.shape[-1]):
        return OutputHead.BEST_TOKEN, best
    if logits and logits.dtype in (BF16, np.float32):
        return OutputHead.LOGITS, logits
    raise ModelError("The post model gives neither bf16 logits ('output') nor 'indices'.")


def model_files(model: Model) -> dict[int, Path]:
    """By layer, and the post model as POST."""
    return dict(enumerate(model.layers)) | ({POST: model.post} if model.post else {})


def model_headers(model: Model) -> dict[int, Header]:
    """By layer, for the files that are plain ONNX."""
    return {layer: model.headers[path] for layer, path in model_files(model).items() if path in model.headers}


def may_hold_norm(model: Model) -> bool:
    """False if the post model's header shows that it does not give the final norm's output."""
    header = model_headers(model).get(POST)
    return header is None or norm_output(header.signature) is not None


def check_build(model: Model, headers: Mapping[int, Header], max_context: int | None) -> Layout | None:
    """Refuse a mixed or unsupported build. Returns its layout, or None if only a driver can read some file."""
    files = model_files(model)
    by_chip = {header.chip: files[layer].name for layer, header in headers.items() if header.chip}
    if len(by_chip) > 1:
        found = " and ".join(f"{name} for the {chip.upper()}" for chip, name in by_chip.items())
        raise ModelError(f"Two builds are mixed in {model.folder}: it holds {found}. Download one build again.")
    if len(headers) < len(files):
        return None
    layers = [headers[layer].signature for layer in range(len(model.layers))]
    post = headers[POST].signature if model.post else None
    layout = read_layout(layers, post, model.layer_kinds, max_context, model.embeds)
    open_embeddings(model, layout.hidden, layout.logit_count, layout.per_layer_width)  # refuses another model's
    return layout


def complete_types(reported: Mapping[int, Signature], headers: Mapping[int, Header]) -> dict[int, Signature]:
    """A driver's signatures, by layer, with the types that it left out. Most drivers name neither bf16 nor fp16."""
    layers = [layer for layer in reported if layer in headers]
    pairs = [(reported[layer], headers[layer].signature) for layer in layers]
    typed = _once_for_alike(pairs, lambda place: _typed_by_header(*pairs[place]))
    return dict(reported) | dict(zip(layers, typed, strict=True))


def _typed_by_header(signature: Signature, header: Signature) -> Signature:
    """Groups go by their place, since a driver may leave the `_N` off their names."""

    def typed(tensors: list[Tensor], declared: list[Tensor]) -> list[Tensor]:
        types = {x.role: x.dtype for x in declared} | {x.name: x.dtype for x in declared}
        return [x._replace(dtype=types.get(x.name)) if x.dtype is None else x for x in tensors]

    groups = zip(signature, chain(header, repeat(header[0])), strict=False)
    return [Tensors(typed(x.inputs, known.inputs), typed(x.outputs, known.outputs)) for x, known in groups]
