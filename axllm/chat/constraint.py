"""Enforce a JSON schema or a tool call by masking logits, with llguidance."""

import copy
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from time import thread_time
from typing import Any

import numpy as np

from axllm.base.errors import InputError
from axllm.base.messages import Tool
from axllm.base.options import Options
from axllm.base.tensors import Array
from axllm.chat.reply_formats import ReplyFormat
from axllm.grammar.limits import MALFORMED, SchemaBudget, naming_tool
from axllm.grammar.loosening import enforceable
from axllm.grammar.rules import Rules, json_value, without
from axllm.grammar.schema import COMBINING, refusal, type_names
from axllm.tokenizer.tokenizer import REPLY_TAGS, Tokenizer

MAX_FORCED_BYTES = 32_000  # in a row, with no choice for the model
SECONDS_PER_TOKEN, SECONDS_IN_RESERVE = 0.1, 1.0  # of processor time in a grammar, for all of a request's choices
_KEPT_GRAMMARS = 4  # clients send the same tools with every request
_PARSER_ITEMS = 50_000  # in one step; llguidance's default
_ITEMS_TIMES_TEXT = 2_000_000
_LEXER_STATES, _LEAST_LEXER_STATES = 250_000, 10_000  # each choice has its own
_TOO_COMPLEX = "it is too complex. Use simpler patterns, and fewer optional properties or choices that begin alike"
_REASONS = {  # by what llguidance says; its own advice is for those who write grammars
    "NoExtensionBias": "it allows no value",
    "ff_tokens": "it demands a value that is endless, or far too long",
    "fuel|[tT]oo (many|large|big|complex)|max is|Unable to determine|stack level": _TOO_COMPLEX,
}


class _LlguidanceError(InputError):
    """The grammar is within our limits, but llguidance refuses it."""


class _Allowance:
    """The time that a request's grammar may take in the scheduler's thread, where every other reply waits for it."""

    def __init__(self) -> None:
        self._seconds, self._tokens = SECONDS_IN_RESERVE, 0

    def spend(self, seconds: float, tokens: int) -> None:
        """`tokens` is how far the choice has come."""
        if tokens > self._tokens:
            self._seconds, self._tokens = min(self._seconds + SECONDS_PER_TOKEN, SECONDS_IN_RESERVE), tokens
        self._seconds -= seconds
        if self._seconds < 0:
            raise refusal(f"it takes more than {SECONDS_PER_TOKEN} s for each token. Simplify it, or lower n")


class Constraint:
    """Where one sequence stands in the grammar."""

    def __init__(self, matcher: Any, stop_ids: list[int]) -> None:
        self._matcher, self._stop_ids = matcher, stop_ids
        self._allowance, self._tokens = _Allowance(), 0
        self._look_ahead()
        self._call(matcher.compute_bitmask)  # what fails at once does so in the caller's thread

    def fork(self) -> "Constraint":
        twin = copy.copy(self)
        twin._matcher = self._call(self._matcher.deep_copy)
        return twin

    def renewed(self) -> "Constraint":
        """For another request, which has its own allowance of time."""
        twin = copy.copy(self)
        twin._allowance = _Allowance()
        return twin

    def mask(self, scores: Array) -> None:
        bits = np.frombuffer(self._call(self._matcher.compute_bitmask), np.uint8)
        allowed = np.unpackbits(bits, count=len(scores), bitorder="little").view(bool)
        allowed[self._stop_ids] = self._matcher.is_accepting()
        np.copyto(scores, -np.inf, where=~allowed)

    def note(self, token: int) -> None:
        if token not in self._stop_ids:
            self._tokens += 1
            self._call(self._matcher.consume_token, token)
            self._look_ahead()

    @property
    def complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return list(self._call(self._matcher.compute_ff_tokens))

    def _look_ahead(self) -> None:
        """llguidance tokenises all the text that is forced, again for each mask."""
        if not self.complete and len(self._call(self._matcher.compute_ff_bytes)) > MAX_FORCED_BYTES:
            raise refusal(f"it demands more than {MAX_FORCED_BYTES:,} bytes of fixed text in a row")

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        began = thread_time()
        result = method(*arguments)
        if self._matcher.is_error():  # llguidance reports errors as a state
            raise _LlguidanceError(*refusal(_reason(self._matcher.get_error())).args)
        self._allowance.spend(thread_time() - began, self._tokens)
        return result


class CallGrammar:
    """The grammar of one call. It rests until the model opens a call, so text needs no mask."""

    def __init__(self, start: Constraint, encode: Callable[[str], list[int]]) -> None:
        self._start, self._encode = start.renewed(), encode

    def after(self, head: str) -> Constraint | None:
        """Where a call stands that begins with this text. None if the grammar has no such call."""
        constraint = self._start.fork()
        try:
            for token in self._encode(head):
                constraint.note(token)
        except _LlguidanceError:
            return None
        return constraint


def _reason(error: str) -> str:
    error = re.split(r"\n(?:<state>| *\d+ \|)", error)[0]  # the rest quotes the grammar
    known = (found.expand(reason) for words, reason in _REASONS.items() if (found := re.search(words, error)))
    first_line = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", error.partition("\n")[0])
    return next(known, first_line[:200].rstrip(".:"))


class _Vocabulary:
    """A tokenizer as llguidance wants it."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_ids: list[int]) -> None:
        special = {*tokenizer.controls.values(), *stop_ids}
        # 0xFF in front keeps a token out of text; a grammar can still name it by its id.
        spelled = (b"" if token in special else tokenizer.spell(token) for token in range(vocab))
        self.tokens = [data or b"\xff<[%d]>" % token for token, data in enumerate(spelled)]
        self.eos_token_id, self.bos_token_id = stop_ids[0], None
        self._encode = tokenizer.encode_plain
        self._of_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes | str) -> list[int]:
        data = text.encode() if isinstance(text, str) else text
        ids = self._encode(data.decode())
        exact = b"".join(self.tokens[token] for token in ids if token < len(self.tokens)) == data
        # A normaliser changes some characters, but a schema's text must come out as it is.
        return ids if exact or not self._of_byte.keys() >= set(data) else [self._of_byte[byte] for byte in data]


class Grammars:
    """Compiles a request's constraint. Building this walks the whole vocabulary, so it is kept."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_ids: list[int]) -> None:
        import llguidance  # late, so that a chat without tools does not wait for it

        self._llg: Any = llguidance
        if not stop_ids:
            raise InputError("This model has no end-of-text token, so a schema cannot be enforced.")
        self._controls, self._stop_ids = tokenizer.controls, stop_ids
        self._encode_plain = _Vocabulary(tokenizer, vocab, stop_ids)
        self._vocabulary = self._llg.LLTokenizer(self._llg.TokenizerWrapper(self._encode_plain))
        self._one_call = lru_cache(_KEPT_GRAMMARS)(self._compile_one_call)

    def compile(self, options: Options, reply_format: ReplyFormat, in_thought: bool) -> Constraint:
        """`in_thought` says that the prompt has opened a think block."""
        # Keys in any order take a larger grammar. What fails that way is tried, and judged, in its declared order.
        with suppress(InputError, *MALFORMED):
            rules = Rules(self._controls, reorders_json=True)
            return self._compile(rules, SchemaBudget(), options, reply_format, in_thought)
        try:
            return self._compile(Rules(self._controls), SchemaBudget(), options, reply_format, in_thought)
        except _LlguidanceError:
            for tool in _callable(options):  # llguidance does not know which tool is at fault
                with naming_tool(tool.name):
                    self._check_alone(tool, SchemaBudget(), options, reply_format)
            raise

    def one_call(self, options: Options, reply_format: ReplyFormat) -> CallGrammar | None:
        """For a reply in which the model chooses between text and calls. None if not even the names can be enforced."""
        tools = json.dumps([(tool.name, tool.parameters) for tool in options.tools or ()])
        start = self._one_call(tools, reply_format, options.width)
        return None if start is None else CallGrammar(start, self._encode)

    def _compile_one_call(self, tools_json: str, reply_format: ReplyFormat, width: int) -> Constraint | None:
        """A tool whose schema cannot be enforced takes any arguments, and the others are still enforced."""
        tools = [Tool(name, parameters, {}) for name, parameters in json.loads(tools_json)]
        options = Options(tools=tools, tool_choice="required", parallel_tool_calls=False, n=width)
        with suppress(InputError):
            return self.compile(options, reply_format, in_thought=False)
        budget = SchemaBudget()
        for index, tool in enumerate(tools):
            try:
                self._check_alone(tool, budget, options, reply_format)
            except InputError:
                tools[index] = replace(tool, parameters={"type": "object"})
        with suppress(InputError):
            return self.compile(replace(options, tools=tools), reply_format, in_thought=False)
        return None

    def _encode(self, head: str) -> list[int]:
        """A call's first text as the grammar has it: with the opening tag's own token, if there is one."""
        for tag in REPLY_TAGS:
            if tag in self._controls and head.startswith(tag):
                return [self._controls[tag], *self._encode_plain(head.removeprefix(tag))]
        return self._encode_plain(head)

    def _check_alone(self, tool: Tool, budget: SchemaBudget, options: Options, reply_format: ReplyFormat) -> None:
        alone = replace(options, tools=[tool], tool_choice="required")
        self._compile(Rules(self._controls), budget, alone, reply_format, in_thought=False)

    def _compile(
        self, rules: Rules, budget: SchemaBudget, options: Options, reply_format: ReplyFormat, in_thought: bool
    ) -> Constraint:
        answers = []
        if options.json_schema is not None and not options.must_call_tool:
            budget.spend(options.json_schema)
            answers.append(_json_reply(rules, options.json_schema))
        if options.may_call_tools:
            answers.append(_calls(rules, budget, options, reply_format))
        thought = self._thought(rules, options, reply_format, in_thought)
        grammar = rules.grammar(f"{thought} {rules.either(answers)}")
        limits = self._llg.LLParserLimits(
            # A value that holds itself is forced without end, and only the count of the parser's items stops that.
            step_max_items=min(_PARSER_ITEMS, _ITEMS_TIMES_TEXT // budget.longest_text),
            max_lexer_states=max(_LEXER_STATES // options.width, _LEAST_LEXER_STATES),
        )
        return Constraint(self._llg.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits), self._stop_ids)

    def _thought(self, rules: Rules, options: Options, reply_format: ReplyFormat, in_thought: bool) -> str:
        """What comes before the answer."""
        end = reply_format.end_think
        if not in_thought and not (options.enable_thinking and end in self._controls):
            return ""
        opening = "" if in_thought else rules.markup(reply_format.think)
        # Spelled out, the tag would end the thought for the reader alone.
        return f"{opening} {rules.text_then(without(end), end + reply_format.after_thought)}"


def _json_reply(rules: Rules, schema: dict[str, Any]) -> str:
    try:
        schema = enforceable(schema)
        return json_value(rules, schema, schema)
    except MALFORMED as error:
        raise refusal("it is malformed, or nested too deeply") from error


def _callable(options: Options) -> list[Tool]:
    """The tools that the reply may call."""
    named = options.tool_choice["name"] if isinstance(options.tool_choice, dict) else None
    tools = list(options.tools or ()) if options.may_call_tools else []
    return [tool for tool in tools if named in (None, tool.name)]


def _calls(rules: Rules, budget: SchemaBudget, options: Options, reply_format: ReplyFormat) -> str:
    named = isinstance(options.tool_choice, dict)
    call = rules.either(_call(rules, budget, tool, reply_format) for tool in _callable(options))
    if named or not (options.parallel_tool_calls and reply_format.parallel):
        return call
    return f"{call} ({rules.markup(reply_format.between_calls)} {call})*"


def _call(rules: Rules, budget: SchemaBudget, tool: Tool, reply_format: ReplyFormat) -> str:
    name, schema = tool.name, tool.parameters or {"properties": {}}
    with naming_tool(name):
        budget.spend(schema)
        schema = enforceable(schema)
        if "object" not in type_names(schema):
            raise refusal("the 'type' of a tool's parameters must be 'object'")
        schema["type"] = "object"
        if _lists_its_arguments(schema):  # others would only break the call
            schema = {"additionalProperties": False} | schema
        return reply_format.grammar(rules, name, schema)


def _lists_its_arguments(schema: dict[str, Any]) -> bool:
    """Whether `properties` holds every key that the schema speaks of."""
    if "properties" not in schema or schema.keys() & {*COMBINING, "minProperties"}:
        return False
    return set(schema.get("required", ())) <= set(schema["properties"])
