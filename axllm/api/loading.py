"""The steps of loading a model that come before its `Engine` is put together."""

import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from typing import Any, Generic, TypeVar

from axllm.api.settings import Settings
from axllm.base.errors import InputError, ModelError
from axllm.base.options import check_options
from axllm.chat.reply_formats import ReplyFormat
from axllm.chat.template import ChatTemplate
from axllm.device.contract import may_hold_norm
from axllm.device.stack import Stack
from axllm.model.description import Model, Progress
from axllm.model.folder import check_last_token_pooling
from axllm.runtime.backends import open_stack
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.vision.reader import family_of

T = TypeVar("T")


class Background(Generic[T]):
    """For work that needs no undoing. Unlike an executor's, this thread does not hold up the exit after Ctrl-C."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=[function], name="axllm-load", daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._result = function()
        except BaseException as error:
            self._error = error

    def raise_if_failed(self) -> None:
        """Does not wait."""
        if self._error:
            raise self._error

    def result(self) -> T:
        self._thread.join()
        self.raise_if_failed()
        return self._result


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
    from axllm.chat.loading import load_text

    reserved = family.reserved if (family := family_of(model)) else ()
    tokenizer, template, stop_ids = load_text(model, today, trust_remote_code, reserved)
    return tokenizer, template, template.output.reply_format, stop_ids | template.output.turn_ends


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
