"""From the value of a request's field to the library's options, which the library then checks."""

from collections.abc import Callable
from typing import Any

from axllm.server.protocol import ApiError, Json, unsupported

Convert = Callable[[str, Any], Json]  # takes the field's name and value

_ANY_OBJECT = {"type": "object"}
_THINKS_AT = dict.fromkeys(("none", "minimal"), False) | dict.fromkeys(("low", "medium", "high", "xhigh", "max"), True)
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_LOGPROBS = "message.output_text.logprobs"


def _invalid(name: str, expected: str) -> ApiError:
    return ApiError(400, f"{name} must be {expected}.", param=name)


def as_object(name: str, value: Any) -> Json:
    if not isinstance(value, dict):
        raise _invalid(name, "an object")
    return value


def same_name(name: str, value: Any) -> Json:
    return {name: value}


def option(target: str, unset: tuple[Any, ...] = ()) -> Convert:
    """`unset` has the values by which a client asks for the default."""
    return lambda name, value: {} if value in unset else {target: value}


def max_tokens(name: str, value: Any) -> Json:
    return {} if value in (-1, -2) or (name, value) == ("num_predict", 0) else {"max_tokens": value}


def stop(name: str, value: Any) -> Json:
    """Forms send an empty string for a box that nobody has filled in."""
    if isinstance(value, list):
        return {name: [text for text in value if text != ""]}
    return {} if value == "" else {name: value}


def penalty_window(name: str, value: Any) -> Json:
    if value == 0:
        return {"repetition_penalty": 1.0}
    return {"penalty_window": 0 if value == -1 else value}


def effort(name: str, value: Any) -> Json:
    if isinstance(value, bool):
        return {"enable_thinking": value}
    level = value.lower() if isinstance(value, str) else None
    if level in ("", "auto", "default"):
        return {}
    if level not in _THINKS_AT:
        raise _invalid(name, f"true, false, or one of {', '.join(_THINKS_AT)}")
    return {"enable_thinking": _THINKS_AT[level]}


def response_format(name: str, value: Any) -> Json:
    kind = as_object(name, value).get("type")
    if kind == "text":
        return {}
    if kind not in ("json_object", "json_schema"):
        raise _invalid(f"{name}.type", "text, json_object or json_schema")
    if value.get("schema") is not None:  # where the Responses API and llama.cpp have it
        return {"json_schema": value["schema"]}
    if kind == "json_object":
        return {"json_schema": _ANY_OBJECT}
    wrapper = value.get("json_schema")
    if not isinstance(wrapper, dict) or wrapper.get("schema") is None:
        raise ApiError(400, f"{name} has the type json_schema, but no schema.", param=name)
    return {"json_schema": wrapper["schema"]}


def ollama_format(name: str, value: Any) -> Json:
    if value in ("", "text"):
        return {}
    if value != "json" and not isinstance(value, dict):
        raise _invalid(name, '"json" or a JSON schema')
    return {"json_schema": _ANY_OBJECT if value == "json" else value}


def function_tools(name: str, value: Any) -> Json:
    for tool in value if isinstance(value, list) else ():
        _require_function(name, tool)
    return {name: value}


def flat_tools(name: str, value: Any) -> Json:
    """As a chat route has them. The Responses API's other settings of a tool are not for the model to read."""
    if not isinstance(value, list):
        raise _invalid(name, "a list")
    tools = []
    for at, tool in enumerate(value):
        _require_function(name, as_object(f"{name}[{at}]", tool))
        if "function" not in tool:
            tool = {key: tool[key] for key in _FUNCTION_KEYS if tool.get(key) not in (None, False)}
        tools.append(tool)
    return {name: tools}


def tool_choice(name: str, value: Any) -> Json:
    _require_function(name, value)
    return {name: value}


def _require_function(name: str, value: Any) -> None:
    kind = value.get("type") if isinstance(value, dict) else None
    if kind and kind != "function":
        raise unsupported(name, f"In {name}, the type {kind!r:.40} is not supported. This server has only functions.")


def truncation(name: str, value: Any) -> Json:
    if value not in ("auto", "disabled"):
        raise _invalid(name, "auto or disabled")
    return {"trim": value == "auto"}


def include(name: str, value: Any) -> Json:
    if not isinstance(value, list):
        raise _invalid(name, "a list")
    return {"logprobs": True} if _LOGPROBS in value else {}
