"""Read one tool call in each family's format.

A reader gets the text from a call's opening up to and with a closing tag, which the end of a reply may lack.
It returns the name and the arguments, and raises ValueError if the text is malformed.
"""

import json
import re
from contextlib import suppress
from typing import Any

from axllm.chat.argument_types import Bare, other_reading
from axllm.tokenizer.tokenizer import END_TOOL_CALL, GEMMA_QUOTE, TOOL_CALL

Call = tuple[str, dict[str, Any]]

# Inside a value, one of these cannot be told from a slip: the value would have swallowed its neighbour.
QWEN_XML_TAGS = ("</parameter>", "<parameter=", "<function=")
MINICPM_TAGS = ("</param>", '<param name="', '<function name="')

_CALL_KEYS = {"id", "index", "type", "name", "description", "strict", "arguments", "parameters"}
_JSON = json.JSONDecoder(strict=False)  # models put raw line breaks in strings
_STRICT_JSON = json.JSONDecoder()
_FENCE = re.compile(r"\A```(json)?\s*")
_GEMMA_SLIP = re.compile(r"""\A[':]|"|[^\W\d]\d*:(?!/)""")  # in a bare word: other quotes, or a key without its comma


class UnfinishedCallError(ValueError):
    """The closing tag stands inside a value. The call cannot end before `awaited` has come."""

    def __init__(self, awaited: str) -> None:
        self.awaited = awaited


class _Cursor:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(pattern, re.DOTALL).match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match

    def need(self, pattern: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        raise ValueError(f"expected {pattern}")

    def until(self, tags: tuple[str, ...], awaited: str) -> str:
        """The text before the first of the tags."""
        if match := self.take(f"(.*?)(?={'|'.join(map(re.escape, tags))})"):
            return match[1]
        raise UnfinishedCallError(awaited)

    def take_json(self) -> str:
        """An array or an object, if a whole one comes next. Its strings may hold any tag."""
        start = self._at
        if self.take(r"\s*(?=[\[{])"):
            with suppress(ValueError):
                self._at = _STRICT_JSON.raw_decode(self._text, self._at)[1]
        return self._text[start : self._at]


def _json_call(text: str) -> tuple[Call, str]:
    """The call that the text starts with, and what follows it."""
    try:
        call, end = _JSON.raw_decode(text)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            raise UnfinishedCallError('"') from error
        if error.pos == len(text):
            raise UnfinishedCallError("") from error
        raise
    if not isinstance(call, dict):
        raise ValueError("not an object")
    if call.keys() <= {"id", "type", "function"} and isinstance(call.get("function"), dict):
        call = call["function"]  # in the shape in which templates list the tools
    if call.keys() - _CALL_KEYS:
        raise ValueError("an argument stands outside the arguments")
    arguments = call.get("arguments", call.get("parameters"))  # models mix up the two names
    if arguments is None:
        arguments = {}
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError("no name or no arguments")
    return (call["name"], arguments), text[end:].strip()


def read_qwen_json(text: str) -> Call:
    # Some of Qwen2.5's templates show the call in doubled braces, and models copy one or both.
    body = _FENCE.sub("", text.removeprefix(TOOL_CALL).lstrip())
    call, rest = _json_call(body[1:] if body.startswith("{{") else body)
    if not END_TOOL_CALL.startswith(rest.removeprefix("}").lstrip("` \n")):
        raise ValueError("text after the call")
    return call


def read_llama(text: str) -> Call:
    return _json_call(text)[0]


def read_qwen_xml(text: str) -> Call:
    cursor, arguments = _Cursor(text), {}
    name = cursor.need(r"(?:<tool_call>\s*)?<function=([^>\n]+)>")[1]
    while key := cursor.take(r"\s*<parameter=([^>\n]+)>"):
        value = cursor.take_json() + cursor.until(QWEN_XML_TAGS, "</function>")
        cursor.need("</parameter>")
        arguments[key[1]] = Bare(value.removeprefix("\n").removesuffix("\n"))
    cursor.need(r"\s*</function>\s*(</tool_call>)?\Z")
    return name, arguments


def read_minicpm(text: str) -> Call:
    cursor, arguments = _Cursor(text), {}
    name = cursor.need(r'<function name="([^"\n]+)"\s*>')[1]
    while key := cursor.take(r'\s*<param name="([^"\n]+)"\s*>'):
        opened = cursor.take(r"\s*<!\[CDATA\[")
        value = ("" if opened else cursor.take_json()) + cursor.until(MINICPM_TAGS, "</function>")
        cursor.need("</param>")
        if bool(opened) != value.rstrip().endswith("]]>"):
            raise ValueError("half a CDATA block")
        arguments[key[1]] = value.rstrip().removesuffix("]]>") if opened else Bare(value)
    cursor.need(r"\s*</function>\Z")
    return name, arguments


def read_gemma(text: str) -> Call:
    cursor = _Cursor(text)
    name = cursor.need(r"<\|tool_call>\s*call:+([^{<\n]+)\{")[1].strip()
    arguments = _gemma_object(cursor)
    cursor.need(r"\s*(<tool_call\|>)?\Z")
    return name, arguments


def _gemma_object(cursor: _Cursor) -> dict[str, Any]:
    members: dict[str, Any] = {}
    while not cursor.take(r"\s*\}"):
        if members:
            cursor.need(r"\s*,")
        key = _gemma_string(cursor)
        if key is None:
            key = cursor.need(r'[^:,"{}<]+')[0].strip()
        cursor.need(r"\s*:")
        members[key] = _gemma_value(cursor)
    return members


def _gemma_string(cursor: _Cursor) -> str | None:
    quote = re.escape(GEMMA_QUOTE)
    if not cursor.take(rf"\s*{quote}"):
        return None
    string = cursor.until((GEMMA_QUOTE,), GEMMA_QUOTE)
    cursor.need(quote)
    return string


def _gemma_value(cursor: _Cursor) -> Any:
    if (string := _gemma_string(cursor)) is not None:
        return string
    if cursor.take(r"\s*\{"):
        return _gemma_object(cursor)
    if not cursor.take(r"\s*\["):
        word = cursor.need(r"[^,\]}<]+")[0].strip()
        if _GEMMA_SLIP.search(word):
            raise ValueError("not one value")
        # Spelled in any other way, as 007 and 1.50 are, it may be a string whose quotes were left out.
        value = other_reading(word)
        return value if value is None or json.dumps(value) == word else Bare(word)
    items: list[Any] = []
    while not cursor.take(r"\s*\]"):
        if items:
            cursor.need(r"\s*,")
        items.append(_gemma_value(cursor))
    return items
