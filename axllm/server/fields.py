"""The fields of a request. Each route has a pydantic model of its body, built on the ones here.

A model names the fields that it takes, and those that it refuses because they would change the answer. Any other
field is ignored, since clients send many of their own. Options are only translated here. The engine checks them.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, ValidationError
from typing_extensions import Self

from axllm.api.engine import Engine
from axllm.base.messages import Message
from axllm.base.options import OPTION_NAMES
from axllm.scheduler.task import Request
from axllm.server.answers import ApiError, Json, invalid, unsupported

EMPTY: tuple[Any, ...] = (False, "", [], {})


class Refused(NamedTuple):
    names: str  # with spaces between
    advice: str
    neutral: tuple[Any, ...] = EMPTY  # the values that ask for nothing, and so pass
    even_as_option: bool = False  # else a name is taken as soon as `Options` has it


class RawPrompt(NamedTuple):
    text: Any  # or token ids


def as_object(name: str, value: Any) -> Json:
    if not isinstance(value, dict):
        raise invalid(name, "an object")
    return value


def named(*names: str) -> Any:
    """A field that clients know by other names. Of those that are given, the first counts."""
    return Field(None, validation_alias=AliasChoices(*names))


class Body(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)
    refused: ClassVar[tuple[Refused, ...]] = ()  # a subclass adds its own, and lifts one by declaring the field
    may_have_pictures: ClassVar[bool] = False

    model: str | None = None
    given: SkipValidation[Json]  # every field as the client wrote it

    @classmethod
    def parse(cls, given: Any) -> Self:
        fields = cls._flatten(as_object("The body", given))
        for name, refusal in cls.refusals().items():
            if name in fields and fields.pop(name) not in refusal.neutral:
                raise unsupported(name, f"'{name}' is not supported. {refusal.advice}")
        by_stem = {_stem(name): name for name in cls.field_names()}
        for name in fields:  # such as `maxTokens` and `max_token`, which are meant for us
            if (meant := by_stem.get(_stem(name))) and meant not in fields:
                raise unsupported(meant, f"There is no field {name!r:.40}. Did you mean '{meant}'?")
        try:
            return cls.model_validate(fields | {"given": fields})
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))
            raise ApiError(400, f"{param}: {first['msg'].removeprefix('Value error, ')}.", param=param) from error

    @classmethod
    def _flatten(cls, given: Json) -> Json:
        """The fields that were given, by name. A null counts as not given."""
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    @cache
    def refusals(cls) -> dict[str, Refused]:
        rows = [row for base in reversed(cls.__mro__) for row in vars(base).get("refused", ())]
        refusals = {name: row for row in rows for name in row.names.split() if name not in cls.model_fields}
        return {name: row for name, row in refusals.items() if row.even_as_option or name not in OPTION_NAMES}

    @classmethod
    def _synonyms(cls) -> Iterator[set[str]]:
        """For each field, the names by which it is taken."""
        for name, field in cls.model_fields.items():
            alias = field.validation_alias
            yield set(map(str, alias.choices)) if isinstance(alias, AliasChoices) else {name}

    @classmethod
    def field_names(cls) -> set[str]:
        return {name for names in cls._synonyms() for name in names} - {"given"}


def _stem(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "").removesuffix("s")


class EmbeddingBody(Body):
    refused = (
        Refused("messages", "Send the texts in `input`."),
        Refused("image images", 'Send pictures to /v1/embeddings, as {"input": [{"image": DATA_URL}]}.'),
        Refused("adapter task_id lora", "Adapters do not apply to vectors.", even_as_option=True),
        Refused("truncate_prompt_tokens", "Use `truncate`."),
    )

    dimensions: Any = None
    truncate: Any = False
    instruction: Any = None


_THINKS_AT = dict.fromkeys(("none", "minimal"), False) | dict.fromkeys(("low", "medium", "high", "xhigh", "max"), True)
_TEMPLATE_SWITCHES = [f"chat_template_kwargs.{name}" for name in ("reasoning_effort", "thinking", "enable_thinking")]
_EFFORTS = [*_TEMPLATE_SWITCHES, "enable_thinking", "think", "reasoning.effort", "reasoning_effort"]
_ANY_OBJECT = {"type": "object"}
_SAMPLERS = {"k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}  # in our order, by llama.cpp's letters

# The values by which clients ask for the default.
_UNSET: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"), (-1, -2)),
    **dict.fromkeys(("seed", "thinking_budget", "thinking_budget_tokens", "thinking_token_budget"), (-1,)),
    **dict.fromkeys(("guided_json", "structured_outputs.json"), EMPTY),
    **dict.fromkeys(_EFFORTS, ("", "auto", "default")),
    "num_predict": (0, -1, -2),
    "n_probs": (0,),
    "logit_bias": ([],),
    "stop": ("",),
    "format": ("", "text"),
}


def _is_set(name: str, value: Any) -> bool:
    return value is not None and value not in _UNSET.get(name, ())


def _thinks(effort: Any) -> bool | None:
    """The models have only a switch."""
    level = str(effort).lower()
    if not isinstance(effort, bool) and level not in (*_THINKS_AT, "auto", "default"):
        raise ValueError(f"it must be true, false, or one of {', '.join(_THINKS_AT)}")
    return effort if isinstance(effort, bool) else _THINKS_AT.get(level)


def _schema_of_response_format(value: Any) -> Any:
    kind = value.get("type") if isinstance(value, dict) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise ValueError("it must be an object whose type is text, json_object or json_schema")
    if kind == "text":
        return None
    if value.get("schema") is not None:  # where the Responses API and llama.cpp have it
        return value["schema"]
    if kind == "json_object":
        return _ANY_OBJECT
    wrapper = value.get("json_schema")
    if not isinstance(wrapper, dict) or wrapper.get("schema") is None:
        raise ValueError("it has the type json_schema, but no schema")
    return wrapper["schema"]


def _schema_of_format(value: Any) -> Any:
    if value != "json" and not isinstance(value, dict):
        raise ValueError('it must be "json" or a JSON schema')
    return _ANY_OBJECT if value == "json" else value


def _require_function(name: str, tool: Any) -> None:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind and kind != "function":
        raise unsupported(name, f"In {name}, the type {kind!r:.40} is not supported. This server has only functions.")
    if isinstance(tool, dict) and tool.get("defer_loading"):
        raise unsupported(name, "'defer_loading' is not supported. Every tool is in the prompt from the start.")


ResponseFormat = Annotated[Any, BeforeValidator(_schema_of_response_format)]


class ReplyBody(Body):
    """Every route that writes text takes the dialects of OpenAI, vLLM, llama.cpp and Ollama, since clients mix them."""

    refused: ClassVar[tuple[Refused, ...]] = (
        Refused("messages prompt input", "Chat routes take `messages`, /v1/responses `input`, the rest `prompt`."),
        Refused("instructions", "Send them as the system prompt."),
        Refused("raw", "Send the prompt to /v1/completions."),
        Refused("n n_cmpl", "This route's answer holds one choice.", (1,), even_as_option=True),
        Refused("functions", "Use `tools` and `tool_calls`."),
        Refused("function_call", "Use `tool_choice`.", (*EMPTY, "none", "auto")),
        Refused("web_search_options moderation", "This server has no hosted tools.", ()),
        Refused("audio modalities", "The models write only text.", (*EMPTY, ["text"])),
        Refused("reasoning.mode reasoning.experimental", "The models have one way to think.", (*EMPTY, "standard")),
        Refused("image images image_data multi_modal_data", "Pictures belong in a message."),
        Refused("template documents suffix n_indent prompt_embeds", "The prompt is a chat, or the text as given."),
        Refused(
            "grammar grammar_lazy grammar_triggers guided_regex guided_choice guided_grammar guided_whitespace_pattern "
            "structural_tag structured_outputs.regex structured_outputs.choice structured_outputs.grammar "
            "structured_outputs.json_object structured_outputs.structural_tag structured_outputs.whitespace_pattern "
            "structured_outputs.disable_additional_properties",
            "Use a JSON schema in `response_format`.",
        ),
        Refused("stop_token_ids include_stop_str_in_output", "Use `stop`, whose text is left out of the reply."),
        Refused("bad_words allowed_token_ids", "Use `logit_bias`."),
        Refused("use_beam_search", "Use `beam_width`."),
        Refused("repetition_detection", "Use `runaway_guard`."),
        Refused("lora", "Name one adapter in `model` or `adapter`."),
        Refused("mirostat dynatemp_range xtc_probability dry_multiplier", "This sampler is not built in."),
        Refused("logits_processors watermarking", "This sampler is not built in."),
        Refused("typical_p typ_p tfs_z", "This sampler is not built in.", (1,)),
        Refused("min_keep", "At least one token is always kept.", (0, 1)),
        Refused("skip_special_tokens", "Special tokens are never in the text.", (True,)),
        Refused("preserved_tokens", "Special tokens are never in the text."),
        Refused("prompt_logprobs", "Only the reply's tokens are scored.", ()),
        Refused(
            "echo logprob_token_ids post_sampling_probs return_tokens return_token_ids return_tokens_as_token_ids "
            "return_prompt_text response_fields enable_response_messages _debug_render_only",
            "The answer has no such part.",
        ),
    )
    may_have_pictures = True
    # A field `b` of one of these objects `a` is read as the field `a.b`.
    objects: ClassVar[tuple[str, ...]] = ("reasoning", "structured_outputs", "chat_template_kwargs", "stream_options")

    stream: bool = False

    max_tokens: Any = named("max_completion_tokens", "max_output_tokens", "n_predict", "num_predict", "max_tokens")
    logprobs: Any = named("top_logprobs", "n_probs", "logprobs")
    repetition_penalty: Any = named("repetition_penalty", "repeat_penalty")
    repeat_last_n: int | None = None
    enable_thinking: Annotated[bool | None, BeforeValidator(_thinks)] = named(*_EFFORTS)
    thinking_budget: Any = named("thinking_budget", "thinking_budget_tokens", "thinking_token_budget")
    adapter: Any = named("task_id", "adapter")
    json_schema: Any = named("structured_outputs.json", "guided_json", "json_schema")
    response_format: ResponseFormat = None
    format: Annotated[Any, BeforeValidator(_schema_of_format)] = None

    @classmethod
    def _flatten(cls, given: Json) -> Json:
        fields = {name: value for name, value in given.items() if _is_set(name, value)}
        for outer in cls.objects:
            inner = {f"{outer}.{name}": value for name, value in as_object(outer, fields.get(outer) or {}).items()}
            fields |= {name: value for name, value in inner.items() if _is_set(name, value)}
        if options := fields.pop("options", None):  # Ollama's may hold any field, but the body's own count first
            taken = {name for names in cls._synonyms() if names & fields.keys() for name in names}
            nested = cls._flatten(as_object("options", options))
            fields = {name: value for name, value in nested.items() if name not in taken} | fields
        if fields.get("logprobs") is False:
            fields["top_logprobs"] = False
        return fields

    @classmethod
    def field_names(cls) -> set[str]:
        return super().field_names() | OPTION_NAMES | {"options", "system", *cls.objects}

    @abstractmethod
    def chat(self) -> list[Any] | RawPrompt:
        """The messages, as the library takes them."""

    def options(self) -> Json:
        """What the body asks for, as the library's options."""
        given = self.given | self.__dict__
        options = {name: value for name, value in given.items() if name in OPTION_NAMES and value is not None}
        for schema in (self.response_format, self.format):
            if schema is not None:
                options["json_schema"] = schema
        if self.repeat_last_n == 0 and "repetition_penalty" not in self.given:
            options["repetition_penalty"] = 1.0
        elif self.repeat_last_n:
            options.setdefault("penalty_window", 0 if self.repeat_last_n == -1 else self.repeat_last_n)
        if isinstance(options.get("stop"), list):  # forms send an empty string for a box that nobody has filled in
            options["stop"] = [text for text in options["stop"] if text != ""]
        for tool in options["tools"] if isinstance(options.get("tools"), list) else ():
            _require_function("tools", tool)
        _require_function("tool_choice", options.get("tool_choice"))
        return options

    def refuse_what_matters(self, engine: Engine, messages: Sequence[Message], request: Request) -> None:
        """Clients send some fields to every model. They are refused only where they would change this answer."""
        for name, value in self.given.items():
            is_taken = name in type(self).model_fields or name in OPTION_NAMES
            if not is_taken and (problem := _why(name, value, engine, messages, request)):
                raise unsupported(name, f"'{name}' is not supported if {problem}.")


def _why(name: str, value: Any, engine: Engine, messages: Sequence[Message], request: Request) -> str | None:
    """Why a field matters, in words that follow "if". None if it does not."""
    is_chat = bool(messages)
    match name:
        case "top_n_sigma" | "adaptive_target" | "t_max_predict_ms" if value and not _is_below(value, 0):
            return "it is above 0"
        case "samplers" if value and _reorders_samplers(value):
            return "it lacks or reorders top_k, top_p, min_p and temperature"
        case "truncate_prompt_tokens" if value and not _is_below(value, 0) and _is_below(value, len(request.prompt)):
            return "the prompt is longer. Use `trim`"
        case "mm_processor_kwargs" | "media_io_kwargs" if value and any(x.pictures for x in messages):
            return "the request has pictures. The build fixes how they are read"
        case "parse_tool_calls" if not value and request.options.may_call_tools:
            return "the request has tools. Calls come in a field of their own"
        case "reasoning_format" if is_chat and value not in ("auto", "deepseek") and engine.template.output.can_think:
            return "the model can think. Reasoning comes in a field of its own"
        case "chat_template" if value and is_chat:
            return "there is a chat. The model's own template is always used"
        case "include_reasoning" if not value and engine.template.output.can_think:
            return "the model can think. Reasoning comes in a field of its own"
        case "add_generation_prompt" if not value and request.chat:
            return "the reply is a new turn. Use `continue_final_message`"
        case "add_special_tokens" if bool(value) == is_chat and engine.tokenizer.encode("", add_special_tokens=True):
            return "the model's tokenizer has tokens to add. A chat's template adds them, and token ids get none"
    outer, _, variable = name.partition(".")
    is_variable = is_chat and outer == "chat_template_kwargs" and variable and name not in _TEMPLATE_SWITCHES
    return "the model's template reads it" if is_variable and variable in engine.template.variables else None


def _is_below(value: Any, limit: int) -> bool:
    return isinstance(value, int | float) and value < limit


def _reorders_samplers(value: Any) -> bool:
    """The other samplers in the list do nothing, since their own fields are refused."""
    names = [_SAMPLERS.get(letter) for letter in value] if isinstance(value, str) else value
    order = list(_SAMPLERS.values())
    return not isinstance(names, list) or [name for name in names if name in order] != order
