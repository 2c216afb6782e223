"""Notice a prompt that is an edited form of a stored one, and so gets little from it."""

from typing import NamedTuple

import numpy as np

from axllm.cache.file import Entry
from axllm.runtime.prompt import common_prefix
from axllm.tensors import Array

CHANGING_END = 64  # tokens of a system prompt, such as a line with the time, that may differ from the stored ones
_NOTICEABLE = 32  # tokens; losing fewer is not worth a warning
_CANDIDATES = 8  # entries that are looked at for one prompt
_SAMPLES, _SAMPLE_TOKENS = 16, 6


class NearMiss(NamedTuple):
    entry: Entry
    shared: int  # the tokens before the first difference


def find_near_miss(matches: list[tuple[int, Entry]], keys: Array) -> NearMiss | None:
    """A built entry of which the prompt has most, but cannot reuse it. `matches` come from `Store.matches`."""
    if any(length == len(entry.tokens) for length, entry in matches):
        return None  # it has a cache of its own, beside which an older revision may lie
    for usable, entry in [match for match in matches if match[1].pinned][:_CANDIDATES]:
        if entry.tokens[0] != keys[0] and min(entry.tokens[0], keys[0]) < 0:
            continue  # it has another salt, and so is not meant for this prompt
        shared = common_prefix(entry.tokens, keys)
        loses_much = len(entry.tokens) - shared >= _NOTICEABLE or shared - usable > CHANGING_END
        if loses_much and shared < len(keys) and _mostly_occurs(entry.tokens[usable:], keys[usable:]):
            return NearMiss(entry, shared)
    return None


def _mostly_occurs(stored: Array, keys: Array) -> bool:
    """Judged by short runs of tokens, which an edit elsewhere moves but does not change."""
    prompt = keys.astype(stored.dtype).tobytes()
    starts = np.linspace(0, len(stored) - _SAMPLE_TOKENS, _SAMPLES, dtype=int)
    found = sum(stored[start : start + _SAMPLE_TOKENS].tobytes() in prompt for start in starts)
    return 2 * found > _SAMPLES
