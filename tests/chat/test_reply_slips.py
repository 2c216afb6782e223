"""A model's slip gives the call that it meant or none, and leaves no markup of a thought in the answer."""

import random
import re

import pytest

from axllm.base.messages import parse_tools
from axllm.chat.reply_formats import GEMMA, QWEN_JSON, QWEN_XML
from tests.support import user
from tests.support.call_templates import TEMPLATES
from tests.support.calls import FORMATS, PORCH, accepts, constraint, each_format, read, written

# Tags, and the punctuation that does their job. A comma between digits is left out, since 12 is as good as 1,2.
MARKUP = re.compile(r'<!\[CDATA\[|\]\]>|<[^<>\s][^<>\n]*>|[{}\[\]":]|,(?!\d)')
BARE_CALL = "<function=lamp.set>\n<parameter=room>\nporch\n</parameter>\n</function>"


def some_calls(choose):
    def text():
        return choose.choice(["porch", "a < b", "two\nlines", "40"])

    def arguments():
        given = {"room": text(), "level": 40, "on": True, "gain": 0.5, "note": text()}
        return dict(choose.sample(sorted(given.items()), choose.randint(1, 4)))

    return [("f", arguments()) for _ in range(choose.randint(1, 2))]


@each_format
def test_a_dropped_or_damaged_tag_never_gives_another_value(family):
    types = {"room": "string", "level": "integer", "on": "boolean", "gain": "number", "note": "string"}
    tools = parse_tools([{"name": "f", "parameters": {"properties": {k: {"type": x} for k, x in types.items()}}}])
    choose, refused = random.Random(family), 0
    for _ in range(25):
        calls = some_calls(choose)
        text = written(TEMPLATES[family], calls)
        for tag in MARKUP.finditer(text):
            for damaged in {"", tag[0][1:], tag[0][:-1], tag[0][:2] + tag[0][3:], tag[0] * 2}:
                if family == "minicpm" and damaged == tag[0] * 2 and "[" in tag[0].replace("]", "["):
                    continue  # a CDATA block may hold its own marks
                slipped = text[: tag.start()] + damaged + text[tag.end() :]
                found = read(FORMATS[family], slipped, choose, tools)[2]
                assert all(call in calls for call in found), slipped
                refused += len(found) < len(calls)
    assert refused > 100


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen_xml", "<tool_call><function=f><parameter=room>\nporch\n<parameter=level>\n40\n</parameter></function>"),
        ("qwen_json", '<tool_call>{"name": "f", "arguments": {"room": "porch"}, "level": 40}}</tool_call>'),
        ("gemma", '<|tool_call>call:f{room:"porch"}<tool_call|>'),
        ("gemma", "<|tool_call>call:f{level:40 room:porch}<tool_call|>"),
    ],
)
def test_a_call_that_would_lose_or_change_a_value_is_text(family, text):
    assert read(FORMATS[family], text) == ("", text, [])


@pytest.mark.parametrize(
    ("family", "room"), [("qwen_xml", "a<parameter=b"), ("minicpm", "a</param>b"), ("minicpm", "a]]>")]
)
def test_a_grammar_allows_no_value_that_reads_as_a_slip(family, room):
    assert not accepts(*constraint(family), written(TEMPLATES[family], [("lamp.set", {"room": room})]))


@pytest.mark.parametrize("after", ["", "\n", "\n</tool_call>"])
def test_qwens_function_tag_alone_makes_a_call(after):
    for choose in map(random.Random, range(6)):
        assert read(QWEN_XML, f"Sure.\n{BARE_CALL}{after}", choose) == ("", "Sure.", [PORCH])
        assert read(QWEN_XML, f"{BARE_CALL}{after}\n" * 2 + "Done.", choose) == ("", "Done.", [PORCH, PORCH])
        assert read(QWEN_XML, f"why\n{BARE_CALL}{after}", choose, thinking=True) == ("why", "", [PORCH])


def test_a_function_tag_that_names_no_tool_is_text():
    text = BARE_CALL.replace("lamp.set", "example")
    assert read(QWEN_XML, text) == ("", text, [])


@each_format
def test_a_blank_optional_argument_is_left_out_unless_it_may_be_text(family):
    given = {"room": "", "level": "", "on": "", "tags": ""}
    assert read(FORMATS[family], written(TEMPLATES[family], [("lamp.set", given)]))[2] == [("lamp.set", {"room": ""})]


@pytest.mark.parametrize("reply_format", [QWEN_JSON, GEMMA], ids=["qwen", "gemma"])
@pytest.mark.parametrize("tools", [[], parse_tools([{"name": "f"}])], ids=["chat", "tools"])
@pytest.mark.parametrize(
    ("raw", "reasoning", "text"),
    [
        ("\n{end}\n\nred", "", "red"),
        ("Hm.\n{end}\n\nred", "", "Hm.\nred"),
        ("{think}why{end}\n{end}\nred{end}", "why", "red"),
        ("red{think}\nwhy\n{end} blue", "why", "red blue"),
    ],
)
def test_no_markup_of_a_thought_is_in_the_answer(reply_format, tools, raw, reasoning, text):
    raw = raw.format(think=reply_format.think, end=reply_format.end_think)
    for choose in map(random.Random, range(10)):
        assert read(reply_format, raw, choose, tools) == (reasoning, text, [])


def test_a_model_that_ends_a_thought_while_thinking_is_off(scripted):
    llm = scripted("red </think> blue")
    assert llm.chat(user("Hello"), enable_thinking=False).text == "red blue"
    assert llm.chat(user("Hello"), stop="</think>").text == "red "


def test_a_model_without_thoughts_may_write_about_their_tags():
    assert read(QWEN_JSON, "Use <think> and </think>.", knows_thoughts=False)[1] == "Use <think> and </think>."
