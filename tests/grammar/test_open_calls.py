"""The model writes what it likes, but a call that it opens follows its tool's schema."""

import jsonschema
import numpy as np
import pytest

from axllm import InputError
from axllm.base.messages import parse_tools
from axllm.base.options import check_options
from axllm.chat.constraint import Constraint
from axllm.runtime.logits import Logits
from axllm.runtime.slot import Prompt
from axllm.scheduler.choice import ChoiceWriter
from axllm.scheduler.task import Request
from tests.support import tiny, user
from tests.support.call_templates import TEMPLATES
from tests.support.calls import FORMATS, each_format, read, tokenizer_and_grammars, written

STATE = {"type": "object", "properties": {"state": {"enum": ["on", "off"]}}, "required": ["state"]}
LIGHT = {"name": "light", "parameters": STATE}
TOOLS = [LIGHT, {"name": "fan", "parameters": STATE}]
CALL = '<tool_call>\n{"name": "light", "arguments": {"state": "%s"}}\n</tool_call>'
TAG = '<tool_call>\n{"name": "tag", "arguments": {"a": %s}}\n</tool_call>'


def tag(schema):
    return {"name": "tag", "parameters": {"type": "object", "properties": {"a": schema}}}


UNIQUE = tag({"type": "array", "uniqueItems": True})


def steer(family, wish, spelled=False):
    """The choice of a model that writes its `wish` until a mask stops it, and then the first token that is allowed.

    `spelled` writes the tags without their own tokens. Also returns how many tokens came before the first mask.
    """
    tokenizer, grammars = tokenizer_and_grammars(family)
    options, end = check_options({"tools": TOOLS}, {}), tokenizer.controls["<|im_end|>"]
    request = Request(Prompt.from_ids([0]), options, 400, tokenizer, [end], None, FORMATS[family], chat=True)
    request.call_grammar = grammars.one_call(options, FORMATS[family])
    writer, free = ChoiceWriter(request, 0), None
    wished = tokenizer.encode(tokenizer.escape(wish) if spelled else wish)
    while not writer.finish_reason:
        token, scores = wished.pop(0) if wished else end, np.zeros(tokenizer.size, np.float32)
        if writer.constraint:
            free = free or len(writer.tokens)
            writer.restrict(scores)
        if scores[token] < 0:
            token, wished = int(scores.argmax()), []
        writer.accept(token, None)
    return writer.choice(0), free


def calls_of(choice):
    return [(made.name, made.arguments) for made in choice.tool_calls]


def is_one_valid_call(choice):
    return calls_of(choice) in [[(name, {"state": state})] for name in ("light", "fan") for state in ("on", "off")]


def call(family, name, **arguments):
    return written(TEMPLATES[family], [(name, arguments)])


@each_format
def test_text_is_never_masked(family):
    for text in ("red", "a < b <tool 客厅", '{"name": "Ada"}', '{"name": "fan", "age": 3}', "```json\n{}\n```", "<<>"):
        choice, free = steer(family, text)
        assert (choice.text, choice.tool_calls, free) == (text, [], None)


@each_format
def test_a_valid_call_is_left_as_it_is(family):
    choice, free = steer(family, call(family, "fan", state="off"))
    assert (calls_of(choice), choice.text, choice.finish_reason) == ([("fan", {"state": "off"})], "", "tool_calls")
    assert free


@each_format
@pytest.mark.parametrize("arguments", [{"state": "dim"}, {}, {"state": "on", "speed": 3}])
def test_a_call_that_has_opened_becomes_valid(family, arguments):
    found, bad = FORMATS[family], call(family, "light", **arguments)
    assert is_one_valid_call(steer(family, bad)[0])
    assert is_one_valid_call(steer(family, bad, spelled=True)[0])
    thought = steer(family, f"{found.think}\nDark.{found.end_think}{found.after_thought}{bad}")[0]
    assert (thought.reasoning, is_one_valid_call(thought)) == ("Dark.", True)


@pytest.mark.parametrize("family", [name for name, found in FORMATS.items() if found.tagged])
def test_the_name_is_enforced_also_after_text_and_in_a_second_call(family):
    unknown = call(family, "heater", state="on")
    choice = steer(family, f"Wait.\n{call(family, 'fan', state='off')}{unknown}")[0]
    assert (choice.text, len(choice.tool_calls)) == ("Wait.", 2)
    assert choice.tool_calls[1].name in ("light", "fan")


@pytest.mark.parametrize(
    ("family", "wish"),
    [
        ("qwen_json", '{"name": "light", "arguments": {"state": "dim"}}'),
        ("qwen_json", '```json\n{\n  "name":"light",\n  "parameters": {"state": "dim"}}\n```'),
        ("qwen_json", '<tool_call>[{"name": "light", "arguments": {"state": "on"}}]</tool_call>'),
        ("qwen_xml", "<function=light>\n<parameter=state>\ndim\n</parameter>\n</function>"),
        ("llama", '{"type": "function", "name": "light", "parameters": {"state": "dim"}}'),
    ],
)
def test_a_call_that_opens_with_a_slip_is_enforced(family, wish):
    choice = steer(family, wish)[0]
    assert (choice.text, is_one_valid_call(choice)) == ("", True)


def test_a_call_that_is_cut_off_is_left_out():
    for whole in (CALL % "on", '{"name": "light", "arguments": {"state": "on"}}'):
        for length in range(whole.index("}}") + 2):
            assert not read(FORMATS["qwen_json"], whole[:length], tools=parse_tools(TOOLS), cut=True, checked=True)[2]


@pytest.fixture
def house(scripted, tmp_path):
    source = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "source"), TEMPLATES["qwen_json"])
    talk = "<think>\nDark.\n</think>\n\nWait.\n" + CALL % "on" + "\n" + CALL % "off" + "\nDone."
    replies = {"Dim": CALL % "dim", "Blink": talk, "Hello": "red", "Twice": TAG % "[1, 1]", "Once": TAG % "[1, 2]"}
    return scripted(replies, source, "128:1023:0,512")


def test_a_reply_changes_only_where_a_call_would_be_invalid(house):
    def ask(text, **options):
        reply = house.chat(user(text), tools=[LIGHT], max_tokens=150, **options)
        return reply.reasoning, reply.text, [made.arguments["state"] for made in reply.tool_calls]

    assert ask("Dim")[2][0] in ("on", "off")
    assert ask("Blink") == ask("Blink", speculate=False) == ("Dark.", "Wait.Done.", ["on", "off"])
    assert ask("Blink", parallel_tool_calls=False) == ("Dark.", "Wait.", ["on"])
    assert ask("Hello") == ("", "red", [])
    assert len(house.chat(user("Hello"), tools=[LIGHT], min_tokens=5, max_tokens=9).token_ids) > 5


def test_text_needs_no_mask_and_no_full_logits_and_a_call_skips_its_forced_tokens(house, monkeypatch):
    used, mask, dense = [], Constraint.mask, Logits.dense
    house.chat(user("Hello"), tools=[LIGHT])
    monkeypatch.setattr(Constraint, "mask", lambda *given: used.append("mask") or mask(*given))
    monkeypatch.setattr(Logits, "dense", lambda *given: used.append("dense") or dense(*given))
    assert (house.chat(user("Hello"), tools=[LIGHT]).text, used) == ("red", [])
    reply = house.chat(user("Blink"), tools=[LIGHT], max_tokens=150, parallel_tool_calls=False)
    assert len(reply.token_ids) > 40
    assert 1 <= used.count("mask") == used.count("dense") <= 5


def arguments_of(reply):
    return [made.arguments for made in reply.tool_calls]


def test_a_tool_that_cannot_be_enforced_is_checked_and_the_others_are_still_enforced(house):
    def ask(text):
        return house.chat(user(text), tools=[UNIQUE, LIGHT], max_tokens=150)

    assert arguments_of(ask("Dim"))[0] in ({"state": "on"}, {"state": "off"})
    assert arguments_of(ask("Once")) == [{"a": [1, 2]}]
    reply = ask("Twice")
    assert (reply.tool_calls, reply.text, reply.finish_reason) == ([], TAG % "[1, 1]", "stop")


def test_without_a_grammar_a_call_is_checked(house, monkeypatch):
    monkeypatch.setattr("axllm.chat.constraint.Grammars.one_call", lambda *_: None)  # as on a greedy-only build
    replies = [house.chat(user(text), tools=[UNIQUE, LIGHT], max_tokens=150) for text in ("Dim", "Twice", "Once")]
    assert list(map(arguments_of, replies)) == [[], [], [{"a": [1, 2]}]]


def test_a_call_without_its_outer_tag_is_checked_too():
    for state, expected in (("on", [("light", {"state": "on"})]), ("dim", [])):
        text = call("qwen_xml", "light", state=state).removeprefix("<tool_call>\n")
        assert read(FORMATS["qwen_xml"], text, tools=parse_tools(TOOLS), checked=True)[2] == expected


def is_a_call(schema, value, family="qwen_json"):
    return bool(read(FORMATS[family], call(family, "tag", a=value), tools=parse_tools([tag(schema)]), checked=True)[2])


@each_format
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "maximum": 10}, 10, 11),
        ({"type": "string", "pattern": "^(?!hall)"}, "porch", "hall"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"not": {"enum": ["hall"]}}, "porch", "hall"),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 5}, "else": {"const": 1}}, 10, 6),
        ({"contains": {"const": 1}, "minContains": 2}, [1, 1], [1, 2]),
        ({"oneOf": [{"minimum": 2}, {"maximum": 4}]}, 5, 3),
        ({"dependentRequired": {"x": ["y"]}}, {"x": 1, "y": 1}, {"x": 1}),
        ({"patternProperties": {"^n": {"maximum": 1}}}, {"n1": 1, "x": 2}, {"n1": 2}),
        ({"patternProperties": {"^n": {}}, "additionalProperties": False}, {"n1": 1}, {"x": 1}),
        ({"items": {"not": {"$ref": "#/properties/a/$defs/no"}}, "$defs": {"no": {"const": 0}}}, [1], [0]),
    ],
)
def test_the_check_agrees_with_a_validator(family, schema, good, bad):
    validator = jsonschema.Draft202012Validator(tag(schema)["parameters"], format_checker=jsonschema.FormatChecker())
    assert [validator.is_valid({"a": value}) for value in (good, bad)] == [True, False]
    assert [is_a_call(schema, value, family) for value in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.1}, 0.3, 0.35),
        ({"minimum": 5, "exclusiveMinimum": True}, 6, 5),
        ({"items": [{"const": 1}], "additionalItems": False}, [1], [1, 1]),
        ({"dependencies": {"x": ["y"]}}, {"y": 1}, {"x": 1}),
        ({"pattern": r"^\p{L}+$"}, "客厅", "12"),
        ({"format": "date-time"}, "2024-01-01T10:00:00Z", "tomorrow"),
    ],
)
def test_the_check_reads_a_schema_as_the_grammar_does(schema, good, bad):
    assert [is_a_call(schema, value) for value in (good, bad)] == [True, False]


def test_a_schema_that_cannot_be_checked_is_refused_before_any_work(house, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    for schema, cause in [
        ({"not": {"$ref": (tmp_path / "other.json").as_uri()}}, r"'\$ref' leads to no part"),
        ({"$dynamicRef": "#x"}, "dynamicRef"),
        ({"minimum": "low"}, "'low'.*minimum"),
        ({"pattern": "("}, "not a valid regular"),
        ({"pattern": "(a{9999}){9999}"}, "too large"),
    ]:
        with pytest.raises(InputError, match=f"cannot be checked.*{cause}.*'tag'"):
            house.chat(user("Hello"), tools=[tag(schema)], stream=True)


def test_a_check_that_would_not_end_fails_its_reply_alone(house, monkeypatch):
    monkeypatch.setattr("axllm.grammar.validation.MAX_SECONDS", 0.05)
    twice = {str(n): {"anyOf": [{"$ref": f"#/properties/a/$defs/{n + 1}"}] * 2} for n in range(40)}
    for schema in ({"pattern": "^(a|aa)+$"}, {"$ref": "#/properties/a/$defs/0", "$defs": twice | {"40": False}}):
        with pytest.raises(InputError, match=r"cannot be checked.*'tag'"):
            is_a_call(schema, "a" * 80 + "!")
    with pytest.raises(InputError, match=r"cannot be checked.*never end"):
        house.chat(user("Once"), tools=[tag({"not": {"$ref": "#/properties/a"}})], max_tokens=150)
    assert house.chat(user("Hello")).text == "red"
