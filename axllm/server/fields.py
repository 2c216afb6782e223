"""Reading a request's fields by the tables in field_tables.py."""

from collections.abc import Iterator
from typing import Any

from axllm.server.field_conditions import Situation
from axllm.server.field_tables import EMPTY, HARMLESS, HONOURED, REFUSED, TEXT, Api, Row
from axllm.server.field_values import as_object
from axllm.server.protocol import Json, unsupported


def read_options(body: Any, api: Api) -> Json:
    """The library's options that a body asks for. A field that can never be honoured raises a 400."""
    _refuse_misspellings(as_object("The body", body), api)
    if api & TEXT:
        _refuse_misspellings(as_object("options", body.get("options") or {}), api)
    for row, name, value in _given(REFUSED, body, api):
        if not row.only_if and value not in row.neutral:
            raise unsupported(name, f"'{name}' is not supported. {row.note}")
    options: Json = {}
    for row, name, value in _given(HONOURED, body, api):
        if row.convert:
            options |= row.convert(name, value)
    if api & TEXT and body.get("logprobs") is False:  # whatever top_logprobs says
        options["logprobs"] = False
    return options


def refuse_what_matters(body: Json, api: Api, situation: Situation) -> None:
    """Raises a 400 for a field that is not honoured, and would change this model's answer to this request."""
    for row, name, value in _given(REFUSED, body, api):
        if row.only_if and value not in row.neutral and row.only_if.holds(value, situation):
            raise unsupported(name, f"'{name}' is not supported if {row.only_if.words}. {row.note}")


def _refuse_misspellings(fields: Json, api: Api) -> None:
    """Clients send fields of their own, which are ignored. But `maxTokens` and `max_token` are meant for us."""
    known = {name.partition(".")[0] for row in HONOURED + HARMLESS + REFUSED for name in row.names.split()}
    honoured = {_stem(name): name for row in HONOURED if api in row.apis for name in row.names.split()}
    for name in fields.keys() - known:
        meant = honoured.get(_stem(name))
        if meant and meant not in fields and fields[name] is not None:
            raise unsupported(meant, f"There is no field {name!r:.40}. Did you mean '{meant}'?")


def _stem(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "").removesuffix("s")


def _given(rows: list[Row], body: Json, api: Api) -> Iterator[tuple[Row, str, Any]]:
    """Ollama's `options` may hold any field. They come first, so that those of the body itself count."""
    nested = body.get("options") if api & TEXT else None
    for fields in (as_object("options", nested or {}), body):
        for row in rows:
            for name in row.names.split() if api in row.apis else ():
                yield from ((row, name, value) for value in _values(fields, name) if value is not None)


def _values(body: Json, name: str) -> list[Any]:
    outer, _, inner = name.partition(".")
    value = body.get(outer.removesuffix("[]"))
    if not inner:
        return [value]
    if value is None or value in EMPTY:
        return []
    if not outer.endswith("[]"):
        return [as_object(outer, value).get(inner)]
    return [item.get(inner) for item in value if isinstance(item, dict)] if isinstance(value, list) else []
