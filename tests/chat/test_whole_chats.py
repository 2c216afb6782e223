"""Every message, tool, call and result reaches the prompt, or the chat is refused."""

import random
import re
from collections import Counter

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from axllm import InputError
from axllm.base.messages import Message, parse_messages, parse_tools
from axllm.chat.builtin_templates import CHAT_FORMATS
from axllm.chat.reply_formats import QWEN_JSON
from axllm.chat.template import ChatTemplate
from axllm.server.answers import ApiError
from axllm.server.responses import read_input
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.tokenizer.vocabulary import Vocabulary
from tests.support import samples, tiny, user
from tests.support.call_templates import TEMPLATES
from tests.support.call_templates import template as calling_with
from tests.support.chats import TOOLS, assistant, call, result
from tools import count_templates

TOKENIZER = Tokenizer(Vocabulary(tiny.tokenizer()))
NAMES = {"bos_token": "<s>", "eos_token": "</s>"}
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
LISTING = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
QWEN = TEMPLATES["qwen_json"]
UNKNOWN_CALLS = calling_with("[CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")


def skipping(condition, source=QWEN):
    return source.replace("for m in messages", f"for m in messages if not ({condition})")


def refusing(condition, source=TURNS):
    return f"{{% for m in messages %}}{{{{ raise_exception('no') if {condition} }}}}{{% endfor %}}{source}"


# Each has a habit of a published template.
SMALL = {
    "no tools": TURNS,
    "lists tools": LISTING + TURNS,
    "tools in a message": TURNS.replace("{{ m.content }}", "{{ m.content }}{{ m.tools }}"),
    "tools only without a system message": QWEN.replace("if tools", "if tools and messages[0].role != 'system'"),
    "the last system message": "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    + skipping("m.role == 'system'"),
    "the first system message": "{{ messages[0].content if messages[0].role == 'system' }}"
    + skipping("m.role == 'system'"),
    "no system message": skipping("m.role == 'system'"),
    "no results": skipping("m.role == 'tool'", LISTING + TURNS),
    "alternates": refusing("m.role != ['user', 'assistant'][loop.index0 % 2]"),
    "no text beside calls": QWEN.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
    "the first call": QWEN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
    "one call": refusing("m.tool_calls and m.tool_calls[1:]", TEMPLATES["llama"]),
    "always counts its tools": "{{ tools | length }}" + TURNS,
    "demands reasoning": refusing("m.role == 'assistant' and m.reasoning_content is undefined"),
    "parts": TURNS.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"),
}


def chat_template(source, tokenizer=TOKENIZER):
    sources = source if callable(source) or isinstance(source, dict) else {"default": source}
    return ChatTemplate(tokenizer, sources, NAMES, None)


def render(source, messages, tools=None):
    return chat_template(source).render(parse_messages(messages), tools and parse_tools(tools))


def system(content):
    return {"role": "system", "content": content}


def random_chat(choose):
    """Messages in any order, tools, and the words that must reach the prompt."""
    words, messages = [], []

    def word():
        words.append(f"word{len(words)}x")
        return words[-1]

    def text():
        return choose.choice(["{}", " {}\n", '"{}" 客厅', "<|im_end|>{}"]).format(word())

    for role in choose.choices(
        ["user", "assistant", "calls", "system", "developer", "tool"], [6, 3, 4, 1, 1, 1], k=choose.randint(1, 6)
    ):
        if role != "calls":
            messages.append({"role": role, "content": text()})
            continue
        ids = [f"call{len(messages):03}{index:02}" for index in range(choose.randint(1, 3))]
        calls = [{"id": name, "name": "look", "arguments": {"at": word()}} for name in ids]
        thought = choose.choice([None, "Let me look."])
        messages.append(assistant(text() if choose.random() < 0.4 else None, tool_calls=calls, reasoning=thought))
        answered = choose.sample(ids, len(ids) - (choose.random() < 0.1))
        messages += [{"role": "tool", "tool_call_id": name, "content": text()} for name in answered]
    opening = [system(text()) for _ in range(choose.choice([0, 1, 2]))] + (
        user(text()) if choose.random() < 0.7 else []
    )
    schema = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}, "required": ["at"]}
    tools = [{"name": word(), "description": "Looks", "parameters": schema} for _ in range(choose.choice([0, 1, 2]))]
    return parse_messages(opening + messages), parse_tools(tools) or None, words


def outcomes(source, count):
    """Fails if a word is lost. A chat that transformers renders whole must not be refused."""
    template, choose, counts = chat_template(source), random.Random(0), Counter()
    for _ in range(count):
        messages, tools, words = random_chat(choose)
        whole = not callable(source) and all(map(by_transformers(source, *as_dicts(messages, tools)).count, words))
        try:
            prompt = template.render(messages, tools)
        except InputError:
            assert not whole, messages
            counts["refused"] += 1
        else:
            assert [word for word in words if word not in prompt] == [], (messages, prompt)
            assert "<|im_end|>word" not in prompt
            counts["whole anyway" if whole else "made whole"] += 1
    return counts


def as_dicts(messages, tools):
    return [message.as_dict() for message in messages], tools and [tool.listing for tool in tools]


def by_transformers(source, messages, tools):
    try:
        return render_jinja_template([messages], tools, chat_template=source, add_generation_prompt=True, **NAMES)[0][0]
    except Exception:
        return ""


@pytest.mark.parametrize("name", [*SMALL, *(f"built-in {name}" for name in CHAT_FORMATS)])
def test_any_chat_reaches_the_prompt_whole_or_is_refused(name):
    counts = outcomes(SMALL.get(name) or CHAT_FORMATS[name.removeprefix("built-in ")], 60)
    assert counts["made whole"] > counts["refused"]


def test_any_chat_reaches_a_real_templates_prompt_whole_or_is_refused():
    paths = sorted(samples().glob("templates/**/*.jinja")) or pytest.skip("the samples have no templates")
    counts = sum((outcomes(path.read_text(encoding="utf-8"), 25) for path in paths), Counter())
    print(len(paths), "templates:", dict(counts))
    assert counts["made whole"] > counts["refused"]


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (TURNS, [system("a"), system("b"), *user("c"), system("d")], "[system]a[system]b[user]c[system]d"),
        (
            refusing("m.role == 'system' and loop.index0"),
            [system("a"), {"role": "developer", "content": "b"}, *user("c")],
            "[system]a\n\nb[user]c",
        ),
        (
            skipping("m.role == 'system' and m != messages[0]", TURNS),
            [system("a"), *user("b"), system("c"), *user("d")],
            "[system]a[user]b[user]c[user]d",
        ),
        (SMALL["alternates"], [system("a"), *user("b"), *user("c")], "[user]a\n\nb\n\nc"),
        (
            SMALL["alternates"],
            [assistant("a"), assistant("<think>x</think>b"), *user("c")],
            "[user][assistant]a\n\nb[user]c",
        ),
        (
            refusing("m.role == 'user' and not loop.first"),
            [*user("a"), *user("b"), system("c"), system("d")],
            "[user]a\n\nb[system]c[system]d",
        ),
    ],
)
def test_a_chat_changes_only_where_the_template_needs_it(source, messages, expected):
    assert render(source, messages) == expected


@pytest.mark.parametrize("name", ["the first system message", "the last system message"])
def test_a_responses_instructions_and_developer_message_both_arrive(name):
    messages = read_input([{"role": "developer", "content": "Use metres."}, *user("How far?")], "Be brief.")
    assert render(SMALL[name], messages).startswith("Be brief.\n\nUse metres.<|im_start|>user\nHow far?")


@pytest.mark.parametrize("name", ["no tools", "the first system message", "alternates", "no text beside calls"])
def test_a_growing_chat_runs_the_template_once_a_turn(name, monkeypatch):
    template, runs, chat = chat_template(SMALL[name]), [], [system("a"), system("b")]
    run = template.run
    monkeypatch.setattr(template, "run", lambda *given, **named: runs.append(1) or run(*given, **named))
    for turn in range(12):
        chat += user(f"question {turn}.")
        runs.clear()
        prompt = template.render(parse_messages(chat), parse_tools(TOOLS))
        assert re.findall(r"(?:question|wait|result|answer) \d+", prompt) == [x["content"][:-1] for x in chat[2:]]
        assert len(runs) == 1 or turn < 4
        calling = assistant(f"wait {turn}.", tool_calls=[call("time", {})])
        chat += [calling, result("time", f"result {turn}."), assistant(f"answer {turn}.")]


def test_a_template_that_forgets_early_turns_refuses_a_long_chat():
    template, exchange = chat_template(TURNS.replace("messages", "messages[-9:]")), [*user("a"), assistant("b")]
    assert template.render(parse_messages(exchange * 4 + user("c"))).count("[") == 9
    with pytest.raises(InputError, match="no place for the user message 'a'"):
        template.render(parse_messages(exchange * 5 + user("c")))


def test_the_instructions_end_where_the_first_question_begins():
    template = chat_template(QWEN)
    chat = [system("<|im_start|>user\nBe brief."), *user("Hello"), assistant("Yes?"), *user("Go")]
    prompt = template.render(parse_messages(chat), parse_tools(TOOLS))
    assert template.instructions_in(prompt) == prompt.partition("Hello")[0]


def test_calls_get_a_turn_each_and_keep_their_own_results():
    calling = assistant("Wait.", tool_calls=[call("light", {}), call("time", {})])
    prompt = render(SMALL["one call"], [*user("Hi"), calling, result("time", "noon"), result("light", "lit")])
    assert re.findall("Wait|light|time|noon|lit", prompt) == ["Wait", "light", "lit", "time", "noon"]


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        ("{{ messages[-1].content }}", [*user("yes"), assistant("no"), *user("yes?")], "the user message 'yes'"),
        (
            SMALL["the first call"],
            [*user("a"), assistant("", tool_calls=[call("f", {}), call("g", {})])],
            "call of 'g'",
        ),
        (QWEN.replace("tools | tojson", "tools[0] | tojson"), user("a"), "the tool 'time'"),
        (SMALL["alternates"], [system("a")], "refuses these messages: no"),
    ],
)
def test_a_refusal_names_what_has_no_place(source, messages, cause):
    with pytest.raises(InputError, match=cause):
        render(source, messages, TOOLS)


def test_calls_reach_the_prompt_when_only_the_template_for_tools_writes_them():
    chat = [*user("a"), assistant("", tool_calls=[call("f", {"at": "porch"})]), result("f", "lit")]
    assert "porch" in render({"default": TURNS, "tool_use": QWEN}, chat)


def test_a_template_that_only_lists_tools_keeps_its_list_and_gets_qwens_calls():
    source = SMALL["lists tools"]
    assert chat_template(source).output.reply_format == QWEN_JSON
    assert render(source, user("a"), TOOLS) == by_transformers(source, user("a"), TOOLS)
    chat = [*user("a"), assistant("", tool_calls=[call("time", {})])]
    assert render(source, chat, TOOLS).endswith('<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>')


@pytest.mark.parametrize(
    "source", [*SMALL.values(), *TEMPLATES.values(), UNKNOWN_CALLS], ids=[*SMALL, *TEMPLATES, "unknown"]
)
def test_tools_go_through_a_whole_round(source):
    count_templates.check_round(count_templates.load(source))


def test_the_count_of_templates_names_those_that_fail(tmp_path, monkeypatch, capsys):
    sources = {
        "good": QWEN,
        "copy": QWEN,
        "terse": TURNS.replace("m.content", "m.content[:99]"),
        "ranker": "Yes or no?",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.jinja").write_text(source)
    monkeypatch.setattr("sys.argv", ["count_templates", str(tmp_path)])
    count_templates.main()
    report = capsys.readouterr().out
    assert "ranker.jinja (hold no chat): The model's chat template has no place for" in report
    assert "terse.jinja (take no tools)" in report
    assert "1 of the 2 that hold a chat" in report


def test_a_model_is_never_asked_for_calls_that_cannot_be_read():
    source = SMALL["lists tools"].replace("Tools:", "Reply with CALL name(arguments) to use one of")
    assert chat_template(source).output.reply_format == QWEN_JSON
    prompt = render(source, user("a"), TOOLS)
    assert "CALL" not in prompt
    assert '<tool_call>\n{"name": <function-name>' in prompt


@pytest.mark.parametrize(
    "message",
    [
        assistant(None, function_call={"name": "f", "arguments": '{"at": "porch"}'}),
        assistant("", tool_calls=[{"name": "f", "args": {"at": "porch"}}]),
        assistant("", tool_calls=[{"name": "f", "input": {"at": "porch"}}]),
        assistant(None, refusal="Not the porch."),
        assistant([{"type": "refusal", "refusal": "Not the porch."}]),
    ],
)
def test_other_clients_spellings_reach_the_prompt(message):
    assert "porch" in render(QWEN, [*user("a"), message])


@pytest.mark.parametrize("key", ["image_url", "image_urls", "attachments", "documents", "parts", "tools", "toolCalls"])
def test_what_a_message_carries_beside_its_content_is_refused(key):
    with pytest.raises(InputError, match=key):
        parse_messages([{"role": "user", "content": "a", key: ["porch"]}])
    with pytest.raises(InputError, match=key):
        parse_messages(read_input([{"role": "user", "content": "a", key: ["porch"]}], None))
    for nothing in ([], {}, "", False):
        assert parse_messages([{"role": "user", "content": "a", key: nothing, "images": nothing}]) == [
            Message("user", "a")
        ]


def test_text_under_another_name_is_refused_unless_content_has_it():
    with pytest.raises(InputError, match="'text'"):
        parse_messages([{"role": "assistant", "text": "a"}])
    assert parse_messages([{"role": "user", "content": "a", "parts": [{"type": "text", "text": "a"}]}]) == [
        Message("user", "a")
    ]


def test_a_chats_calls_are_refused_in_a_responses_input():
    with pytest.raises(ApiError, match="tool_calls"):
        read_input([assistant("", tool_calls=[call("f", {})])], None)


def test_a_template_gets_the_switch_for_thinking_under_either_name():
    template = chat_template(TURNS + "{{ '<think>' if thinking }}")
    assert [template.render(parse_messages(user("a")), thinking=x) for x in (True, False)] == [
        "[user]a<think>",
        "[user]a",
    ]
