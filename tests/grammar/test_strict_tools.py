"""With a strict tool the model writes what it likes, but a call that it begins follows the tool's schema."""

import random
import sys
from functools import cache

import jsonschema
import pytest

from axllm import InputError
from axllm.base.messages import parse_tools
from axllm.base.options import check_options
from tests.support import tiny, user
from tests.support.call_templates import TEMPLATES
from tests.support.calls import FORMATS, accepts, constraint, each_format, read, written

STATE = {"type": "object", "properties": {"state": {"enum": ["on", "off"]}}, "required": ["state"]}
LIGHT = {"name": "light", "parameters": STATE, "strict": True}
TOOLS = [LIGHT, {"name": "fan", "parameters": STATE}]
CALL = '<tool_call>\n{"name": "light", "arguments": {"state": "%s"}}\n</tool_call>'
TAG = '<tool_call>\n{"name": "tag", "arguments": {"a": %s}}\n</tool_call>'


def tag(schema):
    return {"name": "tag", "parameters": {"type": "object", "properties": {"a": schema}}, "strict": True}


UNIQUE = tag({"type": "array", "uniqueItems": True})


@cache
def strict(family):
    return constraint(family, TOOLS, tool_choice="auto")


def allows(family, text, spelled=False):
    """Whether the model may write this text and end its turn. `spelled` writes the tags without their own tokens."""
    tokenizer, start = strict(family)
    return accepts(tokenizer, start, tokenizer.escape(text) if spelled else text)


def call(family, name, **arguments):
    return written(TEMPLATES[family], [(name, arguments)])


@each_format
def test_text_is_free_and_only_a_strict_tools_calls_are_not(family):
    for text in ("", "red", " a < b <tool 客厅\n", '{"name": "Ada"}', "<<>"):
        assert allows(family, text)
    assert allows(family, call(family, "light", state="on"))
    assert allows(family, call(family, "fan", state="dim", speed=3))
    for arguments in ({"state": "dim"}, {}, {"state": "on", "speed": 3}):
        for spelled in (False, True):
            assert not allows(family, call(family, "light", **arguments), spelled)


@each_format
def test_no_allowed_reply_is_read_as_an_invalid_call(family):
    found, choose = FORMATS[family], random.Random(family)
    good, bad = call(family, "light", state="on"), call(family, "light", state="dim")
    pieces = [good, good, bad, "Wait.", "\n", "<", found.think, found.end_think]
    tools, calls = check_options({"tools": TOOLS}, {}).tools, []
    for _ in range(60):
        text = "".join(choose.choices(pieces, k=choose.randint(1, 4)))
        if allows(family, text) or allows(family, text, spelled=True):
            calls += read(found, text, tools=tools)[2]
    assert len(calls) > 2
    assert all(made == ("light", {"state": "on"}) for made in calls)


@pytest.fixture
def house(scripted, tmp_path):
    source = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "source"), TEMPLATES["qwen_json"])
    talk = "<think>\nDark.\n</think>\n\nWait.\n" + CALL % "on" + "\n" + CALL % "off" + "\nDone."
    replies = {"Dim": CALL % "dim", "Blink": talk, "Hello": "red", "Twice": TAG % "[1, 1]", "Once": TAG % "[1, 2]"}
    return scripted(replies, source, "128:1023:0,512")


def test_a_reply_changes_only_where_a_call_would_be_invalid(house):
    def ask(text, strict, **options):
        reply = house.chat(user(text), tools=[LIGHT | {"strict": strict}], max_tokens=150, **options)
        return reply.reasoning, reply.text, [made.arguments["state"] for made in reply.tool_calls]

    assert ask("Dim", False)[2] == ["dim"]
    assert ask("Dim", True)[2][0] in ("on", "off")
    assert ask("Blink", True) == ask("Blink", False) == ("Dark.", "Wait.Done.", ["on", "off"])
    assert ask("Blink", True, parallel_tool_calls=False) == ("Dark.", "Wait.", ["on"])
    assert ask("Hello", True) == ("", "red", [])
    assert len(house.chat(user("Hello"), tools=[LIGHT], min_tokens=5, max_tokens=9).token_ids) > 5


def arguments_of(reply):
    return [made.arguments for made in reply.tool_calls]


def test_a_tool_that_cannot_be_enforced_is_checked_and_the_others_are_still_enforced(house):
    def ask(text):
        return house.chat(user(text), tools=[UNIQUE, LIGHT], max_tokens=150)

    assert arguments_of(ask("Dim"))[0] in ({"state": "on"}, {"state": "off"})
    assert arguments_of(ask("Once")) == [{"a": [1, 2]}]
    reply = ask("Twice")
    assert (reply.tool_calls, reply.text, reply.finish_reason) == ([], TAG % "[1, 1]", "stop")


def test_without_the_schema_extra_a_call_is_checked(house, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    replies = [house.chat(user(text), tools=[UNIQUE, LIGHT], max_tokens=150) for text in ("Dim", "Twice", "Once")]
    assert list(map(arguments_of, replies)) == [[], [], [{"a": [1, 2]}]]


def test_a_call_without_its_outer_tag_is_checked_too():
    for state, expected in (("on", [("light", {"state": "on"})]), ("dim", [])):
        text = call("qwen_xml", "light", state=state).removeprefix("<tool_call>\n")
        assert read(FORMATS["qwen_xml"], text, tools=parse_tools(TOOLS))[2] == expected


def is_a_call(schema, value, family="qwen_json"):
    return bool(read(FORMATS[family], call(family, "tag", a=value), tools=parse_tools([tag(schema)]))[2])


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
