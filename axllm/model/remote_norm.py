"""Fetch the final norm that an embedding build lacks, without downloading the checkpoint that holds it."""

import re
import urllib.request
from collections.abc import Iterable
from typing import Any

from axllm.base.errors import ModelError
from axllm.base.files import parse_json
from axllm.base.tensors import MAX_HEADER, encode_header
from axllm.model.checkpoint import COMPARED_ROWS

_NORM, _TABLE = "norm.weight", "embed_tokens.weight"
_TIMEOUT = 30  # seconds


def original_of(repo: str) -> str | None:
    """The hub id of the checkpoint that a build was compiled from: by its name, else by its model card."""
    import huggingface_hub

    if size := re.search(r"qwen3.embedding.([\d.]+b)", repo.lower()):
        return f"Qwen/Qwen3-Embedding-{size[1].upper()}"
    card = huggingface_hub.model_info(repo).card_data
    if not (card and card.base_model):
        return None
    return card.base_model[0] if isinstance(card.base_model, list) else card.base_model


def read_excerpt(repo: str, shards: Iterable[str]) -> bytes:
    """A safetensors file with the final norm, and the embedding table's first rows to tell whose norm it is."""
    shapes: dict[str, tuple[str, tuple[int, ...]]] = {}
    data = b""
    for shard in shards:
        start, header = _read_header(repo, shard)
        for name, tensor in header.items():
            if name.removeprefix("model.") not in (_NORM, _TABLE):
                continue
            (begin, end), (rows, *rest) = tensor["data_offsets"], tensor["shape"]
            kept = min(rows, COMPARED_ROWS) if name.endswith(_TABLE) else rows
            shapes[name] = tensor["dtype"], (kept, *rest)
            data += _read_range(repo, shard, start + begin, (end - begin) // rows * kept)
    if len(shapes) != 2:
        raise ModelError(f"{repo} has no safetensors weights with {_NORM} and {_TABLE}")
    return encode_header(shapes, {"source": repo}) + data


def _read_header(repo: str, shard: str) -> tuple[int, dict[str, Any]]:
    """Where the tensors' data begins, and their descriptions."""
    length = int.from_bytes(_read_range(repo, shard, 0, 8), "little")
    return 8 + length, parse_json(_read_range(repo, shard, 8, min(length, MAX_HEADER)).decode())


def _read_range(repo: str, file: str, start: int, size: int) -> bytes:
    """The hub's client downloads only whole files."""
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    request = urllib.request.Request(hf_hub_url(repo, file), headers={"Range": f"bytes={start}-{start + size - 1}"})
    for name, value in build_hf_headers().items():
        request.add_unredirected_header(name, value)  # the token is for the hub, and not for its storage
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
        data = response.read(size)
    if response.status != 206 or len(data) != size:
        raise ModelError(f"the server did not send the part of {file} that was asked for")
    return data
