"""One row of the input of `batch`, `bench` or `embed`, and the request that it stands for."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from axllm.api.llm import LLM
from axllm.api.loaded import engine_of
from axllm.api.stream import Stream
from axllm.decoding.option_checks import with_defaults
from axllm.decoding.options import OPTION_NAMES
from axllm.errors import InputError
from axllm.inputs.pictures import Picture
from axllm.jobs.pictures import with_pictures
from axllm.text.messages import check_messages, pictures_of, with_system

log = logging.getLogger(__name__)

PICTURE_KEYS = ("image", "images")
ROW_KEYS = frozenset({"id", "prompt", "messages", "system", "options", *PICTURE_KEYS, *OPTION_NAMES})
OPENAI_OPTIONS = ("response_format", "max_completion_tokens")  # they would change the answer, so they are refused


class Columns(NamedTuple):
    """The keys that a command reads from a table, where they may be written in any letter case."""

    main: tuple[str, ...]  # the header is the line that names one of these
    known: Collection[str]


REQUEST_COLUMNS = Columns(("prompt", "messages"), {*ROW_KEYS, *OPENAI_OPTIONS})


@dataclass
class Row:
    line: int
    fields: dict[str, Any]
    problem: str | None = None
    folder: Path | None = None  # where its relative paths start

    @property
    def options(self) -> dict[str, Any]:
        """Those at the top level, and those under 'options'. Null, as data frames write it, counts as absent."""
        nested = self.fields.get("options")
        given = {key: value for key, value in self.fields.items() if key in OPTION_NAMES or key in OPENAI_OPTIONS}
        given |= nested if isinstance(nested, dict) else {}
        return {key: value for key, value in given.items() if value is not None}

    def _pictures(self) -> list[Picture]:
        """Those under 'image' and 'images', each of which may hold one or a list."""
        sources = []
        for given in filter(None, map(self.fields.get, PICTURE_KEYS)):
            sources += given if isinstance(given, list) else [given]
        return pictures_of(check_messages([{"role": "user", "content": "", "images": sources}], folder=self.folder)[0])

    def stream(
        self, llm: LLM, defaults: Mapping[str, Any], system: str | None, raw: bool, pictures: Sequence[Picture] = ()
    ) -> Stream:
        """Its reply, not yet started. A `prompt` is the user's turn, unless `raw`. A bad row raises InputError."""
        if self.problem:
            raise InputError(self.problem)
        prompt, messages, own_system = map(self.fields.get, ("prompt", "messages", "system"))
        if (messages is None) == (prompt is None):
            raise InputError("A row needs either 'messages' or 'prompt'.")
        if not isinstance(self.fields.get("options") or {}, dict):
            raise InputError("A row's 'options' must be an object.")
        options = with_defaults(self.options, defaults)
        if unknown := self.options.keys() & {"stream", "progress", "cancel", "prompt", "messages", "self"}:
            raise InputError(f"Unknown option '{unknown.pop()}'.")
        pictures = [*pictures, *self._pictures()] if takes_pictures(llm) else pictures
        if prompt is not None and raw:
            if own_system is not None or pictures:
                raise InputError("--raw has no chat template, so a row takes no system prompt and no pictures.")
            return llm.generate(prompt, stream=True, **options)
        if prompt is not None:
            messages = [{"role": "user", "content": prompt}]
        checked = with_pictures(check_messages(messages, folder=self.folder), pictures)
        return llm.chat(with_system(checked, system if own_system is None else own_system), stream=True, **options)


def takes_pictures(llm: LLM) -> bool:
    return "image" in engine_of(llm).input_modalities


def plain_key(key: str) -> str:
    """`Max tokens` is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


@lru_cache(maxsize=256)
def resembled_key(key: str) -> str | None:
    """The key that an unknown one may be a misspelling of."""
    close = [] if key in ROW_KEYS else difflib.get_close_matches(plain_key(key), ROW_KEYS, 1, 0.8)
    return close[0] if close else None


def warn_of_ignored_keys(rows: Iterable[Row], llm: LLM) -> None:
    """Once for each key that looks meant for us. The other columns of a data set are none of our business."""
    unread = () if takes_pictures(llm) else PICTURE_KEYS
    reported = set()
    for row in rows:
        for key, value in row.fields.items():
            if key in reported or value is None:
                continue
            if key in unread and value:
                log.warning("Line %d: %r is ignored in every row, because this model takes no images.", row.line, key)
            elif meant := resembled_key(key):
                log.warning("Line %d: %r is ignored in every row. Did you mean %r?", row.line, key, meant)
            else:
                continue
            reported.add(key)
