"""The weights of a model's final norm. No layer file holds them, and an embedding needs them on the host."""

from pathlib import Path

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import BF16, Array, to_float32
from axllm.device.stack import Stack
from axllm.model.checkpoint import COMPARED_ROWS, EMBEDDINGS, embedding_tensors, norm_offset, read_tensors, weight_files
from axllm.model.description import Model
from axllm.model.embeddings import Embeddings
from axllm.model.store import NORM_EXCERPT
from axllm.runtime.checks import similarity

_IS_A_NORM = 0.99  # the correlation of a post model's output with what its weights predict


def final_norm(model: Model, stack: Stack, embeddings: Embeddings) -> Array:
    """(H,) float32: from the post model, else from the original checkpoint or what `pull` kept of it."""
    if stack.layout.post_output:
        return _from_post_model(model, stack)
    cause = "does not hold its final norm"
    for files in _checkpoints(model):
        stored = read_tensors(files, "norm.weight").get("model.norm.weight")
        if stored is None:
            continue
        if stored.shape == embeddings.table.shape[1:] and _has_same_table(files, embeddings):
            return to_float32(stored.read()) + norm_offset(model.config)
        cause = f"does not hold its final norm, and was not compiled from the checkpoint in {stored.path}"
    raise ModelError(
        f"{model.name} {cause}. Without the norm, its vectors would not be the original model's. "
        "Run 'axllm pull' for it again, or point --tokenizer (tokenizer=) at the original checkpoint's folder. "
        "To match vectors that were stored without the norm, pass --no-final-norm (final_norm=False)."
    )


def _from_post_model(model: Model, stack: Stack) -> Array:
    """A row of ones has a root mean square of 1, so the norm turns it into its weights."""
    hidden = stack.layout.hidden
    weights = stack.post_of(np.ones(hidden, BF16)).astype(np.float32)
    ramp = np.linspace(-1, 2, hidden, dtype=np.float32).astype(BF16)
    if similarity(stack.post_of(ramp), weights * to_float32(ramp)) < _IS_A_NORM:
        raise ModelError(
            f"The post model of {model.name} does not compute an RMS norm. "
            "It is damaged, or does more than that, which is not supported."
        )
    return weights


def _checkpoints(model: Model) -> list[list[Path]]:
    """The files of each one that may hold the norm."""
    folder = model.tokenizer if model.tokenizer.is_dir() else model.tokenizer.parent
    candidates = [weight_files(folder), [folder / NORM_EXCERPT], [model.folder / NORM_EXCERPT]]
    return [list(filter(Path.exists, files)) for files in candidates]


def _has_same_table(files: list[Path], embeddings: Embeddings) -> bool:
    """A model and its fine-tunes share a tokenizer, but not a norm. Without a table, we cannot tell."""
    stored = embedding_tensors(files).get(EMBEDDINGS)
    if stored is None:
        return True
    rows = np.linspace(0, min(stored.shape[0], len(embeddings)) - 1, COMPARED_ROWS, dtype=int).tolist()
    return np.allclose(to_float32(stored.map()[rows]), to_float32(embeddings.table[rows]), rtol=0.01, atol=1e-6)
