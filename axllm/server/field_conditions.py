"""When a field that is not honoured would change the answer. Clients send many such fields to every model."""

from collections.abc import Callable
from typing import Any, NamedTuple

from axllm.api.engine import Engine
from axllm.api.prompts import is_continued
from axllm.base.messages import Message
from axllm.base.options import Options
from axllm.chat.template import can_think

THINKING_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")  # the template variables that are honoured
_SAMPLER_ORDER = {"k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}  # by llama.cpp's letters


class Situation(NamedTuple):
    engine: Engine
    options: Options
    messages: list[Message]
    prompt: Any  # in place of messages


class Condition(NamedTuple):
    words: str  # they follow "if"
    holds: Callable[[Any, Situation], bool]  # takes the field's value


def _is_positive(value: Any, situation: Situation) -> bool:
    return not isinstance(value, int | float) or value > 0


def _is_below_prompt(value: Any, situation: Situation) -> bool:
    engine, options, messages, prompt = situation
    request = engine.requests.chat(messages, options) if messages else engine.requests.raw(prompt, options)
    return not isinstance(value, int) or 0 < value < len(request.prompt)


def _reorders_samplers(value: Any, situation: Situation) -> bool:
    """The other samplers in the list do nothing, since their own fields are refused."""
    names = [_SAMPLER_ORDER.get(letter) for letter in value] if isinstance(value, str) else value
    order = list(_SAMPLER_ORDER.values())
    return not isinstance(names, list) or [name for name in names if name in order] != order


def _sets_other_variables(value: Any, situation: Situation) -> bool:
    given = {name for name, setting in value.items() if setting is not None and name not in THINKING_SWITCHES}
    return any(map(situation.engine.template.mentions, given))


def _can_think(value: Any, situation: Situation) -> bool:
    return can_think(situation.engine.template, situation.engine.reply_format)


def _adds_tokens(value: Any, situation: Situation) -> bool:
    return bool(situation.engine.tokenizer.encode("", add_special_tokens=True))


POSITIVE = Condition("it is above 0", _is_positive)
BELOW_PROMPT = Condition("the prompt is longer", _is_below_prompt)
OTHER_ORDER = Condition("it lacks or reorders `top_k`, `top_p`, `min_p` and `temperature`", _reorders_samplers)
OTHER_VARIABLES = Condition("it sets a variable of the model's template other than thinking", _sets_other_variables)
THINKS = Condition("the model can think", _can_think)
ADDS_TOKENS = Condition("the model's tokenizer has tokens to add", _adds_tokens)
TOOLS = Condition("the request has tools", lambda value, situation: situation.options.may_call_tools)
NEW_TURN = Condition(
    "the reply is a new turn", lambda value, situation: not is_continued(situation.messages, situation.options)
)
PICTURES = Condition("the request has pictures", lambda value, situation: any(x.pictures for x in situation.messages))
