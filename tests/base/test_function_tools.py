"""Typed functions as tools: what the model is told, and what the function gets."""

import datetime
import enum
import functools
import json
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Annotated, Literal, Optional, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, Field, field_validator
from typing_extensions import NotRequired

from axllm import InputError, ToolError
from axllm.base.messages import parse_tools
from axllm.base.tools import FunctionTool
from tests.support import user


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Step:
    at: float
    colours: list[Colour] = field(default_factory=list)
    done: bool = field(default=False, init=False)


class Scene(TypedDict):
    title: str
    loop: "NotRequired[bool]"


@dataclass
class Node:
    next: "Node | None"


def light(
    room: Literal["hall", "客厅"],
    level: Annotated[int, "In percent."] = 100,
    colour: Optional[Colour] = Colour.RED,  # noqa: UP045
    *,
    steps: "tuple[Step, ...]" = (),
    scene: Scene | None = None,
    labels: dict[str, int | str] | None = None,
) -> "Unknown":  # noqa: F821
    return locals()


def test_arguments_are_converted():
    given = {"room": "hall", "colour": "blue", "steps": [{"at": 1, "colours": ["red"]}], "scene": {"title": "x"}}
    got = FunctionTool(light).bind(given)()
    assert got == given | {"level": 100, "colour": Colour.BLUE, "steps": (Step(1.0, [Colour.RED]),), "labels": None}
    assert type(got["steps"][0].at) is float


def test_the_check_agrees_with_jsonschema():
    tool = FunctionTool(light)
    schema = tool.description["function"]["parameters"]
    assert schema["properties"]["level"] == {"type": "integer", "description": "In percent.", "default": 100}
    assert schema["properties"]["scene"]["type"] == "object"
    validator = jsonschema.Draft202012Validator(schema | {"additionalProperties": False})
    values = [None, True, 1, 1.5, "hall", "red", [], [1], {}, {"a": 1}, {"a": None}, {"title": "x", "loop": True}]
    values += [[{"at": 2}], [{"at": "2"}], [{"at": 2, "x": 1}], [{"at": 2, "colours": ["green"]}], {"title": 1}]
    for key in [*schema["properties"], "other"]:
        for value in values:
            arguments = {"room": "hall", key: value}
            if validator.is_valid(arguments) or (value is None and key in ("scene", "labels")):  # as if left out
                tool.bind(arguments)
            else:
                with pytest.raises(ToolError, match=key):
                    tool.bind(arguments)
    with pytest.raises(ToolError, match="room: Field required"):
        tool.bind({})


def test_the_schema_is_plain_enough_for_every_template():
    """Its text, with the order of its keys, is also what stored prompt caches hold."""
    colour = {"type": "string", "enum": ["red", "blue"]}
    closed = {"additionalProperties": False}
    step = {"at": {"type": "number"}, "colours": {"type": "array", "items": colour}}
    scene = {"title": {"type": "string"}, "loop": {"type": "boolean"}}
    label = {"anyOf": [{"type": "integer"}, {"type": "string"}]}
    properties = {
        "room": {"type": "string", "enum": ["hall", "客厅"]},
        "level": {"type": "integer", "description": "In percent.", "default": 100},
        "colour": {"type": ["string", "null"], "enum": ["red", "blue", None], "default": "red"},
        "steps": {
            "type": "array",
            "items": {"type": "object", "properties": step, "required": ["at"]} | closed,
            "default": [],
        },
        "scene": {"type": "object", "properties": scene, "required": ["title"]} | closed,
        "labels": {"type": "object", "properties": {}, "additionalProperties": label},
    }
    expected = {"type": "object", "properties": properties, "required": ["room"]}
    assert json.dumps(FunctionTool(light).description["function"]["parameters"]) == json.dumps(expected)


@dataclass
class Lamp:
    level: Annotated[int, Field(le=10), "How bright."]


class Lamps(TypedDict, total=False):
    lamp: Lamp


def annotated(level: Annotated[int, Field(le=10)]): ...
def optional(level: Annotated[int | None, Field(le=10)] = None): ...
def as_default(level: int = Field(5, le=10)): ...
def nested(level: list[Lamps]): ...


@pytest.mark.parametrize("function", [annotated, optional, as_default, nested])
def test_a_bound_is_in_the_schema_and_is_checked(function):
    tool = FunctionTool(function)
    validator = jsonschema.Draft202012Validator(tool.description["function"]["parameters"])
    fits, too_high = ({"level": [{}, {"lamp": {"level": x}}] if function is nested else x} for x in (10, 9999))
    assert validator.is_valid(fits) and not validator.is_valid(too_high)
    tool.bind(fits)
    with pytest.raises(ToolError, match="level: Input should be less than or equal to 10"):
        tool.bind(too_high)


def test_a_field_gives_its_default_and_a_nested_text_describes():
    assert FunctionTool(as_default).bind({}).keywords == {"level": 5}
    assert '"description": "How bright."' in json.dumps(FunctionTool(nested).description)


class Guest(BaseModel):
    title: str = Field(max_length=3)
    born: datetime.date | None = None

    @field_validator("title")
    @classmethod
    def known(cls, title):
        if title == "Sir":
            raise ValueError("postgres://user:secret@db")
        if title == "Cpt":
            raise ToolError("Captains ride free.")
        return title


def test_pydantic_models_and_dates():
    def book(guest: Guest, day: datetime.date):
        return guest, day

    tool = FunctionTool(book)
    properties = tool.description["function"]["parameters"]["properties"]
    assert properties["day"] == {"type": "string", "format": "date"}
    assert properties["guest"]["properties"]["title"] == {"type": "string", "maxLength": 3}
    got = tool.bind({"guest": {"title": "Dr", "born": "1990-05-01"}, "day": "2030-02-28"})()
    assert got == (Guest(title="Dr", born=datetime.date(1990, 5, 1)), datetime.date(2030, 2, 28))
    with pytest.raises(ToolError, match="day: Input should be a valid date"):
        tool.bind({"guest": {"title": "Dr"}, "day": "2030-02-30"})
    with pytest.raises(ToolError, match=r"^guest.title: Input is not valid\.$"):
        tool.bind({"guest": {"title": "Sir"}, "day": "2030-02-28"})
    with pytest.raises(ToolError, match="Captains ride free"):
        tool.bind({"guest": {"title": "Cpt"}, "day": "2030-02-28"})


def test_pydantic_is_not_imported_until_a_function_is_a_tool():
    code = "import sys, axllm.cli; from axllm import LLM, ToolError; assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "notes",
    [
        "Args:\n    room (str): Which\n        one: any.\n    level: How bright.\n\nReturns:\n    room: No.",
        "Parameters\n----------\nroom : str\n    Which\n    one: any.\nlevel\n    How bright.\n\nReturns\n-------\nstr",
        ":param str room: Which\n    one: any.\n:type room: str\n:param level: How bright.\n:returns: No.",
    ],
)
def test_docstrings(notes):
    def dim(room: str, level: int): ...

    dim.__doc__ = f"Dim it.\n\nNote: slowly.\n\n{notes}"
    function = parse_tools([dim])[0].listing["function"]
    assert (function["name"], function["description"]) == ("dim", "Dim it.\n\nNote: slowly.")
    assert [x["description"] for x in function["parameters"]["properties"].values()] == [
        "Which one: any.",
        "How bright.",
    ]


def test_methods_decorators_and_partials():
    class House:
        @functools.cache  # noqa: B019
        def open(self, door: "Colour", key: str):
            return door, key

    tool = FunctionTool(functools.partial(House().open, key="secret"))
    assert "secret" not in str(tool.description)
    assert tool.bind({"door": "red"})() == (Colour.RED, "secret")
    with pytest.raises(ToolError, match="key: Extra"):
        tool.bind({"door": "red", "key": "other"})


@pytest.mark.parametrize(
    "parameter", ["bad", "*bad: int", "**bad: int", "bad: int, /", "bad: type(...)", "bad: 'Gone'", "bad: list[Node]"]
)
def test_what_cannot_be_described_is_refused_by_name(parameter):
    exec(f"def tool({parameter}): ...", namespace := {"Node": Node})
    with pytest.raises(InputError, match="'bad' of the tool tool"):
        parse_tools([namespace["tool"]])


@pytest.mark.parametrize("tools", [[lambda: 1], [Step], [light, {"name": "light"}]])
def test_a_tool_needs_a_name_of_its_own(tools):
    with pytest.raises(InputError, match="name"):
        parse_tools(tools)


def test_functions_are_enforced_and_precomputed(load, checkpoint):
    llm = load(checkpoint)
    llm.precompute("the system", [light])
    llm.reset()
    messages = [{"role": "system", "content": "the system"}, *user("Hello")]
    close = dict.fromkeys(llm.engine.tokenizer.encode("}"), 50)
    reply = llm.chat(messages, tools=[light], tool_choice="light", max_tokens=200, logit_bias=close)
    assert reply.stats.cached_on_disk > reply.usage.prompt_tokens - 20
    assert FunctionTool(light).bind(reply.tool_calls[0].arguments)()["room"] in ("hall", "客厅")
