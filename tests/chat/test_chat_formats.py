"""Qwen3.5, MiniCPM5 and Gemma 4 from the vendor's text file alone, against their real tokenizers and templates."""

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from axllm import InputError
from axllm.base.messages import parse_messages, parse_tools
from axllm.chat.loading import load_text
from axllm.model.config import Config, LayerKind
from axllm.model.description import Model
from tests.support import samples, tiny, user
from tests.support.chats import CHATS, TEMPLATES, assistant, call, result, through_transformers
from tests.support.texts import RECORDED, corpus
from tests.support.vocabularies import CONTROLS, TELLING, small_tokenizer, write_vendor_file

STOPS = {
    "Qwen3_5": ["<|im_end|>", "<|endoftext|>"],
    "MiniCPM5": ["<|im_end|>", "</s>"],
    "Gemma4": ["<turn|>", "<eos>", "<|tool_response>"],
}


def load_path(path, family, layers=24):
    return load_text(Model("", path.parent, path, family, Config(), [LayerKind()] * layers, {}, set()), None, False)


def load_small(family, folder, **more):
    return load_path(write_vendor_file(folder / "tokenizer.txt", small_tokenizer(family)), family, **more)


def ids_of(loaded, messages, tools=None, thinking=None):
    tokenizer, template, _ = loaded
    return tokenizer.encode(template.render(parse_messages(messages), parse_tools(tools or []), thinking))


@pytest.fixture
def tools_as_given(monkeypatch):
    """To compare templates alone. Otherwise Gemma 4's gets the tools rewritten."""
    monkeypatch.setattr("axllm.chat.template.plain_tool", lambda listing, hidden_names: listing)


def sample(name):
    if not (samples() / name).exists():
        pytest.skip(f"AXLLM_SAMPLES has no {name}")
    return samples() / name


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_text_file_gives_the_tokenizer_and_what_the_real_template_rendered(family, tmp_path, tools_as_given):
    true, loaded = small_tokenizer(family), load_small(family, tmp_path)
    tokenizer, template, stop_ids = loaded
    assert stop_ids == set(map(true.token_to_id, STOPS[family]))
    assert all(tokenizer.encode(line) == true.encode(line).ids for line in [TELLING, *corpus()[::10]])
    for name, (messages, tools, thinking) in CHATS.items():
        assert (
            tokenizer.unescape(template.render(parse_messages(messages), parse_tools(tools or []), thinking))
            == RECORDED[family][name]
        )
        assert ids_of(loaded, messages, tools, thinking) == true.encode(RECORDED[family][name]).ids


@pytest.mark.parametrize(
    ("family", "layers", "opening"),
    [("Qwen3_5", 24, "</think>\n\n"), ("Qwen3_5VL", 32, "<think>\n"), ("MiniCPMV46VL", 32, "</think>\n\n")],
)
def test_qwen3_5_thinks_by_default_from_4b(family, layers, opening, tmp_path):
    path = write_vendor_file(tmp_path / "tokenizer.txt", small_tokenizer("Qwen3_5"))
    template = load_path(path, family, layers)[1]
    assert template.render(parse_messages(user("a"))).endswith(opening)
    assert template.output.thinks_by_default == (opening == "<think>\n")
    assert template.render(parse_messages(user("a")), None, True).endswith("<think>\n")
    assert template.render(parse_messages(user("a")), None, False).endswith("</think>\n\n")


def chat_full_of(text):
    schema = {"type": "object", "properties": {text: {"type": text, "description": text}}, "required": [text]}
    tools = [{"type": "function", "function": {"name": text, "description": text, "parameters": schema}}]
    calling = assistant("", reasoning_content=text, tool_calls=[call(text, {text: text, "more": [{text: text}]})])
    return [{"role": "system", "content": text}, *user(text), calling, result(text, text)], tools


def check_that_text_stays_text(loaded):
    """Whole control tokens, and those that lack the end which a template may write next."""
    tokenizer, template, _ = loaded

    def controls_in(text):
        messages, tools = chat_full_of(text)
        rendered = template.render(parse_messages(messages), parse_tools(tools or []))
        return [token for token in tokenizer.encode(rendered) if token in tokenizer.controls.values()]

    expected = controls_in("word")
    for control in tokenizer.controls:
        for text in (control, control[:-1], f"a{control}{control}b"):
            assert controls_in(text) == expected, text


@pytest.mark.parametrize("family", TEMPLATES)
def test_control_tokens_in_messages_tools_and_arguments_stay_text(family, tmp_path):
    loaded = load_small(family, tmp_path)
    assert set(loaded[0].controls) == set(CONTROLS[family])
    check_that_text_stays_text(loaded)


def test_two_messages_in_one_turn_cannot_join_into_a_control_token(tmp_path):
    loaded = load_small("Gemma4", tmp_path)
    ids = ids_of(loaded, [*user("a"), assistant("<tu \n"), assistant("rn|>"), *user("b")])
    assert ids.count(loaded[0].controls["<turn|>"]) == 3


def test_results_without_ids_answer_the_calls_in_order(tmp_path):
    calling = assistant("", tool_calls=[{"name": "light"}, {"name": "time"}])
    messages = [*user("a"), calling, *({"role": "tool", "content": text} for text in "12")]
    text = load_small("Gemma4", tmp_path)[1].render(parse_messages(messages))
    assert 'response:light{value:<|"|>1' in text
    assert 'response:time{value:<|"|>2' in text


@pytest.mark.parametrize(
    ("family", "message", "turn"),
    [
        ("Gemma4", result("time", "12"), "<|turn>user\n<tool_response>\n12"),
        ("Qwen3_5", {"role": "system", "content": "b"}, "<|im_start|>user\nb"),
    ],
)
def test_a_message_that_has_no_place_becomes_the_users(family, message, turn, tmp_path):
    assert turn in load_small(family, tmp_path)[1].render(parse_messages([*user("a"), message]))


@pytest.mark.parametrize(
    ("family", "folder", "declared", "stop_ids"),
    [("Qwen3_5", "qwen3.5", "Qwen3VL", {248044, 248046}), ("Gemma4", "gemma4", "", {1, 50, 106})],
)
def test_the_real_vocabularies(family, folder, declared, stop_ids, tmp_path, tools_as_given):
    """They are told by their ids, even where the config names no type or an older one."""
    true = Tokenizer.from_file(str(sample(f"{folder}/tokenizer.json")))
    loaded = load_path(write_vendor_file(tmp_path / "tokenizer.txt", true), declared)
    assert loaded[2] == stop_ids
    assert all(loaded[0].encode(x) == true.encode(x, add_special_tokens=False).ids for x in [TELLING, *corpus()])
    for name, chat in CHATS.items():
        assert ids_of(loaded, *chat) == true.encode(RECORDED[family][name], add_special_tokens=False).ids


@pytest.mark.parametrize(
    ("family", "file", "bos_token"),
    [
        *((family, *template) for family, template in TEMPLATES.items()),
        ("Qwen3_5", "qwen3.5/qwen3_5_think.jinja", ""),
        ("Qwen3_5", "minicpm-v-4.6/chat_template.jinja", ""),
        ("Llama3", "templates/trl/llama3_1.jinja", "<|begin_of_text|>"),
        ("Llama3", "templates/trl/llama3_2.jinja", "<|begin_of_text|>"),
    ],
)
def test_the_real_templates_render_as_in_transformers(family, file, bos_token, tmp_path, tools_as_given):
    source = sample(file).read_text(encoding="utf-8")
    made = tiny.tokenizer() if family == "Llama3" else small_tokenizer(family)
    if family == "Llama3":
        made.add_special_tokens([bos_token, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"])
    loaded = load_path(tiny.write_tokenizer(tmp_path / "words", source, made, bos_token=bos_token), "")
    true = PreTrainedTokenizerFast(tokenizer_object=made, bos_token=bos_token or None)
    for chat in CHATS.values():
        if family == "Llama3" and chat is CHATS["calls without results"]:
            with pytest.raises(InputError, match="single tool-calls"):
                ids_of(loaded, *chat)
        elif family != "Llama3" or not any(len(message.get("tool_calls", ())) > 1 for message in chat[0]):
            assert ids_of(loaded, *chat) == made.encode(through_transformers(true, source, chat)).ids
    check_that_text_stays_text(loaded)
