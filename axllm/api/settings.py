"""How a model is to be loaded: the keyword arguments of `LLM`, checked."""

import datetime
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from axllm.base.errors import InputError, ModelError
from axllm.base.options import declare, parameters_of, read_switch

if TYPE_CHECKING:
    from axllm.model.description import Model
    from axllm.model.speech import WhisperFiles

PathLike = str | os.PathLike[str]
_MOST_MIB = 1e30  # more than any machine has, and still a number when counted in bytes


@dataclass
class Settings:
    """docs/api.md describes each."""

    backend: str = declare("auto", str, "Default: auto.", choices=("auto", "native", "axengine", "sim"))
    tokenizer: PathLike | None = declare(None, str, "A tokenizer folder, file or hub id.", metavar="PATH")
    build: str | None = declare(None, str, "Which of a folder's builds to use.", metavar="NAME")
    devices: Sequence[int] | str | int | None = declare(None, str, "The cards to split the layers over.", metavar="0,1")
    device_memory: float | None = declare(
        None, float, "Use at most this many MiB of each device.", 1e-3, _MOST_MIB, metavar="MB"
    )
    max_context: int | None = declare(None, int, "Hold at most this many tokens.", 1)
    weights: str | None = declare(None, str, "The simulator's weights (f32).", choices=("f32", "s8"))
    groups: str | None = declare(
        None, str, "The simulator's chunk, decode and prefill sizes, or a build.", metavar="C:S:P,P"
    )
    skip_check: bool = declare(False, bool, "Skip the checks of the device at load.")
    final_norm: bool = declare(True, bool, "Apply the model's final norm to embeddings (on).")
    trust_remote_code: bool = declare(False, bool, "Let transformers run a tokenizer's own code.")
    parallel: int = declare(16, int, "The most replies in progress at once (16).", 1, metavar="N")
    progress: Callable[[int, int], None] | None = declare(None, object, None)
    encoder: str | None = declare(None, str, "Which of a folder's image encoders to use.", metavar="NAME")
    image_size: int | tuple[int, int] | str | None = declare(
        None, str, "The size of a Qwen image encoder, where it is not fixed.", metavar="WxH"
    )
    cache_dir: PathLike | None = declare(None, Path, "Where prompt caches are stored.")
    cache_memory: float = declare(128, float, "Host MiB for other conversations (128).", 0, _MOST_MIB, metavar="MB")
    snapshot_memory: float = declare(128, float, "Host MiB for recurrent states (128).", 0, _MOST_MIB, metavar="MB")
    date: datetime.date | str | None = declare(
        None, str, "Pin the date that a chat template prints.", metavar="YYYY-MM-DD"
    )
    adapters: Mapping[str, PathLike] | None = declare(None, object, None)

    def __post_init__(self) -> None:
        for name, parameter in SETTINGS.items():
            value = getattr(self, name)
            if parameter.kind is bool:
                value = read_switch(name, value)
            if parameter.is_simple and value is not None:
                setattr(self, name, parameter.check(name, value))
        for name, good, wanted in (
            ("tokenizer", _is_path(self.tokenizer), "a path or a hub id"),
            ("cache_dir", _is_path(self.cache_dir), "a path"),
            ("build", isinstance(self.build, str), "a name"),
            ("encoder", isinstance(self.encoder, str), "a name"),
            ("adapters", _are_named_paths(self.adapters), "a dict of names and folders"),
            ("progress", callable(self.progress), "a function of (done, total)"),
        ):
            if not good and getattr(self, name) is not None:
                raise InputError(f"{name} must be {wanted}, not {getattr(self, name)!r:.40}.")

    def today(self) -> datetime.date | None:
        try:
            return self.date if isinstance(self.date, datetime.date | None) else datetime.date.fromisoformat(self.date)
        except (ValueError, TypeError) as error:
            raise InputError(f"date must look like 2026-01-31, not {self.date!r}.") from error

    def width_and_height(self) -> tuple[int, int] | None:
        given = self.image_size
        if given is None:
            return None
        text = "x".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
        match = re.fullmatch(r"([1-9]\d{0,3})(?:x([1-9]\d{0,3}))?", text)
        if not match:
            raise InputError(f"image_size must look like 384 or 640x480, not {given!r:.40}.")
        return int(match[1]), int(match[2] or match[1])

    def cards(self, model: "Model | None" = None) -> list[int]:
        """From the argument, else AXLLM_DEVICES, else the vendor's config, which names cards on a chip too."""
        from axllm.device.drivers import find_drivers

        given: Any = self.devices
        if given is None:
            given = os.environ.get("AXLLM_DEVICES") or (model.devices if model and "card" in find_drivers() else [])
        listed = given if isinstance(given, list | tuple | range) else str(given).split(",")
        parts = [str(part).strip() for part in listed]
        if not all(part.isdecimal() and len(part) < 4 for part in parts) or len(set(map(int, parts))) < len(parts):
            raise InputError(f"devices must be different card numbers, like 0,1, not {given!r}.")
        return list(map(int, parts))

    def locate(self, model: PathLike, wants_speech: bool | None = None) -> "Model":
        """A stack of layers: any model but Whisper."""
        from axllm.model.description import Model

        found = self.find(model, wants_speech)
        if not isinstance(found, Model):
            raise ModelError(f"{found.name} is a speech model. Use Transcriber, or 'axllm transcribe'.")
        return found

    def find(self, model: PathLike, wants_speech: bool | None = None) -> "Model | WhisperFiles":
        """With `wants_speech`, a model of the other kind is refused."""
        from axllm.device.drivers import detect_chip
        from axllm.model.description import Model
        from axllm.model.encoder_files import with_size
        from axllm.model.locate import locate

        if not _is_path(model):
            raise InputError(f"The model must be a folder or a hub id, not {model!r:.40}.")
        tokenizer = os.fspath(self.tokenizer) if self.tokenizer else None
        size = self.width_and_height()
        found = locate(
            os.fspath(model),
            tokenizer,
            self.build,
            lambda: detect_chip(self.cards()),
            self.progress,
            self.encoder,
            self.final_norm,
            wants_speech,
        )
        if size and isinstance(found, Model):
            found.vision = with_size(found.vision, size)
        return found


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and "\0" not in os.fsdecode(value)


def _are_named_paths(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(name, str) and _is_path(path) for name, path in value.items())


SETTINGS = parameters_of(Settings)


class EmbedderSettings(TypedDict, total=False):
    """The keywords of `Embedder`. None means the default."""

    backend: Literal["auto", "native", "axengine", "sim"] | None
    tokenizer: PathLike | None
    build: str | None
    devices: Sequence[int] | str | int | None
    device_memory: float | None
    max_context: int | None
    weights: Literal["f32", "s8"] | None
    groups: str | None
    skip_check: bool | None
    trust_remote_code: bool | None
    parallel: int | None
    progress: Callable[[int, int], None] | None
    final_norm: bool | None
    encoder: str | None
    image_size: int | tuple[int, int] | str | None


class LLMSettings(EmbedderSettings, total=False):
    """With those that concern prompts or adapters: a keyword for each field of `Settings`."""

    cache_dir: PathLike | None
    cache_memory: float | None
    snapshot_memory: float | None
    date: datetime.date | str | None
    adapters: Mapping[str, PathLike] | None


EMBEDDER_SETTINGS = tuple(EmbedderSettings.__annotations__)


def read_settings(given: Mapping[str, Any], known: Collection[str]) -> Settings:
    """None means the default."""
    for name in given.keys() - set(known):
        raise InputError(f"Unknown setting '{name}'. There are: {', '.join(known)}.")
    return Settings(**{name: value for name, value in given.items() if value is not None})
