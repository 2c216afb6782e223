"""A request's options, and their one check.

Each is declared once, as a field of `Options`. Its check, its flag and its field in the server follow from that.
A new one also gets a line in `ReplyOptions`, which gives the library's keyword its type.
`axllm --help` imports this module, so it imports nothing slow.
"""

import difflib
import json
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict

from axllm.base.errors import InputError

if TYPE_CHECKING:
    from axllm.base.messages import Tool

MAX_CHOICES = 64
MAX_TOOLS = 512
MAX_CHARACTERS = 500_000  # of a schema, or of all tools together
_GREEDY_BELOW = 1e-5  # a temperature


@dataclass(frozen=True)
class Parameter:
    kind: type  # of its flag's value. A number, a bool or a choice is also checked by it.
    help: str | None  # None: it has no flag
    least: float = 0
    most: float = math.inf
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    repeats: bool = False  # its flag can be given several times
    other_flags: tuple[str, ...] = ()

    @property
    def is_simple(self) -> bool:
        return self.kind in (bool, int, float) or bool(self.choices)

    def check(self, name: str, value: Any) -> Any:
        """A simple parameter's value, as its own type."""
        if self.choices:
            if not isinstance(value, str) or value not in self.choices:
                raise InputError(f"{name} must be one of {', '.join(self.choices)}, not {value!r:.40}.")
            return value
        if self.kind is bool:
            if not isinstance(value, bool):
                raise InputError(f"{name} must be true or false, not {value!r:.40}.")
            return value
        whole = self.kind is int
        if whole and isinstance(value, float) and value.is_integer():  # as data frames write a column with gaps
            value = int(value)
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not (is_number and self.least <= value <= self.most and value != math.inf):
            bounds = f"of {self.least:g} or more" if self.most == math.inf else f"from {self.least:g} to {self.most:g}"
            raise InputError(f"{name} must be a {'whole number' if whole else 'number'} {bounds}, not {value!r:.40}.")
        try:
            return self.kind(value)
        except OverflowError as error:
            raise InputError(f"{name} is too large a number.") from error


def read_switch(name: str, value: Any) -> bool:
    """For a Python argument, where None, 0 and 1 will do. A string such as "false" would count as true."""
    if getattr(value, "ndim", 0) or value not in (None, False, True):
        raise InputError(f"{name} must be true or false, not {value!r:.40}.")
    return bool(value)


def declare(default: Any, kind: type, help: str | None, *limits: float, **flag: Any) -> Any:
    """A dataclass field. `limits` are a number's least and most."""
    metadata = {"parameter": Parameter(kind, help, *limits, **flag)}  # type: ignore[arg-type]
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


def parameters_of(declared: type) -> dict[str, Parameter]:
    return {item.name: item.metadata["parameter"] for item in fields(declared)}


@dataclass(frozen=True)
class Options:
    """docs/api.md describes each option."""

    max_tokens: int | None = declare(None, int, "The longest reply.", 1)
    min_tokens: int = declare(0, int, "The shortest reply.")
    temperature: float = declare(1.0, float, "0 is greedy. The default is the model's.", 0, 1e6)
    top_p: float = declare(1.0, float, "Draw from the likeliest tokens that together have this probability.", 0, 1)
    top_k: int = declare(0, int, "Draw from so many likeliest tokens.", -1)
    min_p: float = declare(0.0, float, "Leave out tokens below this share of the best one's probability.", 0, 1)
    seed: int | None = declare(None, int, "Make the reply repeatable.", -(2**63), 2**64 - 1)
    frequency_penalty: float = declare(0.0, float, "For each time that the reply has a token.", -2, 2)
    presence_penalty: float = declare(0.0, float, "For a token that the reply has.", -2, 2)
    repetition_penalty: float = declare(1.0, float, "For a token that the prompt or the reply has.", 1e-3, 1e3)
    penalty_window: int = declare(0, int, "Apply the repetition penalty to so many last tokens only.")
    logit_bias: dict[int, float] = declare({}, str, 'For example {"198": -100}.', metavar="JSON")
    stop: tuple[str, ...] = declare((), str, "End the reply at this text. Can be repeated.", repeats=True)
    ignore_eos: bool = declare(False, bool, "Go on past the end-of-text token.")
    runaway_guard: bool = declare(False, bool, "End a reply that loops (on in chat).")
    timeout: float | None = declare(None, float, "End the reply after so long.", 1e-3, metavar="SECONDS")
    logprobs: int | None = declare(None, int, "Report log-probabilities, with N alternatives.", 0, 20, metavar="N")
    n: int = declare(1, int, "How many replies.", 1, MAX_CHOICES, other_flags=("-n",))
    best_of: int | None = declare(None, int, "Sample this many, and keep the n likeliest.", 1, MAX_CHOICES)
    beam_width: int | None = declare(None, int, "Search with this many beams.", 1, MAX_CHOICES)
    length_penalty: float = declare(1.0, float, "For beams.", -10, 10)
    tools: list["Tool"] | None = declare(None, str, "A JSON list of functions, from a file or inline.", metavar="FILE")
    # Once checked, it is 'auto', 'none', 'required', or {'name': ...}.
    tool_choice: Any = declare("auto", str, "Whether to call a tool, or which.", metavar="auto|none|required|NAME")
    parallel_tool_calls: bool = declare(True, bool, "Allow several calls in one reply (on).")
    enable_thinking: bool | None = declare(
        None, bool, "Let a reasoning model think first.", other_flags=("--think/--no-think",)
    )
    thinking_budget: int | None = declare(None, int, "Close a thought after so many tokens.")
    json_schema: dict[str, Any] | None = declare(
        None, str, "Enforce a JSON schema, from a file or inline.", metavar="FILE"
    )
    speculate: bool = declare(True, bool, "Draft from the context where that pays (on).")
    # False is the base model, and None the model's default.
    adapter: str | bool | None = declare(None, str, "A LoRA adapter's name or folder.")
    continue_final_message: bool = declare(False, bool, None)
    trim: bool = declare(False, bool, "Leave out old turns when a chat grows too long (on in chat).")
    cache_salt: str | None = declare(None, str, "Share cached prompts only with requests that give the same text.")

    @property
    def width(self) -> int:
        """How many sequences are generated, of which the best `n` are returned."""
        return self.beam_width or self.best_of or self.n

    @property
    def is_random(self) -> bool:
        """Whether tokens are drawn by chance."""
        return self.temperature >= _GREEDY_BELOW and self.top_k != 1 and not self.beam_width

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def must_call_tool(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def constrained(self) -> bool:
        """Whether a grammar shapes the whole answer."""
        return self.json_schema is not None or self.must_call_tool

    @property
    def needs_logits(self) -> bool:
        """Whether the likeliest token alone will not do."""
        penalises = self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1
        steers = self.temperature or self.logit_bias or self.min_tokens or self.constrained
        return bool(penalises or steers or self.beam_width or self.width > 1 or self.logprobs is not None)


OPTIONS = parameters_of(Options)
OPTION_NAMES = frozenset(OPTIONS)

Tools = Sequence[Mapping[str, Any] | Callable[..., object]]


class PromptOptions(TypedDict, total=False):
    """The keywords that shape a prompt and its cache. Here and below, None means the default."""

    enable_thinking: bool | None
    adapter: str | os.PathLike[str] | Literal[False] | None
    trim: bool | None
    cache_salt: str | None


class ClassifyOptions(PromptOptions, total=False):
    tools: Tools | None


class HasJsonSchema(Protocol):
    """A pydantic model. Importing pydantic to name it would be slow."""

    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


class ReplyOptions(ClassifyOptions, total=False):
    """A keyword for each field of `Options`."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    penalty_window: int | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    runaway_guard: bool | None
    timeout: float | None
    logprobs: int | None
    n: int | None
    best_of: int | None
    beam_width: int | None
    length_penalty: float | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking_budget: int | None
    json_schema: Mapping[str, Any] | type[HasJsonSchema] | None
    speculate: bool | None
    continue_final_message: bool | None


class ChatOptions(ReplyOptions, total=False):
    progress: Callable[[int, int], None] | None
    cancel: threading.Event | None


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
        close = difflib.get_close_matches(str(unknown[0]), OPTION_NAMES, 1)
        raise InputError(f"Unknown option {unknown[0]!r:.60}." + (f" Did you mean '{close[0]}'?" if close else ""))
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
        names = [tool.name for tool in options.tools or ()]
        if not names or (options.tool_choice != "required" and options.tool_choice["name"] not in names):
            raise InputError(f"tool_choice asks for a tool that is not among the tools: {names}.")
    return options


def _check(name: str, value: Any) -> Any:
    if name == "logprobs" and isinstance(value, bool):
        return 0 if value else None
    parameter = OPTIONS[name]
    return parameter.check(name, value) if parameter.is_simple else _SPECIAL[name](value)


def _stop(value: Any) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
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


def _schema_of_class(model: type[HasJsonSchema]) -> dict[str, Any]:
    """The model gets no keys that pydantic would only throw away."""
    from pydantic import PydanticUserError

    try:
        schema = model.model_json_schema()
    except PydanticUserError as error:
        raise InputError(f"The class {model.__name__} has no JSON schema: {error.message}") from error
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def _json_schema(value: Any) -> dict[str, Any]:
    from axllm.base.messages import plain_json

    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = _schema_of_class(value)
    if not isinstance(value, Mapping):
        raise InputError("json_schema must be a JSON schema object, or a pydantic model's class.")
    if isinstance(value.get("schema"), Mapping) and value.keys() <= {"name", "description", "strict", "schema"}:
        value = value["schema"]  # OpenAI's wrapper, which as a schema would allow anything
    schema: dict[str, Any] = plain_json(dict(value), "json_schema")
    _check_length(schema, "json_schema")
    return schema


def _tools(value: Any) -> list["Tool"]:
    from axllm.base.messages import is_list, parse_tools

    if is_list(value) and len(value) > MAX_TOOLS:
        raise InputError(f"There are {len(value):,} tools, and the limit is {MAX_TOOLS}.")
    tools = parse_tools(value)
    _check_length([tool.listing for tool in tools], "tools")
    return tools


def _check_length(value: Any, what: str) -> None:
    if (length := len(json.dumps(value, ensure_ascii=False))) > MAX_CHARACTERS:
        raise InputError(f"{what} has {length:,} characters as JSON, and the limit is {MAX_CHARACTERS:,}.")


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
