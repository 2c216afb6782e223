"""What the headers of a build's files tell without a driver, and what they add to a driver's answers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from axllm.backends.layout import Layout
from axllm.backends.read_layout import norm_output, read_layout
from axllm.backends.stack import POST
from axllm.errors import ModelError
from axllm.model.axmodel import Header
from axllm.model.description import Model
from axllm.model.embeddings import open_embeddings
from axllm.model.signature import Signature, Tensor, Tensors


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
    return {
        layer: _typed_by_header(signature, headers[layer]) if layer in headers else signature
        for layer, signature in reported.items()
    }


def _typed_by_header(signature: Signature, header: Header) -> Signature:
    input_types = {tensor.name: tensor.dtype for group in header.signature for tensor in group.inputs}
    output_types = {tensor.name: tensor.dtype for group in header.signature for tensor in group.outputs}

    def typed(tensor: Tensor, number: int, types: dict[str, np.dtype[Any] | None]) -> Tensor:
        if tensor.dtype is not None:
            return tensor
        # The chip's driver leaves the `_N` off the names of group N.
        return tensor._replace(dtype=types.get(f"{tensor.name}_{number}", types.get(tensor.name)))

    return [
        Tensors([typed(x, number, input_types) for x in inputs], [typed(x, number, output_types) for x in outputs])
        for number, (inputs, outputs) in enumerate(signature)
    ]
