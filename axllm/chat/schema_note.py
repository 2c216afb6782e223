"""Tell the model the schema that its reply must fit. A grammar alone gives it no hint of what a field means."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from axllm.base.messages import Message
from axllm.grammar.limits import MALFORMED
from axllm.grammar.schema import Schema, refusal

NOTE_OPENING = "\n\nReply in JSON with:\n"
_NOT_RULES = ("title", "description", "$schema", "$defs", "definitions", "properties", "required")
_WORD = re.compile(r"\w+")


def schema_note(schema: Schema, messages: list[Message]) -> str:
    """The text to add. It is empty if the schema only asks for some JSON, or if a message has it already."""
    if schema in ({}, {"type": "object"}):
        return ""
    # By its words, so that it is also found indented, sorted, escaped, or as Python prints it.
    spellings = [_words(json.dumps(schema, ensure_ascii=False)), _words(json.dumps(schema))]
    said = (_words(message.text) for message in messages if message.role != "assistant")
    if any(spelling <= words for words in said for spelling in spellings):
        return ""
    try:
        lines = list(_outline("a value", schema))
    except MALFORMED as error:
        raise refusal("it is malformed, or nested too deeply") from error
    if lines[0] == "- a value (object)" and len(lines) > 1:  # that goes without saying
        lines = [line.removeprefix("  ") for line in lines[1:]]
    return NOTE_OPENING + "\n".join(lines)


def _outline(name: str, schema: Any, optional: bool = False) -> Iterator[str]:
    """A line for each field. It is shorter than the schema's JSON, and small models follow it better."""
    if not isinstance(schema, dict):
        yield f"- {name}" if schema else f"- no {name}"
        return
    rules = {key: value for key, value in schema.items() if key not in _NOT_RULES}
    if rules.get("additionalProperties") is False:  # the grammar sees to that
        del rules["additionalProperties"]
    items = rules.pop("items") if isinstance(rules.get("items"), dict) else None
    facts = [rules.pop("type")] if isinstance(rules.get("type"), str) else []
    facts += ["optional"] * optional
    facts += [f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in rules.items()]
    line = f"- {name} ({', '.join(facts)})" if facts else f"- {name}"
    yield f"{line}: {schema['description']}" if "description" in schema else line

    required = schema.get("required", ())
    fields = schema.get("properties", {})
    fields = fields | {key: True for key in required if key not in fields}
    inner = [_outline(key, field, key not in required) for key, field in fields.items()]
    if items:
        inner.append(_outline("each item", items))
    for section in ("$defs", "definitions"):
        inner += [_outline(f"#/{section}/{key}", part) for key, part in schema.get(section, {}).items()]
    yield from (f"  {line}" for lines in inner for line in lines)


def with_note(messages: list[Message], note: str) -> list[Message]:
    """At the end of the last question, so that all before it still hits the caches."""
    at = max((at for at, message in enumerate(messages) if message.role == "user"), default=None)
    if at is None:
        return [*messages, Message("user", note.lstrip())]
    content = messages[at].content
    noted = content + note if isinstance(content, str) else (*content, note)
    return [*messages[:at], replace(messages[at], content=noted), *messages[at + 1 :]]


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower())) - {"null", "none"}
