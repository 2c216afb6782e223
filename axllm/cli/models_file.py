"""The file of `axllm serve --models`: a TOML table for each model, whose keys are the command's flags."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click
import tomli

from axllm.api.settings import SETTINGS
from axllm.base.errors import InputError, ModelError
from axllm.base.files import read_text
from axllm.base.options import OPTIONS
from axllm.cli.flags import Flags

_PATHS = ("system_file", "image", "cache_dir")
_NAMES_OR_PATHS = ("model", "tokenizer", "groups", "adapter")
_JSON = ("tools", "json_schema", "logit_bias")  # inline, or a path
_TEXTS = ("system", "lora", *_PATHS, *_NAMES_OR_PATHS, *_JSON)
_OF_A_MODEL = {*_TEXTS, *OPTIONS, *SETTINGS} - {"parallel"}  # the models share one queue


def read_models_file(path: Path, encoding: str | None) -> dict[str, dict[str, Any]]:
    """By each model's name, its own flags as `Flags` holds them. `Settings` and `Options` check most values."""
    try:
        tables = tomli.loads(read_text(path, encoding=encoding))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if not tables:
        raise InputError(f"{path} names no model. Give each a table, such as [kiosk].")
    models = {}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise InputError(f"{path}: {name!r:.40} is not a table. A model's keys follow its name, such as [kiosk].")
        with naming_table(path, name):
            if not name or name != name.strip() or not name.isprintable():
                raise InputError("A name must be printable, with no space around it.")
            models[name] = _read_table(table, path.absolute().parent)
    return models


@contextmanager
def naming_table(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, ModelError) as error:
        raise InputError(f"{path}, [{name}]: {error}") from error


def with_own(flags: Flags, own: dict[str, Any]) -> Flags:
    """A model's own flags over the command line's."""
    has_prompt = "system" in own or "system_file" in own
    return Flags(**vars(flags) | ({"system": None, "system_file": None} if has_prompt else {}) | own)


def _read_table(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    options = [click.Option(["--model"]), *click.get_current_context().command.params]
    by_key = {word.lstrip("-"): option for option in options for word in option.opts}
    own: dict[str, Any] = {}
    for key, value in table.items():
        option = by_key.get(key.replace("_", "-"))
        if option is None and isinstance(value, dict):
            raise InputError(f'Unknown key {key!r:.40}. A name with a dot needs quotes, as in ["Qwen3-0.6B"].')
        if option is None:
            close = get_close_matches(key.lower(), [word for word, x in by_key.items() if x.name in _OF_A_MODEL], 1)
            advice = f"Did you mean '{close[0]}'?" if close else "'axllm serve --help' lists the flags."
            raise InputError(f"Unknown key {key!r:.40}. {advice}")
        name = str(option.name)
        if name not in _OF_A_MODEL:
            raise InputError(f"{key} belongs to the whole server. Give it on the command line.")
        if name in own:
            raise InputError(f"{key} is given twice.")
        if option.multiple:
            own[name] = tuple(_read_value(name, x, folder) for x in (value if isinstance(value, list) else [value]))
        else:
            own[name] = _read_value(name, value, folder)
    if "model" not in own:
        raise InputError('It needs a model, such as model = "Qwen3-0.6B".')
    return own


def _read_value(name: str, value: Any, folder: Path) -> Any:
    if name not in _TEXTS or (name == "adapter" and value is False):
        return value
    if name in _JSON and isinstance(value, dict | list):
        return json.dumps(value, default=str)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise InputError(f"{name.replace('_', '-')} must be a text in quotes, not {value!r:.40}.")
    if name == "system":
        return value.strip("\n")  # as in a prompt's file, so that both hit the same cache
    if name == "lora":
        adapter, sign, path = value.partition("=")
        return f"{adapter}{sign}{folder / os.path.expanduser(path)}" if path else adapter
    beside = folder / os.path.expanduser(value)
    if name in _PATHS:
        return beside
    if name in _JSON:
        return value if value.lstrip().startswith(("{", "[")) else str(beside)
    return str(beside) if value.startswith(".") or os.path.exists(beside) else value
