"""Load a model's tokenizer and chat template, from whichever files it has."""

import os
from collections.abc import Collection
from datetime import date
from functools import partial
from pathlib import Path

import tokenizers

from axllm.base.errors import ModelError, import_extra
from axllm.base.files import read_text
from axllm.chat.builtin_templates import CHAT_FORMATS
from axllm.chat.template import ChatTemplate
from axllm.chat.turns import Source
from axllm.model.builds import check_file
from axllm.model.config import Config
from axllm.model.description import Model
from axllm.model.families import Family, find_family, tokenizer_advice
from axllm.model.folder import is_tokenizer_folder
from axllm.tokenizer.conversion import Converted
from axllm.tokenizer.packing import cached
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.tokenizer.vocabulary import Vocabulary

_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>")


def load_text(
    model: Model, today: date | None, trust_remote_code: bool, reserved: Collection[str] = ()
) -> tuple[Tokenizer, ChatTemplate, set[int]]:
    """The tokenizer, the template, and every id that ends a reply. `reserved` is for `Tokenizer`."""
    path, family = model.tokenizer, find_family(model.tokenizer_family)
    loaded = (
        _from_file(path, model.tokenizer_family) if path.is_file() else _from_folder(path, family, trust_remote_code)
    )
    family = find_family(loaded.family) or family

    names = {"bos_token": loaded.bos_token} if loaded.bos_token else {}
    if loaded.stop_ids and path.is_dir():
        names["eos_token"] = loaded.vocabulary.id_to_token(loaded.stop_ids[0]) or ""
    source: Source = {}
    if path.is_dir():
        config = Config.read(path / "tokenizer_config.json")
        names |= _special_names(Config.read(path / "special_tokens_map.json")) | _special_names(config)
        source = _templates(path, config)

    # Some folders name only the end of a document, though their template ends each turn with another token.
    stop_tokens = [names.get("eos_token", ""), *(end for end in _TURN_ENDS if end in str(source))]
    if not source and family and (model.compiled or path.is_file()):
        source = CHAT_FORMATS[family.chat_format]
        if family.thinks_above_layers:
            source = partial(source, enable_thinking=len(model.layer_kinds) > family.thinks_above_layers)
        stop_tokens += family.stop_tokens
    stop_ids = {number for number in map(loaded.vocabulary.token_to_id, stop_tokens) if number is not None}
    tokenizer = Tokenizer(loaded.vocabulary, [*reserved, *(family.omitted_tokens if family else ())])
    return tokenizer, ChatTemplate(tokenizer, source, names, today), {*model.stop_ids, *loaded.stop_ids, *stop_ids}


def _special_names(config: Config) -> dict[str, str]:
    values = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.values.items()}
    return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}


def _templates(folder: Path, config: Config) -> dict[str, str]:
    """Jinja sources by name: 'default', and perhaps 'tool_use'."""
    if (folder / "chat_template.jinja").is_file():
        return {"default": read_text(folder / "chat_template.jinja", ModelError)}
    if "chat_template" not in config:
        config = Config.read(folder / "chat_template.json")
    if isinstance(config.values.get("chat_template"), list):
        named = [Config(item, config.path) for item in config.items("chat_template", dict)]
        return {item.need("name", str): item.need("template", str) for item in named}
    return {"default": config.need("chat_template", str)} if "chat_template" in config else {}


def _from_file(path: Path, declared: str) -> Converted:
    def convert() -> Converted:
        from axllm.tokenizer import conversion, vendor

        if path.suffix == ".tiktoken":
            return conversion.convert(path, path.read_bytes(), find_family(declared))
        return vendor.convert(path, path.read_bytes(), declared)

    check_file(path)
    return cached([path], declared, convert)


def _from_folder(folder: Path, family: Family | None, trust_remote_code: bool) -> Converted:
    def convert() -> Converted:
        from axllm.tokenizer import sentencepiece

        pieces, config = folder / "tokenizer.model", Config.read(folder / "tokenizer_config.json")
        if pieces.is_file() and "auto_map" not in config:  # that key names the tokenizer's own code
            check_file(pieces)
            return sentencepiece.convert(pieces, config, Config.read(folder / "added_tokens.json"), family)
        return Converted(Vocabulary(_through_transformers(folder, family, trust_remote_code)))

    if not is_tokenizer_folder(folder):
        raise ModelError(f"{folder} holds no tokenizer. {tokenizer_advice(family)}")
    if (path := folder / "tokenizer.json").is_file():
        return cached([path], "", lambda: Converted(Vocabulary(_from_json(path))))
    files = sorted(x for x in folder.iterdir() if x.suffix in (".json", ".txt", ".model", ".py") and x.is_file())
    return cached(files, family.name if family else "", convert)


def _from_json(path: Path) -> tokenizers.Tokenizer:
    check_file(path)
    text = read_text(path, ModelError, limit=256 << 20)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises the base class
        raise ModelError(f"{path} is truncated or damaged ({error}). Download it again.") from error


def _through_transformers(folder: Path, family: Family | None, trust_remote_code: bool) -> tokenizers.Tokenizer:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would print that torch is missing
    transformers = import_extra("transformers", "transformers", f"{folder} has no tokenizer.json, so it")
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust_remote_code)
        fast: tokenizers.Tokenizer | None = getattr(loaded, "backend_tokenizer", None)
        return fast or transformers.convert_slow_tokenizer.convert_slow_tokenizer(loaded)
    except Exception as error:  # the types depend on the tokenizer's class
        if "trust_remote_code" in str(error):
            raise ModelError(f"The tokenizer in {folder} runs its own code. --trust-remote-code allows it.") from error
        cause = " ".join(str(error).split())
        raise ModelError(
            f"transformers cannot convert the tokenizer in {folder}: {cause:.200}\n{tokenizer_advice(family)}"
        ) from error
