"""From a chat and its labels to a checked classification."""

from collections.abc import Mapping
from typing import Any

from axllm.api.engine import Engine
from axllm.backends.layout import OutputHead
from axllm.decoding.labels import Classification
from axllm.decoding.request import Request
from axllm.errors import ContextOverflowError, InputError
from axllm.parameters import read_switch
from axllm.text.messages import is_list

_OPTIONS = ("tools", "adapter", "trim", "enable_thinking", "cache_salt")


def classification(engine: Engine, messages: Any, labels: Any, options: Mapping[str, Any]) -> Classification:
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - set(_OPTIONS):
        raise InputError(f"classify samples nothing, so it has no option {name!r:.60}. It takes {', '.join(_OPTIONS)}.")
    if read_switch("enable_thinking", given.get("enable_thinking")):
        raise InputError("classify reads the label at the start of the reply, so the model cannot think first.")
    if engine.layout.head is not OutputHead.LOGITS:
        raise InputError("This build was compiled with --post_topk and gives no logits, so it cannot classify.")
    request = engine.requests.chat(messages, engine.requests.options(given | {"enable_thinking": False}))
    tokens = _label_tokens(engine, request, labels)
    longest = len(request.prompt) + max(map(len, tokens.values()))
    if longest > engine.layout.limit:
        raise ContextOverflowError(longest, engine.layout.limit)
    return Classification(request.prompt, request.adapter, tokens, engine.stop_ids)


def _label_tokens(engine: Engine, request: Request, labels: Any) -> dict[str, list[int]]:
    """Each label as the model would write it at the start of its reply."""
    if not is_list(labels) or not labels or not all(isinstance(label, str) and label for label in labels):
        raise InputError("labels must be a list of texts, like ['yes', 'no']. Neither it nor they may be empty.")
    tokenizer, reply_format = engine.tokenizer, request.reply_format
    # Some templates open a thought whatever they are told.
    opening = tokenizer.encode(reply_format.end_think + reply_format.after_thought) if request.in_thought else []
    space = " " if reply_format.leading_space else ""
    label_of: dict[tuple[int, ...], str] = {}
    for label in labels:
        ids = tuple(opening + tokenizer.encode_plain(space + label))
        if ids in label_of:
            raise InputError(
                f"The labels {label_of[ids]!r:.40} and {label!r:.40} are the same to the model. Give each once."
            )
        if max(ids, default=0) >= engine.vocab or len(ids) == len(opening):
            raise InputError(f"The model has no tokens for the label {label!r:.40}.")
        label_of[ids] = label
    if not engine.stop_ids and any(ids[:end] in label_of for ids in label_of for end in range(len(ids))):
        raise InputError("This model has no end-of-text token, so no label can be the start of another.")
    return {label: list(ids) for ids, label in label_of.items()}
