"""Other ways to write the same chat and tools, for a template that refuses them or would leave a part out.

Each rewrite keeps every text and call, in its order. None looks at what a text says, only at whether it is empty.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection
from functools import reduce
from itertools import groupby
from typing import Any

from axllm.chat.turns import Listing, Turn, join, results_as_user_turns, split_reasoning, to_json
from axllm.grammar.schema import JSON_TYPES, References, Schema

Rewrite = Callable[[list[Turn]], list[Turn]]

_PREFIX = str(secrets.randbits(32) | 1 << 32)  # digits, which no template escapes or changes the case of
_TAG = re.compile(rf"{_PREFIX}\d{{8}}")


class TaggedChat:
    """A chat with a tag in place of each text, which shows what a template leaves out.

    The texts themselves would prove nothing: templates trim and quote them, and "yes" may stand anywhere.
    Reasoning gets no tag, since models are trained without that of their earlier turns.
    """

    def __init__(self, turns: list[Turn], listings: list[Listing]) -> None:
        self._originals: dict[str, tuple[str, str]] = {}  # by tag: what it stands for, and that thing's text or name
        self.turns = [self._message(turn) for turn in turns]
        self.listings = [self._tool(tool) for tool in listings]

    def missing_from(self, rendered: str) -> list[tuple[str, str]]:
        """Such as ("the call of", "lamp_on")."""
        found = set(_TAG.findall(rendered))
        return [original for tag, original in self._originals.items() if tag not in found]

    def _tag(self, what: str, text: str) -> str:
        tag = f"{_PREFIX}{len(self._originals):08}"
        self._originals[tag] = (what, text)
        return tag

    def _message(self, message: Turn) -> Turn:
        def tag(text: str) -> str:
            return self._tag(f"the {message['role']} message", text) if text.strip() else text

        content: Any = message["content"]
        if isinstance(content, str):
            content = tag(content)
        else:
            content = [part | {"text": tag(part["text"])} if "text" in part else part for part in content]
        tagged = message | {"content": content}
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return tagged

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Its name stays, since a result repeats it."""
        function = call["function"]
        tag = self._tag("the call of", function["name"])
        arguments = {"value": tag} if isinstance(function["arguments"], dict) else [tag]
        return call | {"function": function | {"arguments": arguments}}

    def _tool(self, tool: Listing) -> Listing:
        function = tool["function"]
        return tool | {"function": function | {"name": self._tag("the tool", function["name"])}}


def _one_system_message(messages: list[Turn]) -> list[Turn]:
    count = _count_instructions(messages)
    return [_joined(messages[:count]), *messages[count:]] if count > 1 else messages


def _later_systems_as_user(messages: list[Turn]) -> list[Turn]:
    """They stay in their place, so what comes before them is still cached."""
    count = _count_instructions(messages)
    return messages[:count] + [_as_user(x) if x["role"] == "system" else x for x in messages[count:]]


def _stray_results_as_user(messages: list[Turn]) -> list[Turn]:
    turns: list[Turn] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        stray = are_results and not (turns and "tool_calls" in turns[-1])
        turns += results_as_user_turns(run) if stray else run
    return turns


def _instructions_as_user(messages: list[Turn]) -> list[Turn]:
    count = _count_instructions(messages)
    if count == len(messages):  # the model would answer them as a question
        return messages
    return [*map(_as_user, messages[:count]), *messages[count:]]


def _user_first(messages: list[Turn]) -> list[Turn]:
    """For a chat that opens with the assistant's greeting."""
    count = _count_instructions(messages)
    if count == len(messages) or messages[count]["role"] != "assistant":
        return messages
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def _alternating(messages: list[Turn]) -> list[Turn]:
    runs: list[list[Turn]] = []
    for message in messages:
        previous = runs[-1][-1] if runs else {}
        if previous.get("role") == message["role"] in ("user", "assistant") and "tool_calls" not in previous:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) if len(run) > 1 else run[0] for run in runs]


def _one_call_a_turn(messages: list[Turn]) -> list[Turn]:
    """Each call is followed by its result. Calls that lack results stay together."""
    turns: list[Turn] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        calls = message.get("tool_calls", [])
        results = messages[at : at + len(calls)]
        if len(calls) < 2 or [result["role"] for result in results] != ["tool"] * len(calls):
            turns.append(message)
            continue
        at += len(calls)
        for call, result in zip(calls, results, strict=True):
            turns += [message | {"tool_calls": [call]}, result]
            message = {"role": message["role"], "content": ""}
    return turns


def _text_before_calls(messages: list[Turn]) -> list[Turn]:
    turns: list[Turn] = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            turns.append({key: value for key, value in message.items() if key != "tool_calls"})
            turns.append({"role": message["role"], "content": "", "tool_calls": message["tool_calls"]})
        else:
            turns.append(message)
    return turns


def _empty_reasoning(messages: list[Turn]) -> list[Turn]:
    """For a template that demands the reasoning of every answer."""
    return [{"reasoning_content": ""} | x if x["role"] == "assistant" else x for x in messages]


def _count_instructions(messages: list[Turn]) -> int:
    return next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _as_user(message: Turn) -> Turn:
    return message | {"role": "user"}


def _joined(messages: list[Turn]) -> Turn:
    first, *others = messages
    # Templates take all that stands before the end of a thought for reasoning, and drop it.
    later = [
        split_reasoning({"content": x["content"]})[1] if x["role"] == "assistant" else x["content"] for x in others
    ]
    return messages[-1] | {"content": join("\n\n", list(filter(None, [first["content"], *later])))}


# In the order in which they apply. Those that make user turns come before the one that joins neighbours.
REWRITES: tuple[Rewrite, ...] = (
    _one_system_message,
    _later_systems_as_user,
    _stray_results_as_user,
    _instructions_as_user,
    _user_first,
    _alternating,
    _one_call_a_turn,
    _text_before_calls,
    _empty_reasoning,
)


def needed_rewrites(messages: list[Turn], accepted: Callable[[list[Turn]], bool]) -> list[Rewrite] | None:
    """Rewrites that make the chat accepted, none of which could be left out. None if they do not help."""
    chosen: list[Rewrite] = []
    changed, untried = messages, iter(REWRITES)
    while not accepted(changed):
        change = next((change for change in untried if change(changed) != changed), None)
        if change is None:
            return None
        chosen.append(change)
        changed = change(changed)
    for change in reversed(chosen[:-1]):
        others = [other for other in chosen if other is not change]
        if accepted(reduce(lambda turns, other: other(turns), others, messages)):
            chosen = others
    return chosen


_DEFINITIONS = ("$defs", "definitions")
_UNSAID = ("title", "$schema", *_DEFINITIONS)
_DEEPEST, _MOST_GROWTH = 8, 20  # references within references; times the schema's own length


def plain_tool(tool: Listing, hidden_names: Collection[str]) -> Listing:
    """For a template that prints only a few keywords of a schema, as Gemma 4's does.

    References are replaced by their targets. What the template would still leave out, such as a property with one
    of the `hidden_names`, goes into a description, as JSON.
    """
    function = tool["function"]
    if not (schema := function.get("parameters")):
        return tool
    parameters = _PlainSchemas(schema, hidden_names).plain({"type": "object"} | schema, ())
    # The parameters' own description is not printed, but the function's is.
    notes = [function.get("description"), parameters.pop("description", "")]
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    if definitions and "$ref" in json.dumps([parameters, notes]):
        notes.append(to_json(definitions))
    return tool | {"function": function | {"description": _sentences(notes), "parameters": parameters}}


def _sentences(texts: list[Any]) -> str:
    return " ".join(str(text) for text in texts if text)


class _PlainSchemas:
    def __init__(self, root: Schema, hidden_names: Collection[str]) -> None:
        self._references, self._hidden_names = References(root), hidden_names
        self._room = _MOST_GROWTH * len(json.dumps(root))

    def plain(self, schema: Any, inside: tuple[str, ...]) -> Any:
        """`inside` has the references that were followed on the way here."""
        if schema is False:
            return {"type": "null", "description": "Not allowed."}
        if not isinstance(schema, dict):  # `true`, or words in place of a schema
            return {"type": "any", "description": "" if schema is True else to_json(schema)}
        schema, inside = self._unwrapped(schema, inside)
        rest = {key: value for key, value in schema.items() if key not in _UNSAID}
        shown = {key: rest.pop(key) for key in ("description", "nullable") if key in rest}
        shown["type"] = kind = rest.pop("type", None) or self._implied_type(schema)
        if kind == "string" and "enum" in rest:
            shown["enum"] = rest.pop("enum")
        if kind == "array" and isinstance(rest.get("items"), dict):
            shown["items"] = self.plain(rest.pop("items"), inside)
        if kind == "object":
            members = rest.pop("properties") if isinstance(rest.get("properties"), dict) else {}
            shown["properties"] = {name: self.plain(member, inside) for name, member in members.items()}
            if hidden := {name: member for name, member in members.items() if name in self._hidden_names}:
                rest["properties"] = hidden
            if "required" in rest:
                shown["required"] = rest.pop("required")
            if rest.get("additionalProperties") is False:  # a list of properties reads as complete anyway
                del rest["additionalProperties"]
        if rest:
            shown["description"] = _sentences([shown.get("description"), to_json(rest)])
        return shown

    def _unwrapped(self, schema: Schema, inside: tuple[str, ...]) -> tuple[Schema, tuple[str, ...]]:
        """Without a `$ref`, an `allOf` of one part or a choice of null around what it describes."""
        inner: Any = None
        added: Schema = {}
        if isinstance(schema.get("$ref"), str) and schema["$ref"] not in inside and len(inside) < _DEEPEST:
            keyword, inner = "$ref", self._target(schema)
            inside = (*inside, schema["$ref"])
        elif len(parts := _listed(schema, "allOf")) == 1:
            keyword, inner = "allOf", parts[0]
        elif len(choices := _listed(schema, "anyOf")) == 2 and choices[1] == {"type": "null"}:
            keyword, inner, added = "anyOf", choices[0], {"nullable": True}
        elif len(types := _listed(schema, "type")) == 2 and types[1] == "null":
            keyword, inner, added = "type", {"type": types[0]}, {"nullable": True}
        if not isinstance(inner, dict):
            return schema, inside
        outer = {key: value for key, value in schema.items() if key != keyword}
        if any(inner[key] != outer[key] for key in inner.keys() & outer.keys() - {"description", *_UNSAID}):
            return schema, inside
        if description := _sentences([outer.get("description"), inner.get("description")]):
            outer["description"] = description
        return self._unwrapped(inner | outer | added, inside)

    def _target(self, holder: Schema) -> Any:
        """None once copies have used up the room, which definitions that each use the next twice soon do."""
        if self._room < 0:
            return None
        target = self._references.follow(holder)
        self._room -= len(json.dumps(target))
        return target

    def _implied_type(self, schema: Schema) -> str:
        """For a schema that names none. Several are joined by "or"."""
        values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        names = [JSON_TYPES[type(value)] for value in values]
        for choice in _listed(schema, "anyOf") or _listed(schema, "oneOf") or [schema]:
            if isinstance(choice, dict) and isinstance(choice.get("$ref"), str):
                choice = self._references.follow(choice)
            if isinstance(choice, dict) and not values:
                names.append(str(choice.get("type", "object" if "properties" in choice else "any")))
        return " or ".join(dict.fromkeys(names)) or "any"


def _listed(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []
