"""A grammar allows what its schema allows, as a JSON reply and in every call format. jsonschema is the reference."""

import datetime
import ipaddress
import itertools
import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from axllm import InputError
from axllm.base.messages import parse_tools
from axllm.grammar.validation import fits
from tests.support import user
from tests.support.call_templates import TEMPLATES
from tests.support.calls import FORMATS, accepts, constraint, read, written
from tests.support.hard_schemas import optional, record, ref, text

everywhere = pytest.mark.parametrize("family", ["reply", *FORMATS])
WORD, NUMBER = {"type": "string"}, {"type": "integer"}


def spelled(family, value):
    """In the value's own order of keys, which some templates would sort. MiniCPM5's does not write JSON."""
    if family == "reply":
        return json.dumps(value, ensure_ascii=False)
    if family == "minicpm":
        value = {key: json.dumps(x) if isinstance(x, dict | list) else x for key, x in value.items()}
    return written(TEMPLATES[family].replace("dictsort", "items"), [("lamp", value)])


def grammar(family, schema):
    if family == "reply":
        return constraint("qwen_json", None, tool_choice="auto", json_schema=schema)
    return constraint(family, [{"name": "time"}, {"name": "lamp", "parameters": schema}])


def received(family, schema, start, value):
    """The arguments that the caller gets if the model writes these, or None if it cannot."""
    said, tools = spelled(family, value), parse_tools([{"name": "lamp", "parameters": schema}])
    if not accepts(*start, said):
        return None
    ((_, arguments),) = read(FORMATS[family], said, tools=tools, enforced=True, required=True)[2]
    return arguments


def check(family, schema, *values):
    start, validator = grammar(family, schema), jsonschema.validators.validator_for(schema)(schema)
    assert {validator.is_valid(value) for value in values} == {True, False}
    for value in values:
        assert accepts(*start, spelled(family, value)) == validator.is_valid(value), value


class Lamp(pydantic.BaseModel):
    name: str | None = None
    brightness: int = pydantic.Field(100, le=100)


class Scene(pydantic.BaseModel):
    title: str
    lamps: list[Lamp] = []
    by_room: dict[str, Lamp] = {}
    then: "Scene | None" = None


class Switch(pydantic.BaseModel):
    kind: Literal["switch"] = "switch"
    on: bool = True


class Dim(pydantic.BaseModel):
    kind: Literal["dim", "fade"] = "dim"
    level: int = 0


class Sequence(pydantic.BaseModel):
    kind: Literal["sequence"] = "sequence"
    steps: list["Action"] = []


Action = Annotated[Switch | Dim | Sequence, pydantic.Field(discriminator="kind")]


class Command(pydantic.BaseModel):
    action: Action
    undo: Action | None = None


@everywhere
def test_optional_keys_come_in_any_order_at_any_depth(family):
    desk = {"brightness": 40, "name": "desk"}
    check(family, Lamp.model_json_schema(), desk, {}, {"name": "desk"}, {"brightness": 101, "name": "desk"})
    check(
        family,
        Scene.model_json_schema(),
        {"lamps": [desk, {}], "title": "a"},
        {"by_room": {"hall": desk}, "then": {"lamps": [desk], "title": "b"}, "title": "a"},
        {"title": "a", "lamps": [{"names": 1, "brightness": 2}]},
        {"title": "a", "lamps": [{"brightness": "x"}]},
        {"then": {"lamps": []}, "title": "a"},
        {"lamps": []},
    )


@everywhere
def test_64_keys_come_in_any_order_and_more_in_their_own(family):
    keys = [f"p{n}" for n in (63, 7, 0, 31)]
    schema = optional(64, NUMBER, required=["p7"], additionalProperties=False)
    check(family, schema, dict.fromkeys(keys, 1), {"p63": 1})
    check(family, optional(65, NUMBER), {"p0": 1, "p64": 2}, {"p0": "x"})
    assert not accepts(*grammar(family, schema), spelled(family, dict.fromkeys(keys, 1)).replace("p31", "p63"))


def test_a_model_that_copies_keys_in_another_order_loses_none(scripted):
    said = '{"brightness": 40, "name": "desk"}'
    assert scripted(said).chat(user("Hello"), json_schema=Lamp.model_json_schema()).text == said


def test_a_schema_too_deep_for_any_order_keeps_its_own():
    definitions = {f"d{n}": {"properties": {"a": NUMBER, "b": ref(f"d{n + 1}")}} for n in range(120)}
    check("reply", ref("d0") | {"$defs": definitions | {"d120": {}}}, {"a": 1, "b": {"a": 2}}, {"a": "x"})


@everywhere
def test_what_we_add_to_a_tools_schema_takes_no_key_that_it_names(family):
    base = {"type": "object", "properties": {"room": WORD}}
    level = {"properties": {"level": NUMBER}, "required": ["level"]}
    right, wrong = {"level": 1, "room": "a"}, {"room": "a"}
    check(family, base | {"allOf": [level]}, right, wrong, {"level": "x"})
    check(family, base | {"anyOf": [level, level | {"required": ["on"]}]}, right, wrong, {"on": True})
    check(family, base | ref("level") | {"$defs": {"level": level}}, right, wrong)
    check(family, base | {"required": ["level"]}, right, wrong)
    closed = {"properties": {"level": NUMBER}, "additionalProperties": False}
    check(family, base | {"allOf": [closed]}, {"level": 1}, right)
    tree = {"type": "object", "properties": {"size": NUMBER, "child": {"$ref": "#"}}}
    check(family, tree, {"child": {"more": 1, "size": 1}}, {"child": {"size": "x"}})
    # As zod writes a schema that it has seen before
    twice = record({"a": optional(2, NUMBER), "b": {"$ref": "#/properties/a"}})
    check(family, twice, {"a": {}, "b": {"p1": 1, "p0": 0}}, {"a": {}, "b": {"p1": "x"}})
    check(family, record({"id": NUMBER}, default={"id": 2**63}), {"id": 1}, {})


@everywhere
def test_a_union_whose_tags_have_defaults_is_enforced(family):
    steps = [{"level": 3, "kind": "fade"}, {"kind": "switch"}]
    values = [{"action": {"kind": "sequence", "steps": steps}}, {"undo": steps[1], "action": steps[0]}]
    wrong = [{}, {"kind": "blink"}, {"kind": "dim", "level": "x"}, {"kind": "sequence", "steps": [{"on": True}]}]
    check(family, Command.model_json_schema(), *values, *({"action": action} for action in wrong))


@everywhere
def test_other_choices_that_exclude_each_other(family):
    titled = {"oneOf": [{"const": 1, "title": "Low"}, {"const": 2, "title": "High"}]}
    schema = record({"a": titled, "b": {"oneOf": [NUMBER, {"type": "array", "items": NUMBER}]}})
    check(family, schema, {"a": 1, "b": [2]}, {"a": 2, "b": 2}, {"a": 3, "b": 2}, {"a": 1, "b": True})


@everywhere
@pytest.mark.parametrize(
    ("part", "right", "wrong"),
    [
        ({"oneOf": [NUMBER, {"type": "number"}]}, 1.5, 1),
        (text("^(?!hall)[a-z]+$"), "porch", "hall"),
        (text(r"^(a)\1$"), "aa", "ab"),
        ({"type": "object", "unevaluatedProperties": False}, {}, {"a": 1}),
        ({"enum": [1, 2], "not": {"const": 1}}, 2, 1),
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"type": "string", "format": "entity_id", "not": {"const": "a"}}, "light.hall", "a"),
        ({"type": "object", "patternProperties": {"a": NUMBER, "b": {"maximum": 3}}}, {"ab": 1}, {"ab": 4}),
        (optional(3, NUMBER, minProperties=2), {"p0": 1, "p2": 1}, {"p0": 1}),
        ({"allOf": [text("^a"), text("b$")]}, "ab", "ac"),
        ({"type": "array", "maxItems": 2.0, "contains": {"const": 1}}, [2, 1], [2]),
        ({"$dynamicRef": "#n", "$defs": {"n": {"$dynamicAnchor": "n", "maximum": 3}}}, 3, 4),
        ({"not": {"oneOf": [{"properties": {"k": {"const": n}}, "maxProperties": n} for n in (0, 1)]}}, {}, {"x": 1}),
        ({"enum": [1234567890123456789]}, 1234567890123456789, 1234567890123456788),
    ],
)
def test_what_cannot_be_enforced_is_checked_and_the_rest_is_still_enforced(family, part, right, wrong):
    schema = record({"on": NUMBER, "room": part})
    start, tools = grammar(family, schema), parse_tools([{"name": "lamp", "parameters": schema}])
    assert accepts(*start, spelled(family, {"on": 1, "room": right}))
    assert not accepts(*start, spelled(family, {"on": True, "room": right}))
    for room in (right, wrong):
        value = {"on": 1, "room": room}
        if family == "reply":
            assert fits(schema, value) == (room is right)
        else:
            calls = read(FORMATS[family], spelled(family, value), tools=tools, enforced=True, checked=True)[2]
            assert calls == [("lamp", value)] * (room is right)


@everywhere
def test_a_multiple_choice_takes_each_option_once(family):
    rooms = {"type": "array", "items": {"type": "string", "enum": ["hall", "hallway", "den"]}, "uniqueItems": True}
    values = [[], ["den", "hallway", "hall"], ["hall", "den", "hall"], ["attic"]]
    for part in (rooms, rooms | {"minItems": 1}):
        check(family, record({"rooms": part}), *({"rooms": value} for value in values))


@pytest.mark.parametrize("family", sorted(FORMATS.keys() - {"llama"}))
def test_a_required_call_may_be_followed_by_others(family):
    start = grammar(family, Lamp.model_json_schema())
    calls = [("lamp", {"name": "a"}), ("time", {}), ("lamp", {"name": "a"})]
    for some in (calls, *map(list, itertools.permutations(calls, 2))):
        said = written(TEMPLATES[family], some)
        assert accepts(*start, said)
        assert read(FORMATS[family], said, enforced=True, required=True)[2] == some


@pytest.mark.parametrize("family", ["qwen_xml", "minicpm"])
@pytest.mark.parametrize(
    ("part", "right", "wrong"),
    [
        ({"type": ["integer", "string"], "maximum": 9, "multipleOf": 3}, [9, "3rd"], [12, 4, 1.5]),
        ({"anyOf": [WORD, {"type": "array", "items": NUMBER, "minItems": 1}]}, [[1], "a [1]"], [[], ["a"], " []"]),
        ({"required": ["a"]}, [{"a": 1}, [], "a"], [{}, "{'b': 1}"]),
        ({"allOf": [{"minimum": 2}, {"minimum": 1, "maximum": 5}]}, [2, None], [1, 6]),
        ({"type": "string", "enum": ["a", "long", 1], "maxLength": 2}, ["a"], ["long", 1]),
        ({"enum": ["a", "b"], "pattern": "^a"}, ["a"], ["b"]),
    ],
)
def test_text_without_quotes_never_reaches_the_caller_as_an_invalid_value(family, part, right, wrong):
    schema = record({"x": part})
    start = grammar(family, schema)
    for value in right:
        assert received(family, schema, start, {"x": value}) == {"x": value}
    for value in wrong:
        if arguments := received(family, schema, start, {"x": value}):
            jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("family", ["qwen_xml", "minicpm"])
def test_xml_refuses_a_key_that_it_could_not_read_back(family):
    with pytest.raises(InputError, match=r"'properties'.*'lamp'"):
        grammar(family, record({'a">b': WORD}))


@pytest.mark.parametrize("family", ["qwen_xml", "minicpm"])
def test_json_inside_xml_may_hold_the_tags_between_arguments(family):
    value = {"x": ["</parameter><parameter=y>", "</param><param name=y>"]}
    said = spelled(family, {"x": "JSON"}).replace("JSON", json.dumps(value["x"]))
    assert read(FORMATS[family], said)[2] == [("lamp", value)]


def test_gemma_quotes_a_key_that_needs_it():
    schema, said = record({"og:title": NUMBER}), '<|tool_call>call:lamp{<|"|>og:title<|"|>:1}<tool_call|>'
    assert accepts(*grammar("gemma", schema), said)
    assert read(FORMATS["gemma"], said)[2] == [("lamp", {"og:title": 1})]


@everywhere
def test_references_by_id_and_anchor(family):
    inner = {"$id": "parts/level.json", "$defs": {"n": NUMBER | {"$anchor": "n"}}, "items": ref("n"), "type": "array"}
    schema = record({"a": inner, "b": {"$ref": "parts/level.json#n"}, "c": ref("n")})
    schema |= {"$id": "https://example.com/lamp.json", "$defs": {"n": {"type": "null"}}}
    right = {"a": [1], "b": 1, "c": None}
    check(family, schema, right, right | {"a": [None]}, right | {"b": None}, right | {"c": 1})


def test_up_to_draft_7_an_id_beside_a_reference_does_not_count():
    definitions = {"a": NUMBER | {"$id": "n.json"}, "b": WORD | {"$id": "parts/n.json"}}
    schema = {"allOf": [{"$id": "parts/", "$ref": "n.json"}], "definitions": definitions}
    check(
        "reply", schema | {"$schema": "http://json-schema.org/draft-07/schema#", "$id": "http://example.com/"}, 1, "a"
    )


@everywhere
def test_what_zod_and_older_drafts_write(family):
    properties = {
        "pair": {"type": "array", "items": [NUMBER, optional(2, NUMBER)], "additionalItems": False, "minItems": 1},
        "scores": {"type": "object", "propertyNames": WORD, "additionalProperties": NUMBER, "nullable": False},
        "note": {"anyOf": [{"not": {}}, NUMBER]},
        "gain": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
    }
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "type": "object", "properties": properties}
    right = [{"gain": 1, "note": 2, "scores": {"a": 1}}, {"pair": [1]}, {"pair": [1, {"p1": 1, "p0": 0}]}]
    wrong = [{"gain": 0}, {"note": True}, {"scores": {"a": True}}, {"pair": []}, {"pair": [1, {}, 2]}]
    check(family, schema | {"propertyOrdering": list(properties)}, *right, *wrong)


class Job(pydantic.BaseModel):
    wait: datetime.timedelta | None = None
    day: datetime.date | None = None
    hosts: tuple[ipaddress.IPv4Address, ipaddress.IPv6Address] | None = None
    host: ipaddress.IPv6Address | None = None
    secret: pydantic.SecretStr | None = None


@everywhere
def test_pydantics_formats(family):
    start = grammar(family, Job.model_json_schema())
    right = {"wait": "PT1H30M", "day": "2026-01-31", "hosts": ["10.0.0.255", "::1"], "host": "fe80::1:2", "secret": "x"}
    assert accepts(*start, spelled(family, right))
    for wrong in ({"wait": "soon"}, {"day": "2026-04-31"}, {"hosts": ["10.0.0.256", "::"]}, {"host": "1::2::3"}):
        with pytest.raises(pydantic.ValidationError):
            Job.model_validate(wrong)
        assert not accepts(*start, spelled(family, wrong))


def test_random_schemas_allow_just_the_valid_values():
    choose = random.Random(0)

    def schema(depth):
        if not depth:
            return choose.choice([NUMBER, WORD, {"enum": [1, 12, "a"]}, {"type": ["null", "number"]}, {}])
        properties = {key: schema(choose.randrange(depth)) for key in ("a", "ab", "c")}
        closed = {"additionalProperties": choose.choice([True, False, NUMBER])}
        an_object = {"type": "object", "properties": properties, "required": choose.choice([[], ["ab"]])} | closed
        return choose.choice([an_object, {"anyOf": [an_object, schema(depth - 1)]}, {"items": an_object}])

    def value(depth):
        if not depth:
            return choose.choice([1, 12, 1.5, "a", None])
        an_object = {key: value(choose.randrange(depth)) for key in choose.sample(["a", "ab", "c", "abc"], 2)}
        return choose.choice([an_object, an_object, [an_object]])

    for _ in range(20):
        start = grammar("reply", made := schema(2))
        for given in (value(2) for _ in range(20)):
            valid = jsonschema.Draft202012Validator(made).is_valid(given)
            assert accepts(*start, json.dumps(given)) == valid, (made, given)


def test_merging_that_grows_at_each_level_is_given_up():
    node = {"properties": {"a": {"allOf": [ref("node"), ref("node")]}, "b": NUMBER}, "type": "object"}
    with pytest.raises(InputError, match="too many combinations"):
        grammar("gemma", record({"x": ref("node")}) | {"$defs": {"node": node}})
