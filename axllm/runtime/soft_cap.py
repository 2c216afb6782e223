"""Soft-capping: Gemma's logits are limit * tanh(z / limit). No file says whether a post model has done that."""

from dataclasses import dataclass

import numpy as np

from axllm.backends.layout import OutputHead
from axllm.backends.stack import Stack
from axllm.errors import ModelError
from axllm.model.description import Model
from axllm.model.embeddings import Embeddings
from axllm.tensors import BF16, Array, to_float32

HOST, POST_MODEL = "host", "post model"
_PROBES, _VOTES_NEEDED = 8, 6
_CLEARLY = 3  # how many times better one explanation of a probe must fit than the other
_ROUNDING = 0.02  # how far from the limit a capped logit may come out


@dataclass(frozen=True)
class SoftCap:
    limit: float
    applied_by: str = HOST

    def apply(self, logits: Array) -> Array:
        if self.applied_by == POST_MODEL:
            return logits
        # An infinite logit must stay a fault, and not pass for the limit.
        return np.where(np.isfinite(logits), self.limit * np.tanh(logits / self.limit), logits)


def settle_soft_cap(model: Model, stack: Stack, embeddings: Embeddings) -> SoftCap | None:
    """Feed the post model some embedding rows. The output head is the same table, so each gives one large logit."""
    limit = model.host_steps.soft_cap
    if not limit or stack.layout.head is not OutputHead.LOGITS:
        return None
    if not model.compiled:  # the simulator's post model never caps
        return SoftCap(limit, HOST)
    votes = []
    for probe in range(1, _PROBES + 1):
        row = embeddings[probe * len(embeddings) // (_PROBES + 1)].astype(BF16)
        logits = np.abs(to_float32(stack.post_of(row)))
        if logits.max() > limit * (1 + _ROUNDING):  # no capped logit can be
            return SoftCap(limit, HOST)
        stops_at_limit = logits.max() >= limit * (1 - _ROUNDING)
        votes.append(POST_MODEL if stops_at_limit else _vote_by_halves(stack, row, int(logits.argmax()), limit))
    for applied_by in (HOST, POST_MODEL):
        if votes.count(applied_by) >= _VOTES_NEEDED:
            return SoftCap(limit, applied_by)
    raise ModelError(
        f"The logits of {model.name} need a soft cap of {limit:g}, but its post model does not show whether it applies "
        "the cap. The cap or the embedding file may be another model's. "
        "Point --tokenizer at the original checkpoint, whose config.json gives the cap."
    )


def _vote_by_halves(stack: Stack, row: Array, token: int, limit: float) -> str | None:
    """Who must cap, judged by a logit below the limit.

    Without a cap, a logit times its row's length is linear in the row. So the row's two halves add up to the whole.
    With a cap, they do so only once it is undone.
    """
    first, second = row.copy(), row.copy()
    first[len(row) // 2 :] = second[: len(row) // 2] = 0
    parts = (row, first, second)
    logits = np.array([float(stack.post_of(part)[token]) for part in parts])
    uncapped = limit * np.arctanh(np.clip(logits / limit, -0.999, 0.999))
    weights = np.linalg.norm(to_float32(np.stack(parts)), axis=1) * [1, -1, -1]
    error_as_given, error_uncapped = abs(weights @ logits), abs(weights @ uncapped)
    if _CLEARLY * error_as_given < error_uncapped:
        return HOST
    return POST_MODEL if _CLEARLY * error_uncapped < error_as_given else None
