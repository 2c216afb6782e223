"""The steps of loading a model that come before its `Engine` is put together."""

from dataclasses import replace
from datetime import date
from typing import Any

from axllm.api.background import Background
from axllm.api.settings import Settings
from axllm.backends.choose import open_stack
from axllm.backends.headers import may_hold_norm
from axllm.backends.stack import Stack
from axllm.decoding.option_checks import check_options
from axllm.errors import InputError, ModelError
from axllm.model.description import Model, Progress
from axllm.model.embedding_models import check_last_token_pooling
from axllm.text.reply_formats import ReplyFormat
from axllm.text.template import ChatTemplate
from axllm.text.tokenizer import Tokenizer
from axllm.vision.reader import family_of


def for_use(model: Model, embeds: bool | None) -> Model:
    """An embedder loads no image encoder, and a post model only for its norm."""
    if embeds or (embeds is None and model.embeds):
        check_last_token_pooling(model)
        return replace(model, embeds=True, vision=None, post=model.post if may_hold_norm(model) else None)
    if model.embeds:
        raise ModelError(f"{model.name} is an embedding model, so it cannot reply. Use Embedder, or 'axllm embed'.")
    return model


def load_text_parts(
    model: Model, today: date | None, trust_remote_code: bool
) -> tuple[Tokenizer, ChatTemplate, ReplyFormat, set[int]]:
    """Probing the template also compiles it, so the first request does not wait for that."""
    from axllm.text.loading import load_text
    from axllm.text.template_probe import find_reply_format, find_turn_ends

    reserved = family.reserved if (family := family_of(model)) else ()
    tokenizer, template, stop_ids = load_text(model, today, trust_remote_code, reserved)
    reply_format = find_reply_format(template)
    return tokenizer, template, reply_format, stop_ids | find_turn_ends(template, tokenizer, reply_format)


def load_stack(model: Model, settings: Settings, progress: Progress, text: Background[Any]) -> Stack:
    """Stops at the next file if the tokenizer fails meanwhile. If both fail, the error is always the tokenizer's."""

    def before_each_file(done: int, total: int) -> None:
        text.raise_if_failed()
        progress(done, total)

    try:
        return open_stack(
            model,
            settings.backend,
            devices=settings.cards(model),
            max_context=settings.max_context,
            device_memory=settings.device_memory,
            groups=settings.groups,
            weights=settings.weights,
            progress=before_each_file,
        )
    except Exception:  # Ctrl-C does not wait
        text.result()
        raise


def default_options(model: Model) -> dict[str, Any]:
    defaults = model.sampling | ({} if model.thinking is None else {"enable_thinking": model.thinking})
    try:
        check_options({}, defaults)
    except InputError as error:
        raise ModelError(f"The sampling settings in {model.folder} are wrong: {error}") from error
    return defaults
