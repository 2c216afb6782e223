"""With a strict tool the model writes what it likes, but a call that it begins follows the tool's schema."""

import random
import sys
from functools import cache

import pytest

from axllm.decoding.option_checks import check_options
from tests import tiny
from tests.call_templates import TEMPLATES
from tests.support import user
from tests.test_tool_calls import FORMATS, accepts, constraint, each_format, read, written

STATE = {"type": "object", "properties": {"state": {"enum": ["on", "off"]}}, "required": ["state"]}
LIGHT = {"name": "light", "parameters": STATE, "strict": True}
TOOLS = [LIGHT, {"name": "fan", "parameters": STATE}]
CALL = '<tool_call>\n{"name": "light", "arguments": {"state": "%s"}}\n</tool_call>'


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
    return scripted({"Dim": CALL % "dim", "Blink": talk, "Hello": "red"}, source, "128:1023:0,512")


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


@pytest.mark.parametrize("cause", ["uniqueItems", "llguidance"])
def test_a_strict_tool_that_cannot_be_enforced_runs_with_one_warning(house, caplog, monkeypatch, cause):
    if cause == "llguidance":
        monkeypatch.setitem(sys.modules, cause, None)
    tool = LIGHT | {"parameters": {"properties": {"state": {"type": "array", "uniqueItems": True}}}}
    assert [house.chat(user("Hello"), tools=[tool]).text for _ in range(2)] == ["red", "red"]
    (warning,) = [record.message for record in caplog.records if "strict" in record.message]
    assert cause in warning
