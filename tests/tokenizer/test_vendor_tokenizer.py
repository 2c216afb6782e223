import base64
import random
import sys
from pathlib import Path

import pytest
import transformers

from axllm import AxllmError, ModelError
from axllm.base.messages import parse_messages, parse_tools
from axllm.tokenizer import vendor as vendor_tokenizer
from tests.support import samples, tiny, user
from tests.support.texts import corpus, load_file


@pytest.mark.parametrize("kind", [1, 3])
def test_a_generated_file_gives_the_true_tokenizer_and_is_converted_once(kind, tmp_path, monkeypatch):
    path, true = tiny.write_vendor_tokenizer(tmp_path / "qwen3_tokenizer.txt", kind), tiny.tokenizer()
    load_file(path, "Qwen3")
    monkeypatch.setattr(vendor_tokenizer, "convert", None)
    tokenizer, _, stop_ids = load_file(path, "Qwen3")
    assert all(tokenizer.encode(line) == true.encode(line).ids for line in corpus())
    assert stop_ids == {true.token_to_id("<|im_end|>"), true.token_to_id("<|endoftext|>")}


@pytest.mark.parametrize("kind", [1, 3])
def test_smollm2s_rules(kind, smol, tmp_path):
    true = transformers.PreTrainedTokenizerFast(tokenizer_file=str(smol / "tokenizer.json")).backend_tokenizer
    tokenizer = load_file(tiny.write_vendor_tokenizer(tmp_path / "tokenizer.txt", kind, true), "SmolLM2")[0]
    assert all(tokenizer.encode(line) == true.encode(line).ids for line in corpus())


CALLS = [{"type": "function", "function": {"name": "light", "arguments": {"room": room}}} for room in ("客厅", "a'b")]
CHATS = [
    user("你好"),
    [
        {"role": "system", "content": "Be brief."},
        *user("a"),
        {"role": "assistant", "content": "<think>\nx\n</think>\n\nb"},
        *user("c"),
    ],
    [*user("a"), {"role": "assistant", "content": "", "tool_calls": CALLS}, *[{"role": "tool", "content": "ok"}] * 2],
    [
        *user("a"),
        {"role": "assistant", "content": "Sure.", "reasoning_content": "why", "tool_calls": CALLS[:1]},
        {"role": "tool", "content": '{"on": true}'},
        {"role": "assistant", "content": "Done."},
    ],
]


@pytest.mark.parametrize("name", ["qwen3_tokenizer.txt", "qwen3_kind3_tokenizer.txt"])
def test_the_vendors_own_files_equal_qwens_tokenizer_and_template(name, tmp_path):
    for file in ("qwen2.5/vocab.json", "qwen2.5/merges.txt", "qwen3/tokenizer_config.json"):
        (tmp_path / Path(file).name).symlink_to(samples() / file)
    true = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer, template, stop_ids = load_file(samples() / "vendor" / name, "Qwen3")
    assert stop_ids == {151643, 151645}
    assert all(tokenizer.encode(line) == true.encode(line) for line in corpus())
    for chat in CHATS:
        for tools in (None, [{"type": "function", "function": {"name": "light", "description": "开灯 <on>"}}] * 2):
            for thinking in (True, False):
                given = {
                    "tools": tools,
                    "enable_thinking": thinking,
                    "add_generation_prompt": True,
                    "return_dict": False,
                }
                ours = tokenizer.encode(template.render(parse_messages(chat), parse_tools(tools or []), thinking))
                assert ours == true.apply_chat_template(chat, **given)


def test_our_template_writes_qwens_format(tmp_path):
    template = load_file(tiny.write_vendor_tokenizer(tmp_path / "tokenizer.txt", 3), "Qwen3")[1]
    assert template.render(parse_messages(CHATS[3][:3]), None, False) == (
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n<think>\nwhy\n</think>\n\nSure.\n<tool_call>\n"
        '{"name": "light", "arguments": {"room": "客厅"}}\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n'
        '{"on": true}\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n'
    )


def test_unknown_kinds_and_families_name_the_flag(tmp_path):
    path = tiny.write_vendor_tokenizer(tmp_path / "tokenizer.txt", 3)
    for family in ("Gemma3", "", "MiniCPM4"):
        with pytest.raises(ModelError, match="--tokenizer"):
            load_file(path, family)
    path.write_text("430 2\n0 0 0\n\n1\n" + base64.b64encode(b"a").decode() + "\n")
    with pytest.raises(ModelError, match=r"kind '2'.*--tokenizer Qwen/Qwen3-0.6B"):
        load_file(path, "Qwen3")


@pytest.mark.parametrize("kind", [1, 3])
def test_damaged_files_give_only_clear_errors(kind, tmp_path):
    path, choose, refused = tiny.write_vendor_tokenizer(tmp_path / "tokenizer.txt", kind), random.Random(kind), 0
    good = path.read_bytes()
    for _ in range(200):
        at = choose.randrange(choose.choice([60, len(good)]))
        junk = choose.choice([b"", b"\n", b" ", b"-1", b"9" * 30, b"\xff", b"b64:", choose.randbytes(3)])
        path.write_bytes(good[:at] + junk + good[at + choose.choice([0, 1, 9, len(good)]) :])
        try:
            load_file(path, "Qwen3")[0].encode("Hello")
        except ModelError as error:
            refused += str(path) in str(error)
    assert refused > 100


def test_a_folder_without_tokenizer_json_goes_through_transformers_once(tmp_path, monkeypatch):
    true, folder = tiny.tokenizer(), tmp_path / "words"
    added = {n: {"content": x.content, "special": x.special} for n, x in true.get_added_tokens_decoder().items()}
    tiny.write_tokenizer(folder, tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=added)
    (folder / "tokenizer.json").unlink()
    true.model.save(str(folder))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        with pytest.raises(AxllmError, match="pip install transformers"):
            load_file(folder, "")
    load_file(folder, "")
    monkeypatch.setitem(sys.modules, "transformers", None)
    text = "<|im_start|>the old ferry 你好"
    assert load_file(folder, "")[0].encode(text) == true.encode(text).ids
