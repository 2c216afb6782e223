"""Find the part of a JSON schema that a `$ref` means. Nothing is ever fetched."""

import re
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

Schema = dict[str, Any]

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # their keys are names, not keywords
_DATA = ("const", "enum", "default", "examples")
_INDEX = re.compile("[0-9]{1,9}")
_MOST_ADDRESSES, _LONGEST_ADDRESS = 1_000, 300  # joining addresses is slow


class _Document(NamedTuple):
    """The root, or a part that has an `$id` of its own. To the references inside it, `#` is its `top`."""

    address: str | None
    top: Schema
    anchors: dict[str, Schema]


class References:
    def __init__(self, root: Schema) -> None:
        draft = str(root.get("$schema"))
        self._id_keyword = "id" if "draft-04" in draft else "$id"
        self._ref_hides_id = "draft-0" in draft  # up to draft 7
        self._root = _Document("", root, {})
        self._by_address = {"": self._root}
        self._around: dict[int, _Document] = {}  # by the id() of each schema that holds a reference
        self._index(root, self._root)

    def follow(self, holder: Schema) -> Any:
        """The target of this part's `$ref`, or None if the schema does not have it."""
        address, _, fragment = holder["$ref"].partition("#")
        document = self._around.get(id(holder), self._root)
        if address:
            if (absolute := _join(document.address, address)) not in self._by_address:
                return None
            document = self._by_address[absolute]
        if fragment and not fragment.startswith("/"):
            return document.anchors.get(fragment)
        return _descend(document.top, fragment)

    def _index(self, value: Any, document: _Document) -> None:
        if isinstance(value, list):
            for item in value:
                self._index(item, document)
        elif isinstance(value, dict):
            document = self._enter(value, document)
            if "$ref" in value:
                self._around[id(value)] = document
            for keyword, inner in value.items():
                if keyword not in _DATA:
                    named = keyword in _BY_NAME and isinstance(inner, dict)
                    self._index(list(inner.values()) if named else inner, document)

    def _enter(self, schema: Schema, document: _Document) -> _Document:
        """Note the schema's names, and return the document that it is in."""
        name = None if self._ref_hides_id and "$ref" in schema else schema.get(self._id_keyword)
        address, _, older_anchor = name.partition("#") if isinstance(name, str) else ("", "", "")
        if address:
            has_room = len(self._by_address) <= _MOST_ADDRESSES
            document = _Document(_join(document.address, address) if has_room else None, schema, {})
            if document.address:
                self._by_address.setdefault(document.address, document)
        for anchor in (older_anchor, schema.get("$anchor"), schema.get("$dynamicAnchor")):
            if anchor and isinstance(anchor, str):
                document.anchors.setdefault(anchor, schema)
        return document


def _join(base: str | None, address: str) -> str | None:
    if base is not None and len(base) + len(address) <= _LONGEST_ADDRESS:
        with suppress(ValueError):
            return urljoin(base, address)
    return None


def _descend(target: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and _INDEX.fullmatch(step) and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target
