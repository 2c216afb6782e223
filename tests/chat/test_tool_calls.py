"""Each family's tool calls: what a template writes is read back, typed and enforced."""

import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from axllm.base.messages import parse_tools
from axllm.chat.builtin_templates import CHAT_FORMATS
from axllm.chat.reply_formats import GEMMA, LLAMA, MINICPM, QWEN_JSON, QWEN_XML
from axllm.chat.template import ChatTemplate
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.tokenizer.vocabulary import Vocabulary
from tests.support import samples, tiny, user
from tests.support.call_templates import TEMPLATES, template
from tests.support.calls import (
    FORMATS,
    PORCH,
    TOOLS,
    accepts,
    chat_template,
    constraint,
    each_format,
    read,
    vocabulary,
    written,
)

REAL = {
    "qwen2_5.jinja": "qwen_json",
    "qwen3.jinja": "qwen_json",
    "qwen3_5_think.jinja": "qwen_xml",
    "qwen3_5_nothink.jinja": "qwen_xml",
    "minicpm5/chat_template.jinja": "minicpm",
    "gemma4/chat_template.jinja": "gemma",
    "gemma4_v5.jinja": "gemma",
    "llama3_1.jinja": "llama",
    "llama3_2.jinja": "llama",
}
AWKWARD = [
    *("007", "3", "true", "None", "null", "[1]", '{"a": 1}', " ", "\n", "\t", '"', "'", "\\", "\\n", "客厅", "🙂"),
    *("<", "&amp;", "}", "{", ",", ":", "]]>x", "<b>", "</think>", "</tool_call>", "<tool_call|>", "</function>"),
]


def random_calls(choose, count, pieces=AWKWARD):
    def text():
        return "".join(choose.choices(pieces, k=choose.randrange(4)))

    def call():
        optional = {
            "level": choose.choice([None, 0, -12]),
            "on": choose.random() < 0.5,
            "gain": choose.choice([2, -0.5, 1e-07]),
            "tags": [text() for _ in range(choose.randrange(3))],
            "scene": choose.choice([{}, {"title": text(), "next": {"title": text()}}]),
        }
        arguments = {"room": text()} | {key: value for key, value in optional.items() if choose.random() < 0.6}
        return ("lamp.set", arguments) if choose.random() < 0.9 else ("time", {})

    return [call() for _ in range(count)]


def check_round_trips(source, family):
    found, choose = chat_template(source).output.reply_format, random.Random(family)
    assert found.name == FORMATS[family].name
    for _ in range(100):
        calls = random_calls(choose, choose.randint(1, 3) if found.parallel else 1)
        text = written(source, calls)
        # MiniCPM5's own template writes every call twice.
        if family == "minicpm" and text.count("<function name=") == 2 * len(calls):
            calls *= 2
        assert repr_sorted(read(found, text, choose)) == repr_sorted(("", "", calls)), text


def repr_sorted(value):
    """For a comparison that tells 1 from True and 1.0."""
    if isinstance(value, dict):
        return sorted((key, repr_sorted(item)) for key, item in value.items())
    return list(map(repr_sorted, value)) if isinstance(value, list | tuple) else repr(value)


@each_format
def test_rendered_calls_are_read_back_wherever_the_text_splits(family):
    check_round_trips(TEMPLATES[family], family)


@pytest.mark.parametrize("name", REAL)
def test_the_real_templates_calls_are_read_back(name):
    path = next(samples().rglob(name), None) or pytest.skip(f"the samples have no {name}")
    check_round_trips(path.read_text(), REAL[name])


@each_format
def test_values_get_the_schemas_types(family):
    sloppy = {"room": 12, "level": "3", "on": "true", "tags": '["a"]', "gain": "loud"}
    expected = {"room": "12", "level": 3, "on": True, "tags": ["a"], "gain": "loud"}
    calls = read(FORMATS[family], written(TEMPLATES[family], [("lamp.set", sloppy)]))[2]
    assert repr_sorted(calls) == repr_sorted([("lamp.set", expected)])


@each_format
def test_a_valid_value_keeps_its_type(family):
    pair = {"type": "array", "prefixItems": [{"type": "integer"}], "items": {"type": "string"}}
    properties = {
        "pair": pair,
        "by_key": {"patternProperties": {"^n": {"type": "integer"}}, "additionalProperties": {"type": "string"}},
        "code": {"allOf": [{"type": "string"}, {"maxLength": 3}]},
        "size": {"anyOf": [{"type": "integer", "maximum": 9}, {"type": "string"}]},
        "huge": {},
    }
    given = {"pair": [1, "2"], "by_key": {"n": 1}, "code": "12", "size": "10", "huge": "1e999"}
    tools = parse_tools([{"name": "f", "parameters": {"properties": properties}}])
    assert read(FORMATS[family], written(TEMPLATES[family], [("f", given)]), tools=tools)[2] == [("f", given)]


@pytest.mark.parametrize(
    "odd", [{"type": [{}]}, {"anyOf": 3}, {"$ref": 3}, {"$ref": "#/no"}, {"properties": []}, {"enum": 3}, "text"]
)
def test_a_malformed_schema_does_not_keep_a_call_from_being_read(odd):
    tools = parse_tools([{"name": "f", "parameters": {"properties": {"a": odd}}}])
    calls = [("f", {"a": {"b": [1]}})]
    assert read(QWEN_JSON, written(TEMPLATES["qwen_json"], calls), tools=tools)[2] == calls


@pytest.mark.parametrize("family", sorted(FORMATS.keys() - {"llama"}))
def test_a_call_in_a_thought_counts_only_if_the_turn_ends_there(family):
    found, call = FORMATS[family], written(TEMPLATES[family], [PORCH])
    think, end = ("<|channel>thought\n", "<channel|>") if family == "gemma" else ("<think>", "</think>")
    for choose in map(random.Random, range(6)):
        assert read(found, f"{think}why\n{call}", choose) == ("why", "", [PORCH])
        assert read(found, f"{think}why\n{call}", choose, cut=True) == (f"why\n{call}", "", [])
        assert read(found, f"{think}why\n{call}\n{end}No.", choose) == (f"why\n{call}", "No.", [])


def test_a_raw_line_break_may_stand_in_a_json_string():
    text = '<tool_call>{"name": "lamp.set", "arguments": {"room": "a\nb"}}</tool_call>'
    assert read(QWEN_JSON, text) == ("", "", [("lamp.set", {"room": "a\nb"})])


@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "parameters": {}}', '{"name": "time", "age": 3} {', '{"a": {"name": "time"}}', "{"]
)
def test_llamas_other_json_is_an_answer(text):
    assert read(LLAMA, text) == ("", text, [])


@each_format
def test_a_required_call_that_is_cut_anywhere_leaves_no_text(family):
    text = written(TEMPLATES[family], [PORCH, PORCH])
    for length in range(len(text)):
        reasoning, said, calls = read(FORMATS[family], text[:length], cut=True, enforced=True, required=True)
        assert (reasoning, said) == ("", "")
        assert all(call == PORCH for call in calls)


@each_format
def test_a_call_of_the_models_own_choice_that_is_cut_leaves_no_half(family):
    call = written(TEMPLATES[family], [PORCH])
    said = "" if family == "llama" else "Sure."  # Llama's call can only come first
    for length in range(2, len(call)):
        assert read(FORMATS[family], said + call[:length], cut=True)[:2] == ("", said)
    assert read(FORMATS[family], "1 <", cut=True) == ("", "1 <", [])


@each_format
def test_a_cut_call_leaves_no_half_after_a_whole_one_or_when_a_value_holds_its_closing_tag(family):
    found = FORMATS[family]
    text = written(TEMPLATES[family], [PORCH, ("lamp.set", {"room": f"a{found.closing} and more"})])
    for length in range(text.index(found.closing) + 20, text.index("more")):
        assert read(found, text[:length], cut=True) == ("", "", [PORCH])


@pytest.mark.parametrize("text", ['{"name": "Ada", "par', '{"name": "time", "age": 3', '{"type": "cat", "le'])
def test_llamas_other_json_is_an_answer_also_when_it_is_cut(text):
    assert read(LLAMA, text, cut=True) == ("", text, [])


@pytest.mark.parametrize("family", ["qwen_json", "qwen_xml", "gemma"])
def test_a_call_needs_no_closing_tag_before_the_next(family):
    found, call = FORMATS[family], written(TEMPLATES[family], [PORCH])
    unclosed = call.removesuffix(found.closing)
    assert read(found, unclosed * 2 + call) == read(found, unclosed * 3) == ("", "", [PORCH] * 3)
    assert read(found, unclosed + call[:30], cut=True) == ("", "", [PORCH])


@pytest.mark.parametrize("family", sorted(FORMATS.keys() - {"llama"}))
def test_a_thought_that_the_template_opened_may_name_the_tag_and_end_in_several_calls(family):
    found, calls = FORMATS[family], written(TEMPLATES[family], [PORCH, PORCH])
    assert read(found, f"I write {found.opening} now.\n{calls}", thinking=True)[1:] == ("", [PORCH, PORCH])


@pytest.mark.parametrize(
    "call",
    [
        '{"type": "function", "name": "lamp.set", "parameters": {"room": "porch"}}',
        '{"type": "function", "function": {"name": "lamp.set", "parameters": {"room": "porch"}}}',
        '{"function": {"name": "lamp.set", "arguments": "{\\"room\\": \\"porch\\"}"}}',
        '{"parameters": {"room": "porch"}, "name": "lamp.set"}',
        '\n{\n    "name": "lamp.set",\n    "parameters": {\n        "room": "porch"\n    }\n}',
    ],
)
def test_a_call_may_have_the_shape_in_which_the_template_lists_the_tools(call):
    assert read(LLAMA, call) == read(QWEN_JSON, f"<tool_call>{call}</tool_call>") == ("", "", [PORCH])


@pytest.mark.parametrize(("before", "after"), [("{", "}"), ("{", ""), ("", "}"), ("```json\n", "\n```")])
def test_a_call_may_stand_in_a_code_block_or_copy_the_doubled_braces_of_qwens_template(before, after):
    text = f'<tool_call>\n{before}{{"name": "lamp.set", "arguments": {{"room": "porch"}}}}{after}\n</tool_call>'
    assert read(QWEN_JSON, text) == ("", "", [PORCH])


@pytest.mark.parametrize("rest", ['"arguments": null', '"type": "function"', '"arguments": "{}"'])
def test_a_call_may_say_in_any_way_that_it_has_no_arguments(rest):
    assert read(QWEN_JSON, f'<tool_call>{{"name": "time", {rest}}}</tool_call>') == ("", "", [("time", {})])


@pytest.mark.parametrize(
    ("family", "broken"),
    [
        ("qwen_json", "<tool_call>{oops</tool_call>"),
        ("qwen_json", '<tool_call>{"name": "oops</tool_call>'),
        ("qwen_xml", "<tool_call>\n<function=f>\n<parameter=a>\noops\n</function>\n</tool_call>"),
        ("minicpm", '<function name="f"><param name="a">oops</function>'),
        ("gemma", '<|tool_call>call:f{a:<|"|>oops}<tool_call|>'),
    ],
)
def test_malformed_calls_are_text_and_take_linear_work(family, broken):
    lengths = []

    def counted(text):
        lengths.append(len(text))
        return FORMATS[family].read(text)

    text = broken * 200 + written(TEMPLATES[family], [PORCH])
    assert read(replace(FORMATS[family], read=counted), text) == ("", broken * 200, [PORCH])
    assert sum(lengths) < 8 * len(text)


@each_format
def test_the_grammar_allows_what_the_template_writes_and_the_schema_allows(family):
    several, choose = constraint(family), random.Random(1)
    for _ in range(15):
        calls = random_calls(choose, choose.randint(1, 3), ["a", " ", "\n", "<b>", '"', "7", "客"])
        if family == "minicpm":  # its template spells these as Python does, and the grammar as JSON
            calls = [(name, {k: v for k, v in x.items() if k not in ("tags", "scene")}) for name, x in calls]
        assert accepts(*several, written(TEMPLATES[family], calls)), calls
    for wrong in ({}, {"room": "a", "level": "x"}, {"room": "a", "colour": "red"}):
        assert not accepts(*several, written(TEMPLATES[family], [("lamp.set", wrong)]))
    single = constraint(family, parallel_tool_calls=False)
    assert accepts(*single, written(TEMPLATES[family], [PORCH]))
    assert not accepts(*single, written(TEMPLATES[family], [PORCH, PORCH]))


@each_format
@pytest.mark.parametrize("spare", [0, 4], ids=["few keys", "many keys"])
def test_whatever_the_grammar_allows_is_a_valid_call(family, spare):
    properties = {
        "code": {"type": "string", "pattern": "^[a-c/]{2}$|^x$"},
        "mode": {"enum": ["1", "warm", 2, None]},
        "note": {"type": "string", "minLength": 1, "maxLength": 3},
        "steps": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2},
    } | {f"flag{index}": {"type": "boolean"} for index in range(spare)}
    schema = {"type": "object", "properties": properties, "required": ["code", "steps"]}
    tools = parse_tools([{"name": "f", "parameters": schema}])
    tokenizer, start = constraint(family, tools, enable_thinking=False, parallel_tool_calls=False)
    noise = np.random.default_rng(0)
    for _ in range(15):
        state, data = start.fork(), b""
        while not state.complete:
            scores = noise.random(tokenizer.size)
            state.mask(scores)
            state.note(token := int(scores.argmax()))
            data += tokenizer.token_bytes(token)
        ((_, arguments),) = read(FORMATS[family], data.decode(), tools=tools, enforced=True, required=True)[2]
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("family", ["qwen_xml", "minicpm", "gemma"])
@pytest.mark.parametrize(("value", "delivered"), [("x", []), ("y", [("lamp", {"a": "y"})])])
def test_a_keyword_that_cannot_be_enforced_is_checked_afterwards(scripted, tmp_path, family, value, delivered):
    schema = {"properties": {"a": {"type": "string", "not": {"const": "x"}}}}
    call = written(TEMPLATES[family], [("lamp", {"a": value})])
    llm = open_model(scripted, tmp_path, TEMPLATES[family], call, family)
    reply = llm.chat(user("Hello"), tools=[{"name": "lamp", "parameters": schema}])
    assert [(call.name, call.arguments) for call in reply.tool_calls] == delivered


def open_model(scripted, tmp_path, source, reply, family=None):
    folder = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"), source, vocabulary(family))
    return scripted(reply, folder, "128:2559:0,512,1024")


@each_format
def test_a_model_calls_in_its_templates_format(scripted, tmp_path, family):
    calls = [PORCH, ("lamp.set", {"room": "7", "level": 7})]
    llm = open_model(scripted, tmp_path, TEMPLATES[family], written(TEMPLATES[family], calls), family)
    for choice in ("auto", "required"):
        for parallel, expected in ((True, calls), (False, calls[:1])):
            reply = llm.chat(user("Hello"), tools=TOOLS, tool_choice=choice, parallel_tool_calls=parallel)
            assert [(call.name, call.arguments) for call in reply.tool_calls] == expected
            assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    reply = llm.chat(user("Hello"), tools=TOOLS, tool_choice="required", max_tokens=5)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("", [], "length")


@pytest.mark.parametrize("how", [{}, {"tools": TOOLS, "tool_choice": "required", "enable_thinking": True}])
def test_gemmas_thoughts_stay_out_of_the_text(scripted, tmp_path, how):
    call = written(TEMPLATES["gemma"], [PORCH])
    said = f"<|channel>thought\nwhy\n<channel|>{call if how else 'red'}"
    reply = open_model(scripted, tmp_path, TEMPLATES["gemma"], said, "gemma").chat(user("Hello"), **how)
    assert (reply.reasoning, reply.text, len(reply.tool_calls)) == (("why", "", 1) if how else ("why", "red", 0))


def test_an_unknown_call_format_gives_way_to_qwens_and_the_templates_end_of_turn_stops(scripted, tmp_path):
    source = template('[CALLS][{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}]', end="<|endoftext|>")
    llm = open_model(scripted, tmp_path, source, "red<|endoftext|>blue")
    assert llm.chat(user("Hello")).text == "red"
    assert llm.chat(user("Hello"), tools=TOOLS).text == "red"
    assert [call.name for call in llm.chat(user("Hello"), tools=TOOLS, tool_choice="time").tool_calls] == ["time"]


def test_a_model_with_an_unknown_call_format_may_choose_to_call(scripted, tmp_path):
    source = template("[CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
    llm = open_model(scripted, tmp_path, source, written(TEMPLATES["qwen_json"], [PORCH]))
    assert [(call.name, call.arguments) for call in llm.chat(user("Hello"), tools=TOOLS).tool_calls] == [PORCH]


@pytest.mark.parametrize(("name", "expected"), [("qwen3_5", QWEN_XML), ("minicpm5", MINICPM), ("gemma4", GEMMA)])
def test_built_in_templates_get_their_familys_format(name, expected):
    built_in = ChatTemplate(Tokenizer(Vocabulary(tiny.tokenizer())), CHAT_FORMATS[name], {"bos_token": ""}, None)
    assert built_in.output.reply_format == expected
