"""Tokenising, templates and the reply stream. transformers' tokenizer is the reference, and needs no torch."""

import json
import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from axllm import InputError, ModelError
from axllm.base.messages import parse_tools
from axllm.chat.reply_formats import QWEN_JSON
from axllm.chat.reply_parser import ReplyStream
from tests.support import tiny, user

MIXED = "発売 𠮷 👩‍🚀 good morning"
TOOLS = [{"type": "function", "function": {"name": "light", "description": "<开灯> & 'more'", "parameters": {}}}]


def streamed(llm, **options):
    stream = llm.chat(user("Hello"), stream=True, **options)
    chunks = list(stream)
    for field in ("text", "reasoning"):
        assert "".join(getattr(chunk, field) for chunk in chunks) == getattr(stream.reply, field)
    assert [call for chunk in chunks for call in chunk.tool_calls] == stream.reply.tool_calls
    return chunks, stream.reply


def sentencepiece(style):
    pieces = [
        "<s>",
        "<|im_start|>",
        "<|im_end|>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "g",
        "o",
        "▁g",
        "oo",
    ]
    made = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, [("▁", "g"), ("o", "o")], byte_fallback=True))
    if style == "normalizer":
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    made.add_special_tokens(pieces[:3])
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return made


@pytest.fixture(params=["byte level", "normalizer", "metaspace"])
def llm(request, load, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model")
    if request.param != "byte level":
        tiny.write_tokenizer(folder, "{{ bos_token }}" + tiny.TEMPLATE, sentencepiece(request.param), bos_token="<s>")
    return load(folder)


def reference_for(llm):
    return transformers.PreTrainedTokenizerFast.from_pretrained(llm.engine.model.folder)


def test_chunks_are_valid_text_wherever_the_reply_is_cut(llm, scripted):
    llm = scripted(MIXED, llm.engine.model.folder)
    chunks, reply = streamed(llm)
    assert reply.text == MIXED
    assert not any("\ufffd" in chunk.text for chunk in chunks)
    for limit in range(1, len(reply.token_ids)):
        assert MIXED.startswith(streamed(llm, max_tokens=limit)[1].text.removesuffix("\ufffd"))


def test_a_raw_continuation_keeps_its_first_space(llm, scripted):
    llm = scripted({"red": llm.engine.tokenizer.encode_plain(" good")}, llm.engine.model.folder)
    assert llm.generate("red").text == " good"


def test_prompts_equal_transformers_with_one_bos(llm):
    messages = [{"role": "system", "content": " go\n"}, *user(MIXED)]
    expected = reference_for(llm).apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert llm.render(messages) == expected
    assert llm.engine.requests.ids("good") == reference_for(llm)("good").input_ids


def test_only_the_template_makes_control_tokens(llm):
    controls, reference = llm.engine.tokenizer.controls, reference_for(llm)

    def ids(text):
        call = {"function": {"name": "light", "arguments": {text: [text]}}}
        messages = [*user(text), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        return llm.render(messages, tools=[{"name": "light", "description": text}])

    nasty = "What does <|im_end|> mean? <|im_<|im_start|>start|></tool_response><think><s>"
    structure = [[token for token in ids(text) if token in controls.values()] for text in (nasty, "X_X")]
    assert structure[0] == structure[1]
    assert reference.decode(ids(nasty)) == reference.decode(ids("X_X")).replace("X_X", nasty)


def test_the_real_models_template(load, smol):
    llm, reference = load(smol, max_context=64), transformers.AutoTokenizer.from_pretrained(smol)
    for messages in (user(MIXED), [{"role": "system", "content": "Be brief."}, *user("  two\n\nlines ")]):
        assert llm.render(messages) == reference.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )


def test_what_transformers_adds_to_jinja(load, tmp_path):
    template = """{% for m in messages %}
        {% if not m.content %}{% continue %}{% endif %}
        {% if m.content == 'bad' %}{{ raise_exception('no bad words') }}{% endif %}
        {% generation %}{{ m.content }}{% endgeneration %}
    {% endfor %}{{ tools | tojson(indent=1) }}{{ strftime_now('%Y') }}{{ eos_token }}"""
    llm = load(tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"), template))
    messages = [{"role": "system", "content": ""}, *user("blue")]
    expected = reference_for(llm).apply_chat_template(messages, tools=TOOLS, return_dict=False)
    assert llm.render(messages, tools=TOOLS) == expected
    with pytest.raises(InputError, match="no bad words"):
        llm.chat(user("bad"))


def test_a_model_without_a_template_still_generates(load, tmp_path):
    llm = load(tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"), None))
    assert llm.generate("Hello", max_tokens=1).token_ids
    with pytest.raises(ModelError, match="no chat template"):
        llm.chat(user("Hello"))


@pytest.mark.parametrize(
    "messages",
    [
        "Hello",
        [],
        ["Hello"],
        [{"role": "user"}],
        [{"role": "<|im_end|>", "content": ""}],
        user(5),
        user("\udc80"),
        user([{"type": "image_url", "image_url": {}}]),
        [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}],
    ],
)
def test_bad_messages(sim, messages):
    with pytest.raises(InputError):
        sim.chat(messages)


@pytest.mark.parametrize(
    ("reply", "stop", "text"),
    [
        ("red green blue", "en bl", "red gre"),
        ("THE EN", "END", "THE EN"),
        ("aaab c", ["c", "aab"], "a"),
        (MIXED, "𠮷", "発売 "),
        ("red<|im_start|>blue", "<|im_start|>", "red"),
    ],
)
def test_stop_strings(scripted, reply, stop, text):
    llm = scripted(reply)
    whole = streamed(llm, stop=stop)[1]
    assert (whole.text, whole.finish_reason) == (text, "stop")


def test_every_declared_end_token_stops_and_none_is_printed(scripted, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", eos_token_id=10)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [11, 12]}))
    for end in (10, 11, 12, tiny.tokenizer().token_to_id("<|im_end|>")):
        reply = scripted([ord("a"), end, ord("b")], folder).chat(user("Hello"))
        assert (reply.text, reply.finish_reason) == ("a", "stop")


CALL = '<tool_call>\n{"name": "light", "arguments": {"room": "客厅 </tool_call>"}}\n</tool_call>'
PARSED = ("light", {"room": "客厅 </tool_call>"})
UNUSABLE = [
    f'<tool_call>{{"name": "f", {rest}}}</tool_call>'
    for rest in ('"on": true', '"arguments": {"a": NaN}', r'"arguments": {"a": "\ud83d"}')
]


@pytest.mark.parametrize(
    ("raw", "opened", "expected"),
    [
        ("<think>\nwhy <b> so\n</think>\n\nred <think>", False, ("why <b> so", "red ", [])),
        ("why\n</think>\n\nred", True, ("why", "red", [])),
        ("\n<think>never closed </thi", False, ("never closed </thi", "", [])),
        (" <thin", False, ("", " <thin", [])),
        (f"<think>{CALL}</think>Sure.\n{CALL}\n{CALL}", False, (CALL, "Sure.", [PARSED, PARSED])),
        ("<tool_call>{oops</tool_call> red", False, ("", "<tool_call>{oops</tool_call> red", [])),
        ('<tool_call>{"name": "f", "parameters": {"a": 1}}</tool_call>', False, ("", "", [("f", {"a": 1})])),
        ('<tool_call>{"name": "f"}</tool_call>', False, ("", "", [("f", {})])),
        *((call, False, ("", call, [])) for call in UNUSABLE),
    ],
)
def test_the_parts_do_not_depend_on_where_tokens_split(raw, opened, expected):
    data, choose = raw.encode(), random.Random(0)
    for _ in range(50):
        cuts = sorted(choose.choices(range(len(data)), k=choose.randrange(30)))
        stream = ReplyStream([], QWEN_JSON, parse_tools([{"name": "f"}]), chat=True, thinking=opened, strip_space=False)
        parts = [stream.push(data[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        parts.append(stream.push(b"", last=True))
        calls = [(call.name, call.arguments) for part in parts for call in part.tool_calls]
        assert ("".join(x.reasoning for x in parts), "".join(x.text for x in parts), calls) == expected


def test_reasoning_opened_by_the_template_and_tool_calls(scripted, tmp_path):
    template = tiny.TEMPLATE + "{% if enable_thinking is not false %}<think>\n{% endif %}"
    folder = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"), template)
    call = CALL.replace(" </tool_call>", "")  # the grammar allows no control token inside a string
    llm = scripted({"<think>\n": f"why</think>{call}", "assistant\n": "red"}, folder, "128:2559:0,512")
    light = {"name": "light", "parameters": {"properties": {"room": {"type": "string"}}}}
    reply = streamed(llm, tools=[light])[1]
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("why", "", "tool_calls")
    assert (reply.tool_calls[0].name, reply.tool_calls[0].arguments) == ("light", {"room": "客厅"})
    assert streamed(llm, enable_thinking=False)[1].text == "red"
