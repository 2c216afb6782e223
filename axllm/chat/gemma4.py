"""Gemma 4's chat template. Tools, calls and results are in its own notation: JSON with bare keys and a quote token.

The model was trained on exactly this text, so its oddities are kept.
"""

import re
from collections.abc import Iterable
from typing import Any

from axllm.base.errors import InputError
from axllm.chat.turns import Listing, Turn

_QUOTE = '<|"|>'
_END_OF_TURN = "<turn|>\n"
_OPEN_THOUGHT = "<|channel>thought\n"
_THOUGHT = re.compile(r"<\|channel>.*?(<channel\|>|\Z)|<channel\|>", re.DOTALL)
_AROUND_PICTURE = re.compile(r"(?:(?<!\s)\s+)?(<\|(?:image|video)\|>)\s*")  # each text part is trimmed
_SCHEMA_WORDS = ("description", "type", "properties", "required", "nullable")


def render(
    messages: list[Turn],
    tools: list[Listing] | None,
    add_generation_prompt: bool,
    enable_thinking: bool = False,
    **unused: Any,
) -> str:
    text = "<bos>"
    has_system = messages[0]["role"] == "system"
    if has_system or tools or enable_thinking:
        text += "<|turn>system\n" + ("<|think|>\n" if enable_thinking else "")
        text += messages[0]["content"].strip() if has_system else ""
        text += "".join(f"<|tool>{_declaration(tool['function'])}<tool|>" for tool in tools or ())
        text += _END_OF_TURN
    steps = _with_results(messages[1:] if has_system else messages)
    text += _turns(steps)
    if not add_generation_prompt:
        return text
    if not steps or not steps[-1].get("tool_calls"):
        return text + "<|turn>model\n"
    # After a tool's result, the model goes on in the same turn.
    return text + _OPEN_THOUGHT if steps[-1]["results"] and enable_thinking else text


def _with_results(messages: list[Turn]) -> list[Turn]:
    """The messages, with those from tools moved into the `results` of the one that made the calls."""
    steps: list[Turn] = []
    for message in messages:
        if message["role"] != "tool":
            steps.append(message | {"results": []})
        elif steps and steps[-1].get("tool_calls"):
            steps[-1]["results"].append(message)
        else:
            raise InputError("This model takes a tool's result only after the message that has its tool_calls.")
    return steps


def _turns(steps: list[Turn]) -> str:
    roles = ["model" if step["role"] == "assistant" else step["role"] for step in steps]
    question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    text = ""
    for index, (step, role) in enumerate(zip(steps, roles, strict=True)):
        previous = roles[index - 1] if index else None
        following = roles[index + 1] if index + 1 < len(roles) else None
        if not role == previous == "model":  # the model's messages in a row make one turn
            text += f"<|turn>{role}\n"
        if index > question and step.get("reasoning_content"):
            text += f"{_OPEN_THOUGHT}{step['reasoning_content']}\n<channel|>"
        calls = step.get("tool_calls", [])
        text += "".join(_call(**call["function"]) for call in calls)
        text += "".join(_result(result, calls) for result in step["results"])
        content = (_THOUGHT.sub("", step["content"]) if role == "model" else step["content"]).strip()
        text += _AROUND_PICTURE.sub(r"\1", content)

        awaits_answer = step["results"] and not content and following is None
        if calls and not step["results"]:
            text += "<|tool_response>"
        elif not (awaits_answer or role == following == "model"):
            text += _END_OF_TURN
    return text


def _call(name: str, arguments: dict[str, Any]) -> str:
    if not isinstance(arguments, dict):
        raise InputError("This model takes a tool call's arguments only as a JSON object.")
    return f"<|tool_call>call:{name}{_value(arguments)}<tool_call|>"


def _result(result: Turn, calls: list[dict[str, Any]]) -> str:
    names = {call["id"]: call["function"]["name"] for call in calls}
    name = names.get(result.get("tool_call_id"), result.get("name", "unknown"))
    return f"<|tool_response>response:{name}{_value({'value': result['content']})}<tool_response|>"


def _value(value: Any, quote_keys: bool = False) -> str:
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, dict):
        return _braces(f"{_quoted(k) if quote_keys else k}:{_value(v, quote_keys)}" for k, v in _sorted(value))
    if isinstance(value, list):
        return "[" + ",".join(_value(item, quote_keys) for item in value) + "]"
    return "null" if value is None else str(value).lower()


def _quoted(text: object) -> str:
    return f"{_QUOTE}{text}{_QUOTE}"


def _braces(fields: Iterable[str]) -> str:
    return "{" + ",".join(fields) + "}"


def _sorted(mapping: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted(mapping.items(), key=lambda item: item[0].lower())


def _declaration(function: dict[str, Any]) -> str:
    """Where a schema names no type, its brace stays open."""
    text = f"declaration:{function['name']}{{description:{_quoted(function.get('description', ''))}"
    if parameters := function.get("parameters"):
        text += ",parameters:{"
        if parameters.get("properties"):
            text += f"properties:{_properties(parameters['properties'])},"
        if parameters.get("required"):
            text += f"required:{_value(parameters['required'])},"
        if parameters.get("type"):
            text += f"type:{_quoted(_type(parameters))}}}"
    if "response" in function:
        response = _as_schema(function["response"])
        text += ",response:{"
        if response.get("description"):
            text += f"description:{_quoted(response['description'])},"
        if _type(response) == "OBJECT":
            text += f"type:{_quoted('OBJECT')}}}"
    return text + "}"


def _as_schema(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}  # `true` is a schema too


def _type(schema: dict[str, Any]) -> str:
    return str(schema.get("type", "")).upper()


def _properties(properties: Any) -> str:
    return _braces(f"{name}:{_property(_as_schema(schema))}" for name, schema in _sorted(_as_schema(properties)))


def _property(schema: dict[str, Any]) -> str:
    kind, fields = _type(schema), []
    if schema.get("description"):
        fields.append(f"description:{_quoted(schema['description'])}")
    if kind == "STRING" and schema.get("enum"):
        fields.append(f"enum:{_value(schema['enum'], quote_keys=True)}")
    if kind == "ARRAY" and (items := _as_schema(schema.get("items"))):
        words = (f"{word}:{_item_field(word, value)}" for word, value in _sorted(items) if value is not None)
        fields.append(f"items:{_braces(words)}")
    if schema.get("nullable"):
        fields.append("nullable:true")
    if kind == "OBJECT":
        properties = schema.get("properties")
        if not isinstance(properties, dict):  # then its other keys are taken for its properties
            properties = {key: value for key, value in schema.items() if key not in _SCHEMA_WORDS}
        fields.append(f"properties:{_properties(properties)}")
        if schema.get("required"):
            fields.append(f"required:{_value(schema['required'])}")
    return _braces([*fields, f"type:{_quoted(kind)}"])


def _item_field(word: str, value: Any) -> str:
    """Unlike a property, an array's `items` keeps every word of its schema."""
    if word == "properties":
        return _properties(value)
    if word == "type":
        return _value(value.upper() if isinstance(value, str) else [kind.upper() for kind in value])
    return _value(value, quote_keys=True)
