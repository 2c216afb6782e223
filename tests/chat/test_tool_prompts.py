"""What a prompt tells the model about its tools and their results."""

import itertools
import re
from enum import Enum
from typing import Literal

import ollama
import pytest
import tokenizers
from pydantic import BaseModel, Field

from axllm.base.messages import parse_messages, parse_tools
from axllm.chat.builtin_templates import CHAT_FORMATS
from axllm.chat.template import ChatTemplate
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.tokenizer.vocabulary import Vocabulary
from tests.support import samples, tiny, user
from tests.support.call_templates import TEMPLATES
from tests.support.calls import FORMATS, chat_template, each_format, read, written


def built_in(name):
    return ChatTemplate(Tokenizer(Vocabulary(tiny.tokenizer())), CHAT_FORMATS[name], {"bos_token": ""}, None)


def calling(*rooms):
    return {"role": "assistant", "tool_calls": [{"id": x, "name": f"look_{x}", "arguments": {}} for x in rooms]}


@pytest.mark.parametrize("name", ["chatml", "qwen3_5", "minicpm5", "gemma4"])
@pytest.mark.parametrize(("key", "label"), [("tool_call_id", "{}"), ("tool_name", "look_{}")])
def test_results_follow_their_calls_order(name, key, label):
    for order in itertools.permutations("abc"):
        results = [{"role": "tool", key: label.format(x), "content": f"seen_{x}"} for x in order]
        prompt = built_in(name).render(parse_messages([*user("Look"), calling(*"abc"), *results]))
        assert re.findall("seen_(.)", prompt) == [*"abc"]


def test_a_call_without_a_result_does_not_get_the_next_ones():
    messages = [*user("Look"), calling(*"ab"), {"role": "tool", "tool_call_id": "b", "content": "seen_b"}]
    prompt = built_in("chatml").render(parse_messages(messages))
    assert re.findall("(?:look|seen)_.", prompt) == ["look_b", "look_a", "seen_b"]
    assert messages[1] == calling(*"ab")


def test_a_model_without_qwens_tags_gets_results_in_plain_words():
    tokenizer = Tokenizer(Vocabulary(tokenizers.Tokenizer(tokenizers.models.BPE())))
    template = ChatTemplate(tokenizer, CHAT_FORMATS["chatml"], {}, None)
    results = [{"role": "tool", "tool_call_id": x, "content": f"seen_{x}"} for x in "ab"]
    chat = parse_messages([*user("Look"), calling(*"ab"), *results])
    turn = "user\nResult of look_a: seen_a\nResult of look_b: seen_b\n\nNow answer me in a plain sentence.<|im_end|>"
    assert turn in template.render(chat)
    assert "<tool_response>\nseen_a\n</tool_response>" in built_in("chatml").render(chat)


class Colour(Enum):
    WARM = "amber"
    COLD = "azure"


class Scene(BaseModel):
    caption: str = Field(max_length=17)
    following: "Scene | None" = None


class Lamp(BaseModel):
    colour: Colour = Field(description="Its tint.")
    level: int | None = Field(None, le=93)
    speed: Literal[11, 22]
    scenes: list[Scene]
    size: int | Colour
    description: bool = Field(description="Announce it.")


@pytest.mark.parametrize("source", ["built-in", "gemma4/gemma4_v5.jinja", "gemma4/chat_template.jinja"])
def test_gemma_is_told_the_whole_schema(source):
    template = built_in("gemma4") if source == "built-in" else chat_template((samples() / source).read_text())
    tools = parse_tools([{"name": "lamp", "description": "Sets it.", "parameters": Lamp.model_json_schema()}])
    prompt = template.render(parse_messages(user("Hello")), tools).replace('<|"|>', "'")
    assert "type:''" not in prompt
    for expected in (
        "colour:{description:'Its tint.',enum:['amber','azure'],type:'STRING'}",
        """level:{description:'{"maximum": 93, "default": null}',nullable:true,type:'INTEGER'}""",
        """speed:{description:'{"enum": [11, 22]}',type:'INTEGER'}""",
        """caption:{description:'{"maxLength": 17}',type:'STRING'}""",
        "type:'INTEGER OR STRING'",
        '"$ref": "#/$defs/Scene"',
        '"Scene": {"properties"',
        "Announce it.",
    ):
        assert expected in prompt


def test_definitions_that_double_at_each_step_do_not_swell_the_prompt():
    steps = {str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "abcdef"}} for n in range(20)}
    tools = parse_tools([{"name": "f", "parameters": {"$ref": "#/$defs/0", "$defs": steps | {"20": {}}}}])
    assert len(built_in("gemma4").render(parse_messages(user("Hello")), tools)) < 100 * len(str(tools))


def test_a_template_that_prints_whole_schemas_gets_them_as_they_are():
    tools = parse_tools([{"name": "lamp", "parameters": Lamp.model_json_schema()}])
    assert '"colour": {"$ref": "#/$defs/Colour"' in built_in("qwen3_5").render(parse_messages(user("Hello")), tools)


@each_format
def test_a_union_as_ollamas_client_writes_it_gives_numbers(family):
    def dim(level: int | float):
        """Dim it."""

    tools = parse_tools([ollama._utils.convert_function_to_tool(dim).model_dump(exclude_none=True)])
    assert tools[0].parameters["properties"]["level"]["type"] == ["integer", "number"]
    calls = [("dim", {"level": 2.5})]
    assert read(FORMATS[family], written(TEMPLATES[family], calls), tools=tools)[2] == calls
