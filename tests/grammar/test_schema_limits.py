"""No schema, list of tools or text can crash the process, or keep it busy for long."""

import enum
import itertools
import json
from datetime import datetime
from typing import Literal
from uuid import UUID

import jsonschema
import numpy as np
import pydantic
import pytest

from axllm import ContextOverflowError, InputError
from axllm.chat import constraint as grammar
from axllm.tokenizer.tokenizer import Tokenizer
from tests.support import user
from tests.support.calls import constraint, each_format
from tests.support.hard_schemas import REFUSED, chain, nest, optional, record, ref, text


def tool(schema, name="lamp"):
    return [{"name": name, "parameters": schema}]


@pytest.mark.parametrize("kind", REFUSED)
def test_a_costly_schema_is_refused_before_llguidance_sees_it(sim, monkeypatch, kind):
    schema, words = REFUSED[kind]
    monkeypatch.delattr("llguidance.LLMatcher")
    with pytest.raises(InputError, match=words):
        sim.chat(user("Hello"), json_schema=schema)
    for family in ("qwen_json", "qwen_xml", "gemma"):
        with pytest.raises(InputError, match=words):
            constraint(family, tool(schema))


def test_tools_that_are_only_offered_have_the_limits_that_reading_a_call_needs(sim):
    with pytest.raises(InputError, match=r"levels deep.*'lamp'"):
        sim.chat(user("Hello"), tools=tool(chain(3000)))
    with pytest.raises(InputError, match="5,000 tools"):
        sim.chat(user("Hello"), tools=[{"name": f"t{n}"} for n in range(5000)])
    with pytest.raises(InputError, match="20,000 parts"):
        sim.chat(user("Hello"), tools=tool({"enum": [0] * 900}) * 30)
    sim.engine.options({"tools": tool(record({"a": text("a{9999}"), "b": ref("nowhere")}))})


@pytest.mark.parametrize("family", ["qwen_xml", "minicpm", "gemma"])
def test_a_call_formats_own_grammar_is_bounded(family, monkeypatch):
    with pytest.raises(InputError, match="too many properties"):
        constraint(family, tool(optional(1000)))
    monkeypatch.setattr("axllm.grammar.rules._MOST_CHARACTERS", 10_000)
    with pytest.raises(InputError, match="grammar has more than"):
        constraint(family, tool(optional(6)) * 50)
    with pytest.raises(InputError, match="'minLength' must be a whole number"):
        constraint(family, tool(record({"a": {"type": "string", "minLength": "9}){9999"}})))


@pytest.mark.parametrize(
    "schema",
    [
        record({"k" * 1999: {"$ref": "#"}}),
        record({"k": {"$ref": "#"}}),
        nest(3, lambda x: {"type": "array", "minItems": 1000, "items": x}, {"const": "a" * 1000}),
    ],
)
def test_endless_forced_text_is_refused_before_the_reply_begins(sim, schema):
    with pytest.raises(InputError, match=r"endless|fixed text in a row"):
        sim.chat(user("Hello"), json_schema=schema, stream=True)


@each_format
def test_what_llguidance_refuses_names_the_tool(family):
    with pytest.raises(InputError, match=r"Unsatisfiable.*'lamp'"):
        constraint(family, tool({}, "time") + tool(record({"a": {"type": "integer", "minimum": 5, "maximum": 1}})))


def test_a_grammar_that_is_dear_at_each_token_fails_alone(sim, monkeypatch):
    def reply(seconds_per_call):
        monkeypatch.setattr(grammar, "thread_time", itertools.count(step=seconds_per_call).__next__)
        return sim.chat(user("Hello"), json_schema=text("^[a-z]{150}$"), seed=0, temperature=1)

    assert reply(0.02).finish_reason == "stop"
    other = sim.chat(user("Hello"), max_tokens=50, ignore_eos=True, stream=True)
    with pytest.raises(InputError, match="for each token"):
        reply(0.05)
    assert other.result().usage.completion_tokens == 50


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    colour: Colour = pydantic.Field(Colour.RED, description="Of its fur")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    chip: UUID
    puppies: list["Dog"] = pydantic.Field([], max_length=3)


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(pattern=r"^[\w .'-]{1,200}$")
    notes: str = pydantic.Field(max_length=65535)
    since: datetime | None
    pet: Cat | Dog
    favourite: Cat | Dog = pydantic.Field(discriminator="kind")
    ages: dict[str, pydantic.PositiveInt]
    place: tuple[float, float]


def test_pydantics_schemas_pass(sim):
    models = [Owner]
    for number in range(30):
        fields = {f"field{n}": (models[-1] | None, None) for n in range(10)}
        models.append(pydantic.create_model(f"Model{number}", **fields))
    for model in (Owner, models[-1]):
        assert sim.chat(user("Hello"), json_schema=model.model_json_schema(), max_tokens=20).text.startswith("{")


@each_format
def test_a_homes_worth_of_tools_passes(family):
    kinds = {"type": "array", "items": {"type": "string", "enum": [f"kind_{n}" for n in range(25)]}}
    places = {key: {"type": "string", "description": "Which " * 20} for key in ("name", "area", "floor")}
    level = {"type": "integer", "minimum": 0, "maximum": 100}
    schema = {"type": "object", "properties": places | {"domain": kinds, "device_class": kinds, "level": level}}
    tokenizer, start = constraint(family, [{"name": f"HassIntent{n}", "parameters": schema} for n in range(80)])
    scores = np.zeros(tokenizer.size, np.float32)
    start.mask(scores)
    assert scores.max() == 0


@pytest.mark.parametrize("reference", ["#/$defs/a%20b", "#on", "urn:lamp#/$defs/a%20b", "#/$defs/list/anyOf/0"])
def test_other_ways_to_write_a_reference(sim, reference):
    definitions = {"a b": {"$anchor": "on", "const": 1}, "list": {"anyOf": [{"const": 1}]}}
    schema = record({"x": {"$ref": reference}}, additionalProperties=False) | {"$id": "urn:lamp", "$defs": definitions}
    jsonschema.validate(json.loads(sim.chat(user("Hello"), json_schema=schema).text), schema)


def test_an_oversized_text_is_tokenised_only_until_that_is_certain(sim, monkeypatch):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, x, **how: lengths.append(len(x)) or encode(self, x, **how))
    chinese, chat = "渡" * 300_000, [*user("渡" * 100), {"role": "assistant", "content": "好"}] * 3000
    for ask in (lambda: sim.chat(user(chinese)), lambda: sim.generate(chinese), lambda: sim.chat(chat)):
        with pytest.raises(ContextOverflowError, match=r"characters do not fit|at least 6000 tokens"):
            ask()
    assert sim.chat([*chat, *user("Hi")], trim=True, max_tokens=1).dropped_messages > 5000
    assert sum(lengths) < 20_000


def test_padding_that_makes_few_tokens_is_refused_by_its_length(load, smol):
    with pytest.raises(InputError, match="2,000,000 characters"):
        load(smol, max_context=2047).generate(" " * 2_000_000)
