"""The grammar of a call to one tool, in each family's format.

llguidance knows JSON alone. For the other formats the schema is walked here, and a keyword that is lost on the
way is left to the check of the finished call.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from axllm.chat.call_readers import MINICPM_TAGS, QWEN_XML_TAGS
from axllm.grammar.limits import pattern_pieces
from axllm.grammar.rules import ANY, FORMATS, Rules, counts, json_value, member_schemas, none_of, quoted, without
from axllm.grammar.schema import Schema, refusal, single_types
from axllm.tokenizer.tokenizer import END_TOOL_CALL, GEMMA_CALL, GEMMA_END_CALL, GEMMA_QUOTE, TOOL_CALL

_MOST_COUNTED = 16  # characters
_PYTHON_WORDS = {"boolean": (True, False), "null": (None,)}
_BRACKETS = {"array": r"\[", "object": r"\{"}
_GEMMA_PLAIN_KEY = re.compile(r'[^:,"{}<\s]([^:,"{}<]*[^:,"{}<\s])?')

_Key = str | list[str]  # a list stands for any key that is not in it


def qwen_json_call(rules: Rules, name: str, schema: Schema) -> str:
    head = quoted(f'\n{{"name": {quoted(name)}, "arguments": ')
    return " ".join(
        [rules.markup(TOOL_CALL), head, json_value(rules, schema, schema), rules.markup(f"}}\n{END_TOOL_CALL}")]
    )


def llama_call(rules: Rules, name: str, schema: Schema) -> str:
    return " ".join(
        [quoted(f'{{"name": {quoted(name)}, "parameters": '), json_value(rules, schema, schema), quoted("}")]
    )


def qwen_xml_call(rules: Rules, name: str, schema: Schema) -> str:
    def parameter(key: _Key, value: Any) -> str:
        end = "\n</parameter>\n"
        values = _xml_values(rules, value, schema, end, without(*QWEN_XML_TAGS, TOOL_CALL, END_TOOL_CALL))
        head = _key(rules, "<parameter=", key, ">\n")
        return f"{head} {rules.either(values)}"

    _check_name(name, ">\n")
    head, tail = rules.markup(f"{TOOL_CALL}\n<function={name}>\n"), rules.markup(f"</function>\n{END_TOOL_CALL}")
    return f"{head} {_xml_arguments(rules, schema, parameter)} {tail}"


def minicpm_call(rules: Rules, name: str, schema: Schema) -> str:
    def parameter(key: _Key, value: Any) -> str:
        values = _xml_values(rules, value, schema, "</param>", without("<", "]]>"))
        for string in (choice for choice in _choices(rules, value, schema) if choice["type"] == "string"):
            wrapped = f'"<![CDATA[" ({_string(string, without("]]>", *MINICPM_TAGS))})'
            values.append(rules.text_then(wrapped, "]]></param>"))
        head = _key(rules, '<param name="', key, '">')
        return f"{head} {rules.either(values)}"

    _check_name(name, '"\n')
    head, tail = rules.markup(f'<function name="{name}">'), rules.markup("</function>")
    return f"{head} {_xml_arguments(rules, schema, parameter)} {tail}"


def gemma_call(rules: Rules, name: str, schema: Schema) -> str:
    def value(part: Any) -> str:
        key = (value, json.dumps(part))  # a reference means something else in another tool
        return rules.once(key, lambda: rules.either(map(of_one_type, _choices(rules, part, schema))))

    def member(key: _Key, part: Any) -> str:
        if isinstance(key, str) and not _GEMMA_PLAIN_KEY.fullmatch(key):
            return f"{rules.markup(f'{GEMMA_QUOTE}{key}{GEMMA_QUOTE}:')} {value(part)}"
        return f"{_key(rules, '', key, ':')} {value(part)}"

    def of_one_type(choice: Schema) -> str:
        if choice["type"] == "string":
            return f"{rules.markup(GEMMA_QUOTE)} {rules.text_then(_string(choice, without(GEMMA_QUOTE)), GEMMA_QUOTE)}"
        if choice["type"] == "array":
            return f'"[" {rules.items(choice, value, quoted(","))} "]"'
        if choice["type"] == "object":
            in_template_order = dict(sorted(choice.get("properties", {}).items(), key=lambda item: item[0].lower()))
            ordered = choice | {"properties": in_template_order}
            return f'"{{" {_members(rules, ordered, schema, member, quoted(","))} "}}"'
        return rules.json(choice)

    _check_name(name, "{<\n")
    return f"{rules.markup(f'{GEMMA_CALL}call:{name}')} {value(schema)} {rules.markup(GEMMA_END_CALL)}"


def _choices(rules: Rules, schema: Any, root: Schema) -> list[Schema]:
    """Choices that each have exactly one type."""
    return [single for choice in rules.merger.choices(schema, root) for single in single_types(choice)]


def _check_name(name: str, delimiters: str) -> None:
    if not name or set(name) & set(delimiters):
        raise refusal(f"this model's call format cannot write {name!r:.60} as a 'name' or in 'properties'")


def _key(rules: Rules, before: str, key: _Key, after: str) -> str:
    # `before` is a terminal of its own, or the greedy lexer would allow no other key that begins like a declared one.
    if isinstance(key, str):
        _check_name(key, after[0] + "\n")
        return f"{rules.markup(before)} {rules.markup(key + after)}"
    # Not lazy, which would win over the same key where another choice declares it.
    other = rules.add(f"({none_of('/[A-Za-z0-9_][A-Za-z0-9_.-]*/', key)}) {quoted(after)}", "KEY")
    return f"{rules.markup(before)} {other}"


def _members(rules: Rules, schema: Schema, root: Schema, member: Callable[[_Key, Any], str], comma: str = "") -> str:
    if "patternProperties" in schema:  # any key may be one of theirs
        schema = schema | {"additionalProperties": True}
    declared, others = member_schemas(schema), schema.get("additionalProperties", True)
    members = {key: member(key, value) for key, value in declared.items() if _choices(rules, value, root)}
    other = rules.add(member(list(declared), others)) if _choices(rules, others, root) else ""
    return rules.members(members, schema.get("required", []), other, comma, any_order=True)


def _xml_arguments(rules: Rules, schema: Schema, parameter: Callable[[_Key, Any], str]) -> str:
    return rules.either(_members(rules, choice, schema, parameter) for choice in _choices(rules, schema, schema))


def _xml_values(rules: Rules, schema: Any, root: Schema, end: str, free_text: str) -> list[str]:
    """Strings are bare, and all else is JSON."""
    values, choices = [], _choices(rules, schema, root)
    # A text that spells an array or an object is read as one, so it must not get round that one's rules.
    types = {choice["type"] for choice in choices}
    brackets = "".join(x for name, x in _BRACKETS.items() if name in types and {"type": name} not in choices)
    for choice in choices:
        if choice["type"] == "string":
            values.append(rules.text_then(_string(choice, free_text, brackets), end))
            continue
        words = [quoted(str(x)) for x in _PYTHON_WORDS.get(choice["type"], ()) if choice.get("const", x) == x]
        values += [f"{value} {rules.markup(end)}" for value in (json_value(rules, choice, root), *words)]
    return values


def _string(schema: Schema, free_text: str, brackets: str = "") -> str:
    """A terminal for the schema's strings that the format can hold, and that begin with none of the `brackets`."""
    if schema.keys() == {"type", "const"} and not set(schema["const"]) & set("<]"):  # it cannot hold a tag
        return quoted(schema["const"])
    # With a count, ruling out whole tags makes more states than llguidance allows. Every tag starts with "<".
    terms = ["/[^<]*/" if schema.get("maxLength", 0) > _MOST_COUNTED else free_text]
    if "const" in schema:
        terms.append(quoted(schema["const"]))
    elif brackets:
        terms.append(rf"/\s*([^{brackets}\s](?s:.*))?/")
    if "minLength" in schema or "maxLength" in schema:
        least, most = counts(schema, "minLength", "maxLength")
        terms.append(rf"/(.|\n){{{least},{'' if most is None else most}}}/")
    if "pattern" in schema:
        terms.append(_search(schema["pattern"]))
    if schema.get("format") in FORMATS:
        terms.append(f"/{FORMATS[schema['format']]}/")
    return " & ".join(terms)


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored."""
    branches, depth = [""], 0
    for piece in pattern_pieces(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += re.sub(r"\\.|/|\n", lambda x: {"/": r"\/", "\n": r"\n"}.get(x[0], x[0]), piece)
    terms = []
    for branch in branches:
        at_start, at_end = branch.startswith("^"), branch.endswith("$") and not branch.endswith(r"\$")
        body = branch[at_start : len(branch) - at_end]
        terms.append(f"{'' if at_start else ANY} /({body})/ {'' if at_end else ANY}")
    return f"({' | '.join(terms)})"
