"""Enforced JSON and required tool calls. The jsonschema package is the reference."""

import json

import jsonschema
import pydantic
import pytest

from axllm import InputError, InvalidReplyError
from tests.support import slow, user


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    {"enum": ["on", "off"]},
    record(state={"enum": ["on", "off"]}, level={"type": "integer", "minimum": 0, "maximum": 9}),
    record(名字={"type": "string", "maxLength": 8}),
    {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
    {"$defs": {"code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}}} | record(a={"$ref": "#/$defs/code"}),
]


@slow
def test_fifty_sampled_replies_of_the_real_model_validate(load, smol):
    llm = load(smol)
    for schema in SCHEMAS:
        for choice in llm.chat(
            user("Say anything."), json_schema=schema, temperature=1, seed=0, n=10, max_tokens=80
        ).choices:
            assert choice.finish_reason == "stop"
            jsonschema.validate(json.loads(choice.text), schema)


@pytest.mark.parametrize("kind", [{"temperature": 1, "seed": 0}, {"beam_width": 2}, {"min_tokens": 200}])
def test_even_a_random_model_keeps_to_the_schema(sim, kind):
    for schema in SCHEMAS:
        jsonschema.validate(json.loads(sim.chat(user("Hello"), json_schema=schema, **kind).text), schema)


def test_forced_tokens_that_need_their_probabilities_are_drafted(sim):
    reply = sim.chat(user("Hello"), json_schema=record(a_very_long_name_for_a_key={"type": "boolean"}), logprobs=True)
    assert reply.stats.accepted_tokens > 20


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": "yes"},
        {"pattern": "("},
        {"type": "nonsense"},
        {"$ref": "#/nowhere"},
        {"type": "integer", "minimum": 5, "maximum": 1},
    ],
)
def test_a_schema_that_is_invalid_is_refused(sim, schema):
    with pytest.raises(InputError, match="The schema cannot be"):
        sim.chat(user("Hello"), json_schema=schema, stream=True)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "开灯"}}])
def test_a_required_tool_is_called_also_after_thinking(load, checkpoint, choice):
    llm, tools = load(checkpoint), [{"name": "开灯", "parameters": SCHEMAS[1]}, {"name": "time"}]
    nudge = {llm.engine.tokenizer.controls["</think>"]: 5}
    names = set()
    for seed in range(12):
        given = {"seed": seed, "temperature": 3, "enable_thinking": bool(seed % 2), "logit_bias": nudge}
        reply = llm.chat(user("Hello"), tools=tools, tool_choice=choice, parallel_tool_calls=False, **given)
        (call,) = reply.tool_calls
        jsonschema.validate(call.arguments, SCHEMAS[1] if call.name == "开灯" else record())
        assert (reply.finish_reason, reply.text) == ("tool_calls", "")
        assert seed % 2 or not reply.reasoning
        names.add(call.name)
    assert names == ({"开灯", "time"} if choice == "required" else {"开灯"})


@pytest.mark.parametrize("text", ["10 k\u2126", "\u095b", "use the <tool_call>{} tag"])
def test_a_schemas_text_comes_out_as_it_is(load, checkpoint, text):
    llm = load(checkpoint)
    given = {"tools": [{"name": "f"}], "logit_bias": {llm.engine.tokenizer.controls["<tool_call>"]: -100}}
    assert json.loads(llm.chat(user("Hello"), json_schema={"const": text}, **given).text) == text


def test_a_thought_cannot_spell_its_end_and_is_off_unless_asked_for(sim, scripted):
    tokenizer = sim.engine.tokenizer
    thought = tokenizer.encode("<think>") + tokenizer.encode_plain("a </think> b") + tokenizer.encode("</think>\n\n1")
    llm = scripted(thought)
    llm.engine.defaults["enable_thinking"] = True
    reply = llm.chat(user("Hello"), json_schema={"const": 1}, enable_thinking=True)
    assert (reply.reasoning[:9], reply.text) == ("a </think", "1")
    assert llm.chat(user("Hello"), json_schema={"const": 1}).reasoning == ""


def test_wide_bounds_and_other_spellings(sim):
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    jsonschema.validate(json.loads(sim.chat(user("Hello"), json_schema=int64, logit_bias={57: 100}).text), int64)
    assert sim.chat(user("Hello"), json_schema={"name": "x", "strict": True, "schema": {"const": 7}}).text == "7"
    with pytest.raises(InputError, match="'parameters'"):
        sim.chat(user("Hello"), tools=[{"name": "f", "input_schema": int64}])


UNIQUE = {"type": "array", "uniqueItems": True}


def test_a_reply_that_breaks_its_schema_is_an_error(scripted):
    llm = scripted({"Twice": "[1, 1]", "Once": "[1, 2]"})
    assert llm.chat(user("Once"), json_schema=UNIQUE).text == "[1, 2]"
    assert llm.chat(user("Twice"), json_schema=UNIQUE, max_tokens=2).finish_reason == "length"
    talk = llm.conversation()
    for ask in (
        lambda: llm.chat(user("Twice"), json_schema=UNIQUE),
        lambda: list(llm.chat(user("Twice"), json_schema=UNIQUE, stream=True)),
        lambda: talk.send("Twice", json_schema=UNIQUE),
    ):
        with pytest.raises(InvalidReplyError, match="non-unique") as caught:
            ask()
        assert caught.value.text == "[1, 1]"
    assert not talk.messages
    with pytest.raises(InvalidReplyError, match="stop"):
        llm.chat(user("Once"), json_schema=UNIQUE, stop=[","])


def test_a_beam_that_breaks_the_schema_leaves_the_others(sim):
    for wrong, right in ((1, 2), (2, 1)):
        schema = {"enum": [1, 2], "not": {"const": wrong}}
        assert sim.chat(user("Hello"), json_schema=schema, beam_width=2).text == str(right)


class Lamp(pydantic.BaseModel):
    on: bool = pydantic.Field(description="灯 <|im_end|>")


def test_the_model_is_told_a_pydantic_class_as_text_after_the_question(load, checkpoint):
    sim = load(checkpoint, groups="128:1023:0,512")
    chat, tokenizer = [{"role": "system", "content": "Be brief."}, *user("Hello")], sim.engine.tokenizer
    plain, told = sim.render(chat), sim.render(chat, json_schema=Lamp)
    assert tokenizer.decode(told).startswith(tokenizer.decode(plain).partition("Hello")[0] + "Hello\n\n")
    assert "灯 <|im_end|>" in tokenizer.decode(told)
    assert told.count(tokenizer.controls["<|im_end|>"]) == plain.count(tokenizer.controls["<|im_end|>"])
    Lamp.model_validate_json(sim.chat(chat, json_schema=Lamp).text)


def test_a_schema_is_not_told_twice_or_if_it_says_nothing_or_is_too_long(sim):
    schema = {"enum": ["é", None]}
    for said, given in [
        (json.dumps(schema, indent=1), schema),
        (f"Use {schema}", schema),
        ("Hello", {"type": "object"}),
        ("Hello", {"description": "long " * 2000}),
    ]:
        assert sim.render(user(said), json_schema=given) == sim.render(user(said))
    assert sim.render(user("Hello"), json_schema=schema) != sim.render(user("Hello"))
