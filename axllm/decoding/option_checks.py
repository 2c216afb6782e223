"""Checking a request's options, once, before any work."""

import difflib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from axllm.decoding.options import OPTION_NAMES, OPTIONS, Options
from axllm.errors import InputError
from axllm.parameters import Parameter
from axllm.text.messages import Tool, check_tools, is_list, plain_json
from axllm.text.schema_limits import MAX_TOOLS, SchemaBudget, check_length, naming_tool

_BIAS = Parameter(float, None, -math.inf, 1e9)
# The values that leave one token to choose from, or as good as one. Qwen2-VL comes with top_p 0.001.
_IS_GREEDY: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: value <= 0.01,
    "top_k": lambda value: value == 1,
    "top_p": lambda value: value <= 0.01,
    "min_p": lambda value: value >= 0.99,
}


def with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A caller's options over those of a model, a conversation or a command's flags. None means the default.

    A default that would undo what the caller asks for is left out.
    """
    asked = {name: value for name, value in given.items() if value is not None}
    kept = {name: value for name, value in defaults.items() if value is not None}
    if _asks_to_sample(asked):
        kept.pop("beam_width", None)
    asks_for_choices = _number(asked, "n", 1) > 1 or _number(asked, "best_of", 1) > 1
    if _asks_to_sample(asked) or asks_for_choices:
        for name, is_greedy in _IS_GREEDY.items():
            if name in kept and is_greedy(kept[name]):
                del kept[name]
    if _number(kept, "min_tokens", 0) > _number(asked, "max_tokens", math.inf):
        kept["min_tokens"] = asked["max_tokens"]
    return {**given, **kept, **asked}  # a misspelt name stays even with None, so that it is refused


def _asks_to_sample(options: Mapping[str, Any]) -> bool:
    """Clients send top_p=1 and top_k=0, which narrow nothing, and mean nothing by it."""
    temperature, top_k = _number(options, "temperature", None), _number(options, "top_k", 0)
    if temperature == 0 or top_k == 1:
        return False
    return bool(temperature) or top_k > 1 or _number(options, "top_p", 1) < 1 or _number(options, "min_p", 0) > 0


def _number(options: Mapping[str, Any], name: str, otherwise: float | None) -> Any:
    return _check(name, options[name]) if name in options else otherwise


def check_options(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
    """Raises for an unknown option, a bad value, or options that contradict each other."""
    if unknown := [name for name in given if name not in OPTION_NAMES]:
        name = unknown[0]
        close = difflib.get_close_matches(str(name), OPTION_NAMES, 1)
        raise InputError(f"Unknown option {name!r:.60}." + (f" Did you mean '{close[0]}'?" if close else ""))
    values = with_defaults(given, defaults)
    options = Options(**{name: _check(name, value) for name, value in values.items() if value is not None})
    if options.constrained and given.get("enable_thinking") is None:
        options = replace(options, enable_thinking=False)  # else the template invites a thought before the JSON
    if options.max_tokens and options.min_tokens > options.max_tokens:
        raise InputError(f"min_tokens ({options.min_tokens}) is more than max_tokens ({options.max_tokens}).")
    if options.beam_width and options.best_of:
        raise InputError("Give best_of or beam_width, not both.")
    if options.n > options.width:
        raise InputError(f"n ({options.n}) cannot be more than best_of or beam_width ({options.width}).")
    if options.must_call_tool:
        names = [tool["function"]["name"] for tool in options.tools or ()]
        if not names or (options.tool_choice != "required" and options.tool_choice["name"] not in names):
            raise InputError(f"tool_choice asks for a tool that is not among the tools: {names}.")
    return options


def _check(name: str, value: Any) -> Any:
    if name == "logprobs" and isinstance(value, bool):
        return 0 if value else None
    parameter = OPTIONS[name]
    return parameter.check(name, value) if parameter.is_simple else _SPECIAL[name](value)


def _stop(value: Any) -> tuple[str, ...]:
    stops = tuple(value) if is_list(value) else (value,)
    if len(stops) > 64 or not all(isinstance(stop, str) and 0 < len(stop) <= 1024 for stop in stops):
        raise InputError("stop must be a string or a list of at most 64, each of 1 to 1024 characters.")
    return stops


def _logit_bias(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping) or not all(str(key).isdecimal() and len(str(key)) < 10 for key in value):
        raise InputError("logit_bias must map token ids to numbers.")
    biases = {int(key): _BIAS.check("logit_bias", bias) for key, bias in value.items()}
    return {token: bias if bias > -1e30 else -math.inf for token, bias in biases.items()}


def _tool_choice(value: Any) -> Any:
    if isinstance(value, str):
        return value if value in ("auto", "none", "required") else {"name": value}
    function = value.get("function", value) if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError("tool_choice must be 'auto', 'none', 'required', or name a function.")
    return {"name": function["name"]}


def _json_schema(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError("json_schema must be a JSON schema object.")
    if isinstance(value.get("schema"), Mapping) and value.keys() <= {"name", "description", "strict", "schema"}:
        value = value["schema"]  # OpenAI's wrapper, which as a schema would allow anything
    schema = plain_json(dict(value), "json_schema")
    check_length(schema, "json_schema")
    return schema


def _tools(value: Any) -> list[Tool]:
    if is_list(value) and len(value) > MAX_TOOLS:
        raise InputError(f"There are {len(value):,} tools, and the limit is {MAX_TOOLS}.")
    tools, budget = check_tools(value), SchemaBudget(enforced=False)
    check_length(tools, "tools")
    for tool in tools:
        with naming_tool(tool["function"]["name"]):
            budget.spend(tool["function"].get("parameters") or {})
    return tools


def _adapter(value: Any) -> str | bool:
    if value is not False and not isinstance(value, str | os.PathLike):
        raise InputError("adapter must be a name, a folder, or False for the base model.")
    return (value and os.fspath(value)) or False


def _cache_salt(value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 1024:
        raise InputError("cache_salt must be a string of 1 to 1024 characters.")
    return value


_SPECIAL = {
    "stop": _stop,
    "logit_bias": _logit_bias,
    "tools": _tools,
    "tool_choice": _tool_choice,
    "json_schema": _json_schema,
    "adapter": _adapter,
    "cache_salt": _cache_salt,
}
