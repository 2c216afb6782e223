"""One row of the input of `batch`, `bench` or `embed`, and the request that it stands for."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from axllm.api.llm import LLM
from axllm.api.loaded import engine_of
from axllm.api.stream import Stream
from axllm.decoding.option_checks import with_defaults
from axllm.decoding.options import OPTION_NAMES, Options
from axllm.errors import InputError
from axllm.files import parse_json
from axllm.inputs.pictures import Picture
from axllm.jobs.pictures import with_pictures
from axllm.text.messages import check_messages, pictures_of, with_system

PICTURE_KEYS = ("image", "images")
# The last two are OpenAI's. They would change the answer, so a row that has them is refused.
OPTION_KEYS = OPTION_NAMES | {"response_format", "max_completion_tokens"}
_OPTION_TYPES = {name: {hint, *get_args(hint)} for name, hint in get_type_hints(Options).items()}


class Columns(NamedTuple):
    """The keys that a command reads from a table, where they may be written in any letter case."""

    main: tuple[str, ...]  # the header is the line that names one of these
    known: Collection[str]


REQUEST_COLUMNS = Columns(
    ("prompt", "messages"), {"id", "prompt", "messages", "system", "options", *PICTURE_KEYS, *OPTION_KEYS}
)


class Request(NamedTuple):
    """A row's keys, sorted by what they are for."""

    fields: dict[str, Any]  # its id, prompt, messages, system prompt and pictures
    options: dict[str, Any]
    own: dict[str, Any]  # the user's keys, which mean nothing to us


@dataclass
class Row:
    line: int
    fields: dict[str, Any]
    problem: str | None = None
    folder: Path | None = None  # where its relative paths start

    def request(self) -> Request:
        """Options stand at the top level or under 'options', which wins. A bad row raises InputError."""
        if self.problem:
            raise InputError(self.problem)
        own = {key: value for key, value in self.fields.items() if meant_key(key) not in REQUEST_COLUMNS.known}
        fields = _respelled({key: value for key, value in self.fields.items() if key not in own})
        nested = fields.pop("options", None) or {}
        if not isinstance(nested, dict):
            raise InputError("A row's 'options' must be an object.")
        options = {key: fields.pop(key) for key in list(fields) if key in OPTION_KEYS}
        return Request(fields, options | _respelled(nested), own)

    def stream(
        self, llm: LLM, defaults: Mapping[str, Any], system: str | None, raw: bool, pictures: Sequence[Picture] = ()
    ) -> Stream:
        """Its reply, not yet started. A `prompt` is the user's turn, unless `raw`. A bad row raises InputError."""
        fields, options, _ = self.request()
        prompt, messages, own_system = map(fields.get, ("prompt", "messages", "system"))
        if (messages is None) == (prompt is None):
            raise InputError("A row needs either 'messages' or 'prompt'.")
        if unknown := options.keys() & {"stream", "progress", "cancel", "prompt", "messages", "self"}:
            raise InputError(f"Unknown option '{unknown.pop()}'.")
        options = with_defaults(options, defaults)
        pictures = [*pictures, *self._pictures(fields, llm)]
        if prompt is not None and raw:
            if own_system is not None or pictures:
                raise InputError("--raw has no chat template, so a row takes no system prompt and no pictures.")
            return llm.generate(prompt, stream=True, **options)
        if prompt is not None:
            messages = [{"role": "user", "content": prompt}]
        checked = with_pictures(check_messages(messages, folder=self.folder), pictures)
        return llm.chat(with_system(checked, system if own_system is None else own_system), stream=True, **options)

    def _pictures(self, fields: dict[str, Any], llm: LLM) -> list[Picture]:
        """Those under 'image' and 'images', each of which may hold one or a list."""
        sources: list[Any] = []
        for key in filter(fields.get, PICTURE_KEYS):
            if "image" not in engine_of(llm).input_modalities:
                raise InputError(
                    f"The row has {key!r}, but {llm.name} takes no images. "
                    "Use a vision-language model, or rename the key if it holds something else."
                )
            sources += fields[key] if isinstance(fields[key], list) else [fields[key]]
        return pictures_of(check_messages([{"role": "user", "content": "", "images": sources}], folder=self.folder)[0])


def is_absent(value: Any) -> bool:
    """Data frames write null or NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def plain_key(key: str) -> str:
    """`Max tokens` is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _stem(key: str) -> str:
    """Without letter case, spacing or a plural's ending."""
    return re.sub("ies$", "y", plain_key(key).replace("_", "")).removesuffix("s")


_OPTIONS_BY_STEM = {_stem(name): name for name in OPTION_KEYS}


@lru_cache(maxsize=256)
def meant_key(key: str) -> str:
    """`maxToken` is `max_tokens`. Other keys than options keep their number: 'message' is not 'messages'."""
    plain = plain_key(key)
    return plain if plain in REQUEST_COLUMNS.known else _OPTIONS_BY_STEM.get(_stem(key), key)


def _respelled(given: dict[str, Any]) -> dict[str, Any]:
    """With our names for the keys, and each option in its own type."""
    found: dict[str, Any] = {}
    for key, value in given.items():
        name = meant_key(key)
        if name in OPTION_KEYS and name != "stop" and isinstance(value, str):  # any text can be a stop
            if _OPTION_TYPES.get(name, set()) & {int, float}:  # full-width digits, and spaces between thousands
                value = re.sub(r"(?<=\d) (?=\d{3}\b)", "", unicodedata.normalize("NFKC", value))
            value = value_of_text(name, value) if value.strip() else None
        if not is_absent(value) and found.setdefault(name, value) != value:
            raise InputError(f"The row gives {name!r} twice, the second time as {key!r:.40}. Keep one.")
    return found


def value_of_text(key: str, text: str) -> Any:
    """The number, switch or list that a cell or a string spells. Other text stays, for its check to refuse."""
    word, types = text.strip(), _OPTION_TYPES.get(key, set())
    if word.lower() in ("true", "false") and key != "stop":
        return word.lower() == "true"
    if int in types and re.fullmatch(r"-?\d{1,30}(\.0)?", word):  # not 1.000, which may mean a thousand
        return int(word.removesuffix(".0"))
    if bool in types and word in ("0", "1"):
        return word == "1"
    with suppress(ValueError):
        if float in types:
            return float(word.replace(",", "."))
        if word.startswith(("[", "{")):
            return parse_json(word)
    return text if key == "stop" else word
